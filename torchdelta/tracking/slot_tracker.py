"""The tracker of a table that lends its rows to raw ids, which also knows who had each row."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from torchdelta.arrays import Ints, sorted_unique
from torchdelta.tables.base import SlotTable
from torchdelta.tracking.base import HOOK_CONSUMERS, TrackingMode
from torchdelta.tracking.dirty import Taken
from torchdelta.tracking.row_tracker import RowTracker


class RawIds(NamedTuple):
    """One dirty set of a ZCH table, on this rank, in int64. `ids` and `evicted` are sorted."""

    ids: torch.Tensor
    """The raw ids that were seen and still have a row."""
    slots: torch.Tensor
    """Their rows, numbered over the whole table."""
    evicted: torch.Tensor
    """The raw ids that had a row at the last clear, and have none now."""


class _FirstOwners:
    """Who had each row of one consumer's dirty set, at its last clear."""

    def __init__(self, rows: int) -> None:
        self.known, self.held = np.zeros(rows, np.bool_), np.zeros(rows, np.bool_)
        self.owners = np.zeros(rows, np.int64)
        self.taken: tuple[Ints, Ints, Any] | None = None


class SlotTracker(RowTracker):
    table: SlotTable

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._stores: dict[str, _FirstOwners] = {}
        super().__init__(*args, **kwargs)

    def register(self, consumer: str, mode: TrackingMode = TrackingMode.ID_ONLY) -> None:
        super().register(consumer, mode)
        if not consumer.startswith(HOOK_CONSUMERS):
            self._stores[consumer] = _FirstOwners(self.dirty.rows)
            self.table.needs_old_rows = True

    def unregister(self, consumer: str) -> None:
        super().unregister(consumer)
        self._stores.pop(consumer, None)

    def mark(self, ids: Ints | None) -> None:
        rows = self.table.layout.rows
        if rows != self.dirty.rows:
            self._stores, ids = {consumer: _FirstOwners(rows) for consumer in self._stores}, None
        for store in self._stores.values():
            fresh = np.flatnonzero(~store.known) if ids is None else ids[~store.known[ids]]
            owners, held = self.table.owners(torch.from_numpy(fresh))
            store.known[fresh], store.owners[fresh], store.held[fresh] = True, owners, held
        super().mark(ids)

    def raw_ids(self, consumer: str) -> RawIds:
        rows = self.read(consumer) - self.offset
        owners, held = self.table.owners(torch.from_numpy(rows))
        ids, order = owners[held].sort()
        earlier = torch.from_numpy(sorted_unique([self._first_owners(consumer, rows)[0]]))
        slots = torch.from_numpy(rows)[held][order] + self.offset
        return RawIds(ids, slots, earlier[self.table.rows_of(earlier) < 0])

    def states_by_raw_id(self, consumer: str, mode: TrackingMode) -> torch.Tensor | None:
        """For each of the ids of `raw_ids`. One that had no row at the last clear had zeros."""
        if (kept := self.first_values(consumer)) is None:
            return None
        (ids, slots, _), rows = self.raw_ids(consumer), self.read(consumer)
        if mode is TrackingMode.MOMENTUM_LAST:
            return kept[rows.searchsorted(slots.numpy()), 0]
        earlier, places = self._first_owners(consumer, rows - self.offset)
        _, wanted, found = np.intersect1d(ids.numpy(), earlier, return_indices=True)
        values = kept.new_zeros(len(ids), *kept.shape[1:])
        values[wanted] = kept[places[found]]
        now = self.moments(mode, slots.numpy()) if mode.moments else None
        return values if now is None else (now - values).squeeze(1)

    def take(self, consumer: str) -> Taken | None:
        taken = super().take(consumer)
        if store := self._stores.get(consumer):
            rows = np.arange(self.dirty.rows) if taken is None else taken() - self.offset
            store.taken = rows, store.owners[rows], store.held[rows]
            store.known[rows] = store.held[rows] = False
        return taken

    def roll_back(self, consumer: str, ids: Ints | None, values: torch.Tensor | None) -> None:
        super().roll_back(consumer, ids, values)
        if (store := self._stores.get(consumer)) and store.taken:
            rows, owners, held = store.taken
            store.known[rows], store.owners[rows], store.held[rows] = True, owners, held

    def _first_owners(self, consumer: str, rows: Ints) -> tuple[Ints, Ints]:
        """The ids that had some of `rows` at the last clear, and their places in `rows`."""
        store = self._stores[consumer]
        places = np.flatnonzero(store.held[rows])
        return store.owners[rows[places]], places
