"""Telling that a tensor was written to or replaced, without reading it."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from torchdelta.storage.tensors import is_dense
from torchdelta.writes import WriteDetector


class TensorVersion(NamedTuple):
    """Two versions of a tensor are equal only if it has had no unannounced write in between."""

    detector: WriteDetector  # It stands for the storage, whose address could be reused.
    layout: tuple[Any, ...]
    writes: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> TensorVersion:
        detector = WriteDetector.of(tensor)
        layout = (tensor.storage_offset(), tensor.dtype, tensor.shape, tensor.stride())
        return cls(detector, layout, detector.poll(tensor))

    @property
    def is_current(self) -> bool:
        """Whether no write has been counted since, and none could have passed the flag by."""
        return self.detector.is_trusted and self.detector.count == self.writes


class GradientVersion(NamedTuple):
    """A gradient, which may be sparse, and its version counter."""

    gradient: weakref.ref[torch.Tensor]
    version: int

    @classmethod
    def of(cls, gradient: torch.Tensor) -> GradientVersion:
        return cls(weakref.ref(_whole(gradient)), gradient._version)

    def matches(self, gradient: torch.Tensor) -> bool:
        return self.gradient() is _whole(gradient) and self.version == gradient._version


def overlapping(parameters: Iterable[torch.Tensor]) -> set[int]:
    """The `id` of each parameter that shares memory with another, as when tied through `.data`."""
    by_storage: dict[torch.UntypedStorage, dict[int, torch.Tensor]] = {}
    first: dict[torch.UntypedStorage, torch.Tensor] = {}
    for each in filter(is_dense, {id(each): each for each in parameters}.values()):
        if (other := first.setdefault(storage := each.untyped_storage(), each)) is not each:
            by_storage.setdefault(storage, {id(other): other})[id(each)] = each
    found = set()
    for sharing in by_storage.values():
        extents = sorted((*_extent(each), key) for key, each in sharing.items() if each.numel())
        reaches = itertools.accumulate(((end, key) for _, end, key in extents), max)
        for (reach, earlier), (start, _, key) in zip(reaches, extents[1:], strict=False):
            if start < reach:
                found |= {earlier, key}
    return found


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Its first byte in its storage, and the one after its last."""
    first, steps = int(tensor.storage_offset()), zip(tensor.shape, tensor.stride(), strict=True)
    last = first + sum((size - 1) * step for size, step in steps)
    return first * tensor.itemsize, (last + 1) * tensor.itemsize


def _whole(gradient: torch.Tensor) -> torch.Tensor:
    # TorchRec cuts a new view of its kernel's gradient each time that it is asked for one.
    return gradient if gradient._base is None else gradient._base
