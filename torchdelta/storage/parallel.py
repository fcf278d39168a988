"""Sharing work that somebody waits for with more threads. Copying and hashing let go of the GIL."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch

from torchdelta.config import CONFIG

T = TypeVar("T")

COPYING_THREADS = 2  # Each may have a file in memory, and a machine may have many ranks.


def threads_to_copy(nbytes: int) -> int:
    return COPYING_THREADS if nbytes >= CONFIG.parallel_bytes else 1


def in_parallel(work: Callable[[Any], T], items: Sequence[Any], threads: int) -> list[T]:
    """As `map`, on this thread and others. It raises the error of the first item that has one."""
    results: dict[int, T] = {}
    errors: dict[int, BaseException] = {}
    indexes, is_inference = iter(range(len(items))), torch.is_inference_mode_enabled()

    def take_turns() -> None:
        with torch.inference_mode(is_inference), torch.no_grad():  # Both are set by thread.
            while not errors and (index := next(indexes, None)) is not None:
                try:
                    results[index] = work(items[index])
                except BaseException as error:
                    errors[index] = error

    helpers = []
    with suppress(RuntimeError):  # No thread starts while the interpreter exits.
        for _ in range(min(threads, len(items)) - 1):
            (helper := threading.Thread(target=take_turns, name="torchdelta-copy")).start()
            helpers.append(helper)
    try:
        take_turns()
    finally:
        for helper in helpers:
            helper.join()
    if errors:
        raise errors.pop(min(errors))
    return [results[index] for index in range(len(items))]
