"""What the benchmarks share: clocks, memory, fresh processes, and the table of results."""

from __future__ import annotations

import gc
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed as dist

RESULTS = Path("build/benchmarks")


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


class Results:
    """Ratios to a peer. They are printed as they come, and kept for the chart."""

    def __init__(self, name: str) -> None:
        self._file, self._rows = RESULTS / f"{name}.json", list[dict[str, Any]]()

    def add(
        self,
        measure: str,
        ours: float,
        peer: str,
        theirs: float,
        unit: str,
        *,
        at_most: float | None = None,
    ) -> None:
        """`at_most` is the target for ours over theirs."""
        ratio, scale = ours / theirs, {"µs": 1e6, "ms": 1e3, "s": 1, "MB": 1e-6, "GB": 1e-9}[unit]
        told = f"{ratio:.3g} x" if ratio > 0.2 else f"1/{1 / ratio:.3g}"
        verdict = "" if at_most is None else f"  {'met' if ratio <= at_most else 'MISSED'}"
        figures = f"{ours * scale:.4g} {unit} beside {theirs * scale:.4g} of {peer}"
        print(f"{measure}: {figures}: {told}{verdict}", flush=True)
        self._rows.append({"measure": measure, "peer": peer, "ratio": ratio, "at_most": at_most})
        RESULTS.mkdir(parents=True, exist_ok=True)
        self._file.write_text(json.dumps(self._rows, indent=1))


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
