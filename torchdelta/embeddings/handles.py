"""Frozen states of a KV table, and reading them while training goes on."""

from __future__ import annotations

import fcntl
import os
import secrets
import shutil
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from torchdelta.arguments import INT64_MAX, whole_number
from torchdelta.arrays import no_ints
from torchdelta.embeddings import inputs
from torchdelta.embeddings.database import Database
from torchdelta.errors import TorchDeltaError

_CHUNK = 1 << 14


class RocksDBCheckpointHandle:
    """A RocksDB checkpoint of hard links at `path`, from a table's `create_checkpoint()`.

    That handle owns the directory, and deletes it on `release()` or when it is collected. One that
    is built from a path, or sent to another process, only reads it. Any thread may use a handle.

    Examples:
        >>> table = td.KVEmbedding("runs/items", 32)
        >>> with table.create_checkpoint() as handle:
        ...     _ = table(torch.tensor([11]))
        ...     len(td.KVTensor(td.RocksDBCheckpointHandle(handle.path)).ids())
        0
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._lock = threading.Lock()
        self._reader: Database | None = None
        self._released = False
        self._delete: weakref.finalize | None = None

    def release(self) -> None:
        """Ends all views of this handle. Local; waits for a read in progress; may be repeated."""
        with self._lock:
            self._released, reader, self._reader = True, self._reader, None
            if reader:
                reader.close()
            if self._delete:
                self._delete()

    def __enter__(self) -> RocksDBCheckpointHandle:
        return self

    def __exit__(self, *_: Any) -> None:
        self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self.path)!r})"

    @contextmanager
    def _reading(self) -> Iterator[Database]:
        with self._lock:
            if self._released or not (self.path / "CURRENT").exists():
                raise TorchDeltaError(
                    f"The checkpoint at {self.path} was released. Keep the handle from "
                    "create_checkpoint() until all reading is done, or take a new one."
                )
            self._reader = self._reader or Database(self.path)
            yield self._reader


class KVTensor:
    """One rank's rows as they were when `handle` was taken. It keeps the handle alive.

    All calls are local, may come from any thread, and raise TorchDeltaError after a release.

    Examples:
        >>> table = td.KVEmbedding("runs/items", 32)
        >>> _ = table(torch.tensor([12, 11]))
        >>> view = td.KVTensor(table.create_checkpoint())
        >>> view.ids(), view[torch.tensor([11])].shape
        (tensor([11, 12]), torch.Size([1, 32]))
    """

    def __init__(self, handle: RocksDBCheckpointHandle) -> None:
        if not isinstance(handle, RocksDBCheckpointHandle):
            raise TypeError(
                f"`handle` must be a RocksDBCheckpointHandle, not a {type(handle).__name__}. "
                "Get one from a table's create_checkpoint()."
            )
        self.handle = handle
        with handle._reading() as database:
            self.embedding_dim: int = database.header["embedding_dim"]
            self.record_width = database.width
        self._rows: int | None = None

    @property
    def shape(self) -> torch.Size:
        """The number of ids, and `embedding_dim`. The first use scans the table."""
        if self._rows is None:
            self._rows = sum(len(ids) for ids, _ in self.chunks())
        return torch.Size([self._rows, self.embedding_dim])

    def ids(self) -> torch.Tensor:
        """All ids, sorted."""
        return torch.cat([torch.from_numpy(no_ints()), *(ids for ids, _ in self.chunks())])

    def __getitem__(self, ids: torch.Tensor | list[int] | int) -> torch.Tensor:
        """The embeddings of raw ids, with zeros for unknown ones."""
        ids = torch.as_tensor(ids)
        ids = ids if ids.numel() else ids.long()  # Torch takes an empty list for floats.
        flat = inputs.flat_ids(ids)
        rows = np.zeros((len(flat), self.embedding_dim), np.float32)
        with self.handle._reading() as database:
            for start in range(0, len(flat), _CHUNK):
                records, found = database.get(flat[start : start + _CHUNK])
                rows[start : start + _CHUNK][found] = records[:, : self.embedding_dim]
        return torch.from_numpy(rows).view(*ids.shape, self.embedding_dim)

    __iter__ = None  # Or Python would iterate by indexing with 0, 1, 2 and never stop.

    def find_records(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Those of the ids that have a row, and their records."""
        flat = inputs.flat_ids(ids)
        with self.handle._reading() as database:
            records, found = database.get(flat)
        return torch.from_numpy(flat[found]), torch.from_numpy(records)

    def chunks(self, rows: int = 16_384) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Yields `(ids, records)` of up to `rows` rows, by rising id, with optimizer state."""
        whole_number("rows", rows, high=INT64_MAX)
        after = None
        while True:
            with self.handle._reading() as database:
                ids, records = database.scan(after, rows)
            if not len(ids):
                return
            after = int(ids[-1])
            yield torch.from_numpy(ids), torch.from_numpy(records)


def take_checkpoint(database: Database) -> RocksDBCheckpointHandle:
    path = _new_path(database.path)
    try:
        database.checkpoint(path)
        lock = _lock(path)
    except BaseException:
        shutil.rmtree(path, ignore_errors=True)
        raise
    handle = RocksDBCheckpointHandle(path)
    handle._delete = weakref.finalize(handle, _delete, path, lock, os.getpid())
    return handle


def sweep_checkpoints(database: Database) -> None:
    """Deletes the checkpoints of processes that were killed before they could release them."""
    for path in database.path.parent.glob(f"{database.path.name}.handle-*"):
        with suppress(OSError):
            _delete(path, _lock(path), os.getpid())


def discard(path: Path, database: Path) -> None:
    """Deletes a directory at one stroke. A crash leaves what `sweep_checkpoints` finds."""
    shutil.rmtree(path.rename(_new_path(database)), ignore_errors=True)


def _new_path(database: Path) -> Path:
    return database.with_name(f"{database.name}.handle-{secrets.token_hex(6)}")


def _lock(path: Path) -> int:
    """Locks a directory until the descriptor is closed or the process dies."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:
        pass  # This file system has no locks, so a checkpoint lasts until the table is reopened.
    return descriptor


def _delete(path: Path, lock: int, pid: int) -> None:
    if os.getpid() == pid:  # A forked loader worker must leave its parent's files alone.
        shutil.rmtree(path, ignore_errors=True)
        os.close(lock)
