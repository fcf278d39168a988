"""The live tensors of a model and its optimizers, under the names that versions use."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchdelta.storage.tensors import DTYPE_CODES
from torchdelta.tables import Table, find_tables, plain_name

MODEL = "model/"


class Inventory:
    """Nothing here is a copy.

    `state` holds the state dicts. `replicated` names those of their tensors that DDP keeps equal on
    all ranks: parameters and moments. `tables_of` says whose dirty rows describe such a tensor.
    """

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
        self.replicated: dict[str, torch.Tensor] = {}
        self.tables_of: dict[str, tuple[str, ...]] = {}
        self.rewritten_by_lookups: set[str] = set()
        self._tables: dict[int, dict[str, Table]] = {}
        for name, table in find_tables(model).items():
            self._tables.setdefault(id(table.weight), {})[name] = table
        self._keys: dict[int, str] = {}
        self.state: dict[str, Any] = {"model": self._model_state(model)}
        self.state["optimizers"] = [
            self._optimizer_state(f"optimizer{index}/", optimizer)
            for index, optimizer in enumerate(optimizers)
        ]

    def _model_state(self, model: nn.Module) -> dict[str, Any]:
        state = {}
        for wrapped_key, value in model.state_dict(keep_vars=True).items():
            key = plain_name(model, wrapped_key)
            if id(value) in self._keys:  # Tied.
                value = self.replicated[MODEL + self._keys[id(value)]]
            elif isinstance(value, nn.Parameter) and _is_plain(value):
                self._keys[id(value)] = key
                tables = self._tables.get(id(value), {})
                if any(table.lookup_writes for table in tables.values()):
                    self.rewritten_by_lookups.add(MODEL + key)
                value = self._add(MODEL + key, value, tuple(tables))
            state[key] = value
        return state

    def _optimizer_state(self, prefix: str, optimizer: Optimizer) -> dict[str, Any]:
        parameters = parameters_of(optimizer)
        names = [self._keys.get(id(p), f"#{index}") for index, p in enumerate(parameters)]
        saved = optimizer.state_dict()
        saved = {**saved, "state": dict(saved.get("state", {}))}
        loose = {}  # Parameters that are not the model's, which nothing else would store.
        for index, (name, parameter) in enumerate(zip(names, parameters, strict=True)):
            if id(parameter) not in self._keys and _is_plain(parameter):
                loose[name] = self._add(prefix + name, parameter, ())
            if isinstance(moments := saved["state"].get(index), dict):
                tables = self._tables.get(id(parameter), {})
                saved["state"][index] = {
                    key: self._moment(f"{prefix}{name}/{key}", value, tables)
                    for key, value in moments.items()
                }
        return {"kind": type(optimizer).__name__, "names": names, "loose": loose, "saved": saved}

    def _moment(self, name: str, value: Any, tables: dict[str, Table]) -> Any:
        if not (isinstance(value, torch.Tensor) and value.dim() and _is_plain(value)):
            return value
        return self._add(name, value, tuple(n for n, t in tables.items() if t.has_rows(value)))

    def _add(self, name: str, tensor: torch.Tensor, tables: tuple[str, ...]) -> torch.Tensor:
        self.replicated[name] = tensor.detach()
        if tables:
            self.tables_of[name] = tables
        return self.replicated[name]


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_plain(tensor: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided or tensor.is_meta:
        return False
    return tensor.dtype in DTYPE_CODES and type(tensor.detach()) is torch.Tensor
