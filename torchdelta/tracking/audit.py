"""Checking the marks against a full copy of each table."""

from __future__ import annotations

import numpy as np
import torch

from torchdelta.errors import TrackingError
from torchdelta.tracking.base import HOOK_CONSUMERS
from torchdelta.tracking.dirty import Ids, sorted_unique
from torchdelta.tracking.optimizers import as_bits, rows_with_bits
from torchdelta.tracking.watch import TableWatch

_CONSUMER = HOOK_CONSUMERS + "audit"


class Audit:
    """One table's copy. It is a consumer of its own, so one copy serves all the others."""

    def __init__(self, watch: TableWatch) -> None:
        self._watch = watch
        watch.register(_CONSUMER, keep_values=False)
        self._copy = self._bits()

    def check(self) -> None:
        marked = self._watch.dirty.take(_CONSUMER)
        earlier, self._copy = self._copy, self._bits()
        if marked is None:
            return
        changed: list[Ids] = [
            rows_with_bits(bits ^ earlier[key])
            for key, bits in self._copy.items()
            if key in earlier
        ]
        missed = np.setdiff1d(sorted_unique(changed), marked, assume_unique=True)
        if len(missed):
            self._watch.mark(missed)  # A caller that goes on loses nothing.
            raise TrackingError(
                f"{len(missed):,} rows of table {self._watch.name!r} changed without being marked, "
                f"starting with {missed[:5].tolist()}. Declare edits through `.data` or numpy with "
                "`tracker.mark(table, ids)`."
            )

    def _bits(self) -> dict[object, torch.Tensor]:
        return {key: as_bits(t.detach()).clone() for key, t in self._watch.tensors().items()}
