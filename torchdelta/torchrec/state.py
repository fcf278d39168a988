"""What a version holds of a TorchRec model, so that it restores under any other sharding plan.

A plan decides which ranks have a table and which optimizer updates it. So a planned table's moments
go by its parameter's name, beside a rule that says how it is updated.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from torchdelta.optimizer_steps import parameters_of
from torchdelta.snapshot.state import FlatState, TensorEntry
from torchdelta.storage.manifest import MODEL
from torchdelta.tables.optimizers import wrappers
from torchdelta.torchrec.collisions import CollisionTable
from torchdelta.torchrec.recorded_plans import plan_record
from torchdelta.torchrec.tables import CollectionTable

PLANNED = "optimizer/"  # Begins the names of the planned tables' moments.


class PlannedState(FlatState):
    """`planned` has the planned tables, by their weight's key."""

    def _stand_ins(self) -> dict[str, torch.Tensor]:
        self.planned: dict[str, CollectionTable] = {}
        stand_ins, orders, weights = dict[str, torch.Tensor](), [], set[int]()
        for name, table in self.tables.items():
            if not isinstance(table, CollectionTable):
                continue
            prefix = name.removesuffix(table.path)
            stand_ins |= {prefix + key: tensor for key, tensor in table.stand_ins().items()}
            if table.is_planned and id(table.weight) not in weights:  # It may have several names.
                self.planned[f"{name}.weight"] = table
                weights.add(id(table.weight))
            if isinstance(table, CollisionTable):
                keys = [prefix + key for key in table.sorted_keys()]
                orders.append({"keys": keys, "cuts": table.row_cuts})
        self.state["orders"] = orders
        return stand_ins

    @contextmanager
    def loading(self) -> Iterator[None]:
        with ExitStack() as stack:
            for table in self.tables.values():
                if isinstance(table, CollectionTable):
                    stack.enter_context(table.already_loaded())
            yield

    def _add_optimizers(self, given: Sequence[Optimizer]) -> None:
        super()._add_optimizers(given)
        self.wrapper_slots = _wrapper_slots(given)
        self.state["wrappers"] = [[key, o.state.get(slot)] for key, o, slot in self.wrapper_slots]
        for key, table in self.planned.items():
            if fused := table.optimizer:
                rule = self._add_rule(key, fused.kind, fused.groups[0], fused.moments())
                rule["groups"] = list(map(settings_of, fused.groups[1:]))
                rule["counters"] = fused.counters()
        self.state["hidden"] = {
            name: table.hidden_state()
            for name, table in self.tables.items()
            if isinstance(table, CollisionTable)
        }
        for name, text in plan_record(self.model, self.tables).items():
            self.entries[name] = TensorEntry.of(text, {})._replace(constant=True)

    def _store_apart(self, key: str, kind: str, group: Mapping[str, Any], state: Any) -> bool:
        table = self.planned.get(key)
        if table and len(table.weight) and not table.fused:
            self._add_rule(key, kind, group, state or {})
        return table is not None

    def _add_rule(
        self, key: str, kind: str, group: Mapping[str, Any], state: Mapping[str, Any]
    ) -> dict[str, Any]:
        table = self.planned[key]
        moments = [name for name, value in state.items() if table.layout.has_rows(value)]
        for name in moments:
            self._add(f"{PLANNED}{key}/{name}", state[name], self._owners[id(table.weight)])
        rest = {name: value for name, value in state.items() if name not in moments}
        rule: dict[str, Any] = {"kind": kind, "group": settings_of(group), "state": rest}
        rule |= {"moments": moments, "columns": table.column_cuts}
        # Only a table's own ranks know its rule. The one with its first shard tells the others.
        if any(not any(shard.corner) for shard in self.entries[MODEL + key].shards):
            self.rules[key] = rule
        return rule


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
