"""How a checkpoint's cost grows: with the tables, the dirty share, their number, and the ranks.

python benchmarks/scaling.py [size] [versions] [share] [tables] [ranks] [coordinator] [manifests]
"""

from __future__ import annotations

import multiprocessing
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil
import torch
import torch.distributed as dist
from large_version import LargeVersion
from measuring import Results, alternating, bytes_moved, median_seconds, on_ranks, seconds
from training import Trainer, save_with_fsync
from workload import EVERY, MANY, Workload, ids_of

import torchdelta as td
from torchdelta.coordination.coordinator import Coordinator
from torchdelta.coordination.rendezvous import Group
from torchdelta.pipeline.controller import Controller
from torchdelta.snapshot.planner import Growth, RankReport, Sizes, plan_version

add = Results("scaling").add


class Checkpoints:
    """Each call trains, or marks rows, and then saves with training stopped.

    It gives the stall, the time until durable, and the bytes that this process wrote.
    """

    def __init__(
        self, model: Workload, folder: str, batches: Workload | None = None, keep: Any = 1
    ):
        self.trainer, self.batches, self._saves = Trainer(model), batches or model, 0
        self.tracker = td.DeltaTracker(self.trainer.model, self.trainer.optimizer, ids=ids_of)
        self._hook = td.DeltaCheckpointing(folder, self.tracker, every=1, keep=keep)
        self(), self()

    def __call__(self, steps: int = EVERY) -> tuple[float, float, float]:
        self._saves += 1
        self.trainer.steps(list(self.batches.batches(steps, self._saves)))
        if dist.is_initialized():
            dist.barrier()
        written, stall = bytes_moved("wchar"), seconds(self._hook.save)
        self._hook.wait()
        return stall, self._hook.stats()["durable_seconds"], bytes_moved("wchar") - written

    def close(self) -> None:
        self._hook.close()


def size(folder: str) -> None:
    """The same rows are touched in both."""
    small = Workload(rows=200_000)
    both = [
        Checkpoints(replace(small, rows=n * small.rows), f"{folder}/{n}", small) for n in (1, 10)
    ]
    few, many = alternating(11, *both)
    add("stall, ten times the rows", many[:, 0], "the fewer", few[:, 0], "ms", at_most=1.5)
    add("bytes, ten times the rows", many[:, 2], "the fewer", few[:, 2], "MB")
    for each in both:
        each.close()


def versions(folder: str) -> None:
    small, both = Workload(rows=200_000), []
    for count in (50, 500):
        both.append(each := Checkpoints(small, f"{folder}/{count}", replace(small, batch=1), None))
        for _ in range(count):
            each(1)
        each.batches = small
    few, many = alternating(11, *both)
    add("stall, ten times the versions", many[:, 0], "the fewer", few[:, 0], "ms", at_most=1.5)
    for each in both:
        each.close()


