"""Restoring optimizers under another sharding plan.

A plan can move a table from one optimizer to another, or into a fused kernel. So where tables are
planned, state is matched by parameter.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from torchdelta.checkpoint.optimizers import OptimizerLoad, differences
from torchdelta.snapshot.fit import name_faults
from torchdelta.tables.optimizers import state_of
from torchdelta.torchrec.collisions import CollisionTable
from torchdelta.torchrec.recorded_plans import PLAN
from torchdelta.torchrec.state import PLANNED, PlannedState, settings_of
from torchdelta.torchrec.tables import CollectionTable

Rule = dict[str, Any]
"""One parameter's optimizer: its `kind`, its `group`'s settings, and its `state`."""


class PlannedLoad(OptimizerLoad):
    """Also loads the fused optimizers, TorchRec's wrappers, and what its id maps keep unsaved."""

    _live: PlannedState

    def apply(self) -> None:
        super().apply()
        live = self._live
        for (_, wrapper, slot), (_, state) in zip(live.wrapper_slots, self._wrappers, strict=True):
            wrapper.state.pop(slot, None)
            wrapper.state.update({} if state is None else {slot: state})
        for key, table in live.planned.items():
            if (fused := table.optimizer) and (rule := self._rules.get(key)):
                rates = {"lr": rule["group"]["lr"]}
                stored = [rule["group"], *rule["groups"]] if "counters" in rule else [rates] * 2
                for group, settings in zip(fused.groups, stored, strict=False):
                    group.update(settings)
                fused.load_counters(rule.get("counters", rates))
        hidden, settings = self._state["hidden"] or {}, self._state["tables"]
        for name, mapped in live.tables.items():
            if isinstance(mapped, CollisionTable):
                has_same_shards = settings.get(name) == live.state["tables"][name]
                mapped.load_hidden_state(hidden.get(name) if has_same_shards else None)

    def _fit(self, moments: Mapping[str, torch.Tensor], names: Iterable[str]) -> None:
        state, live = self._state, self._live
        self.is_same_layout &= _plan_hashes(names) == _plan_hashes(live.entries)
        self._wrappers = state["wrappers"] or []
        self._rules = _rules_of(self._stored)
        for key, stored in (state["rules"] or {}).items():
            own = {name: moments[f"{PLANNED}{key}/{name}"] for name in stored["moments"]}
            self._rules[key] = {**stored, "state": stored["state"] | own}
        self._left_out = self._model.left_out or set()
        self._rules = {key: rule for key, rule in self._rules.items() if key not in self._left_out}
        self._homeless = {key for key, rule in self._rules.items() if rule["state"]}
        self._settings: dict[int, dict[str, Any]] = {}  # What each live group is to have.
        if state["rules"] or live.planned:
            self.faults = []
            self._stored = [self._arranged(*pair) for pair in enumerate(live.state["optimizers"])]
            for key, table in live.planned.items():
                self._homeless -= {key} if table.fused else set()
                if table.optimizer and (rule := self._rule(key, table.optimizer.kind)):
                    self._require(table.optimizer.groups[0], key, {"lr": rule["group"]["lr"]})
            self.faults += name_faults("the tracker's optimizer", self._homeless, ())
        else:
            self._match_by_name()
        if [key for key, _ in self._wrappers] != [key for key, *_ in live.wrapper_slots]:
            self.faults.append("the optimizers are wrapped in others than they were")

    def _arranged(self, number: int, live: dict[str, Any]) -> dict[str, Any]:
        """What to load into one live optimizer, in the form in which it is stored."""
        same = next((s for s in self._stored if not any(differences("", s, live))), None)
        stored = same or live
        if live["loose"] and not same:
            self.faults.append(f"optimizer {number} has parameters that are not the model's")
        optimizer, saved = self._live.optimizers[number], stored["saved"]
        state, groups = dict(saved["state"]), [dict(g) for g in saved.get("param_groups", ())]
        members = [(p, n) for n, g in enumerate(optimizer.param_groups) for p in g["params"]]
        for index, (key, (parameter, place)) in enumerate(zip(live["names"], members, strict=True)):
            table, now = self._live.planned.get(key), state_of(optimizer, parameter)
            if key in self._left_out or (table and table.fused):
                state[index] = now  # A fused table's never gets a gradient.
            elif key not in live["loose"] and (rule := self._rule(key, live["kind"])):
                if not same:
                    groups[place] |= self._require(
                        optimizer.param_groups[place], key, rule["group"]
                    )
                # A kernel keeps no count of steps, which torch's optimizers look for.
                start = now if "counters" in rule else {}
                state[index] = now if table and not table.layout.rows else start | rule["state"]
            self._homeless.discard(key)
        state = {index: moments for index, moments in state.items() if moments}
        return {**stored, "saved": {**saved, "state": state, "param_groups": groups}}

    def _rule(self, key: str, kind: str) -> Rule | None:
        rule = self._rules.get(key)
        if key in self._left_out:
            return None
        if rule is None:
            self.faults.append(f"the version has no optimizer for {key}")
        elif rule["kind"] != kind:
            self.faults.append(f"{key} was trained by {rule['kind']} and now by {kind}")
        elif fault := _column_fault(rule, self._live.planned.get(key)):
            self.faults.append(f"{key} {fault}")
        else:
            return rule
        return None

    def _require(
        self, group: dict[str, Any], key: str, wanted: Mapping[str, Any]
    ) -> dict[str, Any]:
        settings = self._settings.setdefault(id(group), {})
        for name, value in wanted.items():
            if not _agree(settings.setdefault(name, value), value):
                self.faults.append(
                    f"{key} had {name}={value}, and now shares a parameter group or kernel with "
                    f"one that had {settings[name]}"
                )
        return settings


def _agree(first: Any, second: Any) -> bool:
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=1e-6)  # A kernel's rate began as a float32.
    return repr(first) == repr(second)


def _column_fault(rule: Rule, table: CollectionTable | None) -> str | None:
    then, now = rule.get("columns", [0]), table.column_cuts if table else [0]
    if "rowwise" in rule["kind"].lower().replace("_", "") and then != now:
        return (
            f"was cut at columns {then} and is now at {now}, and its row-wise optimizer keeps a "
            "moment for each row of each column shard"
        )
    return None


def _rules_of(optimizers: list[dict[str, Any]]) -> dict[str, Rule]:
    rules = {}
    for stored in optimizers:
        saved = stored["saved"]
        groups = [group for group in saved.get("param_groups", ()) for _ in group["params"]]
        for index, (key, group) in enumerate(zip(stored["names"], groups, strict=False)):
            if key not in stored["loose"]:
                state = saved["state"].get(index, {})
                rules[key] = {"kind": stored["kind"], "group": settings_of(group), "state": state}
    return rules


def _plan_hashes(names: Iterable[str]) -> list[str]:
    return [name.split("/")[1] for name in names if name.startswith(PLAN)]
