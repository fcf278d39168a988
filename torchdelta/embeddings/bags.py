"""Pooling a keyed table's rows into bags, as `nn.EmbeddingBag` does."""

from __future__ import annotations

import numpy as np
import torch
from torch.nn import functional

from torchdelta.arguments import one_of
from torchdelta.arrays import Ints
from torchdelta.embeddings.base import KeyedTable
from torchdelta.embeddings.inputs import flat_ids


class Bags(KeyedTable):
    """Goes before the kind of table among a class's bases."""

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Collective if sharded. A lookup that is refused raises, and changes nothing."""
        return self._pool(input, offsets, per_sample_weights)

    def _set_pooling(self, mode: str, include_last_offset: bool) -> None:
        self.mode = one_of("mode", mode, "sum", "mean", "max")
        self.include_last_offset = include_last_offset

    def _pool(
        self, ids: torch.Tensor, offsets: torch.Tensor | None, weights: torch.Tensor | None
    ) -> torch.Tensor:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._pool)(ids, offsets, weights)
        with self._checking():
            edges = self._check_input(ids, offsets, weights)
        rows, places = self._look_up(ids)
        return functional.embedding_bag(
            places,
            rows,
            torch.from_numpy(edges).to(rows.device),
            mode=self.mode,
            per_sample_weights=None if weights is None else weights.flatten(),
            include_last_offset=True,
        )

    def _check_input(
        self,
        ids: torch.Tensor,
        offsets: torch.Tensor | None = None,
        weights: torch.Tensor | None = None,
    ) -> Ints:
        """Returns where each bag starts in the flattened ids, and where the last one ends."""
        flat_ids(ids)  # Its errors come before those of the offsets.
        if weights is not None and self.mode != "sum":
            raise ValueError(
                f"per_sample_weights need mode='sum', and this table has {self.mode!r}."
            )
        if weights is not None and (weights.shape != ids.shape or weights.dtype != self._dtype):
            raise ValueError(
                f"per_sample_weights must be {self._dtype} in the ids' shape {tuple(ids.shape)}, "
                f"not {weights.dtype} in {tuple(weights.shape)}."
            )
        if ids.dim() == 2 and offsets is None:
            return np.arange(len(ids) + 1, dtype=np.int64) * ids.shape[1]
        if ids.dim() != 1 or offsets is None or offsets.dim() != 1:
            raise ValueError("Bags are 2-D ids without offsets, or 1-D ids with 1-D offsets.")
        edges = flat_ids(offsets, "offsets")
        if not self.include_last_offset:
            edges = np.append(edges, len(ids))
        if not len(edges) or edges[0] != 0 or edges[-1] != len(ids) or (np.diff(edges) < 0).any():
            last = "end at" if self.include_last_offset else "not exceed"
            raise ValueError(
                f"offsets must start at 0, never fall, and {last} the number of ids, {len(ids):,}."
            )
        return edges
