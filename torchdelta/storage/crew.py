"""Sharing a large read between threads. Hashing and copying both let go of the GIL."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

THREADS = 2  # Each may have a file in memory, and a machine may have many ranks.

ShareOut = Callable[[Callable[[int], Any], Iterable[int]], list[Any]]
"""As `map`, with the first error in the order of the items."""


@contextmanager
def crew(is_worth_it: bool) -> Iterator[ShareOut]:
    if not is_worth_it:
        yield lambda work, items: list(map(work, items))
        return
    pool, is_inference = ThreadPoolExecutor(THREADS), torch.is_inference_mode_enabled()

    def in_our_mode(work: Callable[[int], Any], item: int) -> Any:
        with torch.inference_mode(is_inference), torch.no_grad():
            return work(item)

    try:
        yield lambda work, items: list(pool.map(partial(in_our_mode, work), items))
    finally:
        pool.shutdown(cancel_futures=True)
