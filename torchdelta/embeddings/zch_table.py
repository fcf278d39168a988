"""The state of a zero-collision table, and how lookups, steps and loads change it."""

from __future__ import annotations

import weakref
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from torchdelta import interrupts
from torchdelta._compat import backward_id, memory_of
from torchdelta.arguments import INT64_MAX, one_of, whole_number
from torchdelta.arrays import Ints, no_ints, sparse_rows
from torchdelta.embeddings import inputs, resets
from torchdelta.embeddings.base import KeyedTable
from torchdelta.embeddings.routing import Route, Router, is_one_of_several_ranks
from torchdelta.embeddings.slots import Allotment, Ledger, Slots
from torchdelta.errors import Misfit
from torchdelta.writes import announced_writes, finish_guards

_BUCKET_ROWS = 1024
_MOST_BUCKETS = 256


class ZchTable(KeyedTable):
    """The base of ZchEmbedding and ZchEmbeddingBag."""

    owners: torch.Tensor  # Each row's raw id.
    scores: torch.Tensor  # Each row's claim to stay: the lowest is evicted, and 0 is a free row.
    fresh: torch.Tensor  # Whether a row's optimizer state has yet to be reset for its owner.
    clock: torch.Tensor  # Training lookups so far. They are collective, so all ranks agree.
    unapplied: torch.Tensor  # Whether a backward followed the last step: `.grad` cannot tell.
    settings: torch.Tensor  # The values of `layout`.

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        eviction: str | None = "lru",
        seed: int = 0,
        num_buckets: int | None = None,
        init_range: float | None = None,
    ) -> None:
        size = whole_number("num_embeddings", num_embeddings, high=INT64_MAX)
        if num_buckets is None:
            num_buckets = min(max(size // _BUCKET_ROWS, 1), _MOST_BUCKETS)
        whole_number("num_buckets", num_buckets, high=size)
        super().__init__(embedding_dim, seed, num_buckets, init_range)
        self.num_embeddings = size
        self.eviction = one_of("eviction", eviction, "lru", "lfu", None)
        self.weight = nn.Parameter(_zeros((size, embedding_dim), np.float32))
        for name, dtype in zip(Ledger._fields, (np.int64, np.int64, np.bool_), strict=True):
            self.register_buffer(name, _zeros((size,), dtype))
        self.register_buffer("clock", torch.tensor(0, device="cpu"))
        self.register_buffer("unapplied", torch.tensor(False, device="cpu"))
        self.register_buffer("settings", torch.tensor(list(self.layout.values()), device="cpu"))
        self._slots = self._new_slots(range(self.num_buckets))
        self._counts = {"hits": 0, "misses": 0, "evictions": 0}
        self._awaiting_backward: weakref.WeakSet[Allotment] = weakref.WeakSet()
        resets.follow_steps(self)

    @property
    def row_offset(self) -> int:
        """The global number of this rank's first row."""
        return self._slots.offset

    @property
    def layout(self) -> dict[str, int]:
        return {
            "num_embeddings": self.num_embeddings,
            "embedding_dim": self.embedding_dim,
            "num_buckets": self.num_buckets,
            "seed": self.seed,
            "lfu": int(self.eviction == "lfu"),
        }

    def row_buffers(self) -> dict[str, torch.Tensor]:
        """The buffers that have an entry for each row of `weight`. They stay on the CPU."""
        return {name: getattr(self, name) for name in Ledger._fields}

    def rows_loaded(self, rows: torch.Tensor | None) -> None:
        """Call after writing the row buffers at these distinct local rows, or at all for None.

        Local, and takes time in proportion to `rows`. No lookup may run meanwhile.
        """
        places = None if rows is None else inputs.flat_ids(rows, "rows")
        if places is not None and ((places < 0) | (places >= self._slots.rows)).any():
            raise ValueError(
                f"rows must be from 0 to {self._slots.rows - 1:,}. Subtract `row_offset` from "
                "global rows."
            )
        with interrupts.deferred():
            if self._change_hooks:
                lost, ids = self._slots.outdated(self._ledger(), places)
                self._announce(ids, lost, ids)
            self._slots.reload(self._ledger(), places)

    def owners_of(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The raw id that has each of these rows of `weight`, and whether one has. Local."""
        index, places = self._slots.index, inputs.flat_ids(rows, "rows")
        return torch.from_numpy(index.ids[places]), torch.from_numpy(index.used[places])

    def slots_of(self, ids: torch.Tensor) -> torch.Tensor:
        """Each id's row in `weight`, or -1 if it has none on this rank. Local; changes nothing."""
        rows = self._slots.index.find(inputs.flat_ids(ids))
        return torch.from_numpy(rows).view(ids.shape).to(ids.device)

    def stats(self) -> dict[str, int]:
        """This rank's `capacity` and `occupancy`, and its `hits`, `misses` and `evictions`.

        Local. The last three count training lookups since the table was built, and are not saved.
        """
        return {"capacity": self._slots.rows, "occupancy": self._slots.index.size, **self._counts}

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, eviction={self.eviction!r}, "
            f"num_buckets={self.num_buckets}"
        )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_awaiting_backward": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "_awaiting_backward": weakref.WeakSet()})
        resets.follow_steps(self)

    @property
    def _dtype(self) -> torch.dtype:
        return self.weight.dtype

    def _ledger(self) -> Ledger:
        """Writes through these views are announced, so they need not count as edits."""
        finish_guards([self.owners, self.scores, self.fresh])
        return Ledger(
            np.frombuffer(memory_of(self.owners), np.int64),
            np.frombuffer(memory_of(self.scores), np.int64),
            np.frombuffer(memory_of(self.fresh), np.bool_),
        )

    def _new_slots(self, buckets: range) -> Slots:
        return Slots(self.num_embeddings, self.num_buckets, buckets, self.seed, self.eviction)

    def _on_device(self, rows: Ints) -> torch.Tensor:
        return torch.from_numpy(rows).to(self.weight.device)

    def _read(self, ids: Ints, *, initial: bool) -> torch.Tensor:
        rows, weight = self._slots.index.find(ids), self.weight.data
        if not len(weight):
            return weight.new_zeros(len(ids), self.embedding_dim)
        unknown = (rows < 0).nonzero()[0]
        found = weight.index_select(0, self._on_device(np.maximum(rows, 0)))
        if not initial:
            return found.index_fill_(0, self._on_device(unknown), 0)
        values = torch.from_numpy(self._initial_rows(ids[unknown])).to(weight)
        return found.index_copy_(0, self._on_device(unknown), values)

    def _propose(self, ids: Ints, counts: Ints) -> Allotment:
        pending = [allotment.rows for allotment in self._awaiting_backward]
        gradient = self.weight.grad
        if gradient is not None and self.unapplied:
            if gradient.is_sparse:
                pending.append(sparse_rows(gradient))
            else:
                pending.append(gradient.any(1).nonzero()[:, 0].cpu().numpy())
        return self._slots.allot(self._ledger(), ids, counts, pending)

    def _commit(self, allotment: Allotment) -> torch.Tensor:
        # A lookup inside backward is an activation checkpoint's, and has been counted once.
        is_repeated = backward_id() is not None
        if not is_repeated:
            self.clock.numpy()[...] += 1
        if len(allotment.new) or not is_repeated:
            self._record(allotment)
        self._awaiting_backward.add(allotment)  # Only the graph holds it, and only if there is one.
        return self.weight.data.index_select(0, self._on_device(allotment.rows))

    def _record(self, allotment: Allotment) -> None:
        ids, rows, new, weight = allotment.ids, allotment.rows, allotment.new, self.weight
        self._announce(ids, rows, allotment.evicted_ids)
        self._slots.record(self._ledger(), allotment, max(int(self.clock), 1))
        if len(new):
            values = torch.from_numpy(self._initial_rows(ids[new])).to(weight.data)
            with announced_writes(weight):
                weight.data.index_copy_(0, self._on_device(rows[new]), values)
        self._counts["hits"] += int(allotment.counts.sum()) - len(new)
        self._counts["misses"] += len(new)
        self._counts["evictions"] += len(allotment.evicted_ids)

    def _expect_recompute(self, node: Any, allotment: Allotment) -> None:
        node.metadata.setdefault("torchdelta", []).append(allotment)  # So the graph holds it.

    def _leaf(self) -> torch.Tensor:
        return self.weight

    def _backward(self, allotment: Allotment, route: Route, gradient: torch.Tensor) -> torch.Tensor:
        rows, gradient = allotment.rows, route.to_owners(gradient).to(self.weight.device)
        if allotment in self._awaiting_backward:
            self._awaiting_backward.remove(allotment)
        else:  # A step ended the rows' protection, so some may have new owners.
            kept = (self._slots.index.find(allotment.ids) == rows).nonzero()[0]
            rows, gradient = rows[kept], gradient[self._on_device(kept)]
        self.unapplied.numpy()[...] = True
        # A copy, because torch may sort or grow a gradient's indices in place.
        indices = self._on_device(rows[None]).clone()
        return torch.sparse_coo_tensor(indices, gradient, self.weight.shape, check_invariants=False)

    def _before_step(self, optimizer: Optimizer) -> None:
        states = resets.row_states(optimizer, self.weight)
        ledger = self._ledger()
        with interrupts.deferred():
            if len(rows := self._slots.fresh_rows(ledger)):
                self._announce(ledger.owners[rows], rows, no_ints())
                resets.reset_rows(optimizer, states, torch.from_numpy(rows))
                self._slots.clear_fresh(ledger, rows)

    def _after_step(self) -> None:
        self.unapplied.numpy()[...] = False
        # A graph that is merely kept would protect rows here, and not in a resumed run.
        self._awaiting_backward.clear()

    def _keep_shard(self, router: Router) -> None:
        used = self._slots.index.size
        self._slots = self._new_slots(router.buckets(self.num_buckets))
        own = slice(self.row_offset, self.row_offset + self._slots.rows)
        self.weight.grad = None
        self.weight.data = self.weight.data[own].clone()
        for name, buffer in self.row_buffers().items():
            setattr(self, name, buffer[own].clone())
        if used:
            self.rows_loaded(None)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        self._check_settings(state_dict.get(prefix + "settings"), prefix[:-1])
        own = slice(self.row_offset, self.row_offset + self._slots.rows)
        state, replaced = dict(state_dict), False
        for name in ("weight", *Ledger._fields):
            value = state.get(prefix + name)
            if isinstance(value, torch.Tensor):
                if value.shape[:1] == (self.num_embeddings,) != (self._slots.rows,):
                    value = state[prefix + name] = value[own]
                replaced |= name != "weight" and not value.is_set_to(getattr(self, name))
        super()._load_from_state_dict(state, prefix, *args)
        self._awaiting_backward.clear()
        if replaced:
            self.rows_loaded(None)

    def _check_settings(self, saved: torch.Tensor | None, name: str) -> None:
        if saved is None:
            return
        pairs = zip(self.layout.items(), saved.tolist(), strict=False)
        if differences := [f"{key}={old}, not {new}" for (key, new), old in pairs if new != old]:
            raise Misfit(
                f"Table {name or type(self).__name__!r} was saved with {'; '.join(differences)}. "
                "Its rows would mean something else: build it with the saved settings."
            )


def _zeros(shape: tuple[int, ...], dtype: type) -> torch.Tensor:
    """Numpy's take no memory until written, so no rank pays for the rows that `td.shard` drops."""
    zeros = torch.from_numpy(np.zeros(shape, dtype))
    return zeros if is_one_of_several_ranks() else zeros.clone()  # Only torch's show their writes.