def share(folder: str) -> None:
    checkpoints = Checkpoints(workload := Workload(), f"{folder}/log")
    full = median_seconds(partial(save_with_fsync, checkpoints.trainer.twin(), Path(folder)))
    for percent in (1, 10, 100):

        def marked(count: int = workload.rows * percent // 100) -> tuple[float, ...]:
            lines = [torch.randperm(workload.rows)[:count] for _ in range(workload.tables)]
            checkpoints.tracker.observe({"ids": lines})
            return checkpoints(0)

        (costs,) = alternating(3, marked)
        add(f"time until durable, {percent}% dirty", costs[:, 1], "torch.save", full, "ms")
    checkpoints.close()


def tables(folder: str) -> None:
    checkpoints = Checkpoints(MANY, f"{folder}/log")
    twin = checkpoints.trainer.twin()
    ours, dicts = alternating(9, checkpoints, lambda: seconds(_state_dicts, twin))
    full = median_seconds(partial(save_with_fsync, twin, Path(folder)))
    each = ours[:, 0] / MANY.tables
    add("1,000 tables: stall for a table", each, "50 µs", 50e-6, "µs", at_most=1)
    add("1,000 tables: stall", ours[:, 0], "their state dicts", dicts, "ms")
    add("1,000 tables: time until durable", ours[:, 1], "torch.save", full, "ms")
    checkpoints.close()


def _state_dicts(trainer: Trainer) -> None:
    trainer.model.state_dict(), trainer.optimizer.state_dict()


def _replicated(rank: int, folder: str) -> np.ndarray:
    """As under DDP after its exchange of gradients, all ranks have changed the same rows."""
    checkpoints = Checkpoints(Workload(rows=200_000, batch=1024), folder)
    (costs,) = alternating(7, checkpoints)
    checkpoints.close()
    return np.median(costs, axis=0)


def ranks(folder: str) -> None:
    costs = {n: np.max(on_ranks(n, _replicated, f"{folder}/{n}"), axis=0) for n in (1, 2, 4, 8)}
    for count in (2, 4, 8):
        name = f"{count} ranks on {os.cpu_count()} cores"
        add(f"stall, {name}", costs[count][0], "one rank", costs[1][0], "ms")
        add(f"a rank's bytes, {name}", costs[count][2], "one rank", costs[1][2], "MB")


REPORT = RankReport(digest="0" * 16, sizes=Sizes(10**7, 10**6, 10**9), rules={})


def _plan(reports: list[RankReport]) -> object:
    typed = msgspec.convert(reports, list[RankReport])
    return plan_version(typed, Growth(), "0" * 16, has_keep=True, lead=None)


def _light_rank(index: int, size: int, port: int, results: multiprocessing.Queue) -> None:
    """A real coordinator and a real stage over a range, with no model and no process group."""
    store, process, repeats = dist.TCPStore("127.0.0.1", port), psutil.Process(), 100
    store.add("started", 1)
    while store.add("started", 0) < size:
        time.sleep(0.05)
    threads, descriptors = process.num_threads(), process.num_fds()
    own = Coordinator(Group(tuple(range(size)), index, store), "bench", is_supervised=True)
    found = {"connect": seconds(partial(own.connect, 0))}

    def measure(name: str, work: Callable[[], object]) -> None:
        began = time.process_time()
        found[name] = seconds(work) / repeats
        found[f"{name} CPU"] = (time.process_time() - began) / repeats

    with own.together("plans", 0):
        own.exchange()
        measure("plan", lambda: [own.exchange(REPORT, _plan) for _ in range(repeats)])
    stage = Controller(batches := range(repeats), own, None, {}, prefetch=0, auto_boundary=True)
    measure("round", lambda: list(stage.begin(batches)))
    found["threads"] = process.num_threads() - threads
    found["descriptors"] = process.num_fds() - descriptors
    stage.runtime.exchange("the end")
    stage.shutdown()
    if index == 0:
        results.put(found)


def coordinator(_: str) -> None:
    """The ranks share two cores, so the leader's CPU time says more than the clock does."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    context = multiprocessing.get_context("fork")
    for size in (2, 16, 128, 256):
        listener, results = socket.create_server(("127.0.0.1", 0), backlog=size), context.Queue()
        port = listener.getsockname()[1]
        ranks = [
            context.Process(target=_light_rank, args=(n, size, port, results)) for n in range(size)
        ]
        for rank in ranks:
            rank.start()
        store = dist.TCPStore(
            "127.0.0.1",
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
        found = results.get(timeout=600)
        for rank in ranks:
            rank.join()
        del store
        print(
            f"{size} ranks: connected in {found['connect']:.2f} s. The leader has "
            f"{found['threads']} more threads and {found['descriptors']} more descriptors."
        )
        for name in ("plan", "round"):
            wall, busy = (1e3 * found[key] for key in (name, f"{name} CPU"))
            print(f"  a {name}: {wall:.2f} ms, of which the leader computes {busy:.2f} ms")


def manifests(folder: str) -> None:
    """For 1,000 ranks that each have a shard of 100 tables, and of their moments."""
    reports = msgspec.msgpack.decode(msgspec.msgpack.encode([REPORT] * 1000))
    print(f"planning for 1,000 ranks: {1e3 * median_seconds(partial(_plan, reports)):.1f} ms")
    job = LargeVersion(Path(folder), ranks=1000, tables=100, stored=[500])
    for number, kind in enumerate(["the first base", "a delta", "a new base"], 1):
        root = job.commit(number, as_base=number == 3)
        before = bytes_moved("rchar")
        job.assert_restores(500)
        print(
            f"{kind}: a root of {root.root_bytes / 1e3:.0f} kB over ranks' manifests of "
            f"{sum(part.nbytes for part in root.all_parts) / 1e6:.0f} MB, from reports of "
            f"{job.report_bytes / 1e6:.0f} MB. One rank's restore reads "
            f"{(bytes_moved('rchar') - before) / 1e6:.1f} MB."
        )
        print("  " + ", ".join(f"{n}: {1e3 * time:.0f} ms" for n, time in job.seconds.items()))


if __name__ == "__main__":
    parts = {
        part.__name__: part
        for part in (size, versions, share, tables, ranks, coordinator, manifests)
    }
    for name in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](folder)
