"""Reaching the optimizer of a table that was never told of it, to reset the state of some rows."""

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

from torchdelta.errors import TorchDeltaError


class Stepped(Protocol):
    weight: torch.nn.Parameter

    def _before_step(self, optimizer: Optimizer) -> None: ...

    def _after_step(self) -> None: ...


def follow_steps(table: Stepped) -> None:
    """Tells `table`, while it lives, of each step of any optimizer that has its weight."""
    _followers().add(table)


def row_states(optimizer: Optimizer, weight: torch.Tensor) -> dict[str, torch.Tensor]:
    states = {
        key: value
        for key, value in optimizer.state.get(weight, {}).items()
        if isinstance(value, torch.Tensor) and value.dim()
    }
    for key, state in states.items():
        if state.shape[1:] == weight.shape[1:] and len(state) > max(len(weight), 1):
            raise TorchDeltaError(
                f"{type(optimizer).__name__}'s {key!r} has {len(state):,} rows, and this rank's "
                f"table has {len(weight):,}. Call td.shard before the optimizer is built."
            )
    return {key: state for key, state in states.items() if len(state) == len(weight)}


def reset_rows(optimizer: Optimizer, states: dict[str, torch.Tensor], rows: torch.Tensor) -> None:
    """Writes through `.data`, so that a tracker does not take the whole tensor for changed."""
    for key, state in states.items():
        where = rows.to(state.device)
        if state.is_sparse:  # SGD's momentum.
            state._values().data[torch.isin(state._indices()[0], where)] = 0
        else:
            start = optimizer.defaults.get("initial_accumulator_value", 0) if key == "sum" else 0
            state.data.index_fill_(0, where, start)


@functools.cache
def _followers() -> weakref.WeakSet[Stepped]:
    # One pair of hooks for good: the collector could remove one while torch loops over them.
    tables: weakref.WeakSet[Stepped] = weakref.WeakSet()

    def stepped_by(optimizer: Optimizer) -> list[Stepped]:
        held = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        return [table for table in list(tables) if id(table.weight) in held]

    def before(optimizer: Optimizer, *_: Any) -> None:
        for table in stepped_by(optimizer):
            table._before_step(optimizer)

    def after(optimizer: Optimizer, *_: Any) -> None:
        for table in stepped_by(optimizer):
            table._after_step()

    register_optimizer_step_pre_hook(torch.compiler.disable(before))
    register_optimizer_step_post_hook(torch.compiler.disable(after))
    return tables
