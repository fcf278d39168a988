"""The tracker of a table whose rows have no numbers, only raw ids."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from torchdelta.arrays import Ints, no_ints, sorted_unique
from torchdelta.tables.base import RecordTable
from torchdelta.tracking.base import HOOK_CONSUMERS, TrackingMode
from torchdelta.tracking.dirty import Taken
from torchdelta.tracking.table_tracker import TableTracker

_LEAST_MERGE = 1 << 14
_MOST_UNREAD = 1 << 20  # A consumer that nobody reads must not come to hold the table's ids.


@dataclass
class _DirtySet:
    """Lists of ids, oldest first, which are merged whenever they have doubled."""

    mode: TrackingMode
    values: list[torch.Tensor] | None
    ids: list[Ints] = field(default_factory=list)
    size: int = 0
    merged_size: int = 0
    everything: bool = False

    def add(self, ids: Ints, values: torch.Tensor | None) -> None:
        self.ids.append(ids)
        self.size += len(ids) + 16
        if self.values is not None and values is not None:
            self.values.append(values)
        if self.size > 2 * self.merged_size + _LEAST_MERGE:
            self.merge()

    def merge(self) -> Ints:
        if self.values:
            order = -1 if self.mode is TrackingMode.MOMENTUM_LAST else 1
            ids, kept = np.unique(np.concatenate(self.ids[::order]), return_index=True)
            self.values = [torch.cat(self.values[::order])[torch.from_numpy(kept)]]
        else:
            ids = sorted_unique(self.ids)
        self.ids, self.size, self.merged_size = [ids], len(ids), len(ids)
        return ids


class RecordTracker(TableTracker):
    table: RecordTable

    def __init__(self, name: str, table: RecordTable) -> None:
        super().__init__(name, table)
        self._sets: dict[str, _DirtySet] = {}
        self._version = table.version

    def register(self, consumer: str, mode: TrackingMode = TrackingMode.ID_ONLY) -> None:
        self.notice_outside_writes()
        self._sets[consumer] = _DirtySet(mode, None if self._columns(mode) is None else [])

    def unregister(self, consumer: str) -> None:
        del self._sets[consumer]

    def declare(self, ids: Ints | None) -> None:
        self.marks += 1
        if ids is not None:
            self._on_change(self.table.read(torch.from_numpy(sorted_unique([ids])))[0].numpy())
        for dirty in self._sets.values():
            dirty.everything |= ids is None

    def notice_outside_writes(self) -> None:
        if self._version != (version := self.table.version):
            self._version = version
            self.declare(None)

    def read(self, consumer: str) -> Ints:
        dirty = self._sets[consumer]
        if dirty.everything:
            known = dirty.merge()
            for ids, records in self.table.snapshot():
                is_new = ~np.isin(ids.numpy(), known)
                dirty.add(
                    ids.numpy()[is_new], self._kept(dirty.mode, records[torch.from_numpy(is_new)])
                )
        return dirty.merge().copy()

    def first_values(self, consumer: str) -> torch.Tensor | None:
        dirty = self._sets[consumer]
        if dirty.values is None:
            return None
        self.read(consumer)
        blank = self._kept(dirty.mode, self._records(no_ints()))
        return dirty.values[0].clone() if dirty.values else blank

    def moments(self, mode: TrackingMode, ids: Ints) -> torch.Tensor | None:
        columns = self._columns(mode)
        return None if columns is None else self._records(ids)[:, columns]

    def take(self, consumer: str) -> Taken | None:
        dirty = self._sets[consumer]
        self._sets[consumer] = _DirtySet(dirty.mode, None if dirty.values is None else [])
        # With first values, the ids must be listed to go with them.
        return None if dirty.everything and dirty.values is None else dirty.merge

    def roll_back(self, consumer: str, ids: Ints | None, values: torch.Tensor | None) -> None:
        dirty = self._sets[consumer]
        dirty.everything |= ids is None
        if ids is not None:
            dirty.ids.insert(0, ids)
            if dirty.values is not None and values is not None:
                dirty.values.insert(0, values)

    def contents(self) -> tuple[Ints, dict[Any, torch.Tensor]]:
        chunks = [self.table.read(torch.empty(0, dtype=torch.int64)), *self.table.snapshot()]
        ids, records = (torch.cat(parts) for parts in zip(*chunks, strict=True))
        return ids.numpy(), {"records": records}

    def _on_change(self, rows: Ints) -> None:
        self.marks += 1
        ids = np.sort(rows)
        keeps = any(dirty.values is not None for dirty in self._sets.values())
        records = self._records(ids) if keeps else None
        for consumer, dirty in self._sets.items():
            if dirty.values is None and not consumer.startswith(HOOK_CONSUMERS):
                dirty.everything |= dirty.merged_size > _MOST_UNREAD
            if dirty.everything and dirty.values is None:
                dirty.ids, dirty.size, dirty.merged_size = [], 0, 0
            else:
                dirty.add(ids, None if records is None else self._kept(dirty.mode, records))

    def _records(self, ids: Ints) -> torch.Tensor:
        """As a replica reads them now: zeros for an id that has no row yet."""
        found, records = self.table.read(torch.from_numpy(ids))
        values = records.new_zeros(len(ids), records.shape[1])
        values[ids.searchsorted(found.numpy())] = records
        return values

    def _columns(self, mode: TrackingMode) -> slice | None:
        """Those of a record that the mode follows, if any."""
        if mode is TrackingMode.EMBEDDING:
            return slice(self.table.width(for_serving=True))
        name, columns = self.table.moment_columns or ("", None)
        return columns if name in mode.moments else None

    def _kept(self, mode: TrackingMode, records: torch.Tensor) -> torch.Tensor | None:
        if (columns := self._columns(mode)) is None:
            return None
        values = records[:, columns].clone()
        return values.norm(dim=1, keepdim=True) if mode is TrackingMode.MOMENTUM_LAST else values
