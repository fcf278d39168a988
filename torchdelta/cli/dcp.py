"""Writing tensors that come a block at a time as a `torch.distributed.checkpoint` directory."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch.distributed import checkpoint as dcp
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

from torchdelta.snapshot.stored import Tensors
from torchdelta.storage.blocks import row_blocks
from torchdelta.storage.tensors import Spec, blank


def write_dcp(tensors: Tensors, folder: Path, progress: Callable[[int], None]) -> None:
    # A file for each block, in order: the writer keeps what it has put in a file until it is done.
    writer = dcp.FileSystemWriter(folder, single_file_per_rank=False, per_thread_copy_ahead=0)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        try:
            dcp.save({}, storage_writer=writer, planner=_Planner(tensors, progress), no_dist=True)
        except dcp.CheckpointException as wrapped:
            raise wrapped.failures[0][0] from None


class _Planner(dcp.DefaultSavePlanner):
    def __init__(self, tensors: Tensors, progress: Callable[[int], None]) -> None:
        super().__init__(flatten_state_dict=False)
        self._specs = {key: spec for key, (spec, _) in tensors.items()}
        self._chunks = {key: _chunks(*source) for key, source in tensors.items()}
        self._progress, self._written = progress, 0

    def create_local_plan(self) -> dcp.SavePlan:
        specs = self._specs.items()
        self.plan = dcp.SavePlan([_item(k, s, *rows) for k, s in specs for rows in _ranges(s)])
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        start, chunk = next(self._chunks[write_item.index.fqn])
        assert start == sum(write_item.index.offset or ()), "the writer changed the order"
        self._written += chunk.nbytes
        self._progress(self._written)
        return chunk


def _ranges(spec: Spec) -> list[tuple[int, int]]:
    return list(row_blocks(spec)) or [(0, 0)]


def _item(key: str, spec: Spec, start: int, stop: int) -> WriteItem:
    corner = torch.Size(spec.shape and (start, *[0] * len(spec.shape[1:])))
    chunk = ChunkStorageMetadata(corner, torch.Size(spec.shape and (stop - start, *spec.shape[1:])))
    data = TensorWriteData(chunk, TensorProperties(dtype=spec.dtype), torch.Size(spec.shape))
    return WriteItem(MetadataIndex(key, corner), WriteItemType.SHARD, tensor_data=data)


def _chunks(spec: Spec, blocks: Iterator[torch.Tensor]) -> Iterator[tuple[int, torch.Tensor]]:
    """The blocks, cut anew where the plan has its cuts."""
    if not spec.shape:
        yield 0, next(blocks)
        return
    rest = blank(Spec(spec.dtype, (0, *spec.shape[1:])))
    for start, stop in _ranges(spec):
        while len(rest) < stop - start:
            rest = torch.cat([rest, next(blocks)])
        yield start, rest[: stop - start]
        rest = rest[stop - start :].clone()
