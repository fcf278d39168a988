"""The demo itself: a run that is killed and resumed, beside one that is not."""

from __future__ import annotations

import math
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from numpy.typing import NDArray

import torchdelta as td
from torchdelta.demo.launch import reports_of
from torchdelta.demo.logs import Interactions, LogError
from torchdelta.demo.rank import Job
from torchdelta.demo.train import BATCH_SIZE

Show = Callable[[str, int, int], None]
"""Is told a run's name, its step, and the steps of a whole run."""

_MARKER = ".torchdelta-demo"
_LOGS = ("checkpoints", "published")


@dataclass(frozen=True)
class Outcome:
    """Sizes and stalls are medians. What a log is too small to show is None."""

    rows: int
    skipped_rows: int
    ranks: int
    steps: int
    killed_at: int
    resumed_from: int | None
    resumed_exactly: bool
    evictions: int
    served_step: int | None
    auc: float | None
    delta_bytes: int | None
    full_bytes: int
    delta_stall_seconds: float | None
    full_stall_seconds: float


def run_demo(
    log: Interactions,
    labels: NDArray[np.float32],
    *,
    directory: Path | None,
    ranks: int,
    every: int,
    table: str,
    dtype: str | None,
    progress: Show,
) -> Outcome:
    split = log.rows - math.ceil(log.rows / 10)
    if split < ranks:
        raise LogError(f"{log.rows} rows are too few for {ranks} ranks. Use a longer log.")
    steps = math.ceil(math.ceil(split / ranks) / BATCH_SIZE)

    def run(name: str, job: Job) -> list[dict[str, Any]]:
        reports = []
        progress(name, 0, steps)
        for report in reports_of(job):
            reports.append(report)
            progress(name, report.get("step", steps), steps)
        return reports

    with tempfile.TemporaryDirectory() as scratch, _workplace(directory) as home:
        users, items = log.users, log.items
        if table != "plain":
            users, items = log.raw_users[users], log.raw_items[items]
        columns: dict[str, NDArray[Any]] = {"users": users, "items": items, "labels": labels}
        data, sizes = f"{scratch}/ratings.safetensors", (log.num_users, log.num_items)
        safetensors.numpy.save_file({name: c[:split] for name, c in columns.items()}, data)
        job = Job(data, table, *sizes, str(home), f"{scratch}/resumed", every, ranks, dtype)
        replica = replace(job, databases=f"{scratch}/replica").model().eval()
        undisturbed = replace(job, directory=scratch, databases=f"{scratch}/undisturbed")
        *_, reference = run("uninterrupted", undisturbed)
        killed = run("killed midway", replace(job, halt_at=(steps + 1) // 2))
        survivors = td.list_versions(home / "checkpoints")
        if not survivors:  # With nothing to restore, KV tables would keep the killed run's rows.
            shutil.rmtree(job.databases, ignore_errors=True)
        *resumed, result = run("resumed", job)
        versions = td.list_versions(home / "checkpoints")
        served_step = td.Subscriber(home / "published", replica).poll()
        with torch.no_grad():
            scores = replica(torch.from_numpy(users[split:]), torch.from_numpy(items[split:]))

    deltas = [version for version in versions if version.kind == "delta"]
    stalls = {report["step"]: report["stall"] for report in killed + resumed if report["stall"]}
    return Outcome(
        rows=log.rows,
        skipped_rows=log.skipped,
        ranks=ranks,
        steps=steps,
        killed_at=killed[-1]["step"],
        resumed_from=survivors[-1].step if survivors else None,
        resumed_exactly=result["digest"] == reference["digest"],
        evictions=reference["evictions"],
        served_step=served_step,
        auc=auc(scores.numpy(), labels[split:]),
        delta_bytes=statistics.median_low(v.nbytes for v in deltas) if deltas else None,
        full_bytes=result["full_bytes"],
        delta_stall_seconds=statistics.median(stalls[v.step] for v in deltas) if deltas else None,
        full_stall_seconds=result["full_stall"],
    )


def auc(scores: NDArray[np.float32], labels: NDArray[np.float32]) -> float | None:
    """The chance that a liked item outscores another, with ties counted half."""
    liked, others = scores[labels == 1], np.sort(scores[labels == 0])
    if not (len(liked) and len(others)):
        return None
    beaten = others.searchsorted(liked, "left") + others.searchsorted(liked, "right")
    return float(beaten.mean() / 2 / len(others))


@contextmanager
def _workplace(directory: Path | None) -> Iterator[Path]:
    """A temporary directory, or the given one, cleared of an earlier demo's versions alone."""
    if directory is None:
        with tempfile.TemporaryDirectory() as temporary:
            yield Path(temporary)
        return
    earlier = [directory / name for name in _LOGS if (directory / name).exists()]
    if earlier and not (directory / _MARKER).exists():
        raise td.TorchDeltaError(
            f"{earlier[0]} exists and is not the demo's. Choose another --dir."
        )
    directory.mkdir(parents=True, exist_ok=True)
    (directory / _MARKER).touch()
    for folder in earlier:
        shutil.rmtree(folder)
    yield directory.resolve()
