"""A rank's state as it is at one boundary, for a version that is staged then or later."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import nn

from torchdelta.devices import devices_of, in_use
from torchdelta.memory import spare_bytes
from torchdelta.snapshot.budget import Budget
from torchdelta.snapshot.gather import Gather
from torchdelta.snapshot.own_state import OwnState
from torchdelta.snapshot.partition import WriteItem
from torchdelta.snapshot.state import FlatState, TensorEntry
from torchdelta.snapshot.watching import Watchlist
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.manifest import is_of_model
from torchdelta.storage.tensors import Shard
from torchdelta.tracking.base import Delta
from torchdelta.tracking.versions import TensorVersion
from torchdelta.writes import WriteDetector


class Capture:
    """Building it takes the rank's own `state`, unless that is None. `freeze` keeps the rest.

    Attributes:
        gather: Guards the tensors whose dirty rows are known, and makes the copies after the plan.
        room: The bytes that those may take.
        copies: The `id` of each tensor that is a copy already, once it is `settle`d.
        frozen_versions: Of the large parameters that need no gradient, by name.
        unchanged: Those of them that nothing has written to since the head.
        is_frozen: Whether training may go on before the version is planned and staged.
    """

    def __init__(
        self,
        live: FlatState,
        delta: Delta,
        state: Mapping[str, Any] | None,
        budget: Budget,
        new_gather: Callable[[StagingBuffer], Gather],
    ) -> None:
        self.delta, self.tables, self.rules = delta, live.tables, live.encoded_rules()
        self.state = None if state is None else OwnState(state, live.entries)
        self.gather, self._copying = new_gather(budget.rows), new_gather(budget.whole)
        self.room, self.copies, self.is_frozen = 0, set[int](), False
        self.frozen_versions: dict[str, TensorVersion] = {}
        self.unchanged: set[str] = set()
        self._budget, self._live, self._sources = budget, live.entries, live.sources
        self._frozen: dict[int, torch.Tensor] = {}  # By the `id` of the live tensor.
        self._unproven: set[int] = set()  # The same, for those that must get no guard.
        self._guarded: set[WriteDetector] = set()
        self._spare = 0
        if in_use():
            shards = (shard.tensor for entry in live.entries.values() for shard in entry.shards)
            budget.pin_for(
                devices_of([*shards, *(self.state.large.values() if self.state else ())])
            )

    def watch(self, watchlist: Watchlist, earlier: Mapping[str, TensorVersion]) -> None:
        """Has `watchlist` follow what no tracker does. `earlier` are the head's frozen versions."""
        watchlist.clear()
        for name, source in self._sources.items():
            version, entry = watchlist.watch(source), self._live[name]
            if not watchlist.is_proven(version):
                self._unproven.add(id(entry.handle))
            if version and is_of_model(name) and entry.dirty_sets and not source.requires_grad:
                self.frozen_versions[name] = version
        self.unchanged = {n for n, now in self.frozen_versions.items() if now == earlier.get(n)}
        for name, entry in self._live.items() if self.unchanged else ():
            if name not in self.unchanged:  # Nothing is known of a moment.
                self.unchanged.difference_update(entry.dirty_sets)
        watchlist.idle = {self.frozen_versions[name].detector for name in self.unchanged}
        for tensor in self.state.large.values() if self.state else ():
            # A flagged tensor cannot be resized in place, as a buffer or a list of samples may be.
            version = watchlist.watch(tensor) if isinstance(tensor, nn.Parameter) else None
            if not watchlist.is_proven(version):
                self._unproven.add(id(tensor))

    def freeze(self, ranks: int) -> None:
        """Guards the tensors whose dirty rows are known, and begins to copy all others.

        Where a guard is not safe, or the copies would not fit, training must wait for the staging.
        """
        known, self._spare = self.delta.known_tables() | self.unchanged, spare_bytes(ranks)
        is_held, whole = False, list[torch.Tensor]()
        for _, entry in sorted(self._live.items()):  # As the files will have them.
            tensors = [shard.tensor for shard in entry.shards]
            # Rows are compared on their device, so that only those that differ leave it.
            if entry.records or (entry.dirty_sets and tensors and not tensors[0].is_cpu):
                is_held = True
            elif not (entry.dirty_sets and known.issuperset(entry.dirty_sets)):
                whole += tensors
            else:
                for tensor in tensors:
                    clone = self._guard(self.gather, tensor)
                    self._frozen[id(tensor)], is_held = clone, is_held or clone is tensor
        own = dict(self.state.large) if self.state else {}
        nbytes = sum(tensor.nbytes for tensor in (*whole, *own.values()))
        self.room = self._budget.measure(ranks)
        if nbytes > self.room:
            return
        self._spare -= max(0, nbytes - self._copying.buffer.held)
        self._copying.buffer.reset(nbytes, len(whole) + len(own))
        self.room, self.is_frozen = self.room - self._copying.buffer.held, not is_held
        for tensor in whole:
            self._frozen[id(tensor)] = copy = self._copy(tensor)
            self.copies.add(id(copy))
        for name, tensor in own.items():
            assert self.state is not None
            self.state.replace(name, self._copy(tensor))
        self._copying.copy_unguarded()
        self._copying.start()

    def settle(self) -> None:
        """Ends the copies that `freeze` began. Call it before `entries` are read."""
        try:
            self._copying.run()
        finally:
            self._copying.close()

    def close(self) -> None:
        """Gives the version up."""
        self._copying.close()
        self.gather.close()

    @cached_property
    def entries(self) -> dict[str, TensorEntry]:
        """With the frozen tensors in place of the live ones."""
        return {
            name: entry._replace(shards=tuple(_swapped(s, self._frozen) for s in entry.shards))
            for name, entry in self._live.items()
        }

    def complete_state(self, common: Container[str], rules: Mapping[str, Any]) -> None:
        """Adds what only the plan can tell: the entries that are not `common`, and all `rules`."""
        if self.state is None:
            return
        for name, entry in self.entries.items():
            if name not in common:
                self.state.add_tensor(name, tensor := entry.shards[0].tensor)
                if name in self.state.large and id(tensor) in self.copies:
                    self.state.replace(name, tensor)
        if rules:
            self.state.add("rules", rules)

    def release(self) -> None:
        """Lets go of what it has, so that the next boundary need not."""
        vars(self).pop("entries", None)
        self._live, self._sources, self._frozen, self.state = {}, {}, {}, None

    def thawed(self, items: Sequence[WriteItem]) -> list[WriteItem]:
        """The same rows of the live tensors."""
        tensors = (shard.tensor for entry in self._live.values() for shard in entry.shards)
        live = {id(self._frozen[id(each)]): each for each in tensors if id(each) in self._frozen}
        return [
            item._replace(shards={name: _swapped(s, live) for name, s in item.shards.items()})
            for item in items
        ]

    def _guard(self, gather: Gather, tensor: torch.Tensor) -> torch.Tensor:
        """A clone, or else the tensor. An unknown writer may have to copy all that are guarded."""
        detector = WriteDetector.of(tensor)
        if id(tensor) in self._unproven or not detector.can_guard(tensor):
            return tensor
        nbytes = 0 if detector in self._guarded else tensor.untyped_storage().nbytes()
        if nbytes > self._spare:
            return tensor
        self._spare -= nbytes
        self._guarded.add(detector)
        return gather.guard(tensor, detector)

    def _copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._copying.copy(self._guard(self._copying, tensor), None)


def _swapped(shard: Shard, others: Mapping[int, torch.Tensor]) -> Shard:
    return Shard(others.get(id(shard.tensor), shard.tensor), shard.corner)
