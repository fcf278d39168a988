"""Finding a model's tables."""

from __future__ import annotations

import sys
from importlib import import_module

from torch import nn

from torchdelta.tables.base import Table
from torchdelta.tables.names import plain_name

# (library, adapter's module, adapter). An adapter loads only once its library has been imported:
# until then no model can hold one of its modules.
_ADAPTERS = [
    ("torch.nn", "torchdelta.tables.torch_nn", "TorchTable"),
    ("torchdelta.embeddings", "torchdelta.tables.keyed", "ZchAdapter"),
    ("torchdelta.embeddings", "torchdelta.tables.keyed", "KVAdapter"),
]


def find_tables(model: nn.Module) -> dict[str, Table]:
    """The model's tables by name. A module that has several names is listed under each."""
    adapters: list[type[Table]] = [
        getattr(import_module(module), adapter)
        for library, module, adapter in _ADAPTERS
        if library in sys.modules
    ]
    return {
        plain_name(model, name): adapter(module)
        for name, module in model.named_modules(remove_duplicate=False)
        for adapter in adapters
        if adapter.adapts(module)
    }
