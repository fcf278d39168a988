"""Copying rows out of the live model. This is the stall."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchdelta.capture.shares import Unit
from torchdelta.storage import tagged
from torchdelta.storage.chain import STATE_ENTRY
from torchdelta.storage.manifest import Piece

_ALIGNMENT = 64
_HEADROOM = 1.25


class Draft(NamedTuple):
    """A file that is ready to be written."""

    label: str
    entries: dict[str, torch.Tensor]
    pieces: tuple[Piece, ...] = ()
    is_state: bool = False


class Arena:
    """One buffer for every capture: fresh memory would cost more in page faults than the copy."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8, device="cpu")
        self._used = 0

    def reset(self, units: Sequence[Unit]) -> None:
        """Makes room for `units`. What was gathered before must have been written."""
        needed = sum(unit.nbytes + _ALIGNMENT * len(unit.tensors) for unit in units)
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
    entries, pieces = {}, []
    for index, unit in enumerate(units):
        ids_entry = ids = None
        if unit.ids is not None:
            ids_entry, ids = f"ids/{index}", torch.from_numpy(unit.ids[unit.start : unit.stop])
            entries[ids_entry] = ids
        for name, tensor in unit.tensors.items():
            offset = [0] * tensor.dim()
            if ids is not None:
                assert arena is not None
                values = _select(tensor, ids, arena)
            else:
                values = tensor
                if tensor.dim():
                    values, offset[0] = tensor[unit.start : unit.stop], unit.start
                if arena is not None:
                    values = arena.allocate(values.shape, values.dtype).copy_(values)
            entries[name] = values
            pieces.append(Piece(name, tuple(offset), tuple(values.shape), ids_entry))
    return Draft(label, entries, tuple(pieces))


def gather_state(state: Mapping[str, Any], shared: Mapping[str, torch.Tensor]) -> Draft:
    """One rank's state, with a copy of each tensor that is not among the `shared` ones."""
    names = {id(tensor): name for name, tensor in shared.items()}
    entries: dict[str, torch.Tensor] = {}
    seen = []  # Kept alive, or a temporary's id could come round again.

    def keep(tensor: torch.Tensor) -> str:
        if id(tensor) not in names:
            seen.append(tensor)
            names[id(tensor)] = name = f"own/{len(entries)}"
            entries[name] = tensor.detach().to("cpu", copy=True)
        return names[id(tensor)]

    encoded = {part: tagged.encode(value, keep, part) for part, value in state.items()}
    text = bytearray(json.dumps(encoded, separators=(",", ":")).encode())
    entries[STATE_ENTRY] = torch.frombuffer(text, dtype=torch.uint8)
    return Draft("state", entries, is_state=True)


def _select(tensor: torch.Tensor, ids: torch.Tensor, arena: Arena) -> torch.Tensor:
    rows = arena.allocate((len(ids), *tensor.shape[1:]), tensor.dtype)
    if tensor.is_cpu:
        return torch.index_select(tensor, 0, ids, out=rows)
    return rows.copy_(tensor.index_select(0, ids.to(tensor.device)))
