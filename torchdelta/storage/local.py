"""A directory on a disk, where only fsync and an atomic rename make a file safe."""

from __future__ import annotations

import errno
import fcntl
import mmap
import os
import secrets
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path

import numpy as np
import psutil
import torch
import xxhash

from torchdelta.errors import CheckpointError
from torchdelta.storage.directory import Chunks, Directory, PathLike, check_limit, check_size
from torchdelta.storage.mapping import map_copy, map_tensors
from torchdelta.storage.tensors import DIRECT_BYTES, PAGE_BYTES

_BLOCK_BYTES, _MOST_WRITTEN = 2 << 20, 16 << 20
_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS, errno.EINVAL)
# On these, another host can take a file from under its mapping, and reading that is SIGBUS.
_SHARED_KINDS = ("nfs", "cifs", "smb", "fuse", "macfuse", "9p", "virtiofs", "afs", "webdav")


class LocalDirectory(Directory):
    is_local = True

    def __init__(self, root: str) -> None:
        super().__init__(root)
        self._spare_blocks: list[mmap.mmap] = []

    @cached_property
    def maps_files(self) -> bool:
        root = Path(os.path.realpath(self.root))
        kinds = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
        kind = next((kinds[folder] for folder in (root, *root.parents) if folder in kinds), "")
        return not kind.startswith(_SHARED_KINDS)

    def names(self, folder: str = "") -> list[str]:
        try:
            return os.listdir(self.path(folder))  # Names alone: an entry may vanish at any time.
        except (FileNotFoundError, NotADirectoryError):
            if not folder:
                _check_can_exist(Path(self.root))
            return []

    def size(self, name: str) -> int:
        return os.stat(self.path(name)).st_size

    def stamp(self, name: str) -> object:
        status = os.stat(self.path(name))
        return status.st_ino, status.st_size, status.st_mtime_ns

    def modified(self, name: str) -> float:
        return os.stat(self.path(name)).st_mtime

    def read(self, name: str, limit: int) -> bytes:
        check_limit(self._size_of_file(name), limit)
        return Path(self.path(name)).read_bytes()

    def load(self, name: str, nbytes: int, checksum: str | None) -> dict[str, torch.Tensor]:
        check_size(self._size_of_file(name), nbytes)
        if self.maps_files:
            return map_tensors(self.path(name), checksum)
        with open(self.path(name), "rb") as file:

            def read(start: int, stop: int) -> bytes:
                return os.pread(file.fileno(), stop - start, start)

            return map_copy(self.path(name), nbytes, checksum, read)

    def write(self, name: str, chunks: Chunks) -> tuple[int, str]:
        digest, size = xxhash.xxh3_64(), 0
        with self._create(name) as descriptor:
            for block in self._blocks(chunks):
                digest.update(block)
                # Filling the page cache costs several times what the disk does, and evicts data.
                _set_direct(descriptor, len(block) % PAGE_BYTES == 0)
                _write_all(descriptor, block)
                size += len(block)
            flush(descriptor)
        return size, digest.hexdigest()

    def commit(
        self, name: str, content: bytes, *, replace: bool = False, durable: bool = True
    ) -> None:
        temporary, final = f"{name}.{secrets.token_hex(8)}.tmp", self.path(name)
        try:
            with self._create(temporary) as descriptor:
                _write_all(descriptor, memoryview(content))
                if durable:
                    flush(descriptor)
            if durable:  # The names of the files that this one vouches for must be safe first.
                _sync(os.path.dirname(final))
            (_rename if replace else _rename_if_free)(self.path(temporary), final)
        finally:
            with suppress(OSError):  # The first error says more.
                self.remove([temporary])
        if durable:
            _sync(os.path.dirname(final))

    def remove(self, names: Sequence[str], *, durable: bool = False) -> None:
        for path in map(self.path, names):
            with suppress(FileNotFoundError):
                os.remove(path)
                if durable:
                    _sync(os.path.dirname(path))

    def remove_if_empty(self, folder: str) -> None:
        with suppress(OSError):
            os.rmdir(self.path(folder))

    def _size_of_file(self, name: str) -> int:
        status = os.stat(self.path(name))
        if not stat.S_ISREG(status.st_mode):  # A pipe or a device may never end.
            raise ValueError("it is not a file")
        return status.st_size

    @contextmanager
    def _create(self, name: str) -> Iterator[int]:
        path = Path(self.path(name))
        for folder in reversed([folder for folder in path.parents if not folder.exists()]):
            folder.mkdir(exist_ok=True)
            _sync(folder.parent)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _blocks(self, chunks: Chunks) -> Iterator[memoryview]:
        """The chunks as whole pages of aligned memory, but for the last block.

        What does not lie so already is copied. Each block may replace the one before.
        """
        try:
            memory = self._spare_blocks.pop()
        except IndexError:
            memory = mmap.mmap(-1, _BLOCK_BYTES, flags=mmap.MAP_PRIVATE)
        block, used = np.frombuffer(memory, np.uint8), 0
        for chunk in chunks:
            rest = np.frombuffer(chunk, np.uint8)  # Unlike a memoryview, it copies without the GIL.
            in_place = len(rest) >= DIRECT_BYTES and (rest.ctypes.data - used) % PAGE_BYTES == 0
            while len(rest):
                if in_place and used % PAGE_BYTES == 0 and len(rest) >= PAGE_BYTES:
                    size = min(len(rest) - len(rest) % PAGE_BYTES, _MOST_WRITTEN)
                    yield from [block[:used].data] if used else []
                    yield rest[:size].data
                    rest, used = rest[size:], 0
                    continue
                room = PAGE_BYTES - used % PAGE_BYTES if in_place else len(block) - used
                part, rest = rest[:room], rest[room:]
                block[used : used + len(part)] = part
                if not (used := (used + len(part)) % len(block)):
                    yield block.data
        yield block[:used].data
        self._spare_blocks.append(memory)


