"""Deleting what no kept version needs. Only files that this library named are ever touched."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from torchdelta.storage.log import VersionLog, manifest_name

COPY, COMPACT = "copy", "compact"
"""The labels of files that are written long before a manifest names them."""

_COMPACTION_SECONDS = 24 * 3600


class Garbage(NamedTuple):
    """In the order of deletion: children before parents, and manifests before any file."""

    versions: list[int]
    files: dict[int, list[str]]


class _Needs(NamedTuple):
    parent: int | None
    paths: frozenset[str]


class Retention:
    def __init__(self, log: VersionLog) -> None:
        self._log = log
        self._needs: dict[int, _Needs] = {}

    def find(self, keep: int | None, *, by_writer: bool) -> Garbage:
        """Anyone but the writer spares what it may be using, and also looks for crashes' litter."""
        log, folders = self._log, self._log.folders()
        committed = [number for number in folders if log.has(number)]
        if not committed:
            return Garbage([], {})
        listed = {} if by_writer else {number: log.our_files(number) for number in folders}
        roots = committed[-keep:] if keep else committed
        copying = None
        if not by_writer:
            taken_over_at, tip = log.last_claim()
            roots += [tip] if tip is not None and taken_over_at >= committed[-1] else []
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
        return Garbage([number for number in reversed(committed) if number not in needed], files)

    def delete(self, garbage: Garbage, progress: Callable[[int, int], None] | None = None) -> None:
        for number in garbage.versions:
            self._log.directory.remove(manifest_name(number), durable=True)
        for done, (number, paths) in enumerate(garbage.files.items(), 1):
            self._log.remove(number, paths)
            if progress:
                progress(done, len(garbage.files))

    def _copy_under_way(
        self, listed: dict[int, list[str]], committed: list[int], taken_over_at: int
    ) -> int | None:
        """The version after which the present writer began a copy that no base names yet."""
        for number in reversed(committed):
            if number > taken_over_at and (copies := _labelled(listed.get(number, []), COPY)):
                later = (self._needs_of(other).paths for other in committed if other > number)
                return None if any(not paths.isdisjoint(copies) for paths in later) else number
        return None

    def _is_young(self, path: str, is_copying: bool) -> bool:
        if _labelled([path], COPY):
            return is_copying
        if _labelled([path], COMPACT) or path.endswith(".tmp"):
            return time.time() - self._log.directory.modified(path) < _COMPACTION_SECONDS
        return False

    def _with_ancestors(self, roots: Iterable[int], committed: set[int]) -> set[int]:
        needed: set[int] = set()
        number: int | None
        for number in roots:
            while number is not None and number in committed and number not in needed:
                needed.add(number)
                number = self._needs_of(number).parent
        return needed

    def _needs_of(self, number: int) -> _Needs:
        if number not in self._needs:
            manifest = self._log.manifest(number)
            parent = manifest.parent[0] if manifest.parent and manifest.kind == "delta" else None
            self._needs[number] = _Needs(parent, frozenset(f.path for f in manifest.all_files))
        return self._needs[number]


def _labelled(paths: Iterable[str], label: str) -> list[str]:
    return [path for path in paths if path.rpartition("-")[2].startswith(label)]
