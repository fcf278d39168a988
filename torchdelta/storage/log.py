"""A directory of versions: finding, committing and deleting them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

import torch

from torchdelta.errors import CheckpointError
from torchdelta.storage.directory import PathLike, open_directory
from torchdelta.storage.manifest import FORMAT, File, Manifest
from torchdelta.storage.tensors import serialize

_WRITER = "writer.json"
_VERSION_FOLDER = re.compile(r"[0-9]{10}")
_OUR_FILE = re.compile(r"[0-9a-f]{16}-rank\d+-\w+\.safetensors|manifest\.json\.[0-9a-f]{16}\.tmp")


@dataclass(frozen=True)
class Version:
    """A committed version. `nbytes` counts its own files, of all ranks, and its manifest."""

    number: int
    step: int
    kind: str
    nbytes: int


def list_versions(path: PathLike) -> list[Version]:
    """The committed versions under `path`, oldest first; none if it does not exist.

    Local, and safe beside a running trainer. Raises CheckpointError if a manifest is damaged.
    """
    log, versions = VersionLog(path), []
    for number in log.newest_first():
        try:
            manifest = log.manifest(number)
        except CheckpointError:
            if log.has(number):
                raise
            continue  # Deleted since we looked.
        nbytes = len(manifest.to_bytes()) + sum(file.nbytes for file in manifest.files)
        versions.append(Version(number, manifest.step, manifest.kind, nbytes))
    return versions[::-1]


class VersionLog:
    """The versions under one path. A version exists once its manifest does."""

    def __init__(self, path: PathLike) -> None:
        self.directory = open_directory(path)
        self._parents: dict[int, int | None] = {}

    def __str__(self) -> str:
        return self.directory.root

    def has(self, number: int) -> bool:
        return self.directory.exists(_manifest_name(number))

    def newest_first(self) -> Iterator[int]:
        try:
            folders = filter(_VERSION_FOLDER.fullmatch, self.directory.names())
        except OSError as error:
            raise CheckpointError(f"cannot list the versions in {self}: {error}.") from error
        return filter(self.has, sorted(map(int, folders), reverse=True))

    def manifest(self, number: int) -> Manifest:
        where = self.directory.path(_manifest_name(number))
        try:
            content = self.directory.read(_manifest_name(number))
        except OSError as error:
            raise CheckpointError(f"{where} {_trouble(error)}.") from error
        manifest = Manifest.from_bytes(content, where)
        if manifest.number != number:
            raise CheckpointError(f"{where} is misplaced: it is version {manifest.number}.")
        return manifest

    def load(self, file: File) -> dict[str, torch.Tensor]:
        """The file's tensors, once its size and checksum are found right."""
        where = self.directory.path(file.path)
        try:
            if (size := self.directory.size(file.path)) != file.nbytes:
                raise ValueError(f"it has {size:,} bytes, not {file.nbytes:,}")
            return self.directory.load(file.path, file.checksum)
        except Exception as error:  # safetensors, and each file system, has types of its own.
            raise CheckpointError(f"{where} {_trouble(error)}.") from error

    def write(
        self, number: int, id: str, rank: int, label: str, tensors: Mapping[str, torch.Tensor]
    ) -> File:
        """Stores a file for a version to come. `id` keeps rival writers off each other's files."""
        name = f"{_folder(number)}/{id}-rank{rank}-{label}.safetensors"
        return File(name, *self.directory.write(name, serialize(tensors)))

    def claim(self, writer: str) -> None:
        """Makes `writer` the only one that may commit, displacing any other."""
        content = json.dumps({"format": FORMAT, "writer": writer}).encode()
        self.directory.commit(_WRITER, content, replace=True)

    def commit(self, manifest: Manifest, writer: str) -> None:
        """Makes a version visible. Every file that it names must be durable already."""
        displaced = CheckpointError(
            f"another writer has taken over {self}. Stop one of the two runs, or give each a "
            "directory of its own."
        )
        if not self.directory.exists(_WRITER):
            raise CheckpointError(f"{self} was emptied or moved while this run was writing to it.")
        if json.loads(self.directory.read(_WRITER))["writer"] != writer:
            raise displaced
        try:
            self.directory.commit(_manifest_name(manifest.number), manifest.to_bytes())
        except FileExistsError:
            raise displaced from None

    def discard(self, number: int, doomed: Callable[[str], bool] = bool) -> None:
        """Deletes our files in a version's folder: all, or those whose attempt's id is `doomed`."""
        folder = _folder(number)
        for name in filter(_OUR_FILE.fullmatch, self.directory.names(folder)):
            if doomed(name.partition("-")[0]):
                self.directory.remove(f"{folder}/{name}")
        self.directory.remove_if_empty(folder)

    def retain(self, count: int) -> None:
        """Deletes every version but the newest `count` and their ancestors."""
        numbers = list(self.newest_first())
        needed: set[int] = set()
        ancestor: int | None
        for ancestor in islice(numbers, count):
            while ancestor is not None and ancestor not in needed:
                needed.add(ancestor)
                ancestor = self._parent(ancestor)
        # Children before parents, and manifests before files: what is listed stays restorable.
        for number in numbers:
            if number not in needed:
                self.directory.remove(_manifest_name(number))
                self.discard(number)
                self._parents.pop(number, None)

    def _parent(self, number: int) -> int | None:
        if number not in self._parents:
            parent = self.manifest(number).parent
            self._parents[number] = None if parent is None else parent[0]
        return self._parents[number]


def _folder(number: int) -> str:
    return f"{number:010d}"


def _manifest_name(number: int) -> str:
    return f"{_folder(number)}/manifest.json"


def _trouble(error: Exception) -> str:
    if isinstance(error, FileNotFoundError):
        return "is missing"
    return f"cannot be read: {error}" if isinstance(error, OSError) else f"is damaged: {error}"
