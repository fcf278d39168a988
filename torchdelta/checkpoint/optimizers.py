"""Fitting stored optimizer state to the live optimizers.

Another sharding plan can move a table from one optimizer to another, or into a fused kernel. So
where tables are planned, state is matched by parameter.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils import _pytree

from torchdelta.errors import describe
from torchdelta.optimizer_steps import parameters_of
from torchdelta.snapshot.loading import name_faults
from torchdelta.snapshot.state import PLANNED, FlatState, settings_of
from torchdelta.storage.tensors import Spec, laid_out_as
from torchdelta.tables import RowTable
from torchdelta.tables.optimizers import (
    apart_from_wrappers,
    is_partitioned,
    local_optimizer,
    state_dict_of,
    state_of,
    with_wrapped,
)

Rule = dict[str, Any]
"""One parameter's optimizer: its `kind`, its `group`'s settings, and its `state`."""


class OptimizerLoad:
    """Building it changes nothing. `apply` may follow only if there are no `faults`.

    `is_rearranged` says that the parameters are not in the optimizers that they were in.
    """

    def __init__(
        self, state: Mapping[str, Any], moments: Mapping[str, torch.Tensor], live: FlatState
    ) -> None:
        self._live, self._stored = live, state["optimizers"]
        self._wrappers = state["wrappers"] or []
        self._rules = _rules_of(self._stored)
        for key, rule in (state["rules"] or {}).items():
            own = {name: moments[f"{PLANNED}{key}/{name}"] for name in rule["moments"]}
            self._rules[key] = {**rule, "state": rule["state"] | own}
        self.faults = list(_structure_faults(self._stored, live.state["optimizers"]))
        self.is_rearranged = bool(self.faults)
        self._homeless = {key for key, rule in self._rules.items() if rule["state"]}
        self._settings: dict[int, dict[str, Any]] = {}  # What each live group is to have.
        if state["rules"] or live.planned:
            self.faults = []
            self._stored = [self._arranged(*pair) for pair in enumerate(live.state["optimizers"])]
            for key, table in live.planned.items():
                self._homeless -= {key} if table.is_fused else set()
                if table.updater and (rule := self._rule(key, table.updater.kind)):
                    self._settle(table.updater.groups[0], key, {"lr": rule["group"]["lr"]})
            self.faults += name_faults("the tracker's optimizer", self._homeless, ())
        if [key for key, _ in self._wrappers] != [key for key, *_ in live.wrapper_slots]:
            self.faults.append("the optimizers are wrapped in others than they were")

    def try_out(self, undo: ExitStack) -> Iterator[str]:
        """Loads the optimizers whose own code may refuse, before the moments are filled in.

        Yields what each says that refuses. `undo` gets what puts them all back.
        """
        for number, optimizer in enumerate(self._live.optimizers):
            if _may_refuse(optimizer):
                undo.callback(_load, optimizer, _copy_but_moments(state_dict_of(optimizer)))
                stored = self._stored[number]
                try:
                    _load(optimizer, _copy_but_moments(stored.get("opaque", stored["saved"])))
                except Exception as error:
                    yield f"optimizer {number} refused its saved state ({describe(error)})"

    def apply(self) -> None:
        live = self._live
        for optimizer, stored, now in zip(
            live.optimizers, self._stored, live.state["optimizers"], strict=True
        ):
            for name, parameter in now["loose"].items():
                parameter.copy_(stored["loose"][name])
            _load(optimizer, stored.get("opaque", stored["saved"]))
            for number, saved in stored.get("wrapped", {}).items():
                _load(with_wrapped([optimizer])[number], saved)
        for (_, wrapper, slot), (_, state) in zip(live.wrapper_slots, self._wrappers, strict=True):
            wrapper.state.pop(slot, None)
            wrapper.state.update({} if state is None else {slot: state})
        for key, table in live.planned.items():
            if updater := table.updater:
                rule = self._rules[key]
                rates = {"lr": rule["group"]["lr"]}
                stored = [rule["group"], *rule["groups"]] if "counters" in rule else [rates] * 2
                for group, settings in zip(updater.groups, stored, strict=False):
                    group.update(settings)
                updater.load_counters(rule.get("counters", rates))

    def _arranged(self, number: int, live: dict[str, Any]) -> dict[str, Any]:
        """What to load into one live optimizer, in the form in which it is stored."""
        same = next((s for s in self._stored if not any(_differences("", s, live))), None)
        stored = same or live
        if live["loose"] and not same:
            self.faults.append(f"optimizer {number} has parameters that are not the model's")
        optimizer, saved = self._live.optimizers[number], stored["saved"]
        state, groups = dict(saved["state"]), [dict(g) for g in saved.get("param_groups", ())]
        members = [(p, n) for n, g in enumerate(optimizer.param_groups) for p in g["params"]]
        for index, (key, (parameter, place)) in enumerate(zip(live["names"], members, strict=True)):
            table, now = self._live.planned.get(key), state_of(optimizer, parameter)
            if table and table.is_fused:
                state[index] = now  # It never gets a gradient.
            elif key not in live["loose"] and (rule := self._rule(key, live["kind"])):
                if not same:
                    groups[place] |= self._settle(optimizer.param_groups[place], key, rule["group"])
                # A kernel keeps no count of steps, which torch's optimizers look for.
                start = now if "counters" in rule else {}
                state[index] = now if table and not table.rows else start | rule["state"]
            self._homeless.discard(key)
        state = {index: moments for index, moments in state.items() if moments}
        return {**stored, "saved": {**saved, "state": state, "param_groups": groups}}

    def _rule(self, key: str, kind: str) -> Rule | None:
        rule = self._rules.get(key)
        if rule is None:
            self.faults.append(f"the version has no optimizer for {key}")
        elif rule["kind"] != kind:
            self.faults.append(f"{key} was trained by {rule['kind']} and now by {kind}")
        elif fault := _column_fault(rule, self._live.planned.get(key)):
            self.faults.append(f"{key} {fault}")
        else:
            return rule
        return None

    def _settle(self, group: dict[str, Any], key: str, wanted: Mapping[str, Any]) -> dict[str, Any]:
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


def _column_fault(rule: Rule, table: RowTable | None) -> str | None:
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


def _structure_faults(stored: list[Any], live: list[Any]) -> Iterator[str]:
    if len(stored) != len(live):
        yield f"it has {len(stored)} optimizers and the tracker {len(live)}"
        return
    for index, pair in enumerate(zip(stored, live, strict=True)):
        yield from _differences(f"optimizer {index}", *pair)


def _differences(owner: str, stored: dict[str, Any], live: dict[str, Any]) -> Iterator[str]:
    if stored["kind"] != live["kind"]:
        yield f"{owner} was {stored['kind']} and is now {live['kind']}"
    elif set(stored["names"]) != set(live["names"]):
        yield from name_faults(owner, stored["names"], live["names"])
    elif _grouping(stored) != _grouping(live):
        yield f"{owner} has its parameters in another order, or in other groups"


def _grouping(state: dict[str, Any]) -> tuple[Any, ...]:
    sizes = [len(group["params"]) for group in state["saved"].get("param_groups", [])]
    return state["names"], sizes, {name: Spec.of(p) for name, p in state["loose"].items()}


def _may_refuse(optimizer: Optimizer) -> bool:
    hooks = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")
    is_torchs = type(optimizer).__module__.startswith("torch.optim") or is_partitioned(optimizer)
    return not is_torchs or any(vars(optimizer).get(name) for name in hooks)


def _copy_but_moments(saved: Any) -> Any:
    """A copy that shares the large tensors."""
    leaves = _pytree.tree_leaves(saved)
    return copy.deepcopy(saved, {id(t): t for t in leaves if torch.is_tensor(t) and t.dim()})


def _load(optimizer: Optimizer, saved: Any) -> None:
    local = local_optimizer(optimizer)
    if local is not optimizer:
        local.state.clear()  # It would keep what the version lacks.
    with apart_from_wrappers(optimizer):
        optimizer.load_state_dict(saved)
    state = saved.get("state") if isinstance(saved, dict) else None
    # Torch casts all state to its parameter's dtype, which rounds float32 moments of a half table.
    for index, parameter in enumerate(parameters_of(optimizer) if isinstance(state, dict) else ()):
        stored, loaded = saved["state"].get(index), state_of(local, parameter)
        for key, value in stored.items() if isinstance(stored, dict) else ():
            cast = loaded.get(key)
            if isinstance(value, torch.Tensor) and isinstance(cast, torch.Tensor):
                kept = cast if cast.dtype == value.dtype else value.to(cast.device)
                loaded[key] = laid_out_as(parameter, kept)
            elif isinstance(value, str | bytes):  # These it takes for lists, and garbles.
                loaded[key] = value
