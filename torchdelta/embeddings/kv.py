"""Tables that live in RocksDB, for more rows than fit in memory."""

from __future__ import annotations

import os
from typing import Any

import torch

from torchdelta.embeddings.bags import Bags
from torchdelta.embeddings.kv_table import KVTable


class KVEmbedding(KVTable):
    """`nn.Embedding` for any int64 ids, stored below `path` behind a cache of `cache_rows` rows.

    It has no parameters: each backward pass ends with one step of `optimizer` ("sgd",
    "rowwise_adagrad" or "adam") on the rows that it reached, unless their gradient is not finite.
    Under a GradScaler, set `scaler`. A new row is uniform within `init_range` of zero, drawn from
    its id and `seed`. Rows are not in `state_dict()`.

    Raises TorchDeltaError if the database is locked or was made with other settings. In a job of
    several ranks that comes from `td.shard`, or else from the first use.

    Examples:
        >>> table = td.KVEmbedding("runs/items", 32, optimizer="adam", lr=0.01)
        >>> table(torch.tensor([11, 12])).sum().backward()
        >>> table.read_records(torch.tensor([11])).shape
        torch.Size([1, 97])
        >>> table.close()
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Collective if sharded."""
        return self._embed(input)


class KVEmbeddingBag(Bags, KVTable):
    """A KVEmbedding that pools, with the `mode` and `include_last_offset` of `nn.EmbeddingBag`.

    Examples:
        >>> table = td.KVEmbeddingBag("runs/tags", 32, mode="mean")
        >>> table(torch.tensor([[5, 9], [5, 2**50]])).shape
        torch.Size([2, 32])
        >>> table.close()
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        self._set_pooling(mode, include_last_offset)
        super().__init__(path, embedding_dim, **options)
