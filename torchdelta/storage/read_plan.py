"""Which files make up a version, worked out from manifests alone."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from torchdelta.errors import Damaged, Unusable
from torchdelta.storage.cover import not_covered
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import File, Manifest

VersionKey = tuple[int, str]
"""A version's number and id."""


class ReadPlan:
    """`files` apply in order, and each lists only its pieces that no later whole copy supersedes.

    With `since`, a version that the reader holds, the plan starts there if that is shorter.
    """

    def __init__(
        self,
        log: VersionLog,
        manifest: Manifest,
        names: Iterable[str],
        since: VersionKey | None = None,
    ) -> None:
        self.files: list[File] = []
        self.depth = 0  # Deltas since the base.
        self.patch_bytes = 0  # Of the rows and ids laid over whole copies, before any encoding.
        self.replaced: set[str] = set()  # The tensors of which the reader keeps nothing.
        self._log, self._manifest, self._unfinished = log, manifest, set(names)
        short_cut = since and self._short_cut(since)
        self.is_short_cut = bool(short_cut)
        for version in short_cut or lineage(log, manifest):
            self._add(version)
            if not short_cut and version.foundation is not None:
                self._add_files(version.foundation, version, self._unfinished)
            if not self._unfinished or (not short_cut and version.kind == "base"):
                break
            self.depth += 1
        if self._unfinished and not short_cut:
            raise self.damaged(f"no version holds the whole of {min(self._unfinished)}")
        if len({file.path for file in self.files}) < len(self.files):
            raise self.damaged("its versions list one file twice")
        self.files.reverse()

    def damaged(self, reason: str) -> Damaged:
        return Damaged(f"version {self._manifest.number} in {self._log} cannot be used: {reason}.")

    def _short_cut(self, since: VersionKey) -> list[Manifest] | None:
        versions, crossed_base = [], False
        budget = sum(spec.nbytes for spec in self._manifest.tensors.values())
        with suppress(Unusable):
            for version in lineage(self._log, self._manifest):
                versions.append(version)
                if version.parent == since:
                    return versions
                crossed_base |= version.kind == "base"
                budget -= sum(f.nbytes for f in version.files if any(p.ids for p in f.pieces))
                if version.number <= since[0] or (crossed_base and budget < 0):
                    break
        return None

    def _add(self, version: Manifest) -> None:
        own = self._manifest
        for name in self._unfinished:
            if not own.stores_alike(version, name):
                raise self.damaged(f"version {version.number} has another {name}")
        self._add_files(version.files, version, self._unfinished & version.whole)

    def _add_files(self, files: Sequence[File], version: Manifest, whole: set[str]) -> None:
        for file in reversed(files):
            if pieces := tuple(piece for piece in file.pieces if piece.tensor in self._unfinished):
                self.files.append(replace(file, pieces=pieces))
                patches = [p for p in pieces if p.ids and (file.inherited or p.tensor not in whole)]
                self.patch_bytes += 8 * sum({p.ids: sum(p.shape[:1]) for p in patches}.values())
                for piece in patches:
                    itemsize = version.tensors[piece.tensor].dtype.itemsize
                    self.patch_bytes += math.prod(piece.shape) * itemsize
        if gaps := not_covered(version, files, whole):
            raise self.damaged(f"version {version.number} lacks part of {min(gaps)}")
        self.replaced |= whole
        self._unfinished = self._unfinished - whole


def lineage(log: VersionLog, manifest: Manifest) -> Iterator[Manifest]:
    """The version and its ancestors, newest first. Each is read only when it is asked for."""
    yield manifest
    while manifest.parent:
        child, (number, id) = manifest, manifest.parent
        manifest = log.manifest(number)
        if manifest.id != id:
            raise Damaged(
                f"version {child.number} in {log} cannot be used: its parent, version {number}, "
                "is from another run."
            )
        yield manifest


def foundation_for(
    log: VersionLog, manifest: Manifest, copy: Sequence[File], start: int
) -> tuple[File, ...]:
    """What makes `manifest` a base, given a `copy` of the tables taken while they were trained.

    The copy began after version `start` was captured, and ended before `manifest` was. Any row
    that it has wrong changed in between, so one of the versions since has that row.
    """
    unfinished, layers = set(manifest.tensors) - manifest.whole, []

    def lay(files: Sequence[File], names: set[str], *, inherited: bool | None) -> None:
        for file in reversed(files):
            if pieces := tuple(piece for piece in file.pieces if piece.tensor in names):
                layers.append(replace(file, pieces=pieces, inherited=inherited))

    for version in lineage(log, manifest):
        if version is not manifest:
            names = unfinished & version.whole if version.number == start else unfinished
            lay(version.files, names, inherited=True)
            unfinished -= version.whole
        if version.number <= start:
            break
    lay(copy, unfinished, inherited=None)
    return tuple(reversed(layers))
