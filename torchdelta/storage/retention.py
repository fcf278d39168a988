"""Deleting what no kept version needs. Only files that this library named are ever touched."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import filterfalse, groupby, islice
from typing import NamedTuple

from msgspec.structs import replace

from torchdelta.config import CONFIG
from torchdelta.errors import CheckpointError, Damaged, Unusable
from torchdelta.storage.finite import count_non_finite, last_finite
from torchdelta.storage.log import (
    COMPACT,
    COPY,
    ROLLBACK,
    VersionLog,
    compaction_name,
    has_label,
    manifest_name,
)
from torchdelta.storage.manifest import Manifest
from torchdelta.storage.pins import Pin, Pins
from torchdelta.storage.read_plan import walk


class Garbage(NamedTuple):
    """In the order of deletion: children before parents, and manifests before any file."""

    versions: list[int]
    files: dict[int, list[str]]
    temporaries: tuple[str, ...] = ()
    emptied: frozenset[int] = frozenset()


class _Vanished(Exception):
    """Someone else deleted or compacted a version that was listed a moment ago."""


class Retention:
    """Finds and deletes garbage. It remembers what it has read, to ask little after each commit."""

    def __init__(self, log: VersionLog) -> None:
        self._log, self._pins = log, Pins(log)
        self._links: dict[int, Manifest] = {}  # Roots, with only what a walk needs.
        self._paths: dict[int, frozenset[str]] = {}
        self._non_finite: dict[int, float] = {}
        self._emptied: set[int] = set()  # Folders that had only garbage. Some stores keep them.
        self._leftovers: set[int] = set()

    def find(
        self,
        keep: int | None,
        *,
        head: int | None = None,
        copying: int | None = None,
        keeps_milestones: bool = True,
    ) -> Garbage:
        """What the newest `keep` versions, the pinned ones and the milestones can do without.

        The writer gives its `head`, and the version after which it began `copying` a new base.
        Anyone else spares what the writer may be using, and also looks for crashes' litter.
        """
        while True:
            with suppress(_Vanished):
                return self._find(keep, head, copying, keeps_milestones)

    def _find(
        self, keep: int | None, head: int | None, copying: int | None, keeps_milestones: bool
    ) -> Garbage:
        log, by_writer = self._log, head is not None
        # What came after the writer's head may be a commit that it took for failed, and passed by.
        folders = [number for number in log.folders() if head is None or number <= head]
        folders = self._without_leftovers(folders)
        known = self._links if by_writer else {}
        committed = [number for number in folders if number in known or log.has(number)]
        if not committed:
            return Garbage([], {})
        listed = {} if by_writer else {number: log.our_files(number) for number in folders}
        roots = self._newest(committed, keep) if keep else list(committed)
        if keep and (way_back := last_finite(reversed(committed), self._count_non_finite)):
            roots.append(way_back)  # A run that diverges must not push it out.
        pins = self._pins.in_use()
        roots += {pin.number for pin in pins}.intersection(committed)
        roots += filter(self._is_milestone, committed) if keep and keeps_milestones else ()
        if not by_writer:
            taken_over_at, head = log.last_takeover()
            roots += [head] if head and head in committed and taken_over_at >= committed[-1] else []
            copying = self._copy_under_way(listed, committed, taken_over_at)
        roots += [number for number in committed if copying and number >= copying]
        needed = self._with_ancestors(roots, set(committed))
        named = frozenset().union(*(self._paths_of(n, only_base=by_writer) for n in needed))
        named |= frozenset() if by_writer else self._rollback_paths(pins, needed)
        files, emptied = {}, set[int]()
        for number in folders:
            if number <= committed[-1] and not (by_writer and number in needed):
                ours = listed.get(number) or log.our_files(number)
                paths = [path for path in ours if path not in named]
                if number not in needed and paths == ours:
                    emptied.add(number)
                if number in needed:
                    paths = [path for path in paths if not self._is_young(path, number == copying)]
                if paths or number not in needed:
                    files[number] = paths
        for cache in (self._links, self._paths, self._non_finite):
            for number in cache.keys() - needed:
                del cache[number]
        notes = [] if by_writer else log.temporary_notes()
        litter = *filterfalse(self._is_recent, notes), *(() if by_writer else self._pins.litter())
        versions = [number for number in reversed(committed) if number not in needed]
        return Garbage(versions, files, litter, frozenset(emptied))

    def delete(self, garbage: Garbage, progress: Callable[[int, int], None] | None = None) -> bool:
        """Returns False, and deletes nothing, if one of its versions has been pinned meanwhile."""
        if garbage.versions:
            with self._pins.deleting(garbage.versions) as pins:
                if any(pin.number in garbage.versions for pin in pins):
                    return False
                for number in garbage.versions:
                    self._log.directory.remove([manifest_name(number)], durable=True)
        self._log.directory.remove(garbage.temporaries)
        for done, (number, paths) in enumerate(garbage.files.items(), 1):
            self._log.remove(number, paths)
            if not paths:
                self._log.remove_leftover(number)
            if progress:
                progress(done, len(garbage.files))
        self._emptied |= garbage.emptied
        return True

    def _without_leftovers(self, folders: list[int]) -> list[int]:
        """Each folder that has outlived its files costs a few requests, and then none."""
        emptied, self._emptied = self._emptied.intersection(folders), set()
        self._leftovers = self._leftovers.intersection(folders) | emptied
        for number in emptied:
            self._log.remove_leftover(number)
        return [number for number in folders if number not in self._leftovers]

    def _newest(self, committed: list[int], keep: int) -> list[int]:
        """Versions of one step in a row count as one, such as an epoch's end and its pin."""
        by_step = groupby(reversed(committed), lambda number: self._link(number).step)
        return [next(numbers) for _, numbers in islice(by_step, keep)]

    def _is_milestone(self, number: int) -> bool:
        if number not in self._links:
            with suppress(Unusable):  # One that is damaged is of no use.
                return self._log.manifest(number).milestone and bool(self._link(number))
            return False
        return self._links[number].milestone

    def _rollback_paths(self, pins: list[Pin], needed: set[int]) -> frozenset[str]:
        paths = set[str]()
        for pin in pins:
            with suppress(Unusable):
                if pin.rollback and pin.number in needed:
                    files = self._log.files(self._log.manifest(pin.number), [pin.rollback.part])
                    paths |= {each.path for each in (pin.rollback.part, *files)}
        return frozenset(paths)

    def _copy_under_way(
        self, listed: dict[int, list[str]], committed: list[int], taken_over_at: int
    ) -> int | None:
        """The version after which the present writer began a copy that no base names yet."""
        for number in reversed(committed):
            copies = [path for path in listed[number] if has_label(path, COPY)]
            if copies and number > taken_over_at:
                later = (self._paths_of(other) for other in committed if other >= number)
                is_named = any(not paths.isdisjoint(copies) for paths in later)
                return None if is_named or not any(map(self._is_recent, copies)) else number
        return None

    def _is_young(self, path: str, is_copying: bool) -> bool:
        if has_label(path, COPY):
            return is_copying
        is_unnamed_yet = has_label(path, COMPACT) or has_label(path, ROLLBACK)
        return (is_unnamed_yet or path.endswith(".tmp")) and self._is_recent(path)

    def _is_recent(self, path: str) -> bool:
        try:
            return time.time() - self._log.directory.modified(path) < CONFIG.abandoned_seconds
        except FileNotFoundError:  # Its writer is at work.
            return True

    def _with_ancestors(self, roots: Iterable[int], committed: set[int]) -> set[int]:
        def read_parent(number: int) -> Manifest:
            if number not in committed:
                raise Damaged(f"{self._log.directory.path(manifest_name(number))} is missing.")
            return self._link(number)

        needed: set[int] = set()
        for root in roots:
            version = self._link(root)
            try:
                for version in walk(self._link(root), read_parent):
                    if version.number in needed:
                        break
                    needed.add(version.number)
            except Unusable as error:
                raise self._orphaned(version, error) from error
        return needed

    def _orphaned(self, child: Manifest, error: Unusable) -> Exception:
        """Children are deleted first, so one that still needs a parent that has gone is broken."""
        self._links.clear()
        self._paths.clear()
        try:
            list(islice(walk(self._manifest(child.number), self._log.manifest), 2))
        except Unusable:
            return _Vanished() if self._link(child.number).kind == "base" else _refusal(error)
        return _Vanished()

    def _link(self, number: int) -> Manifest:
        if number not in self._links:
            root = self._manifest(number)
            base_parts = root.base_parts and ()
            self._links[number] = replace(root, tensors={}, parts=(), base_parts=base_parts)
        return self._links[number]

    def _paths_of(self, number: int, *, only_base: bool = False) -> frozenset[str]:
        """The files that a version names. Only a base's can be outside its own folder."""
        if only_base and self._link(number).base_parts is None:
            return frozenset()
        if number not in self._paths:
            root = self._manifest(number)
            parts = root.base_parts or () if only_base else root.all_parts
            with self._reading(number):
                files = self._log.files(root, parts)
            self._paths[number] = frozenset(each.path for each in (*parts, *files))
        return self._paths[number] | {compaction_name(number)}

    def _count_non_finite(self, number: int) -> float:
        if number not in self._non_finite:
            self._non_finite[number] = count_non_finite(self._log, self._manifest(number))
        return self._non_finite[number]

    def _manifest(self, number: int) -> Manifest:
        with self._reading(number):
            return self._log.manifest(number)

    @contextmanager
    def _reading(self, number: int) -> Iterator[None]:
        try:
            yield
        except Unusable as error:
            if not self._log.has(number):
                self._links.pop(number, None)
                raise _Vanished from error
            raise _refusal(error) from error


def _refusal(damage: Unusable) -> CheckpointError:
    return CheckpointError(
        f"{damage} Nothing is deleted, as older versions may be the only whole ones. Bring the "
        "file back from a copy, or go on from a whole step and then keep fewer versions."
    )
