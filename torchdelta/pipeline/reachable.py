"""Looking through a loader's parts, for the state that they keep without telling us."""

from __future__ import annotations

import functools
import itertools
import logging
import random
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

SCALARS = (bool, int, float, str, bytes, type(None))

_MOST_OBJECTS, _MOST_ITEMS = 4096, 256  # A longer container is data, and not a part.
_LEAVES = (*SCALARS, np.ndarray, np.generic, torch.Tensor, types.ModuleType, type, logging.Logger)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_LIBRARIES = {"builtins", "abc", "collections", "typing", "torch", "torchdata", "numpy", "random"}


def reachable(root: Any, skip: Iterable[Any] = ()) -> Iterator[tuple[str, Any]]:
    """Each object that `root` or its code can get at, nearest first, with the path to it.

    It reads attributes, small containers, closures and the globals that functions name, and runs
    none of the objects' own code.
    """
    waiting, seen = deque([("", root)]), {id(root), *map(id, skip)}
    for _ in range(_MOST_OBJECTS):
        if not waiting:
            return
        yield (found := waiting.popleft())
        for name, part in _parts(found[1]):
            if type(part) in SCALARS or id(part) not in seen:
                seen.add(id(part))
                waiting.append((f"{found[0]}.{name}", part))


def forget_loaded_states(root: Any) -> None:
    """Or a Hugging Face dataset that was resumed would begin each later pass at the same place."""
    for _, part in reachable(root):
        if "_starting_state_dict" in fields_of(part):
            fields_of(part)["_starting_state_dict"] = None


def is_generator(value: Any) -> bool:
    """Whether it is a random number generator whose state can be had."""
    return issubclass(type(value), _GENERATORS) and type(value) is not random.SystemRandom


def fields_of(value: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


def _parts(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)  # `isinstance` would ask a proxy for its class.
    if issubclass(kind, _LEAVES + _GENERATORS) or _package(kind) == "torchdelta":
        return []
    if kind in (list, tuple, dict):
        items = value.items() if kind is dict else enumerate(value)
        found = list(items) if len(value) <= _MOST_ITEMS else []
        return [(key, item) for key, item in found if isinstance(key, int | str)]
    if kind is types.FunctionType:
        return _used_by(value)
    if kind is types.MethodType:
        return [("__self__", value.__self__), ("__func__", value.__func__)]
    if kind is functools.partial:
        return [(name, getattr(value, name)) for name in ("func", "args", "keywords")]
    own = (each for each in kind.__mro__ if _package(each) not in _LIBRARIES)
    fields = (list(each.items()) for each in (fields_of(value), *map(vars, own)))
    # A loader's `_iterator` comes and goes with its workers.
    return [field for field in itertools.chain(*fields) if field[0] != "_iterator"]


def _used_by(function: types.FunctionType) -> list[tuple[Any, Any]]:
    code, names = function.__code__, function.__globals__
    found: list[tuple[Any, Any]] = [("__defaults__", function.__defaults__)]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        try:
            found.append((name, cell.cell_contents))
        except ValueError:  # It has no value yet.
            continue
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    for name in itertools.chain(code.co_names, *(each.co_names for each in inner)):
        value = names.get(name)
        # Any other global could lead to the whole program.
        is_helper = type(value) is types.FunctionType and value.__globals__ is names
        if is_helper or is_generator(value):
            found.append((name, value))
    return found


def _package(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]
