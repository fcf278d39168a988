"""Copying rows out of the live model. This is the stall."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from torchdelta.errors import CheckpointError
from torchdelta.snapshot.drafts import WriteRequest
from torchdelta.snapshot.shares import WriteItem, total_bytes
from torchdelta.snapshot.state import TensorEntry
from torchdelta.storage import tagged
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.chain import STATE_ENTRY
from torchdelta.storage.manifest import ChunkMetadata
from torchdelta.storage.parallel import in_parallel, threads_to_copy
from torchdelta.storage.tensors import Spec, checked_spec
from torchdelta.writes import account_for


class _Copy(NamedTuple):
    source: torch.Tensor
    ids: torch.Tensor | None
    target: torch.Tensor

    def run(self) -> None:
        source, ids, target = self
        if ids is None:
            target.copy_(source)
        elif source.is_cpu:
            torch.index_select(source, 0, ids, out=target)
        else:
            target.copy_(source.index_select(0, ids.to(source.device)))


def gather(label: str, units: Sequence[WriteItem], buffer: StagingBuffer | None) -> WriteRequest:
    """Without an buffer, whole blocks stay views of the live tensors."""
    entries: dict[str, torch.Tensor] = {}
    pieces, copies = [], list[_Copy]()
    for index, unit in enumerate(units):
        ids_entry = ids = span = None
        if unit.ids is not None:
            ids_entry, ids = f"ids/{index}", torch.from_numpy(unit.ids[unit.start : unit.stop])
            entries[ids_entry] = ids
            span = None if unit.replicated else (int(ids[0]), int(ids[-1]))
        for name, (tensor, corner) in unit.shards.items():
            if ids is not None:
                assert buffer is not None
                values = buffer.allocate((len(ids), *tensor.shape[1:]), tensor.dtype)
                copies.append(_Copy(tensor, ids - corner[0] if corner[0] else ids, values))
                offset = (0, *corner[1:])
            else:
                values = tensor[unit.start : unit.stop] if corner else tensor
                offset = corner and (corner[0] + unit.start, *corner[1:])
                if buffer is not None:
                    copies.append(_Copy(values, None, buffer.allocate(values.shape, values.dtype)))
                    values = copies[-1].target
                else:
                    account_for([values])
            entry = f"{name}@{index}" if name in entries else None
            pieces.append(ChunkMetadata(name, offset, tuple(values.shape), ids_entry, entry, span))
            entries[pieces[-1].key] = values
    # An accelerator's copies must stay on this thread's stream.
    nbytes = total_bytes(units) if all(copy.source.is_cpu for copy in copies) else 0
    in_parallel(_Copy.run, copies, threads_to_copy(nbytes))
    return WriteRequest(label, entries, tuple(pieces))


def gather_state(state: Mapping[str, Any], common: Mapping[str, TensorEntry]) -> WriteRequest:
    """One rank's state, with a copy of each tensor that is not among the `common` ones."""
    names = {id(entry.handle): name for name, entry in common.items()}
    entries: dict[str, torch.Tensor] = {}
    seen = []  # Kept alive, or a temporary's id could come round again.

    def keep(tensor: torch.Tensor) -> str:
        if id(tensor) not in names:
            checked_spec(*Spec.of(tensor))
            seen.append(tensor)
            names[id(tensor)] = name = f"own/{len(entries)}"
            entries[name] = tensor.detach().to("cpu", copy=True)
        return names[id(tensor)]

    encoded = {part: tagged.encode(value, keep, part, names) for part, value in state.items()}
    text = bytearray(json.dumps(encoded, separators=(",", ":")).encode())
    if len(text) > tagged.MAX_BYTES:
        raise CheckpointError(
            f"the state that is not tensors has {len(text):,} bytes, and the limit is "
            f"{tagged.MAX_BYTES:,}. Keep long lists as tensors or numpy arrays."
        )
    entries[STATE_ENTRY] = torch.frombuffer(text, dtype=torch.uint8)
    return WriteRequest("state", entries, is_state=True)
