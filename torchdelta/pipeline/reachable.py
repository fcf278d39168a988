"""Looking through a source's parts, for the state that they keep without telling us."""

from __future__ import annotations

import builtins
import dis
import functools
import itertools
import logging
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

SCALARS = (bool, int, float, str, bytes, type(None))

_MOST_OBJECTS, _MOST_ITEMS = 16384, 256  # A longer container is data, unless it holds datasets.
_DATA = (*SCALARS, np.ndarray, np.generic, torch.Tensor)
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CLOSED = (types.ModuleType, type, logging.Logger, torch.optim.Optimizer)
# A loader's iterator comes and goes with its workers, and a module's tensors are not the data's.
_LEFT_OUT = ("_iterator", "_parameters", "_buffers")
_LIBRARIES = {"torch", "torchdata", "torchdelta", "numpy", *sys.stdlib_module_names} - {"__main__"}
_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("purelib", "platlib"))
_ARITHMETIC = {"len", "int", "min", "max", "round", "divmod", "math", "np"}


def reachable(root: Any, skip: Iterable[Any] = ()) -> Iterator[tuple[str, Any]]:
    """Each object but scalars that `root` or its code can get at, nearest first, with its path.

    It reads attributes, small containers, closures and the globals that functions name, and runs
    none of the objects' own code.
    """
    waiting, seen = deque([("", root)]), {id(root), *map(id, skip)}
    for _ in range(_MOST_OBJECTS):
        if not waiting:
            return
        yield (found := waiting.popleft())
        is_data = found[1] is root and type(root) in (list, tuple)  # A list of batches.
        for name, part in () if is_data else _parts(found[1]):
            if type(part) not in SCALARS and id(part) not in seen:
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
    if not issubclass(type(value), _CLOSED):
        with suppress(AttributeError):
            return object.__getattribute__(value, "__dict__")
    return {}


def has_plain_length(value: Any) -> bool:
    """Whether `len` is mere arithmetic. Some samplers and streams count by iterating themselves."""
    method = getattr(type(value), "__len__", None)
    if not isinstance(method, types.FunctionType):
        return method is not None
    names = set(method.__code__.co_names) - _ARITHMETIC
    spaces = method.__globals__, vars(builtins)
    calls = any(callable(getattr(type(value), n, 0)) or any(n in s for s in spaces) for n in names)
    loops = any(each.opname == "GET_ITER" for each in dis.get_instructions(method))
    return _package(method) in _LIBRARIES or not (calls or loops)


def _parts(value: Any) -> list[tuple[Any, Any]]:
    kind = type(value)  # `isinstance` would ask a proxy for its class.
    if issubclass(kind, _DATA + _GENERATORS + _CLOSED) or _package(kind) == "torchdelta":
        return []
    if kind in (list, tuple, dict):
        return _items(value)
    if kind is types.FunctionType:
        return _used_by(value)
    if names := _WRAPPERS.get(kind):
        return [(name, getattr(value, name)) for name in names]
    own = (each for each in kind.__mro__ if _package(each) not in _LIBRARIES)
    fields = (list(each.items()) for each in (fields_of(value), *map(vars, own)))
    return [field for field in itertools.chain(*fields) if field[0] not in _LEFT_OUT]


_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
}


def _items(container: Any) -> list[tuple[Any, Any]]:
    if isinstance(container, dict):
        found = list(container.items()) if len(container) <= _MOST_ITEMS else []
        return [(key, item) for key, item in found if isinstance(key, int | str)]
    ends = [type(item) for item in (*container[:1], *container[-1:])]
    if len(container) > 8 and all(issubclass(kind, _DATA) for kind in ends):
        return []
    is_short = len(container) <= _MOST_ITEMS or issubclass(ends[0], Dataset)
    return list(enumerate(container)) if is_short else []


def _used_by(function: types.FunctionType) -> list[tuple[Any, Any]]:
    code, space = function.__code__, function.__globals__
    found: list[tuple[Any, Any]] = [("__defaults__", function.__defaults__)]
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It may have no value yet.
            found.append((name, cell.cell_contents))
    inner = (each.co_names for each in code.co_consts if isinstance(each, types.CodeType))
    names = list(dict.fromkeys(itertools.chain(code.co_names, *inner)))
    is_own = _is_users(space.get("__name__"))
    for name in filter(space.__contains__, names):
        value = space[name]
        if is_generator(value) or (is_own and _is_users(_module_of(value))):
            is_space = issubclass(type(value), (types.ModuleType, type))
            members = [each for each in names if each in vars(value)] if is_space else ()
            found += [(name, value), *((f"{name}.{each}", vars(value)[each]) for each in members)]
        elif (
            type(value) in (list, tuple, dict)
            if is_own
            else _module_of(value) == function.__module__
        ):
            found.append((name, value))
    return found


def _module_of(value: Any) -> Any:
    if type(value) is types.ModuleType:
        return value.__name__
    is_named = issubclass(type(value), (type, types.FunctionType))
    return (value if is_named else type(value)).__module__


@functools.cache
def _is_users(module: str | None) -> bool:
    """Whether it is the program's own code. A library's globals lead to all of the library."""
    file = getattr(sys.modules.get(module or ""), "__file__", None) or ""
    return str(module).partition(".")[0] not in _LIBRARIES and not file.startswith(_INSTALLED)


def _package(named: Any) -> str:
    return str(named.__module__).partition(".")[0]
