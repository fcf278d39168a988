"""Turning a rank's share of a version into files that are ready to be written."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from msgspec.structs import replace

from torchdelta import interrupts
from torchdelta.arrays import Ints
from torchdelta.config import CONFIG
from torchdelta.errors import CheckpointError
from torchdelta.snapshot.gather import Gather
from torchdelta.snapshot.own_state import OwnState
from torchdelta.snapshot.partition import (
    DENSE,
    MOVING,
    TABLES,
    SavePlan,
    WriteItem,
    record_bytes,
    split_into_files,
    total_bytes,
)
from torchdelta.snapshot.state import TensorEntry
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


class Staged:
    """The files on their way to the writer. The model must not change until `wait` has returned.

    Mostly they are copies, or are yet to be gathered from guarded tables, and that is at once. If
    it `is_zero_copy`, they are views of the tables, which are needed until `release`.
    """

    def __init__(
        self, gather: Gather, requests: Iterable[WriteRequest] = (), *, is_zero_copy: bool = False
    ) -> None:
        self.gather, self._requests, self._is_released = gather, iter(requests), threading.Event()
        self.is_invalid = self.is_abandoned = False
        if not is_zero_copy:
            self._is_released.set()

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
        return None if self.is_invalid else next(self._requests, None)

    def release(self) -> None:
        self._requests = iter(())
        self.gather.close()
        self._is_released.set()


def stage(
    plan: SavePlan, state: OwnState | None, gather: Gather, *, is_dense_copied: bool = False
) -> Staged:
    """Takes the rank's share of the shared tensors, and its own `state` if that is stored.

    The rows of guarded tables are left for `gather.run`.
    """
    own = [] if state is None else [WriteRequest("state", state.file_entries(), is_state=True)]
    uncopied = {TABLES, MOVING} if plan.is_zero_copy else set()
    uncopied |= {DENSE} if is_dense_copied else set()
    files = [
        (f"{kind}{number}", items, kind not in uncopied)
        for kind, all_items in plan.items.items()
        for number, items in enumerate(split_into_files(all_items, CONFIG.file_bytes))
    ]
    copied = [item for _, items, copies in files if copies for item in items]
    gather.buffer.reset(total_bytes(copied), sum(len(item.shards) for item in copied))
    shared = [request_for(label, items, gather, copies=copies) for label, items, copies in files]
    gather.copy_unguarded()
    # Last, because a traceback would keep their RocksDB checkpoints on disk.
    keyed = [gather_records(f"keyed{index}", *table) for index, table in enumerate(plan.keyed)]
    if not plan.is_zero_copy:
        gather.start()
    return Staged(gather, itertools.chain(shared, *keyed, own), is_zero_copy=plan.is_zero_copy)


def request_for(
    label: str, items: Sequence[WriteItem], gather: Gather, *, copies: bool = True
) -> WriteRequest:
    """One file, whose rows `gather` is to copy. Without `copies`, whole blocks stay views."""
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
                values = gather.copy(values, None) if copies else values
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
