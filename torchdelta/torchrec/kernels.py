"""The writes of fbgemm's kernels, which update their tables inside backward."""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from torchdelta import devices, graphs, writes
from torchdelta.arrays import Ints, all_below
from torchdelta.tables.base import OnChange, RowTable
from torchdelta.torchrec.optimizers import states_of
from torchdelta.tracking.device_marks import DeviceMarks

Lookup = Callable[[Any], tuple[torch.Tensor, torch.Tensor]]
"""From a kernel's arguments to its ids, and where each feature's begin and the last one's end."""

_LIBRARIES = ("torchrec", "fbgemm_gpu", "torch.distributed")

_KERNELS: weakref.WeakKeyDictionary[nn.Module, KernelUpdates] = weakref.WeakKeyDictionary()
_SEARCHED: weakref.WeakSet[nn.Module] = weakref.WeakSet()


class _Listener(NamedTuple):
    hook: OnChange
    features: range
    table: weakref.ref[RowTable]
    rows: int


class KernelUpdates:
    """Names the rows that one kernel updates, and keeps that from counting as an edit.

    On a device, it marks the rows of all its tables in one map there, and names them at `flush`.
    `tensors` has one view of each storage that the kernel writes.
    """

    def __init__(self, kernel: Any, lookup: Lookup) -> None:
        self._lookup, self._kernel = lookup, weakref.ref(kernel)
        self._listeners: dict[object, _Listener] = {}
        self._forward_hooks: list[RemovableHandle] = []
        self._looking_up: writes.Watched = []
        self._marks: _KernelMarks | None = None
        self._flushed_at: int | None = None  # The uses of graphs, until its cache may be written.
        operator = kernel._emb_module
        states = [state for table in states_of(operator) for state in table.values()]
        writes.account_for(views := [*operator.split_embedding_weights(), *states])
        self.tensors = list({view.untyped_storage(): view for view in views}.values())

    @classmethod
    def of(cls, kernel: nn.Module, lookup: Lookup) -> KernelUpdates:
        if kernel not in _KERNELS:
            _KERNELS[kernel] = cls(kernel, lookup)
        return _KERNELS[kernel]

    def listen(self, hook: OnChange, features: range, table: RowTable, undo: ExitStack) -> None:
        """Gives `hook` the table's rows that the ids of those features mean."""
        key, self._flushed_at = object(), None
        self._drain()
        self._marks = None
        self._listeners[key] = _Listener(hook, features, weakref.ref(table), table.layout.rows)
        if not self._forward_hooks and (kernel := self._kernel()):
            # A break in the graph is better than an update that nobody sees.
            after = torch.compiler.disable(partial(KernelUpdates._after_lookup, self))
            self._forward_hooks = [kernel.register_forward_hook(after, always_call=True)]
            if any(map(devices.is_on_device, self.tensors)):
                before = torch.compiler.disable(partial(KernelUpdates._before_lookup, self))
                self._forward_hooks.append(kernel.register_forward_pre_hook(before))
        undo.callback(self._forget, key)

    def flush(self) -> None:
        """Names the rows that are marked, and writes the kernel's cache back to its tables."""
        self._drain()
        kernel = self._kernel()
        if kernel and not (self._listeners and self._flushed_at == graphs.uses()):
            if has_cache(kernel._emb_module):
                with writes.announced_writes(*self.tensors):
                    kernel._emb_module.flush()
                devices.synchronize()  # The host can read such a table.
            self._flushed_at = graphs.uses()

    def _forget(self, key: object) -> None:
        self._listeners.pop(key, None)
        while self._forward_hooks and not self._listeners:
            self._forward_hooks.pop().remove()

    def _before_lookup(self, *_: object) -> None:
        """A CUDA kernel asks for write access even to read."""
        self._looking_up = writes.before_announced_writes(self.tensors)

    def _after_lookup(self, _: nn.Module, args: Any, output: torch.Tensor | None) -> None:
        watched, self._looking_up = self._looking_up, []
        writes.after_announced_writes(watched)
        if node := getattr(output, "grad_fn", None):
            watched = []
            node.register_prehook(partial(self._before_update, args, watched))
            node.register_hook(partial(self._after_update, watched))

    def _before_update(self, args: Any, watched: list[Any], _: object) -> None:
        self._flushed_at = None
        if not graphs.is_capturing():
            self._name_rows(*self._lookup(args))
        watched[:] = writes.before_announced_writes(self.tensors)

    def _after_update(self, watched: list[Any], *_: object) -> None:
        writes.after_announced_writes(watched)

    def _name_rows(self, values: torch.Tensor, ends: torch.Tensor) -> None:
        listeners = [each for each in list(self._listeners.values()) if each.rows]
        tables = filter(None, (each.table() for each in listeners))
        if devices.is_on_device(values) and not any(table.needs_old_rows for table in tables):
            self._marks = self._marks or _KernelMarks(listeners, len(ends) - 1, values.device)
            self._marks.add(values, ends)
            values, ends = torch.empty(0, device="cpu"), torch.zeros_like(ends, device="cpu")
        elif (kernel := self._kernel()) and has_cache(kernel._emb_module):
            self.flush()  # The listeners read the rows as they are before the update.
            self._flushed_at = None
        ids, edges = values.to("cpu", torch.int64).numpy(), ends.tolist()
        for hook, features, _, rows in listeners:
            hook(rows_hit(ids[edges[features.start] : edges[features.stop]], rows))

    def _drain(self) -> None:
        for features, ids in self._marks.drain() if self._marks else ():
            for listener in list(self._listeners.values()):
                if listener.features == features:
                    listener.hook(ids)


class _KernelMarks:
    """One map for the rows of all tables that are listened to, laid end to end."""

    def __init__(self, listeners: Sequence[_Listener], features: int, device: torch.device) -> None:
        sizes = {each.features: each.rows for each in listeners}
        starts = list(itertools.accumulate(sizes.values(), initial=0))
        self._spans = dict(zip(sizes, itertools.pairwise(starts), strict=True))
        # For each feature, and for ids past the last: its table's first row, and how many it has.
        by_feature = np.tile([[starts[-1]], [0]], features + 1)
        for own, (start, stop) in self._spans.items():
            by_feature[:, own.start : own.stop] = [[start], [stop - start]]
        self._by_feature = torch.from_numpy(by_feature).to(device)
        self._marks = DeviceMarks(starts[-1], device)

    def add(self, ids: torch.Tensor, ends: torch.Tensor) -> None:
        places = torch.arange(len(ids), device=ids.device)
        features = torch.searchsorted(ends[1:].long().contiguous(), places, right=True)
        first, rows = self._by_feature.index_select(1, features)
        self._marks.add(ids.where((ids >= 0) & (ids < rows), 0) + first)

    def drain(self) -> Iterator[tuple[range, Ints]]:
        for ids in self._marks.drain():
            for features, span in self._spans.items():
                yield features, ids[slice(*ids.searchsorted(span))] - span[0]


def has_cache(operator: Any) -> bool:
    """Whether it has rows in host memory, of which the newest may be in a cache on its device."""
    cache = getattr(operator, "lxu_cache_weights", None)
    return cache is not None and bool(cache.numel())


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
