"""Deleting what no kept version needs. Only files that this library named are ever touched."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import filterfalse
from typing import NamedTuple

from torchdelta.errors import CheckpointError, Unusable
from torchdelta.storage.finite import count_non_finite, last_finite
from torchdelta.storage.log import COMPACT, COPY, VersionLog, manifest_name
from torchdelta.storage.manifest import Manifest

_ABANDONED_AFTER = 24 * 3600  # Seconds. Whoever wrote a file so long ago will not name it now.


class Garbage(NamedTuple):
    """In the order of deletion: children before parents, and manifests before any file."""

    versions: list[int]
    files: dict[int, list[str]]
    temporaries: tuple[str, ...] = ()


class Foothold(NamedTuple):
    """What a writer builds on: its last commit, and the version after which its copy began."""

    tip: int
    copying: int | None = None


class _Needs(NamedTuple):
    parent: int | None
    paths: frozenset[str]


class _Vanished(Exception):
    """Someone else deleted or compacted a version that was listed a moment ago."""


class Retention:
    def __init__(self, log: VersionLog) -> None:
        self._log = log
        self._needs: dict[int, _Needs] = {}
        self._non_finite: dict[int, float] = {}

    def find(self, keep: int | None, *, writer: Foothold | None = None) -> Garbage:
        """Anyone but the writer spares what it may be using, and also looks for crashes' litter."""
        while True:
            with suppress(_Vanished):
                return self._find(keep, writer)

    def _find(self, keep: int | None, writer: Foothold | None) -> Garbage:
        log, by_writer = self._log, writer is not None
        # What came after the writer's tip may be a commit that it took for failed, and passed by.
        folders = [number for number in log.folders() if not writer or number <= writer.tip]
        known = self._needs if by_writer else {}  # It comes after each commit, so it asks little.
        committed = [number for number in folders if number in known or log.has(number)]
        if not committed:
            return Garbage([], {})
        listed = {} if by_writer else {number: log.our_files(number) for number in folders}
        roots = committed[-keep:] if keep else list(committed)
        if keep and (way_back := last_finite(reversed(committed), self._count_non_finite)):
            roots.append(way_back)  # A run that diverges must not push it out.
        if writer:
            copying = writer.copying
        else:
            taken_over_at, tip = log.last_claim()
            roots += [tip] if tip and tip in committed and taken_over_at >= committed[-1] else []
            copying = self._copy_under_way(listed, committed, taken_over_at)
        roots += [number for number in committed if copying and number >= copying]
        needed = self._with_ancestors(roots, set(committed))
        named = frozenset().union(*(self._needs_of(number).paths for number in needed))
        files = {}
        for number in folders:
            if number <= committed[-1] and not (by_writer and number in needed):
                paths = [p for p in listed.get(number) or log.our_files(number) if p not in named]
                if number in needed:
                    paths = [path for path in paths if not self._is_young(path, number == copying)]
                if paths or number not in needed:
                    files[number] = paths
        self._needs = {number: self._needs[number] for number in needed}
        self._non_finite = {
            number: self._non_finite[number] for number in needed & self._non_finite.keys()
        }
        notes = [] if by_writer else log.temporary_notes()
        temporaries = tuple(filterfalse(self._is_recent, notes))
        return Garbage([n for n in reversed(committed) if n not in needed], files, temporaries)

    def delete(self, garbage: Garbage, progress: Callable[[int, int], None] | None = None) -> None:
        for number in garbage.versions:
            self._log.directory.remove([manifest_name(number)], durable=True)
        self._log.directory.remove(garbage.temporaries)
        doomed = set(garbage.versions)
        for done, (number, paths) in enumerate(garbage.files.items(), 1):
            self._log.remove(number, paths)
            if number in doomed:  # A compaction that ended just now has put its manifest back.
                self._log.remove(number, [manifest_name(number)])
            if progress:
                progress(done, len(garbage.files))

    def _copy_under_way(
        self, listed: dict[int, list[str]], committed: list[int], taken_over_at: int
    ) -> int | None:
        """The version after which the present writer began a copy that no base names yet."""
        for number in reversed(committed):
            copies = [path for path in listed[number] if has_label(path, COPY)]
            if copies and number > taken_over_at:
                later = (self._needs_of(other).paths for other in committed if other > number)
                is_named = any(not paths.isdisjoint(copies) for paths in later)
                return None if is_named or not any(map(self._is_recent, copies)) else number
        return None

    def _is_young(self, path: str, is_copying: bool) -> bool:
        if has_label(path, COPY):
            return is_copying
        return (has_label(path, COMPACT) or path.endswith(".tmp")) and self._is_recent(path)

    def _is_recent(self, path: str) -> bool:
        try:
            return time.time() - self._log.directory.modified(path) < _ABANDONED_AFTER
        except FileNotFoundError:  # Its writer is at work.
            return True

    def _with_ancestors(self, roots: Iterable[int], committed: set[int]) -> set[int]:
        needed: set[int] = set()
        for number in roots:
            while number not in needed:
                needed.add(number)
                if (parent := self._needs_of(number).parent) is None:
                    break
                if parent not in committed:
                    raise self._orphaned(number, parent)
                number = parent
        return needed

    def _orphaned(self, number: int, parent: int) -> Exception:
        """Children are deleted first, so one that still needs a parent that has gone is broken."""
        was_there = self._log.has(parent)
        del self._needs[number]
        if was_there or self._needs_of(number).parent is None:
            return _Vanished()
        return _refusal(f"{self._log.directory.path(manifest_name(parent))} is missing.")

    def _needs_of(self, number: int) -> _Needs:
        if number not in self._needs:
            manifest = self._manifest(number)
            parent = manifest.parent[0] if manifest.parent and manifest.kind == "delta" else None
            self._needs[number] = _Needs(parent, frozenset(f.path for f in manifest.all_files))
        return self._needs[number]

    def _count_non_finite(self, number: int) -> float:
        if number not in self._non_finite:
            self._non_finite[number] = count_non_finite(self._log, self._manifest(number))
        return self._non_finite[number]

    def _manifest(self, number: int) -> Manifest:
        try:
            return self._log.manifest(number)
        except Unusable as error:
            if not self._log.has(number):
                raise _Vanished from error
            raise _refusal(str(error)) from error


def _refusal(damage: str) -> CheckpointError:
    return CheckpointError(
        f"{damage} Nothing is deleted, as older versions may be the only whole ones. Bring the "
        "file back from a copy, or go on from a whole step and then keep fewer versions."
    )


def has_label(path: str, label: str) -> bool:
    return path.rpartition("-")[2].startswith(label)
