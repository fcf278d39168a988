"""The adapter for `nn.Embedding` and `nn.EmbeddingBag`."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from torchdelta.tables.base import RowTable


class TorchAdapter(RowTable):
    module: nn.Embedding | nn.EmbeddingBag

    @classmethod
    def adapts(cls, module: nn.Module) -> bool:
        # A parametrized weight is computed from other tensors, so it has no rows of its own.
        return (
            isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and type(module._parameters.get("weight")) is nn.Parameter
        )

    @property
    def sparse(self) -> bool:
        return self.module.sparse

    @property
    def lookup_writes(self) -> bool:
        return self.module.max_norm is not None

    def looked_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
        # A subclass with a forward of its own may hash or shift its input first.
        if type(self.module).forward not in (nn.Embedding.forward, nn.EmbeddingBag.forward):
            return None
        ids = args[0] if args else kwargs.get("input")
        if not isinstance(ids, torch.Tensor):
            return None
        return ids.values() if ids.is_nested else ids
