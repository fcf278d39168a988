"""Which files make up a version, worked out from manifests alone."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from msgspec.structs import replace

from torchdelta.errors import Damaged, Unusable
from torchdelta.storage.cover import not_covered
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import (
    GRID,
    Band,
    ChunkMetadata,
    File,
    Manifest,
    Part,
    Rollback,
    band,
    overlap,
)
from torchdelta.storage.tensors import Shard

VersionKey = tuple[int, str]
"""A version's number and id."""

Shards = Mapping[str, Sequence[Shard]]
"""The blocks that a reader needs, of the tensors that it does not need whole."""

Shares = Mapping[str, tuple[int, int]]
"""The same for keyed tensors: the reader's index, and the number of ranks."""


def walk(
    manifest: Manifest, read: Callable[[int], Manifest], *, past_bases: bool = False
) -> Iterator[Manifest]:
    """The version and those that it builds on, newest first. Each is read only when asked for."""
    yield manifest
    while manifest.parent and (past_bases or manifest.kind == "delta"):
        child, (number, id) = manifest, manifest.parent
        manifest = read(number)
        if manifest.id != id:
            raise Damaged(
                f"version {child.number} cannot be used: its parent, {number:010d}/manifest.json, "
                "is from another run."
            )
        yield manifest


class ReadPlan:
    """What to read of a version's chain for some tensors. Building it reads only the roots.

    With `since`, a version that the reader holds, it starts there if that is shorter. A `rollback`
    from that version has all that is needed of its tensors.

    Attributes:
        depth: The deltas since the base.
        patch_bytes: Of the rows and ids that are laid over whole copies, before any encoding.
        replaced: The tensors of which the reader keeps nothing.
    """

    def __init__(
        self,
        log: VersionLog,
        manifest: Manifest,
        names: Iterable[str],
        since: VersionKey | None = None,
        rollback: Rollback | None = None,
    ) -> None:
        self.depth = self.patch_bytes = 0
        self.replaced: set[str] = set()
        self._log, self._manifest, self._unfinished = log, manifest, set(names)
        # Newest first: a version, parts of it, the tensors to take from them, and the whole ones.
        self._steps: list[tuple[Manifest, Sequence[Part], set[str], set[str]]] = []
        if rollback:
            patched = self._unfinished & rollback.tensors
            self._steps.append((manifest, [rollback.part], patched, set()))
            self._unfinished -= patched
        short_cut = since and not rollback and self._short_cut(since)
        self.is_short_cut = bool(short_cut or rollback)
        for version in short_cut or walk(manifest, log.manifest):
            if unlike := [n for n in self._unfinished if not manifest.stores_alike(version, n)]:
                raise self.damaged(f"version {version.number} has another {min(unlike)}")
            self._add(version, version.parts, self._unfinished & version.whole)
            if not short_cut and version.base_parts is not None:
                self._add(version, version.base_parts, self._unfinished)
            if not self._unfinished:
                break
            self.depth += 1
        if self._unfinished and not short_cut:
            raise self.damaged(f"no version holds the whole of {min(self._unfinished)}")

    def files(self, shards: Shards | None = None, shares: Shares | None = None) -> list[File]:
        """In the order in which they apply, each with only its chunks that are not superseded.

        It reads only the ranks' manifests that may have some of `shards` and `shares`.
        """
        shards, shares, files = shards or {}, shares or {}, []

        def is_needed(chunk: ChunkMetadata) -> bool:
            if (own := shares.get(chunk.tensor)) and chunk.share:
                return own == chunk.share or own[1] != chunk.share[1]
            return chunk.tensor not in shards or any(map(chunk.may_touch, shards[chunk.tensor]))

        for version, parts, names, whole in reversed(self._steps):
            wanted = version.extents(_bands(version, names, shards, shares))
            listed = self._log.files(version, [p for p in parts if overlap(p.extents, wanted)])
            if gaps := not_covered(version, listed, whole, shards):
                raise self.damaged(f"version {version.number} lacks part of {min(gaps)}")
            for file in listed:
                chunks = tuple(chunk for chunk in file.chunks if chunk.tensor in names)
                if any(map(is_needed, chunks)):
                    files.append(replace(file, chunks=chunks))
        if len({file.path for file in files}) < len(files):
            raise self.damaged("its versions list one file twice")
        return files

    def damaged(self, reason: str) -> Damaged:
        return Damaged(f"version {self._manifest.number} in {self._log} cannot be used: {reason}.")

    def _add(self, version: Manifest, parts: Sequence[Part], whole: set[str]) -> None:
        self._steps.append((version, parts, self._unfinished, whole))
        self.patch_bytes += sum(part.patch_bytes for part in parts)
        self.replaced |= whole
        self._unfinished = self._unfinished - whole if whole else self._unfinished

    def _short_cut(self, since: VersionKey) -> list[Manifest] | None:
        versions, crossed_base = [], False
        budget = sum(spec.nbytes for spec in self._manifest.specs.values())
        with suppress(Unusable):
            for version in walk(self._manifest, self._log.manifest, past_bases=True):
                versions.append(version)
                if version.parent == since:
                    return versions
                crossed_base |= version.kind == "base"
                budget -= sum(part.patch_bytes for part in version.parts)
                if version.number <= since[0] or (crossed_base and budget < 0):
                    break
        return None


def _bands(
    version: Manifest, names: Iterable[str], shards: Shards, shares: Shares
) -> Iterator[tuple[str, Band]]:
    for name in names:
        index, count = shares.get(name, (0, 1))
        if count == version.world_size > 1:  # On another number of ranks, any may have had its ids.
            yield name, band(index, index + 1, count)
        elif name not in shards:
            yield name, (0, GRID)
        else:
            for tensor, corner in shards[name]:
                rows = (corner[0], corner[0] + len(tensor)) if corner else (0, 1)
                yield name, version.tensors[name].band(*rows)
