"""The state that DDP keeps from step to step, which decides how a resumed step rounds.

DDP regroups its buckets after its first backward, in the order in which the gradients came. From
three ranks on, the order of an all-reduce's additions depends on a value's place in its bucket. So
a restore gives a new DDP the buckets that the old one had come to.
"""

from __future__ import annotations

import gc
import itertools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from torchdelta import _compat

Buckets = list[list[int]]


class Reducers:
    """The DDP wrappers in or around a model, over the ranks that save it."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._around: list[weakref.ref[Any]] | None = None
        self._known: weakref.WeakKeyDictionary[Any, Buckets] = weakref.WeakKeyDictionary()

    def state(self, size: int) -> list[dict[str, Any]]:
        return [
            {
                "buckets": self._buckets(ddp) if size > 2 else [],
                "views": _in_buckets(ddp) if size > 2 else [],
                "syncs_buffers": ddp.require_forward_param_sync,
            }
            for ddp in self._find(size)
        ]

    def offer(self, saved: Sequence[Mapping[str, Any]], size: int) -> list[Buckets | None]:
        """For each wrapper, its saved buckets, or None if it cannot take them."""
        self._around = None  # The program may have wrapped the model since.
        pairs = zip(self._find(size), saved, strict=False)
        return [state["buckets"] if _takes(ddp, state, size) else None for ddp, state in pairs]

    def load(
        self, saved: Sequence[Mapping[str, Any]], agreed: Sequence[Buckets | None], size: int
    ) -> None:
        """Call it once the gradients are back, with what `agree` made of all ranks' offers."""
        wrappers = self._find(size)
        for ddp, state, buckets in zip(wrappers, saved, agreed, strict=False):
            if buckets is not None:
                _renew(ddp, buckets, set(state["views"]))
                self._known[ddp] = buckets
        for ddp, state in zip(wrappers, saved, strict=False):
            ddp.require_forward_param_sync = bool(state["syncs_buffers"])
            if ddp.find_unused_parameters and not (ddp.static_graph or state["syncs_buffers"]):
                _compat.count_gradients_as_used(ddp)

    def _find(self, size: int) -> list[Any]:
        if size == 1:
            return []
        modules = list(self._model.modules())
        lookups = [each for module in modules for each in vars(module).get("_lookups", ())]
        found = [each for each in (*modules, *lookups) if isinstance(each, DistributedDataParallel)]
        if not found:  # The tracker may have been given the module that DDP wraps.
            if self._around is None:
                every = (
                    o for o in gc.get_objects() if issubclass(type(o), DistributedDataParallel)
                )
                self._around = [weakref.ref(o) for o in every if self._model in o.modules()]
            found = [ddp for each in self._around if len(self._around) == 1 and (ddp := each())]
        return [each for each in found if hasattr(each, "reducer")]

    def _buckets(self, ddp: Any) -> Buckets:
        if not self._known.get(ddp) and (ddp.static_graph or not ddp.find_unused_parameters):
            self._known[ddp] = _compat.next_buckets(ddp)
        return self._known.get(ddp, [])


def agree(offers: list[list[Buckets | None]]) -> list[Buckets | None]:
    """The first rank's, as DDP would choose, if every rank can take part."""
    can = [[buckets is not None for buckets in offer] for offer in offers]
    return offers[0] if can.count(can[0]) == len(can) else []


def _takes(ddp: Any, state: Mapping[str, Any], size: int) -> bool:
    # Ranks outside the group may not be restoring, and all must have the same buckets.
    if not (state["buckets"] or state["views"]) or ddp.process_group.size() != size:
        return False
    parameters, is_sparse = _compat.reduced_parameters(ddp)
    numbers = sorted(itertools.chain(*state["buckets"]))
    if numbers and numbers != list(range(len(parameters))):
        return False
    kinds = [{(parameters[n].dtype, is_sparse[n] and n + 1) for n in b} for b in state["buckets"]]
    return all(len(each) == 1 for each in kinds) and _compat.can_renew_reducer(ddp)


def _renew(ddp: Any, buckets: Buckets, views: set[int]) -> None:
    """A new reducer moves each gradient into its bucket, where it rounds in another way."""
    parameters = _compat.reduced_parameters(ddp)[0] if ddp.gradient_as_bucket_view else []
    apart = [(p, p.grad) for n, p in enumerate(parameters) if n not in views and p.grad is not None]
    for parameter, _ in apart:
        parameter.grad = None
    _compat.renew_reducer(ddp, buckets)
    for parameter, gradient in apart:
        parameter.grad = gradient


def _in_buckets(ddp: Any) -> list[int]:
    """The parameters whose gradients are views of a bucket."""
    parameters = _compat.reduced_parameters(ddp)[0] if ddp.gradient_as_bucket_view else []
    dense = ((n, p.grad) for n, p in enumerate(parameters) if p.grad is not None)
    return [number for number, each in dense if not each.is_sparse and each._base is not None]
