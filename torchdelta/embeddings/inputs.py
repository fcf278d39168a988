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


def bag_offsets(
    ids: torch.Tensor,
    offsets: torch.Tensor | None,
    weights: torch.Tensor | None,
    *,
    mode: str,
    include_last_offset: bool,
    dtype: torch.dtype,
) -> Ints:
    """Where each bag starts in the flattened ids, followed by where the last one ends."""
    if weights is not None and mode != "sum":
        raise ValueError(f"per_sample_weights need mode='sum', and this table has {mode!r}.")
    if weights is not None and (weights.shape != ids.shape or weights.dtype != dtype):
        raise ValueError(
            f"per_sample_weights must be {dtype} in the ids' shape {tuple(ids.shape)}, not "
            f"{weights.dtype} in {tuple(weights.shape)}."
        )
    if ids.dim() == 2 and offsets is None:
        return np.arange(len(ids) + 1, dtype=np.int64) * ids.shape[1]
    if ids.dim() != 1 or offsets is None or offsets.dim() != 1:
        raise ValueError("Bags are 2-D ids without offsets, or 1-D ids with 1-D offsets.")
    edges = flat_ids(offsets, "offsets")
    if not include_last_offset:
        edges = np.append(edges, len(ids))
    if not len(edges) or edges[0] != 0 or edges[-1] != len(ids) or (np.diff(edges) < 0).any():
        last = "end at" if include_last_offset else "not exceed"
        raise ValueError(
            f"offsets must start at 0, never fall, and {last} the number of ids, {len(ids):,}."
        )
    return edges
