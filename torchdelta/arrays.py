"""Numpy arrays of ids, and quick ways to order and check them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]


def no_ints() -> Ints:
    return np.empty(0, np.int64)


def sparse_rows(gradient: torch.Tensor) -> Ints:
    # A copy, because numpy() would stop torch from growing the gradient in place.
    return gradient._indices()[0].to("cpu", copy=True).numpy()


def sparse_rows_of_each(gradients: Sequence[torch.Tensor]) -> list[Ints]:
    """The same for many on the CPU, with one copy if they are alike."""
    indices = [gradient._indices() for gradient in gradients]
    try:
        joined = torch.cat(indices, dim=1)[0].numpy()
    except (RuntimeError, ValueError):  # There are none, or some have more dimensions.
        return list(map(sparse_rows, gradients))
    ends = itertools.accumulate(map(torch.Tensor._nnz, gradients), initial=0)
    return [joined[start:stop] for start, stop in itertools.pairwise(ends)]


def sorted_unique(parts: list[Ints]) -> Ints:
    """The union of `parts`."""
    return without_repeats(np.concatenate([no_ints(), *parts]))


def without_repeats(ids: NDArray[Any]) -> Ints:
    """Sorts in place, which is several times faster than `np.unique`'s hash table."""
    ids.sort()
    first = np.ones(len(ids), np.bool_)
    np.not_equal(ids[1:], ids[:-1], out=first[1:])
    return ids.compress(first).astype(np.int64, copy=False)


def group_order(groups: Ints, count: int) -> NDArray[np.intp]:
    """A stable argsort of numbers below `count`. Numpy sorts 16-bit keys in linear time."""
    return np.argsort(groups.astype(np.uint16) if count <= 2**16 else groups, kind="stable")


def all_below(ids: Ints, rows: int) -> bool:
    """Whether each is a row of so many. One pass does: as unsigned, negative ids are large."""
    return not len(ids) or int(ids.view(np.uint64).max()) < rows
