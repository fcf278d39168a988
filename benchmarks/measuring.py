"""What the benchmarks share: clocks, memory, fresh processes, and the table of results."""

from __future__ import annotations

import gc
import json
import multiprocessing
import os
import random
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

RESULTS = Path("build/benchmarks")

Figures = float | Sequence[float]


def seconds(work: Callable[..., object], *args: object) -> float:
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def median_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    return statistics.median(seconds(work) for _ in range(repeats))


def bytes_moved(kind: str) -> int:
    """This process's total of "wchar" or "rchar"."""
    return _figure("io", kind)


def resident() -> int:
    return 1024 * _figure("status", "VmRSS")


@contextmanager
def extra_memory(over: int | None = None) -> Iterator[Callable[[], int]]:
    """Gives the peak of resident memory since the block began, by default over what it was then."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident() if over is None else over
    yield lambda: 1024 * _figure("status", "VmHWM") - before


def in_a_new_process(function: Callable[..., Any], *args: Any) -> Any:
    return on_ranks(1, _without_rank, function, *args)[0]


def on_ranks(size: int, function: Callable[..., Any], *args: Any) -> list[Any]:
    """What `function(rank, *args)` returns on each rank of a gloo job. One rank has no group."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(size, context) as pool:
        ranks = [pool.submit(_rank, rank, size, folder, function, args) for rank in range(size)]
        return [rank.result() for rank in ranks]


def alternating(rounds: int, *works: Callable[[], Any]) -> list[np.ndarray]:
    """What each returns, from turns in a shuffled order, since a machine's speed drifts."""
    found, order = [list[Any]() for _ in works], random.Random(0)
    for _ in range(rounds):
        for index in order.sample(range(len(works)), len(works)):
            found[index].append(works[index]())
    return list(map(np.array, found))


def thread_seconds(work: Callable[..., object], *args: object) -> np.ndarray:
    """By the clock, and the parts of that in which this thread ran, and waited for a core."""

    def now() -> np.ndarray:
        queued = int(Path("/proc/thread-self/schedstat").read_text().split()[1]) / 1e9
        return np.array([time.perf_counter(), time.thread_time(), queued])

    began = now()
    work(*args)
    return now() - began


class Results:
    """Ratios to a peer. They are printed as they come, and kept for `summary.py`."""

    def __init__(self, name: str) -> None:
        self._file, self._rows = RESULTS / f"{name}.json", list[dict[str, Any]]()

    def add(
        self,
        measure: str,
        ours: Figures,
        peer: str,
        theirs: Figures,
        unit: str,
        *,
        at_most: float | None = None,
        average: Callable[[Any], float] | None = None,
    ) -> None:
        """Of lists from blocks that took turns, the ratio is the median of the pairs' ratios.

        With `average`, it is the ratio of those. `at_most` is the target for it.
        """
        ours, theirs = np.broadcast_arrays(np.atleast_1d(ours), theirs)
        low, ratio, high = np.percentile(ours / theirs, [10, 50, 90])
        figures = [(average or np.median)(each) for each in (ours, theirs)]
        ratio = figures[0] / figures[1] if average else ratio
        scale = {"µs": 1e6, "ms": 1e3, "s": 1, "MB": 1e-6, "GB": 1e-9}[unit]
        row = {"measure": measure, "peer": peer, "ratio": ratio, "at_most": at_most}
        row["ours"], row["theirs"] = (f"{figure * scale:.4g} {unit}" for figure in figures)
        row["spread"] = f"{as_ratio(low)} to {as_ratio(high)}" if len(ours) > 1 else ""
        told = f"{row['ours']} beside {row['theirs']} of {peer}: {as_ratio(ratio)}"
        spread = row["spread"] and f" ({row['spread']})"
        print(f"{measure}: {told}{spread}  {verdict(row)}", flush=True)
        self._rows.append(row)
        RESULTS.mkdir(parents=True, exist_ok=True)
        self._file.write_text(json.dumps(self._rows, indent=1))


def as_ratio(ratio: float) -> str:
    return f"1/{1 / ratio:.3g}" if 0 < ratio < 0.1 else f"{ratio:.3g}"


def verdict(row: dict[str, Any]) -> str:
    return "" if row["at_most"] is None else "met" if row["ratio"] <= row["at_most"] else "MISSED"


def _figure(file: str, name: str) -> int:
    found = re.search(rf"^{name}:\s+(\d+)", Path("/proc/self", file).read_text(), re.M)
    assert found
    return int(found[1])


def _without_rank(_: int, function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _rank(rank: int, size: int, folder: str, function: Callable[..., Any], args: Any) -> Any:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if size > 1:
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=size)
    try:
        return function(rank, *args)
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
