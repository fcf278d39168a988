"""Gradients that are neither applied nor cleared. `.grad` cannot tell: a step leaves it set."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from torchdelta import graphs
from torchdelta.checkpoint.moved_gradients import merge, places_of
from torchdelta.devices import is_on_device
from torchdelta.optimizer_steps import listen_to_optimizers, parameters_of
from torchdelta.storage.tensors import laid_out_as
from torchdelta.tables.layout import is_dtensor, local_part
from torchdelta.tables.optimizers import with_wrapped
from torchdelta.tracking.versions import GradientVersion

# A gradient that is spent but still set. It comes back as zeros, because after
# `zero_grad(set_to_none=False)` an optimizer steps a parameter that it would skip with None.
_SPENT_DENSE, _SPENT_SPARSE = "dense", "sparse"


class Gradients:
    """Follows the optimizers' steps, to store the gradients that a resume still needs."""

    def __init__(self, model: torch.nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self._stepping, self.steps = with_wrapped(optimizers), 0
        self._applied: dict[int, GradientVersion] = {}
        for parameter in self._parameters():
            self._trust_graphs_with(parameter)
        listen_to_optimizers(self)

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Only the end of a step matters."""

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        if optimizer in self._stepping:
            self.steps += 1
            for parameter in parameters_of(optimizer):
                if parameter.grad is not None:
                    self._applied[id(parameter)] = GradientVersion.of(parameter.grad)

    def any_pending(self) -> bool:
        return any(map(self._is_pending, self._parameters()))

    def state(self) -> dict[str, Any]:
        """For each parameter of each optimizer: its pending gradient, a spent mark, or None."""
        entries = [self._entry(parameter) for parameter in self._parameters()]
        if not any(map(torch.is_tensor, entries)):
            return {"gradients": entries}
        return {"gradients": entries, "gradient_places": places_of(self._model, self._parameters())}

    def moved(self, ranks: Iterable[Mapping[str, Any]], size: int) -> Sequence[Any]:
        """What to `load` in another layout, from the states of all ranks that saved."""
        parameters = self._parameters()
        return merge(parameters, places_of(self._model, parameters), ranks, size)

    def load(self, entries: Sequence[Any] | None) -> None:
        for index, parameter in enumerate(self._parameters()):
            entry, local = entries[index] if entries else None, local_part(parameter)
            if entry is None and _may_be_in_a_graph(parameter.grad):
                entry = _SPENT_DENSE
            if is_spent := isinstance(entry, str):
                entry = _sparse_zeros(local) if entry == _SPENT_SPARSE else torch.zeros_like(local)
            if entry is None:
                parameter.grad = None
                continue
            _set_gradient(parameter, entry.to(parameter.device))
            if is_spent:
                self._trust_graphs_with(parameter)

    def _trust_graphs_with(self, parameter: torch.Tensor) -> None:
        """A replay fills a gradient and applies it unseen, so it would seem pending for ever."""
        if parameter.grad is not None and _may_be_in_a_graph(parameter.grad):
            self._applied[id(parameter)] = GradientVersion.of(parameter.grad)

    def _parameters(self) -> list[torch.Tensor]:
        return [p for optimizer in self._optimizers for p in parameters_of(optimizer)]

    def _entry(self, parameter: torch.Tensor) -> Any:
        if parameter.grad is None:
            return None
        if self._is_pending(parameter):
            return local_part(parameter.grad)
        return _SPENT_SPARSE if parameter.grad.is_sparse else _SPENT_DENSE

    def _is_pending(self, parameter: torch.Tensor) -> bool:
        gradient, applied = parameter.grad, self._applied.get(id(parameter))
        if gradient is None or (applied and applied.matches(gradient)):
            return False
        if gradient.layout is torch.strided:
            return bool(local_part(gradient).any())
        return bool(gradient._nnz() if gradient.is_sparse else gradient.values().any())


def _may_be_in_a_graph(gradient: torch.Tensor | None) -> bool:
    return bool(graphs.uses()) and gradient is not None and is_on_device(gradient)


def _set_gradient(parameter: torch.Tensor, local: torch.Tensor) -> None:
    if is_dtensor(parameter):
        parameter.grad = torch.empty_like(parameter)
        local_part(parameter.grad).copy_(local)
        return
    own = parameter.grad
    if own is not None and is_on_device(own) and own.layout is local.layout is torch.strided:
        own.copy_(local)  # A graph may have its address.
        return
    # A TorchRec table's gradient is a view of its kernel's, which must be there first.
    kernel_weights = getattr(parameter, "_original_tensor", None)
    if kernel_weights is not None and kernel_weights.grad is None:
        kernel_weights.grad = torch.zeros_like(kernel_weights)
    parameter.grad = laid_out_as(parameter, local)


def _sparse_zeros(parameter: torch.Tensor) -> torch.Tensor:
    ids = torch.empty(1, 0, dtype=torch.int64, device=parameter.device)
    values = parameter.new_empty(0, *parameter.shape[1:])  # No view: backward grows it in place.
    return torch.sparse_coo_tensor(ids, values, parameter.shape, check_invariants=True)
