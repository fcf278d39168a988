"""Reading a version: its own files, and those of its ancestors that it has not superseded."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from torchdelta.storage import tagged
from torchdelta.storage.codecs import LOSSLESS, Codec, Parts
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import File, Manifest, Piece
from torchdelta.storage.route import Route, VersionKey
from torchdelta.storage.tensors import Shard, Spec, blank, raw_bytes

STATE_ENTRY = "state"
BLOCK_BYTES = 32 << 20


class _Layer(NamedTuple):
    """A piece, with its tensors at hand."""

    piece: Piece
    ids: torch.Tensor | None
    parts: Parts
    codec: Codec

    def copy_into(self, target: torch.Tensor, corner: Sequence[int]) -> None:
        """Writes what falls within `target`, which is the block at `corner` of the tensor."""
        if not target.dim():
            target.copy_(self.parts[""])
            return
        ours, theirs = [], []
        for first, size, start, extent in zip(
            self.piece.offset, self.piece.shape, corner, target.shape, strict=True
        ):
            begin, end = max(first, start), min(first + size, start + extent)
            ours.append(slice(begin - first, max(begin, end) - first))
            theirs.append(slice(begin - start, max(begin, end) - start))
        if self.ids is not None:
            bounds = self.ids.numpy().searchsorted([corner[0], corner[0] + len(target)])
            ours[0], theirs[0] = slice(*bounds.tolist()), slice(None)
        if any(part.start == part.stop for part in ours):
            return
        rows = self.codec.decode({k: part[ours[0]] for k, part in self.parts.items()}, target.dtype)
        rows, target = rows[(slice(None), *ours[1:])], target[tuple(theirs)]
        if self.ids is None:
            target.copy_(rows)
        else:
            ids = (self.ids[ours[0]] - corner[0]).to(target.device)
            target.index_copy_(0, ids, rows.to(target.device))


class Chain:
    """One version, checked in full when it is built, so that `fill` cannot fail halfway.

    Args:
        rank: Whose state to read.
        wanted: Selects shared tensors by name.
        since: A version that the reader holds already.
        pinned: Keep the files mapped, so that deleting them does no harm. Without it, memory stays
            flat however much is read.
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
    ) -> None:
        self.log, self.manifest = log, manifest
        self.specs = {name: spec for name, spec in manifest.tensors.items() if wanted(name)}
        self.route = Route(log, manifest, self.specs, since)
        log.refuse_damaged(self.route.files)
        own = [file for file in manifest.files if file.state_of == rank]
        if not own:
            raise self.route.unusable(f"it has no state for rank {rank}")
        self._own = log.load(own[0])
        self._held: list[list[_Layer] | None] = []
        for file in self.route.files:
            layers = self._layers(file, log.load(file))
            self._held.append(layers if pinned or not log.directory.is_local else None)

    def state(self, shared: Mapping[str, torch.Tensor], *parts: str) -> dict[str, Any]:
        """The rank's state, or the named parts of it, built around the tensors in `shared`."""

        def fetch(name: str) -> torch.Tensor:
            return self._own[name].clone() if name in self._own else shared[name]

        try:
            state = json.loads(bytes(raw_bytes(self._own[STATE_ENTRY])))
            return {part: tagged.decode(state[part], fetch) for part in parts or state}
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            raise self.route.unusable(f"its state cannot be decoded ({error!r})") from error

    def decode_ahead(self) -> None:
        """Decodes the patches now, at the cost of their memory, so that `fill` only copies."""
        for layers in filter(None, self._held):
            for index, (piece, ids, parts, codec) in enumerate(layers):
                if ids is not None:
                    rows = codec.decode(parts, self.specs[piece.tensor].dtype)
                    layers[index] = _Layer(piece, ids, {"": rows}, LOSSLESS)

    @torch.no_grad()
    def fill(self, targets: Mapping[str, Sequence[Shard]]) -> None:
        """Copies the stored values into `targets`, and lets go of each file once it is read."""
        for index in range(len(self._held)):
            for layer in self._open(index):
                for shard in targets[layer.piece.tensor]:
                    layer.copy_into(*shard)
            self._held[index] = None

    def rows_written(self, name: str) -> torch.Tensor | None:
        """The rows of a tensor that `fill` is to write, or None if it writes whole blocks."""
        found = [torch.empty(0, dtype=torch.int64, device="cpu")]
        for index in range(len(self._held)):
            for layer in self._open(index):
                if layer.piece.tensor == name:
                    if layer.ids is None:
                        return None
                    found.append(layer.ids)
        return torch.cat(found).unique()

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Some rows of a shared tensor, or all of a scalar."""
        parts = self.read_encoded(name, start, stop)
        return self.manifest.codec(name).decode(parts, self.specs[name].dtype)

    def read_encoded(self, name: str, start: int, stop: int) -> Parts:
        """The same as they are stored, since encoding them again could change them."""
        dtype, shape = self.specs[name]
        layout = self.manifest.codec(name).layout(Spec(dtype, shape and (stop - start, *shape[1:])))
        blocks = {suffix: blank(spec) for suffix, spec in layout.items()}
        for index, file in enumerate(self.route.files):
            if any(piece.tensor == name and _may_hold(piece, start, stop) for piece in file.pieces):
                for piece, ids, parts, _ in self._open(index):
                    for suffix, part in parts.items() if piece.tensor == name else ():
                        plain = _Layer(replace(piece, shape=part.shape), ids, {"": part}, LOSSLESS)
                        plain.copy_into(blocks[suffix], (start, *[0] * (len(shape) - 1)))
        return blocks

    def _open(self, index: int) -> list[_Layer]:
        file = self.route.files[index]
        return self._held[index] or self._layers(
            file, self.log.load(file, check=False), check=False
        )

    def _layers(
        self, file: File, entries: Mapping[str, torch.Tensor], *, check: bool = True
    ) -> list[_Layer]:
        layers = []
        for piece in file.pieces:
            spec, codec = self.specs[piece.tensor], self.manifest.codec(piece.tensor)
            if check and not fits(piece, entries, spec, codec):
                raise self.route.unusable(f"{file.path} does not fit {piece.tensor}")
            parts = {suffix: entries[piece.key + suffix] for suffix in codec.layout(spec)}
            layers.append(_Layer(piece, entries[piece.ids] if piece.ids else None, parts, codec))
        return layers


def row_blocks(spec: Spec, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
    """Ranges of rows that are small enough to read at once. A scalar counts as one row."""
    rows = spec.shape[0] if spec.shape else 1
    stop = rows if stop is None else stop
    step = max(1, BLOCK_BYTES * rows // max(1, spec.nbytes))
    return ((first, min(first + step, stop)) for first in range(start, stop, step))


def fits(piece: Piece, entries: Mapping[str, torch.Tensor], spec: Spec, codec: Codec) -> bool:
    """Whether a file's `entries` hold what `piece` says, within the bounds of its tensor."""
    if not len(piece.offset) == len(piece.shape) == len(spec.shape):
        return False
    if any(a + n > size for a, n, size in zip(piece.offset, piece.shape, spec.shape, strict=True)):
        return False
    for suffix, expected in codec.layout(Spec(spec.dtype, piece.shape)).items():
        part = entries.get(piece.key + suffix)
        if part is None or Spec.of(part) != expected:
            return False
    if piece.ids is None:
        return True
    listed = entries.get(piece.ids)
    if listed is None or not piece.shape or Spec.of(listed) != (torch.int64, piece.shape[:1]):
        return False
    ids = listed.numpy()
    return not len(ids) or bool(
        ids[0] >= 0 and ids[-1] < spec.shape[0] and (ids[1:] > ids[:-1]).all()
    )


def _may_hold(piece: Piece, start: int, stop: int) -> bool:
    if piece.ids or not piece.shape:
        return True
    return piece.offset[0] < stop and start < piece.offset[0] + piece.shape[0]
