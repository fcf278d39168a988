"""Stall, throughput, bytes and memory of checkpoints every 10 steps, beside full saves.

python benchmarks/saving.py [--checkpoints 200] [--no-peers]
"""

from __future__ import annotations

import argparse
import itertools
import shutil
import statistics
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from measuring import Results, bytes_moved, extra_memory, in_a_new_process, seconds
from training import Trainer, save_with_fsync
from workload import EVERY, Workload, ids_of

import torchdelta as td

PEER_WINDOWS = 3


class Timed(td.DeltaCheckpointing):
    """A stall is all of the hook's time, with any wait for the write before it."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self.stalls: list[float] = []

    def __call__(self, boundary: td.Boundary) -> None:
        self.stalls.append(seconds(partial(super().__call__, boundary)))


def ours(workload: Workload, folder: str, count: int) -> dict[str, Any]:
    trainer, twin = Trainer(workload), Trainer(workload)
    batches = list(workload.batches(EVERY * count))
    for batch in batches[:EVERY]:
        trainer.step(batch)
        twin.step(batch)
    plain, gathers, aside = [], {1: [], 2: []}, 0.0
    gather = twin.gather()
    with extra_memory() as peak:
        written = bytes_moved("wchar")
        tracker = td.DeltaTracker(trainer.model, trainer.optimizer, ids=ids_of)
        hook = Timed(folder, tracker, every=EVERY, keep=2)
        with td.FullSync(batches, tracker=tracker, hooks=[hook]) as stage:
            for batch in stage:
                if stage.step == EVERY + 1:  # After the first base.
                    began = time.perf_counter()
                trainer.step(batch)
                # A machine's speed drifts, so the peer takes turns with us, when we have no work
                # left in the background that could use its time.
                if stage.step % (3 * EVERY) == EVERY // 2 and stage.step > EVERY and _is_idle():
                    paused, window = time.perf_counter(), batches[stage.step - EVERY : stage.step]
                    plain.append(seconds(partial(twin.steps, window)))
                    threads = 1 + len(plain) % 2
                    gathers[threads].append(gather(window, threads))
                    aside += time.perf_counter() - paused
            window = (time.perf_counter() - began - aside) / (count - 1)
        found = {"memory": peak(), "bytes": bytes_moved("wchar") - written, "window": window}
    found |= {"first": hook.stalls[0], "stalls": hook.stalls[1:], "size": trainer.nbytes}
    found |= {
        "plain": statistics.mean(plain),
        "gathers": list(map(statistics.median, gathers.values())),
    }
    durable = []
    for start in range(0, 5 * EVERY, EVERY):
        trainer.steps(batches[start : start + EVERY])
        durable.append(seconds(lambda: (hook.save(), hook.wait())))
    return found | {"durable": statistics.median(durable)}


def _is_idle() -> bool:
    busy = {f"torchdelta-{job}" for job in ("write", "rebase", "cleanup")}
    return busy.isdisjoint(thread.name for thread in threading.enumerate())


def peer(workload: Workload, folder: str, name: str) -> dict[str, float]:
    warnings.simplefilter("ignore")
    trainer = Trainer(workload)
    batches = list(workload.batches(EVERY * (PEER_WINDOWS + 1)))
    trainer.step(batches[0])
    stalls, starts = [], []
    with extra_memory() as peak:
        save, wait = PEERS[name](trainer, Path(folder))
        for index, batch in enumerate(batches, 1):
            trainer.step(batch)
            if index % EVERY == 0:
                starts.append(time.perf_counter())
                wait()
                stalls.append(seconds(save))
        wait()
        window = statistics.median(b - a for a, b in itertools.pairwise(starts))
        return {"stall": statistics.median(stalls), "window": window, "memory": peak()}


Saver = tuple[Callable[[], object], Callable[[], object]]
"""One saves, and the other waits for what that left running."""


def _torch_save(trainer: Trainer, folder: Path) -> Saver:
    return partial(save_with_fsync, trainer, folder), lambda: None


def _dcp_save(trainer: Trainer, folder: Path) -> Saver:
    return lambda: dcp.save(trainer.state(), checkpoint_id=folder), lambda: None


def _dcp_async_save(trainer: Trainer, folder: Path) -> Saver:
    running: list[Any] = []
    return (
        lambda: running.append(dcp.async_save(trainer.state(), checkpoint_id=folder)),
        lambda: running and running.pop().result(),
    )


def _full_copy(trainer: Trainer, _: Path) -> Saver:
    copies = [(tensor.clone(), tensor) for tensor in trainer.state().values()]
    return lambda: [copy.copy_(tensor) for copy, tensor in copies], lambda: None


PEERS = {
    "torch.save": _torch_save,
    "dcp.save": _dcp_save,
    "dcp.async_save": _dcp_async_save,
    "a full copy": _full_copy,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Workload.add_arguments(parser)
    parser.add_argument("--checkpoints", type=int, default=200)
    parser.add_argument("--no-peers", action="store_true")
    options = parser.parse_args()
    workload, add = Workload.of(options), Results("saving").add
    with tempfile.TemporaryDirectory() as folder:
        us = in_a_new_process(ours, workload, f"{folder}/ours", options.checkpoints)
        shutil.rmtree(f"{folder}/ours")
        stall, worst = statistics.median(us["stalls"]), sorted(us["stalls"])[::-1]
        print(f"The first base stalled {us['first']:.2f} s. The worst after it, in ms:", end=" ")
        print(*(f"{1000 * each:.0f}" for each in worst[:8]))
        add("stall", stall, "a bare gather", us["gathers"][0], "ms", at_most=1.5)
        add("stall", stall, "a bare gather on two threads", us["gathers"][1], "ms", at_most=1.5)
        add("worst stall", worst[0], "the median", stall, "ms", at_most=5)
        add("10 steps", us["window"], "no checkpoints", us["plain"], "ms", at_most=1 / 0.9)
        add(
            "bytes",
            us["bytes"],
            "full saves",
            us["size"] * options.checkpoints,
            "GB",
            at_most=1 / 15,
        )
        add("extra memory, saving", us["memory"], "the model", us["size"], "MB", at_most=0.1)
        for name in [] if options.no_peers else PEERS:
            them = in_a_new_process(peer, workload, folder, name)
            add("stall", stall, name, them["stall"], "ms")
            add("10 steps", us["window"], name, them["window"], "ms")
            if name in ("torch.save", "dcp.save"):
                add("time to durable", us["durable"], name, them["stall"], "ms", at_most=1 / 20)
            if name == "dcp.async_save":
                add("extra memory, saving", us["memory"], name, them["memory"], "MB")


if __name__ == "__main__":
    main()
