"""TorchRec's optimizers: the wrappers, and the one that is fused into a kernel."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.optim import Optimizer
from torchrec.optim.fused import FusedOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper, OptimizerWrapper

from torchdelta.tables.base import FusedState

# As the optimizers are called that do the same to an unsharded table.
_KINDS = {
    EmbOptimType.SGD: "SGD",
    EmbOptimType.EXACT_SGD: "SGD",
    EmbOptimType.EXACT_ADAGRAD: "Adagrad",
    EmbOptimType.EXACT_ROWWISE_ADAGRAD: "RowWiseAdagrad",
    EmbOptimType.ADAM: "Adam",
}
_AVERAGING = (EmbOptimType.ENSEMBLE_ROWWISE_ADAGRAD, EmbOptimType.EMAINPLACE_ROWWISE_ADAGRAD)

# fbgemm cuts the views for all of a kernel's tables at each call.
_STATES: weakref.WeakKeyDictionary[nn.Module, list[Any]] = weakref.WeakKeyDictionary()


def inner_optimizers(optimizer: Optimizer) -> list[Optimizer] | None:
    """Those that it hands its steps to, or None if it takes them itself."""
    if isinstance(optimizer, CombinedOptimizer):
        return [inner for _, inner in optimizer.optimizers]
    if isinstance(optimizer, KeyedOptimizerWrapper | OptimizerWrapper):
        return [optimizer._optimizer]
    return [] if isinstance(optimizer, FusedOptimizer) else None


class KernelOptimizer(FusedState):
    """The optimizer of a table whose local shards, of `rows` in all, are `operator`'s `places`.

    `owners` are the optimizers through which a program reaches the operator, and `groups` theirs.
    """

    def __init__(
        self, operator: Any, places: list[int], rows: int, owners: list[Optimizer]
    ) -> None:
        self._operator, self._places, self._rows = operator, places, rows
        rule = operator.optimizer
        self.kind, self.moves_every_row = _KINDS.get(rule, str(rule)), rule in _AVERAGING
        self.groups = [owner.param_groups[0] for owner in owners]

    def moments(self) -> dict[str, torch.Tensor]:
        states = states_of(self._operator)
        first = states[self._places[0]] if states else {}
        # A table's shards follow one another, as those of its weight do.
        return {
            name: state.as_strided((self._rows, state[0].numel()), (state[0].numel(), 1))
            for name, state in first.items()
            if name != "iter" and len(state)
        }

    def purge_cache(self) -> None:
        self._operator.reset_cache_states()

    def counters(self) -> dict[str, Any]:
        """The numbers that it keeps outside its groups."""
        return {"lr": self._operator.get_learning_rate(), "iter": int(self._operator.iter)}

    def load_counters(self, counters: dict[str, Any]) -> None:
        if self._operator.optimizer != EmbOptimType.NONE:
            self._operator.set_learning_rate(counters["lr"])
        for counter in (self._operator.iter, self._operator.iter_cpu):
            counter.fill_(counters.get("iter", 0))


def states_of(operator: Any) -> list[Any]:
    if operator not in _STATES:
        is_stateless = operator.optimizer == EmbOptimType.NONE
        _STATES[operator] = [] if is_stateless else operator.get_optimizer_state()
    return _STATES[operator]
