"""Checking the marks against a full copy of each table."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from torchdelta.arrays import Ints, sorted_unique
from torchdelta.errors import TrackingError
from torchdelta.tracking.base import HOOK_CONSUMERS
from torchdelta.tracking.bits import differing_rows
from torchdelta.tracking.table_tracker import TableTracker

_CONSUMER = HOOK_CONSUMERS + "audit"


class Audit:
    """One table's copy. It is a consumer of its own, so one copy serves all the others."""

    def __init__(self, tracked: TableTracker) -> None:
        self._tracker = tracked
        tracked.register(_CONSUMER)
        self._copy = self._snapshot()

    def check(self) -> None:
        marked = self._tracker.take(_CONSUMER)
        (old_ids, earlier), self._copy = self._copy, self._snapshot()
        if marked is None:
            return
        ids, now = self._copy
        both, old_places, places = np.intersect1d(old_ids, ids, True, return_indices=True)
        changed = [np.setxor1d(old_ids, ids, True)]
        for key in now.keys() & earlier.keys():
            changed.append(both[differing_rows(now[key][places], earlier[key][old_places])])
        missed = np.setdiff1d(sorted_unique(changed), marked(), assume_unique=True)
        if len(missed):
            self._tracker.declare(missed)  # A caller that goes on loses nothing.
            raise TrackingError(
                f"{len(missed):,} rows of table {self._tracker.name!r} changed without being "
                f"marked, starting with {missed[:5].tolist()}. Give `tracker.mark` every row that "
                "was edited, or leave the call out."
            )

    def _snapshot(self) -> tuple[Ints, dict[Any, torch.Tensor]]:
        ids, tensors = self._tracker.contents()
        return ids, {key: tensor.detach().clone() for key, tensor in tensors.items()}
