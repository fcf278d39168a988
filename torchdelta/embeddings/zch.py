"""Zero-collision hashing: tables of a fixed size in which two live ids never share a row."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from torchdelta.embeddings.bags import Bags
from torchdelta.embeddings.zch_table import ZchTable


class ZchEmbedding(ZchTable):
    """`nn.Embedding(sparse=True)` for any int64 ids, of which `num_embeddings` are live at a time.

    An id hashes to one of `num_buckets` ranges of rows. A full bucket evicts by `eviction`: "lru",
    "lfu", or None to refuse. The new owner's row is uniform within `init_range` of zero, drawn from
    its id and `seed`, and its optimizer state starts afresh.

    Examples:
        >>> table = td.ZchEmbedding(100_000, 32)
        >>> table(torch.tensor([-7, 2**62])).shape
        torch.Size([2, 32])
    """

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Collective if sharded. Raises TorchDeltaError, changing nothing, if there is no room."""
        return self._embed(input)


class ZchEmbeddingBag(Bags, ZchTable):
    """A ZchEmbedding that pools, with the `mode` and `include_last_offset` of `nn.EmbeddingBag`.

    Examples:
        >>> table = td.ZchEmbeddingBag(10_000, 32, mode="sum")
        >>> table(torch.tensor([5, 9, 5]), offsets=torch.tensor([0, 1])).shape
        torch.Size([2, 32])
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        **options: Any,
    ) -> None:
        self._set_pooling(mode, include_last_offset)
        super().__init__(num_embeddings, embedding_dim, **options)


class ZchEmbeddingCollection(nn.Module):
    """Named ZCH tables. Each is a submodule under its name, and also `collection[name]`.

    Examples:
        >>> tables = td.ZchEmbeddingCollection({"users": td.ZchEmbedding(1000, 32)})
        >>> tables({"users": torch.tensor([-7])})["users"].shape
        torch.Size([1, 32])
    """

    def __init__(self, tables: Mapping[str, ZchTable]) -> None:
        super().__init__()
        if not isinstance(tables, Mapping):
            raise TypeError(f"`tables` must map names to tables, not be a {type(tables).__name__}.")
        for name, table in tables.items():
            if not isinstance(table, ZchTable):
                raise TypeError(
                    f"Table {name!r} must be a ZchEmbedding or a ZchEmbeddingBag, not a "
                    f"{type(table).__name__}."
                )
            try:
                self.add_module(name, table)
            except KeyError as error:
                raise ValueError(f"Rename table {name!r}: {error.args[0]}.") from None

    def __getitem__(self, name: str) -> ZchTable:
        table = self._modules[name]
        assert isinstance(table, ZchTable)
        return table

    def forward(self, ids: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        """Looks up some or all tables. A bag may be given a tuple of its arguments.

        Collective if sharded: all ranks name the same tables, in any order. If one table has no
        room (TorchDeltaError) or refuses its input, none of them has changed.
        """
        return self._look_up(ids)

    def stats(self) -> dict[str, dict[str, int]]:
        """Each table's `stats()`. Local."""
        return {name: self[name].stats() for name in self._modules}

    def _look_up(self, ids: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._look_up)(ids)
        if unknown := [name for name in ids if name not in self._modules]:
            raise ValueError(f"There is no table {unknown[0]!r}, only {list(self._modules)}.")
        calls = {
            name: ids[name] if isinstance(ids[name], tuple) else (ids[name],)
            for name in self._modules
            if name in ids
        }
        batches: dict[ZchTable, list[torch.Tensor]] = {}  # A table may have several names.
        for name, arguments in calls.items():
            table = self[name]
            with table._checking():
                table._check_input(*arguments)
            if table._trains():
                batches.setdefault(table, []).extend(arguments[:1])
        with ExitStack() as reservations:
            for table, own in batches.items():
                reservations.enter_context(table._room_for(own))
            return {name: self[name](*arguments) for name, arguments in calls.items()}
