"""Turning a rank's share of a version into files that are ready to be written."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from msgspec.structs import replace

from torchdelta import interrupts
from torchdelta.arrays import Ints
from torchdelta.config import CONFIG
from torchdelta.devices import devices_of
from torchdelta.errors import CheckpointError
from torchdelta.snapshot.gather import Gather
from torchdelta.snapshot.own_state import OwnState
from torchdelta.snapshot.partition import (
    SavePlan,
    WriteItem,
    record_bytes,
    split_into_files,
    total_bytes,
)
from torchdelta.snapshot.state import TensorEntry
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.finite import is_finite
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import ChunkMetadata, File, Manifest, is_of_model
from torchdelta.tables.base import Records


class WriteRequest(NamedTuple):
    """A file that is staged. Encoding and checking it can wait until training has gone on."""

    label: str
    entries: dict[str, torch.Tensor]
    chunks: tuple[ChunkMetadata, ...] = ()
    is_state: bool = False
    is_encoded: bool = False

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.entries.values())

    def non_finite(self) -> set[str]:
        """The parameters of which it has a NaN or an infinity."""
        chunks = (chunk for chunk in self.chunks if is_of_model(chunk.tensor))
        return {chunk.tensor for chunk in chunks if not is_finite(self.entries[chunk.key])}

    def write(self, log: VersionLog, manifest: Manifest, rank: int, *, only_finite: bool) -> File:
        entries = dict(self.entries)
        for chunk in () if self.is_encoded else self.chunks:
            parts = manifest.codec(chunk.tensor).encode(entries.pop(chunk.key))
            if only_finite and not all(map(is_finite, parts.values())):
                raise _not_finite(chunk.tensor, manifest)
            entries.update({chunk.key + suffix: part for suffix, part in parts.items()})
        file = log.write(manifest.number, manifest.id, rank, self.label, entries)
        return replace(file, chunks=self.chunks, state_of=rank if self.is_state else None)


class _File(NamedTuple):
    label: str
    items: list[WriteItem]
    uncopied: list[WriteItem]


class Staged:
    """The files on their way to the writer. The model must not change until `wait` has returned.

    Mostly they are copies, or are yet to be gathered from guarded tables, and that is at once. But
    any that are `streamed` are read from the model as they are written, and so come first.
    """

    def __init__(
        self,
        gather: Gather,
        requests: Iterable[WriteRequest] = (),
        streamed: Iterator[WriteRequest] | None = None,
    ) -> None:
        self.gather, self._requests, self._streamed = gather, iter(requests), streamed
        self._is_released = threading.Event()
        self.is_invalid = self.is_abandoned = False
        if streamed is None:
            self._is_released.set()

    @property
    def is_streaming(self) -> bool:
        return not self._is_released.is_set()

    def wait(self, timeout: float) -> bool:
        """Whether the model is free in time. If not, or if the wait is cut, call `invalidate`."""
        return interrupts.wait(self._is_released.wait, timeout)

    def invalidate(self, *, is_abandoned: bool) -> None:
        """Says that what is staged is incomplete, or about to change, and must not be committed.

        It `is_abandoned` if the trainer has had the cause, so that the write's failure is no news.
        """
        self.is_abandoned, self.is_invalid = is_abandoned, True

    def next(self) -> WriteRequest | None:
        """For the writer. None of its frames may hold the iterator, and so its RocksDB handles."""
        if self._streamed and not self.is_invalid:
            if request := next(self._streamed, None):
                return request
            self.gather.start()
            self.gather.run()
            self._streamed = None
            self._is_released.set()
        return None if self.is_invalid else next(self._requests, None)

    def release(self) -> None:
        self._requests, self._streamed = iter(()), None
        self.gather.close()
        self._is_released.set()


def stage(
    plan: SavePlan, state: OwnState | None, gather: Gather, room: int, copies: Container[int] = ()
) -> Staged:
    """Takes the rank's share of the shared tensors, and its own `state` if that is stored.

    It copies as many files as fit in `room` bytes, and streams the others. The rows of guarded
    tables are left for `gather.run`. `copies` has the `id` of each tensor that is one already.
    """
    files = [
        _File(f"{kind}{number}", items, [item for item in items if not _is_copy(item, copies)])
        for kind, all_items in plan.items.items()
        for number, items in enumerate(split_into_files(all_items, CONFIG.file_bytes))
    ]
    fitting, streamed = list[_File](), list[_File]()
    if sum(total_bytes(file.uncopied) for file in files) <= CONFIG.file_bytes:
        room = max(room, CONFIG.file_bytes)
    for file in files:
        fits = total_bytes(file.uncopied) <= max(room, 0)
        room -= total_bytes(file.uncopied) if fits else 0
        (fitting if fits else streamed).append(file)
    large = dict(state.large) if state else {}
    own_bytes = sum(tensor.nbytes for tensor in large.values())
    large, own_bytes = (large, own_bytes) if own_bytes <= room else ({}, 0)
    copied = [item for file in fitting for item in file.uncopied]
    tensors = len(large) + sum(len(item.shards) for item in copied)
    gather.buffer.reset(total_bytes(copied) + own_bytes, tensors)
    shared = [request_for(label, items, gather, copies) for label, items, _ in fitting]
    for name, tensor in large.items():
        assert state is not None
        state.replace(name, gather.copy(tensor, None))
    own = [] if state is None else [WriteRequest("state", state.file_entries(), is_state=True)]
    gather.copy_unguarded()
    # Last, because a traceback would keep their RocksDB checkpoints on disk.
    keyed = [gather_records(f"keyed{index}", *table) for index, table in enumerate(plan.keyed)]
    first, own = (own, []) if state and state.large else ([], own)
    if not (streamed or first):
        gather.start()
        return Staged(gather, itertools.chain(shared, *keyed, own))
    read = map(partial(_streamed, gather, StagingBuffer()), streamed)
    return Staged(gather, itertools.chain(shared, *keyed, own), itertools.chain(first, read))


def copied_request(label: str, items: Sequence[WriteItem], buffer: StagingBuffer) -> WriteRequest:
    """One file, copied now, on a thread beside training."""
    buffer.pin_for(_devices(items))
    buffer.reset(total_bytes(items), sum(len(item.shards) for item in items))
    request = request_for(label, items, gather := Gather(buffer))
    gather.copy_unguarded(beside_training=True)
    gather.run()
    return request


def request_for(
    label: str, items: Sequence[WriteItem], gather: Gather, as_views: Container[int] = ()
) -> WriteRequest:
    """One file, whose rows `gather` is to copy, but for the blocks of tensors `as_views`."""
    entries: dict[str, torch.Tensor] = {}
    chunks = []
    for index, item in enumerate(items):
        ids_entry = ids = None
        if item.ids is not None:
            ids_entry, ids = f"ids/{index}", torch.from_numpy(item.ids[item.start : item.stop])
            entries[ids_entry] = ids
        for name, (tensor, corner) in item.shards.items():
            corner, span = tuple(map(int, corner)), None
            if ids is not None:
                values = gather.copy(tensor, ids - corner[0] if corner[0] else ids)
                offset = (0, *corner[1:])
                span = None if item.replicated else (corner[0], corner[0] + len(tensor) - 1)
            else:
                values = gather.view(tensor, item.start, item.stop)
                values = values if id(tensor) in as_views else gather.copy(values, None)
                offset = corner and (corner[0] + item.start, *corner[1:])
            entry = f"{name}@{index}" if name in entries else None
            chunks.append(ChunkMetadata(name, offset, tuple(values.shape), ids_entry, entry, span))
            entries[chunks[-1].key] = values
    return WriteRequest(label, entries, tuple(chunks))


def gather_records(
    label: str, name: str, entry: TensorEntry, ids: Ints | None
) -> Iterator[WriteRequest]:
    """Those rows of a keyed table, or all, as they are now, however late they are asked for."""
    assert entry.records is not None
    snapshot = entry.records.snapshot(None if ids is None else torch.from_numpy(ids))
    return _record_files(label, name, entry, snapshot)


def _is_copy(item: WriteItem, copies: Container[int]) -> bool:
    return item.ids is None and all(id(tensor) in copies for tensor, _ in item.shards.values())


def _devices(items: Sequence[WriteItem]) -> list[torch.device]:
    return devices_of(tensor for item in items for tensor, _ in item.shards.values())


def _streamed(gather: Gather, buffer: StagingBuffer, file: _File) -> WriteRequest:
    label, items, _ = file
    if items[0].ids is not None or _devices(items):
        return copied_request(label, items, buffer)
    blocks = {id(tensor) for item in items for tensor, _ in item.shards.values()}
    return request_for(label, items, gather, blocks)


def _record_files(
    label: str, name: str, entry: TensorEntry, snapshot: Iterable[Records]
) -> Iterator[WriteRequest]:
    # A quarter of a file's usual size, because joining the parts doubles them.
    most_rows = max(1, CONFIG.file_bytes // 4 // record_bytes(entry))
    share = entry.records.share if entry.records else None
    for number, parts in enumerate(_in_batches(snapshot, most_rows)):
        ids = torch.cat([ids for ids, _ in parts])
        records = torch.cat([records[:, : entry.spec.shape[1]] for _, records in parts])
        chunk = ChunkMetadata(name, (0, 0), tuple(records.shape), "ids", share=share)
        yield WriteRequest(f"{label}_{number}", {"ids": ids, name: records}, (chunk,))


def _in_batches(parts: Iterable[Records], most_rows: int) -> Iterator[list[Records]]:
    batch, rows = [], 0
    for part in parts:
        batch.append(part)
        rows += len(part[0])
        if rows >= most_rows:
            yield batch
            batch, rows = [], 0
    if rows:
        yield batch


def _not_finite(name: str, manifest: Manifest) -> CheckpointError:
    table, codec = manifest.tensors[name].table, manifest.tensors[name].codec
    what = repr(name.partition("/")[2]) if table is None else f"table {table!r}"
    return CheckpointError(
        f"{what} has NaN or infinite weights{f', or some too large for {codec}' if codec else ''}. "
        "Replicas keep the last good version; restore the trainer from before it diverged."
    )
