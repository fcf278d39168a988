"""A directory of versions: finding, reading and committing them."""

from __future__ import annotations

import errno
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

import msgspec
import torch
import xxhash

from torchdelta.config import CONFIG
from torchdelta.errors import CheckpointError, Damaged, Unreachable, Unusable, describe
from torchdelta.storage.directory import PathLike, StorageOptions, check_size
from torchdelta.storage.manifest import (
    FORMAT,
    Compaction,
    File,
    FileList,
    Manifest,
    Part,
    decode,
    encode,
    read_root,
)
from torchdelta.storage.stores import RETRY_SECONDS, open_directory
from torchdelta.storage.tensors import serialize

logger = logging.getLogger("torchdelta")

T = TypeVar("T")
R = TypeVar("R")

COPY, COMPACT, ROLLBACK = "copy", "compact", "rollback"
"""The labels of files that are written long before a manifest names them."""

_WRITER, _LATEST = "writer.json", "latest.json"
_NOTE_BYTES = 4096
_TEMPORARY = r"\.[0-9a-f]{16}\.tmp"
_TEMPORARY_NOTE = re.compile(
    rf"(writer|latest)\.json{_TEMPORARY}|deleting-[0-9a-f]{{16}}\.json({_TEMPORARY})?"
)
_VERSION_FOLDER = re.compile(r"[0-9]{10}")
_OUR_FILE = re.compile(
    r"[0-9a-f]{16}-rank\d+-\w+\.(safetensors|json)"
    rf"|manifest\.json{_TEMPORARY}|compaction\.json({_TEMPORARY})?"
)


class _Note(msgspec.Struct, omit_defaults=True):
    """The fields of both notes. docs/format.md describes them."""

    format: int = 0
    writer: str | None = None
    newest: int = 0
    tip: int | None = None
    number: int | None = None
    id: str | None = None


