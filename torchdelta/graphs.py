"""Learning of CUDA graphs, whose replays write to tensors and run no Python.

Torch has no hook for them, so importing this wraps three methods of its graph classes.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch

NO_CAPTURE = threading.RLock()
"""Held for work on a device beside the program, since any thread's wait would end a capture."""

_capturing: set[int] = set()
_uses = 0


def is_capturing() -> bool:
    return bool(_capturing)


def uses() -> int:
    """A number that changes whenever any graph is captured or replayed."""
    return _uses


def follow(kind: Any) -> None:
    """Counts the uses of all graphs of that class, even of those that exist already."""
    wrappers = {"capture_begin": _begin, "capture_end": _end, "replay": _replay}
    for name, wrapper in wrappers.items():
        setattr(kind, name, _wrapped(getattr(kind, name), wrapper))


def _wrapped(method: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(graph: object, *args: Any, **options: Any) -> Any:
        global _uses
        _uses += 1
        return wrapper(graph, functools.partial(method, graph, *args, **options))

    return call


def _begin(graph: object, begin: Callable[[], None]) -> None:
    NO_CAPTURE.acquire()
    try:
        begin()
    except BaseException:
        NO_CAPTURE.release()
        raise
    _capturing.add(id(graph))


def _end(graph: object, end: Callable[[], None]) -> None:
    try:
        end()
    finally:
        if id(graph) in _capturing:
            _capturing.remove(id(graph))
            NO_CAPTURE.release()


def _replay(_: object, replay: Callable[[], None]) -> None:
    replay()


follow(torch.cuda.CUDAGraph)
if hasattr(torch.accelerator, "Graph"):
    follow(torch.accelerator.Graph)
