"""One table's dirty rows, for all its consumers."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]

# Past this share of the table, a list of ids would cost more than a scan of the map.
_LISTED_SHARE = 1 / 16
_REMEMBERED_BYTES = 1 << 20
_ARRAY_OVERHEAD = 16  # An array's own size, in ids.


@dataclass
class _Window:
    """What one consumer has not seen. `listed` holds the marked ids, while they are few."""

    plane: int
    bit: np.uint8
    listed: list[Ids] | None = field(default_factory=list)
    listed_size: int = 0
    everything: bool = False


class DirtyRows:
    """A bit for each row and consumer. Marking and reading cost what was touched, not the table."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self._planes: list[NDArray[np.uint8]] = []
        self._used_bits: list[np.uint8] = []
        self._windows: dict[str, _Window] = {}
        self._last_marked = b""  # These are dirty for every consumer.

    def register(self, consumer: str) -> None:
        plane, place = divmod(len(self._windows), 8)
        if place == 0:
            self._planes.append(np.zeros(self.rows, np.uint8))
            self._used_bits.append(np.uint8(0))
        self._windows[consumer] = window = _Window(plane, np.uint8(1 << place))
        self._used_bits[plane] |= window.bit
        self._last_marked = b""

    def resized(self, rows: int) -> DirtyRows:
        """A clean map of another size, for the same consumers."""
        resized = DirtyRows(rows)
        for consumer in self._windows:
            resized.register(consumer)
        return resized

    def mark(self, ids: Ids | None) -> None:
        """Marks rows, or all for None, for every consumer."""
        if ids is None:
            for window in self._windows.values():
                window.everything = True
            return
        # A batch's ids mostly come three times: from the stage, the lookup and the gradient.
        if (given := ids.tobytes()) == self._last_marked:
            return
        self._last_marked = given if len(given) <= _REMEMBERED_BYTES else b""
        for index, (plane, used) in enumerate(zip(self._planes, self._used_bits, strict=True)):
            fresh = ids[plane.take(ids) != used]
            if len(fresh):
                plane[fresh] = used
                for window in self._windows.values():
                    if window.plane == index:
                        self._list(window, fresh)

    def put_back(self, consumer: str, ids: Ids | None) -> None:
        window = self._windows[consumer]
        if ids is None or window.everything:
            window.everything = True
        else:
            self._planes[window.plane][ids] |= window.bit
            self._list(window, ids.copy())

    def read(self, consumer: str) -> Ids | None:
        """The consumer's dirty ids, sorted, or None for all rows."""
        window = self._windows[consumer]
        return None if window.everything else self._marked(window)

    def take(self, consumer: str) -> Ids | None:
        window = self._windows[consumer]
        ids = self._marked(window)
        self._planes[window.plane][ids] &= ~window.bit
        self._windows[consumer], self._last_marked = _Window(window.plane, window.bit), b""
        return None if window.everything else ids

    def _list(self, window: _Window, ids: Ids) -> None:
        if window.listed is not None:
            window.listed.append(ids)
            window.listed_size += len(ids) + _ARRAY_OVERHEAD
            if window.listed_size > self.rows * _LISTED_SHARE:
                window.listed = None

    def _marked(self, window: _Window) -> Ids:
        if window.listed is None:
            marked = (self._planes[window.plane] & window.bit) != 0
            return np.flatnonzero(marked).astype(np.int64, copy=False)
        return sorted_unique(window.listed, np.uint32 if self.rows <= 1 << 32 else np.int64)


def sorted_unique(parts: list[Ids], sorted_as: type = np.int64) -> Ids:
    """The union of `parts`. A plain sort is several times faster than `np.unique`'s hash table.

    It is faster again as a narrower type, which must hold them all.
    """
    ids: NDArray[np.integer] = np.concatenate(
        [np.empty(0, np.int64), *parts], dtype=sorted_as, casting="unsafe"
    )
    ids.sort()
    first = np.ones(len(ids), np.bool_)
    np.not_equal(ids[1:], ids[:-1], out=first[1:])
    return ids.compress(first).astype(np.int64, copy=False)
