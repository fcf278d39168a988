"""The adapters for TorchRec's zero-collision tables, which pair a table with a map of raw ids."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle
from torchrec.distributed.mc_embedding_modules import BaseShardedManagedCollisionEmbeddingCollection
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.modules.mc_modules import MCHManagedCollisionModule

from torchdelta.tables.base import Handles, OnChange, Order, Removable, SlotTable, Table
from torchdelta.torchrec.slot_order import RAW_IDS, VACANT, SlotOrder
from torchdelta.torchrec.tables import CollectionAdapter, ShardedAdapter
from torchdelta.writes import announced_writes

# What an exact resume needs and TorchRec's state dict lacks, with the values before any step.
_COUNTERS = {
    "_current_iter": -1,
    "_last_eviction_iter": -1,
    "_input_history_buffer_size": -1,
    "_current_history_buffer_offset": 0,
}


class _Mapped(SlotTable):
    """What both adapters add to that of the table itself."""

    owner: Any  # The collection that has both parts.
    _mapper: Any

    @classmethod
    def within(cls, module: Any) -> Iterator[Table]:
        mappers = module._managed_collision_collection._managed_collision_modules
        for table in super().within(module._embedding_module):
            assert isinstance(table, _Mapped)
            if not isinstance(mapper := mappers[table.short_name], MCHManagedCollisionModule):
                raise ValueError(
                    f"Table {table.short_name!r} uses {type(mapper).__name__}, whose state is not "
                    "known here. Use MCHManagedCollisionModule, or a `td.ZchEmbedding`."
                )
            table.owner, table._mapper = module, mapper
            table.path = f"_embedding_module.{table.path}"
            yield table

    @property
    def _order(self) -> SlotOrder:
        return SlotOrder.of(self._mapper)

    @property
    def _row_cuts(self) -> list[int]:
        if not self.is_sharded:
            return [0]
        shards = self.owner._embedding_module.module_sharding_plan[self.short_name].sharding_spec
        return sorted(int(shard.shard_offsets[0]) for shard in shards.shards)

    def layout(self, *, for_serving: bool) -> dict[str, Any]:
        return {"row_cuts": self._row_cuts}

    def layout_faults(self, stored: Mapping[str, Any], *, for_serving: bool) -> Iterator[str]:
        then, now = stored.get("row_cuts", [0]), self._row_cuts
        if now not in (then, [0]):
            yield (
                f"had {len(then)} shards and now has {len(now)} others. TorchRec picks an id's "
                "shard by their number, so its rows fit only the same shards, or one"
            )

    def refresh(self) -> None:
        self._order.refresh()

    def row_tensors(self) -> dict[str, torch.Tensor]:
        return {**super().row_tensors(), **self._order.columns}

    def stand_ins(self) -> dict[str, torch.Tensor]:
        folder = f"_managed_collision_collection._managed_collision_modules.{self.short_name}"
        columns = {f"{folder}.{name}": column for name, column in self._order.columns.items()}
        return {**super().stand_ins(), **columns}

    def order(self) -> Order:
        return Order([key for key in self.stand_ins() if "._mch_" in key], self._row_cuts)

    def on_change(self, hook: OnChange) -> Removable:
        return Handles([super().on_change(hook), self._order.on_change(hook)])

    def owners(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        ids = self._order.columns[RAW_IDS][rows].cpu()
        return ids, ids != VACANT

    def rows_of(self, ids: torch.Tensor) -> torch.Tensor:
        return self._order.slots_of(ids)

    def rows_loaded(self, rows: torch.Tensor | None) -> None:
        self._order.write_back()

    def hidden_state(self) -> dict[str, Any]:
        mapper, used = self._mapper, self._mapper._current_history_buffer_offset
        history = {name: buffer[:used] for name, buffer in self._history().items()}
        return {**{name: getattr(mapper, name) for name in _COUNTERS}, "history": history}

    def load_hidden_state(self, state: Mapping[str, Any] | None) -> None:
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


class CollisionAdapter(_Mapped, CollectionAdapter):
    @classmethod
    def adapts(cls, module: nn.Module) -> bool:
        return isinstance(module, BaseManagedCollisionEmbeddingCollection)


class ShardedCollisionAdapter(_Mapped, ShardedAdapter):
    @classmethod
    def adapts(cls, module: nn.Module) -> bool:
        return isinstance(module, BaseShardedManagedCollisionEmbeddingCollection)

    def on_change(self, hook: OnChange) -> Removable:
        if not isinstance(self.owner._evict, _Evictor):
            self.owner._evict = _Evictor(self.owner)
        hooks = self.owner._evict.hooks
        handle = RemovableHandle(hooks)
        hooks[handle.id] = self.short_name, hook, self.kernel_tensors()
        return Handles([super().on_change(hook), handle])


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
