"""The tracker that speaks in raw ids."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch

from torchdelta.arrays import Ints, sorted_unique
from torchdelta.tables import SlotTable, Table
from torchdelta.tracking.base import HOOK_CONSUMERS, UniqueRows
from torchdelta.tracking.batch_ids import as_ids
from torchdelta.tracking.delta_tracker import DeltaTracker
from torchdelta.tracking.watch import TableWatch
from torchdelta.tracking.watches import Watch


class RawIds(NamedTuple):
    """One window of a ZCH table, on this rank, in int64. `ids` and `evicted` are sorted."""

    ids: torch.Tensor
    """The raw ids that were seen and still have a row."""
    slots: torch.Tensor
    """Their rows, numbered over the whole table."""
    evicted: torch.Tensor
    """The raw ids that had a row when the window began, and have none now."""


class RawIdTracker(DeltaTracker):
    """A DeltaTracker whose `get_unique_ids`, `get_unique` and `mark` use raw ids for ZCH tables.

    An id that both came and went within a window is left out, so memory is bounded by the table.
    """

    def get_raw_ids(self, consumer: str = "default") -> dict[str, RawIds]:
        """For each ZCH table: the ids seen, their slots, and the ids evicted. It clears nothing."""
        self._catch_up(consumer)
        return {name: watch.raw_ids(consumer) for name, watch in self._slot_watches().items()}

    def get_unique_ids(self, consumer: str = "default") -> dict[str, torch.Tensor]:
        raw = {name: found.ids for name, found in self.get_raw_ids(consumer).items()}
        return super().get_unique_ids(consumer) | raw

    def get_unique(self, consumer: str = "default") -> dict[str, UniqueRows]:
        """In EMBEDDING mode, an id that had no row when the window began has zeros."""
        found = super().get_unique(consumer)
        for name, watch in self._slot_watches().items():
            ids, by_slot = found[name]
            if by_slot is not None:
                found[name] = UniqueRows(ids, watch.by_raw_id(consumer, ids.numpy(), by_slot))
        return found

    def _rows(self, table: str, given: Any) -> Ints:
        if not isinstance(watch := self._watch(table), _SlotWatch):
            return super()._rows(table, given)
        rows = watch.table.rows_of(torch.from_numpy(as_ids(table, given)))
        return rows[rows >= 0].numpy() + watch.offset

    def _new_watch(self, name: str, table: Table, *, shared: bool) -> Watch:
        if isinstance(table, SlotTable):
            return _SlotWatch(name, table, self._working, shared=shared)
        return super()._new_watch(name, table, shared=shared)

    def _slot_watches(self) -> dict[str, _SlotWatch]:
        return {name: w for name, w in self._watches.items() if isinstance(w, _SlotWatch)}


class _FirstOwners:
    """The store: who had each row that one consumer's window has touched, when it began."""

    def __init__(self, rows: int) -> None:
        self.known, self.held = np.zeros(rows, np.bool_), np.zeros(rows, np.bool_)
        self.owners = np.zeros(rows, np.int64)
        self.taken: tuple[Ints, Ints, Any] | None = None


class _SlotWatch(TableWatch):
    table: SlotTable

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._stores: dict[str, _FirstOwners] = {}
        super().__init__(*args, **kwargs)

    def register(self, consumer: str, *, keep_values: bool) -> None:
        super().register(consumer, keep_values=keep_values)
        if not consumer.startswith(HOOK_CONSUMERS):
            self._stores[consumer] = _FirstOwners(self.dirty.rows)

    def mark(self, ids: Ints | None) -> None:
        rows = self.table.rows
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

    def by_raw_id(self, consumer: str, ids: Ints, by_slot: torch.Tensor) -> torch.Tensor:
        earlier, places = self._first_owners(consumer, self.read(consumer) - self.offset)
        _, wanted, found = np.intersect1d(ids, earlier, return_indices=True)
        values = by_slot.new_zeros(len(ids), *by_slot.shape[1:])
        values[wanted] = by_slot[places[found]]
        return values

    def take(self, consumer: str) -> Ints | None:
        ids = super().take(consumer)
        if store := self._stores.get(consumer):
            rows = np.arange(self.dirty.rows) if ids is None else ids - self.offset
            store.taken = rows, store.owners[rows], store.held[rows]
            store.known[rows] = store.held[rows] = False
        return ids

    def put_back(self, consumer: str, ids: Ints | None, values: torch.Tensor | None) -> None:
        super().put_back(consumer, ids, values)
        if (store := self._stores.get(consumer)) and store.taken:
            rows, owners, held = store.taken
            store.known[rows], store.owners[rows], store.held[rows] = True, owners, held

    def _first_owners(self, consumer: str, rows: Ints) -> tuple[Ints, Ints]:
        """The ids that had some of `rows` when the window began, and their places in `rows`."""
        store = self._stores[consumer]
        places = np.flatnonzero(store.held[rows])
        return store.owners[rows[places]], places
