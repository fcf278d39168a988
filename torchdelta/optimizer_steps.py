"""Hearing of the steps of optimizers that nobody told us of."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class StepListener(Protocol):
    def before_optimizer_step(self, optimizer: Optimizer) -> None: ...

    def after_optimizer_step(self, optimizer: Optimizer) -> None: ...


def listen_to_optimizers(listener: StepListener) -> None:
    """Tells `listener` of every optimizer's steps while it lives. Earlier ones hear first."""
    _listeners()[listener] = None


@functools.cache
def _listeners() -> weakref.WeakKeyDictionary[StepListener, None]:
    # One pair of hooks for good: the collector could remove one while torch loops over them.
    listeners: weakref.WeakKeyDictionary[StepListener, None] = weakref.WeakKeyDictionary()

    def before(optimizer: Optimizer, *_: Any) -> None:
        for listener in list(listeners):
            listener.before_optimizer_step(optimizer)

    def after(optimizer: Optimizer, *_: Any) -> None:
        for listener in list(listeners):
            listener.after_optimizer_step(optimizer)

    register_optimizer_step_pre_hook(torch.compiler.disable(before))
    register_optimizer_step_post_hook(torch.compiler.disable(after))
    return listeners


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
