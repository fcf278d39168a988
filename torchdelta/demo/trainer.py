"""One rank of the demo: the training script, watched. Rank 0 reports in JSON lines."""

from __future__ import annotations

import json
import os
import statistics
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed as dist
import xxhash
from torch.utils.data import TensorDataset

import torchdelta as td
from torchdelta.demo.train import Recommender, train
from torchdelta.pipeline import Stage
from torchdelta.storage.tensors import raw_bytes


@dataclass(frozen=True)
class Job:
    """One run of all ranks. At `halt_at` they stand still, to be killed."""

    data: str
    users: int
    items: int
    directory: str
    every: int
    ranks: int
    halt_at: int | None = None


class Watcher(td.Hook):
    predictable = True

    def __init__(self, halt_at: int | None) -> None:
        self._halt_at, self._in_checkpoints = halt_at, 0.0

    def attach(self, stage: Stage) -> None:
        self._stage = stage

    def __call__(self, boundary: td.Boundary) -> None:
        total = self._stage.stats()["hook_seconds"]["DeltaCheckpointing"]
        stall, self._in_checkpoints = total - self._in_checkpoints, total
        _report(step=boundary.step, stall=stall, halted=boundary.step == self._halt_at)
        if boundary.step == self._halt_at:
            sys.stdin.read()  # Returns only if the demo is gone.
            os._exit(1)


def run(job: Job, rank: int, rendezvous: str) -> None:
    torch.set_num_threads(1)
    if job.ranks > 1:
        dist.init_process_group("gloo", rendezvous, rank=rank, world_size=job.ranks)
    data = safetensors.torch.load_file(job.data)
    ratings = TensorDataset(data["users"], data["items"], data["labels"])
    torch.manual_seed(0)
    model = Recommender(job.users, job.items)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    train(model, optimizer, ratings, Path(job.directory), job.every, [Watcher(job.halt_at)])
    if rank == 0:
        digest = xxhash.xxh3_128()
        for parameter in model.parameters():
            for tensor in (parameter, *dict(sorted(optimizer.state[parameter].items())).values()):
                digest.update(raw_bytes(tensor))
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        _report(digest=digest.hexdigest(), **_time_full_save(state, Path(job.directory)))
    if job.ranks > 1:
        dist.destroy_process_group()


def _time_full_save(state: dict[str, Any], directory: Path) -> dict[str, float]:
    """The peer that deltas are measured against, made as durable as they are."""
    path, seconds = directory / "full-save.tmp", []
    for _ in range(5):
        began = time.perf_counter()
        with path.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        seconds.append(time.perf_counter() - began)
        size = path.stat().st_size
        path.unlink()
    return {"full_bytes": size, "full_stall": statistics.median(seconds)}


def _report(**fields: Any) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(json.dumps(fields), flush=True)


if __name__ == "__main__":
    run(Job(**json.loads(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
