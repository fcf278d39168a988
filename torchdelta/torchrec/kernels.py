"""The writes of fbgemm's kernels, which update their tables inside backward."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from torchdelta import writes
from torchdelta.arrays import Ints, all_below
from torchdelta.tables.base import OnChange
from torchdelta.torchrec.optimizers import states_of

Lookup = Callable[[Any], tuple[torch.Tensor, Sequence[int]]]
"""From a kernel's arguments to its ids, and where each feature's begin and the last one's end."""

_LIBRARIES = ("torchrec", "fbgemm_gpu", "torch.distributed")

_KERNELS: weakref.WeakKeyDictionary[nn.Module, KernelUpdates] = weakref.WeakKeyDictionary()
_SEARCHED: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class KernelUpdates:
    """Names the rows that one kernel is about to update, and keeps that from counting as an edit.

    `tensors` has one view of each storage that the kernel writes.
    """

    def __init__(self, kernel: Any, lookup: Lookup) -> None:
        self._lookup, self._kernel = lookup, weakref.ref(kernel)
        self._listeners: dict[object, tuple[OnChange, range, int]] = {}
        self._forward_hook: RemovableHandle | None = None
        operator = kernel._emb_module
        states = [state for table in states_of(operator) for state in table.values()]
        writes.account_for(views := [*operator.split_embedding_weights(), *states])
        self.tensors = list({view.untyped_storage(): view for view in views}.values())

    @classmethod
    def of(cls, kernel: nn.Module, lookup: Lookup) -> KernelUpdates:
        if kernel not in _KERNELS:
            _KERNELS[kernel] = cls(kernel, lookup)
        return _KERNELS[kernel]

    def listen(self, hook: OnChange, features: range, rows: int, undo: ExitStack) -> None:
        """Gives `hook` the ids of those features, for a table of so many rows."""
        key = object()
        self._listeners[key] = hook, features, rows
        if self._forward_hook is None and (kernel := self._kernel()):
            # A break in the graph is better than an update that nobody sees.
            after = torch.compiler.disable(partial(KernelUpdates._after_lookup, self))
            self._forward_hook = kernel.register_forward_hook(after)
        undo.callback(self._forget, key)

    def _forget(self, key: object) -> None:
        self._listeners.pop(key, None)
        if self._forward_hook and not self._listeners:
            self._forward_hook.remove()
            self._forward_hook = None

    def _after_lookup(self, _: nn.Module, args: Any, output: torch.Tensor) -> None:
        if node := output.grad_fn:
            watched: list[Any] = []
            node.register_prehook(partial(self._before_update, args, watched))
            node.register_hook(partial(self._after_update, watched))

    def _before_update(self, args: Any, watched: list[Any], _: object) -> None:
        values, ends = self._lookup(args)
        ids = values.to("cpu", torch.int64).numpy()
        for hook, features, rows in list(self._listeners.values()):
            if rows:
                hook(rows_hit(ids[ends[features.start] : ends[features.stop]], rows))
        watched[:] = writes.before_announced_writes(self.tensors)

    def _after_update(self, watched: list[Any], *_: object) -> None:
        writes.after_announced_writes(watched)


def rows_hit(ids: Ints, rows: int) -> Ints:
    """The rows that a kernel takes those local ids for: one that is out of range means row 0."""
    return ids if all_below(ids, rows) else np.where((ids >= 0) & (ids < rows), ids, 0)


def account_for_views(collection: nn.Module) -> None:
    """Vouches for the views of its tables that a collection holds: slices, shards and moments."""
    if collection in _SEARCHED:
        return
    _SEARCHED.add(collection)
    found: dict[int, Any] = {id(collection): collection}
    unsearched: list[Any] = [collection]
    while unsearched:
        holder = unsearched.pop()
        with torch._C.DisableTorchFunctionSubclass():  # A ShardedTensor would refuse to say.
            base = holder._base if isinstance(holder, torch.Tensor) else None
        for held in (base, *gc.get_referents(holder), *getattr(holder, "__dict__", {}).values()):
            if id(held) not in found and _may_hold_views(type(held)):
                found[id(held)] = held
                unsearched.append(held)
    writes.account_for(each for each in found.values() if _is_view(each))


def _may_hold_views(kind: type) -> bool:
    is_container = issubclass(kind, dict | list | tuple | nn.Module | torch.Tensor)
    return is_container or (kind.__module__.startswith(_LIBRARIES) and not issubclass(kind, type))


def _is_view(value: Any) -> bool:
    is_local = type(value) is torch.Tensor or nn.Parameter in type(value).__mro__
    return is_local and value.layout is torch.strided
