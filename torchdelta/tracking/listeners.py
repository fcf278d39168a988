"""A hook that keeps nothing alive, and leaves a model safe to copy and compile."""

from __future__ import annotations

import weakref
from typing import Any

import torch


class WeakHook:
    """Calls a method for as long as its object lives. In a copy of the model it does nothing.

    A tracked model that was pickled names this class, so it must stay in this module.
    """

    def __init__(self, method: Any = None) -> None:
        # Apart, since a WeakMethod takes longer to call than most of these methods do.
        self._owner = method and weakref.ref(method.__self__)
        self._function = method and method.__func__

    def __call__(self, *args: Any) -> None:
        # Tracing would break the graph here. The gradients name the same rows, at the step.
        if not torch.compiler.is_compiling() and self._owner and (owner := self._owner()):
            self._function(owner, *args)

    def __reduce__(self) -> tuple[Any, ...]:
        return WeakHook, ()
