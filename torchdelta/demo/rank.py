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
from torch import nn
from torch.utils.data import TensorDataset

import torchdelta as td
from torchdelta.coordination.coordinator import Coordinator
from torchdelta.demo.train import BATCH_SIZE, LEARNING_RATE, WIDTH, Recommender, train
from torchdelta.pipeline.stage import Stage
from torchdelta.storage.tensors import raw_bytes

TABLES = ("plain", "zch", "kv")

_INIT_RANGE = 0.017  # As wide as the plain tables' deviation of 0.01.


@dataclass(frozen=True)
class Job:
    """One run of all ranks. At `halt_at` they stand still, to be killed."""

    data: str
    table: str
    users: int
    items: int
    directory: str
    databases: str
    every: int
    ranks: int
    dtype: str | None
    halt_at: int | None = None

    def model(self) -> Recommender:
        return Recommender(self._table("users", self.users), self._table("items", self.items))

    def _table(self, name: str, ids: int) -> nn.Module | int:
        options: dict[str, Any] = {"init_range": _INIT_RANGE}
        if self.table == "zch":
            # Room for half the ids, so that it must evict, and in each bucket for a whole step.
            rows = max(ids // 2, BATCH_SIZE * self.ranks**2)
            return td.ZchEmbedding(rows, WIDTH, num_buckets=self.ranks, **options)
        if self.table == "kv":
            options |= {"cache_rows": ids // 10 + 1, "lr": LEARNING_RATE / 2}
            return td.KVEmbedding(Path(self.databases, name), WIDTH, **options)
        return ids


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
    model = td.shard(job.model())
    optimizer = torch.optim.Adagrad(model.parameters(), lr=LEARNING_RATE)
    train(
        model, optimizer, ratings, Path(job.directory), job.every, job.dtype, [Watcher(job.halt_at)]
    )

    state, digest = _whole_state(model, optimizer), xxhash.xxh3_128()
    for name in sorted(state):
        digest.update(raw_bytes(state[name]))
    saves = rank == 0 or job.table != "plain"  # Every rank has a share of a keyed table.
    full = _time_full_save(state, Path(job.directory, f"full-{rank}.tmp")) if saves else (0, 0.0)
    evictions = sum(
        t.stats()["evictions"] for t in model.children() if isinstance(t, td.ZchEmbedding)
    )
    coordinator = Coordinator(None, "demo", timeout=60)
    with coordinator.together("the demo's report", 0):
        reports = coordinator.exchange([digest.hexdigest(), *full, evictions])
    digests, sizes, stalls, evicted = zip(*reports, strict=True)
    _report(digest=digests, full_bytes=sum(sizes), full_stall=max(stalls), evictions=sum(evicted))
    if job.ranks > 1:
        dist.destroy_process_group()


def _whole_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, torch.Tensor]:
    state = dict(model.state_dict())
    for name, parameter in model.named_parameters():
        state |= {f"{name}/{key}": value for key, value in optimizer.state[parameter].items()}
    for name, table in model.named_children():
        if isinstance(table, td.KVEmbedding):
            with table.create_checkpoint() as handle:
                state[f"{name}.ids"] = td.KVTensor(handle).ids()
            state[f"{name}.records"] = table.read_records(state[f"{name}.ids"])
    return state


def _time_full_save(state: dict[str, torch.Tensor], path: Path) -> tuple[int, float]:
    """The peer that deltas are measured against, made as durable as they are."""
    seconds = []
    for _ in range(5):
        began = time.perf_counter()
        with path.open("wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())
        seconds.append(time.perf_counter() - began)
        size = path.stat().st_size
        path.unlink()
    return size, statistics.median(seconds)


def _report(**fields: Any) -> None:
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(json.dumps(fields), flush=True)


def main() -> None:
    run(Job(**json.loads(sys.argv[1])), int(sys.argv[2]), sys.argv[3])
