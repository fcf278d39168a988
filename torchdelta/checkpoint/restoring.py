"""One rank's restore of the model and its optimizers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack

import torch

from torchdelta.checkpoint.gradients import Gradients
from torchdelta.checkpoint.matching import matches
from torchdelta.checkpoint.optimizers import OptimizerLoad
from torchdelta.optimizer_steps import parameters_of
from torchdelta.pipeline import rng
from torchdelta.pipeline.position import Position
from torchdelta.snapshot.fit import placeholders, refuse_misfit
from torchdelta.snapshot.loading import ModelLoad
from torchdelta.snapshot.state import OPTIMIZER, FlatState, TensorEntry
from torchdelta.storage.chain import Chain
from torchdelta.storage.manifest import is_of_model
from torchdelta.storage.tensors import Spec
from torchdelta.tables.optimizers import is_partitioned, local_optimizer
from torchdelta.tables.registry import torchrec_support

_OF_MODEL = ("optimizers", "wrappers", "rules", "hidden", "tables")
_PARTS = (*_OF_MODEL, "extra", "extra_devices", "position", "ddp")
_GRADIENTS = ("gradients", "gradient_places")


class Restore:
    """Building it checks the version against the live objects, and changes none of them.

    `gradients` has this rank's pending ones, for the layout that it has now. `unmatched` says what
    a restore that is not strict leaves as it was built.
    """

    def __init__(
        self,
        chain: Chain,
        model: ModelLoad,
        extras: Iterable[str],
        gradients: Gradients,
        *,
        is_same_size: bool,
    ) -> None:
        self._model, live = model, model.flat
        self.chain, self.is_same_size = chain, is_same_size
        namesakes = {n.partition("/")[2]: e for n, e in live.entries.items() if not is_of_model(n)}
        unused = placeholders(chain)
        is_used = _used_moments(chain, model, unused)
        self._moments = {
            name: _moment(name, spec, model, namesakes)
            for name, spec in chain.specs.items()
            if name.startswith(OPTIMIZER) and is_used(name)
        }
        targets = self._model.entries | self._moments
        handles = unused | {name: entry.handle for name, entry in targets.items()}
        self.state = chain.state(handles, *_PARTS, *_GRADIENTS)
        others = self._keep_own_partition(live, handles)
        rng.check(Position.from_state(self.state["position"])[1])
        if not is_same_size:
            self.state["hidden"] = None  # It is of a rank that had other rows.
        support = torchrec_support("restoring")
        load = support.PlannedLoad if support else OptimizerLoad
        self._optimizers: OptimizerLoad = load(self.state, handles, chain.specs, model)
        cure = "Give the tracker the optimizers that it had, or read with `load_state_dict`."
        refuse_misfit(chain, self._optimizers.faults, cure)
        stored = self.state["extra"].keys()
        missing = [f"it has no extra[{name!r}]" for name in extras if name not in stored]
        cure = "Leave that out of `extra`, or pass `strict=False`."
        refuse_misfit(chain, missing if model.left_out is None else [], cure)
        self.unmatched = [*model.unmatched, *self._optimizers.unmatched, *missing]
        self.gradients, size = self.state["gradients"], chain.manifest.world_size
        if model.unmatched or not (is_same_size and self._optimizers.is_same_layout):
            ranks = (chain.state(handles, *_GRADIENTS, rank=rank) for rank in range(size))
            is_pending = any(map(torch.is_tensor, self.gradients))
            self.gradients = gradients.moved(ranks, size) if is_pending else None
        shards = {name: entry.shards for name, entry in targets.items()} | dict.fromkeys(others, ())
        read = targets.keys() | (chain.manifest.keyed & live.entries.keys())
        if model.left_out is not None:
            shards |= {n: () for n in chain.specs.keys() - read if not n.startswith("plan/")}
        keyed = {name: entry.records for name, entry in live.entries.items() if entry.records}
        chain.check(shards, {name: table.share for name, table in keyed.items() if table.share})

    def try_out(self, undo: ExitStack) -> None:
        """Lets the user's own loading code refuse now, while `undo` can still put all back."""
        self._model.try_out(undo)
        refuse_misfit(self.chain, list(self._optimizers.try_out(undo)), "Build it as it was.")

    @torch.no_grad()
    def apply(self) -> None:
        self._model.apply({name: entry.shards for name, entry in self._moments.items()})
        self._optimizers.apply()

    def _keep_own_partition(self, live: FlatState, handles: dict[str, torch.Tensor]) -> set[str]:
        """Leaves each partitioned optimizer this rank's state. Returns the other ranks' tensors."""
        others: set[str] = set()
        pairs = zip(live.optimizers, self.state["optimizers"], strict=False)
        for number, (optimizer, stored) in enumerate(pairs):
            if not is_partitioned(optimizer):
                continue
            state = stored["saved"]["state"]
            is_same = self.is_same_size and not self._model.grown
            for rank in () if is_same else range(self.chain.manifest.world_size):
                theirs = self.chain.state(handles, "optimizers", rank=rank)["optimizers"]
                state |= theirs[number]["saved"]["state"]
            own = set(map(id, parameters_of(local_optimizer(optimizer))))
            members = zip(stored["names"], parameters_of(optimizer), strict=False)
            foreign = {n: name for n, (name, each) in enumerate(members) if id(each) not in own}
            stored["saved"]["state"] = {n: state[n] for n in state.keys() - foreign.keys()}
            folders = {f"optimizer{number}/{name}" for name in foreign.values()}
            others |= {name for name in self._moments if name.rpartition("/")[0] in folders}
        self._moments = {name: self._moments[name] for name in self._moments.keys() - others}
        return others


def _used_moments(
    chain: Chain, model: ModelLoad, unused: dict[str, torch.Tensor]
) -> Callable[[str], bool]:
    """Says of an optimizer's stored tensor, by its name, whether a live optimizer takes it."""
    if (left_out := model.left_out) is None:
        return bool
    stored = chain.state(unused, "optimizers", "rules")
    found = matches(stored["optimizers"], model.flat.state["optimizers"], left_out)
    taken = {f"{OPTIMIZER}{number}/{key}" for each in found for key, number in each.items()}
    is_planned = bool(stored["rules"] or getattr(model.flat, "planned", None))

    def is_used(name: str) -> bool:
        folder = name.rpartition("/")[0]
        is_loaded = is_planned and folder.partition("/")[2] not in left_out
        return is_loaded or name in taken or folder in taken

    return is_used


def _moment(
    name: str, spec: Spec, model: ModelLoad, namesakes: dict[str, TensorEntry]
) -> TensorEntry:
    """Where an optimizer's tensor goes: in place if it exists, so that no second copy is made."""
    key = (own_name := name.partition("/")[2]).rpartition("/")[0]
    then, now = model.grown.get(key, (None, 0))
    wanted = Spec(spec.dtype, (now, *spec.shape[1:])) if spec.shape[:1] == (then,) else spec
    entry = model.flat.entries.get(name) or namesakes.get(own_name)
    if not (entry and entry.spec == wanted):
        entry = model.flat.moment_like(key, wanted)
        for shard in () if wanted == spec else entry.shards:
            shard.tensor.zero_()
    return entry if wanted == spec else entry.first_rows(spec)
