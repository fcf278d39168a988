"""A stored chunk with its values at hand, and how it is laid over a block of rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from numpy.typing import NDArray

from torchdelta.arrays import Ints
from torchdelta.errors import Damaged
from torchdelta.storage.codecs import LOSSLESS, Codec, Parts
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import ChunkMetadata, File, Manifest
from torchdelta.storage.tensors import Spec, intersect
from torchdelta.storage.transfers import Upload


class Chunk(NamedTuple):
    metadata: ChunkMetadata
    ids: torch.Tensor | None
    parts: Parts
    codec: Codec

    @classmethod
    def of(
        cls, metadata: ChunkMetadata, entries: Mapping[str, torch.Tensor], manifest: Manifest
    ) -> Chunk:
        spec, codec = manifest.specs[metadata.tensor], manifest.codec(metadata.tensor)
        parts = {suffix: entries[metadata.key + suffix] for suffix in codec.layout(spec)}
        return cls(metadata, entries[metadata.ids] if metadata.ids else None, parts, codec)

    def entries(self) -> dict[str, torch.Tensor]:
        """What a file holds of it: the reverse of `of`."""
        entries = {self.metadata.key + suffix: part for suffix, part in self.parts.items()}
        if self.metadata.ids and self.ids is not None:
            entries[self.metadata.ids] = self.ids
        return entries

    def rows(self, which: slice) -> Parts:
        return {suffix: part[which] for suffix, part in self.parts.items()}

    def between(self, first: int, last: int) -> slice:
        """The place of those ids, both included, among its own."""
        assert self.ids is not None
        ids = self.ids.numpy()
        return slice(int(ids.searchsorted(first)), int(ids.searchsorted(last, "right")))

    def copy_into(
        self,
        target: torch.Tensor,
        corner: Sequence[int],
        only: NDArray[np.bool_] | None = None,
        upload: Upload | None = None,
    ) -> int:
        """Writes what falls within `target`, which is the block at `corner` of the tensor.

        Of a patch's rows in there, it writes `only` some. A target on a device needs an
        `upload`. Returns the bytes that it has read.
        """
        if not target.dim():
            return target.copy_(self.parts[""]).nbytes
        ours, theirs = intersect(self.metadata.offset, self.metadata.shape, corner, target.shape)
        if self.ids is not None:
            ours[0], theirs[0] = self.between(corner[0], corner[0] + len(target) - 1), slice(None)
        if any(part.start >= part.stop for part in ours):
            return 0
        rows = self.codec.decode(self.rows(ours[0]), target.dtype)[(slice(None), *ours[1:])]
        target = target[tuple(theirs)]
        ids = None if self.ids is None else self.ids.numpy()[ours[0]] - corner[0]
        nbytes = rows.nbytes
        if ids is not None and only is not None:
            places = np.flatnonzero(only)
            ids, rows = ids.take(places), rows.index_select(0, torch.from_numpy(places))
        (upload.add if upload and not target.is_cpu else _scatter)(rows, ids, target)
        return nbytes

    def copy_encoded_into(self, strip: Chunk) -> None:
        """The same without decoding. It has all of the strip's columns, or none."""
        (row, column), corner = self.metadata.offset, strip.metadata.offset
        if not column <= corner[1] < column + self.metadata.shape[1]:
            return
        for suffix, part in self.parts.items():
            # Only the first part has the table's columns. The others describe whole rows.
            metadata = replace(
                self.metadata, offset=(row, corner[1] if suffix else column), shape=part.shape
            )
            Chunk(metadata, self.ids, {"": part}, LOSSLESS).copy_into(strip.parts[suffix], corner)


def _scatter(rows: torch.Tensor, ids: Ints | None, target: torch.Tensor) -> None:
    if ids is None:
        target.copy_(rows)
    elif target.dim() == 2 and target.stride(1) == rows.stride(1) == 1:
        # Readers wait for this. Torch copies number by number, at half the speed of row by row.
        row = np.dtype((np.void, target.shape[1] * target.itemsize))
        into, values = (
            t.detach().view(torch.uint8).numpy().view(row)[:, 0] for t in (target, rows)
        )
        into[ids] = values
        torch.autograd.graph.increment_version(target)  # By which a tracker learns of the write.
    else:
        target.index_copy_(0, torch.from_numpy(ids), rows)


def load_checked(log: VersionLog, manifest: Manifest, file: File) -> dict[str, torch.Tensor]:
    """A file's tensors, once it is found whole and to hold what its manifest says."""
    entries = log.load(file)
    for metadata in file.chunks:
        if not _fits(metadata, entries, manifest):
            raise Damaged(f"{log.directory.path(file.path)} does not fit {metadata.tensor}.")
    return entries


def _fits(metadata: ChunkMetadata, entries: Mapping[str, torch.Tensor], manifest: Manifest) -> bool:
    """Whether a file's `entries` hold what `metadata` says, within the bounds of its tensor."""
    spec, is_keyed = manifest.specs[metadata.tensor], metadata.tensor in manifest.keyed
    ends = [
        a + n <= size
        for a, n, size in zip(metadata.offset, metadata.shape, spec.shape, strict=True)
    ]
    if not (metadata.ids and metadata.shape[1:] == spec.shape[1:] if is_keyed else all(ends)):
        return False
    for suffix, expected in (
        manifest.codec(metadata.tensor).layout(Spec(spec.dtype, metadata.shape)).items()
    ):
        part = entries.get(metadata.key + suffix)
        if part is None or Spec.of(part) != expected:
            return False
    if metadata.ids is None:
        return True
    listed = entries.get(metadata.ids)
    if listed is None or not metadata.shape or Spec.of(listed) != (torch.int64, metadata.shape[:1]):
        return False
    ids = listed.numpy()
    in_range = is_keyed or not len(ids) or (ids[0] >= 0 and ids[-1] < spec.shape[0])
    in_span = is_keyed or not len(ids) or metadata.rows[0] <= ids[0] <= ids[-1] < metadata.rows[1]
    return bool(in_range and in_span and (ids[1:] > ids[:-1]).all())
