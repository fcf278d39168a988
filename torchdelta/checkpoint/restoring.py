"""One rank's restore of the model and its optimizers."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from torchdelta.capture.inventory import Entry, Inventory, parameters_of
from torchdelta.capture.loading import ModelLoad, is_of_model, name_faults, refuse_misfit
from torchdelta.capture.recorder import CHECKPOINT
from torchdelta.checkpoint.gradients import laid_out_as
from torchdelta.storage.chain import Chain
from torchdelta.storage.tensors import Spec
from torchdelta.tracking import ModelDeltaTracker


class Restore:
    """Building it checks the version against the live objects, and changes none of them."""

    def __init__(self, chain: Chain, tracker: ModelDeltaTracker, extras: Iterable[str]) -> None:
        if chain.manifest.purpose != CHECKPOINT:
            faults = ["it is a published model, with no optimizer or position"]
            refuse_misfit(chain, faults, "Read it with a Subscriber or `load_state_dict`.")
        self.chain, self._optimizers = chain, tracker.optimizers
        self.model = ModelLoad(chain, tracker.model, for_serving=False)
        live = Inventory(tracker.model, tracker.optimizers, for_serving=False)
        self._live_optimizers = live.state["optimizers"]
        self._moments = {
            name: _moment(name, spec, live)
            for name, spec in chain.specs.items()
            if not is_of_model(name)
        }
        handles = {name: e.handle for name, e in (self.model.entries | self._moments).items()}
        self.state = chain.state(handles, "optimizers", "extra", "position", "gradients")
        refuse_misfit(
            chain, list(self._optimizer_faults()), "Give the tracker the optimizers that it had."
        )
        missing = [
            f"it has no extra[{name!r}]" for name in extras if name not in self.state["extra"]
        ]
        refuse_misfit(chain, missing, "Leave that out of `extra`.")

    @torch.no_grad()
    def apply(self) -> None:
        self.model.apply({name: entry.shards for name, entry in self._moments.items()})
        pairs = zip(self.state["optimizers"], self._live_optimizers, strict=True)
        for optimizer, (stored, live) in zip(self._optimizers, pairs, strict=True):
            for name, parameter in live["loose"].items():
                parameter.copy_(stored["loose"][name])
            _load_optimizer(optimizer, stored["saved"])

    def _optimizer_faults(self) -> Iterator[str]:
        stored_all, live_all = self.state["optimizers"], self._live_optimizers
        if len(stored_all) != len(live_all):
            yield f"it has {len(stored_all)} optimizers and the tracker {len(live_all)}"
            return
        for index, (stored, live) in enumerate(zip(stored_all, live_all, strict=True)):
            owner = f"optimizer {index}"
            if stored["kind"] != live["kind"]:
                yield f"{owner} was {stored['kind']} and is now {live['kind']}"
            elif set(stored["names"]) != set(live["names"]):
                yield from name_faults(owner, stored["names"], live["names"])
            elif _grouping(stored) != _grouping(live):
                yield f"{owner} has its parameters in another order, or in other groups"


def _moment(name: str, spec: Spec, live: Inventory) -> Entry:
    """Where an optimizer's tensor goes: in place if it exists, so that no second copy is made."""
    if name in live.entries and live.entries[name].spec == spec:
        return live.entries[name]
    return live.shard_like(name.partition("/")[2].rpartition("/")[0], spec)


def _grouping(state: dict[str, Any]) -> tuple[Any, ...]:
    sizes = [len(group["params"]) for group in state["saved"].get("param_groups", [])]
    return state["names"], sizes, {name: Spec.of(p) for name, p in state["loose"].items()}


def _load_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    optimizer.load_state_dict(saved)
    # Torch casts all state to its parameter's dtype, which rounds float32 moments of a half table.
    for index, parameter in enumerate(parameters_of(optimizer)):
        stored, loaded = saved["state"].get(index), optimizer.state.get(parameter, {})
        for key, value in stored.items() if isinstance(stored, dict) else ():
            cast = loaded.get(key)
            if isinstance(value, torch.Tensor) and isinstance(cast, torch.Tensor):
                kept = cast if cast.dtype == value.dtype else value.to(cast.device)
                loaded[key] = laid_out_as(parameter, kept)
            elif isinstance(value, str | bytes):  # These it takes for lists, and garbles.
                loaded[key] = value
