"""Hooks into torch that keep nothing alive, and leave a model safe to copy and compile."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


class WeakHook:
    """Calls a method for as long as its object lives. In a copy of the model it does nothing."""

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = method and weakref.WeakMethod(method)

    def __call__(self, *args: Any) -> None:
        # Tracing would break the graph here. The gradients name the same rows, at the step.
        if not torch.compiler.is_compiling() and self._method and (method := self._method()):
            method(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakHook, ()


class StepListener(Protocol):
    def before_optimizer_step(self, optimizer: Optimizer) -> None: ...

    def after_optimizer_step(self, optimizer: Optimizer) -> None: ...


def listen_to_optimizers(listener: StepListener) -> None:
    """Tells `listener`, while it lives, of every step of every optimizer in the process."""
    _listeners().add(listener)


@functools.cache
def _listeners() -> weakref.WeakSet[StepListener]:
    # One pair of hooks for good: the collector could remove one while torch loops over them.
    listeners: weakref.WeakSet[StepListener] = weakref.WeakSet()

    def before(optimizer: Optimizer, *_: Any) -> None:
        for listener in list(listeners):
            listener.before_optimizer_step(optimizer)

    def after(optimizer: Optimizer, *_: Any) -> None:
        for listener in list(listeners):
            listener.after_optimizer_step(optimizer)

    register_optimizer_step_pre_hook(torch.compiler.disable(before))
    register_optimizer_step_post_hook(torch.compiler.disable(after))
    return listeners
