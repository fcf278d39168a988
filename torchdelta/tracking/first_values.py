"""What one consumer keeps of each dirty row: a value from before its first change, or its last."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from torchdelta.arrays import Ints, no_ints, sorted_unique
from torchdelta.tracking.base import TrackingMode

Read = Callable[[Ints], torch.Tensor | None]
"""Copies of those rows' values, or None while the optimizer has no such state."""


class FirstValues:
    def __init__(self, rows: int, mode: TrackingMode) -> None:
        self.mode, self._known = mode, np.zeros(rows, np.bool_)
        self._ids: list[Ints] = []
        self._values: list[torch.Tensor | None] = []
        self._norms = torch.zeros(rows if mode is TrackingMode.MOMENTUM_LAST else 0, device="cpu")

    def record(self, read: Read, ids: Ints | None) -> None:
        """Call it before those rows, or all, change."""
        fresh = np.flatnonzero(~self._known) if ids is None else ids[~self._known[ids]]
        if len(self._norms):
            ids = np.arange(len(self._known)) if ids is None else ids
            if (moments := read(ids)) is not None:
                self._norms.numpy()[ids] = moments.float().norm(dim=1).cpu().numpy()
        if len(fresh):
            fresh = sorted_unique([fresh])
            self._known[fresh] = True
            self._ids.append(fresh)
            self._values.append(None if len(self._norms) else read(fresh))

    def read(self, read: Read) -> torch.Tensor | None:
        """In the order of their ids. A state that had not begun was zeros."""
        if (blank := read(no_ints())) is None:
            return None
        ids, first = np.unique(np.concatenate([no_ints(), *self._ids]), return_index=True)
        if self.mode is TrackingMode.MOMENTUM_LAST:
            return self._norms[torch.from_numpy(ids), None].to(blank.device)
        pairs = zip(self._ids, self._values, strict=True)
        values = [blank.new_zeros(len(i), blank.shape[1]) if v is None else v for i, v in pairs]
        return torch.cat([blank, *values])[torch.from_numpy(first).to(blank.device)]

    def clear(self) -> None:
        for ids in self._ids:
            self._known[ids] = False
        self._ids, self._values = [], []

    def roll_back(self, ids: Ints, values: torch.Tensor | None) -> None:
        self._known[ids] = True
        # In front, because these are older than any recorded since.
        self._ids.insert(0, ids)
        self._values.insert(0, values)
