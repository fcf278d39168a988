"""Reading a version: its own files, and those of its ancestors that it has not superseded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from torchdelta import interrupts
from torchdelta.config import CONFIG
from torchdelta.errors import TorchDeltaError, describe
from torchdelta.storage import json_text, tagged
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.chunks import Chunk, load_checked
from torchdelta.storage.codecs import LOSSLESS
from torchdelta.storage.directory import check_limit
from torchdelta.storage.filling import fill
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import ChunkMetadata, File, Manifest, Rollback
from torchdelta.storage.parallel import in_parallel, threads_to_copy
from torchdelta.storage.read_plan import ReadPlan, Shards, Shares, VersionKey
from torchdelta.storage.tensors import Shard, Spec, raw_bytes

STATE_ENTRY = "state"
LEAST_ID, GREATEST_ID = -(1 << 63), (1 << 63) - 1

_REMAPPED_FROM_BYTES = 4 << 20
_WRITTEN_AT_ONCE = 1 << 14


class Chain:
    """One version, checked in full when it is built, so that `fill` cannot fail halfway.

    Args:
        rank: Whose state to read.
        wanted: Selects shared tensors by name.
        since: A version that the reader holds already.
        rollback: Patches that lead back from that.
        pinned: Keep the files mapped, so that deleting them does no harm. Without it, memory stays
            flat however much is read.
        checked: If False, only the state is checked, and `check` must come before any read.
    """

    def __init__(
        self,
        log: VersionLog,
        manifest: Manifest,
        *,
        rank: int = 0,
        wanted: Callable[[str], bool] = bool,
        since: VersionKey | None = None,
        rollback: Rollback | None = None,
        pinned: bool = True,
        checked: bool = True,
    ) -> None:
        self.log, self.manifest = log, manifest
        self.specs = {name: spec for name, spec in manifest.specs.items() if wanted(name)}
        self.plan = ReadPlan(log, manifest, self.specs, since, rollback)
        self.files: list[File] = []
        self._rank, self._own = rank, self._state_file(rank)
        self._held: list[list[Chunk] | None] = []
        self._id_spans: dict[tuple[int, str], tuple[int, int]] = {}
        self._is_pinned = pinned or not log.directory.maps_files
        if checked:
            self.check()

    def check(self, shards: Shards | None = None, shares: Shares | None = None) -> None:
        """Finds the `files` with those parts of the tensors, or all, and reads them through."""
        self.files = self.plan.files(shards, shares)
        self.log.refuse_damaged(self.files)
        threads = threads_to_copy(sum(file.nbytes for file in self.files))
        self._held = in_parallel(self._checked_chunks, range(len(self.files)), threads)

    def state(
        self, shared: Mapping[str, torch.Tensor], *parts: str, rank: int | None = None
    ) -> dict[str, Any]:
        """The named parts of its rank's state, or another's, around the tensors in `shared`."""
        own = self._own if rank in (None, self._rank) else self._state_file(rank)

        @cache  # However often the state names a tensor, there is one copy.
        def fetch(name: str) -> torch.Tensor:
            return own[name].clone() if name in own else shared[name]

        with self.distrusted():
            text = own[STATE_ENTRY]
            check_limit(text.nbytes, CONFIG.state_bytes)
            state = json_text.parse(bytes(raw_bytes(text)), tagged.MAX_DEPTH)
            return {part: tagged.decode(state.get(part), fetch) for part in parts}

    @contextmanager
    def distrusted(self, outcome: str = "") -> Iterator[None]:
        """For work on the state. A right checksum does not prove that we wrote it."""
        try:
            yield
        except (TorchDeltaError, MemoryError, torch.OutOfMemoryError, OSError):
            raise
        except Exception as error:
            cause = describe(error).partition("\n")[0]
            raise self.plan.damaged(f"its state is malformed ({cause:.200}){outcome}") from error

    def decode_ahead(self, buffer: StagingBuffer, most_bytes: int) -> None:
        """Decodes into `buffer`, unless it is much, so that `fill` copies and reads no file."""
        listed = [each for file in self.files for each in file.chunks]
        nbytes = sum(Spec(self.specs[each.tensor].dtype, each.shape).nbytes for each in listed)
        if nbytes > most_bytes:
            return
        buffer.reset(nbytes, len(listed))
        for chunks in filter(None, self._held):
            for index, (metadata, ids, parts, codec) in enumerate(chunks):
                rows = codec.decode(parts, self.specs[metadata.tensor].dtype)
                rows = buffer.allocate(rows.shape, rows.dtype).copy_(rows)
                ids = None if ids is None else ids.clone()
                chunks[index] = Chunk(metadata, ids, {"": rows}, LOSSLESS)

    @torch.no_grad()
    def fill(self, targets: Mapping[str, Sequence[Shard]], sinks: Mapping[str, Any]) -> None:
        """Copies the stored values in, and lets go of each file once it is read.

        A keyed tensor's rows go to its sink, which has a RecordTable's `clear` and `write`.
        """
        for name in sinks.keys() & self.plan.replaced:
            sinks[name].clear()
        on_cpu = all(shard.tensor.is_cpu for shards in targets.values() for shard in shards)
        threads = threads_to_copy(sum(file.nbytes for file in self.files) if on_cpu else 0)

        def chunks() -> Iterator[Chunk]:
            for index in range(len(self.files)):
                opened, self._held[index] = self._open(index), None
                for chunk in opened:
                    if chunk.metadata.tensor in sinks:
                        self._pour(chunk, sinks[chunk.metadata.tensor])
                    yield chunk

        fill(chunks(), targets, threads)

    def rows_written(self, names: set[str]) -> torch.Tensor | None:
        """The rows of those tensors that `fill` is to write, or None if it writes whole blocks."""
        found = [torch.empty(0, dtype=torch.int64, device="cpu")]
        for chunk in (chunk for name in names for chunk in self.chunks(name)):
            if chunk.ids is None:
                return None
            found.append(chunk.ids)
        return torch.cat(found).unique()

    def chunks(
        self, name: str, start: int = LEAST_ID, stop: int = GREATEST_ID + 1
    ) -> Iterator[Chunk]:
        """Oldest first, from the files that may have some of those rows."""
        for index, file in enumerate(self.files):
            spans = (
                self._span(index, metadata) for metadata in file.chunks if metadata.tensor == name
            )
            if any(first < stop and start <= last for first, last in spans):
                yield from (chunk for chunk in self._open(index) if chunk.metadata.tensor == name)

    def _state_file(self, rank: int | None) -> dict[str, torch.Tensor]:
        parts = [part for part in self.manifest.parts if part.rank in (rank, None)]
        files = [file for file in self.log.files(self.manifest, parts) if file.state_of == rank]
        if not files:
            raise self.plan.damaged(f"it has no state for rank {rank}")
        return self.log.load(files[0])

    def _pour(self, chunk: Chunk, sink: Any) -> None:
        assert chunk.ids is not None
        dtype = self.specs[chunk.metadata.tensor].dtype
        for start in range(0, len(chunk.ids), _WRITTEN_AT_ONCE):
            some = slice(start, start + _WRITTEN_AT_ONCE)
            sink.write(chunk.ids[some], chunk.codec.decode(chunk.rows(some), dtype))

    def _checked_chunks(self, index: int) -> list[Chunk] | None:
        interrupts.check()  # Reading a model through takes long, and changes nothing.
        file = self.files[index]
        entries = load_checked(self.log, self.manifest, file)
        for metadata in file.chunks:
            if metadata.ids and len(ids := entries[metadata.ids]):
                self._id_spans[index, metadata.ids] = int(ids[0]), int(ids[-1])
        if not self._is_pinned:
            return None
        if self.log.directory.maps_files and file.nbytes > _REMAPPED_FROM_BYTES:
            entries = self.log.load(file, check=False)  # Lets go of the pages that were read.
        return [Chunk.of(metadata, entries, self.manifest) for metadata in file.chunks]

    def _span(self, index: int, metadata: ChunkMetadata) -> tuple[int, int]:
        if metadata.ids:
            return self._id_spans.get((index, metadata.ids), (0, 0))
        return metadata.rows[0], metadata.rows[1] - 1

    def _open(self, index: int) -> list[Chunk]:
        if (held := self._held[index]) is not None:
            return held
        file = self.files[index]
        entries = self.log.load(file, check=False)
        return [Chunk.of(metadata, entries, self.manifest) for metadata in file.chunks]
