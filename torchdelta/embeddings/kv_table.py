"""The state of a table in RocksDB, and how lookups and backward passes change it."""

from __future__ import annotations

import logging
import os
import threading
import weakref
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from torchdelta.arguments import INT64_MAX, magnitude, one_of, whole_number
from torchdelta.arrays import Floats, Ints, no_ints
from torchdelta.embeddings import inputs
from torchdelta.embeddings.base import KeyedTable
from torchdelta.embeddings.cache import RowCache
from torchdelta.embeddings.database import Database, require_rocksdict
from torchdelta.embeddings.fused import OPTIMIZERS
from torchdelta.embeddings.handles import (
    RocksDBCheckpointHandle,
    sweep_checkpoints,
    take_checkpoint,
)
from torchdelta.embeddings.routing import Router
from torchdelta.errors import TorchDeltaError

logger = logging.getLogger("torchdelta")

Gradients = list[tuple[Ints, torch.Tensor]]


class _Found(NamedTuple):
    ids: Ints
    records: Floats
    new: Ints  # The places of the ids that have no row yet.


class KVTable(KeyedTable):
    """The base of KVEmbedding and KVEmbeddingBag. All but lookups is local, for any thread."""

    learning_rate: torch.Tensor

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
        if not _is_one_of_several_ranks():  # Those would all lock one database, before td.shard.
            self._open()

    @property
    def lr(self) -> float:
        """The learning rate. Assign to it, alike on all ranks, to follow a schedule."""
        return float(self.learning_rate)

    @lr.setter
    def lr(self, value: float) -> None:
        self.learning_rate.numpy()[...] = magnitude("lr", value)

    @property
    def layout(self) -> dict[str, Any]:
        return {"embedding_dim": self.embedding_dim, "optimizer": self.optimizer, "seed": self.seed}

    @property
    def approximate_rows(self) -> int:
        with self._lock:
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
        with self._lock:
            records, found = self._open().get(flat, keep=False)
        return torch.from_numpy(flat[found]), torch.from_numpy(records[found])

    def write_records(self, ids: torch.Tensor, records: torch.Tensor) -> None:
        """Sets distinct ids' records, calling no hooks. Embeddings alone get the initial state."""
        flat = inputs.record_ids(ids, records, self.record_width, self.embedding_dim)
        if not self._owned(flat).all():
            raise ValueError("ids must be of this rank. Select them with owns().")
        whole = np.zeros((len(flat), self.record_width), np.float32)
        whole[:, : records.shape[1]] = records.detach().to("cpu", torch.float32).numpy()
        with self._lock:
            self.version += 1
            self._open().put(flat, whole)

    def clear(self) -> None:
        """Deletes all of this rank's rows, calling no hooks. Handles keep theirs."""
        with self._lock:
            self.version += 1
            self._open().clear()

    def prefetch(self, ids: torch.Tensor) -> None:
        """Brings this rank's stored rows among `ids` into the cache. It changes no result."""
        flat = inputs.flat_ids(ids)
        own = np.unique(flat[self._owned(flat)])[: self.cache_rows]
        with self._lock:
            if self._cache is not None:  # A fetching thread may run before td.shard, or outlive us.
                self._cache.get(own, keep=True)

    def create_checkpoint(self) -> RocksDBCheckpointHandle:
        """Freezes this rank's rows. Blocks while the changed rows are flushed, and copies none."""
        with self._lock:
            cache = self._open()
            cache.flush()
            return take_checkpoint(cache.database)

    def close(self) -> None:
        """Writes the cache out and unlocks the database. Handles stay valid. May be repeated."""
        with self._lock:
            self._shut()
            self._closed = True

    def extra_repr(self) -> str:
        return f"{str(self.path)!r}, {self.embedding_dim}, optimizer={self.optimizer!r}"

    def __getstate__(self) -> dict[str, Any]:
        # A copy names the same database, which it can open once this table is closed.
        live = ("_lock", "_cache", "_finalizer", "_backwards")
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
        self._finalizer: weakref.finalize | None = None
        self._closed = self._has_trained = False
        self._backwards: weakref.WeakValueDictionary[int, _Backward] = weakref.WeakValueDictionary()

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
            directory = self._directory(router)
            if not directory.exists():
                self._warn_of_other_shards(directory)
            database = Database(directory, header)
            sweep_checkpoints(database)
            self._cache = RowCache(database, self.cache_rows)
            self._finalizer = weakref.finalize(self, _write_out, self._cache, os.getpid())
        return self._cache

    def _warn_of_other_shards(self, directory: Path) -> None:
        size = directory.name.rpartition("-")[2]
        others = {path.name.partition(".")[0] for path in self.path.glob("shard-0-of-*")}
        if directory.name.startswith("shard-0-") and others - {f"shard-0-of-{size}"}:
            logger.warning(
                "%s has rows of another world size, which this table does not see. Restore a "
                "checkpoint to bring them over.",
                self.path,
            )

    def _warn_of_inherited_rows(self) -> None:
        # Without a tracker there are no checkpoints, and the database is meant to carry rows over.
        with self._lock:
            if self._change_hooks and not self.version and _has_rows(self._open()):
                logger.warning(
                    "The table at %s starts from rows that an earlier run left, and not from a "
                    "checkpoint. To start afresh, call its clear() when `restore` returns None.",
                    self._directory(self._router),
                )

    def _shut(self) -> None:
        if self._cache is not None and self._finalizer is not None:
            _write_out(self._cache, os.getpid())  # If it fails, the table stays open to try again.
            self._finalizer.detach()
            self._cache = None

    def _prepare_shard(self, router: Router, name: str) -> None:
        with self._lock:
            cache = self._cache
            if cache is not None and router.size > 1 and (len(cache) or _has_rows(cache)):
                raise ValueError(
                    f"Table {name!r} is in use unsharded, and its rows would be left behind. Call "
                    "td.shard before its first lookup, and then restore a checkpoint."
                )
            self._shut()
            self._open(router)
            self._shut()  # Another table, or another rank, may yet refuse.

    def _keep_shard(self, router: Router) -> None:
        with self._lock:
            self._open(router)

    @property
    def _dtype(self) -> torch.dtype:
        return torch.float32

    def _embeddings(self, records: Floats) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(records[:, : self.embedding_dim]))

    def _read(self, ids: Ints) -> torch.Tensor:
        with self._lock:
            return self._embeddings(self._open().get(ids, keep=True)[0])

    def _records_or_initial(self, ids: Ints) -> tuple[Floats, Ints]:
        with self._lock:
            records, found = self._open().get(ids, keep=True)
        new = (~found).nonzero()[0]
        if len(new):
            records[new, : self.embedding_dim] = self._initial_rows(ids[new])
        return records, new

    def _propose(self, ids: Ints, counts: Ints) -> _Found:
        return _Found(ids, *self._records_or_initial(ids))

    def _commit(self, found: _Found) -> torch.Tensor:
        ids, records, new = found
        if not self._has_trained:
            self._has_trained = True
            self._warn_of_inherited_rows()
        self._announce(ids, None, no_ints())
        if len(new):
            with self._lock:
                self._open().put(ids[new], records[new])
        return self._embeddings(records)

    def _leaf(self) -> torch.Tensor:
        return torch.empty(0, requires_grad=True)

    def _backward(self, found: _Found, gradient: torch.Tensor) -> None:
        # An optimizer must see each row's whole gradient once, however many lookups had the row.
        task = torch._C._current_graph_task_id()
        current = self._backwards.get(task)
        if current is None:
            current = self._backwards[task] = _Backward(self)
            torch.autograd.Variable._execution_engine.queue_callback(current)
        current.gradients.append((found.ids, gradient))

    def _update(self, gradients: Gradients) -> None:
        ids, total = gradients[0]
        if len(gradients) > 1:
            ids, places = np.unique(np.concatenate([g[0] for g in gradients]), return_inverse=True)
            total = total.new_zeros(len(ids), self.embedding_dim).index_add_(
                0, torch.from_numpy(places), torch.cat([g[1] for g in gradients])
            )
        self._announce(ids, None, no_ints())
        with self._lock, np.errstate(all="ignore"):
            records, _ = self._records_or_initial(ids)
            rows, state = np.split(records, [self.embedding_dim], axis=1)
            OPTIMIZERS[self.optimizer].update(rows, state, total.contiguous().numpy(), self.lr)
            self._open().put(ids, records)


class _Backward:
    """One backward pass's gradients. Only autograd holds it, so a pass that fails leaves none."""

    def __init__(self, table: KVTable) -> None:
        self._table = table
        self.gradients: Gradients = []

    def __call__(self) -> None:
        self._table._update(self.gradients)


def _is_one_of_several_ranks() -> bool:
    if dist.is_available() and dist.is_initialized():
        return dist.get_world_size() > 1
    return os.environ.get("WORLD_SIZE", "1") != "1"


def _has_rows(cache: RowCache) -> bool:
    return bool(len(cache.database.scan(None, 1)[0]))


def _write_out(cache: RowCache, pid: int) -> None:
    if os.getpid() != pid:  # A forked loader worker must leave its parent's database alone.
        return
    if cache.database.path.exists():
        cache.flush()
        cache.database.flush()
    cache.database.close()
