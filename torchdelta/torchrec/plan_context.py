"""All that TorchRec's planner sees, read off the model without running any part of the planner.

The keys are a stored format: a change to them makes every stored plan a mismatch.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch import nn
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import StorageReservation
from torchrec.distributed.planner.utils import build_sharder_data
from torchrec.distributed.types import ModuleSharder
from torchrec.modules.mc_modules import ManagedCollisionCollection

from torchdelta.torchrec.plan_inputs import Inputs
from torchdelta.torchrec.plan_values import class_name, settings, stable

_INITIAL_VALUES = ("name", "init_fn", "weight_init_min", "weight_init_max")
_LEFT_BY_PLANNING = ("dense_storage", "kjt_storage", "last_reserved_topology")
_LEARNING_RATES = ("lr", "learning_rate")  # Runs resume with others, and no plan depends on them.


def context_of(inputs: Inputs) -> dict[str, Any]:
    shardable = inputs.shardable()
    modules, tables, sharders, constraints = {}, {}, {}, {}
    for position, (path, module, sharder) in enumerate(shardable):
        kind, own = class_name(type(module)), _tables(module, sharder)
        modules[path] = {"class": kind, "position": position, "tables": list(own), **_parts(module)}
        sharders[kind] = _sharder(sharder, inputs.topology.compute_device, f"sharders.{kind}")
        for name, table in own.items():
            tables[f"{path}.{name}" if path else name] = table
            if constraint := inputs.constraints.get(name):
                constraints[name] = _constraint(constraint, f"constraints.{name}")
    reservation = inputs.storage_reservation
    context = {
        "batch_size": inputs.batch_size,
        "topology": _topology(inputs.topology),
        "modules": modules,
        "tables": tables,
        "constraints": constraints,
        "sharders": sharders,
        "storage_reservation": settings(reservation, "storage_reservation", omit=_LEFT_BY_PLANNING),
        **{name: stable(part, name) for name, part in inputs.search.items()},
    }
    if _measures_dense(reservation, context["storage_reservation"]):
        sharded = {module for _, module, _ in shardable}
        context["dense"] = {
            f"{kind}_bytes": _bytes(inputs.model, kind) - sum(_bytes(it, kind) for it in sharded)
            for kind in ("parameters", "buffers")
        }
    return context


def _tables(module: nn.Module, sharder: ModuleSharder) -> dict[str, Any]:
    configs, buckets = {}, {}
    for part in module.modules():
        if isinstance(part, ManagedCollisionCollection):
            buckets.update(part.table_to_number_buckets())
        elif listing := _method(part, "embedding_bag_configs", "embedding_configs"):
            configs.update({config.name: config for config in listing()})
    # The qualified name says which tower a table is in, and a tower's tables stay together.
    qualified = {id(weight): name for name, weight in module.named_parameters()}
    tables = {}
    for name, weight in sharder.shardable_parameters(module).items():
        where = f"tables.{name}"
        table = settings(configs[name], where, omit=_INITIAL_VALUES) if name in configs else {}
        # The planner reads the tensor, but its shape would name each change of size twice.
        if [table.get("num_embeddings"), table.get("embedding_dim")] != list(weight.shape):
            table["shape"] = list(weight.shape)
        if name in buckets:
            table["buckets"] = buckets[name]
        facts = {
            "dtype": weight.dtype,
            "parameter": qualified.get(id(weight)),
            "optimizer": getattr(weight, "_optimizer_classes", []),
            "optimizer_options": [_timeless(it) for it in getattr(weight, "_optimizer_kwargs", [])],
        }
        tables[name] = table | stable(facts, where)
    return tables


def _parts(module: nn.Module) -> dict[str, Any]:
    """Weighted lookups and feature processors cost more, at any depth of the module."""
    parts = list(module.modules())
    return {
        "parts": sorted({class_name(type(part)) for part in parts[1:]}),
        "is_weighted": [bool(ask()) for part in parts if (ask := _method(part, "is_weighted"))],
    }


def _method(module: nn.Module, *names: str) -> Any:
    found = (getattr(module, name) for name in names if hasattr(type(module), name))
    return next(filter(callable, found), None)


def _sharder(sharder: ModuleSharder, device: str, where: str) -> Any:
    data = build_sharder_data(sharder)
    facts = {
        "class": type(sharder),
        "options": {
            name.lstrip("_"): value
            for name, value in vars(sharder).items()
            if isinstance(value, str | int | float)
        },
        # Keyed and sorted, because some sharders list a set, whose order differs by process.
        "kernels": {
            kind: sorted(sharder.compute_kernels(kind, device))
            for kind in sorted(sharder.sharding_types(device))
        },
        "fused_params": _timeless(data.fused_params),
        "qcomm_bytes": data.qcomm_dtype_sizes,
        "storage_usage": data.storage_usage_type,
    }
    return stable(facts, where)


def _timeless(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _LEARNING_RATES}


def _constraint(constraint: ParameterConstraints, where: str) -> Any:
    facts = settings(constraint, where)
    for choices in facts.keys() & {"sharding_types", "compute_kernels"}:
        facts[choices] = sorted(set(facts[choices]))
    return facts


def _topology(topology: Topology) -> Any:
    facts = settings(topology, "topology", omit=("devices", "created_by_factory"))
    for tier in ("hbm", "ddr", "ssd"):
        caps = stable([getattr(device.storage, tier) for device in topology.devices], "topology")
        facts[f"{tier}_cap"] = caps[0] if len(set(caps)) == 1 else caps
    return facts


def _measures_dense(reservation: StorageReservation, facts: dict[str, Any]) -> bool:
    """Whether the size of the rest of the model reaches the planner."""
    if not type(reservation).__module__.startswith("torchrec."):
        return True
    is_told = facts.get("dense_tensor_estimate") or "model_base_bytes" in facts
    return not (is_told or isinstance(reservation, FixedPercentageStorageReservation))


def _bytes(module: nn.Module, kind: str) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in getattr(module, kind)())
