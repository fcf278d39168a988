"""Stall, throughput, bytes and memory of checkpoints, beside a plain loop and full saves.

python benchmarks/saving.py [--checkpoints 200] [steady] [first] [peers]
"""

from __future__ import annotations

import argparse
import itertools
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed.checkpoint as dcp
from measuring import Results, extra_memory, in_turns, seconds
from training import Trainer, save_with_fsync
from workload import EVERY, Workload

import torchdelta as td

Figures = Iterator[dict[str, float]]

FIRST_EVERY, FIRST_RUNS, PEER_BLOCKS = 200, 3, 5

add = Results("saving").add


def windows(workload: Workload, steps: int) -> Iterator[list[Any]]:
    return (list(workload.batches(steps, seed)) for seed in itertools.count())


def plain(workload: Workload, steps: int = EVERY) -> Figures:
    trainer = Trainer(workload)
    gather = trainer.gather()
    for window in windows(workload, steps):
        yield {"block": seconds(trainer.steps, window), "gather": gather(window)}


def ours(workload: Workload, folder: str, every: int = EVERY) -> Figures:
    """A block is a boundary with a checkpoint, and the steps up to the next. The first has none."""
    trainer, coming = Trainer(workload), windows(workload, every)
    trainer.steps(window := next(coming))  # So that torch's own memory is there.

    def source() -> Iterator[Any]:
        while True:
            yield from window

    with extra_memory() as peak:
        tracker = td.DeltaTracker(trainer.model, trainer.optimizer)
        hook = td.DeltaCheckpointing(folder, tracker, every=every, keep=2)
        with td.FullSync(source(), tracker=tracker, hooks=[hook]) as stage:
            batches = iter(stage)
            while True:
                before, began = hook.stats(), time.perf_counter()
                batch = next(batches)
                stall = hook.stats()["total_stall_seconds"] - before["total_stall_seconds"]
                trainer.step(batch)
                for _ in range(every - 1):
                    trainer.step(next(batches))
                found = {"block": time.perf_counter() - began, "stall": stall, "memory": peak()}
                now, window = hook.stats(), next(coming)
                found["wait"] = now["total_stall_seconds"] - before["total_stall_seconds"]
                yield found | now | {"model": trainer.nbytes}


def peer(workload: Workload, folder: str, name: str) -> Figures:
    warnings.simplefilter("ignore")
    trainer = Trainer(workload)
    trainer.steps(list(workload.batches(EVERY)))
    with extra_memory() as peak:
        save, wait = PEERS[name](trainer, Path(folder))
        for window in windows(workload, EVERY):
            stall = seconds(save)
            steps, late = seconds(trainer.steps, window), seconds(wait)
            block, waits = stall + steps + late, {"stall": stall, "wait": stall + late}
            yield {"block": block, "memory": peak(), "model": trainer.nbytes, **waits}


Saver = tuple[Callable[[], object], Callable[[], object]]
"""One saves, and the other waits for what that left running."""


def _torch_save(trainer: Trainer, folder: Path) -> Saver:
    return partial(save_with_fsync, trainer, folder), lambda: None


def _dcp_async_save(trainer: Trainer, folder: Path) -> Saver:
    running: list[Any] = []
    return (
        lambda: running.append(dcp.async_save(trainer.state(), checkpoint_id=folder)),
        lambda: running.pop().result(),
    )


def _full_copy(trainer: Trainer, _: Path) -> Saver:
    copies = [(tensor.clone(), tensor) for tensor in trainer.state().values()]
    return lambda: [copy.copy_(tensor) for copy, tensor in copies], lambda: None


PEERS = {"dcp.async_save": _dcp_async_save, "torch.save": _torch_save, "a full copy": _full_copy}


def beside_plain(blocks: Any, workload: Workload, rounds: int, skipped: int, steps: int = EVERY):
    found = in_turns({"us": blocks, "plain": partial(plain, workload, steps)}, skipped + rounds)
    return ({key: np.array(v[skipped:]) for key, v in each.items()} for each in found.values())


def steady(workload: Workload, folder: str, options: argparse.Namespace) -> None:
    us, them = beside_plain(partial(ours, workload, folder), workload, options.checkpoints, 2)
    model, gather = us["model"][0], them["gather"]
    add(
        "10 steps",
        us["block"],
        "a plain loop",
        them["block"],
        "ms",
        at_most=1 / 0.92,
        average=np.mean,
    )
    add("stall at the boundary", us["stall"], "a bare gather", gather, "ms", at_most=0.2)
    add("all waits", us["wait"], "a bare gather", gather, "ms", at_most=0.6)
    add("the longest wait", us["wait"].max(), "the median", np.median(us["wait"]), "ms")
    add("time until durable", us["durable_seconds"], "a bare gather", gather, "ms")
    # From one new base to the last, since any other stretch has too many of them or too few.
    bases = np.flatnonzero(us["bytes"] > model / 2)
    if len(bases) > 1:
        written = np.diff(us["total_bytes"][bases]), model * np.diff(bases)
        add("bytes", written[0], "full saves", written[1], "GB", at_most=1 / 24, average=np.sum)
    everything = us["total_bytes"][-1], model * us["versions"][-1]
    add("bytes, with the first base", everything[0], "full saves", everything[1], "GB")
    add("extra memory", us["memory"][-1], "the model", model, "MB", at_most=0.05)


def first(workload: Workload, folder: str, _: argparse.Namespace) -> None:
    runs = []
    for _run in range(FIRST_RUNS):
        with tempfile.TemporaryDirectory(dir=folder) as fresh:
            blocks = partial(ours, workload, fresh, FIRST_EVERY)
            us, them = beside_plain(blocks, workload, 1, 1, FIRST_EVERY)
            runs.append((us["stall"][0], us["wait"][0], them["gather"][0]))
    stalls, waits, gathers = zip(*runs, strict=True)
    add("stall for the first base", stalls, "a bare gather", gathers, "ms", at_most=3)
    add("all waits for the first base", waits, "a bare gather", gathers, "ms")


def peers(workload: Workload, folder: str, _: argparse.Namespace) -> None:
    for name in PEERS:
        it, them = beside_plain(partial(peer, workload, folder, name), workload, PEER_BLOCKS, 1)
        add(f"{name}: 10 steps", it["block"], "a plain loop", them["block"], "ms", average=np.mean)
        add(f"{name}: stall at the boundary", it["stall"], "a bare gather", them["gather"], "ms")
        add(f"{name}: all waits", it["wait"], "a bare gather", them["gather"], "ms")
        add(f"{name}: extra memory", it["memory"][-1], "the model", it["model"][0], "MB")
        if name == "dcp.async_save":
            written = sum(file.stat().st_size for file in Path(folder).iterdir())
            add(f"{name}: bytes", written, "full saves", it["model"][0], "GB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (steady, first, peers)}
    parser = argparse.ArgumentParser(description=__doc__)
    Workload.add_arguments(parser)
    parser.add_argument("--checkpoints", type=int, default=200)
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Workload.of(options), folder, options)
