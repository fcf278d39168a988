"""The live tensors of a model and its optimizers, under the names that versions use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from torchdelta.optimizer_steps import parameters_of
from torchdelta.snapshot.modules import live_state_dict
from torchdelta.storage.blocks import row_blocks
from torchdelta.storage.finite import is_finite
from torchdelta.storage.manifest import MODEL
from torchdelta.storage.tensors import Shard, Spec, blank, is_storable
from torchdelta.tables import RecordTable, RowTable, find_tables, plain_name
from torchdelta.tables.optimizers import (
    local_optimizer,
    state_dict_of,
    state_of,
    with_wrapped,
    working_optimizers,
    wrapped_left_out,
    wrappers,
)
from torchdelta.tables.placement import is_distributed, is_dtensor, placement_of
from torchdelta.tables.registry import torchrec_support
from torchdelta.writes import account_for

PLANNED, PLAN, RECORDS = "optimizer/", "plan/", "records"


@dataclass(frozen=True)
class TensorEntry:
    """A tensor that the ranks have in common. `handle` stands for it in the state dicts.

    Each rank has the whole of a `replicated` one, and `shards` of any other, which are `spare` if
    another rank writes them. The dirty rows of `tables` describe it; with none, it is always
    written whole, unless it is `constant`. A keyed one has no shards and no number of rows, and is
    read from `records`.
    """

    spec: Spec
    shards: tuple[Shard, ...]
    replicated: bool
    spare: bool
    handle: torch.Tensor
    tables: tuple[str, ...] = ()
    records: RecordTable | None = None
    constant: bool = False

    def __post_init__(self) -> None:
        if self.tables and not self.records:
            account_for([self.handle, *(shard.tensor for shard in self.shards)])

    @classmethod
    def of(cls, tensor: torch.Tensor, tables: Mapping[str, RowTable]) -> TensorEntry:
        if is_distributed(tensor):
            return cls(*placement_of(tensor), tensor)
        place = next(iter(tables.values())).place if tables else placement_of
        return cls(*place(tensor), tensor.detach(), tuple(tables))

    def is_finite(self) -> bool:
        """Reads this rank's live values, as far as the first NaN or infinity."""
        if self.records:
            return all(is_finite(records) for _, records in self.records.snapshot())
        tensors = [torch.atleast_1d(shard.tensor) for shard in self.shards]
        return all(is_finite(t[slice(*rows)]) for t in tensors for rows in row_blocks(Spec.of(t)))


