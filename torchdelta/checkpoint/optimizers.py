"""Fitting stored optimizer state to the live optimizers."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils import _pytree

from torchdelta import graphs
from torchdelta.checkpoint.matching import matched, matches
from torchdelta.devices import is_on_device
from torchdelta.errors import describe
from torchdelta.optimizer_steps import parameters_of
from torchdelta.snapshot.fit import name_faults, some_names
from torchdelta.snapshot.loading import ModelLoad
from torchdelta.storage.tensors import Spec, is_dense, laid_out_as
from torchdelta.tables.optimizers import (
    apart_from_wrappers,
    is_partitioned,
    local_optimizer,
    state_dict_of,
    state_of,
    with_wrapped,
)


class OptimizerLoad:
    """Loads a version's optimizers. Building it changes nothing, and finds any `faults`.

    `is_same_layout` says that each parameter is where it was, and so can have its gradient back.

    Args:
        state: The rank's stored state.
        moments: The tensors that will have the stored moments, by name.
        names: Those of all the version's tensors.
    """

    def __init__(
        self,
        state: Mapping[str, Any],
        moments: Mapping[str, torch.Tensor],
        names: Iterable[str],
        model: ModelLoad,
    ) -> None:
        live, self._model, self.unmatched = model.flat, model, list[str]()
        self._state, self._live, self._stored = state, live, state["optimizers"]
        self.faults = list(_structure_faults(self._stored, live.state["optimizers"]))
        self.is_same_layout = not self.faults
        self._fit(moments, names)
        if graphs.uses() and not self.faults:
            self.faults += _dropped_from_graphs(self._stored, live.optimizers)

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
            _load(optimizer, stored.get("opaque", stored["saved"]), is_final=True)
            for number, saved in stored.get("wrapped", {}).items():
                _load(with_wrapped([optimizer])[number], saved, is_final=True)

    def _fit(self, moments: Mapping[str, torch.Tensor], names: Iterable[str]) -> None:
        """Deals with the parts of the state that only TorchRec has."""
        if self._state["rules"] or self._state["wrappers"]:
            self.faults.append("it has the state of TorchRec's optimizers, and the model has none")
        else:
            self._match_by_name()

    def _match_by_name(self) -> None:
        """If the restore is not strict."""
        left_out, live = self._model.left_out, self._live.state["optimizers"]
        if left_out is None or (self.faults and any(map(is_partitioned, self._live.optimizers))):
            return
        found = matches(self._stored, live, left_out)
        for number, (now, sources) in enumerate(zip(live, found, strict=True)):
            if new := {name for name in now["names"] if name not in sources} - left_out:
                self.unmatched.append(f"optimizer {number} starts afresh for {some_names(new)}")
        if self.faults and not (self.unmatched or self._model.unmatched):
            self.unmatched = self.faults
        pairs, self.faults = zip(live, found, strict=True), []
        self._stored = [matched(self._stored, *pair, self._model.grown) for pair in pairs]


def _structure_faults(stored: list[Any], live: list[Any]) -> Iterator[str]:
    if len(stored) != len(live):
        yield f"it has {len(stored)} optimizers and the tracker {len(live)}"
        return
    for index, pair in enumerate(zip(stored, live, strict=True)):
        yield from differences(f"optimizer {index}", *pair)


def _dropped_from_graphs(stored: list[Any], live: list[Optimizer]) -> Iterator[str]:
    for number, (then, optimizer) in enumerate(zip(stored, live, strict=True)):
        for index, parameter in enumerate(() if "opaque" in then else parameters_of(optimizer)):
            is_dropped = state_of(optimizer, parameter) and not then["saved"]["state"].get(index)
            if is_dropped and is_on_device(parameter):
                yield (
                    f"optimizer {number} had no state yet, and a CUDA graph may use the one that "
                    "it has now (clear `optimizer.state`, restore, and capture again)"
                )
                break


def differences(owner: str, stored: dict[str, Any], live: dict[str, Any]) -> Iterator[str]:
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
    return copy.deepcopy(saved, {id(t): t for t in leaves if torch.is_tensor(t) and t.numel() > 1})


def _load(optimizer: Optimizer, saved: Any, *, is_final: bool = False) -> None:
    """Unless it `is_final`, it overwrites no tensor that `_copy_but_moments` shares."""
    local = local_optimizer(optimizer)
    groups = [dict(group) for group in optimizer.param_groups]
    on_device = filter(is_on_device, parameters_of(optimizer))
    states = [(each, dict(state_of(local, each))) for each in on_device]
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
    for earlier, group in zip(groups, optimizer.param_groups, strict=False):
        group.update(
            {key: _kept(earlier.get(key), group[key]) for key in group.keys() - {"params"}}
        )
    for parameter, earlier in states:
        loaded = state_of(local, parameter)
        for key in loaded.keys() & earlier.keys():
            loaded[key] = _kept(earlier[key], loaded[key], any_size=is_final)


@torch.no_grad()
def _kept(own: Any, loaded: Any, *, any_size: bool = False) -> Any:
    """A tensor on a device takes the loaded value in place, since a graph may have its address."""
    if type(own) is type(loaded) is tuple and len(own) == len(loaded):  # Such as `betas`.
        return tuple(map(_kept, own, loaded))
    are_dense = type(own) is type(loaded) is torch.Tensor and is_dense(own) and is_dense(loaded)
    if not (are_dense and is_on_device(own) and Spec.of(own) == Spec.of(loaded)):
        return loaded
    return own.copy_(loaded) if any_size or own.numel() == 1 else loaded
