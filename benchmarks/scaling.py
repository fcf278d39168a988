"""How a checkpoint's cost grows: with the tables, the dirty share, their number, and the ranks.

python benchmarks/scaling.py [size] [share] [tables] [ranks] [manifest]
"""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from measuring import Results, bytes_moved, median_seconds, on_ranks, seconds
from training import Trainer, save_with_fsync
from workload import EVERY, Workload

import torchdelta as td
from torchdelta.storage.manifest import ChunkMetadata, File, Manifest
from torchdelta.storage.tensors import Spec

add = Results("scaling").add


def checkpoints_after(
    trainer: Trainer, change: Callable[[td.DeltaTracker, int], object], folder: str, count: int = 7
) -> tuple[float, float, float]:
    """The median stall, time until durable, and bytes that this process wrote."""
    tracker = td.DeltaTracker(trainer.model, trainer.optimizer)
    hook, costs = td.DeltaCheckpointing(folder, tracker, every=1, keep=1), []
    for number in range(count + 1):
        change(tracker, number)
        if dist.is_initialized():
            dist.barrier()
        written, stall = bytes_moved("wchar"), seconds(hook.save)
        costs.append((stall, stall + seconds(hook._settle), bytes_moved("wchar") - written))
        hook.wait()
    hook.close()
    stall, durable, nbytes = map(statistics.median, zip(*costs[1:], strict=True))
    return stall, durable, nbytes


def training(trainer: Trainer, workload: Workload) -> Callable[[td.DeltaTracker, int], None]:
    return lambda _, number: trainer.steps(list(workload.batches(EVERY, number)))


def size() -> None:
    """The same rows are touched in both."""
    small, costs = Workload(rows=200_000), []
    for rows in (small.rows, 10 * small.rows):
        trainer = Trainer(replace(small, rows=rows))
        with tempfile.TemporaryDirectory() as folder:
            costs.append(checkpoints_after(trainer, training(trainer, small), folder))
    (stall, _, nbytes), (large_stall, _, large_bytes) = costs
    add("stall, tables 10 times larger", large_stall, "the smaller", stall, "ms", at_most=1.5)
    add("bytes, tables 10 times larger", large_bytes, "the smaller", nbytes, "MB", at_most=1.5)


def share() -> None:
    workload = Workload()
    trainer = Trainer(workload)
    with tempfile.TemporaryDirectory() as folder:
        full = median_seconds(partial(save_with_fsync, trainer, Path(folder)))
    for percent in (1, 10, 100):

        def mark(
            tracker: td.DeltaTracker, _: int, count: int = workload.rows * percent // 100
        ) -> None:
            for index in range(workload.tables):
                tracker.mark(f"tables.{index}", torch.randperm(workload.rows)[:count])

        with tempfile.TemporaryDirectory() as folder:
            stall, durable, _ = checkpoints_after(trainer, mark, folder, 3)
        add(f"stall, {percent}% dirty", stall, "torch.save", full, "ms")
        add(f"time to durable, {percent}% dirty", durable, "torch.save", full, "ms")


def tables() -> None:
    workload = Workload(tables=500, rows=16_000, batch=64)
    trainer = Trainer(workload)
    with tempfile.TemporaryDirectory() as folder:
        stall, durable, _ = checkpoints_after(trainer, training(trainer, workload), f"{folder}/log")
        full = median_seconds(partial(save_with_fsync, trainer, Path(folder)))
    add("stall, 500 tables", stall, "torch.save", full, "ms")
    add("time to durable, 500 tables", durable, "torch.save", full, "ms")


def _replicated(rank: int, folder: str) -> tuple[float, float, float]:
    """As under DDP after its exchange of gradients, all ranks have changed the same rows."""
    workload = Workload(rows=200_000, batch=1024)
    trainer = Trainer(workload)
    return checkpoints_after(trainer, training(trainer, workload), folder)


def ranks() -> None:
    costs = {}
    for count in (1, 2, 4, 8):
        with tempfile.TemporaryDirectory() as folder:
            costs[count] = [
                max(each) for each in zip(*on_ranks(count, _replicated, folder), strict=True)
            ]
    for count in (2, 4, 8):
        name = f"{count} ranks on {os.cpu_count()} cores"
        add(f"stall, {name}", costs[count][0], "one rank", costs[1][0], "ms")
        add(f"a rank's bytes, {name}", costs[count][2], "one rank", costs[1][2], "MB")


def manifest() -> None:
    """A delta's, for 1,000 ranks that each have a shard of that many weights and their moments."""
    for count in (1, 100):
        names = [
            f"{kind}/sparse.table{n}.weight" for kind in ("model", "sum") for n in range(count)
        ]
        pieces = tuple(
            ChunkMetadata(name, (0, 0), (9999, 32), "ids/0", span=(10**8, 10**9)) for name in names
        )
        files = [
            File(f"0000000002/{'0' * 16}-rank{rank}-{label}.safetensors", 10**7, "0" * 16, own)
            for rank in range(1000)
            for label, own in (("rows0", pieces), ("state", ()))
        ]
        specs = dict.fromkeys(names, Spec(torch.float32, (10**9, 32)))
        delta = Manifest(
            "checkpoint", "", 2, "", (1, ""), 2, 1000, 0.0, specs, frozenset(), (*files,)
        )
        content = delta.to_bytes()
        writing = median_seconds(delta.to_bytes)
        reading = median_seconds(partial(Manifest.from_bytes, content, ""))
        print(
            f"a manifest of 1,000 ranks and {count} tables on each: {len(content) / 1e6:.1f} MB, "
            f"{writing:.2f} s to write and {reading:.2f} s to read"
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (size, share, tables, ranks, manifest)}
    for name in sys.argv[1:] or parts:
        parts[name]()
