"""A bounded write-back cache in front of a database."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from torchdelta.arrays import Floats, Ints
from torchdelta.embeddings.census import Census
from torchdelta.embeddings.database import Database
from torchdelta.embeddings.index import IdIndex
from torchdelta.embeddings.victims import Victims

_CHUNK = 1 << 14  # Rows in one call of the database, which makes Python objects of them all.


class RowCache:
    """Keeps the records used last. Ids are distinct in every call; one thread calls at a time."""

    def __init__(self, database: Database, capacity: int) -> None:
        self.database = database
        self._capacity = capacity
        self._rows_at_open = database.estimated_rows()
        self._empty()

    def __len__(self) -> int:
        return self._index.size

    @property
    def approximate_rows(self) -> int:
        """Here and in the database, whose own estimate counts a row again at each overwrite."""
        return max(self._rows_at_open, len(self._written))

    def get(self, ids: Ints, *, keep: bool) -> tuple[Floats, NDArray[np.bool_]]:
        """Each id's record or zeros, and whether it has one. `keep` caches what was read."""
        slots = self._index.find(ids)
        found = slots >= 0
        hits, misses = slots[found], (~found).nonzero()[0]
        records = self._records.take(np.maximum(slots, 0), axis=0)
        records[misses] = 0
        for start in range(0, len(misses), _CHUNK):
            part = misses[start : start + _CHUNK]
            stored, found[part] = self.database.get(ids[part])
            records[part[found[part]]] = stored
        if keep:
            self._touch(hits)
            read = misses[found[misses]][: self._capacity - len(hits)]
            self._admit(ids[read], records[read], hits, dirty=False)
        return records, found

    def put(self, ids: Ints, records: Floats) -> None:
        slots = self._index.find(ids)
        cached = slots >= 0
        hits, misses = slots[cached], (~cached).nonzero()[0]
        self._written.add(ids)
        admitted, overflow = np.split(misses, [self._capacity - len(hits)])
        for start in range(0, len(overflow), _CHUNK):
            part = overflow[start : start + _CHUNK]
            self.database.put(ids[part], records[part])
        self._admit(ids[admitted], records[admitted], hits, dirty=True)
        self._records[hits] = records[cached] if len(misses) else records
        self._dirty[hits] = True

    def flush(self) -> None:
        self._write_back(self._dirty.nonzero()[0])

    def clear(self) -> None:
        self.database.clear()
        self._rows_at_open = 0
        self._empty()

    def _empty(self) -> None:
        self._records = np.zeros((self._capacity, self.database.width), np.float32)
        self._dirty = np.zeros(self._capacity, np.bool_)
        self._last_used = np.zeros(self._capacity, np.int64)
        self._clock = 0
        self._written = Census()
        self._index = IdIndex(self._capacity)
        self._victims = Victims(np.array([0, self._capacity]))

    def _touch(self, slots: Ints) -> None:
        self._clock += 1
        self._last_used[slots] = self._clock
        self._victims.rescored(slots, np.full(len(slots), self._clock))

    def _admit(self, ids: Ints, records: Floats, spared: Ints, *, dirty: bool) -> None:
        if not len(ids):
            return
        slots, _ = self._victims.lowest(self._last_used, np.array([len(ids)]), spared)
        self._write_back(slots[self._dirty[slots]])  # First: if it fails, no row is lost.
        self._index.assign(slots, ids)
        self._records[slots], self._dirty[slots] = records, dirty
        self._touch(slots)

    def _write_back(self, slots: Ints) -> None:
        for start in range(0, len(slots), _CHUNK):
            part = slots[start : start + _CHUNK]
            self.database.put(self._index.ids[part], self._records[part])
            self._dirty[part] = False
