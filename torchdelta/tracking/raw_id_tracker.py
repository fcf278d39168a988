"""The tracker that speaks in raw ids."""

from __future__ import annotations

from typing import Any

import torch

from torchdelta.arrays import Ints
from torchdelta.tables.base import SlotTable, Table
from torchdelta.tracking.batch_ids import as_ids
from torchdelta.tracking.delta_tracker import DeltaTracker
from torchdelta.tracking.slot_tracker import RawIds, SlotTracker
from torchdelta.tracking.table_tracker import TableTracker


class RawIdTracker(DeltaTracker):
    """A DeltaTracker whose `get_unique_ids`, `get_unique` and `mark` use raw ids for ZCH tables.

    An id that both came and went between two clears is left out, so memory is bounded by the table.
    For one that had no row at the last clear, earlier values are zeros.

    Examples:
        >>> tables = td.ZchEmbeddingCollection({"users": td.ZchEmbedding(100, 4)})
        >>> tracker = td.RawIdTracker(tables)
        >>> _ = tables({"users": torch.tensor([2**40, -7])})
        >>> tracker.get_raw_ids()["users"].ids.tolist()
        [-7, 1099511627776]
    """

    def get_raw_ids(self, consumer: str = "default") -> dict[str, RawIds]:
        """For each ZCH table: the ids seen, their slots, and the ids evicted. It clears nothing."""
        self._catch_up(consumer)
        return {name: tracked.raw_ids(consumer) for name, tracked in self._slot_trackers().items()}

    def get_unique_ids(self, consumer: str = "default") -> dict[str, torch.Tensor]:
        raw = {name: found.ids for name, found in self.get_raw_ids(consumer).items()}
        return super().get_unique_ids(consumer) | raw

    def _states(self, tracked: TableTracker, consumer: str) -> torch.Tensor | None:
        if isinstance(tracked, SlotTracker):
            return tracked.states_by_raw_id(consumer, self._mode)
        return super()._states(tracked, consumer)

    def _rows(self, table: str, given: Any) -> Ints:
        if not isinstance(tracked := self._tracker(table), SlotTracker):
            return super()._rows(table, given)
        rows = tracked.table.rows_of(torch.from_numpy(as_ids(table, given)))
        return rows[rows >= 0].numpy() + tracked.offset

    def _new_tracker(self, name: str, table: Table, *, shared: bool) -> TableTracker:
        if isinstance(table, SlotTable):
            return SlotTracker(name, table, self._working, shared=shared)
        return super()._new_tracker(name, table, shared=shared)

    def _slot_trackers(self) -> dict[str, SlotTracker]:
        return {name: t for name, t in self._trackers.items() if isinstance(t, SlotTracker)}
