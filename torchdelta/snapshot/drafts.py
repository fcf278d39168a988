"""A file that is gathered, and the work on it that can wait until training has gone on."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import torch

from torchdelta.errors import CheckpointError
from torchdelta.storage.finite import is_finite
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import ChunkMetadata, File, Manifest, is_of_model


class WriteRequest(NamedTuple):
    label: str
    entries: dict[str, torch.Tensor]
    pieces: tuple[ChunkMetadata, ...] = ()
    is_state: bool = False
    is_encoded: bool = False

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.entries.values())

    def non_finite(self) -> set[str]:
        """The parameters of which it has a NaN or an infinity."""
        pieces = (piece for piece in self.pieces if is_of_model(piece.tensor))
        return {piece.tensor for piece in pieces if not is_finite(self.entries[piece.key])}

    def write(self, log: VersionLog, manifest: Manifest, rank: int, *, only_finite: bool) -> File:
        entries = dict(self.entries)
        for piece in () if self.is_encoded else self.pieces:
            parts = manifest.codec(piece.tensor).encode(entries.pop(piece.key))
            if only_finite and not all(map(is_finite, parts.values())):
                raise _not_finite(piece.tensor, manifest)
            entries.update({piece.key + suffix: part for suffix, part in parts.items()})
        file = log.write(manifest.number, manifest.id, rank, self.label, entries)
        return replace(file, pieces=self.pieces, state_of=rank if self.is_state else None)


def _not_finite(tensor: str, manifest: Manifest) -> CheckpointError:
    key, codec = tensor.partition("/")[2], manifest.codecs.get(tensor)
    what = f"table {manifest.tables[tensor]!r}" if tensor in manifest.tables else f"{key!r}"
    return CheckpointError(
        f"{what} has NaN or infinite weights{f', or some too large for {codec}' if codec else ''}. "
        "Replicas keep the last good version; restore the trainer from before it diverged."
    )
