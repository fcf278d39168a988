"""Finding a model's tables."""

from __future__ import annotations

import sys
from importlib import import_module
from types import ModuleType

from torch import nn

from torchdelta.tables.base import Table
from torchdelta.tables.names import plain_name

# (library, adapter's module, adapter). An adapter loads only once its library has been imported:
# until then no model can hold one of its modules.
_ADAPTERS = [
    ("torch.nn", "torchdelta.tables.torch_nn", "TorchAdapter"),
    ("torchdelta.embeddings", "torchdelta.tables.keyed", "ZchAdapter"),
    ("torchdelta.embeddings", "torchdelta.tables.keyed", "KVAdapter"),
    ("torchrec", "torchdelta.torchrec.tables", "CollectionAdapter"),
    ("torchrec", "torchdelta.torchrec.tables", "FusedAdapter"),
    ("torchrec", "torchdelta.torchrec.tables", "ShardedAdapter"),
    ("torchrec", "torchdelta.torchrec.collisions", "CollisionAdapter"),
    ("torchrec", "torchdelta.torchrec.collisions", "ShardedCollisionAdapter"),
]


def find_tables(model: nn.Module) -> dict[str, Table]:
    """The model's tables by name. A module that has several names is listed under each.

    Where adapters compete for a table, that of the outermost module wins.
    """
    adapters: list[type[Table]] = [
        getattr(import_module(module), adapter)
        for library, module, adapter in _ADAPTERS
        if library in sys.modules
    ]
    tables: dict[str, Table] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        for adapter in adapters:
            for table in adapter.within(module) if adapter.adapts(module) else ():
                tables.setdefault(plain_name(model, f"{name}.{table.path}".strip(".")), table)
    return tables


def torchrec_support(module: str) -> ModuleType | None:
    """That module of `torchdelta.torchrec`, unless the program does not use TorchRec."""
    return import_module(f"torchdelta.torchrec.{module}") if "torchrec" in sys.modules else None
