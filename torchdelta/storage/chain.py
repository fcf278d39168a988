"""Reading a version: its own files, and those of its ancestors that it has not superseded."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, Protocol

import torch

from torchdelta import interrupts
from torchdelta._compat import drop_write_flag
from torchdelta.errors import TorchDeltaError, describe
from torchdelta.storage import json_text, tagged
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.chunks import Chunk, fits
from torchdelta.storage.codecs import LOSSLESS
from torchdelta.storage.directory import check_limit
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import ChunkMetadata, Manifest
from torchdelta.storage.parallel import in_parallel, threads_to_copy
from torchdelta.storage.read_plan import ReadPlan, VersionKey
from torchdelta.storage.tensors import Shard, Spec, raw_bytes

STATE_ENTRY = "state"
LEAST_ID, GREATEST_ID = -(1 << 63), (1 << 63) - 1

_REMAPPED_FROM_BYTES = 4 << 20
_WRITTEN_AT_ONCE = 1 << 14


class Sink(Protocol):
    """Where the rows of a keyed tensor go."""

    def clear(self) -> None: ...

    def write(self, ids: torch.Tensor, records: torch.Tensor) -> None: ...


class Chain:
    """One version, checked in full when it is built, so that `fill` cannot fail halfway.

    Args:
        rank: Whose state to read.
        wanted: Selects shared tensors by name.
        since: A version that the reader holds already.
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
        pinned: bool = True,
        checked: bool = True,
    ) -> None:
        self.log, self.manifest = log, manifest
        self.specs = {name: spec for name, spec in manifest.tensors.items() if wanted(name)}
        self.plan = ReadPlan(log, manifest, self.specs, since)
        log.refuse_damaged(self.plan.files)
        self._rank, self._own = rank, self._state_file(rank)
        self._held: list[list[Chunk] | None] = []
        self._id_spans: dict[tuple[int, str], tuple[int, int]] = {}
        self._is_pinned = pinned or not log.directory.is_local
        if checked:
            self.check()

    def check(self, needs: Callable[[ChunkMetadata], bool] | None = None) -> None:
        """Reads the files through. One with no piece that `needs` selects is left out."""
        if needs:
            self.plan.files = [file for file in self.plan.files if any(map(needs, file.pieces))]
        files = self.plan.files
        threads = threads_to_copy(sum(file.nbytes for file in files))
        self._held = in_parallel(self._checked_layers, range(len(files)), threads)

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
            check_limit(text.nbytes, tagged.MAX_BYTES)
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
        pieces = [piece for file in self.plan.files for piece in file.pieces]
        nbytes = sum(Spec(self.specs[piece.tensor].dtype, piece.shape).nbytes for piece in pieces)
        if nbytes > most_bytes:
            return
        buffer.reset(nbytes, len(pieces))
        for layers in filter(None, self._held):
            for index, (piece, ids, parts, codec) in enumerate(layers):
                rows = codec.decode(parts, self.specs[piece.tensor].dtype)
                rows = buffer.allocate(rows.shape, rows.dtype).copy_(rows)
                ids = None if ids is None else ids.clone()
                layers[index] = Chunk(piece, ids, {"": rows}, LOSSLESS)

    @torch.no_grad()
    def fill(self, targets: Mapping[str, Sequence[Shard]], sinks: Mapping[str, Sink]) -> None:
        """Copies the stored values in, and lets go of each file once it is read."""
        for name in sinks.keys() & self.plan.replaced:
            sinks[name].clear()
        tensors = [shard.tensor for shards in targets.values() for shard in shards]
        on_cpu = all(tensor.is_cpu for tensor in tensors)
        for tensor in tensors:
            drop_write_flag(tensor)
        for index, file in enumerate(self.plan.files):
            layers, threads = self._open(index), threads_to_copy(file.nbytes if on_cpu else 0)
            runs = [run for layer in layers for run in layer.split(threads)]
            in_parallel(partial(_copy, targets), runs, threads)
            for layer in layers:
                if layer.piece.tensor in sinks:
                    self._pour(layer, sinks[layer.piece.tensor])
            self._held[index] = None

    def rows_written(self, names: set[str]) -> torch.Tensor | None:
        """The rows of those tensors that `fill` is to write, or None if it writes whole blocks."""
        found = [torch.empty(0, dtype=torch.int64, device="cpu")]
        for layer in (layer for name in names for layer in self.layers(name)):
            if layer.ids is None:
                return None
            found.append(layer.ids)
        return torch.cat(found).unique()

    def layers(
        self, name: str, start: int = LEAST_ID, stop: int = GREATEST_ID + 1
    ) -> Iterator[Chunk]:
        """Oldest first, from the files that may have some of those rows."""
        for index, file in enumerate(self.plan.files):
            spans = (self._span(index, piece) for piece in file.pieces if piece.tensor == name)
            if any(first < stop and start <= last for first, last in spans):
                yield from (layer for layer in self._open(index) if layer.piece.tensor == name)

    def _state_file(self, rank: int | None) -> dict[str, torch.Tensor]:
        files = [file for file in self.manifest.files if file.state_of == rank]
        if not files:
            raise self.plan.damaged(f"it has no state for rank {rank}")
        return self.log.load(files[0])

    def _pour(self, layer: Chunk, sink: Sink) -> None:
        assert layer.ids is not None
        dtype = self.specs[layer.piece.tensor].dtype
        for start in range(0, len(layer.ids), _WRITTEN_AT_ONCE):
            some = slice(start, start + _WRITTEN_AT_ONCE)
            sink.write(layer.ids[some], layer.codec.decode(layer.rows(some), dtype))

    def _checked_layers(self, index: int) -> list[Chunk] | None:
        interrupts.check()  # Reading a model through takes long, and changes nothing.
        file = self.plan.files[index]
        entries = self.log.load(file)
        for piece in file.pieces:
            if not fits(piece, entries, self.manifest):
                raise self.plan.damaged(f"{file.path} does not fit {piece.tensor}")
            if piece.ids and len(ids := entries[piece.ids]):
                self._id_spans[index, piece.ids] = int(ids[0]), int(ids[-1])
        if not self._is_pinned:
            return None
        if self.log.directory.is_local and file.nbytes > _REMAPPED_FROM_BYTES:
            entries = self.log.load(file, check=False)  # Lets go of the pages that were read.
        return [Chunk.of(piece, entries, self.manifest) for piece in file.pieces]

    def _span(self, index: int, piece: ChunkMetadata) -> tuple[int, int]:
        if piece.ids:
            return self._id_spans.get((index, piece.ids), (0, 0))
        return (piece.offset[0], piece.offset[0] + piece.shape[0] - 1) if piece.shape else (0, 0)

    def _open(self, index: int) -> list[Chunk]:
        if (held := self._held[index]) is not None:
            return held
        file = self.plan.files[index]
        entries = self.log.load(file, check=False)
        return [Chunk.of(piece, entries, self.manifest) for piece in file.pieces]


def _copy(targets: Mapping[str, Sequence[Shard]], layer: Chunk) -> None:
    for shard in targets.get(layer.piece.tensor, ()):
        layer.copy_into(*shard)