def flush(descriptor: int) -> None:
    """Makes a file durable. On macOS, `fsync` leaves it in the disk's own cache."""
    if full_sync := getattr(fcntl, "F_FULLFSYNC", None):
        try:
            fcntl.fcntl(descriptor, full_sync)
            return
        except OSError as error:
            if error.errno not in (*_UNSUPPORTED, errno.ENOTTY):  # As on a network share.
                raise
    os.fsync(descriptor)


def _check_can_exist(root: Path) -> None:
    """A directory that is yet to be made is empty. One that cannot be made is a wrong path."""
    nearest = next(path for path in (root, *root.parents) if os.path.lexists(path))
    if not nearest.is_dir():
        what = "a file" if nearest.exists() else "a link that leads nowhere"
        raise NotADirectoryError(f"{nearest} is {what}, not a directory")


def _set_direct(descriptor: int, is_direct: bool) -> None:
    with suppress(AttributeError, OSError):  # Not every system or file system has it.
        fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT if is_direct else 0)


def _write_all(descriptor: int, content: memoryview) -> None:
    while len(content):
        try:
            written = os.write(descriptor, content)
        except OSError as error:
            if error.errno != errno.EINVAL:  # How a direct write is refused.
                raise
            _set_direct(descriptor, False)
            written = os.write(descriptor, content)
        content = content[written:]


def _rename_if_free(temporary: str, final: str) -> None:
    try:
        os.link(temporary, final)  # Unlike a rename, this fails if the name is taken.
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        if os.path.exists(final):  # The best that a file system without hard links allows.
            raise FileExistsError(final) from None
        _rename(temporary, final)


def _rename(temporary: str, final: str) -> None:
    try:
        os.replace(temporary, final)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        raise CheckpointError(
            f"cannot commit to {os.path.dirname(final)}, where no file can be renamed "
            f"({error.strerror}). If a bucket is mounted there, give its URL in place of that "
            "path, such as s3://BUCKET/PREFIX or gs://BUCKET/PREFIX."
        ) from error


def _sync(folder: PathLike) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        flush(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:  # A mounted bucket has no folders to sync.
            raise
    finally:
        os.close(descriptor)
