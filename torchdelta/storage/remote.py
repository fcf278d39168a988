"""A directory at a URL. On an object store a file appears whole or not at all, with no rename."""

from __future__ import annotations

import errno
import os
import secrets
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import fsspec
import torch
import xxhash
from fsspec.asyn import sync

from torchdelta.config import CONFIG
from torchdelta.errors import Unreachable
from torchdelta.storage.directory import Chunks, Directory, check_limit, check_size
from torchdelta.storage.mapping import PART_BYTES, PARTS_AT_ONCE, map_copy
from torchdelta.storage.parallel import in_parallel
from torchdelta.storage.retries import retry

T = TypeVar("T")

_MOST_PARTS = 10_000  # That S3 takes for a file.
_DELETIONS_AT_ONCE = 16


class RemoteDirectory(Directory):
    """`connect` makes a client. Each call is retried for `retry_seconds`, then is Unreachable."""

    is_local = maps_files = False

    def __init__(
        self, connect: Callable[[], tuple[fsspec.AbstractFileSystem, str]], retry_seconds: float
    ) -> None:
        self._connect, self._retry_seconds, self._pid = connect, retry_seconds, os.getpid()
        self._client, self._prefix = connect()
        protocols = self._client.protocol
        self._protocol = protocols if isinstance(protocols, str) else protocols[0]
        # Object stores are those with an asynchronous client. SFTP and HDFS are not.
        self._has_folders = not getattr(self._client, "fs", self._client).async_impl
        super().__init__(f"{self._protocol}://{self._prefix.lstrip('/')}")

    def names(self, folder: str = "") -> list[str]:
        try:
            entries = self._call("list", "ls", folder, detail=False)
        except (FileNotFoundError, NotADirectoryError):
            if not (folder or self._has_folders):
                self._check_bucket()
            return []
        # A store may list an empty folder as its own content.
        paths = (path for entry in entries if (path := entry.rstrip("/")) != self._key(folder))
        return [path.rpartition("/")[2] for path in paths]

    def size(self, name: str) -> int:
        return int(self._call("find", "info", name)["size"])

    def stamp(self, name: str) -> object:
        info = self._call("find", "info", name)
        return [info.get(key) for key in ("size", "mtime", "created", "ETag", "etag")]

    def modified(self, name: str) -> float:
        written = self._retry("find", name, lambda: self._fs.modified(self._key(name)))
        return float(written.timestamp())

    def read(self, name: str, limit: int) -> bytes:
        while True:
            check_limit(size := self.size(name), limit)
            # One request, and one byte more, since the file may be replaced at any moment.
            content = self._range(name, 0, size + 1) if size else b""
            if len(content) <= size:
                return content

    def load(self, name: str, nbytes: int, checksum: str | None) -> dict[str, torch.Tensor]:
        check_size(self.size(name), nbytes)
        return map_copy(self.path(name), nbytes, checksum, partial(self._range, name))

    def write(self, name: str, chunks: Chunks) -> tuple[int, str]:
        content = b"".join(chunks)  # So that the same bytes can be sent again.
        part_bytes = max(PART_BYTES, len(content) // _MOST_PARTS + 1)
        parts = {"chunksize": part_bytes, "max_concurrency": PARTS_AT_ONCE}
        self._put(name, content, **(parts if self._protocol == "s3" else {}))
        return len(content), xxhash.xxh3_64_hexdigest(content)

    def commit(
        self, name: str, content: bytes, *, replace: bool = False, durable: bool = True
    ) -> None:
        if not replace and self.exists(name):  # For stores that cannot make that a condition.
            raise FileExistsError(self.path(name))
        if self._has_folders:  # Where a file can be seen half written.
            self._put(temporary := f"{name}.{secrets.token_hex(8)}.tmp", content)
            self._call("rename", "mv", temporary, 0, self._key(name))
        elif replace:
            self._put(name, content)
        else:
            self._put_if_free(name, content)

    def remove(self, names: Sequence[str], *, durable: bool = False) -> None:
        def remove(name: str) -> None:
            with suppress(FileNotFoundError):
                self._call("delete", "rm_file", name)

        in_parallel(remove, names, _DELETIONS_AT_ONCE)

    def remove_if_empty(self, folder: str) -> None:
        if self._has_folders:
            with suppress(OSError):
                self._fs.rmdir(self._key(folder))

    def remove_leftover(self, folder: str) -> None:
        if not (self._has_folders or self.names(folder)):
            for method in ("rm_file", "rmdir"):  # Stores differ in what a folder is.
                with suppress(Exception):
                    self._call("delete", method, folder)

    @property
    def _fs(self) -> Any:
        if self._pid != os.getpid():  # A client does not survive a fork.
            self._client, self._pid = self._connect()[0], os.getpid()
        return self._client

    def _check_bucket(self) -> None:
        """An object store gives one answer for an empty prefix and for a missing bucket."""
        bucket = self._prefix.lstrip("/").partition("/")[0]

        def look_up() -> None:
            sync(self._fs.loop, self._fs._info, bucket, timeout=CONFIG.request_seconds)

        try:
            # Access may be to the prefix alone. Only a bucket that exists refuses.
            with suppress(PermissionError):
                retry(look_up, f"find the bucket {bucket!r}", self._retry_seconds)
        except FileNotFoundError:
            raise Unreachable(
                f"cannot list {self.root}: the bucket {bucket!r} does not exist. Check its name "
                "and the endpoint, or create it."
            ) from None

    def _key(self, name: str) -> str:
        return f"{self._prefix.rstrip('/')}/{name}".rstrip("/")

    def _range(self, name: str, start: int, stop: int) -> bytes:
        return bytes(self._call("read", "cat_file", name, stop - start, start=start, end=stop))

    def _put(self, name: str, content: bytes, **options: Any) -> None:
        if self._has_folders:
            self._call("make", "makedirs", name.rpartition("/")[0], exist_ok=True)
        self._call("write", "pipe_file", name, len(content), content, **options)

    def _put_if_free(self, name: str, content: bytes) -> None:
        try:
            self._put(name, content, mode="create")
        except Unreachable:
            raise
        except Exception as error:
            if self.exists(name):
                # If only the answer to our first try was lost, the file is ours.
                if self.size(name) != len(content) or self.read(name, len(content)) != content:
                    raise FileExistsError(self.path(name)) from error
            elif getattr(error, "errno", None) == errno.ENOSYS:  # The store has no conditions.
                self._put(name, content)
            else:
                raise

    def _call(
        self, verb: str, method: str, name: str, nbytes: int = 0, *args: Any, **options: Any
    ) -> Any:
        def once() -> Any:
            fs, key = self._fs, self._key(name)
            if self._has_folders:
                return getattr(fs, method)(key, *args, **options)
            # A client's own timeouts do not cover a store that stops taking what is sent.
            timeout = CONFIG.request_seconds + nbytes / 1e6
            return sync(fs.loop, getattr(fs, f"_{method}"), key, *args, timeout=timeout, **options)

        return self._retry(verb, name, once)

    def _retry(self, verb: str, name: str, work: Callable[[], T]) -> T:
        return retry(work, f"{verb} {self.path(name)}", self._retry_seconds)
