"""Laying a chain's chunks into live tensors: on two threads, and each row's newest patch alone.

A block is copied whole, and then patched. Leaving its patched rows out would take twice as long.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import NDArray

from torchdelta._compat import drop_write_flag
from torchdelta.config import CONFIG
from torchdelta.storage.chunks import Chunk
from torchdelta.storage.parallel import in_parallel
from torchdelta.storage.tensors import Shard
from torchdelta.storage.transfers import Upload

Targets = Mapping[str, Sequence[Shard]]

# Of a shard's rows. Fewer patches than that repeat too few rows to pay for finding them.
_REPEATING_SHARE = 1 / 8
_FILES_A_ROUND = 4


@dataclass(slots=True)
class _Copy:
    """`is_newest` says, for each of a patch's rows within the shard, that no later patch has it."""

    chunk: Chunk
    shard: Shard
    is_newest: NDArray[np.bool_] | None = None


def fill(chunks: Iterable[Chunk], targets: Targets, threads: int) -> None:
    """`chunks` come oldest first, and each is let go of once it is copied.

    Targets on a device need one thread.
    """
    for shards in targets.values():
        for shard in shards:
            drop_write_flag(shard.tensor)
    queues = _divided(chunks, targets, threads)
    in_parallel(_find_newest, queues, threads)
    upload = Upload()
    try:
        while any(queues):  # In rounds, or a thread that leads would leave many files in memory.
            in_parallel(partial(_copy_some, upload), queues, threads)
    finally:
        upload.wait()


def _divided(chunks: Iterable[Chunk], targets: Targets, threads: int) -> list[deque[_Copy]]:
    """Each thread has rows of its own, so that none waits for another."""
    turns, queues = itertools.cycle(range(threads)), [deque[_Copy]() for _ in range(threads)]
    owned = {
        name: [(next(turns), part) for shard in shards for part in _split(shard, threads)]
        for name, shards in targets.items()
    }
    for chunk in chunks:
        for thread, shard in owned.get(chunk.metadata.tensor, ()):
            if chunk.metadata.may_touch(shard):
                queues[thread].append(_Copy(chunk, shard))
    return queues


def _split(shard: Shard, count: int) -> list[Shard]:
    tensor, corner = shard
    if tensor.nbytes < CONFIG.split_bytes or not tensor.dim():
        return [shard]
    cuts = itertools.pairwise(len(tensor) * n // count for n in range(count + 1))
    return [Shard(tensor[start:stop], (corner[0] + start, *corner[1:])) for start, stop in cuts]


def _copy_some(upload: Upload, copies: deque[_Copy]) -> None:
    left = _FILES_A_ROUND * CONFIG.file_bytes
    while copies and left > 0:
        copy = copies.popleft()
        left -= copy.chunk.copy_into(*copy.shard, copy.is_newest, upload)


def _find_newest(copies: Iterable[_Copy]) -> None:
    patches: dict[tuple[object, ...], list[_Copy]] = {}
    for copy in copies:
        if copy.chunk.ids is not None:
            columns = copy.chunk.metadata.offset[1:], copy.chunk.metadata.shape[1:]
            patches.setdefault((id(copy.shard), *columns), []).append(copy)
    found: dict[tuple[object, ...], list[NDArray[np.bool_]]] = {}
    for alike in patches.values():
        tensor, (first, *_) = alike[0].shard
        listed = sum(copy.chunk.metadata.shape[0] for copy in alike)
        if len(alike) > 1 and listed > _REPEATING_SHARE * len(tensor):
            key = first, len(tensor), *(id(copy.chunk.ids) for copy in alike)
            if key not in found:  # A weight and its moments have the same ids.
                found[key] = _newest([copy.chunk for copy in alike], first, len(tensor))
            for copy, is_newest in zip(alike, found[key], strict=True):
                copy.is_newest = is_newest


def _newest(patches: Sequence[Chunk], first: int, rows: int) -> list[NDArray[np.bool_]]:
    is_unpatched, newest_first = np.ones(rows, np.bool_), []
    for patch in reversed(patches):
        assert patch.ids is not None
        ids = patch.ids.numpy()[patch.between(first, first + rows - 1)] - first
        newest_first.append(is_unpatched.take(ids))
        is_unpatched[ids] = False
    return newest_first[::-1]
