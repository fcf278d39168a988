"""The few file operations that a log needs, made durable. Names are relative to its root."""

from __future__ import annotations

import errno
import mmap
import os
import secrets
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import fsspec
import safetensors
import safetensors.torch
import torch
import xxhash
from fsspec.implementations.local import LocalFileSystem

from torchdelta.storage.lanes import Lanes

PathLike = str | os.PathLike[str]
Chunks = Iterable[bytes | memoryview]

_SLICE_BYTES = 2 << 20
_QUEUED_BYTES = 8 << 20  # Of a write in bulk. Any other has to wait for the disk to take these.


def open_directory(path: PathLike) -> Directory:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"`path` must be a directory's path or URL, not {path!r}.")
    if not os.fspath(path):
        raise ValueError("`path` is empty. Name a directory for the versions.")
    fs, root = fsspec.core.url_to_fs(os.fspath(path))
    return (LocalDirectory if isinstance(fs, LocalFileSystem) else Directory)(fs, root)


class Directory:
    """A directory on a store where a file appears whole when it is closed."""

    is_local = False

    def __init__(self, fs: fsspec.AbstractFileSystem, root: str) -> None:
        self.fs, self.root = fs, root.rstrip("/")
        self._lanes = Lanes()

    def path(self, name: str) -> str:
        return f"{self.root}/{name}"

    def names(self, folder: str = "") -> list[str]:
        self.fs.invalidate_cache()
        try:
            entries = self.fs.ls(self.path(folder), detail=False)
        except FileNotFoundError:
            return []
        return [entry.rstrip("/").rpartition("/")[2] for entry in entries]

    def exists(self, name: str) -> bool:
        self.fs.invalidate_cache()
        return bool(self.fs.exists(self.path(name)))

    def read(self, name: str) -> bytes:
        return bytes(self.fs.cat_file(self.path(name)))

    def size(self, name: str) -> int:
        return int(self.fs.size(self.path(name)))

    def stamp(self, name: str) -> object:
        info = self.fs.info(self.path(name))
        return [info.get(key) for key in ("size", "mtime", "created", "ino", "ETag", "etag")]

    def modified(self, name: str) -> float:
        return float(self.fs.modified(self.path(name)).timestamp())

    def load(self, name: str, checksum: str | None) -> dict[str, torch.Tensor]:
        """A safetensors file's tensors, which outlive the file. Raises ValueError on damage."""
        # Through a local file, so that reading a model takes no memory of that size.
        with tempfile.NamedTemporaryFile() as spool:
            self.fs.get_file(self.path(name), spool.name)
            return _map(spool.name, checksum)

    def write(
        self, name: str, chunks: Chunks, *, durable: bool = True, in_bulk: bool = False
    ) -> tuple[int, str]:
        """Writes a new file, and returns its size and checksum.

        Nobody waits for one written `in_bulk`, so it gives way to others and is not cached.
        """
        digest, size, sent, flushed = xxhash.xxh3_64(), 0, 0, 0
        self._make_parent(name)
        with (
            self._lanes.enter(is_slow=in_bulk) as give_way,
            self.fs.open(self.path(name), "wb") as file,
        ):
            for chunk in _slices(chunks):
                digest.update(chunk)
                size += len(chunk)
                file.write(chunk)
                if in_bulk and size - flushed >= _QUEUED_BYTES:
                    self._flush(file)
                    flushed = size
                if size - sent >= _SLICE_BYTES:
                    self._send_on(file, 0 if in_bulk else sent)
                    sent = size
                    give_way()
            if durable:
                self._flush(file)
            if in_bulk:
                self._send_on(file, 0)
        return size, digest.hexdigest()

    def commit(
        self, name: str, content: bytes, *, replace: bool = False, durable: bool = True
    ) -> None:
        """Makes a small file appear whole. Without `replace`, a taken name is FileExistsError."""
        self._make_parent(name)
        self.fs.pipe_file(self.path(name), content, mode="overwrite" if replace else "create")

    def remove(self, name: str, *, durable: bool = False) -> None:
        with suppress(FileNotFoundError):
            self.fs.rm_file(self.path(name))
            if durable:
                self._sync_parent(name)

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            self.fs.rmdir(self.path(folder))

    def _make_parent(self, name: str) -> None:
        """Object stores have no directories to make."""

    def _sync_parent(self, name: str) -> None:
        """Nor any to sync."""

    def _flush(self, file: fsspec.spec.AbstractBufferedFile) -> None:
        """Closing the file is what stores it."""

    def _send_on(self, file: fsspec.spec.AbstractBufferedFile, start: int) -> None:
        """Its buffer does that by itself."""


class LocalDirectory(Directory):
    """A directory on a disk, where only fsync and an atomic rename make a file safe."""

    is_local = True

    def names(self, folder: str = "") -> list[str]:
        try:
            return os.listdir(self.path(folder))  # Names alone: an entry may vanish at any time.
        except (FileNotFoundError, NotADirectoryError):
            return []

    def load(self, name: str, checksum: str | None) -> dict[str, torch.Tensor]:
        return _map(self.path(name), checksum)

    def commit(
        self, name: str, content: bytes, *, replace: bool = False, durable: bool = True
    ) -> None:
        draft, final = f"{name}.{secrets.token_hex(8)}.tmp", self.path(name)
        try:
            self.write(draft, [content], durable=durable)
            if durable:  # The names of the files that this one vouches for must be safe first.
                self._sync_parent(name)
            (os.replace if replace else _rename_if_free)(self.path(draft), final)
        finally:
            self.remove(draft)
        if durable:
            self._sync_parent(name)

    def _sync_parent(self, name: str) -> None:
        _sync(os.path.dirname(self.path(name)))

    def _make_parent(self, name: str) -> None:
        missing = [folder for folder in Path(self.path(name)).parents if not folder.exists()]
        for folder in reversed(missing):
            folder.mkdir(exist_ok=True)
            _sync(folder.parent)

    def _flush(self, file: fsspec.spec.AbstractBufferedFile) -> None:
        file.flush()
        os.fsync(file.fileno())

    def _send_on(self, file: fsspec.spec.AbstractBufferedFile, start: int) -> None:
        """Has the disk start on what follows `start`, and uncaches what of that it has already."""
        with suppress(AttributeError, OSError):  # Only a hint, which not every system takes.
            os.posix_fadvise(file.fileno(), start, 0, os.POSIX_FADV_DONTNEED)


def _slices(chunks: Chunks) -> Iterator[memoryview]:
    for chunk in chunks:
        for start in range(0, len(chunk), _SLICE_BYTES):
            yield memoryview(chunk)[start : start + _SLICE_BYTES]


def _map(path: str, checksum: str | None) -> dict[str, torch.Tensor]:
    """The file's tensors, mapped, so that they take no memory of their own."""
    if checksum is not None:
        digest = xxhash.xxh3_64()
        with (
            open(path, "rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            digest.update(content)
        if digest.hexdigest() != checksum:
            raise ValueError("its checksum does not match")
    return safetensors.torch.load_file(path)


def _rename_if_free(draft: str, final: str) -> None:
    try:
        os.link(draft, final)  # Unlike a rename, this fails if the name is taken.
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        if os.path.exists(final):  # The best that a file system without hard links allows.
            raise FileExistsError(final) from None
        os.rename(draft, final)


def _sync(folder: PathLike) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
