"""What all tables keyed by raw id share: the lookup, its routing and the change hooks."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from torchdelta import interrupts
from torchdelta._compat import enclosing_function
from torchdelta.arguments import INT64_MAX, magnitude, whole_number
from torchdelta.arrays import Floats, Ints
from torchdelta.embeddings import inputs
from torchdelta.embeddings.hashing import buckets_of, initial_rows
from torchdelta.embeddings.routing import Route, Router, ShardedRoute
from torchdelta.errors import TorchDeltaError


class RowChange(NamedTuple):
    """Rows that are about to be written. All are 1-D int64 CPU tensors, not to be edited."""

    ids: torch.Tensor
    """The distinct raw ids concerned."""
    slots: torch.Tensor | None
    """Their rows in this rank's `weight`, or None for a KV table."""
    evicted_ids: torch.Tensor
    """The raw ids that lose their rows."""


class _Lookup(NamedTuple):
    """A lookup that every rank has accepted, and that has changed nothing yet."""

    input: torch.Tensor
    route: Route
    places: Ints  # Of each id among the distinct ones.
    proposal: Any


class KeyedTable(nn.Module, ABC):
    """One table that takes any int64 as an id.

    In train() a lookup gives unknown ids a row, and is for one thread at a time. Under no_grad()
    it changes nothing, and reads the rows that they would be given. In eval() it changes nothing,
    has no gradient and reads zeros for unknown ids, from any number of threads.
    After `td.shard`, every lookup and its backward are collective, and for one thread only.
    """

    _reserved: _Lookup | None = None
    _routes_in_backward = True  # Or else at its end.

    def __init__(
        self, embedding_dim: int, seed: int, num_buckets: int, init_range: float | None
    ) -> None:
        super().__init__()
        self.embedding_dim = whole_number("embedding_dim", embedding_dim, high=INT64_MAX)
        self.seed = whole_number("seed", seed, low=-(2**63), high=INT64_MAX)
        self.num_buckets = whole_number("num_buckets", num_buckets, high=2**31)
        self.init_range = magnitude(
            "init_range", self.embedding_dim**-0.5 if init_range is None else init_range
        )
        self._router: Router | None = None
        self._number = 0  # Among the tables that were sharded together.
        self._change_hooks: OrderedDict[int, Callable[[RowChange], None]] = OrderedDict()
        self._checked_ddp: weakref.ref[nn.Module] | None = None

    @property
    def is_sharded(self) -> bool:
        return self._router is not None

    @property
    def share(self) -> tuple[int, int] | None:
        """If sharded: this rank's index in the group, and the group's size."""
        return (self._router.index, self._router.size) if self._router else None

    @property
    @abstractmethod
    def layout(self) -> dict[str, Any]:
        """The settings that give rows their meaning. They are the same on any world size."""

    def register_change_hook(self, fn: Callable[[RowChange], None]) -> RemovableHandle:
        """Calls `fn` on the rank that owns some rows, before training writes anything of theirs.

        A load calls it too, once it has written, for the ids that it takes a ZCH row from. Local. A
        copy of the table has no hooks.
        """
        handle = RemovableHandle(self._change_hooks)
        self._change_hooks[handle.id] = fn
        return handle

    def owns(self, ids: torch.Tensor) -> torch.Tensor:
        """Whether each id belongs on this rank, whether or not it has a row yet. Local."""
        return torch.from_numpy(self._owned(inputs.flat_ids(ids))).view(ids.shape).to(ids.device)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_change_hooks": OrderedDict(), "_checked_ddp": None}

    @property
    @abstractmethod
    def _dtype(self) -> torch.dtype: ...

    @abstractmethod
    def _read(self, ids: Ints, *, initial: bool) -> torch.Tensor:
        """The rows of distinct ids of this rank. An unknown id has its `initial` row, or zeros."""

    @abstractmethod
    def _propose(self, ids: Ints, counts: Ints) -> Any:
        """The part of a training lookup that may refuse. It changes nothing."""

    @abstractmethod
    def _commit(self, proposal: Any) -> torch.Tensor:
        """The rest, once no rank has refused. Returns the rows."""

    @abstractmethod
    def _expect_recompute(self, node: Any, proposal: Any) -> None:
        """Learns that the backward of `node`, a reentrant checkpoint, will repeat a lookup."""

    @abstractmethod
    def _leaf(self) -> torch.Tensor:
        """What autograd sees as the source of the rows."""

    @abstractmethod
    def _backward(self, proposal: Any, route: Route, gradient: torch.Tensor) -> torch.Tensor | None:
        """Takes the gradient of the rows that this rank asked for, and returns that of the leaf."""

    @abstractmethod
    def _keep_shard(self, router: Router) -> None:
        """Drops all but this rank's buckets."""

    def _prepare_shard(self, router: Router, name: str) -> None:
        """Raises now if `_keep_shard` would fail or lose something, while no table has changed."""

    def _announce(self, ids: Ints, slots: Ints | None, evicted: Ints) -> None:
        if self._change_hooks and len(ids):
            rows = None if slots is None else torch.from_numpy(slots)
            change = RowChange(torch.from_numpy(ids), rows, torch.from_numpy(evicted))
            for hook in list(self._change_hooks.values()):
                hook(change)

    def _initial_rows(self, ids: Ints) -> Floats:
        return initial_rows(ids, self.seed, self.embedding_dim, self.init_range)

    def _owners(self, router: Router, ids: Ints) -> Ints:
        return router.owners(buckets_of(ids, self.seed, self.num_buckets), self.num_buckets)

    def _owned(self, ids: Ints) -> np.ndarray:
        if self._router is None:
            return np.ones(len(ids), np.bool_)
        return self._owners(self._router, ids) == self._router.index

    def _embed(self, ids: torch.Tensor) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._embed)(ids)
        rows, places = self._look_up(ids)
        return rows.index_select(0, places).view(*ids.shape, self.embedding_dim)

    def _checking(self) -> AbstractContextManager[None]:
        """For checks of a lookup's input, whose failure the other ranks must not wait out."""
        # After a reservation, the others are past the exchange that could tell them.
        return self._router.checking() if self._router and not self._reserved else nullcontext()

    def _trains(self) -> bool:
        """Whether a backward may follow a lookup now, which alone is a reason to give out rows."""
        return self.training and (torch.is_grad_enabled() or enclosing_function() is not None)

    def _check_input(self, ids: torch.Tensor, *_: Any, **__: Any) -> object:
        """Raises what `forward` would for arguments that are malformed."""
        return inputs.flat_ids(ids)

    def _look_up(self, ids: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The rows of the distinct ids, and the place of each id among them."""
        if self._trains():
            reserved = self._reserved
            # A forward hook may have put other ids in place of those that were reserved for.
            lookup = reserved if reserved and reserved.input is ids else self._accept(ids)
            rows = _TrainingLookup.apply(self._leaf(), self, lookup)
            if not torch.is_grad_enabled():
                self._expect_recompute(enclosing_function(), lookup.proposal)
            places = lookup.places
        else:
            route, places = self._route(ids)
            with route.together():
                rows = self._read(route.ids, initial=self.training)
            rows = route.to_askers(rows)
        return rows.to(ids.device), torch.from_numpy(places).to(ids.device)

    def _accept(self, ids: torch.Tensor) -> _Lookup:
        route, places = self._route(ids)
        with route.together(), interrupts.deferred():
            if self._routes_in_backward:
                route.expect_backward_on(ids.device)
            return _Lookup(ids, route, places, self._propose(route.ids, route.counts))

    @contextmanager
    def _room_for(self, batches: list[torch.Tensor]) -> Iterator[None]:
        """Raises now if training lookups of these ids would be refused within the block."""
        if len(batches) == 1:
            self._reserved = self._accept(batches[0])
        else:  # The first lookup would outdate the proposals for the others.
            self._accept(torch.cat([ids.flatten().to(batches[0].device) for ids in batches]))
        try:
            yield
        finally:
            self._reserved = None

    def _route(self, ids: torch.Tensor) -> tuple[Route, Ints]:
        with self._checking():
            flat = inputs.flat_ids(ids)
        self._check_ddp()
        distinct, places = np.unique(flat, return_inverse=True)
        counts = np.bincount(places, minlength=len(distinct))
        if self._router is None:
            return Route(distinct, counts), places
        tag = 3 * self._number + self.training + self._trains()
        owners = self._owners(self._router, distinct)
        return ShardedRoute(self._router, distinct, counts, owners, tag), places

    def _check_ddp(self) -> None:
        ddp = DistributedDataParallel._get_active_ddp_module()
        if ddp is None or (self._checked_ddp and self._checked_ddp() is ddp):
            return
        name = next((name for name, module in ddp.module.named_modules() if module is self), None)
        own = {key for key, _ in self.named_buffers(name or "")}
        if name is not None and not (self.is_sharded and own <= ddp.parameters_to_ignore):
            raise TorchDeltaError(
                f"Table {name!r} is keyed by raw id, so DDP cannot keep copies of it alike. Call "
                "td.shard(model) on the very module that DDP wraps, before DDP and the optimizer "
                "are built."
            )
        self._checked_ddp = weakref.ref(ddp)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        # Buffers are bookkeeping for numpy: `.to()` must neither move nor round them.
        buffers = dict(self._buffers)
        self._buffers.clear()
        try:
            return super()._apply(fn, recurse)
        finally:
            self._buffers.update(buffers)


class _TrainingLookup(torch.autograd.Function):
    """Its rows go to the ids' device in here, since that decides which thread runs its backward."""

    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, table: KeyedTable, lookup: _Lookup) -> Any:
        ctx.lookup = table, lookup.route, lookup.proposal
        with interrupts.deferred():
            rows = table._commit(lookup.proposal)
        return lookup.route.to_askers(rows).to(lookup.input.device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        table, route, proposal = ctx.lookup
        return table._backward(proposal, route, gradient), None, None
