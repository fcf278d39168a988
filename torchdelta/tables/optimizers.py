"""The optimizers that do a model's updates, inside whatever wraps them."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from torchdelta.errors import CheckpointError
from torchdelta.optimizer_steps import parameters_of
from torchdelta.tables.registry import torchrec_support


def working_optimizers(model: nn.Module, given: Iterable[Optimizer]) -> list[Optimizer]:
    """Those given, unwrapped, and those that the model's parameters run in backward.

    A fused one is left out: it is part of its table.
    """
    in_backward = (o for p in model.parameters() for o in getattr(p, "_in_backward_optimizers", ()))
    found = (each for outer in (*given, *in_backward) for each in _with_inner(outer))
    return list({id(each): each for each in found if not is_wrapper(each)}.values())


def with_wrapped(optimizers: Iterable[Optimizer]) -> list[Optimizer]:
    """These, each before any that it holds and hands its steps to, as Accelerate's wrapper does.

    Such a wrapper is saved and loaded itself, since it may add to the state of the one inside.
    """
    found = list(optimizers)
    for optimizer in found:
        found += [each for each in _held_by(optimizer) if not any(each is o for o in found)]
    return found


def is_partitioned(optimizer: Optimizer) -> bool:
    """Whether it is a ZeroRedundancyOptimizer: each rank has the state of only some parameters."""
    module = sys.modules.get("torch.distributed.optim.zero_redundancy_optimizer")
    return module is not None and isinstance(optimizer, module.ZeroRedundancyOptimizer)


def local_optimizer(optimizer: Any) -> Optimizer:
    """The part of it that has this rank's state."""
    if not is_partitioned(optimizer):
        return optimizer
    if not isinstance(local := getattr(optimizer, "optim", None), Optimizer):
        raise CheckpointError(
            "a ZeroRedundancyOptimizer with `overlap_with_ddp` cannot load a state before it has "
            "trained, so it could not be restored. Build it without that."
        )
    return local


def state_of(optimizer: Optimizer, parameter: torch.Tensor) -> dict[str, Any]:
    """Its live state for a parameter. A wrapper need not show any."""
    return getattr(optimizer, "state", {}).get(parameter, {})


def state_dict_of(optimizer: Optimizer) -> Any:
    """Its state dict, or for a partitioned one this rank's part of that. Local."""
    if not is_partitioned(optimizer):
        with apart_from_wrappers(optimizer):
            return optimizer.state_dict()
    own, numbered = local_optimizer(optimizer).state, enumerate(parameters_of(optimizer))
    return Optimizer.state_dict(optimizer) | {"state": {n: own[p] for n, p in numbered if p in own}}


def wrapped_left_out(optimizer: Optimizer, saved: Any) -> dict[int, Any]:
    """The state dicts that `saved` lacks, as SAM's does, by their place in `with_wrapped`."""
    wrapped = [] if is_partitioned(optimizer) else with_wrapped([optimizer])[1:]
    has = set(map(id, tree_leaves(saved))) if wrapped else set()
    return {
        number: state_dict_of(inner)
        for number, inner in enumerate(wrapped, 1)
        if not has.issuperset(map(id, tree_leaves(list(vars(inner).get("state", {}).values()))))
    }


def wrappers(given: Iterable[Optimizer]) -> list[Optimizer]:
    return [each for outer in given for each in _with_inner(outer) if is_wrapper(each)]


def is_wrapper(optimizer: Optimizer) -> bool:
    return _inner(optimizer) is not None


@contextmanager
def apart_from_wrappers(optimizer: Optimizer) -> Iterator[None]:
    """For saving or loading. Wrappers share its containers, and keep state of their own there."""
    with ExitStack() as stack:
        for each in with_wrapped([optimizer]):
            if {"state", "param_groups"} <= vars(each).keys():
                stack.enter_context(_in_its_containers(each))
        yield


@contextmanager
def _in_its_containers(optimizer: Optimizer) -> Iterator[None]:
    state, groups, own = optimizer.state, optimizer.param_groups, parameters_of(optimizer)
    owned = set(map(id, own))
    foreign = {k: state.pop(k) for k in list(state) if torch.is_tensor(k) and id(k) not in owned}
    try:
        yield
    finally:
        if optimizer.state is not state:  # Torch loads into new containers.
            state.clear()
            state.update(optimizer.state)
        for group, loaded in zip(groups, optimizer.param_groups, strict=True):
            if group is not loaded:
                group.clear()
                group.update(loaded)
        optimizer.state, optimizer.param_groups = state, groups
        state.update(foreign)


def _held_by(optimizer: Optimizer) -> Iterator[Optimizer]:
    for value in vars(optimizer).values():
        members = value.values() if type(value) is dict else value
        for each in members if type(value) in (dict, list, tuple) else [value]:
            if isinstance(each, Optimizer):
                yield each


def _with_inner(optimizer: Optimizer) -> Iterator[Optimizer]:
    yield optimizer
    for inner in _inner(optimizer) or ():
        yield from _with_inner(inner)


def _inner(optimizer: Optimizer) -> list[Optimizer] | None:
    support = torchrec_support("optimizers")
    return support.inner_optimizers(optimizer) if support else None
