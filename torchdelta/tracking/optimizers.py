"""Which rows an optimizer's step moves."""

from __future__ import annotations

from typing import Any

import torch
from torch import optim

from torchdelta.arrays import Ints, sparse_rows
from torchdelta.optim import LazyAdamW
from torchdelta.tracking.bits import rows_with_bits

USE_LAZY = (
    "For small deltas, train the model with `td.LazyAdamW(model)`, or the table with Adagrad."
)

_BY_ROW = (optim.SGD, optim.Adagrad, optim.SparseAdam)
_ROW_WISE_ADAGRAD = ("torchrec.optim.rowwise_adagrad", "RowWiseAdagrad")


def why_any_row_may_move(
    optimizer: optim.Optimizer, group: dict[str, Any], weight: torch.Tensor
) -> str | None:
    """The cause and the cure, or None if the step moves only the rows that have a gradient."""
    kind = type(optimizer)  # Exact, because a subclass may do anything.
    if type(optimizer) is LazyAdamW:
        is_lazy = optimizer.is_lazy(weight)
        return None if is_lazy else "it is newer than its LazyAdamW. Build that last."
    if kind not in _BY_ROW and (kind.__module__, kind.__name__) != _ROW_WISE_ADAGRAD:
        return f"{kind.__name__} moves rows that have no gradient. {USE_LAZY}"
    for option in ("momentum", "weight_decay"):
        if group.get(option):
            return (
                f"{kind.__name__} with {option} moves rows that have no gradient. "
                f"Give the table a parameter group with {option}=0."
            )
    if (gradient := weight.grad) is not None and not gradient.is_sparse:
        # Even a zero update can turn -0.0 into 0.0, or 0/0 into NaN.
        if group.get("maximize"):
            return "a dense gradient with maximize=True rewrites every row. Negate the loss."
        if group.get("eps", 1.0) < torch.finfo(gradient.dtype).tiny:
            return f"Adagrad's eps rounds to zero in {gradient.dtype}. Raise eps."
    return None


def rows_with_gradient(gradient: torch.Tensor) -> Ints:
    if gradient.is_sparse:
        return sparse_rows(gradient)
    return rows_with_bits(gradient.detach())
