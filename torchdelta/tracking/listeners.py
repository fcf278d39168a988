"""A hook that keeps nothing alive, and leaves a model safe to copy and compile."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch


class WeakHook:
    """Calls a method for as long as its object lives. In a copy of the model it does nothing.

    A tracked model that was pickled names this class, so it must stay in this module.
    """

    def __init__(self, method: Callable[..., None] | None = None) -> None:
        self._method = method and weakref.WeakMethod(method)

    def __call__(self, *args: Any) -> None:
        # Tracing would break the graph here. The gradients name the same rows, at the step.
        if not torch.compiler.is_compiling() and self._method and (method := self._method()):
            method(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakHook, ()
