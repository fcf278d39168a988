"""A directory of versions: finding, reading and committing them."""

from __future__ import annotations

import errno
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from torchdelta.errors import CheckpointError, Damaged, Unreachable
from torchdelta.storage import json_text
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.manifest import FORMAT, MAX_BYTES, File, Manifest
from torchdelta.storage.stores import RETRY_SECONDS, open_directory
from torchdelta.storage.tensors import serialize

logger = logging.getLogger("torchdelta")

COPY, COMPACT = "copy", "compact"
"""The labels of files that are written long before a manifest names them."""

_WRITER, _LATEST = "writer.json", "latest.json"
_NOTE_BYTES = 4096
_TEMPORARY_NOTE = re.compile(r"(writer|latest)\.json\.[0-9a-f]{16}\.tmp")
_VERSION_FOLDER = re.compile(r"[0-9]{10}")
_OUR_FILE = re.compile(r"[0-9a-f]{16}-rank\d+-\w+\.safetensors|manifest\.json\.[0-9a-f]{16}\.tmp")


@dataclass(frozen=True)
class Version:
    """A committed version. `nbytes` counts its own files, of all ranks, and its manifest."""

    number: int
    step: int
    kind: str
    nbytes: int


def list_versions(path: PathLike, *, storage_options: StorageOptions = None) -> list[Version]:
    """The committed versions under `path`, oldest first; none if it does not exist.

    Local, and safe beside a running trainer. One whose manifest is damaged is left out, with a
    warning. Raises CheckpointError if one is from a newer release.
    """
    manifests = VersionLog(path, storage_options).manifests()
    return [Version(m.number, m.step, m.kind, m.nbytes) for m in manifests]


class VersionLog:
    """The versions under one path. A version exists once its manifest does."""

    is_followed = False  # Whether what is written will be read at once.

    def __init__(
        self, path: PathLike, options: StorageOptions = None, retry_seconds: float = RETRY_SECONDS
    ) -> None:
        self.directory = open_directory(path, options, retry_seconds)

    def __str__(self) -> str:
        return self.directory.root

    def has(self, number: int) -> bool:
        try:
            return self.directory.exists(manifest_name(number))
        except Exception as error:  # Each file system has types of its own.
            raise self._unreachable(error) from error

    def stamp(self, number: int) -> object:
        """Changes if the version is replaced, as when the directory is emptied and used again."""
        try:
            return self.directory.stamp(manifest_name(number))
        except FileNotFoundError:
            return None
        except Exception as error:
            raise self._unreachable(error) from error

    def folders(self) -> list[int]:
        """The numbers in use, committed or not, oldest first."""
        try:
            return sorted(map(int, filter(_VERSION_FOLDER.fullmatch, self.directory.names())))
        except Exception as error:
            raise self._unreachable(error) from error

    def newest_first(self) -> Iterator[int]:
        listed, is_empty = None, True
        # If retention took all that were listed, it did so for a newer one.
        while is_empty and (folders := self.folders()) != listed:
            listed = folders
            for number in filter(self.has, reversed(folders)):
                is_empty = False
                yield number

    def newest(self) -> int | None:
        """The newest version's number, in a few look-ups however many there are."""
        number = self._note(_LATEST).get("number")
        if type(number) is not int or not 0 <= number < 10**10 or not self.has(number):
            return next(self.newest_first(), None)
        while self.has(number + 1):  # The note is written after the commit, so it may be behind.
            number += 1
        return number

    def lost_newest(self) -> int | None:
        """The last version committed, if its manifest has gone and left its files behind."""
        note = self._note(_LATEST)
        number, id = note.get("number"), note.get("id")
        if type(number) is not int or not next(self.newest_first(), 0) < number < 10**10:
            return None
        return number if any(f"/{id}-" in path for path in self.our_files(number)) else None

    def manifests(self) -> Iterator[Manifest]:
        """Oldest first, leaving out those that are damaged, or deleted meanwhile."""
        for number in self.folders():
            if self.has(number):
                try:
                    yield self.manifest(number)
                except Damaged as error:
                    if self.has(number):
                        logger.warning("%s That version is left out.", error)

    def manifest(self, number: int) -> Manifest:
        where = self.directory.path(manifest_name(number))
        try:
            content = self.directory.read(manifest_name(number), MAX_BYTES)
        except Exception as error:  # Each file system has types of its own.
            raise _trouble(where, error, self.directory.is_local) from error
        manifest = Manifest.from_bytes(content, where)
        if manifest.number != number:
            raise Damaged(f"{where} is misplaced: it is version {manifest.number}.")
        return manifest

    def load(self, file: File, *, check: bool = True) -> dict[str, torch.Tensor]:
        """The file's tensors, once its size and checksum are found right."""
        where = self.directory.path(file.path)
        try:
            return self.directory.load(file.path, file.nbytes, file.checksum if check else None)
        except Exception as error:
            raise _trouble(where, error, self.directory.is_local) from error

    def refuse_damaged(self, files: list[File]) -> None:
        """Raises if one of the files is known to be damaged, to spare reading the others."""

    def write(
        self, number: int, id: str, rank: int, label: str, tensors: Mapping[str, torch.Tensor]
    ) -> File:
        """Stores a file for a version to come. `id` keeps rival writers off each other's files."""
        name = f"{_folder(number)}/{id}-rank{rank}-{label}.safetensors"
        cached = self.is_followed and not label.startswith((COPY, COMPACT))
        return File(name, *self.directory.write(name, serialize(tensors), cached=cached))

    def claim(self, writer: str, newest: int | None, tip: int | None) -> None:
        """Makes `writer`, which goes on from version `tip`, the only one that may commit."""
        claim = {"format": FORMAT, "writer": writer, "newest": newest or 0, "tip": tip}
        self.directory.commit(_WRITER, json.dumps(claim).encode(), replace=True)

    def last_claim(self) -> tuple[int, int | None]:
        """The newest version when the writer took over, and the one that it went on from."""
        claim = self._note(_WRITER)
        newest, tip = claim.get("newest"), claim.get("tip")
        return newest if type(newest) is int else 0, tip if type(tip) is int else None

    def check_claim(self, writer: str) -> None:
        if self._note(_WRITER).get("writer") == writer:
            return
        if not self.directory.exists(_WRITER):
            raise CheckpointError(f"{self} was emptied or moved while this run was writing to it.")
        raise self._displaced()

    def commit(self, manifest: Manifest) -> None:
        """Makes a version visible. Every file that it names must be durable already."""
        try:
            self.directory.commit(manifest_name(manifest.number), readable(manifest))
        except FileExistsError:
            raise self._displaced() from None
        with suppress(Exception):  # Readers do without it.
            note = {"format": FORMAT, "number": manifest.number, "id": manifest.id}
            self.directory.commit(_LATEST, json.dumps(note).encode(), replace=True, durable=False)

    def our_files(self, number: int) -> list[str]:
        """The paths in a folder that this library wrote, the manifest aside."""
        folder = _folder(number)
        return [f"{folder}/{n}" for n in self.directory.names(folder) if _OUR_FILE.fullmatch(n)]

    def has_files(self, paths: Iterable[str]) -> set[str]:
        """Those that exist, by one listing for each folder."""
        wanted = set(paths)
        folders = {path.partition("/")[0] for path in wanted}
        return wanted & {f"{f}/{name}" for f in folders for name in self.directory.names(f)}

    def temporary_notes(self) -> list[str]:
        """What a crash may leave outside the folders."""
        return list(filter(_TEMPORARY_NOTE.fullmatch, self.directory.names()))

    def remove(self, number: int, paths: list[str]) -> None:
        """Deletes files of one folder, and the folder if that empties it."""
        self.directory.remove(paths)
        self.directory.remove_if_empty(_folder(number))

    def _displaced(self) -> CheckpointError:
        return CheckpointError(
            f"another writer has taken over {self}. Stop one of the two runs, or give each a "
            "directory of its own."
        )

    def _unreachable(self, error: Exception) -> Unreachable:
        if isinstance(error, Unreachable):
            return Unreachable(str(error))
        return Unreachable(
            f"cannot list the versions in {self}: {error}. Check the path, the store and access."
        )

    def _note(self, name: str) -> dict[str, Any]:
        try:
            note = json_text.parse(self.directory.read(name, _NOTE_BYTES), 1)
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return {}
        except Exception as error:
            raise self._unreachable(error) from error
        return note if isinstance(note, dict) else {}


