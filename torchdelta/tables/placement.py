"""Where a rank's memory lies in a tensor that may be spread over the ranks."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor

from torchdelta.errors import CheckpointError
from torchdelta.storage.tensors import Shard, Spec


class Placement(NamedTuple):
    """Each rank has the whole of a `replicated` tensor. A `spare` rank has another's shards."""

    spec: Spec
    shards: tuple[Shard, ...]
    replicated: bool = False
    spare: bool = False


def is_distributed(value: Any) -> bool:
    return isinstance(value, ShardedTensor) or is_dtensor(value)


def is_dtensor(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # Slow to import, and often not needed.
    return module is not None and isinstance(value, module.DTensor)


def placement_of(tensor: Any) -> Placement:
    """For a plain tensor, a ShardedTensor or a DTensor. The shards are its live memory."""
    spec = Spec(tensor.dtype, tuple(tensor.size()))
    if isinstance(tensor, ShardedTensor):
        own = tensor.local_shards()
        return Placement(
            spec, tuple(Shard(s.tensor.detach(), tuple(s.metadata.shard_offsets)) for s in own)
        )
    if is_dtensor(tensor):
        return _place_dtensor(tensor, spec)
    return Placement(spec, (Shard.whole(tensor.detach()),), replicated=True)


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[attr-defined]


def _place_dtensor(tensor: Any, spec: Spec) -> Placement:
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor import Shard as Cut
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    local, mesh, placements = local_part(tensor), tensor.device_mesh, tensor.placements
    if odd := [each for each in placements if type(each) not in (Cut, Replicate)]:
        raise CheckpointError(
            f"a DTensor of {spec} is placed as {odd[0]!r}, so a rank's part is no block of it. "
            "Use only Shard and Replicate."
        )
    if (coordinate := mesh.get_coordinate()) is None:
        return Placement(spec, ())
    if hasattr(local, "local_shards"):  # TorchRec's way to have several on a rank.
        pairs = zip(local.local_shards(), local.local_offsets(), strict=False)  # type: ignore[attr-defined]
    else:
        corner = compute_local_shape_and_global_offset(tensor.shape, mesh, placements)[1]
        pairs = zip([local], [corner], strict=True)
    shards = tuple(Shard(part.detach(), tuple(at)) for part, at in pairs if part.numel())
    spare = any(
        at and type(how) is Replicate for at, how in zip(coordinate, placements, strict=True)
    )
    return Placement(spec, shards, spare=spare)
