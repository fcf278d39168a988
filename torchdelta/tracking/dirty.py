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
class _Window:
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
        self._windows: dict[str, _Window] = {}
        self._free_bits: list[tuple[NDArray[np.uint8], np.uint8]] = []

    def register(self, consumer: str) -> None:
        if not self._free_bits:
            plane = np.zeros(self.rows, np.uint8)
            self._free_bits = [(plane, np.uint8(1 << place)) for place in range(8)]
        self._windows[consumer] = _Window(*self._free_bits.pop())

    def unregister(self, consumer: str) -> None:
        window = self._windows.pop(consumer)
        self._free_bits.append((window.plane, window.bit))
        if window.is_mapped:
            window.plane &= ~window.bit

    def resized(self, rows: int) -> DirtyRows:
        """A clean map of another size, for the same consumers."""
        resized = DirtyRows(rows)
        for consumer in self._windows:
            resized.register(consumer)
        return resized

    def mark(self, ids: Ints | None) -> None:
        """Marks rows, or all for None, for every consumer."""
        marked = self._packed(ids)
        for window in self._windows.values():
            self._add(window, marked)

    def put_back(self, consumer: str, ids: Ints | None) -> None:
        self._add(self._windows[consumer], self._packed(ids))

    def read(self, consumer: str) -> Ints | None:
        """The consumer's dirty ids, sorted, or None for all rows."""
        window = self._windows[consumer]
        if window.everything:
            return None
        ids = self._listed(window)
        if window.is_mapped:
            marked = (window.plane & window.bit) != 0
        elif len(ids) > self.rows * _SORTED_SHARE:
            marked = np.zeros(self.rows, np.bool_)
        else:
            return without_repeats(ids)
        marked[ids.astype(np.intp)] = True
        return _places(marked)

    def take(self, consumer: str) -> Ints | None:
        ids, window = self.read(consumer), self._windows[consumer]
        if window.is_mapped:
            window.plane &= ~window.bit
        self._windows[consumer] = _Window(window.plane, window.bit)
        return ids

    def _packed(self, ids: Ints | None) -> bytes | None:
        """As bytes, which compare fast, and which the caller cannot change."""
        return None if ids is None else ids.astype(self._id_type).tobytes()

    def _add(self, window: _Window, ids: bytes | None) -> None:
        if ids is None:
            window.everything, window.listed = True, []
        # A batch's ids mostly come three times: from the stage, the lookup and the gradient.
        elif ids and not window.everything and ids != window.last:
            window.listed.append(ids)
            window.listed_bytes += len(ids) + _ENTRY_OVERHEAD
            if window.listed_bytes > self.rows * _LISTED_BYTES_A_ROW:
                self._move_to_map(window)
            window.last = ids if len(ids) <= _REMEMBERED_BYTES else b""

    def _listed(self, window: _Window) -> NDArray[Any]:
        return np.frombuffer(bytearray().join(window.listed), self._id_type)

    def _move_to_map(self, window: _Window) -> None:
        window.plane[self._listed(window).astype(np.intp)] |= window.bit
        window.listed, window.listed_bytes, window.is_mapped = [], 0, True


def _places(marked: NDArray[np.bool_]) -> Ints:
    """As `np.flatnonzero`, which is slow where marks are sparse. So it drops empty runs first."""
    if np.count_nonzero(marked) > len(marked) // 20:
        return np.flatnonzero(marked).astype(np.int64, copy=False)
    packed = np.packbits(marked, bitorder="little")
    used = np.flatnonzero(packed != 0)
    bits = np.flatnonzero(np.unpackbits(packed.take(used), bitorder="little").view(np.bool_))
    return ((used.take(bits >> 3) << 3) | (bits & 7)).astype(np.int64, copy=False)
