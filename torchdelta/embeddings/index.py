"""A hash map from raw id to row that works on whole batches."""

from __future__ import annotations

import numpy as np

from torchdelta.arrays import Ints
from torchdelta.embeddings.hashing import scramble

_SEED = 0x1D1D1D1D  # Unlike a table's seed, or one rank's ids would crowd into a few strides.
_ONE = np.uint8(1)


class IdIndex:
    """Open addressing with double hashing. Each round of a loop serves all ids still probing.

    A cell counts the ids that probed past it, and a search ends where that is zero. So there are no
    tombstones, and endless eviction never forces a rebuild.
    """

    def __init__(self, rows: int) -> None:
        cells = 1 << max(3 * rows, 8).bit_length()
        self.ids = np.zeros(max(rows, 1), np.int64)
        self.used = np.zeros(rows, np.bool_)
        self.size = 0
        self._mask = cells - 1
        # Row + 1, so that an empty map is all zeros and takes no memory until it is used.
        self._cells: np.ndarray = np.zeros(cells, np.int32 if rows < 2**31 - 1 else np.int64)
        self._passed = np.zeros(cells, np.uint8)

    def find(self, ids: Ints) -> Ints:
        """The row of each id, or -1. Writes nothing, so threads may share it."""
        found = np.full(len(ids), -1, np.int64)
        places = np.arange(len(ids))
        cells, strides = self._start(ids)
        while len(places):
            rows = self._cells.take(cells) - np.int64(1)
            hit = (self.ids.take(rows) == ids) & (rows >= 0)
            found[places] = np.where(hit, rows, -1)
            more = ((self._passed.take(cells) > 0) & ~hit).nonzero()[0]
            places, ids, strides = places[more], ids[more], strides[more]
            cells = (cells[more] + strides) & self._mask
        return found

    def assign(self, rows: Ints, ids: Ints) -> None:
        """Gives distinct rows to `ids`, in place of any ids that had them."""
        self.release(rows)
        self.ids[rows], self.used[rows] = ids, True
        self.size += len(rows)
        entries = (rows + 1).astype(self._cells.dtype)
        cells, strides = self._start(ids)
        while len(entries):
            present = self._cells.take(cells)
            self._cells[cells] = np.where(present == 0, entries, present)
            more = (self._cells.take(cells) != entries).nonzero()[0]
            entries, cells, strides = entries[more], cells[more], strides[more]
            np.add.at(self._passed, cells, _ONE)
            cells = (cells + strides) & self._mask

    def release(self, rows: Ints) -> None:
        """Forgets the ids of distinct rows, where they have one."""
        rows = rows[self.used[rows]]
        if not len(rows):
            return
        self.used[rows] = False
        self.size -= len(rows)
        entries = rows + 1
        cells, strides = self._start(self.ids[rows])
        while len(entries):
            here = self._cells.take(cells) == entries
            self._cells[cells[here]] = 0
            more = (~here).nonzero()[0]
            entries, cells, strides = entries[more], cells[more], strides[more]
            np.subtract.at(self._passed, cells, _ONE)
            cells = (cells + strides) & self._mask

    def _start(self, ids: Ints) -> tuple[Ints, Ints]:
        hashes = scramble(ids, _SEED).view(np.int64)
        return hashes & self._mask, (hashes >> 32) | 1  # An odd stride visits every cell.
