"""Telling that a tensor was written to, without reading it."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch


class Stamp(NamedTuple):
    """A tensor's memory and version counter. Edits through `.data` or numpy change neither."""

    storage: weakref.ref[torch.UntypedStorage]  # An address alone could be reused.
    layout: tuple[Any, ...]
    version: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Stamp:
        layout = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride())
        return cls(weakref.ref(tensor.untyped_storage()), layout, tensor._version)

    def follows(self, earlier: Stamp, writes: int) -> bool:
        """Whether this is the same tensor as `earlier`, after at most that many writes."""
        return (
            self.storage() is earlier.storage()
            and self.layout == earlier.layout
            and 0 <= self.version - earlier.version <= writes
        )


class GradientStamp(NamedTuple):
    """The same for a gradient, which may be sparse."""

    gradient: weakref.ref[torch.Tensor]
    version: int

    @classmethod
    def of(cls, gradient: torch.Tensor) -> GradientStamp:
        return cls(weakref.ref(_whole(gradient)), gradient._version)

    def matches(self, gradient: torch.Tensor) -> bool:
        return self.gradient() is _whole(gradient) and self.version == gradient._version


def _whole(gradient: torch.Tensor) -> torch.Tensor:
    # TorchRec cuts a new view of its kernel's gradient each time that it is asked for one.
    return gradient if gradient._base is None else gradient._base