class SearchedLog(VersionLog):
    """For trying many versions in a row: no manifest is read twice, and no damaged file."""

    def __init__(self, log: VersionLog) -> None:
        self.directory = log.directory
        self._manifests: dict[int, Manifest] = {}
        self._damage: dict[str, Damaged] = {}

    def manifest(self, number: int) -> Manifest:
        if number not in self._manifests:
            self._manifests[number] = super().manifest(number)
        return self._manifests[number]

    def load(self, file: File, *, check: bool = True) -> dict[str, torch.Tensor]:
        if file.path not in self._damage:
            try:
                return super().load(file, check=check)
            except Damaged as error:
                self._damage[file.path] = error
        raise self._damage[file.path].with_traceback(None)

    def refuse_damaged(self, files: list[File]) -> None:
        for file in files:
            if file.path in self._damage:
                self.load(file)


def readable(manifest: Manifest) -> bytes:
    """Its bytes, unless no reader would take them."""
    if len(content := manifest.to_bytes()) > MAX_BYTES:
        raise CheckpointError(
            f"its manifest would have {len(content):,} bytes, and the limit is {MAX_BYTES:,}. "
            "Shard fewer tables by row, so that each rank has fewer pieces."
        )
    return content


def manifest_name(number: int) -> str:
    return f"{_folder(number)}/manifest.json"


def _folder(number: int) -> str:
    return f"{number:010d}"


def _trouble(where: str, error: Exception, is_local: bool) -> CheckpointError:
    """Only what is wrong with the file itself may send a reader to an older version."""
    if isinstance(error, Unreachable):
        return Unreachable(str(error))
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return Damaged(f"{where} is missing.")
    # A bad sector. From s3fs, the same number stands for any error that it does not know.
    is_unreadable = is_local and getattr(error, "errno", None) in (errno.EIO, errno.ELOOP)
    if isinstance(error, ValueError) or is_unreadable:
        return Damaged(f"{where} is damaged: {error}.")
    return Unreachable(f"{where} cannot be read: {error}. Check the store, and your access to it.")
