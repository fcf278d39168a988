"""Comparing rows by their bits, so that -0.0 is not 0.0, and a NaN equals itself."""

from __future__ import annotations

import numpy as np
import torch

from torchdelta.arrays import Ints


def differing_rows(first: torch.Tensor, second: torch.Tensor) -> Ints:
    return rows_with_bits(_as_bits(first) ^ _as_bits(second))


def rows_with_bits(values: torch.Tensor) -> Ints:
    return np.flatnonzero(has_bits(values).cpu().numpy())


def has_bits(values: torch.Tensor) -> torch.Tensor:
    """For each row, whether any bit is set in it."""
    return _as_bits(values).any(dim=1)


def _as_bits(values: torch.Tensor) -> torch.Tensor:
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}.get(values.itemsize, torch.int64)
    rows = values.contiguous().view(integers)
    return rows.flatten(1) if rows.dim() > 1 else rows[:, None]
