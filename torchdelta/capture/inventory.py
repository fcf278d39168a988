"""The live tensors of a model and its optimizers, under the names that versions use."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchdelta.storage.tensors import DTYPE_CODES, Shard, Spec, blank
from torchdelta.tables import RecordTable, RowTable, find_tables, plain_name

MODEL, RECORDS = "model/", "records"


@dataclass(frozen=True)
class Entry:
    """A tensor that the ranks have in common. `handle` stands for it in the state dicts.

    Each rank has the whole of a `replicated` one, and `shards` of any other. The dirty rows of
    `tables` describe it; with none, it is always written whole. A keyed one has no shards and no
    number of rows, and is read from `records`.
    """

    spec: Spec
    shards: tuple[Shard, ...]
    handle: torch.Tensor
    tables: tuple[str, ...] = ()
    replicated: bool = True
    records: RecordTable | None = None

    @classmethod
    def of(cls, tensor: torch.Tensor, tables: dict[str, RowTable]) -> Entry:
        tensor, names = tensor.detach(), tuple(tables)
        span = next(iter(tables.values())).span if tables else None
        if span is None:
            return cls(Spec.of(tensor), (Shard.whole(tensor),), tensor, names)
        shard = Shard(tensor, (span.first_row, *[0] * (tensor.dim() - 1)))
        spec = Spec(tensor.dtype, (span.all_rows, *tensor.shape[1:]))
        return cls(spec, (shard,), tensor, names, replicated=False)


class Inventory:
    """`state` has the state dicts, and `entries` their parameters and moments. None is a copy."""

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer], *, for_serving: bool
    ) -> None:
        self.entries: dict[str, Entry] = {}
        self.tables = find_tables(model)
        self._owners: dict[int, dict[str, RowTable]] = {}
        for name, table in self.tables.items():
            if isinstance(table, RowTable):
                for tensor in table.row_tensors().values():
                    self._owners.setdefault(id(tensor), {})[name] = table
            elif isinstance(table, RecordTable):
                spec = Spec(torch.float32, (0, table.width(for_serving=for_serving)))
                entry = Entry(spec, (), blank(spec), (name,), replicated=False, records=table)
                self.entries[MODEL + f"{name}.{RECORDS}".lstrip(".")] = entry
        self._keys: dict[int, str] = {}
        layouts = {
            name: table.layout(for_serving=for_serving) for name, table in self.tables.items()
        }
        self.state: dict[str, Any] = {
            "model": self._model_state(model),
            "tables": {name: layout for name, layout in layouts.items() if layout},
        }
        self.state["optimizers"] = [
            self._optimizer_state(f"optimizer{index}/", optimizer)
            for index, optimizer in enumerate(optimizers)
        ]

    def shard_like(self, key: str, spec: Spec) -> Entry:
        """New memory for a tensor that goes with the model's `key`, and is sharded as that is."""
        owner = self.entries.get(MODEL + key)
        if owner is None or owner.replicated or spec.shape[:1] != owner.spec.shape[:1]:
            return Entry.of(blank(spec), {})
        ((rows, corner),) = owner.shards
        tensor = blank(Spec(spec.dtype, (len(rows), *spec.shape[1:])))
        shard = Shard(tensor, (corner[0], *[0] * (tensor.dim() - 1)))
        return Entry(spec, (shard,), tensor, owner.tables, replicated=False)

    def _model_state(self, model: nn.Module) -> dict[str, Any]:
        state = {}
        for wrapped_key, value in model.state_dict(keep_vars=True).items():
            key, tables = plain_name(model, wrapped_key), self._owners.get(id(value), {})
            if id(value) in self._keys:  # Tied.
                value = self.entries[MODEL + self._keys[id(value)]].handle
            elif (tables or isinstance(value, nn.Parameter)) and _is_plain(value):
                self._keys[id(value)] = key
                value = self._add(MODEL + key, value, tables)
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
                loose[name] = self._add(prefix + name, parameter, {})
            if isinstance(moments := saved["state"].get(index), dict):
                tables = self._owners.get(id(parameter), {})
                saved["state"][index] = {
                    key: self._moment(f"{prefix}{name}/{key}", value, tables)
                    for key, value in moments.items()
                }
        return {"kind": type(optimizer).__name__, "names": names, "loose": loose, "saved": saved}

    def _moment(self, name: str, value: Any, tables: dict[str, RowTable]) -> Any:
        if not (isinstance(value, torch.Tensor) and value.dim() and _is_plain(value)):
            return value
        return self._add(name, value, {n: t for n, t in tables.items() if t.has_rows(value)})

    def _add(self, name: str, tensor: torch.Tensor, tables: dict[str, RowTable]) -> torch.Tensor:
        self.entries[name] = Entry.of(tensor, tables)
        return self.entries[name].handle


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _is_plain(tensor: torch.Tensor) -> bool:
    if nn.parameter.is_lazy(tensor) or tensor.layout is not torch.strided or tensor.is_meta:
        return False
    return tensor.dtype in DTYPE_CODES and type(tensor.detach()) is torch.Tensor
