"""The optimizers that do a model's updates, inside whatever wraps them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.optim import Optimizer

from torchdelta.optimizer_steps import parameters_of
from torchdelta.tables.registry import torchrec_support


def working_optimizers(model: nn.Module, given: Iterable[Optimizer]) -> list[Optimizer]:
    """Those given, unwrapped, and those that the model's parameters run in backward.

    A fused one is left out: it is part of its table.
    """
    in_backward = (o for p in model.parameters() for o in getattr(p, "_in_backward_optimizers", ()))
    found = (each for outer in (*given, *in_backward) for each in _with_inner(outer))
    return list({id(each): each for each in found if not is_wrapper(each)}.values())


def wrappers(given: Iterable[Optimizer]) -> list[Optimizer]:
    return [each for outer in given for each in _with_inner(outer) if is_wrapper(each)]


def is_wrapper(optimizer: Optimizer) -> bool:
    return _inner(optimizer) is not None


@contextmanager
def apart_from_wrappers(optimizer: Optimizer) -> Iterator[None]:
    """For saving or loading. Wrappers share its containers, and keep state of their own there."""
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


def _with_inner(optimizer: Optimizer) -> Iterator[Optimizer]:
    yield optimizer
    for inner in _inner(optimizer) or ():
        yield from _with_inner(inner)


def _inner(optimizer: Optimizer) -> list[Optimizer] | None:
    support = torchrec_support("optimizers")
    return support.inner_optimizers(optimizer) if support else None
