"""What the benchmarks of keyed tables share: batches of raw ids, a step, and a fair race."""

from __future__ import annotations

import argparse
import itertools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from measuring import seconds
from torch import nn

BATCH, WIDTH = 4096, 32
RANDOM = np.random.default_rng(0)
Step = Callable[[torch.Tensor], object]


def scatter(numbers: np.ndarray) -> torch.Tensor:
    """Distinct numbers as distinct ids, all over the range that TorchRec accepts."""
    return torch.from_numpy(numbers.astype(np.int64) * 0x1E3779B97F4A7C15 & (2**62 - 1))


def popular(count: int) -> np.ndarray:
    """One batch of log-uniform numbers below `count`."""
    return (count ** RANDOM.random(BATCH)).astype(np.int64) - 1


def trainer(table: nn.Module, look_up: Callable[..., torch.Tensor] | None = None) -> Step:
    """A step of the table alone. A dense part would add the same to all, and flatter the ratios."""
    parameters, upstream = list(table.parameters()), torch.randn(BATCH, WIDTH)
    optimizer = torch.optim.Adagrad(parameters) if parameters else None

    def step(ids: torch.Tensor) -> None:
        (look_up or table)(ids).backward(upstream)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step


def race(steps: list[Step], batches: Iterator[list[torch.Tensor]], rounds: int) -> list[float]:
    """Mean seconds for each step. They take turns, so that noise meets all alike."""
    times = [list(map(seconds, steps, ids)) for ids in itertools.islice(batches, rounds + 10)]
    return np.mean(times[10:], axis=0).tolist()


def run_parts(description: str | None, *work: Callable[[list[int], int], None]) -> None:
    """The command line. Each part is given the tables' sizes and a number of rounds."""
    parts = {part.__name__: part for part in work}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--quick", action="store_true", help="fewer steps, and 1,000,000 at most")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {min(unknown)!r}")
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()
    sizes = [100_000, 1_000_000, 10_000_000][: 2 if options.quick else 3]
    for name in options.parts or parts:
        parts[name](sizes, 20 if options.quick else 100)
