"""One plan for all ranks: from the store if it is there, and from TorchRec's planner if not."""

from __future__ import annotations

import copy
import hashlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import closing
from typing import Any

import torch.distributed as dist
from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.distributed.planner.types import Partitioner, PerfModel, Proposer, StorageReservation
from torchrec.distributed.types import ModuleSharder, ShardingPlan

from torchdelta.coordination.coordinator import Coordinator
from torchdelta.coordination.rendezvous import Group
from torchdelta.errors import (
    PlanFileError,
    PlanMismatchError,
    TorchDeltaError,
    describe,
    name_ranks,
)
from torchdelta.plans.store import PlanStore
from torchdelta.storage.directory import PathLike
from torchdelta.torchrec.plan_context import context_of
from torchdelta.torchrec.plan_fit import check_fit, shards_of
from torchdelta.torchrec.plan_inputs import Inputs, checked_inputs
from torchdelta.torchrec.plan_json import plan_from_json, plan_to_json

logger = logging.getLogger("torchdelta")
_ORIGIN = "_torchdelta_origin"
_SHARED_ERRORS = (PlanMismatchError, PlanFileError, TorchDeltaError, ValueError, TypeError)


def plan(
    model: nn.Module,
    store: PlanStore | PathLike,
    job: str,
    *,
    topology: Topology | None = None,
    batch_size: int | None = None,
    constraints: Mapping[str, ParameterConstraints] | None = None,
    sharders: Sequence[ModuleSharder] | None = None,
    storage_reservation: StorageReservation | None = None,
    proposer: Proposer | list[Proposer] | None = None,
    partitioner: Partitioner | None = None,
    performance_model: PerfModel | None = None,
    group: dist.ProcessGroup | None = None,
    replan: bool = False,
    timeout: float = 1800,
) -> ShardingPlan:
    """The job's stored plan for these inputs. On the first run, plans and stores it.

    Collective over `group`, and blocks. Its first rank alone uses the store and the planner, with
    its own arguments. With no process group, pass `topology`.

    All ranks raise the same error: PlanMismatchError if the job has plans only for other inputs
    (`replan=True` adds one instead), PlanFileError for a bad file, ValueError or TypeError for a
    bad argument, and TorchDeltaError if the planner or the store fails. A rank that is lost, or
    silent for `timeout` seconds, is a PeerFailedError or SyncTimeoutError.
    """
    if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
        raise ValueError(f"`timeout` must be a positive number of seconds, not {timeout!r}.")
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"`group` must be a process group that this rank is in, not {group!r}.")
    members, failures = Group.of(group), list[Exception]()

    def failed(error: Exception, rank: int) -> dict[str, Any]:
        failures.append(error)
        return _fault(error, f"planning {job!r} failed on rank {rank}")

    def decide(reports: list[dict[str, Any]]) -> dict[str, Any]:
        try:
            return _objection(reports, members) or _obtain(inputs, plans, job, replan)
        except Exception as error:
            return failed(error, members.rank)

    try:
        plans = store if isinstance(store, PlanStore) else PlanStore(store)
        inputs = checked_inputs(
            model,
            group=group,
            topology=topology,
            batch_size=batch_size,
            constraints=constraints,
            sharders=sharders,
            storage_reservation=storage_reservation,
            proposer=proposer,
            partitioner=partitioner,
            performance_model=performance_model,
        )
        report = {"job": repr(job), "tables": _digest(inputs.shapes())}
    except Exception as error:
        report = failed(error, members.rank)
    # By the exchange at the block's end, the first rank learns if the others gave up on it.
    with closing(Coordinator(members, "plan", timeout)) as coordinator:  # noqa: SIM117
        with coordinator.together("planning", 0):
            answer = coordinator.exchange(report, decide)
    if "error" in answer:
        raise _SHARED_ERRORS[answer["error"]](answer["text"]) from next(iter(failures), None)
    # The first rank rebuilds it too, so that the run that planned is like every later one.
    result = plan_from_json(answer["plan"])
    setattr(result, _ORIGIN, (answer["name"], _layout(result)))
    return result


def stored_name(plan: ShardingPlan) -> str | None:
    """`<job>-<hash>.json` for a plan that `plan()` returned. Not collective.

    None for any other, and for one whose shards were moved since, as resharding does.
    """
    name, layout = getattr(plan, _ORIGIN, (None, None))
    return name if name and layout == _layout(plan) else None


def _layout(plan: ShardingPlan) -> str:
    # Not the devices, which TorchRec rewrites in place when it builds a model on `meta`.
    layout = [
        [path, name, table.sharding_type, table.compute_kernel, table.ranks]
        + [[shard.shard_offsets, shard.shard_sizes] for shard in shards_of(table)]
        for path, tables in plan.plan.items()
        for name, table in tables.items()
    ]
    return _digest(layout)


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=int).encode()).hexdigest()


def _fault(error: Exception, where: str) -> dict[str, Any]:
    """An error as JSON, from which every rank builds the same exception."""
    if type(error) in _SHARED_ERRORS:
        return {"error": _SHARED_ERRORS.index(type(error)), "text": str(error)}
    return {"error": _SHARED_ERRORS.index(TorchDeltaError), "text": f"{where}: {describe(error)}"}


def _objection(reports: list[dict[str, Any]], members: Group) -> dict[str, Any] | None:
    by_rank = dict(zip(members.ranks, reports, strict=True))
    if first := next((report for report in reports if "error" in report), None):
        ranks = [rank for rank, report in by_rank.items() if report == first]
        place = "" if len(ranks) == members.size else f"on {name_ranks(ranks)}: "
        return {**first, "text": place + first["text"]}
    for key, what in [("job", "another job name"), ("tables", "other tables")]:
        if ranks := [rank for rank, report in by_rank.items() if report[key] != reports[0][key]]:
            raise ValueError(
                f"{name_ranks(ranks)} passed {what} than rank {members.rank}. "
                "Every rank must call `plan` with the same model, sharders and job."
            )
    return None


def _obtain(inputs: Inputs, store: PlanStore, job: str, replan: bool) -> dict[str, Any]:
    context = context_of(inputs)
    try:
        data = store.load(job, context)
    except PlanMismatchError as mismatch:
        if not replan:
            raise
        logger.warning("Planning again: %s", str(mismatch).rpartition("\n")[0])
        data = None
    if data is None:
        data = plan_to_json(_run_planner(inputs))
        plan_from_json(data)  # A plan that cannot be read back must not get into the store.
        name = store.save(job, data, context)
        logger.info("Planned the sharding, and stored it as %s.", name)
        return {"name": name, "plan": data}
    name = store.name(job, context)
    try:
        check_fit(plan_from_json(data), inputs)
    except ValueError as error:
        raise PlanFileError(
            f"{name} in {store.path} is not a plan for this model: {error}. "
            "Delete it to plan again."
        ) from error
    logger.info("Loaded the sharding plan %s.", name)
    return {"name": name, "plan": data}


def _run_planner(inputs: Inputs) -> ShardingPlan:
    # Copies, because planning leaves state in these objects that would change their next hash.
    parts = {"storage_reservation": inputs.storage_reservation, **inputs.search}
    planner = EmbeddingShardingPlanner(
        topology=inputs.topology,
        batch_size=inputs.batch_size,
        constraints=inputs.constraints or None,
        **copy.deepcopy(parts),
    )
    return planner.plan(inputs.model, inputs.sharders)
