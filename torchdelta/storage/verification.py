"""Checking every file of a log once, and working out which versions can be restored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torchdelta.errors import Damaged, Unusable
from torchdelta.storage.chunks import fits
from torchdelta.storage.cover import not_covered
from torchdelta.storage.log import VersionLog, manifest_name
from torchdelta.storage.manifest import File, Manifest


@dataclass(frozen=True)
class Verdict:
    """`fault` is why the version cannot be restored. `step` is None if its manifest is damaged."""

    number: int
    step: int | None
    fault: str | None


class Verification:
    def __init__(self, log: VersionLog, progress: Callable[[int, int], None]) -> None:
        self.verdicts: list[Verdict] = []
        self._log = log
        self._faults: dict[str, str | None] = {}
        # For each version: its manifest, and the fault of each tensor that cannot be rebuilt.
        self._broken: dict[int, tuple[Manifest, dict[str, str]]] = {}
        while True:
            stamps = {number: log.stamp(number) for number in reversed(list(log.newest_first()))}
            self.verdicts, self._broken = [], {}
            for done, number in enumerate(stamps, 1):
                self.verdicts.append(self._judge(number))
                progress(done, len(stamps))
            # A manifest goes or changes before its files do, so this tells damage from deletion.
            stale = {v.number for v in self.verdicts if v.fault and _changed(log, v.number, stamps)}
            self.verdicts = [verdict for verdict in self.verdicts if verdict.number not in stale]
            if not stale or (self.verdicts and not self.damage and not any(map(log.has, stale))):
                break
        if lost := log.lost_newest():
            self.verdicts.append(self._judge(lost))

    @property
    def damage(self) -> list[str]:
        return list(dict.fromkeys(verdict.fault for verdict in self.verdicts if verdict.fault))

    def _judge(self, number: int) -> Verdict:
        try:
            manifest = self._log.manifest(number)
        except Unusable as error:
            return Verdict(number, None, str(error))
        inherited = self._inherited_faults(manifest)
        broken = {name: fault for name, fault in inherited.items() if name not in manifest.whole}
        broken.update(self._file_faults(manifest, manifest.all_files))
        broken.update(self._gaps(manifest))
        self._broken[number] = replace(manifest, files=(), foundation=None), broken
        states = [self._fault(manifest, file) for file in manifest.files if not file.pieces]
        return Verdict(number, manifest.step, next(filter(None, [*states, *broken.values()]), None))

    def _inherited_faults(self, manifest: Manifest) -> dict[str, str]:
        if manifest.parent is None or manifest.kind == "base":
            return {}
        number, id = manifest.parent
        parent, broken = self._broken.get(number, (None, {}))
        if parent and parent.id == id:
            unlike = {
                name: self._about(manifest, f"has another {name} than its parent")
                for name in manifest.tensors
                if not manifest.stores_alike(parent, name)
            }
            return unlike | {
                name: fault for name, fault in broken.items() if name in manifest.tensors
            }
        try:
            self._log.manifest(number)
            fault = f"{self._log.directory.path(manifest_name(number))} is from another run."
        except Unusable as error:
            fault = str(error)
        return dict.fromkeys(manifest.tensors, fault)

    def _gaps(self, manifest: Manifest) -> dict[str, str]:
        gaps = not_covered(manifest, manifest.files, manifest.whole)
        if manifest.kind == "base":
            rest = manifest.tensors.keys() - manifest.whole
            gaps += not_covered(manifest, manifest.foundation or (), rest)
        return {name: self._about(manifest, f"lacks part of {name}") for name in gaps}

    def _about(self, manifest: Manifest, fault: str) -> str:
        return f"{self._log.directory.path(manifest_name(manifest.number))} {fault}."

    def _file_faults(self, manifest: Manifest, files: Sequence[File]) -> dict[str, str]:
        return {
            piece.tensor: fault
            for file in files
            if (fault := self._fault(manifest, file))
            for piece in file.pieces
        }

    def _fault(self, manifest: Manifest, file: File) -> str | None:
        if file.path not in self._faults:
            self._faults[file.path] = None
            try:
                entries = self._log.load(file)
                for piece in file.pieces:
                    if not fits(piece, entries, manifest):
                        where = self._log.directory.path(file.path)
                        raise Damaged(f"{where} does not fit {piece.tensor}.")
            except Unusable as error:
                self._faults[file.path] = str(error)
        return self._faults[file.path]


def _changed(log: VersionLog, number: int, stamps: dict[int, object]) -> bool:
    return stamps[number] is None or log.stamp(number) != stamps[number]