class VersionLog:
    """The versions under one path. A version exists once its root manifest does."""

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

    def stamp(self, number: int, name: Callable[[int], str] | None = None) -> object:
        """Changes if the version is replaced, as when the directory is emptied and used again.

        It is that of the root, or of the file that `name` gives, and None if there is none.
        """
        try:
            return self.directory.stamp((name or manifest_name)(number))
        except FileNotFoundError:
            return None
        except Exception as error:
            raise self._unreachable(error) from error

    def folders(self) -> list[int]:
        """The numbers in use, committed or not, oldest first."""
        return sorted(map(int, filter(_VERSION_FOLDER.fullmatch, self.names())))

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
        number = self._note(_LATEST).number
        if number is None or not 0 <= number < 10**10 or not self.has(number):
            return next(self.newest_first(), None)
        while self.has(number + 1):  # The note is written after the commit, so it may be behind.
            number += 1
        return number

    def lost_newest(self) -> int | None:
        """The last version committed, if its manifest has gone and left its files behind."""
        note = self._note(_LATEST)
        number, id = note.number, note.id
        if number is None or not next(self.newest_first(), 0) < number < 10**10:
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
        """The version's root, with the base that a compaction has recorded for it, if any."""
        name, record = manifest_name(number), compaction_name(number)
        manifest = read_root(self.read(name), name, self.directory.path(name))
        if manifest.number != number:
            where = self.directory.path(name)
            raise Damaged(f"{where} is misplaced: it is version {manifest.number}.")
        if manifest.kind == "delta" and self.stamp(number, compaction_name):
            compaction = decode(
                content := self.read(record), Compaction, self.directory.path(record)
            )
            if compaction.id == manifest.id:
                more = {"root_bytes": manifest.root_bytes + len(content)}
                return msgspec.structs.replace(manifest, base_parts=compaction.base_parts, **more)
        return manifest

    def files(self, manifest: Manifest, parts: Iterable[Part]) -> list[File]:
        """Those that some of a version's `parts`, or of its `base_parts`, list, as they apply."""
        listed = [file for part in parts for file in self._listed(manifest, part)]
        # A base inherits files from several versions, and a row's writer may differ between them.
        return sorted(listed, key=lambda file: file.path.partition("/")[0])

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
        return File(name, *self.directory.write(name, serialize(tensors)))

    def write_part(
        self,
        manifest: Manifest,
        id: str,
        rank: int,
        label: str,
        files: Sequence[File],
        *,
        is_base: bool = False,
    ) -> Part:
        """Stores a rank's manifest of files that are durable, for a root or a record to name."""
        name = f"{_folder(manifest.number)}/{id}-rank{rank}-{label}.json"
        content = _readable(msgspec.json.encode(FileList(tuple(files))))
        stored = name, *self.directory.write(name, [content])
        return manifest.part_for(stored, rank, files, is_base=is_base)

    def take_over(self, token: str, newest: int | None, head: int | None) -> None:
        """Makes the holder of that fencing token, who goes on from `head`, the one to commit."""
        note = _Note(FORMAT, token, newest or 0, head)
        self.directory.commit(_WRITER, msgspec.json.encode(note), replace=True)

    def is_taken(self) -> bool:
        """Whether any writer has ever taken it over."""
        return self.directory.exists(_WRITER)

    def last_takeover(self) -> tuple[int, int | None]:
        """The newest version when the writer took over, and the one that it went on from."""
        note = self._note(_WRITER)
        return note.newest, note.tip

    def check_token(self, token: str) -> None:
        """Raises CheckpointError unless the holder of that fencing token is still the writer."""
        if self._note(_WRITER).writer == token:
            return
        if not self.is_taken():
            raise CheckpointError(f"{self} was emptied or moved while this run was writing to it.")
        raise self._displaced()

    def commit(self, manifest: Manifest) -> int:
        """Makes a version visible, for good, and returns the size of its root.

        Every file that it names must be durable already.
        """
        try:
            self.directory.commit(
                manifest_name(manifest.number), root := _readable(encode(manifest))
            )
        except FileExistsError:
            raise self._displaced() from None
        with suppress(Exception):  # Readers do without it.
            note = msgspec.json.encode(_Note(FORMAT, number=manifest.number, id=manifest.id))
            self.directory.commit(_LATEST, note, replace=True, durable=False)
        return len(root)

    def record_compaction(self, manifest: Manifest, base: Part) -> None:
        content = encode(Compaction(FORMAT, manifest.id, (base,)))
        self.directory.commit(compaction_name(manifest.number), content, replace=True)

    def our_files(self, number: int) -> list[str]:
        """The paths in a folder that this library wrote, the root aside."""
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

    def remove_leftover(self, number: int) -> None:
        self.directory.remove_leftover(_folder(number))

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turns whatever the store raises into a CheckpointError."""
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:  # Each file system has types of its own.
            raise CheckpointError(
                f"cannot write to {self}: {describe(error)}. Check the path and access."
            ) from error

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

    def names(self, folder: str = "") -> list[str]:
        try:
            return self.directory.names(folder)
        except Exception as error:
            raise self._unreachable(error) from error

    def read(self, name: str) -> bytes:
        """A file that is no larger than a manifest."""
        try:
            return self.directory.read(name, CONFIG.manifest_bytes)
        except Exception as error:  # Each file system has types of its own.
            raise _trouble(self.directory.path(name), error, self.directory.is_local) from error

    def _listed(self, manifest: Manifest, part: Part) -> tuple[File, ...]:
        if manifest.format < FORMAT and part.files is not None:
            return part.files
        content = self.read(part.path)
        try:
            check_size(len(content), part.nbytes)
            if xxhash.xxh3_64_hexdigest(content) != part.checksum:
                raise ValueError("its checksum does not match")
            files = msgspec.json.decode(content, type=FileList).files
            manifest.check_files(files)
            folders = {int(file.path.partition("/")[0]) for file in files}
            if folders - {manifest.number} and part in manifest.parts:
                raise ValueError("it lists a file of another version as its own")
        except (ValueError, RecursionError) as error:
            raise Damaged(f"{self.directory.path(part.path)} is damaged: {error}.") from error
        return files

    def _note(self, name: str) -> _Note:
        try:
            return msgspec.json.decode(self.directory.read(name, _NOTE_BYTES), type=_Note)
        except (FileNotFoundError, NotADirectoryError, ValueError, RecursionError):
            return _Note()
        except Exception as error:
            raise self._unreachable(error) from error


class SearchedLog(VersionLog):
    """For trying many versions in a row: no manifest is read twice, and no damaged file."""

    def __init__(self, log: VersionLog) -> None:
        self.directory = log.directory
        self._manifests: dict[int, Manifest] = {}
        self._files: dict[tuple[int, str], tuple[File, ...]] = {}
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

    def _listed(self, manifest: Manifest, part: Part) -> tuple[File, ...]:
        if part.files is not None:
            return super()._listed(manifest, part)
        if (key := (manifest.number, part.path)) not in self._files:
            self._files[key] = super()._listed(manifest, part)
        return self._files[key]


def first_usable(
    candidates: Iterable[T], use: Callable[[T], R]
) -> tuple[R | None, Unusable | None]:
    """What `use` makes of the first version that it can, and the damage that led past any before.

    Only damage starts a search: any other fault of the first is raised. One that is under way also
    passes versions that do not fit. A store that is down ends it.
    """
    damage: Unusable | None = None
    for candidate in candidates:
        try:
            return use(candidate), damage
        except Unusable as error:
            if not (damage or isinstance(error, Damaged)):
                raise
            damage = damage or error
    return None, damage


def manifest_name(number: int) -> str:
    return f"{_folder(number)}/manifest.json"


def compaction_name(number: int) -> str:
    return f"{_folder(number)}/compaction.json"


def has_label(path: str, label: str) -> bool:
    return re.split("[-/]", path)[-1].startswith(label)


def _readable(manifest: bytes) -> bytes:
    if len(manifest) > CONFIG.manifest_bytes:
        raise CheckpointError(
            f"a manifest would have {len(manifest):,} bytes, and the limit is "
            f"{CONFIG.manifest_bytes:,}. Join small tensors or tables into larger ones."
        )
    return manifest


def _folder(number: int) -> str:
    return f"{number:010d}"


def _trouble(where: str, error: Exception, is_local: bool) -> CheckpointError:
    """Only what is wrong with the file itself may send a reader to an older version."""
    if isinstance(error, Unreachable):
        return Unreachable(str(error))
    code = getattr(error, "errno", None)
    if isinstance(error, FileNotFoundError | NotADirectoryError) or code == errno.ESTALE:
        return Damaged(f"{where} is missing.")
    # A bad sector. From s3fs, the same number stands for any error that it does not know.
    is_unreadable = is_local and code in (errno.EIO, errno.ELOOP)
    if isinstance(error, ValueError) or is_unreadable:
        return Damaged(f"{where} is damaged: {error}.")
    return Unreachable(f"{where} cannot be read: {error}. Check the store, and your access to it.")
