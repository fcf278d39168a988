"""A stored piece with its tensors at hand, and how it is laid over a block of rows."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from torchdelta.storage.codecs import LOSSLESS, Codec, Parts
from torchdelta.storage.manifest import ChunkMetadata, Manifest
from torchdelta.storage.tensors import Spec

_SPLIT_FROM_BYTES = 4 << 20


class Chunk(NamedTuple):
    piece: ChunkMetadata
    ids: torch.Tensor | None
    parts: Parts
    codec: Codec

    @classmethod
    def of(
        cls, piece: ChunkMetadata, entries: Mapping[str, torch.Tensor], manifest: Manifest
    ) -> Chunk:
        spec, codec = manifest.tensors[piece.tensor], manifest.codec(piece.tensor)
        parts = {suffix: entries[piece.key + suffix] for suffix in codec.layout(spec)}
        return cls(piece, entries[piece.ids] if piece.ids else None, parts, codec)

    def entries(self) -> dict[str, torch.Tensor]:
        """What a file holds of it: the reverse of `of`."""
        entries = {self.piece.key + suffix: part for suffix, part in self.parts.items()}
        if self.piece.ids and self.ids is not None:
            entries[self.piece.ids] = self.ids
        return entries

    def rows(self, which: slice) -> Parts:
        return {suffix: part[which] for suffix, part in self.parts.items()}

    def split(self, count: int) -> Iterator[Chunk]:
        """Into so many runs of rows, unless it is small."""
        offset, shape = self.piece.offset, self.piece.shape
        if count == 1 or not shape or self.parts[""].nbytes < _SPLIT_FROM_BYTES:
            yield self
            return
        for start, stop in itertools.pairwise(shape[0] * n // count for n in range(count + 1)):
            ids = None if self.ids is None else self.ids[start:stop]
            corner = (offset[0] + start, *offset[1:]) if ids is None else offset
            piece = replace(self.piece, offset=corner, shape=(stop - start, *shape[1:]))
            yield Chunk(piece, ids, self.rows(slice(start, stop)), self.codec)

    def between(self, first: int, last: int) -> slice:
        """The place of those ids, both included, among the piece's."""
        assert self.ids is not None
        ids = self.ids.numpy()
        return slice(int(ids.searchsorted(first)), int(ids.searchsorted(last, "right")))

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
            ours[0], theirs[0] = self.between(corner[0], corner[0] + len(target) - 1), slice(None)
        if any(part.start >= part.stop for part in ours):
            return
        rows = self.codec.decode(self.rows(ours[0]), target.dtype)[(slice(None), *ours[1:])]
        target = target[tuple(theirs)]
        if self.ids is None:
            target.copy_(rows)
        else:
            _scatter(target, self.ids[ours[0]] - corner[0], rows)

    def copy_encoded_into(self, strip: Chunk) -> None:
        """The same without decoding. The piece has all of the strip's columns, or none."""
        (row, column), corner = self.piece.offset, strip.piece.offset
        if not column <= corner[1] < column + self.piece.shape[1]:
            return
        for suffix, part in self.parts.items():
            # Only the first part has the table's columns. The others describe whole rows.
            piece = replace(
                self.piece, offset=(row, corner[1] if suffix else column), shape=part.shape
            )
            Chunk(piece, self.ids, {"": part}, LOSSLESS).copy_into(strip.parts[suffix], corner)


def _scatter(target: torch.Tensor, ids: torch.Tensor, rows: torch.Tensor) -> None:
    if target.is_cpu and target.dim() == 2 and target.stride(1) == rows.stride(1) == 1:
        # Readers wait for this. Torch copies number by number, at half the speed of row by row.
        row = np.dtype((np.void, target.shape[1] * target.itemsize))
        into, values = (
            t.detach().view(torch.uint8).numpy().view(row)[:, 0] for t in (target, rows)
        )
        into[ids.numpy()] = values
        torch.autograd.graph.increment_version(target)  # By which a tracker learns of the write.
    else:
        target.index_copy_(0, ids.to(target.device), rows.to(target.device))


def fits(piece: ChunkMetadata, entries: Mapping[str, torch.Tensor], manifest: Manifest) -> bool:
    """Whether a file's `entries` hold what `piece` says, within the bounds of its tensor."""
    spec, is_keyed = manifest.tensors[piece.tensor], piece.tensor in manifest.keyed
    ends = [a + n <= size for a, n, size in zip(piece.offset, piece.shape, spec.shape, strict=True)]
    if not (piece.ids and piece.shape[1:] == spec.shape[1:] if is_keyed else all(ends)):
        return False
    for suffix, expected in (
        manifest.codec(piece.tensor).layout(Spec(spec.dtype, piece.shape)).items()
    ):
        part = entries.get(piece.key + suffix)
        if part is None or Spec.of(part) != expected:
            return False
    if piece.ids is None:
        return True
    listed = entries.get(piece.ids)
    if listed is None or not piece.shape or Spec.of(listed) != (torch.int64, piece.shape[:1]):
        return False
    ids = listed.numpy()
    in_range = is_keyed or not len(ids) or (ids[0] >= 0 and ids[-1] < spec.shape[0])
    in_span = not piece.span or (len(ids) and piece.span == (ids[0], ids[-1]))
    return bool(in_range and in_span and (ids[1:] > ids[:-1]).all())
