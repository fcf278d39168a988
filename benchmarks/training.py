"""The standard workload's model and optimizer together, and the least that a delta can cost."""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from measuring import seconds
from workload import BATCH, EVERY, WIDTH, Batch, Workload, adagrad, train_step

from torchdelta.storage.parallel import in_parallel


class Trainer:
    def __init__(self, workload: Workload) -> None:
        self.model = workload.model()
        self.optimizer = adagrad(self.model)
        self.nbytes = sum(tensor.nbytes for tensor in self.state().values())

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

    def gather(self) -> Callable[[list[Batch], int], float]:
        """Times a bare `index_select` of some batches' rows, into buffers that are reused."""
        weights = [table.weight for table in self.model.tables]
        pairs = [(weight.detach(), self.optimizer.state[weight]["sum"]) for weight in weights]
        room = torch.zeros(len(pairs), 2, min(EVERY * BATCH, len(weights[0])), WIDTH)

        def select(ids: list[torch.Tensor], table: int) -> None:
            for tensor, buffer in zip(pairs[table], room[table], strict=True):
                torch.index_select(tensor, 0, ids[table], out=buffer[: len(ids[table])])

        def time_it(batches: list[Batch], threads: int) -> float:
            ids = [line.unique() for line in torch.cat([batch["ids"] for batch in batches], dim=1)]
            return seconds(lambda: in_parallel(partial(select, ids), range(len(ids)), threads))

        return time_it


def save_with_fsync(trainer: Trainer, folder: Path) -> None:
    with open(folder / "all.pt", "wb") as file:
        torch.save(trainer.state(), file)
        file.flush()
        os.fsync(file.fileno())
