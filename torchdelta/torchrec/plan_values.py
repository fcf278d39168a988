"""The planner's input objects as JSON that is the same in every process."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Collection, Mapping, Set
from enum import Enum
from typing import Any

import numpy as np
import torch
from torchrec.distributed.types import CacheStatistics

_MAX_DEPTH = 16


def class_name(kind: type) -> str:
    """With its package, but not its module, which releases move and `spawn` renames."""
    package = kind.__module__.partition(".")[0]
    return kind.__name__ if package.startswith("__") else f"{package}.{kind.__name__}"


def settings(owner: Any, where: str, *, omit: Collection[str] = (), depth: int = 0) -> Any:
    """An object's attributes. Those at None are left out, as a release may add more of them."""
    if dataclasses.is_dataclass(owner):
        named = {field.name: getattr(owner, field.name) for field in dataclasses.fields(owner)}
    else:
        named = {name.lstrip("_"): value for name, value in vars(owner).items()}
        named["class"] = type(owner)
    kept = {name: item for name, item in named.items() if item is not None and name not in omit}
    return stable(kept, where, depth)


def stable(value: Any, where: str, depth: int = 0) -> Any:
    """Raises TypeError for what has no stable form: to skip it would let a stale plan load."""
    if isinstance(value, Enum):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return int(value) if value.is_integer() else value if math.isfinite(value) else str(value)
    if isinstance(value, torch.dtype | torch.device):
        return str(value)
    if isinstance(value, type):
        return class_name(value)
    if isinstance(value, bytes):
        return hashlib.sha256(value).hexdigest()
    if isinstance(value, torch.Tensor | np.ndarray):
        return hashlib.sha256(repr(value.tolist()).encode()).hexdigest()
    if depth < _MAX_DEPTH and not callable(value):
        depth += 1
        if isinstance(value, Mapping):
            keys = {key: str(stable(key, where, depth)) for key in value}
            return {
                name: stable(value[key], f"{where}.{name}", depth) for key, name in keys.items()
            }
        if isinstance(value, Set):
            return sorted((stable(item, where, depth) for item in value), key=repr)
        if isinstance(value, list | tuple):
            return [stable(item, where, depth) for item in value]
        if _has_fingerprint(value):
            return stable(value.stable_fingerprint(), where, depth)
        if dataclasses.is_dataclass(value) or hasattr(value, "__dict__"):
            return settings(value, where, depth=depth)
    raise TypeError(
        f"{where} is a {type(value).__name__}, which cannot be hashed alike in every process. "
        "Give the planner fresh objects that hold plain values."
    )


def _has_fingerprint(value: Any) -> bool:
    inherited = CacheStatistics.stable_fingerprint
    return isinstance(value, CacheStatistics) and type(value).stable_fingerprint is not inherited
