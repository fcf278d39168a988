"""The adapter for `nn.Embedding` and `nn.EmbeddingBag`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from torchdelta.tables.base import RowTable, Table

_OWN_FORWARDS = (nn.Embedding.forward, nn.EmbeddingBag.forward)


def tables_in(module: nn.Module) -> Iterator[tuple[str, Table]]:
    if is_torch_table(module):
        yield "", TorchTable(module)


def is_torch_table(module: nn.Module) -> bool:
    # A parametrized weight is computed from other tensors, so it has no rows of its own.
    return (
        isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and type(module._parameters.get("weight")) is nn.Parameter
    )


def lookup_writes(table: Table) -> bool:
    """Whether a lookup can rewrite the rows that it reads, on this rank alone."""
    return isinstance(table, TorchTable) and table.module.max_norm is not None


class TorchTable(RowTable):
    module: nn.Embedding | nn.EmbeddingBag

    def looked_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
        """The rows that a call of the module reads, or None if its arguments do not tell."""
        # A subclass with a forward of its own may hash or shift its input first.
        if type(self.module).forward not in _OWN_FORWARDS:
            return None
        ids = args[0] if args else kwargs.get("input")
        if not isinstance(ids, torch.Tensor):
            return None
        return ids.values() if ids.is_nested else ids
