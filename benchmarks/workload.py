"""The standard workload, which the other benchmarks import.

8 tables of 1,000,000 x 32 float32 under sparse Adagrad, a 256-64-1 MLP, and batches of 4,096 with
one log-uniform id for each table. About 1.85% of the rows change in 10 steps.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import nn

WIDTH, BATCH, EVERY = 32, 4096, 10

_SCATTER = 2_654_435_761  # A prime, so that multiplying by it permutes the rows.

Batch = dict[str, torch.Tensor]


class Model(nn.Module):
    def __init__(self, tables: int, rows: int) -> None:
        super().__init__()
        weights = (torch.empty(rows, WIDTH).uniform_(-0.05, 0.05) for _ in range(tables))
        self.tables = nn.ModuleList(
            nn.Embedding.from_pretrained(weight, freeze=False, sparse=True) for weight in weights
        )
        self.head = nn.Sequential(nn.Linear(tables * WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        rows = [table(column) for table, column in zip(self.tables, ids, strict=True)]
        return self.head(torch.cat(rows, dim=1)).squeeze(1)


@dataclass(frozen=True)
class Workload:
    tables: int = 8
    rows: int = 1_000_000
    batch: int = BATCH

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--tables", type=int, default=cls.tables)
        parser.add_argument("--rows", type=int, default=cls.rows, help="of each table")

    @classmethod
    def of(cls, options: argparse.Namespace) -> Workload:
        return cls(options.tables, options.rows)

    def model(self) -> Model:
        """The same weights every time. It also sets this process to one torch thread."""
        torch.set_num_threads(1)
        torch.sparse.check_sparse_tensor_invariants.disable()
        torch.manual_seed(0)
        return Model(self.tables, self.rows)

    def batches(self, count: int, seed: int = 0) -> Iterator[Batch]:
        """`ids` has a line for each table."""
        generator = torch.Generator().manual_seed(seed)
        for _ in range(count):
            draws = torch.rand(self.tables, self.batch, generator=generator, dtype=torch.float64)
            popularity = draws.mul_(math.log(self.rows)).exp_().long()
            labels = torch.rand(self.batch, generator=generator).round_()
            yield {"ids": popularity * _SCATTER % self.rows, "labels": labels}


MANY = Workload(tables=1000, rows=8000, batch=64)
"""As large a model, in many small tables."""


def adagrad(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adagrad(model.parameters(), lr=0.01)


def ids_of(batch: Batch) -> dict[str, torch.Tensor]:
    return {f"tables.{index}": ids for index, ids in enumerate(batch["ids"])}


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> None:
    optimizer.zero_grad()
    nn.functional.binary_cross_entropy_with_logits(model(batch["ids"]), batch["labels"]).backward()
    optimizer.step()


def model_bytes(model: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in model.state_dict().values())
