"""Finding a model's tables, under names that stay the same however the model is wrapped."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib import import_module
from types import ModuleType

import torch
from torch import nn

from torchdelta.tables.base import RowTable, Table

# For each kind: a library, and our module whose `tables_in` yields the path and the adapter of each
# such table in a module. It loads only once the library has, since until then no model has one.
_KINDS = [
    ("torch.nn", "torchdelta.tables.torch_nn"),
    ("torchdelta.embeddings", "torchdelta.tables.keyed"),
    ("torchrec", "torchdelta.torchrec.tables"),
    ("torchrec", "torchdelta.torchrec.collisions"),
]

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_WRAPPED = ("_orig_mod", "_dmp_wrapped_module")


def find_tables(model: nn.Module) -> dict[str, Table]:
    """The model's tables by name. A module that has several names is listed under each.

    Where adapters compete for a table, that of the outermost module wins.
    """
    finders = [import_module(ours).tables_in for library, ours in _KINDS if library in sys.modules]
    tables: dict[str, Table] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        for tables_in in finders:
            for path, table in tables_in(module):
                tables.setdefault(plain_name(model, f"{name}.{path}".strip(".")), table)
    return tables


def table_weights(model: nn.Module) -> Iterator[torch.Tensor]:
    """The parameters whose rows are looked up, also where FSDP2 has made them DTensors."""
    for table in find_tables(model).values():
        if isinstance(table, RowTable):
            yield table.weight
    for module in model.modules():
        weight = module._parameters.get("weight")
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and weight is not None:
            yield weight


class TableFinder:
    """`find_tables` for one model. It gives the same dict for as long as no module has changed."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._tables = model, dict[str, Table]()
        self._seen: list[object] = []

    def find(self) -> dict[str, Table]:
        seen: list[object] = []
        for name, module in self._model.named_modules(remove_duplicate=False):
            seen += name, module, type(weight := module._parameters.get("weight")), id(weight)
        if seen != self._seen:
            self._tables, self._seen = find_tables(self._model), seen
        return self._tables


def plain_name(model: nn.Module, name: str) -> str:
    """A module's or tensor's qualified name, without the parts that wrappers add."""
    if "module" not in name and _WRAPPED[0] not in name:
        return name
    kept = []
    module: nn.Module | None = model
    for part in name.split("."):
        if part not in _WRAPPED and not (part == "module" and isinstance(module, _PARALLEL)):
            kept.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(kept)


def torchrec_support(module: str) -> ModuleType | None:
    """That module of `torchdelta.torchrec`, unless the program does not use TorchRec."""
    return import_module(f"torchdelta.torchrec.{module}") if "torchrec" in sys.modules else None
