"""Dealing a version's rows out to ranks and files. All ranks compute the same deal, unasked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from torchdelta.tracking.dirty import Ids

FILE_BYTES = 64 << 20


@dataclass(frozen=True)
class Unit:
    """Tensors whose rows go together: those in `ids`, or else all from `start` to `stop`."""

    tensors: dict[str, torch.Tensor]
    ids: Ids | None
    start: int
    stop: int

    @classmethod
    def of(cls, tensors: dict[str, torch.Tensor], ids: Ids | None = None) -> Unit:
        first = next(iter(tensors.values()))
        rows = len(ids) if ids is not None else len(first) if first.dim() else 1
        return cls(tensors, ids, 0, rows)

    @property
    def row_bytes(self) -> int:
        values = sum(t.shape[1:].numel() * t.itemsize for t in self.tensors.values())
        return values + (0 if self.ids is None else self.ids.itemsize)

    @property
    def nbytes(self) -> int:
        return (self.stop - self.start) * self.row_bytes


def total_bytes(units: Sequence[Unit]) -> int:
    return sum(unit.nbytes for unit in units)


def files_of_rank(units: Sequence[Unit], index: int, size: int) -> Iterator[list[Unit]]:
    """One rank's stretch of the units laid end to end, so that few units are split."""
    total = total_bytes(units)
    begin, end = total * index // size, total * (index + 1) // size
    for start in range(begin, end, FILE_BYTES):
        if parts := list(_rows_that_start_in(units, start, min(start + FILE_BYTES, end))):
            yield parts


def _rows_that_start_in(units: Sequence[Unit], begin: int, end: int) -> Iterator[Unit]:
    offset = 0
    for unit in units:
        if width := unit.row_bytes:
            start = max(0, -((offset - begin) // width))
            stop = min(unit.stop, -((offset - end) // width))
            if start < stop:
                yield Unit(unit.tensors, unit.ids, start, stop)
            offset += unit.stop * width
