"""TorchRec's ShardingPlan as plain JSON, and back."""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Mapping
from enum import Enum
from functools import cache
from typing import Any, cast

from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed._shard.sharding_spec import EnumerableShardingSpec, ShardingSpec
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.types import (
    CacheStatistics,
    ComputeKernel,
    EmbeddingModuleShardingPlan,
    ParameterSharding,
    ShardingPlan,
    ShardingType,
)

_SHARDING_TYPES = {kind.value for kind in ShardingType}
_KERNELS = {kernel.value for kernel in (*EmbeddingComputeKernel, *ComputeKernel)}


@dataclasses.dataclass
class _Shard:
    offsets: list[int]
    sizes: list[int]
    placement: str | None = None


def plan_to_json(plan: ShardingPlan) -> dict[str, Any]:
    """`{module: {table: its sharding}}`, in the plan's order. Not collective.

    Leaves out `CacheParams.stats`, which only the planner reads. Raises TypeError for a part
    that could not be rebuilt.
    """
    if not isinstance(plan, ShardingPlan):
        raise TypeError(f"`plan` must be a ShardingPlan, not a {type(plan).__name__}.")
    modules = {}
    for path, tables in plan.plan.items():
        if not isinstance(tables, Mapping):
            raise _unwritable(tables, path)
        modules[path] = {
            name: _write(sharding, ParameterSharding, f"{path}.{name}")
            for name, sharding in tables.items()
        }
    return modules


def plan_from_json(data: dict[str, Any]) -> ShardingPlan:
    """The reverse of `plan_to_json`. Not collective. Raises ValueError for anything else."""
    modules = {}
    for path, tables in _expect(data, dict, "the plan").items():
        modules[path] = EmbeddingModuleShardingPlan()
        for name, fields in _expect(tables, dict, path).items():
            where = f"{path}.{name}"
            sharding = modules[path][name] = _read(fields, ParameterSharding, where)
            if sharding.sharding_type not in _SHARDING_TYPES:
                raise ValueError(f"{where} has a sharding type that this TorchRec lacks")
            if sharding.compute_kernel not in _KERNELS:
                raise ValueError(f"{where} has a compute kernel that this TorchRec lacks")
    return ShardingPlan(modules)


# TorchRec's annotations drive both directions, so that no text in a file ever names a class.
@cache
def _fields(kind: Any) -> dict[str, Any]:
    is_record = dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")
    hints = typing.get_type_hints(kind) if is_record else {}
    return {name: hint for name, hint in hints.items() if _required(hint) is not CacheStatistics}


@cache
def _required(hint: Any) -> Any:
    """X, for Optional[X]."""
    if typing.get_origin(hint) not in (typing.Union, types.UnionType):
        return hint
    return next(kind for kind in typing.get_args(hint) if kind is not type(None))


def _item_hints(kind: Any, count: int) -> list[Any]:
    hints = typing.get_args(kind)
    return [hints[0]] * count if typing.get_origin(kind) is list or ... in hints else list(hints)


def _write(value: Any, hint: Any, where: str) -> Any:
    kind = _required(hint)
    if kind is ShardingSpec and type(value) is EnumerableShardingSpec:
        return [
            {
                "offsets": list(map(int, shard.shard_offsets)),
                "sizes": list(map(int, shard.shard_sizes)),
                "placement": shard.placement and str(shard.placement),
            }
            for shard in value.shards
        ]
    if isinstance(value, Enum):
        return value.name if type(value) is kind else value.value
    if value is None or isinstance(value, str | int | float):
        return value
    if kind is type(value) and (fields := _fields(cast(Any, kind))):
        return {
            name: _write(getattr(value, name), inner, f"{where}.{name}")
            for name, inner in fields.items()
            if getattr(value, name) is not None or _default(kind, name) is not None
        }
    if typing.get_origin(kind) in (list, tuple) and isinstance(value, list | tuple):
        hints = _item_hints(kind, len(value))
        return [_write(item, inner, where) for item, inner in zip(value, hints, strict=True)]
    raise _unwritable(value, where)


def _default(kind: Any, name: str) -> Any:
    return getattr(kind, "_field_defaults", vars(kind)).get(name, ...)


def _unwritable(value: Any, where: str) -> TypeError:
    return TypeError(
        f"{where} is a {type(value).__name__}, which cannot be stored as JSON. "
        "Leave it out of the plan, and set it once the plan is loaded."
    )


def _read(value: Any, hint: Any, where: str) -> Any:
    if type(value) is hint and hint in (int, str):
        return value
    kind = _required(hint)
    if value is None and kind is not hint:
        return None
    if kind is ShardingSpec:
        return _build(_spec, where, shards=_read(value, list[_Shard], where))
    if (sequence := typing.get_origin(kind)) in (list, tuple):
        hints = _item_hints(kind, len(_expect(value, list, where)))
        if len(hints) != len(value):
            raise ValueError(f"{where} should have {len(hints)} items")
        return sequence(_read(item, inner, where) for item, inner in zip(value, hints, strict=True))
    if isinstance(kind, type) and issubclass(kind, Enum):
        if _expect(value, str, where) not in kind.__members__:
            raise ValueError(f"{where} is not a {kind.__name__} of this TorchRec")
        return kind[value]
    if known := _fields(kind):
        if unknown := _expect(value, dict, where).keys() - known.keys():
            raise ValueError(f"{where} has {unknown.pop()!r}, which this TorchRec lacks")
        fields = {key: _read(item, known[key], f"{where}.{key}") for key, item in value.items()}
        return _build(kind, where, **fields)
    # People write `load_factor=1` and `l2_cache_size=0.5`, and TorchRec takes both.
    is_number = kind in (int, float) and type(value) in (int, float)
    return (
        value if is_number and (kind is float or kind is not hint) else _expect(value, kind, where)
    )


def _spec(shards: list[_Shard]) -> EnumerableShardingSpec:
    return EnumerableShardingSpec(
        [ShardMetadata(shard.offsets, shard.sizes, shard.placement) for shard in shards]
    )


def _build(make: Any, where: str, /, **fields: Any) -> Any:
    try:
        return make(**fields)
    except Exception as error:  # Their checks raise assertions and runtime errors too.
        raise ValueError(f"{where} is not valid: {error}") from error


def _expect(value: Any, kind: Any, where: str) -> Any:
    if type(value) is not kind:
        wanted = getattr(kind, "__name__", kind)
        raise ValueError(f"{where} should be of type {wanted}, not {type(value).__name__}")
    return value
