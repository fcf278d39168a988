"""Checks of the tensors that a table is given, made before it changes."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from torchdelta.arrays import Ints


def flat_ids(ids: Any, name: str = "ids") -> Ints:
    if not isinstance(ids, torch.Tensor) or ids.dtype not in (torch.int64, torch.int32):
        found = ids.dtype if isinstance(ids, torch.Tensor) else type(ids).__name__
        raise TypeError(f"{name} must be a tensor of int64 or int32, not {found}.")
    return ids.cpu().numpy().astype(np.int64, copy=False).ravel()


def record_ids(ids: torch.Tensor, records: torch.Tensor, *widths: int) -> Ints:
    """The flat ids, which must be distinct and have a record each."""
    flat = flat_ids(ids)
    if records.shape not in [(len(flat), width) for width in widths]:
        raise ValueError(
            f"records must have {len(flat):,} rows of {' or '.join(map(str, widths))} columns, "
            f"not the shape {tuple(records.shape)}."
        )
    if (np.diff(np.sort(flat)) == 0).any():
        raise ValueError("ids must be distinct. Keep one record for each.")
    return flat
