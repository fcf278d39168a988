"""Cheap hashes of batches and of data, to tell whether a resume has met the same."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash

from torchdelta.storage.tensors import raw_bytes

# Another order shows in any part of a batch, so a sample will do.
_ELEMENTS = 256
_ITEMS = 16
_DEPTH = 4


def fingerprint(batch: Any, previous: int, *, depth: int = _DEPTH) -> int:
    """A hash of `batch` and, through `previous`, of those before it. The same in any process.

    Values on a device count only in the first batch, since reading them waits for the device.
    """
    digest = xxhash.xxh3_64(seed=previous)
    _feed(digest, batch, depth, not previous)
    return digest.intdigest() >> 1


def sample_of(container: Any) -> tuple[int, int] | None:
    """Its length and a hash of items from all over it, or None if it is no container of data."""
    with suppress(Exception):  # It is the user's, and may hold anything.
        if (items := _some_items(container)) is not None:
            return len(container), fingerprint(items, 0, depth=3)
    return None


def _some_items(container: Any) -> Any:
    kind = type(container)
    if issubclass(kind, (dict, deque)):
        return list(islice(container.items() if issubclass(kind, dict) else container, _ITEMS))
    if kind.__module__.startswith("pandas") and hasattr(kind, "iloc"):
        return container.iloc[:: len(container) // _ITEMS + 1].to_numpy().tolist()
    if kind in (list, tuple) or issubclass(kind, np.ndarray):
        return container[:: len(container) // _ITEMS + 1]
    if kind is torch.Tensor:  # A copy, since `numpy()` counts as a write and forbids a resize.
        return container[:: len(container) // _ITEMS + 1].clone()
    return () if kind is set else None


def _feed(digest: xxhash.xxh3_64, value: Any, depth: int, is_first: bool) -> None:
    if isinstance(value, int | float | np.generic):
        digest.update(str(value).encode())
    elif isinstance(value, str | bytes):
        sample = value[:_ELEMENTS]
        digest.update(sample.encode(errors="replace") if isinstance(sample, str) else sample)
    elif isinstance(value, torch.Tensor):
        if type(value) is torch.Tensor and value.layout is torch.strided and not value.is_nested:
            digest.update(_sample(value) if value.is_cpu or is_first else str(value.shape).encode())
    elif isinstance(value, np.ndarray):
        if not value.dtype.hasobject:
            digest.update(value.flat[:: value.size // _ELEMENTS + 1].tobytes())
    elif hasattr(value, "lengths_or_none"):  # TorchRec's jagged tensors.
        _feed(digest, value.values(), depth, is_first)
    elif depth:
        if not isinstance(value, Mapping | list | tuple):
            # A private attribute may be a cache, which training fills.
            value = {k: v for k, v in getattr(value, "__dict__", {}).items() if k[0] != "_"}
        if isinstance(value, Mapping):
            # Sorted, because a dict built from a set has another order in each process.
            value = [value[key] for key in sorted(value, key=str)[:_ITEMS]]
        for item in islice(value, _ITEMS):
            _feed(digest, item, depth - 1, is_first)


def _sample(tensor: torch.Tensor) -> bytes | memoryview:
    stride = tensor.numel() // _ELEMENTS + 1
    try:
        return tensor.numpy().flat[::stride].tobytes()  # Keeps the GIL, unlike torch's operators.
    except (TypeError, RuntimeError):
        return b"" if tensor.is_quantized else raw_bytes(tensor.flatten()[::stride])
