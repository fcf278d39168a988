"""One table's dirty rows, for all its consumers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from torchdelta.arrays import Ints, without_repeats

# Of the rows. Past it, sorting the ids costs more than scanning a map. Numpy 2 sorts with SIMD.
_SORTED_SHARE = 1 / 16 if np.lib.NumpyVersion(np.__version__) >= "2.0.0" else 1 / 128
_LISTED_BYTES_A_ROW = 0.25
_ENTRY_OVERHEAD = 64
_REMEMBERED_BYTES = 1 << 20


@dataclass
class _DirtySet:
    """What one consumer has not seen: the ids `listed` and, if `is_mapped`, those with its bit."""

    plane: NDArray[np.uint8]
    bit: np.uint8
    listed: list[bytes] = field(default_factory=list)
    listed_bytes: int = 0
    last: bytes = b""
    is_mapped: bool = False
    everything: bool = False


class DirtyRows:
    """A bit for each row and consumer. Marking and reading cost what was touched, not the table.

    Ids wait in a list until there are many, since between two steps the map has left the cache.
    """

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._id_type = np.uint32 if rows <= 1 << 32 else np.int64  # Which sorts twice as fast.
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

    def mark(self, ids: Ints | None) -> None:
        """Marks rows, or all for None, for every consumer."""
        marked = self._packed(ids)
        for dirty in self._sets.values():
            self._add(dirty, marked)

    def roll_back(self, consumer: str, ids: Ints | None) -> None:
        self._add(self._sets[consumer], self._packed(ids))

    def read(self, consumer: str) -> Ints | None:
        """The consumer's dirty ids, sorted, or None for all rows."""
        dirty = self._sets[consumer]
        if dirty.everything:
            return None
        ids = self._listed(dirty)
        if dirty.is_mapped:
            marked = (dirty.plane & dirty.bit) != 0
        elif len(ids) > self.rows * _SORTED_SHARE:
            marked = np.zeros(self.rows, np.bool_)
        else:
            return without_repeats(ids)
        marked[ids.astype(np.intp)] = True
        return _places(marked)

    def take(self, consumer: str) -> Ints | None:
        ids, dirty = self.read(consumer), self._sets[consumer]
        if dirty.is_mapped:
            dirty.plane &= ~dirty.bit
        self._sets[consumer] = _DirtySet(dirty.plane, dirty.bit)
        return ids

    def _packed(self, ids: Ints | None) -> bytes | None:
        """As bytes, which compare fast, and which the caller cannot change."""
        return None if ids is None else ids.astype(self._id_type).tobytes()

    def _add(self, dirty: _DirtySet, ids: bytes | None) -> None:
        if ids is None:
            dirty.everything, dirty.listed = True, []
        # A batch's ids mostly come three times: from the stage, the lookup and the gradient.
        elif ids and not dirty.everything and ids != dirty.last:
            dirty.listed.append(ids)
            dirty.listed_bytes += len(ids) + _ENTRY_OVERHEAD
            if dirty.listed_bytes > self.rows * _LISTED_BYTES_A_ROW:
                self._move_to_map(dirty)
            dirty.last = ids if len(ids) <= _REMEMBERED_BYTES else b""

    def _listed(self, dirty: _DirtySet) -> NDArray[Any]:
        return np.frombuffer(bytearray().join(dirty.listed), self._id_type)

    def _move_to_map(self, dirty: _DirtySet) -> None:
        dirty.plane[self._listed(dirty).astype(np.intp)] |= dirty.bit
        dirty.listed, dirty.listed_bytes, dirty.is_mapped = [], 0, True


def _places(marked: NDArray[np.bool_]) -> Ints:
    """As `np.flatnonzero`, which is slow where marks are sparse. So it drops empty runs first."""
    if np.count_nonzero(marked) > len(marked) // 20:
        return np.flatnonzero(marked).astype(np.int64, copy=False)
    packed = np.packbits(marked, bitorder="little")
    used = np.flatnonzero(packed != 0)
    bits = np.flatnonzero(np.unpackbits(packed.take(used), bitorder="little").view(np.bool_))
    return ((used.take(bits >> 3) << 3) | (bits & 7)).astype(np.int64, copy=False)
