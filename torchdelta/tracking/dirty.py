"""One table's dirty rows, for all its consumers."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchdelta.arrays import Ints, without_repeats

# Of the rows. Past it, sorting the ids costs more than scanning a map. Numpy 2 sorts with SIMD.
_SORTED_SHARE = 1 / 16 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 1 / 128
_LISTED_BYTES_A_ROW, _LEAST_LISTED_BYTES = 0.25, 8 << 10
_ENTRY_OVERHEAD = 64
_REMEMBERED_BYTES = 1 << 20

Taken = Callable[[], Ints]
"""Gives the sorted ids of a dirty set that was swapped out. Any thread may call it, at any time."""


class _DirtySet:
    """What one consumer has not seen: the ids `listed` and, if `is_mapped`, those with its bit."""

    def __init__(self, plane: NDArray[np.uint8], bit: np.uint8) -> None:
        self.plane, self.bit = plane, bit
        self.listed: list[bytes] = []
        self.listed_bytes, self.last = 0, b""
        self.is_mapped = self.everything = False


class DirtyRows:
    """A bit for each row and consumer. Marking and reading cost what was touched, not the table.

    Ids wait in a list until there are many, since between two steps the map has left the cache.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._id_type = np.uint32 if rows <= 1 << 32 else np.int64  # Which sorts twice as fast.
        self._most_listed = max(_LEAST_LISTED_BYTES, int(rows * _LISTED_BYTES_A_ROW))
        self._sets: dict[str, _DirtySet] = {}
        self._free_bits: list[tuple[NDArray[np.uint8], np.uint8]] = []

    def register(self, consumer: str) -> None:
        if not self._free_bits:
            plane = np.zeros(self.rows, np.uint8)
            self._free_bits = [(plane, np.uint8(1 << place)) for place in range(8)]
        self._sets[consumer] = _DirtySet(*self._free_bits.pop())

    def unregister(self, consumer: str) -> None:
        dirty = self._sets.pop(consumer)
        self._free_bits.append((dirty.plane, dirty.bit))
        if dirty.is_mapped:
            dirty.plane &= ~dirty.bit

    def resized(self, rows: int) -> DirtyRows:
        """A clean map of another size, for the same consumers."""
        resized = DirtyRows(rows)
        for consumer in self._sets:
            resized.register(consumer)
        return resized

    def mark(self, ids: Ints | None, consumer: str | None = None) -> None:
        """Marks rows, or all for None, for one consumer or else for every one."""
        # As bytes, which compare fast, and which the caller cannot change.
        packed = None if ids is None else ids.astype(self._id_type).tobytes()
        for dirty in self._sets.values() if consumer is None else [self._sets[consumer]]:
            if packed is None:
                dirty.everything, dirty.listed = True, []
            # A gradient mostly has the very ids that the stage has just shown.
            elif packed and not dirty.everything and packed != dirty.last:
                dirty.listed.append(packed)
                dirty.listed_bytes += len(packed) + _ENTRY_OVERHEAD
                if dirty.listed_bytes > self._most_listed:
                    self._move_to_map(dirty)
                dirty.last = packed if len(packed) <= _REMEMBERED_BYTES else b""

    def read(self, consumer: str) -> Ints | None:
        """The consumer's dirty ids, sorted, or None for all rows."""
        dirty = self._sets[consumer]
        mapped = dirty.plane & dirty.bit if dirty.is_mapped else None
        return None if dirty.everything else self._sorted(dirty.listed, mapped)

    def take(self, consumer: str) -> Taken | None:
        """Swaps the consumer's dirty set for an empty one. None stands for all rows."""
        dirty = self._sets[consumer]
        self._sets[consumer] = _DirtySet(dirty.plane, dirty.bit)
        mapped = dirty.plane & dirty.bit if dirty.is_mapped else None
        if mapped is not None:
            dirty.plane ^= mapped
        return None if dirty.everything else partial(self._sorted, dirty.listed, mapped)

    def _sorted(self, listed: list[bytes], mapped: NDArray[np.uint8] | None) -> Ints:
        ids = self._joined(listed)
        if mapped is None and len(ids) <= self.rows * _SORTED_SHARE:
            return without_repeats(ids)
        marked = np.zeros(self.rows, np.bool_) if mapped is None else mapped != 0
        marked[ids.astype(np.intp)] = True
        return _places(marked)

    def _joined(self, listed: list[bytes]) -> NDArray[Any]:
        return np.frombuffer(bytearray().join(listed), self._id_type)

    def _move_to_map(self, dirty: _DirtySet) -> None:
        dirty.is_mapped = True
        dirty.plane[self._joined(dirty.listed).astype(np.intp)] |= dirty.bit
        dirty.listed, dirty.listed_bytes = [], 0


def _places(marked: NDArray[np.bool_]) -> Ints:
    """As `np.flatnonzero`, which is slow where marks are sparse. So it drops empty runs first."""
    if np.count_nonzero(marked) > len(marked) // 20:
        return np.flatnonzero(marked).astype(np.int64, copy=False)
    packed = np.packbits(marked, bitorder="little")
    used = np.flatnonzero(packed != 0)
    bits = np.flatnonzero(np.unpackbits(packed.take(used), bitorder="little").view(np.bool_))
    return ((used.take(bits >> 3) << 3) | (bits & 7)).astype(np.int64, copy=False)
