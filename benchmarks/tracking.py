"""DeltaTracker beside TorchRec's tracker, on one sharded model that really trains.

python benchmarks/tracking.py [--steps 1000]

A step's cost is the time inside each tracker's callbacks.
"""

from __future__ import annotations

import argparse
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from measuring import Results, median_seconds, seconds
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec
from torchrec.distributed.types import ShardingPlan
from training import Trainer
from workload import BATCH, WIDTH, Workload, ids_of

import torchdelta as td
from torchdelta.torchrec.kernels import KernelUpdates
from torchdelta.tracking.listeners import WeakHook
from torchdelta.tracking.row_hashes import RowHashes

SPENT: Counter[str] = Counter()


def timed(real: Callable[..., Any], account: str) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        before, began = SPENT[account], time.perf_counter()
        result = real(*args, **options)
        SPENT[account] = before + time.perf_counter() - began  # So inner calls count once.
        return result

    return call


def time_callbacks() -> None:
    ModelDeltaTrackerTrec.record_lookup = timed(ModelDeltaTrackerTrec.record_lookup, "theirs")
    for owner, names in (
        (td.DeltaTracker, ["observe", "before_optimizer_step", "after_optimizer_step"]),
        (WeakHook, ["__call__"]),
        (KernelUpdates, ["_after_lookup", "_before_update", "_after_update"]),
    ):
        for name in names:
            setattr(owner, name, timed(getattr(owner, name), "ours"))


def sharded_tables(workload: Workload, names: list[str]) -> DistributedModelParallel:
    configs = [
        torchrec.EmbeddingBagConfig(workload.rows, WIDTH, name, feature_names=[name])
        for name in names
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), {"lr": 0.01})
    ways = dict.fromkeys(names, sharding_plan.table_wise(rank=0))
    plan = sharding_plan.construct_module_sharding_plan(
        tables, ways, local_size=1, world_size=1, device_type="cpu"
    )
    return DistributedModelParallel(torch.nn.Sequential(tables), plan=ShardingPlan({"0": plan}))


def cost_of(step: Callable[[], object]) -> Counter[str]:
    SPENT.clear()
    step()
    return SPENT.copy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Workload.add_arguments(parser)
    parser.add_argument("--steps", type=int, default=1000)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    workload, add = Workload.of(options), Results("tracking").add
    time_callbacks()

    trainer = Trainer(workload)
    tracker = td.DeltaTracker(trainer.model, trainer.optimizer, ids=ids_of)
    plain = [
        cost_of(lambda batch=batch: (tracker.observe(batch), trainer.step(batch)))
        for batch in workload.batches(100)
    ]

    tables = {key: tensor for key, tensor in trainer.state().items() if key.startswith("tables.")}
    hashes, room = RowHashes(tables), torch.zeros(workload.rows, WIDTH)
    scan = median_seconds(lambda: hashes.update(tables, None))
    copy = median_seconds(lambda: [room.copy_(tensor) for tensor in tables.values()])
    add("comparing all tables and their state", scan, "a copy of them", copy, "ms")

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    names = [f"table{index}" for index in range(workload.tables)]
    model, lengths = sharded_tables(workload, names), torch.ones(len(names) * BATCH).int()
    theirs, ours, costs = ModelDeltaTrackerTrec(model), td.DeltaTracker(model), []
    for batch in workload.batches(options.steps):
        ids = torchrec.KeyedJaggedTensor(names, batch["ids"].flatten(), lengths=lengths)
        costs.append(cost_of(lambda ids=ids: model(ids).values().sum().backward()))
        theirs.step()

    def median(costs: list[Counter[str]], account: str) -> float:
        return statistics.median(cost[account] for cost in costs)

    peer, their_step = "TorchRec's", median(costs, "theirs")
    add("tracking a step", median(costs, "ours"), peer, their_step, "µs", at_most=1)
    add("tracking a step of nn.Embedding", median(plain, "ours"), peer, their_step, "µs", at_most=1)
    held = sum(each.ids.nbytes for table in theirs.store.per_fqn_lookups.values() for each in table)
    windows = [tracked.dirty._sets["default"] for tracked in ours._trackers.values()]
    add(
        "the tracker's memory",
        sum(t.plane.nbytes + t.listed_bytes for t in windows),
        peer,
        held,
        "MB",
    )
    found: list[Any] = []
    times = [
        seconds(lambda each=each: found.append(each.get_unique_ids())) for each in (ours, theirs)
    ]
    assert sorted(map(len, found[0].values())) == sorted(map(len, found[1].values()))
    add(
        f"reading the ids of {options.steps:,} steps",
        times[0],
        peer,
        times[1],
        "ms",
        at_most=1 / 50,
    )


if __name__ == "__main__":
    main()
