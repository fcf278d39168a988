"""Hearing of the updates of optimizers that nobody told us of."""

from __future__ import annotations

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook


class StepListener(Protocol):
    """Nothing but the update runs between the two calls: no hook of the program, and no closure."""

    def before_optimizer_step(self, optimizer: Optimizer) -> None: ...

    def after_optimizer_step(self, optimizer: Optimizer) -> None: ...


_LISTENERS: weakref.WeakKeyDictionary[StepListener, None] = weakref.WeakKeyDictionary()
_GLOBAL_HOOKS: list[object] = []
_KEY: Any = "torchdelta"  # In an optimizer's own dicts of hooks, where torch's keys are numbers.


def listen_to_optimizers(listener: StepListener) -> None:
    """Tells `listener` of every optimizer's steps while it lives. Earlier ones hear first."""
    if not _GLOBAL_HOOKS:  # One for good: the collector could remove it while torch loops.
        _GLOBAL_HOOKS.append(register_optimizer_step_pre_hook(torch.compiler.disable(_enclose)))
    _LISTENERS[listener] = None


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _enclose(optimizer: Any, *_: Any) -> None:
    """Makes ours the last hook before the update and the first after it.

    Global hooks run outside an optimizer's own, and those may edit gradients or weights.
    """
    before, after = optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks
    if _KEY not in before:
        after[_KEY] = torch.compiler.disable(_after)
        before[_KEY] = torch.compiler.disable(_before)
    before.move_to_end(_KEY)
    after.move_to_end(_KEY, last=False)


def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    wrapped: Any = None
    if callable(kwargs.get("closure")):
        wrapped = args, {**kwargs, "closure": _then_tell(kwargs["closure"], optimizer)}
    elif len(args) > 1 and callable(args[1]) and _takes_closure(type(optimizer).step):
        wrapped = (args[0], _then_tell(args[1], optimizer), *args[2:]), kwargs
    # Those of torch call a closure before they write, so the last step's gradient is none of it.
    if not (wrapped and type(optimizer).__module__.startswith(("torch.optim", "torchdelta"))):
        _tell_before(optimizer)
    return wrapped


@functools.cache
def _takes_closure(step: Callable[..., Any]) -> bool:
    return list(inspect.signature(step).parameters)[1:2] == ["closure"]


def _then_tell(closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _tell_before(optimizer)
        return loss

    return torch.compiler.disable(run, recursive=False)


def _tell_before(optimizer: Optimizer) -> None:
    for listener in list(_LISTENERS):
        listener.before_optimizer_step(optimizer)


def _after(optimizer: Optimizer, *_: Any) -> None:
    for listener in list(_LISTENERS):
        listener.after_optimizer_step(optimizer)
