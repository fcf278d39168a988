"""A managed collision map in the order of its slots.

TorchRec sorts the map by raw id, so one new id moves nearly every entry. By slot, it moves one.
"""

from __future__ import annotations

import weakref
from collections import OrderedDict
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from torchdelta.tables.base import OnChange
from torchdelta.tracking.versions import TensorVersion
from torchdelta.writes import announced_writes

RAW_IDS, SLOTS = "_mch_sorted_raw_ids", "_mch_remapped_ids_mapping"
VACANT = torch.iinfo(torch.int64).max

_KNOWN: weakref.WeakKeyDictionary[nn.Module, SlotOrder] = weakref.WeakKeyDictionary()


class SlotOrder:
    """`columns` is a copy of the map's buffers, by name, as they were at the last `refresh`."""

    @classmethod
    def of(cls, mapper: nn.Module) -> SlotOrder:
        if mapper not in _KNOWN:
            _KNOWN[mapper] = cls(mapper)
        return _KNOWN[mapper]

    def __init__(self, mapper: Any) -> None:
        self._mapper = weakref.proxy(mapper)
        self._names = [RAW_IDS, SLOTS, *(f"_mch_{name}" for name in mapper._mch_metadata)]
        self._hooks: OrderedDict[int, OnChange] = OrderedDict()
        with torch.inference_mode(False):
            self.columns, self._seen = self._by_slot(), self._versions()

    def on_change(self, hook: OnChange) -> RemovableHandle:
        handle = RemovableHandle(self._hooks)
        self._hooks[handle.id] = hook
        return handle

    def refresh(self) -> None:
        """Names the slots that differ to the hooks, and then copies them."""
        if self._seen == (versions := self._versions()):
            return
        now, self._seen = self._by_slot(), versions
        differs = torch.stack([now[name] != self.columns[name] for name in self._names])
        slots = differs.any(dim=0).nonzero().flatten()
        for hook in list(self._hooks.values()):
            hook(slots.cpu().numpy())
        with announced_writes(*self.columns.values()):
            for name, column in self.columns.items():
                column[slots] = now[name][slots]

    def write_back(self) -> None:
        # Stable, because the vacant slots are given out in their order.
        order = self.columns[RAW_IDS].argsort(stable=True)
        for name, column in self.columns.items():
            getattr(self._mapper, name).copy_(column[order])
        self._seen = self._versions()

    def slots_of(self, ids: torch.Tensor) -> torch.Tensor:
        """The local slot of each raw id, or -1."""
        known, slots = (getattr(self._mapper, name) for name in (RAW_IDS, SLOTS))
        ids = ids.to(known.device)
        places = torch.searchsorted(known[:-1], ids)
        is_held = (known[places] == ids) & (ids != VACANT)
        return (slots[places] - self._mapper._output_global_offset).where(is_held, -1).cpu()

    def _by_slot(self) -> dict[str, torch.Tensor]:
        buffers = {name: getattr(self._mapper, name) for name in self._names}
        slots = buffers[SLOTS] - self._mapper._output_global_offset
        return {name: torch.empty_like(b).index_copy_(0, slots, b) for name, b in buffers.items()}

    def _versions(self) -> list[TensorVersion]:
        return [TensorVersion.of(getattr(self._mapper, name)) for name in self._names]
