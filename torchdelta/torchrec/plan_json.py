"""TorchRec's ShardingPlan as plain JSON, and back."""

from __future__ import annotations

import dataclasses
import types
import typing
from collections.abc import Mapping
from enum import Enum
from functools import cache
from typing import Any, cast

import msgspec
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


class _Shard(msgspec.Struct, forbid_unknown_fields=True):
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
    for path, tables in _checked(data, dict[str, Any], "the plan").items():
        modules[path] = EmbeddingModuleShardingPlan()
        for name, fields in _checked(tables, dict[str, Any], path).items():
            where = f"{path}.{name}"
            declared = _checked(fields, _schema(ParameterSharding), where)
            try:
                sharding = modules[path][name] = _build(declared, ParameterSharding)
            except Exception as error:  # Their checks raise assertions and runtime errors too.
                raise ValueError(f"{where} is not valid: {error}") from error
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


@cache
def _schema(hint: Any) -> Any:
    """The msgspec type of the JSON that `_write` makes for an annotation."""
    kind: Any = _required(hint)
    if kind is ShardingSpec:
        declared: Any = list[_Shard]
    elif (sequence := typing.get_origin(kind)) in (list, tuple):
        declared = sequence[tuple(a if a is ... else _schema(a) for a in typing.get_args(kind))]
    elif isinstance(kind, type) and issubclass(kind, Enum):
        declared = typing.Literal[tuple(kind.__members__)]
    elif known := _fields(kind):
        fields = [
            (name, _schema(each) | msgspec.UnsetType, msgspec.UNSET) for name, each in known.items()
        ]
        declared = msgspec.defstruct(kind.__name__, fields, forbid_unknown_fields=True)
    elif kind is float or (kind is int and kind is not hint):
        declared = int | float  # People write `load_factor=1` and `l2_cache_size=0.5`.
    else:
        declared = kind if kind in (int, str, bool) else type(None)
    return declared if kind is hint else declared | None


def _checked(value: Any, declared: Any, where: str) -> Any:
    try:
        return msgspec.convert(value, declared)
    except msgspec.ValidationError as error:
        raise ValueError(f"{where} is not a plan of this TorchRec: {error}") from None


def _build(value: Any, hint: Any) -> Any:
    """TorchRec's object for a value of that annotation's `_schema`."""
    kind: Any = _required(hint)
    if kind is ShardingSpec and value is not None:
        return EnumerableShardingSpec(
            [ShardMetadata(s.offsets, s.sizes, s.placement) for s in value]
        )
    if isinstance(value, msgspec.Struct):
        given = {k: v for k, v in msgspec.structs.asdict(value).items() if v is not msgspec.UNSET}
        return kind(**{name: _build(item, _fields(kind)[name]) for name, item in given.items()})
    if isinstance(value, list | tuple):
        return type(value)(map(_build, value, _item_hints(kind, len(value))))
    return kind[value] if isinstance(value, str) and issubclass(kind, Enum) else value