class FlatState:
    """`state` has the state dicts, and `entries` their parameters and moments. None is a copy.

    With no `optimizers`, not even an empty list, it is of the model alone. `rules` says how the
    planned tables that begin on this rank are updated, and `direct` lists the keys whose entries
    the model's `load_state_dict` would not know.
    """

    def __init__(
        self, model: nn.Module, optimizers: Sequence[Optimizer] | None, *, for_serving: bool
    ) -> None:
        self.entries: dict[str, TensorEntry] = {}
        self.rules: dict[str, Any] = {}
        self.direct: set[str] = set()
        self.planned: dict[str, RowTable] = {}  # By the key of the weight.
        self.model, self.for_serving, self.tables = model, for_serving, find_tables(model)
        self._owners: dict[int, dict[str, RowTable]] = {}
        self._keys: dict[int, str] = {}
        self._by_key: dict[str, torch.Tensor] = {}
        stand_ins, orders = self._add_tables(for_serving)
        layouts = {n: table.layout(for_serving=for_serving) for n, table in self.tables.items()}
        self.state: dict[str, Any] = {
            "model": self._model_state(model, stand_ins),
            "tables": {name: layout for name, layout in layouts.items() if layout},
            "orders": orders,
        }
        self.optimizers = [] if optimizers is None else working_optimizers(model, optimizers)
        self.wrapper_slots = _wrapper_slots(optimizers or ())
        if optimizers is not None:
            self._add_training_state(model)

    def moment_like(self, key: str, spec: Spec) -> TensorEntry:
        """New memory for a tensor that goes with the model's `key`, and is sharded as that is."""
        parameter: Any = self._by_key.get(key)
        if is_dtensor(parameter) and parameter.shape == spec.shape:
            return TensorEntry.of(torch.empty_like(parameter.detach(), dtype=spec.dtype), {})
        tables = self._owners.get(id(parameter), {})
        for table in tables.values():
            if table.is_sharded and (rows := table.blank_rows(spec)) is not None:
                return replace(TensorEntry.of(rows, tables), spec=spec)
        entry = TensorEntry.of(blank(spec), {})
        account_for([entry.handle, *(shard.tensor for shard in entry.shards)])
        return entry

    def _add_tables(self, for_serving: bool) -> tuple[dict[str, torch.Tensor], list[Any]]:
        stand_ins, orders = dict[str, torch.Tensor](), []
        for name, table in self.tables.items():
            if isinstance(table, RecordTable):
                spec = Spec(torch.float32, (0, table.width(for_serving=for_serving)))
                entry = TensorEntry(spec, (), False, False, blank(spec), (name,), table)
                self.entries[MODEL + f"{name}.{RECORDS}".lstrip(".")] = entry
                continue
            assert isinstance(table, RowTable)
            table.refresh()
            for tensor in table.row_tensors().values():
                self._owners.setdefault(id(tensor), {})[name] = table
            prefix = name.removesuffix(table.path)
            stand_ins |= {prefix + key: tensor for key, tensor in table.stand_ins().items()}
            if order := table.order():
                orders.append({"keys": [prefix + key for key in order.keys], "cuts": order.cuts})
        return stand_ins, orders

    def _model_state(self, model: nn.Module, stand_ins: dict[str, torch.Tensor]) -> dict[str, Any]:
        state = {}
        for wrapped_key, value in live_state_dict(model).items():
            key = plain_name(model, wrapped_key)
            if key in stand_ins or is_distributed(value):
                self.direct.add(key)
            value = stand_ins.get(key, value)
            tables = self._owners.get(id(value), {})
            if id(value) in self._keys:  # Tied.
                value = self.entries[MODEL + self._keys[id(value)]].handle
            elif is_distributed(value) or (
                (tables or isinstance(value, nn.Parameter)) and is_storable(value)
            ):
                self._keys[id(value)], self._by_key[key] = key, value
                for table in tables.values():
                    if table.is_planned and table.weight is value:
                        self.planned[key] = table
                value = self._add(MODEL + key, value, tables)
            state[key] = value
        return state

    def _add_training_state(self, model: nn.Module) -> None:
        self.state["optimizers"] = [
            self._optimizer_state(f"optimizer{index}/", optimizer)
            for index, optimizer in enumerate(self.optimizers)
        ]
        self.state["wrappers"] = [[key, o.state.get(slot)] for key, o, slot in self.wrapper_slots]
        for key, table in self.planned.items():
            if updater := table.updater:
                rule = self._rule(key, updater.kind, updater.groups[0], updater.moments())
                rule |= {"groups": list(map(settings_of, updater.groups[1:]))}
                rule |= {"counters": updater.counters()}
        hidden = {name: table.hidden_state() for name, table in self.tables.items()}
        self.state["hidden"] = {name: state for name, state in hidden.items() if state}
        if support := torchrec_support("recorded_plans"):
            for name, text in support.plan_record(model, self.tables).items():
                self.entries[name] = replace(TensorEntry.of(text, {}), constant=True)

    def _optimizer_state(self, prefix: str, optimizer: Optimizer) -> dict[str, Any]:
        members = [(p, group) for group in optimizer.param_groups for p in group["params"]]
        names = [self._keys.get(id(p), f"#{index}") for index, (p, _) in enumerate(members)]
        saved, local = state_dict_of(optimizer), local_optimizer(optimizer)
        steppers = with_wrapped([optimizer])
        kind, loose = type(optimizer).__name__, dict[str, torch.Tensor]()
        kind += "" if local is optimizer else f"({type(local).__name__})"
        record: dict[str, Any] = {"kind": kind, "names": names, "loose": loose}
        if left_out := wrapped_left_out(optimizer, saved):
            record["wrapped"] = left_out
        if not (isinstance(saved, dict) and isinstance(saved.get("state"), dict)):
            record["opaque"], saved = saved, {"state": {}}
        saved = {**saved, "state": dict(saved["state"])}
        for index, (name, (parameter, group)) in enumerate(zip(names, members, strict=True)):
            if id(parameter) not in self._keys and is_storable(parameter):
                loose[name] = self._add(prefix + name, parameter, {})  # Nothing else stores it.
            if name in self.planned:
                moments = saved["state"].pop(index, {})
                if len(parameter) and not self.planned[name].is_fused:
                    self._rule(name, kind, group, moments)
            elif isinstance(moments := saved["state"].get(index), dict):
                # A tracker watches only the live state, and a wrapper's state dict may have more.
                live = {id(v) for each in steppers for v in state_of(each, parameter).values()}
                tables = self._owners.get(id(parameter), {})
                saved["state"][index] = {
                    key: self._moment(
                        f"{prefix}{name}/{key}",
                        value,
                        tables if id(value) in live else {},
                        is_own=local is not optimizer,
                    )
                    for key, value in moments.items()
                }
        return record | {"saved": saved}

    def _rule(
        self, key: str, kind: str, group: Mapping[str, Any], state: Mapping[str, Any]
    ) -> dict[str, Any]:
        table = self.planned[key]
        moments = [name for name, value in state.items() if table.has_rows(value)]
        for name in moments:
            self._add(f"{PLANNED}{key}/{name}", state[name], self._owners[id(table.weight)])
        rest = {name: value for name, value in state.items() if name not in moments}
        rule: dict[str, Any] = {"kind": kind, "group": settings_of(group), "state": rest}
        rule |= {"moments": moments, "columns": table.column_cuts}
        if any(not any(shard.corner) for shard in self.entries[MODEL + key].shards):
            self.rules[key] = rule
        return rule

    def _moment(self, name: str, value: Any, tables: dict[str, RowTable], *, is_own: bool) -> Any:
        """`is_own` says that no other rank has it."""
        is_array = isinstance(value, torch.Tensor) and is_storable(value) and value.dim()
        if not (is_array or is_distributed(value)):
            return value
        handle = self._add(name, value, {n: t for n, t in tables.items() if t.has_rows(value)})
        if is_own:
            self.entries[name] = replace(self.entries[name], replicated=False)
        return handle

    def _add(self, name: str, tensor: torch.Tensor, tables: dict[str, RowTable]) -> torch.Tensor:
        self.entries[name] = TensorEntry.of(tensor, tables)
        return self.entries[name].handle


def settings_of(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


def _wrapper_slots(optimizers: Sequence[Optimizer]) -> list[tuple[str, Optimizer, torch.Tensor]]:
    """A wrapper keeps its own state, such as a warm-up's step, under a parameter in no group."""
    slots: dict[int, tuple[str, Optimizer, torch.Tensor]] = {}
    for wrapper in wrappers(optimizers):
        grouped = set(map(id, parameters_of(wrapper)))
        for key, slot in getattr(wrapper, "params", {}).items():
            if id(slot) not in grouped and any(slot is held for held in vars(wrapper).values()):
                slots[id(slot)] = key, wrapper, slot
    return list(slots.values())
