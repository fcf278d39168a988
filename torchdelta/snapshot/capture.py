"""A rank's state as it is at one boundary, for a version that is staged then or later."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from functools import cached_property
from typing import Any

import torch

from torchdelta.config import CONFIG
from torchdelta.memory import spare_bytes
from torchdelta.snapshot.gather import Gather
from torchdelta.snapshot.own_state import OwnState
from torchdelta.snapshot.partition import WriteItem
from torchdelta.snapshot.state import FlatState, TensorEntry
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.tensors import Shard
from torchdelta.tracking.base import Delta


class Capture:
    """Building it takes the rank's own `state`, unless that is None. `freeze` keeps the rest.

    Attributes:
        is_frozen: Whether training may go on before the version is planned and staged.
    """

    def __init__(
        self, live: FlatState, delta: Delta, state: Mapping[str, Any] | None, gather: Gather
    ) -> None:
        self.delta, self.gather, self.is_frozen = delta, gather, False
        self.tables, self.rules, self._live = live.tables, live.encoded_rules(), live.entries
        self.state = None if state is None else OwnState(state, live.entries)
        self._frozen: dict[int, torch.Tensor] = {}  # By the `id` of the live tensor.

    def freeze(self, buffer: StagingBuffer, ranks: int) -> None:
        """Guards the tables whose dirty rows are known. If that is all, it copies the rest."""
        known, most_bytes = self.delta.known_tables(), spare_bytes(ranks)
        is_guarded, dense = True, list[torch.Tensor]()
        for entry in self._live.values():
            if not entry.tables:
                dense += [shard.tensor for shard in entry.shards]
            elif entry.records or not known.issuperset(entry.tables):
                is_guarded = False
            else:
                for tensor, _ in entry.shards:
                    if (clone := self.gather.guard(tensor, most_bytes)) is None:
                        is_guarded = False
                    else:
                        self._frozen[id(tensor)] = clone
        nbytes = sum(tensor.nbytes for tensor in dense)
        if is_guarded and self.tables and nbytes <= CONFIG.dense_bytes:
            buffer.reset(nbytes, len(dense))
            for tensor in dense:
                self._frozen[id(tensor)] = buffer.allocate(tensor.shape, tensor.dtype).copy_(tensor)
            self.is_frozen = True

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
                self.state.add_tensor(name, entry.shards[0].tensor)
        if rules:
            self.state.add("rules", rules)

    def release(self) -> None:
        """Lets go of what it has, so that the next boundary need not."""
        vars(self).pop("entries", None)
        self._live, self._frozen, self.state = {}, {}, None

    def thawed(self, items: Sequence[WriteItem]) -> list[WriteItem]:
        """The same rows of the live tensors."""
        tensors = (shard.tensor for entry in self._live.values() for shard in entry.shards)
        live = {id(self._frozen[id(each)]): each for each in tensors if id(each) in self._frozen}
        return [
            item._replace(shards={name: _swapped(s, live) for name, s in item.shards.items()})
            for item in items
        ]


def _swapped(shard: Shard, others: Mapping[int, torch.Tensor]) -> Shard:
    return Shard(others.get(id(shard.tensor), shard.tensor), shard.corner)
