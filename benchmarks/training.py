"""The standard workload's model and optimizer together, and the least that a delta can cost."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from measuring import seconds
from torch import nn
from workload import WIDTH, Batch, Workload, adagrad, train_step

from torchdelta import optimizer_steps
from torchdelta._compat import memory_of


class Trainer:
    def __init__(self, workload: Workload) -> None:
        self.model = workload.model()
        self.optimizer = adagrad(self.model)
        self.nbytes = sum(tensor.nbytes for tensor in self.state().values())

    def twin(self) -> Trainer:
        """One that trains the very same memory, unseen by any tracker or hook of this one.

        On a virtual machine, two copies of a model can differ by a fifth in speed. What is saved
        beside a twin is not exact, and takes the same work.
        """
        aliases = {}
        moments = [state["sum"] for state in self.optimizer.state.values()]
        for tensor in (*self.model.parameters(), *moments):
            alias = torch.frombuffer(memory_of(tensor), dtype=tensor.dtype).view(tensor.shape)
            aliases[id(tensor)] = nn.Parameter(alias) if tensor.requires_grad else alias
        twin = copy.deepcopy(self, aliases)
        twin.__class__ = _Unheard
        return twin

    def step(self, batch: Batch) -> None:
        train_step(self.model, self.optimizer, batch)

    def steps(self, batches: list[Batch]) -> None:
        for batch in batches:
            self.step(batch)

    def state(self) -> dict[str, torch.Tensor]:
        """The live weights and moments."""
        state = self.model.state_dict()
        for key, parameter in self.model.named_parameters():
            state[f"{key}.sum"] = self.optimizer.state[parameter]["sum"]
        return state

    def gather(self) -> Callable[[list[Batch]], float]:
        """Times a bare `index_select` of some batches' rows, into a buffer that is reused."""
        weights = [table.weight for table in self.model.tables]
        pairs = [(weight.detach(), self.optimizer.state[weight]["sum"]) for weight in weights]
        room = torch.empty(0, WIDTH)

        def select(ids: list[torch.Tensor], buffers: Sequence[torch.Tensor]) -> None:
            for rows, pair, buffer in zip(ids, pairs, buffers, strict=True):
                for tensor, half in zip(pair, buffer.chunk(2), strict=True):
                    torch.index_select(tensor, 0, rows, out=half)

        def time_it(batches: list[Batch]) -> float:
            nonlocal room
            ids = [line.unique() for line in torch.cat([batch["ids"] for batch in batches], dim=1)]
            sizes = [2 * len(rows) for rows in ids]
            room = room if sum(sizes) <= len(room) else torch.zeros(sum(sizes) * 5 // 4, WIDTH)
            return seconds(select, ids, room[: sum(sizes)].split(sizes))

        return time_it


class _Unheard(Trainer):
    def step(self, batch: Batch) -> None:
        listeners, optimizer_steps._LISTENERS = optimizer_steps._LISTENERS, {}
        super().step(batch)
        optimizer_steps._LISTENERS = listeners


def save_with_fsync(trainer: Trainer, folder: Path) -> None:
    with open(folder / "all.pt", "wb") as file:
        torch.save(trainer.state(), file)
        file.flush()
        os.fsync(file.fileno())
