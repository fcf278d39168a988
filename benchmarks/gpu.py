"""The standard workload on a GPU, with a checkpoint each second, beside `dcp.async_save`.

python benchmarks/gpu.py [--device cuda] [--seconds 5] [--rounds 8]
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
import time
import warnings
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from measuring import Results, alternating
from workload import Workload, adagrad, train_step

import torchdelta as td
from torchdelta import devices

add = Results("gpu").add


class Trainer:
    def __init__(self, workload: Workload, batches: list[Any], device: str) -> None:
        self.model = workload.model().to(device)
        self.optimizer, self._batches = adagrad(self.model), itertools.cycle(batches)
        self.steps = 0

    def step_seconds(self, seconds: float, after_step: Callable[[], object] = int) -> float:
        """The mean over a block of that length."""
        devices.synchronize()
        began, first = time.perf_counter(), self.steps
        while time.perf_counter() - began < seconds:
            train_step(self.model, self.optimizer, next(self._batches))
            self.steps += 1
            after_step()
        devices.synchronize()
        return (time.perf_counter() - began) / (self.steps - first)


class AsyncSaves:
    """Begins one each second, once the last is durable, as its manual advises."""

    def __init__(self, trainer: Trainer, folder: str) -> None:
        self._trainer, self._folder, self._last = trainer, folder, time.perf_counter()
        self.future: Any = None

    def __call__(self) -> None:
        if time.perf_counter() - self._last >= 1:
            self.wait()
            trainer = self._trainer
            state = {"model": trainer.model.state_dict(), "sums": trainer.optimizer.state_dict()}
            self.future = dcp.async_save(state, checkpoint_id=self._folder, no_dist=True)
            self._last = time.perf_counter()

    def wait(self) -> None:
        if self.future:
            self.future.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Workload.add_arguments(parser)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--seconds", type=float, default=5, help="of each block")
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.exit(1, "There is no GPU, or this torch was built without CUDA.\n")
    warnings.simplefilter("ignore")
    workload, device, seconds = Workload.of(options), options.device, options.seconds
    batches = [{k: v.to(device) for k, v in each.items()} for each in workload.batches(1000)]
    plain, tracked, saved = (Trainer(workload, batches, device) for _ in range(3))
    trackers = [td.DeltaTracker(each.model, each.optimizer) for each in (tracked, saved)]
    with tempfile.TemporaryDirectory() as ours, tempfile.TemporaryDirectory() as theirs:
        hook = td.DeltaCheckpointing(ours, trackers[1], every=timedelta(seconds=1), keep=2)
        full = AsyncSaves(plain, theirs)

        def with_deltas() -> float:
            mean = saved.step_seconds(seconds, lambda: hook.maybe_save(saved.steps))
            hook.wait()
            return mean

        def with_full_saves() -> float:
            mean = plain.step_seconds(seconds, full)
            full.wait()
            return mean

        blocks = [lambda each=each: each.step_seconds(seconds) for each in (plain, tracked)]
        blocks += [with_deltas, with_full_saves]
        alternating(1, *blocks)  # With the first base, and the first buffers.
        alone, tracking, deltas, fulls = alternating(options.rounds, *blocks)
        hook.close()
    add("A step, with tracking", tracking, "a plain step", alone, "ms", at_most=1.02)
    add("A step, with a checkpoint a second", deltas, "a plain step", alone, "ms", at_most=1 / 0.97)
    add("A step, with dcp.async_save", fulls, "a plain step", alone, "ms")
    print("The last checkpoint:", hook.stats())


if __name__ == "__main__":
    main()
