"""Listing a directory's versions, and naming those that are worth keeping."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from torchdelta.arguments import pin_name
from torchdelta.checkpoint.reading import open_manifest
from torchdelta.errors import Damaged
from torchdelta.snapshot.local_plan import PUBLICATION
from torchdelta.snapshot.rollback import write_rollback
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import Manifest
from torchdelta.storage.pins import SERVING, Pins
from torchdelta.storage.read_plan import VersionKey

logger = logging.getLogger("torchdelta")


@dataclass(frozen=True)
class Version:
    """A committed version. `nbytes` counts its own files, of all ranks, and its manifest.

    Examples:
        >>> td.DeltaCheckpointing("runs/ckpt", tracker, every=1).pin("best", step=5)
        5
        >>> [(each.number, each.step, each.pins) for each in td.list_versions("runs/ckpt")]
        [(1, 5, ('best',))]
    """

    number: int
    step: int
    kind: str
    nbytes: int
    pins: tuple[str, ...] = ()


def list_versions(path: PathLike, *, storage_options: StorageOptions = None) -> list[Version]:
    """The committed versions under `path`, oldest first; none if it does not exist.

    Local, and safe beside a running trainer. One whose manifest is damaged is left out, with a
    warning. Raises CheckpointError if one is from a newer release.
    """
    manifests = list((log := VersionLog(path, storage_options)).manifests())
    pins = names_by_version(log)
    return [Version(m.number, m.step, m.kind, m.nbytes, pins.get(m.key, ())) for m in manifests]


def pin(
    path: PathLike,
    name: str,
    step: int | str | None = None,
    *,
    storage_options: StorageOptions = None,
) -> int:
    """Names a version, so that nothing deletes it, and returns its step. A name in use is moved.

    It is the newest at `step`, that of another pin, or the newest of all. Replicas serve the one
    named "serving". Local and atomic, and safe beside a running trainer. Raises CheckpointError if
    there is no such version, or it is being deleted.
    """
    return pin_in(VersionLog(path, storage_options), pin_name(name), step).step


def unpin(path: PathLike, name: str, *, storage_options: StorageOptions = None) -> None:
    """Removes a pin. Local. Raises CheckpointError if there is none of that name."""
    Pins(VersionLog(path, storage_options)).remove(pin_name(name))


def pin_in(log: VersionLog, name: str, step: int | str | None) -> Manifest:
    version, pins = open_manifest(log, step), Pins(log)
    with pins.holding(version):
        is_served = name == SERVING and version.purpose == PUBLICATION.purpose
        pins.put(name, version, write_rollback(log, version) if is_served else None)
    return version


def names_by_version(log: VersionLog) -> dict[VersionKey, tuple[str, ...]]:
    pins, names = Pins(log), dict[VersionKey, tuple[str, ...]]()
    for name in pins.names():
        try:
            if found := pins.get(name):
                names[found.key] = (*names.get(found.key, ()), name)
        except Damaged as error:
            logger.warning("%s", error)
    return names
