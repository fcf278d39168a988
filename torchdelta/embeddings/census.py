"""Counting distinct ids in fixed memory."""

from __future__ import annotations

import numpy as np

from torchdelta.arrays import Ints
from torchdelta.embeddings.hashing import scramble

_KEPT = 4096
_SEED = 0x5EC0DD  # Unlike a table's seed, whose hashes on one rank all lie in one range.


class Census:
    """Keeps the lowest hashes seen. Exact up to 4,096 ids, and then within about 2%."""

    def __init__(self) -> None:
        self._lowest = np.empty(0, np.uint64)

    def __len__(self) -> int:
        if len(self._lowest) < _KEPT:
            return len(self._lowest)
        return (_KEPT - 1) * 2**64 // int(self._lowest[-1])

    def add(self, ids: Ints) -> None:
        hashes = scramble(ids, _SEED)
        if len(self._lowest) == _KEPT:
            hashes = hashes[hashes < self._lowest[-1]]
        if len(hashes):
            merged = np.sort(np.concatenate([self._lowest, hashes]))
            self._lowest = merged[np.append(True, merged[1:] != merged[:-1])][:_KEPT]
