"""The sharding plan that a checkpoint records."""

from __future__ import annotations

import json
import logging
import weakref
from typing import Any, NamedTuple

import torch
import xxhash
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardingPlan

from torchdelta.checkpoint.reading import open_version
from torchdelta.storage.blocks import read_block
from torchdelta.storage.chain import Chain
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.log import VersionLog
from torchdelta.storage.tensors import raw_bytes
from torchdelta.tables.base import Table
from torchdelta.torchrec.plan_json import plan_from_json, plan_to_json
from torchdelta.torchrec.planning import stored_name

logger = logging.getLogger("torchdelta")

PLAN = "plan/"  # Begins the name under which a version has its plan.

_RECORDS: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()


class RecordedPlan(NamedTuple):
    """`hash` is of the plan. `name` is its name in a PlanStore, with the hash of its inputs."""

    plan: ShardingPlan
    hash: str
    name: str | None


def recorded_plan(
    path: PathLike, step: int | None = None, *, storage_options: StorageOptions = None
) -> RecordedPlan | None:
    """The plan of the checkpoint at `step`, or of the newest; None if the model had none.

    Local. Raises CheckpointError if there is no such step or it is damaged.
    """

    def read(log: VersionLog, number: int) -> Chain:
        return Chain(log, log.manifest(number), wanted=lambda name: name.startswith(PLAN))

    chain = open_version(VersionLog(path, storage_options), step, read)
    for name, spec in chain.specs.items():
        record = json.loads(bytes(raw_bytes(read_block(chain, name, 0, spec.shape[0])[1])))
        return RecordedPlan(plan_from_json(record["plan"]), record["hash"], record["name"])
    return None


def plan_record(model: nn.Module, tables: dict[str, Table]) -> dict[str, torch.Tensor]:
    """The text to store, under a name that changes with it; nothing if there is no plan."""
    sharded = next((m for m in model.modules() if isinstance(m, DistributedModelParallel)), None)
    if sharded is None:
        return {}
    modules = [table.module for table in tables.values()]  # Resharding makes new ones.
    if sharded not in _RECORDS or _RECORDS[sharded][0] != modules:
        _RECORDS[sharded] = modules, _record(sharded.plan)
    return dict(_RECORDS[sharded][1])


def _record(plan: ShardingPlan) -> dict[str, torch.Tensor]:
    try:
        data = plan_to_json(plan)
    except TypeError as error:
        logger.warning("Checkpoints do not record the sharding plan: %s", error)
        return {}
    digest = xxhash.xxh3_64_hexdigest(json.dumps(data, sort_keys=True).encode())
    name = stored_name(plan)
    text = json.dumps({"hash": digest, "name": name, "plan": data}, separators=(",", ":"))
    key = PLAN + digest + (f"/{name}" if name else "")
    return {key: torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)}
