"""Copying a rank's share of a version out of the live model. This is the stall."""

from __future__ import annotations

import itertools
import json
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from torchdelta import interrupts
from torchdelta.arrays import Ints
from torchdelta.config import CONFIG
from torchdelta.errors import CheckpointError
from torchdelta.snapshot.partition import (
    MOVING,
    TABLES,
    SavePlan,
    WriteItem,
    record_bytes,
    split_into_files,
    total_bytes,
)
from torchdelta.snapshot.state import TensorEntry
from torchdelta.storage import tagged
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.chain import STATE_ENTRY
from torchdelta.storage.finite import is_finite
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import ChunkMetadata, File, Manifest, is_of_model
from torchdelta.storage.parallel import in_parallel, threads_to_copy
from torchdelta.storage.tensors import Spec, checked_spec
from torchdelta.tables.base import Records
from torchdelta.writes import account_for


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

    Mostly they are copies, and that is at once. If it `is_zero_copy`, they are views of the live
    tables, which are needed until the writer has called `release`.
    """

    def __init__(
        self, requests: Iterable[WriteRequest] = (), *, is_zero_copy: bool = False
    ) -> None:
        self._requests, self._is_released = iter(requests), threading.Event()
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
        self._is_released.set()


def stage(plan: SavePlan, state: Mapping[str, Any] | None, buffer: StagingBuffer) -> Staged:
    """Takes the rank's share of the shared tensors, and its own `state` if that is stored."""
    own = [] if state is None else [stage_state(state, plan.entries)]
    uncopied = (TABLES, MOVING) if plan.is_zero_copy else ()
    files = [
        (f"{kind}{number}", items, None if kind in uncopied else buffer)
        for kind, all_items in plan.items.items()
        for number, items in enumerate(split_into_files(all_items))
    ]
    copied = [item for _, items, into in files if into for item in items]
    buffer.reset(total_bytes(copied), sum(len(item.shards) for item in copied))
    shared = [gather(*file) for file in files]
    # Last, because a traceback would keep their RocksDB checkpoints on disk.
    keyed = [gather_records(f"keyed{index}", *table) for index, table in enumerate(plan.keyed)]
    return Staged(itertools.chain(shared, *keyed, own), is_zero_copy=bool(uncopied))


def gather(label: str, items: Sequence[WriteItem], buffer: StagingBuffer | None) -> WriteRequest:
    """Without a buffer, whole blocks stay views of the live tensors."""
    entries: dict[str, torch.Tensor] = {}
    chunks, copies = [], list[tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]]()
    for index, item in enumerate(items):
        ids_entry = ids = None
        if item.ids is not None:
            ids_entry, ids = f"ids/{index}", torch.from_numpy(item.ids[item.start : item.stop])
            entries[ids_entry] = ids
        for name, (tensor, corner) in item.shards.items():
            corner, span = tuple(map(int, corner)), None
            if ids is not None:
                assert buffer is not None
                values = buffer.allocate((len(ids), *tensor.shape[1:]), tensor.dtype)
                copies.append((tensor, ids - corner[0] if corner[0] else ids, values))
                offset = (0, *corner[1:])
                span = None if item.replicated else (corner[0], corner[0] + len(tensor) - 1)
            else:
                values = tensor[item.start : item.stop] if corner else tensor
                offset = corner and (corner[0] + item.start, *corner[1:])
                if buffer is not None:
                    source, values = values, buffer.allocate(values.shape, values.dtype)
                    copies.append((source, None, values))
                else:
                    account_for([values])
            entry = f"{name}@{index}" if name in entries else None
            chunks.append(ChunkMetadata(name, offset, tuple(values.shape), ids_entry, entry, span))
            entries[chunks[-1].key] = values
    # An accelerator's copies must stay on this thread's stream.
    nbytes = total_bytes(items) if all(source.is_cpu for source, *_ in copies) else 0
    in_parallel(lambda copy: _copy(*copy), copies, threads_to_copy(nbytes))
    return WriteRequest(label, entries, tuple(chunks))


def gather_records(
    label: str, name: str, entry: TensorEntry, ids: Ints | None
) -> Iterator[WriteRequest]:
    """Those rows of a keyed table, or all, as they are now, however late they are asked for."""
    assert entry.records is not None
    snapshot = entry.records.snapshot(None if ids is None else torch.from_numpy(ids))
    return _record_files(label, name, entry, snapshot)


def stage_state(state: Mapping[str, Any], common: Mapping[str, TensorEntry]) -> WriteRequest:
    """One rank's state, with a copy of each tensor that is not among the `common` ones."""
    names = {id(entry.handle): name for name, entry in common.items()}
    entries: dict[str, torch.Tensor] = {}
    seen = []  # Kept alive, or a temporary's id could come round again.

    def keep(tensor: torch.Tensor) -> str:
        if id(tensor) not in names:
            checked_spec(*Spec.of(tensor))
            seen.append(tensor)
            names[id(tensor)] = name = f"own/{len(entries)}"
            entries[name] = tensor.detach().to("cpu", copy=True)
        return names[id(tensor)]

    encoded = {part: tagged.encode(value, keep, part, names) for part, value in state.items()}
    text = bytearray(json.dumps(encoded, separators=(",", ":")).encode())
    if len(text) > CONFIG.state_bytes:
        raise CheckpointError(
            f"the state that is not tensors has {len(text):,} bytes, and the limit is "
            f"{CONFIG.state_bytes:,}. Keep long lists as tensors or numpy arrays."
        )
    entries[STATE_ENTRY] = torch.frombuffer(text, dtype=torch.uint8)
    return WriteRequest("state", entries, is_state=True)


def _copy(source: torch.Tensor, ids: torch.Tensor | None, target: torch.Tensor) -> None:
    if ids is None:
        target.copy_(source)
    elif source.is_cpu:
        torch.index_select(source, 0, ids, out=target)
    else:
        target.copy_(source.index_select(0, ids.to(source.device)))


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
