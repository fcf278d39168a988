"""Python state as JSON, without pickle. What JSON lacks becomes `{"$": tag, "v": value}`."""

from __future__ import annotations

import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Container
from typing import Any

import numpy as np
import torch

from torchdelta.storage.tensors import DTYPE_CODES, DTYPES, dtype_name

MAX_BYTES = 256 << 20
_MOST_NESTING = 64
MAX_DEPTH = 3 * _MOST_NESTING + 8  # A mapping takes three levels of JSON.

_MAPPINGS: dict[str, type] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
_SEQUENCES: dict[str, type] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "Size": torch.Size,
}


def encode(
    value: Any,
    keep: Callable[[torch.Tensor], str],
    where: str,
    kept: Container[int] = (),
    depth: int = 0,
) -> Any:
    """`value` as JSON. Each tensor goes to `keep`, which returns the name to find it by.

    The tensors whose `id` is in `kept` may be of any kind, since they are stored elsewhere.
    Raises TypeError for a type that cannot be stored, naming its place under `where`.
    """

    def inner(item: Any, key: Any = "") -> Any:
        return encode(item, keep, where if key == "" else f"{where}[{key!r}]", kept, depth + 1)

    if depth > _MOST_NESTING:
        raise TypeError(
            f"{where:.200} is nested too deep to be stored, or holds itself. Flatten it."
        )

    # Types match exactly: a subclass, an enum say, would come back as something else.
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is list:
        return [inner(item, index) for index, item in enumerate(value)]
    if kind is dict and "$" not in value and all(type(key) is str for key in value):
        return {key: inner(item, key) for key, item in value.items()}
    if kind in _MAPPINGS.values():
        return _tag(kind.__name__, [[inner(key), inner(item, key)] for key, item in value.items()])
    if kind in _SEQUENCES.values():
        return _tag(kind.__name__, inner(list(value)))
    if kind is deque:
        return _tag("deque", inner([list(value), value.maxlen]))
    if kind in (float, complex, torch.device):
        return _tag(kind.__name__, str(value))
    if kind is bytes:
        return _tag("bytes", value.hex())
    if kind is torch.dtype and value in DTYPE_CODES:
        return _tag("dtype", dtype_name(value))
    if id(value) in kept:
        return _tag("tensor", keep(value))
    if kind in (torch.Tensor, torch.nn.Parameter) and value.dtype in DTYPE_CODES:
        if value.layout is torch.strided and not value.is_meta:
            return _tag("tensor", keep(value))
        if value.is_sparse:
            # Left uncoalesced: summing duplicates in another order would change the last bits.
            parts = [value._indices(), value._values(), list(value.shape), value.is_coalesced()]
            return _tag("sparse", inner(parts))
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcmMSU":
        if kind is not np.ndarray:
            return _tag("numpy", [value.dtype.str, value.tobytes().hex()])
        raw = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        return _tag("ndarray", inner([value.dtype.str, list(value.shape), raw]))
    of = f" of {value.dtype}" if isinstance(value, torch.Tensor | np.ndarray) else ""
    raise TypeError(
        f"{where} is a {kind.__qualname__}{of}, which cannot be stored without pickle. Use plain "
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
    return _DECODERS[tag](value)


def _tag(tag: str, value: Any) -> dict[str, Any]:
    return {"$": tag, "v": value}


_DECODERS: dict[str, Callable[[Any], Any]] = {
    **_SEQUENCES,
    "float": float,
    "complex": complex,
    "device": torch.device,
    "bytes": bytes.fromhex,
    "deque": lambda v: deque(*v),
    "dtype": DTYPES.__getitem__,
    "sparse": lambda v: torch.sparse_coo_tensor(*v[:3], is_coalesced=v[3], check_invariants=True),
    "numpy": lambda v: np.frombuffer(bytes.fromhex(v[1]), v[0])[0],
    "ndarray": lambda v: np.frombuffer(v[2].numpy(), v[0]).reshape(v[1]),
}
