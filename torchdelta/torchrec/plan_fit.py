"""Checking that a loaded plan shards this model, whole, over these ranks."""

from __future__ import annotations

import math
from typing import Any

from torchrec.distributed.types import ShardingPlan, ShardingType

from torchdelta.torchrec.plan_inputs import Inputs


def check_fit(loaded: ShardingPlan, inputs: Inputs) -> None:
    """A checksum shows that a file is as it was saved, not that what was saved is right."""
    device, size = inputs.topology.compute_device, inputs.topology.world_size
    shapes = {
        (path, name): shape
        for path, tables in inputs.shapes().items()
        for name, shape in tables.items()
        if getattr(inputs.constraints.get(name), "device_group", None) in (None, "", device)
    }
    planned = {(path, name): it for path, own in loaded.plan.items() for name, it in own.items()}
    if odd := shapes.keys() ^ planned.keys():
        raise ValueError(f"only one of the two has the table {'.'.join(min(odd))!r}")
    for key, table in planned.items():
        shape, shards, ranks = shapes[key], shards_of(table), table.ranks or []
        if not all(0 <= rank < size for rank in ranks):
            raise ValueError(f"it puts {key[1]!r} on a rank that a job of {size} lacks")
        if table.sharding_type == ShardingType.DATA_PARALLEL.value:
            continue
        if [shard.placement and shard.placement.rank() for shard in shards] != ranks:
            raise ValueError(f"the shards of {key[1]!r} are not on its ranks")
        # Torch has refused overlaps already, so shards inside the table that add up cover it.
        inside = all(_is_inside(shard, shape) for shard in shards)
        if not inside or sum(math.prod(it.shard_sizes) for it in shards) != math.prod(shape):
            raise ValueError(f"the shards of {key[1]!r} do not cover its shape, {shape}")


def shards_of(table: Any) -> list[Any]:
    return getattr(table.sharding_spec, "shards", [])


def _is_inside(shard: Any, shape: list[int]) -> bool:
    if len(shard.shard_sizes) != len(shape):
        return False
    extents = zip(shard.shard_offsets, shard.shard_sizes, shape, strict=True)
    return all(offset + length <= whole for offset, length, whole in extents)
