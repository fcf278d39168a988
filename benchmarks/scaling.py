"""How a checkpoint's cost grows: with the tables, the dirty share, their number, and the ranks.

python benchmarks/scaling.py [size] [share] [tables] [ranks] [coordinator] [manifests]
"""

from __future__ import annotations

import multiprocessing
import os
import socket
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import psutil
import torch
import torch.distributed as dist
from large_version import LargeVersion
from measuring import Results, bytes_moved, median_seconds, on_ranks, seconds
from training import Trainer, save_with_fsync
from workload import EVERY, Workload

import torchdelta as td
from torchdelta.coordination.coordinator import Coordinator
from torchdelta.coordination.rendezvous import Group
from torchdelta.pipeline.controller import Controller
from torchdelta.snapshot.planner import Growth, RankReport, Sizes, plan_version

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
        costs.append((stall, stall + seconds(hook._wait_for_write), bytes_moved("wchar") - written))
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


def coordinator() -> None:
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


def manifests() -> None:
    """For 1,000 ranks that each have a shard of 100 tables, and of their moments."""
    reports = msgspec.msgpack.decode(msgspec.msgpack.encode([REPORT] * 1000))
    print(f"planning for 1,000 ranks: {1e3 * median_seconds(partial(_plan, reports)):.1f} ms")
    with tempfile.TemporaryDirectory() as folder:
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
    parts = {part.__name__: part for part in (size, share, tables, ranks, coordinator, manifests)}
    for name in sys.argv[1:] or parts:
        parts[name]()
