"""Reaching the optimizer of a table that was never told of it, to reset the state of some rows."""

from __future__ import annotations

import weakref
from typing import Protocol

import torch
from torch.optim import Optimizer

from torchdelta.errors import TorchDeltaError
from torchdelta.optimizer_steps import listen_to_optimizers, parameters_of
from torchdelta.writes import announced_writes


class Stepped(Protocol):
    weight: torch.nn.Parameter

    def _before_step(self, optimizer: Optimizer) -> None: ...

    def _after_step(self) -> None: ...


class _Followers:
    """One listener for all tables, so that a step looks through its parameters only once."""

    def __init__(self) -> None:
        self.tables: weakref.WeakSet[Stepped] = weakref.WeakSet()

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        for table in self._stepped_by(optimizer):
            table._before_step(optimizer)

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        for table in self._stepped_by(optimizer):
            table._after_step()

    def _stepped_by(self, optimizer: Optimizer) -> list[Stepped]:
        held = set(map(id, parameters_of(optimizer)))
        return [table for table in list(self.tables) if id(table.weight) in held]


_FOLLOWERS = _Followers()


def follow_steps(table: Stepped) -> None:
    """Tells `table`, while it lives, of each step of any optimizer that has its weight."""
    _FOLLOWERS.tables.add(table)
    listen_to_optimizers(_FOLLOWERS)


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
            with announced_writes(state):
                state.data.index_fill_(0, where, start)
