"""Checking every file of a log once, and working out which versions can be restored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from msgspec.structs import replace

from torchdelta.errors import Unusable
from torchdelta.storage.chunks import load_checked
from torchdelta.storage.cover import not_covered
from torchdelta.storage.log import VersionLog, compaction_name, manifest_name
from torchdelta.storage.manifest import File, Manifest, Part
from torchdelta.storage.read_plan import walk


@dataclass(frozen=True)
class Verdict:
    """`fault` is why the version cannot be restored. `step` is None if its root is damaged."""

    number: int
    step: int | None
    fault: str | None


class Verification:
    """Judges the versions oldest first, so that each takes over its parent's faults in one step."""

    def __init__(self, log: VersionLog, progress: Callable[[int, int], None]) -> None:
        self.verdicts: list[Verdict] = []
        self._log = log
        self._faults: dict[str, str | None] = {}
        # For each version: its root, and the fault of each tensor that cannot be rebuilt.
        self._broken: dict[int, tuple[Manifest, dict[str, str]]] = {}
        while True:
            stamps = {number: self._stamp(number) for number in reversed(list(log.newest_first()))}
            self.verdicts, self._broken = [], {}
            for done, number in enumerate(stamps, 1):
                self.verdicts.append(self._judge(number))
                progress(done, len(stamps))
            # A root goes, or a record comes, before any file does. That tells deletion from damage.
            faulty = (verdict.number for verdict in self.verdicts if verdict.fault)
            stale = {n for n in faulty if stamps[n] is None or stamps[n] != self._stamp(n)}
            self.verdicts = [verdict for verdict in self.verdicts if verdict.number not in stale]
            if not stale or (self.verdicts and not self.damage and not any(map(log.has, stale))):
                break
        if lost := log.lost_newest():
            self.verdicts.append(self._judge(lost))

    @property
    def damage(self) -> list[str]:
        return list(dict.fromkeys(verdict.fault for verdict in self.verdicts if verdict.fault))

    def _stamp(self, number: int) -> object:
        root = self._log.stamp(number)
        return root and (root, self._log.stamp(number, compaction_name))

    def _judge(self, number: int) -> Verdict:
        try:
            manifest = self._log.manifest(number)
        except Unusable as error:
            return Verdict(number, None, str(error))
        inherited = self._inherited_faults(manifest)
        broken = {name: fault for name, fault in inherited.items() if name not in manifest.whole}
        own: list[str] = []
        if manifest.kind == "base":
            patched = manifest.tensors.keys() - manifest.whole
            own += self._check(manifest, manifest.base_parts or (), patched, broken)
        own += self._check(manifest, manifest.parts, set(manifest.whole), broken)
        self._broken[number] = replace(manifest, parts=()), broken
        return Verdict(number, manifest.step, next(iter([*own, *broken.values()]), None))

    def _check(
        self, manifest: Manifest, parts: Sequence[Part], whole: set[str], broken: dict[str, str]
    ) -> list[str]:
        """Returns the faults of those parts' files, and adds the tensors that they break."""
        files, faults, unread = [], [], set[str]()
        for part in parts:
            try:
                files += self._log.files(manifest, [part])
            except Unusable as error:
                faults.append(str(error))
                unread.update(manifest.tensors_in(part.extents))
                broken.update(dict.fromkeys(manifest.tensors_in(part.extents), faults[-1]))
        for file in files:
            if fault := self._fault(manifest, file):
                faults.append(fault)
                broken.update({chunk.tensor: fault for chunk in file.chunks})
        for name in not_covered(manifest, files, whole - unread):
            broken[name] = self._about(manifest, f"lacks part of {name}")
        return faults

    def _inherited_faults(self, manifest: Manifest) -> dict[str, str]:
        def read(number: int) -> Manifest:
            return self._broken[number][0] if number in self._broken else self._log.manifest(number)

        try:
            parent = next(islice(walk(manifest, read), 1, None), None)
        except Unusable as error:
            return dict.fromkeys(manifest.tensors, str(error))
        if parent is None:
            return {}
        unlike = {
            name: self._about(manifest, f"has another {name} than its parent")
            for name in manifest.tensors
            if not manifest.stores_alike(parent, name)
        }
        _, broken = self._broken.get(parent.number, (parent, {}))
        return unlike | {name: broken[name] for name in manifest.tensors if name in broken}

    def _about(self, manifest: Manifest, fault: str) -> str:
        return f"{self._log.directory.path(manifest_name(manifest.number))} {fault}."

    def _fault(self, manifest: Manifest, file: File) -> str | None:
        if file.path not in self._faults:
            self._faults[file.path] = None
            try:
                load_checked(self._log, manifest, file)
            except Unusable as error:
                self._faults[file.path] = str(error)
        return self._faults[file.path]
