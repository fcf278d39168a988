"""Copying rows out of the live model. This is the stall."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from torchdelta.capture.drafts import Draft
from torchdelta.capture.inventory import Entry
from torchdelta.capture.shares import Unit
from torchdelta.storage import tagged
from torchdelta.storage.chain import STATE_ENTRY
from torchdelta.storage.manifest import Piece

_ALIGNMENT = 64
_HEADROOM = 1.25


class Arena:
    """One buffer for every capture: fresh memory would cost more in page faults than the copy."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._used = 0

    def reset(self, units: Sequence[Unit]) -> None:
        """Makes room for `units`. What was gathered before must have been written."""
        needed = sum(unit.nbytes + _ALIGNMENT * len(unit.shards) for unit in units)
        if needed > len(self._buffer):
            with torch.inference_mode(False):
                self._buffer = self._buffer.new_empty(int(needed * _HEADROOM))
        self._used = 0

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        start, nbytes = self._used, torch.Size(shape).numel() * dtype.itemsize
        self._used += nbytes + -nbytes % _ALIGNMENT
        return self._buffer[start : start + nbytes].view(dtype).view(tuple(shape))


def gather(label: str, units: Sequence[Unit], arena: Arena | None) -> Draft:
    """Without an arena, whole blocks stay views of the live tensors."""
    entries: dict[str, torch.Tensor] = {}
    pieces = []
    for index, unit in enumerate(units):
        ids_entry = ids = span = None
        if unit.ids is not None:
            ids_entry, ids = f"ids/{index}", torch.from_numpy(unit.ids[unit.start : unit.stop])
            entries[ids_entry] = ids
            span = None if unit.replicated else (int(ids[0]), int(ids[-1]))
        for name, (tensor, corner) in unit.shards.items():
            if ids is not None:
                assert arena is not None
                values = _select(tensor, ids - corner[0] if corner[0] else ids, arena)
                offset = (0, *corner[1:])
            else:
                values = tensor[unit.start : unit.stop] if corner else tensor
                offset = corner and (corner[0] + unit.start, *corner[1:])
                if arena is not None:
                    values = arena.allocate(values.shape, values.dtype).copy_(values)
            entry = f"{name}@{index}" if name in entries else None
            pieces.append(Piece(name, offset, tuple(values.shape), ids_entry, entry, span))
            entries[pieces[-1].key] = values
    return Draft(label, entries, tuple(pieces))


def gather_state(state: Mapping[str, Any], common: Mapping[str, Entry]) -> Draft:
    """One rank's state, with a copy of each tensor that is not among the `common` ones."""
    names = {id(entry.handle): name for name, entry in common.items()}
    entries: dict[str, torch.Tensor] = {}
    seen = []  # Kept alive, or a temporary's id could come round again.

    def keep(tensor: torch.Tensor) -> str:
        if id(tensor) not in names:
            seen.append(tensor)
            names[id(tensor)] = name = f"own/{len(entries)}"
            entries[name] = tensor.detach().to("cpu", copy=True)
        return names[id(tensor)]

    encoded = {part: tagged.encode(value, keep, part, names) for part, value in state.items()}
    text = bytearray(json.dumps(encoded, separators=(",", ":")).encode())
    entries[STATE_ENTRY] = torch.frombuffer(text, dtype=torch.uint8)
    return Draft("state", entries, is_state=True)


def _select(tensor: torch.Tensor, ids: torch.Tensor, arena: Arena) -> torch.Tensor:
    rows = arena.allocate((len(ids), *tensor.shape[1:]), tensor.dtype)
    if tensor.is_cpu:
        return torch.index_select(tensor, 0, ids, out=rows)
    return rows.copy_(tensor.index_select(0, ids.to(tensor.device)))
