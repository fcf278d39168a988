"""What tracking adds to a step, and DeltaTracker beside TorchRec's tracker on one sharded model.

python benchmarks/tracking.py [--steps 1000] [share] [many] [scan] [sharded]
"""

from __future__ import annotations

import argparse
import statistics
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torchrec
from measuring import Results, alternating, in_a_new_process, seconds
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, sharding_plan
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec
from torchrec.distributed.types import ShardingPlan
from training import Trainer
from workload import BATCH, MANY, WIDTH, Workload, ids_of

import torchdelta as td
from torchdelta._compat import is_write_flag_set, lazy_clone
from torchdelta.torchrec.kernels import KernelUpdates
from torchdelta.tracking.row_hashes import RowHashes

SPENT: Counter[str] = Counter()

add = Results("tracking").add


def timed(real: Callable[..., Any], account: str) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        before, began = SPENT[account], time.perf_counter()
        result = real(*args, **options)
        SPENT[account] = before + time.perf_counter() - began  # So inner calls count once.
        return result

    return call


def time_callbacks() -> None:
    ModelDeltaTrackerTrec.record_lookup = timed(ModelDeltaTrackerTrec.record_lookup, "theirs")
    for name in ("_after_lookup", "_before_update", "_after_update"):
        setattr(KernelUpdates, name, timed(getattr(KernelUpdates, name), "ours"))


def added_to_steps(workload: Workload, count: int, follow: Callable[[Trainer], Any]) -> Any:
    """By how much steps are longer than a twin's, in turns, and the twin's."""
    trainer, batches = Trainer(workload), workload.batches(2 * count + 20)
    twin = trainer.twin()
    observe = follow(trainer)

    def step(batch: Any) -> None:
        observe(batch)
        trainer.step(batch)

    turns = lambda: seconds(step, next(batches)), lambda: seconds(twin.step, next(batches))
    ours, theirs = (times[10:] for times in alternating(count + 10, *turns))
    return ours - theirs, theirs


def tracked(trainer: Trainer, ids: Any = None) -> Callable[[Any], None]:
    return td.DeltaTracker(trainer.model, trainer.optimizer, ids=ids).observe


def bare_calls(trainer: Trainer) -> Callable[[Any], None]:
    """Only torch's part of tracking: an empty hook, the gradient's ids, and the write flags."""
    weights = [table.weight for table in trainer.model.tables]
    tensors = [t.detach() for w in weights for t in (w, trainer.optimizer.state[w]["sum"])]

    def before(*_: Any) -> None:
        all(map(is_write_flag_set, tensors))
        torch.cat([weight.grad._indices() for weight in weights], dim=1)

    for table in trainer.model.tables:
        table.register_forward_pre_hook(lambda *_: None, with_kwargs=True)
    trainer.optimizer.register_step_pre_hook(before)
    trainer.optimizer.register_step_post_hook(lambda *_: deque(map(lazy_clone, tensors), 0) or None)
    return lambda _: None


def share(workload: Workload, options: argparse.Namespace) -> None:
    for name, follow, target in (
        ("tracking", tracked, 0.02),
        ("tracking with ids=", partial(tracked, ids=ids_of), None),
        ("torch's part of tracking", bare_calls, None),
    ):
        added, step = in_a_new_process(added_to_steps, workload, options.steps // 2, follow)
        add(name, added, "the step", step, "µs", at_most=target)


def many(_: Workload, options: argparse.Namespace) -> None:
    for name, follow, target in (("tracking", tracked, 1), ("torch's part", bare_calls, None)):
        added, _step = in_a_new_process(added_to_steps, MANY, max(options.steps // 16, 2), follow)
        each = added / MANY.tables
        add(f"1,000 tables: {name}, a table and step", each, "10 µs", 10e-6, "µs", at_most=target)


def scan(workload: Workload, _: argparse.Namespace) -> None:
    state = Trainer(workload).state()
    tables = {key: tensor for key, tensor in state.items() if key.startswith("tables.")}
    hashes, room = RowHashes(tables), torch.zeros(workload.rows, WIDTH)
    ours, copy = alternating(
        3,
        lambda: seconds(hashes.scan, tables),
        lambda: seconds(lambda: [room.copy_(tensor) for tensor in tables.values()]),
    )
    add("comparing all tables and their state", ours, "a copy of them", copy, "ms")
    nbytes = sum(tensor.nbytes for tensor in tables.values())
    add("comparing them on one thread", ours, "2 GB/s", nbytes / 2e9, "ms", at_most=1)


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


def sharded(workload: Workload, options: argparse.Namespace) -> None:
    """A step's cost is the time inside each tracker's callbacks."""
    time_callbacks()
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
    add("tracking a step of a TorchRec model", median(costs, "ours"), peer, their_step, "µs")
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
    add(f"reading the ids of {options.steps:,} steps", times[0], peer, times[1], "ms")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (share, many, scan, sharded)}
    parser = argparse.ArgumentParser(description=__doc__)
    Workload.add_arguments(parser)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.parts:
        parts[name](Workload.of(options), options)
