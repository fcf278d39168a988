"""Where a rank's memory lies in a tensor that may be spread over the ranks."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor

from torchdelta.errors import CheckpointError
from torchdelta.storage.tensors import Shard, Spec, blank


class Placement(NamedTuple):
    """Each rank has the whole of a `replicated` tensor. A `spare` rank has another's shards."""

    spec: Spec
    shards: tuple[Shard, ...]
    replicated: bool = False
    spare: bool = False


class Layout:
    """Where this rank's rows of a table lie in the whole. By default it has them all.

    It serves for the weight, and for any tensor that `has_rows`, such as an optimizer's moment.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module: Any = module

    @property
    def span(self) -> tuple[int, int] | None:
        """For a sharded table: this rank's first row, and the number of rows on all ranks."""
        return None

    @property
    def rows(self) -> int:
        """How many this rank has."""
        return self._weight.shape[0]

    def has_rows(self, value: Any) -> bool:
        """Whether `value`, from an optimizer's state for the weight, has one row for each id."""
        return (
            isinstance(value, torch.Tensor)
            and value.ndim > 0
            and value.layout is torch.strided
            and value.shape[0] == self._weight.shape[0]
        )

    def by_row(self, tensor: torch.Tensor) -> torch.Tensor:
        """A view of the tensor with one entry for each of `rows`."""
        return tensor

    def place(self, tensor: torch.Tensor) -> Placement:
        """Where the tensor lies in that of all ranks."""
        if (span := self.span) is None:
            return placement_of(tensor)
        first_row, all_rows = span
        shard = Shard(tensor.detach(), (first_row, *[0] * (tensor.dim() - 1)))
        return Placement(Spec(tensor.dtype, (all_rows, *tensor.shape[1:])), (shard,))

    def blank_rows(self, spec: Spec) -> torch.Tensor | None:
        """The reverse: new memory for this rank's part of such a tensor, if `spec` is one's."""
        if spec.shape[:1] != self.place(self._weight).spec.shape[:1]:
            return None
        return blank(Spec(spec.dtype, (self.rows, *spec.shape[1:])), self._weight.device)

    @property
    def _weight(self) -> torch.Tensor:
        return self._module._parameters["weight"]


def is_distributed(value: Any) -> bool:
    if type(value) in (torch.Tensor, nn.Parameter):
        return False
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
