"""Python state as JSON, without pickle. What JSON lacks becomes `{"$": tag, "v": value}`."""

from __future__ import annotations

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Container
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdelta.storage import layouts
from torchdelta.storage.tensors import is_storable

_MOST_NESTING = 64
MAX_DEPTH = 3 * _MOST_NESTING + 8  # A mapping takes three levels of JSON.

_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_SEQUENCES: dict[str, type] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "Size": torch.Size,
}
_AS_THEY_ARE = frozenset({type(None), bool, int, str})
_NUMPY_KINDS = "biufcmMSU"
_CONSTANTS = (torch.dtype, torch.layout, torch.qscheme)


class _Unstorable(Exception):
    """Gathers the keys that lead to a value, innermost first, as it is passed up."""

    def __init__(self, trouble: str) -> None:
        self.trouble, self.keys = trouble, list[Any]()


def encode(
    value: Any, keep: Callable[[torch.Tensor], str], where: str, kept: Container[int] = ()
) -> Any:
    """`value` as JSON. Each tensor goes to `keep`, which returns the name to find it by.

    The tensors whose `id` is in `kept` may be of any kind, since they are stored elsewhere.
    Raises TypeError for a type that cannot be stored, naming its place under `where`.
    """
    try:
        return _Encoder(keep, kept).encode(value, 0)
    except _Unstorable as error:
        place = where + "".join(f"[{key!r}]" for key in reversed(error.keys) if key != "")
        raise TypeError(f"{place:.200} {error.trouble}") from None


class _Encoder(NamedTuple):
    keep: Callable[[torch.Tensor], str]
    kept: Container[int]

    def encode(self, value: Any, depth: int, key: Any = "") -> Any:
        # Types match exactly: a subclass, an enum say, would come back as something else.
        kind = type(value)
        try:
            if depth > _MOST_NESTING:
                raise _Unstorable("is nested too deep to be stored, or holds itself. Flatten it.")
            if kind in _AS_THEY_ARE or (kind is float and math.isfinite(value)):
                return value
            if id(value) in self.kept or (isinstance(value, torch.Tensor) and is_storable(value)):
                return _tag("tensor", self.keep(value))
            return self._composite(value, kind, depth + 1)
        except _Unstorable as error:
            error.keys.append(key)
            raise

    def _composite(self, value: Any, kind: type, depth: int) -> Any:
        inner = self.encode
        if kind is list:
            return [inner(item, depth, index) for index, item in enumerate(value)]
        if kind is dict and "$" not in value and set(map(type, value)) <= {str}:
            return {key: inner(item, depth, key) for key, item in value.items()}
        if kind in _MAPPINGS.values():
            pairs = [[inner(key, depth), inner(item, depth, key)] for key, item in value.items()]
            return _tag(kind.__name__, pairs)
        if kind in _SEQUENCES.values():
            return _tag(kind.__name__, inner(list(value), depth))
        if kind is deque:
            return _tag("deque", inner([list(value), value.maxlen], depth))
        if kind in (float, complex, torch.device):
            return _tag(kind.__name__, str(value))
        if kind in (bytes, bytearray):
            return _tag(kind.__name__, value.hex())
        if kind in _CONSTANTS:
            return _tag(kind.__name__, str(value).removeprefix("torch."))
        if isinstance(value, torch.Tensor) and (form := layouts.take_apart(value)):
            return _tag(form[0], inner(form[1], depth))
        if isinstance(value, np.generic) and value.dtype.kind in _NUMPY_KINDS:
            return _tag("numpy", [value.dtype.str, value.tobytes().hex()])
        if kind is np.ndarray and value.dtype.kind in _NUMPY_KINDS:
            raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
            return _tag("ndarray", inner([value.dtype.str, list(value.shape), raw], depth))
        of = f" of {value.dtype}" if isinstance(value, torch.Tensor | np.ndarray) else ""
        raise _Unstorable(
            f"is a {kind.__qualname__}{of}, which cannot be stored without pickle. Use plain "
            "containers of numbers, strings, bytes, tensors and numpy values."
        )


def decode(data: Any, fetch: Callable[[str], torch.Tensor]) -> Any:
    """The inverse of `encode`. `fetch` returns a tensor by its name, for the result to own."""
    if isinstance(data, list):
        return [decode(item, fetch) for item in data]
    if not isinstance(data, dict):
        return data
    if "$" not in data:
        return {key: decode(item, fetch) for key, item in data.items()}
    tag, value = data["$"], decode(data["v"], fetch)
    if tag == "tensor":
        return fetch(value)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(value))
    if tag in layouts.BUILDERS:
        return layouts.BUILDERS[tag](*value)
    return _DECODERS[tag](value)


def _constant(kind: type, name: str) -> Any:
    if not isinstance(found := vars(torch).get(name), kind):
        raise ValueError(f"{name!r:.60} is no {kind.__name__}")
    return found


def _tag(tag: str, value: Any) -> dict[str, Any]:
    return {"$": tag, "v": value}


_DECODERS: dict[str, Callable[[Any], Any]] = {
    **_SEQUENCES,
    "float": float,
    "complex": complex,
    "device": torch.device,
    "bytes": bytes.fromhex,
    "deque": lambda v: deque(*v),
    "bytearray": bytearray.fromhex,
    **{kind.__name__: partial(_constant, kind) for kind in _CONSTANTS},
    "numpy": lambda v: np.frombuffer(bytes.fromhex(v[1]), v[0])[0],
    "ndarray": lambda v: np.frombuffer(v[2].numpy(), v[0]).reshape(v[1]),
}
