"""The adapters for TorchRec's zero-collision tables, which pair a table with a map of raw ids."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle
from torchrec.distributed.mc_embedding_modules import BaseShardedManagedCollisionEmbeddingCollection
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from torchdelta.tables.base import OnChange, SlotTable, Table
from torchdelta.torchrec.slot_order import RAW_IDS, VACANT, SlotOrder
from torchdelta.torchrec.tables import CollectionTable, ShardedTable, UnshardedTable
from torchdelta.writes import announced_writes

# What an exact resume needs and TorchRec's state dict lacks, with the values before any step.
_COUNTERS = {
    "_current_iter": -1,
    "_last_eviction_iter": -1,
    "_input_history_buffer_size": -1,
    "_current_history_buffer_offset": 0,
}


def tables_in(module: Any) -> Iterator[tuple[str, Table]]:
    if isinstance(module, BaseManagedCollisionEmbeddingCollection):
        tables = _UnshardedCollisions.within(module._embedding_module)
    elif isinstance(module, BaseShardedManagedCollisionEmbeddingCollection):
        tables = _ShardedCollisions.within(module._embedding_module)
    else:
        return
    for table in tables:
        table.pair_with(module)
        yield table.path, table


class CollisionTable(CollectionTable, SlotTable):
    """A collection's table together with its map of raw ids."""

    def pair_with(self, owner: Any) -> None:
        """Finds its map in `owner`, the collection that has both."""
        mapper = owner._managed_collision_collection._managed_collision_modules[self.short_name]
        if not isinstance(mapper, MCHManagedCollisionModule):
            raise ValueError(
                f"Table {self.short_name!r} uses {type(mapper).__name__}, whose state is not "
                "known here. Use MCHManagedCollisionModule, or a `td.ZchEmbedding`."
            )
        self.owner, self.path = owner, f"_embedding_module.{self.path}"
        self._mapper: Any = mapper

    @property
    def _order(self) -> SlotOrder:
        return SlotOrder.of(self._mapper)

    @property
    def row_cuts(self) -> list[int]:
        if not self.layout.span:
            return [0]
        shards = self.owner._embedding_module.module_sharding_plan[self.short_name].sharding_spec
        return sorted(int(shard.shard_offsets[0]) for shard in shards.shards)

    def settings(self, *, for_serving: bool) -> dict[str, Any]:
        return {"row_cuts": self.row_cuts}

    def misfits(self, stored: Mapping[str, Any], *, for_serving: bool) -> Iterator[str]:
        then, now = stored.get("row_cuts", [0]), self.row_cuts
        if now not in (then, [0]):
            yield (
                f"had {len(then)} shards and now has {len(now)} others. TorchRec picks an id's "
                "shard by their number, so its rows fit only the same shards, or one"
            )

    def refresh(self) -> None:
        super().refresh()
        self._order.refresh()

    def row_tensors(self) -> dict[str, torch.Tensor]:
        return {**super().row_tensors(), **self._order.columns}

    def stand_ins(self) -> dict[str, torch.Tensor]:
        folder = f"_managed_collision_collection._managed_collision_modules.{self.short_name}"
        columns = {f"{folder}.{name}": column for name, column in self._order.columns.items()}
        return {**super().stand_ins(), **columns}

    def sorted_keys(self) -> list[str]:
        """Those that TorchRec keeps sorted by the first, apart for each of `row_cuts`."""
        return [key for key in self.stand_ins() if "._mch_" in key]

    def on_change(self, hook: OnChange, undo: ExitStack) -> None:
        super().on_change(hook, undo)
        undo.enter_context(self._order.on_change(hook))

    def owners(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        ids = self._order.columns[RAW_IDS][rows].cpu()
        return ids, ids != VACANT

    def rows_of(self, ids: torch.Tensor) -> torch.Tensor:
        return self._order.slots_of(ids)

    def rows_loaded(self, rows: torch.Tensor | None) -> None:
        self._order.write_back()

    def hidden_state(self) -> dict[str, Any]:
        """What this rank needs to resume, and the state dict lacks."""
        mapper, used = self._mapper, self._mapper._current_history_buffer_offset
        history = {name: buffer[:used] for name, buffer in self._history().items()}
        return {**{name: getattr(mapper, name) for name in _COUNTERS}, "history": history}

    def load_hidden_state(self, state: Mapping[str, Any] | None) -> None:
        """None starts it afresh."""
        mapper = self._mapper
        for name, initial in _COUNTERS.items():
            setattr(mapper, name, state[name] if state else initial)
        mapper._evicted = False
        for name, used in state["history"].items() if state else ():
            buffer = used.new_zeros(mapper._input_history_buffer_size, device=mapper.device)
            buffer[: len(used)] = used
            if name == "accumulator":
                mapper._history_accumulator = buffer
            else:
                mapper.register_buffer(f"_history_{name}", buffer, persistent=False)
                mapper._history_metadata[name] = buffer

    def _history(self) -> dict[str, torch.Tensor]:
        if self._mapper._input_history_buffer_size == -1:
            return {}
        return {"accumulator": self._mapper._history_accumulator, **self._mapper._history_metadata}


class _UnshardedCollisions(CollisionTable, UnshardedTable):
    pass


class _ShardedCollisions(CollisionTable, ShardedTable):
    def on_change(self, hook: OnChange, undo: ExitStack) -> None:
        super().on_change(hook, undo)
        if not isinstance(self.owner._evict, _Evictor):
            self.owner._evict = _Evictor(self.owner)
        hooks = self.owner._evict.hooks
        handle = undo.enter_context(RemovableHandle(hooks))
        hooks[handle.id] = self.short_name, hook, self.kernel_tensors()


class _Evictor:
    """Takes the place of a collection's `_evict`, which has no hook, and names the rows first."""

    def __init__(self, owner: Any) -> None:
        self.hooks: OrderedDict[int, tuple[str, OnChange, list[torch.Tensor]]] = OrderedDict()
        self._owner = weakref.ref(owner)

    @torch.compiler.disable
    def __call__(self, evicted: dict[str, torch.Tensor | None]) -> None:
        owner: Any = self._owner()
        written: list[torch.Tensor] = []
        for table, hook, tensors in list(self.hooks.values()):
            if (rows := evicted.get(table)) is not None:
                hook(rows.to("cpu", torch.int64).numpy())
                written += tensors
        # It then writes through `.data`. Otherwise all of the kernel's tables would seem edited.
        allowed = owner._allow_in_place_embed_weight_update
        owner._allow_in_place_embed_weight_update = True
        try:
            with announced_writes(*written):
                type(owner)._evict(owner, evicted)
        finally:
            owner._allow_in_place_embed_weight_update = allowed
