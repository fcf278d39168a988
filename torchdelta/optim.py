"""An optimizer for a whole model, under which a table's idle rows stand still."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.adamw import adamw

from torchdelta import graphs
from torchdelta.arguments import magnitude
from torchdelta.config import CONFIG
from torchdelta.devices import is_on_device
from torchdelta.errors import TorchDeltaError
from torchdelta.tables.layout import local_part
from torchdelta.tables.registry import table_weights

_MOMENTS = ("exp_avg", "exp_avg_sq")


class LazyAdamW(Optimizer):
    """AdamW, but a row of an embedding table is updated only in steps that give it a gradient.

    For idle rows this is another algorithm: their moments and weights do not decay, and their
    momentum does not carry them on. All other parameters get `torch.optim.AdamW`'s bits. A row
    has a gradient if a sparse one lists it, or if a dense one has anything but zeros in it.

    Args:
        model: Its embedding tables are found now, so shard it and move it first.
        params: Parameters or parameter groups, as for any optimizer. By default, the model's.
        lr: As for AdamW, like the others, and with its defaults.

    Examples:
        >>> optimizer, before = td.LazyAdamW(model, lr=0.01), model.users.weight.clone()
        >>> model.users(torch.tensor([3])).sum().backward()
        >>> optimizer.step()
        >>> (model.users.weight != before).any(dim=1).nonzero()
        tensor([[3]])
    """

    def __init__(
        self,
        model: nn.Module,
        params: Iterable[torch.Tensor] | Iterable[dict[str, Any]] | None = None,
        *,
        lr: float | torch.Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(
                "LazyAdamW takes the model itself, to find its tables: `LazyAdamW(model)`, or "
                f"`LazyAdamW(model, groups)`. It got a {type(model).__name__}."
            )
        if len(betas) != 2 or not all(magnitude("betas", beta) < 1 for beta in betas):
            raise ValueError(f"`betas` must be two numbers from 0 to below 1, not {betas!r}.")
        magnitude("lr", float(lr) if isinstance(lr, torch.Tensor) else lr)
        defaults = {"lr": lr, "betas": tuple(betas), "eps": magnitude("eps", eps)}
        defaults["weight_decay"] = magnitude("weight_decay", weight_decay)
        super().__init__(model.parameters() if params is None else params, defaults)
        self._tables = set(table_weights(model))

    def is_lazy(self, parameter: torch.Tensor) -> bool:
        """Whether its idle rows stand still: it is a table's weight, or has a sparse gradient."""
        gradient = parameter.grad
        return parameter in self._tables or (gradient is not None and gradient.is_sparse)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """One update. Raises TorchDeltaError in the capture of a CUDA graph."""
        if graphs.is_capturing():
            raise TorchDeltaError(
                "LazyAdamW counts its steps on the host, which a graph's replay would not. Call "
                "`step()` outside the graph."
            )
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            others = []
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                state = self._state_of(parameter)
                tensors = [parameter, parameter.grad, *(state[name] for name in _MOMENTS)]
                if self.is_lazy(parameter):
                    _update_rows(*map(local_part, tensors), step=state["step"], group=group)
                else:
                    others.append([*tensors, state["step"]])
            if others:
                _update(others, group)
        return loss

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_tables": self._tables}

    def _state_of(self, parameter: torch.Tensor) -> dict[str, torch.Tensor]:
        state = self.state[parameter]
        if not state:  # As AdamW's, so that either loads the other's state dict.
            is_wide = torch.get_default_dtype() is torch.float64
            dtype = torch.float64 if is_wide else torch.float32
            moments = {name: torch.zeros_like(parameter) for name in _MOMENTS}
            state.update(step=torch.zeros((), dtype=dtype, device="cpu"), **moments)
        return state


def _update_rows(
    weight: torch.Tensor,
    gradient: torch.Tensor,
    *moments: torch.Tensor,
    step: torch.Tensor,
    group: dict[str, Any],
) -> None:
    if gradient.is_sparse:
        gradient = gradient if gradient.sparse_dim() == 1 else gradient.to_dense().to_sparse(1)
        gradient = gradient.coalesce()
        ids, values = gradient.indices()[0], gradient.values()
    elif is_on_device(gradient):
        _update_masked([weight, gradient, *moments], step, group)
        return
    else:
        ids = gradient.flatten(1).any(dim=1).nonzero()[:, 0]
        if len(ids) == len(weight):
            _update([[weight, gradient, *moments, step]], group)
            return
        values = gradient.index_select(0, ids)
    rows = [tensor.index_select(0, ids) for tensor in (weight, *moments)]
    _update([[rows[0], values, *rows[1:], step]], group)
    for tensor, updated in zip((weight, *moments), rows, strict=True):
        tensor.index_copy_(0, ids, updated)


def _update_masked(tensors: list[torch.Tensor], step: torch.Tensor, group: dict[str, Any]) -> None:
    """Updates all rows and puts the idle ones back, since listing them would make it wait."""
    rows = max(1, CONFIG.transfer_bytes * len(tensors[0]) // max(1, tensors[0].nbytes))
    for weight, gradient, *moments in zip(*(each.split(rows) for each in tensors), strict=True):
        is_moved = gradient.flatten(1).any(dim=1).view(-1, *[1] * (gradient.dim() - 1))
        updated = [each.clone() for each in (weight, *moments)]
        _update([[updated[0], gradient, *updated[1:], step.clone()]], group)
        for own, new in zip((weight, *moments), updated, strict=True):
            torch.where(is_moved, new, own, out=own)
    step += 1


def _update(each: list[list[torch.Tensor]], group: dict[str, Any]) -> None:
    """For each: the weights, their gradient, both moments, and the count of steps."""
    weights, gradients, means, squares, steps = map(list, zip(*each, strict=True))
    adamw(
        *(weights, gradients, means, squares, [], steps),
        has_complex=any(map(torch.is_complex, weights)),
        amsgrad=False,
        maximize=False,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        lr=group["lr"],
        weight_decay=group["weight_decay"],
        eps=group["eps"],
    )
