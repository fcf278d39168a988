"""Noticing an optimizer that trains the model, and that no checkpoint would store."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Iterable

from torch import nn
from torch.optim import Optimizer

from torchdelta.optimizer_steps import listen_to_optimizers, parameters_of
from torchdelta.tables.optimizers import is_wrapper, with_wrapped

logger = logging.getLogger("torchdelta")


class LeftOutOptimizers:
    """Warns once of each, at its first step. `stored` has the objects whose state is saved."""

    def __init__(self, model: nn.Module, stored: Iterable[object]) -> None:
        self._model = model
        self._seen = weakref.WeakSet(with_wrapped(o for o in stored if isinstance(o, Optimizer)))
        listen_to_optimizers(self)

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        """Only after a step is it known to have a state."""

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        if optimizer in self._seen or is_wrapper(optimizer):
            return
        self._seen.add(optimizer)
        is_ours = not set(map(id, self._model.parameters())).isdisjoint(
            map(id, parameters_of(optimizer))
        )
        if is_ours and any(getattr(optimizer, "state", {}).values()):
            logger.warning(
                "The tracker was not given an optimizer of its model, a %s, so checkpoints lack "
                "its state. Pass it as `optimizer`.",
                type(optimizer).__name__,
            )
