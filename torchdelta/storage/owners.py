"""Telling a table's stored tensors apart by their names, with no model at hand."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from torchdelta.arguments import INT64_MAX
from torchdelta.arrays import Ints

Owners = tuple[Ints, NDArray[np.bool_]]
"""The raw id of each of some rows, and whether it has one."""


class TableTensors(NamedTuple):
    """The tensor with its rows, and for a ZCH table those that say whose each row is."""

    rows: str
    ids: str | None
    scores: str | None

    @classmethod
    def among(cls, names: Iterable[str]) -> TableTensors | None:
        by_role = {name.replace("/", ".").rpartition(".")[2]: name for name in names}
        rows = by_role.get("weight") or by_role.get("records")
        ids = by_role.get("owners") or by_role.get("_mch_sorted_raw_ids")
        return cls(rows, ids, by_role.get("scores")) if rows else None

    def owners(self, read: Callable[[str], torch.Tensor]) -> Owners:
        """`read` gives the same rows of each tensor that it is asked for."""
        assert self.ids is not None
        ids = read(self.ids).cpu().numpy()
        return ids, read(self.scores).cpu().numpy() > 0 if self.scores else ids != INT64_MAX
