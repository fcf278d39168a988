"""The arguments of `plan`, checked, with TorchRec's defaults filled in."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.comm import get_local_size, get_topology_domain_multiple
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.constants import BATCH_SIZE
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.distributed.planner.types import StorageReservation
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ModuleSharder, ShardedModule

from torchdelta.coordination.rendezvous import Group


@dataclass(frozen=True)
class Inputs:
    model: nn.Module
    sharders: list[ModuleSharder]
    topology: Topology
    batch_size: int
    constraints: dict[str, ParameterConstraints]
    storage_reservation: StorageReservation
    search: dict[str, Any]  # Any of the planner's proposer, partitioner and performance_model.

    def shardable(self) -> list[tuple[str, nn.Module, ModuleSharder]]:
        """The outermost modules that have a sharder, with their paths."""
        by_type = {sharder.module_type: sharder for sharder in self.sharders}

        def walk(path: str, module: nn.Module) -> Iterator[tuple[str, nn.Module, ModuleSharder]]:
            if isinstance(module, ShardedModule):
                raise ValueError(
                    f"{path or 'the model'} is sharded already. "
                    "Call `plan` on the model before DistributedModelParallel wraps it."
                )
            if type(module) in by_type:
                yield path, module, by_type[type(module)]
                return
            for name, child in module.named_children():
                yield from walk(f"{path}.{name}" if path else name, child)

        return list(walk("", self.model))

    def shapes(self) -> dict[str, dict[str, list[int]]]:
        """`{module: {table: shape}}` for what a plan must cover."""
        return {
            path: {name: list(weight.shape) for name, weight in weights.items()}
            for path, module, sharder in self.shardable()
            if (weights := sharder.shardable_parameters(module))
        }


def checked_inputs(
    model: nn.Module,
    *,
    group: dist.ProcessGroup | None,
    topology: Topology | None,
    batch_size: int | None,
    constraints: Mapping[str, ParameterConstraints] | None,
    sharders: Sequence[ModuleSharder] | None,
    storage_reservation: StorageReservation | None,
    **search: Any,
) -> Inputs:
    size = Group.of(group).size
    topology = _topology_of(group, size) if topology is None else topology
    batch_size = BATCH_SIZE if batch_size is None else batch_size
    constraints = {} if constraints is None else constraints
    sharders = get_default_sharders() if sharders is None else sharders
    reservation = _default_reservation() if storage_reservation is None else storage_reservation
    _require("`model`", model, nn.Module)
    _require("`topology`", topology, Topology)
    _require("`batch_size`", batch_size, int)
    _require("`constraints`", constraints, Mapping)
    _require("`sharders`", sharders, Sequence)
    _require("`storage_reservation`", reservation, StorageReservation)
    for constraint in constraints.values():
        _require("each of `constraints`", constraint, ParameterConstraints)
    for sharder in sharders:
        _require("each of `sharders`", sharder, ModuleSharder)
    if batch_size < 1:
        raise ValueError(f"`batch_size` must be 1 or more, not {batch_size}.")
    if size > 1 and topology.world_size != size:
        raise ValueError(
            f"`topology` has {topology.world_size} ranks, and the group has {size}. "
            "Make them agree, or plan for another size in a process with no group."
        )
    search = {name: part for name, part in search.items() if part is not None}
    return Inputs(
        model, list(sharders), topology, batch_size, dict(constraints), reservation, search
    )


def _require(what: str, value: Any, kind: type) -> None:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise TypeError(f"{what} must be of type {kind.__name__}, not {type(value).__name__}.")


def _topology_of(group: dist.ProcessGroup | None, size: int) -> Topology:
    if not dist.is_initialized():
        raise ValueError(
            "there is no process group to take the topology from. Call `init_process_group` "
            'first, or pass one, such as `topology=Topology(world_size=8, compute_device="cuda")`.'
        )
    on_gpus = "nccl" in dist.get_backend_config(group) and torch.cuda.is_available()
    return Topology(
        world_size=size,
        local_world_size=get_local_size(size),
        compute_device="cuda" if on_gpus else "cpu",
        pod_size=get_topology_domain_multiple(),
    )


def _default_reservation() -> StorageReservation:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # TorchRec warns of its own default.
        return HeuristicalStorageReservation(percentage=0.15)
