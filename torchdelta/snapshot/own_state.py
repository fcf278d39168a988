"""What a rank stores for itself alone: its state dicts as JSON, and the tensors that it owns."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch

from torchdelta.config import CONFIG
from torchdelta.errors import CheckpointError
from torchdelta.snapshot.state import TensorEntry
from torchdelta.storage import tagged
from torchdelta.storage.chain import STATE_ENTRY
from torchdelta.storage.tensors import Spec, checked_spec


class OwnState:
    """A copy of `state`, in which the `entries` go by their names. Raises as `tagged.encode`.

    Its `large` tensors are still the program's own, until it is told what to `replace` them with.
    """

    def __init__(self, state: Mapping[str, Any], entries: Mapping[str, TensorEntry]) -> None:
        self._names = {id(entry.handle): name for name, entry in entries.items()}
        self._seen: list[torch.Tensor] = []  # Kept alive, or a temporary's id could come again.
        self._tensors: dict[str, torch.Tensor] = {}
        self._encoded: dict[str, Any] = {}
        self.large: dict[str, torch.Tensor] = {}
        for part, value in state.items():
            self.add(part, value)

    def add(self, part: str, value: Any) -> None:
        self._encoded[part] = tagged.encode(value, self._keep, part, self._names)

    def add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        """Also for one of the entries, if the ranks turn out not to have it in common."""
        if tensor.dim():
            checked_spec(*Spec.of(tensor))
        if tensor.nbytes >= CONFIG.watched_bytes:
            self.large[name] = self._tensors[name] = tensor
        else:
            self._tensors[name] = tensor.detach().to("cpu", copy=True)

    def replace(self, name: str, copy: torch.Tensor) -> None:
        del self.large[name]
        self._tensors[name] = copy

    def file_entries(self) -> dict[str, torch.Tensor]:
        text = bytearray(json.dumps(self._encoded, separators=(",", ":")).encode())
        if len(text) > CONFIG.state_bytes:
            raise CheckpointError(
                f"the state that is not tensors has {len(text):,} bytes, and the limit is "
                f"{CONFIG.state_bytes:,}. Keep long lists as tensors or numpy arrays."
            )
        return {**self._tensors, STATE_ENTRY: torch.frombuffer(text, dtype=torch.uint8)}

    def _keep(self, tensor: torch.Tensor) -> str:
        if (name := self._names.get(id(tensor))) is None:
            self._seen.append(tensor)
            self._names[id(tensor)] = name = f"own/{len(self._tensors)}"
            self.add_tensor(name, tensor)
        return name
