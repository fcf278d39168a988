"""The value that each dirty row had before it joined one consumer's dirty set."""

from __future__ import annotations

import numpy as np
import torch

from torchdelta.arrays import Ints, sorted_unique


class FirstValues:
    def __init__(self, rows: int) -> None:
        self._known = np.zeros(rows, np.bool_)
        self._ids: list[Ints] = []
        self._values: list[torch.Tensor] = []

    def record(self, weight: torch.Tensor, ids: Ints | None) -> None:
        """Copies the rows that are new to the set; call it before they change."""
        fresh = np.flatnonzero(~self._known) if ids is None else ids[~self._known[ids]]
        if len(fresh):
            fresh = sorted_unique([fresh])
            self._known[fresh] = True
            self._ids.append(fresh)
            self._values.append(
                weight.detach()[torch.from_numpy(fresh).to(weight.device)].flatten(1)
            )

    def read(self, weight: torch.Tensor) -> torch.Tensor:
        """The first values, in the order of their ids."""
        if not self._ids:
            return weight.new_empty(0, weight.shape[1:].numel())
        _, first = np.unique(np.concatenate(self._ids), return_index=True)
        values = torch.cat(self._values)
        return values[torch.from_numpy(first).to(values.device)]

    def clear(self) -> None:
        for ids in self._ids:
            self._known[ids] = False
        self._ids, self._values = [], []

    def roll_back(self, ids: Ints | None, values: torch.Tensor) -> None:
        ids = np.arange(len(values)) if ids is None else ids
        self._known[ids] = True
        # In front, because these are older than any recorded since.
        self._ids.insert(0, ids)
        self._values.insert(0, values)
