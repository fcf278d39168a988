"""A small recommender, trained with torchdelta. Copy it, and put your own data in `main`.

python -m torchdelta.demo.train
torchrun --nproc-per-node 2 -m torchdelta.demo.train
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import torchdelta as td
from torchdelta.demo.logs import synthetic_log

BATCH_SIZE, WIDTH, LEARNING_RATE = 256, 17, 0.05


def plain_table(rows: int) -> nn.Embedding:
    # Under DDP, NCCL refuses sparse gradients and gloo can crash on them. Deltas are small anyway.
    table = nn.Embedding(rows, WIDTH, sparse=not dist.is_initialized())
    nn.init.normal_(table.weight, std=0.01)
    return table


class Recommender(nn.Module):
    """Matrix factorisation, over tables or their sizes. A row's last number is its bias."""

    def __init__(self, users: nn.Module | int, items: nn.Module | int) -> None:
        super().__init__()
        self.users = plain_table(users) if isinstance(users, int) else users
        self.items = plain_table(items) if isinstance(items, int) else items
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, user: torch.Tensor, item: torch.Tensor) -> torch.Tensor:
        u, i = self.users(user), self.items(item)
        return (u[:, :-1] * i[:, :-1]).sum(dim=1) + u[:, -1] + i[:, -1] + self.bias


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    ratings: TensorDataset,
    directory: Path,
    every: int,
    dtype: str | None = None,
    more_hooks: Sequence[Callable[[td.Boundary], object]] = (),
) -> None:
    """One pass over (user, item, label) in time order, going on from any checkpoint there is."""
    sampler: DistributedSampler[int] | None = None
    if dist.is_initialized():
        # This keeps DDP from regrouping its buckets, so three ranks or more resume exactly too.
        model = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        sampler = DistributedSampler(ratings, shuffle=False)
    loader = DataLoader(ratings, BATCH_SIZE, sampler=sampler)

    tracker = td.DeltaTracker(model, optimizer)
    checkpoints = td.DeltaCheckpointing(directory / "checkpoints", tracker, every=every)
    publisher = td.DeltaPublish(directory / "published", tracker, every=every, dtype=dtype)
    hooks: list[Callable[[td.Boundary], object]] = [checkpoints, publisher, *more_hooks]

    with td.FullSync(loader, timeout=60, tracker=tracker, hooks=hooks) as batches:
        checkpoints.restore(batches)
        for user, item, label in batches:
            loss = nn.functional.binary_cross_entropy_with_logits(model(user, item), label)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()


def main() -> None:
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    log = synthetic_log()
    ratings = TensorDataset(*map(torch.from_numpy, (log.users, log.items, log.labels())))
    torch.manual_seed(0)
    model = Recommender(log.num_users, log.num_items)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=LEARNING_RATE)
    train(model, optimizer, ratings, Path("runs"), every=5)
    print(td.list_versions("runs/checkpoints")[-1])


if __name__ == "__main__":
    main()
