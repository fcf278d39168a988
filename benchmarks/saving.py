"""Stall, throughput, bytes and memory of checkpoints, beside a plain loop and full saves.

python benchmarks/saving.py [--checkpoints 200] [steady] [first] [peers]
"""

from __future__ import annotations

import argparse
import hashlib
import tempfile
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed.checkpoint as dcp
from measuring import Results, alternating, extra_memory, in_a_new_process, seconds, thread_seconds
from training import Trainer, save_with_fsync
from workload import EVERY, Workload

import torchdelta as td
from torchdelta.snapshot.rebase import Rebase

FIRST_EVERY, FIRST_RUNS, PEER_BLOCKS = 200, 3, 5
COPY_MAY_RUN = threading.Event()

add = Results("saving").add


class Plain:
    """Each call trains the twin for a block, and then gathers that block's rows."""

    def __init__(self, trainer: Trainer, batches: list[Any], every: int = EVERY) -> None:
        self._twin, self._windows = trainer.twin(), iter(range(0, len(batches), every))
        self._batches, self._every, self._gather = batches, every, self._twin.gather()
        self._twin.steps(batches[:EVERY])  # So that torch's own memory is there.
        self._gather(batches[:every])

    def __call__(self) -> list[float]:
        start = next(self._windows)
        window = self._batches[start : start + self._every]
        return [*thread_seconds(self._twin.steps, window), self._gather(window)]


@contextmanager
def checkpointing(trainer: Trainer, batches: list[Any], folder: str, every: int) -> Iterator[Any]:
    """Gives what runs a block: a boundary with a checkpoint, and the steps up to the next.

    A new base is copied only within those blocks, or it would take the plain loop's time.
    """
    tracker, write = td.DeltaTracker(trainer.model, trainer.optimizer), Rebase._write
    hook = td.DeltaCheckpointing(folder, tracker, every=every, keep=2)
    Rebase._write = lambda *args: COPY_MAY_RUN.wait() and write(*args)

    def block() -> dict[str, Any]:
        stalled = [hook.stats()["total_stall_seconds"]]

        def steps() -> None:
            batch = next(staged)
            stalled.append(hook.stats()["total_stall_seconds"])
            trainer.step(batch)
            for _ in range(every - 1):
                trainer.step(next(staged))

        COPY_MAY_RUN.set()
        times = thread_seconds(steps)
        COPY_MAY_RUN.clear()
        wait = hook.stats()["total_stall_seconds"] - stalled[0]
        return hook.stats() | {"times": times, "stall": stalled[1] - stalled[0], "wait": wait}

    with td.FullSync(batches, tracker=tracker, hooks=[hook]) as stage:
        staged = iter(stage)
        try:
            block()  # The first has no checkpoint.
            yield block
        finally:
            COPY_MAY_RUN.set()


def measure_steady(workload: Workload, folder: str, count: int) -> tuple[Any, ...]:
    trainer, batches = Trainer(workload), list(workload.batches(EVERY * (count + 2)))
    plain = Plain(trainer, batches)
    with extra_memory() as peak, checkpointing(trainer, batches, folder, EVERY) as block:
        block()  # The first base.
        blocks, theirs = alternating(count, block, plain)
        ours = {key: np.array([each[key] for each in blocks]) for key in blocks[0]}
        return ours, theirs, peak(), trainer.nbytes


def measure_cores(workload: Workload) -> tuple[Any, ...]:
    """Whether the cores are independent: the other hashes one block that stays in its cache."""
    trainer, batches, block = Trainer(workload), workload.batches(200), bytes(1 << 16)

    def beside_hashing() -> float:
        is_over = threading.Event()

        def keep_busy() -> None:
            while not is_over.is_set():
                hashlib.pbkdf2_hmac("sha256", block, b"", 50_000)  # It lets go of the GIL.

        (thread := threading.Thread(target=keep_busy)).start()
        took = seconds(trainer.step, next(batches))
        is_over.set(), thread.join()
        return took

    busy, alone = alternating(100, beside_hashing, lambda: seconds(trainer.step, next(batches)))
    return busy, "one alone", alone


def measure_first(workload: Workload, folder: str) -> tuple[float, float, float]:
    trainer, batches = Trainer(workload), list(workload.batches(2 * FIRST_EVERY))
    gather = Plain(trainer, batches, FIRST_EVERY)()[-1]
    with checkpointing(trainer, batches, folder, FIRST_EVERY) as block:
        found = block()
    return found["stall"], found["wait"], gather


def measure_peer(workload: Workload, folder: str, name: str) -> tuple[Any, ...]:
    warnings.simplefilter("ignore")
    trainer, batches = Trainer(workload), list(workload.batches(EVERY * PEER_BLOCKS))
    plain = Plain(trainer, batches)
    with extra_memory() as peak:
        save, wait = PEERS[name](trainer, Path(folder))

        def block() -> list[float]:
            return [seconds(save), seconds(trainer.steps, batches[:EVERY]), seconds(wait)]

        block()
        return *alternating(PEER_BLOCKS, block, plain), peak(), trainer.nbytes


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


def steady(workload: Workload, folder: str, options: argparse.Namespace) -> None:
    us, them, memory, model = in_a_new_process(
        measure_steady, workload, folder, options.checkpoints
    )
    steps, gather = (us["times"][:, 0], "a plain loop", them[:, 0], "ms"), them[:, -1]
    add("10 steps", *steps, at_most=1 / 0.92, average=np.mean)
    lost, running, queued = 1e3 * (us["times"] - them[:, :3]).mean(axis=0)
    print(
        f"  Of {lost:.1f} ms more, the trainer runs for {running:.1f}, waits for a core for "
        f"{queued:.1f}, and for the GIL or a lock for {lost - running - queued:.1f}."
    )
    add("a step beside a busy thread", *in_a_new_process(measure_cores, workload), "ms")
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
    add("extra memory", memory, "the model", model, "MB", at_most=0.05)


def first(workload: Workload, folder: str, _: argparse.Namespace) -> None:
    runs = [in_a_new_process(measure_first, workload, f"{folder}/{n}") for n in range(FIRST_RUNS)]
    stalls, waits, gathers = zip(*runs, strict=True)
    add("stall for the first base", stalls, "a bare gather", gathers, "ms", at_most=3)
    add("all waits for the first base", waits, "a bare gather", gathers, "ms")


def peers(workload: Workload, folder: str, _: argparse.Namespace) -> None:
    for name in PEERS:
        it, them, memory, model = in_a_new_process(measure_peer, workload, folder, name)
        stall, wait, gather = it[:, 0], it[:, 0] + it[:, 2], them[:, -1]
        add(f"{name}: 10 steps", it.sum(axis=1), "a plain loop", them[:, 0], "ms", average=np.mean)
        add(f"{name}: stall at the boundary", stall, "a bare gather", gather, "ms")
        add(f"{name}: all waits", wait, "a bare gather", gather, "ms")
        add(f"{name}: extra memory", memory, "the model", model, "MB")
        if name == "dcp.async_save":
            written = sum(file.stat().st_size for file in Path(folder).iterdir())
            add(f"{name}: bytes", written, "full saves", model, "GB")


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
