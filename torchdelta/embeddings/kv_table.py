"""The state of a table in RocksDB, and how lookups and backward passes change it."""

from __future__ import annotations

import os
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.amp import GradScaler

from torchdelta import interrupts
from torchdelta._compat import backward_id
from torchdelta.arguments import INT64_MAX, magnitude, one_of, whole_number
from torchdelta.arrays import Floats, Ints, no_ints
from torchdelta.embeddings import inputs
from torchdelta.embeddings.base import KeyedTable
from torchdelta.embeddings.cache import RowCache
from torchdelta.embeddings.database import Database, require_rocksdict
from torchdelta.embeddings.first_rows import FirstRows, first_rows_of
from torchdelta.embeddings.fused import OPTIMIZERS
from torchdelta.embeddings.handles import (
    RocksDBCheckpointHandle,
    sweep_checkpoints,
    take_checkpoint,
)
from torchdelta.embeddings.kv_backward import BackwardPass
from torchdelta.embeddings.routing import Route, Router, is_one_of_several_ranks
from torchdelta.errors import TorchDeltaError


class _Found(NamedTuple):
    ids: Ints
    records: Floats
    new: Ints  # The places of the ids that have no row yet.


class KVTable(KeyedTable):
    """The base of KVEmbedding and KVEmbeddingBag. All but lookups is local, for any thread."""

    learning_rate: torch.Tensor
    _scaler: GradScaler | None
    _routes_in_backward = False

    def __init__(
        self,
        path: str | os.PathLike[str],
        embedding_dim: int,
        *,
        cache_rows: int = 1_000_000,
        optimizer: str = "rowwise_adagrad",
        lr: float = 0.01,
        seed: int = 0,
        num_buckets: int = 4096,
        init_range: float | None = None,
    ) -> None:
        require_rocksdict()
        super().__init__(embedding_dim, seed, num_buckets, init_range)
        if "://" in str(path):
            raise ValueError(f"`path` must be a directory on a local disk, not the URL {path}.")
        self.path = Path(path).absolute()
        self.cache_rows = whole_number("cache_rows", cache_rows, high=INT64_MAX)
        self.optimizer = one_of("optimizer", optimizer, *OPTIMIZERS)
        state_width = OPTIMIZERS[optimizer].state_width(self.embedding_dim)
        self.record_width = self.embedding_dim + state_width
        self.register_buffer("learning_rate", torch.zeros((), dtype=torch.float64, device="cpu"))
        self.lr = lr
        self.version = 0  # Counts the writes that call no hooks, so that a tracker can notice them.
        self._start_unopened()
        if not is_one_of_several_ranks():  # Those would all lock one database, before td.shard.
            self._open()

    @property
    def lr(self) -> float:
        """The learning rate. Assign to it, alike on all ranks, to follow a schedule."""
        return float(self.learning_rate)

    @lr.setter
    def lr(self, value: float) -> None:
        self.learning_rate.numpy()[...] = magnitude("lr", value)

    @property
    def scaler(self) -> GradScaler | None:
        """The GradScaler whose scale is divided out of the gradients, or None for none.

        If it is never set and the process has an enabled one, the first backward raises
        TorchDeltaError. A copy of the table must be told again.
        """
        return self._scaler

    @scaler.setter
    def scaler(self, value: GradScaler | None) -> None:
        if value is not None and not isinstance(value, GradScaler):
            raise TypeError(f"`scaler` must be a GradScaler or None, not {type(value).__name__}.")
        self._scaler, self._knows_scaler = value, True

    @property
    def layout(self) -> dict[str, Any]:
        return {"embedding_dim": self.embedding_dim, "optimizer": self.optimizer, "seed": self.seed}

    @property
    def approximate_rows(self) -> int:
        with self._locked():
            return self._open().approximate_rows

    def read_records(self, ids: torch.Tensor) -> torch.Tensor:
        """A row for each id: its embedding, then its optimizer state. Raises for an unknown id."""
        found, records = self.find_records(ids)
        if len(found) < ids.numel():
            raise TorchDeltaError(
                f"Id {ids[~torch.isin(ids, found)][0]} has no row in "
                f"{self._directory(self._router)}. Only ids that this rank owns, and has trained "
                "on or been given, have records."
            )
        return records

    def find_records(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Those of the ids that have a row on this rank, and their records."""
        flat = inputs.flat_ids(ids)
        with self._locked():
            records, found = self._open().get(flat, keep=False)
        return torch.from_numpy(flat[found]), torch.from_numpy(records[found])

    def write_records(self, ids: torch.Tensor, records: torch.Tensor) -> None:
        """Sets distinct ids' records, calling no hooks. Embeddings alone get the initial state."""
        flat = inputs.record_ids(ids, records, self.record_width, self.embedding_dim)
        if not self._owned(flat).all():
            raise ValueError("ids must be of this rank. Select them with owns().")
        whole = np.zeros((len(flat), self.record_width), np.float32)
        whole[:, : records.shape[1]] = records.detach().to("cpu", torch.float32).numpy()
        with self._locked():
            self.version, self._fits_world_size = self.version + 1, True
            self._open().put(flat, whole)
            if left := self._left_first_rows():
                left.put(flat, whole)

    def clear(self) -> None:
        """Deletes all of this rank's rows, calling no hooks. Handles keep theirs."""
        with self._locked():
            self.version, self._fits_world_size = self.version + 1, True
            self._open().clear()
            if left := self._left_first_rows():
                left.clear()

    def prefetch(self, ids: torch.Tensor) -> None:
        """Brings this rank's stored rows among `ids` into the cache. It changes no result."""
        flat = inputs.flat_ids(ids)
        own = np.unique(flat[self._owned(flat)])[: self.cache_rows]
        with self._locked():
            if self._cache is not None:  # A fetching thread may run before td.shard, or outlive us.
                self._cache.get(own, keep=True)

    def create_checkpoint(self) -> RocksDBCheckpointHandle:
        """Freezes this rank's rows. Blocks while the changed rows are flushed, and copies none."""
        with self._locked():
            cache = self._open()
            cache.flush()
            return take_checkpoint(cache.database)

    def close(self) -> None:
        """Writes the cache out and unlocks the database. Handles stay valid. May be repeated."""
        with self._locked():
            self._shut()
            self._closed = True

    def extra_repr(self) -> str:
        return f"{str(self.path)!r}, {self.embedding_dim}, optimizer={self.optimizer!r}"

    def __getstate__(self) -> dict[str, Any]:
        # A copy names the same database, which it can open once this table is closed.
        live = ["_lock", "_cache", "_first_rows", "_finalizer", "_scaler", "_outer_pass"]
        live += ["_move_hooks"]
        return {key: value for key, value in super().__getstate__().items() if key not in live}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_unopened()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        """`td.load_state_dict` and `torchdelta export` give the rows too, as two more keys."""
        ids, records = (state_dict.pop(prefix + key, None) for key in ("ids", "records"))
        if (ids is None) != (records is None):
            raise ValueError(f"The state dict must have both {prefix}ids and {prefix}records.")
        if ids is not None and records is not None:
            inputs.record_ids(ids, records, self.record_width, self.embedding_dim)
            self.clear()
            own = self.owns(ids.flatten())
            self.write_records(ids.flatten()[own], records[own])
        super()._load_from_state_dict(state_dict, prefix, *args)

    def _start_unopened(self) -> None:
        self._lock = threading.RLock()
        self._cache: RowCache | None = None
        self._first_rows: FirstRows | None = None
        self._finalizer: weakref.finalize | None = None
        self._scaler = None
        self._move_hooks: OrderedDict[int, Callable[[Ints, Floats], None]] = OrderedDict()
        self._outer_pass: weakref.ref[BackwardPass] | None = None
        self._closed = self._knows_scaler = self._is_in_run = self._fits_world_size = False

    @contextmanager
    def _locked(self) -> Iterator[None]:
        with interrupts.deferred(), self._lock:
            yield

    def _directory(self, router: Router | None) -> Path:
        index, size = (router.index, router.size) if router else (0, 1)
        return self.path / f"shard-{index}-of-{size}"

    def _open(self, router: Router | None = None) -> RowCache:
        if self._closed:
            raise TorchDeltaError(f"The table at {self.path} is closed. Build a new one on it.")
        if self._cache is None:
            router = router or self._router
            header = {**self.layout, "record_width": self.record_width}
            if router and router.size > 1:
                header["num_buckets"] = self.num_buckets
            database = Database(self._directory(router), header)
            sweep_checkpoints(database)
            self._first_rows = first_rows = FirstRows(database.path, header)
            if self._is_in_run:
                database = first_rows.begin(database)
            self._cache = RowCache(database, self.cache_rows)
            self._finalizer = weakref.finalize(
                self, _write_out, self._cache, first_rows, os.getpid()
            )
        return self._cache

    def _shut(self) -> None:
        if self._cache is not None and self._first_rows and self._finalizer is not None:
            # If it fails, the table stays open to try again.
            _write_out(self._cache, self._first_rows, os.getpid())
            self._finalizer.detach()
            self._cache = None

    def _begin_run(self) -> None:
        """Keeps the rows that it has now, or goes back to those that an earlier run kept."""
        with self._locked():
            was_in_run, self._is_in_run = self._is_in_run, True
            if self._cache is not None and self._first_rows and not was_in_run:
                self.version += self._first_rows.exists
                self._shut()
                self._open()

    def _forget_first_rows(self) -> None:
        with self._locked():
            if self._first_rows:
                self._first_rows.delete()

    def _left_first_rows(self) -> Database | None:
        """Those of an earlier run. They must take a load that comes before this run's start."""
        first_rows = self._first_rows
        return (
            first_rows.open() if first_rows and first_rows.exists and not self._is_in_run else None
        )

    def _check_world_size(self, cache: RowCache) -> None:
        size = cache.database.path.name.rpartition("-")[2]
        for other in [] if _has_rows(cache.database) else sorted(self.path.glob("shard-*-of-*")):
            if not (other.suffix or other.name.endswith(f"-{size}")) and _began_with_rows(other):
                raise TorchDeltaError(
                    f"{other} has rows of another world size, which this table does not see. "
                    "Restore a checkpoint to bring them over, or call clear() to do without them."
                )
        self._fits_world_size = True

    def _prepare_shard(self, router: Router, name: str) -> None:
        with self._locked():
            cache = self._cache
            if cache is not None and router.size > 1 and (len(cache) or _has_rows(cache.database)):
                raise ValueError(
                    f"Table {name!r} is in use unsharded, and its rows would be left behind. Call "
                    "td.shard before its first lookup, and then restore a checkpoint."
                )
            self._shut()
            self._open(router)
            self._shut()  # Another table, or another rank, may yet refuse.

    def _keep_shard(self, router: Router) -> None:
        with self._locked():
            self._open(router)

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float32

    def _embeddings(self, records: Floats) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(records[:, : self.embedding_dim]))

    def _read(self, ids: Ints, *, initial: bool) -> torch.Tensor:
        return self._embeddings(self._records(ids, initial=initial)[0])

    def _records(self, ids: Ints, *, initial: bool = True) -> tuple[Floats, Ints]:
        """Each id's record, and the places of those that have none yet."""
        with self._locked():
            cache = self._open()
            if not self._fits_world_size:
                self._check_world_size(cache)
            records, found = cache.get(ids, keep=True)
        new = (~found).nonzero()[0]
        if initial and len(new):
            records[new, : self.embedding_dim] = self._initial_rows(ids[new])
        return records, new

    def _propose(self, ids: Ints, counts: Ints) -> _Found:
        return _Found(ids, *self._records(ids))

    def _commit(self, found: _Found) -> torch.Tensor:
        ids, records, new = found
        if backward_id() is None:
            self._outer_pass = None
        self._announce(ids, None, no_ints())
        if len(new):
            with self._locked():
                self._open().put(ids[new], records[new])
            for hook in list(self._move_hooks.values()):
                hook(ids[new], np.full(len(new), np.inf, np.float32))
        return self._embeddings(records)

    def _leaf(self) -> torch.Tensor:
        return torch.empty(0, requires_grad=True)

    def _expect_recompute(self, node: Any, found: _Found) -> None:
        # That backward is a pass of its own. Its rows must not move before the outer pass ends.
        def enter(_: object) -> None:
            self._outer_pass = weakref.ref(BackwardPass.current())

        if backward_id() is None:  # A checkpoint inside another joins the outermost pass too.
            node.register_prehook(enter)

    def _backward(self, found: _Found, route: Route, gradient: torch.Tensor) -> None:
        outer = self._outer_pass and self._outer_pass()
        current = outer if outer and not outer.is_over else BackwardPass.current()
        current.add(self, found.ids, route, gradient)

    def _update(self, ids: Ints, gradient: torch.Tensor) -> None:
        self._announce(ids, None, no_ints())
        with self._locked(), np.errstate(all="ignore"):
            records, _ = self._records(ids)
            rows, state = np.split(records, [self.embedding_dim], axis=1)
            earlier = rows.copy() if self._move_hooks else rows
            OPTIMIZERS[self.optimizer].update(rows, state, gradient.numpy(), self.lr)
            self._open().put(ids, records)
            for hook in list(self._move_hooks.values()):
                hook(ids, np.linalg.norm(rows - earlier, axis=1))
            if not self._is_in_run:  # What is trained without checkpoints must never be taken back.
                self._forget_first_rows()


def _has_rows(database: Database) -> bool:
    return bool(len(database.scan(None, 1)[0]))


def _began_with_rows(directory: Path) -> bool:
    first = first_rows_of(directory)
    return _has_rows(Database(first if first.exists() else directory))


def _write_out(cache: RowCache, first_rows: FirstRows, pid: int) -> None:
    if os.getpid() != pid:  # A forked loader worker must leave its parent's database alone.
        return
    if cache.database.path.exists():
        cache.flush()
        cache.database.flush()
        first_rows.close()
    cache.database.close()
