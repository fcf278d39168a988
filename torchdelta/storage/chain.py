"""Reading a version: its own files, and those of its ancestors that it has not superseded."""

from __future__ import annotations

import json
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from torchdelta.errors import CheckpointError
from torchdelta.storage import tagged
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import File, Manifest, Piece
from torchdelta.storage.tensors import Spec, raw_bytes

STATE_ENTRY = "state"


class Chain:
    """One version, checked in full when it is built, so that `fill` cannot fail halfway.

    `rank` says whose state to read. `wanted` selects shared tensors by name. With `since`, the id
    of a version that the reader holds already, only what came after it is read.
    """

    def __init__(
        self,
        log: VersionLog,
        manifest: Manifest,
        *,
        rank: int = 0,
        wanted: Callable[[str], bool] = bool,
        since: str | None = None,
    ) -> None:
        self.manifest = manifest
        self.specs = {name: spec for name, spec in manifest.tensors.items() if wanted(name)}
        self.depth = 0  # Deltas since the base.
        self.patch_bytes = 0
        self.log = log
        needed = list(self._needed_files(since))
        self._loaded = [(self._load(file, pieces), pieces) for file, pieces in needed]
        own = [file for file in manifest.files if file.state_of == rank]
        if not own:
            raise self._inconsistent(f"it has no state for rank {rank}")
        self._own = log.load(own[0])

    def state(self, shared: Mapping[str, torch.Tensor], *parts: str) -> dict[str, Any]:
        """The rank's state, or the named parts of it, built around the tensors in `shared`."""

        def fetch(name: str) -> torch.Tensor:
            return self._own[name].clone() if name in self._own else shared[name]

        try:
            state = json.loads(bytes(raw_bytes(self._own[STATE_ENTRY])))
            return {part: tagged.decode(state[part], fetch) for part in parts or state}
        except (ValueError, TypeError, LookupError, RuntimeError) as error:
            raise self._inconsistent(f"its state cannot be decoded ({error!r})") from error

    @torch.no_grad()
    def fill(self, shared: Mapping[str, torch.Tensor]) -> None:
        """Copies the stored values into `shared`, oldest first. Works once."""
        while self._loaded:
            entries, pieces = self._loaded.pop()  # Popped, so that each mapping is let go early.
            for piece in pieces:
                target, values = shared[piece.tensor], entries[piece.tensor]
                for dim, (start, size) in enumerate(zip(piece.offset, piece.shape, strict=True)):
                    if dim > 0 or piece.ids is None:
                        target = target.narrow(dim, start, size)
                if piece.ids is None:
                    target.copy_(values)
                else:
                    ids = entries[piece.ids].to(target.device)
                    target.index_copy_(0, ids, values.to(target.device))

    def _needed_files(self, since: str | None) -> Iterator[tuple[File, list[Piece]]]:
        """Newest first. The walk for each tensor ends at the version that has it whole."""
        manifest, unfinished = self.manifest, set(self.specs)
        while manifest.id != since:
            covered: Counter[str] = Counter()
            for file in reversed(manifest.files):
                if pieces := [piece for piece in file.pieces if piece.tensor in unfinished]:
                    blocks = [piece for piece in pieces if piece.ids is None]
                    covered.update({piece.tensor: math.prod(piece.shape) for piece in blocks})
                    self.patch_bytes += 0 if blocks else file.nbytes
                    yield file, pieces
            for name in unfinished:
                if manifest.tensors.get(name) != self.specs[name]:
                    raise self._inconsistent(f"version {manifest.number} has another {name}")
                if name in manifest.whole and covered[name] != math.prod(self.specs[name].shape):
                    raise self._inconsistent(f"version {manifest.number} lacks part of {name}")
            unfinished -= manifest.whole
            if not unfinished:
                return
            if manifest.parent is None:
                raise self._inconsistent(f"no version holds the whole of {min(unfinished)}")
            self.depth += 1
            number, id = manifest.parent
            if id == since:
                return  # Its manifest may be deleted by now, and is not needed.
            manifest = self.log.manifest(number)
            if manifest.id != id:
                raise self._inconsistent(f"its ancestor, version {number}, is from another run")

    def _load(self, file: File, pieces: list[Piece]) -> dict[str, torch.Tensor]:
        entries = self.log.load(file)
        for piece in pieces:
            if not _fits(piece, entries, self.specs[piece.tensor]):
                raise self._inconsistent(f"{file.path} does not fit {piece.tensor}")
        return entries

    def _inconsistent(self, reason: str) -> CheckpointError:
        return CheckpointError(
            f"version {self.manifest.number} in {self.log} cannot be used: {reason}."
        )


def _fits(piece: Piece, entries: Mapping[str, torch.Tensor], spec: Spec) -> bool:
    values = entries.get(piece.tensor)
    if values is None or Spec.of(values) != (spec.dtype, piece.shape):
        return False
    if not len(piece.offset) == len(piece.shape) == len(spec.shape):
        return False
    if any(a + n > size for a, n, size in zip(piece.offset, piece.shape, spec.shape, strict=True)):
        return False
    if piece.ids is None:
        return True
    ids = entries.get(piece.ids)
    if ids is None or not piece.shape or Spec.of(ids) != (torch.int64, piece.shape[:1]):
        return False
    return not len(ids) or bool(ids.min() >= 0 and ids.max() < spec.shape[0])
