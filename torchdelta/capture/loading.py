"""Putting a version into a live model: every check first, and only then any change."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from torchdelta.capture.inventory import Entry, Inventory
from torchdelta.capture.module_state import (
    BuiltBuffers,
    Modules,
    can_copy_into,
    replace_buffer,
    reshape,
    spec_of,
)
from torchdelta.errors import Misfit, describe
from torchdelta.storage.chain import Chain
from torchdelta.storage.layouts import COMPRESSED
from torchdelta.storage.manifest import MODEL, is_of_model
from torchdelta.storage.tensors import Shard, blank, is_dense
from torchdelta.tables import SlotTable, plain_name

_MODULE_STATE = "_extra_state"


class ModelLoad:
    """Checks the live model against a version when it is built.

    `relaid` names the tables that fit, although their layout is not what it was.
    """

    def __init__(self, chain: Chain, inventory: Inventory) -> None:
        self.inventory, self._chain = inventory, chain
        self._modules, live = Modules(inventory.model), inventory.state["model"]
        entries, stored = _entries_by_key(inventory), _stored_shapes(chain)
        self._sinks = {name: e.records for name, e in inventory.entries.items() if e.records}
        faults = [
            *_layout_faults(stored["tables"], inventory),
            *name_faults("the model", stored["model"], live),
            *_tensor_faults(stored["model"], live, entries).values(),
            *self._tie_faults(live),
            *name_faults("the model", chain.manifest.keyed, self._sinks),
        ]
        refuse_misfit(chain, faults, "Build the model as it was when that step was written.")
        names = set(filter(is_of_model, chain.specs)) - chain.manifest.keyed
        self.entries = {name: entries[name.removeprefix(MODEL)] for name in names}
        handles = {name: entry.handle for name, entry in self.entries.items()}
        self._state = chain.state(handles, "model")["model"]
        # Those of them that differed between the ranks are in each rank's own state.
        self._copies = [
            (entries[key], self._state[key]) for key in inventory.direct if MODEL + key not in names
        ]
        layouts = inventory.state["tables"]
        self.relaid = {name for name in layouts if stored["tables"].get(name) != layouts[name]}

    @classmethod
    def reshaping(
        cls, chain: Chain, inventory: Callable[[], Inventory], built: BuiltBuffers, undo: ExitStack
    ) -> ModelLoad:
        """The same, after any tensors whose size the model does not know yet are given theirs.

        That changes the model, and `undo` gets what puts it back.
        """
        live = inventory()
        with suppress(Misfit):
            return cls(chain, live)
        stored, state, modules = _stored_shapes(chain), live.state["model"], Modules(live.model)
        unlike = stored["model"].keys() ^ state.keys()
        unlike |= _tensor_faults(stored["model"], state, _entries_by_key(live)).keys()
        values = {key: stored["model"].get(key) for key in sorted(unlike - live.direct)}
        resized = {*(stored["resized"] or ()), *built.resized()}
        reshape(modules, values, resized, partial(_load_state_dict, modules, live), undo)
        return cls(chain, inventory())

    def try_out(self, undo: ExitStack) -> None:
        """Lets the modules' own loading code refuse now, while `undo` can still put all back."""
        if not self._modules.may_refuse():
            return
        live, common = self.inventory.state["model"], {id(e.handle) for e in self.entries.values()}
        undo.callback(_load_state_dict, self._modules, self.inventory, _copy_but(common, live))
        try:
            # A copy, since a loader may keep or consume what it is given.
            _load_state_dict(self._modules, self.inventory, _copy_but(common, self._state))
        except Exception as error:
            fault = f"a module refused its saved state ({describe(error)})"
            refuse_misfit(self._chain, [fault], "Build that module as it was.")

    def apply(self, more: Mapping[str, tuple[Shard, ...]] | None = None) -> None:
        """Fills the model's tensors and `more` in place, then loads the rest, such as buffers."""
        targets = {name: entry.shards for name, entry in self.entries.items()}
        indexed = {n: t for n, t in self.inventory.tables.items() if isinstance(t, SlotTable)}
        written = {
            table: self._chain.rows_written(
                {n for n, e in self.entries.items() if table in e.tables}
            )
            for table in indexed
        }
        # Asked for first, since it may flush a cache into the tensors.
        wrapped = self.inventory.model.state_dict(keep_vars=True)
        self._chain.fill({**targets, **(more or {})}, self._sinks)
        for entry, value in self._copies:
            if entry.replicated and entry.handle is not value:
                entry.handle.copy_(value)
        _load_state_dict(self._modules, self.inventory, self._state, wrapped)
        for name, rows in written.items():
            indexed[name].rows_loaded(rows)

    def _tie_faults(self, live: Mapping[str, Any]) -> Iterator[str]:
        tied_to: dict[int, str] = {}
        for key, value in live.items():
            if MODEL + key in self._chain.specs and tied_to.setdefault(id(value), key) != key:
                yield f"{key} is tied to {tied_to[id(value)]} only in the model"


@torch.no_grad()
def _load_state_dict(
    modules: Modules, live: Inventory, values: Mapping[str, Any], wrapped: Any = None
) -> None:
    """Loads the model's own state dict, with `values` by plain key in place of what it has."""
    model, unplaced, is_partial = live.model, dict(values), False
    wrapped = model.state_dict(keep_vars=True) if wrapped is None else wrapped
    taken_by: dict[int, Any] = {}  # One buffer may have two names, which had a tensor each.
    for key, own in list(wrapped.items()):
        plain = plain_name(model, key)
        wrapped[key] = value = unplaced.pop(plain, own)
        is_taken = taken_by.setdefault(id(own), value) is not value
        if plain in live.direct or _assign(modules, plain, own, value, is_taken=is_taken):
            del wrapped[key]
            is_partial = True
    wrapped.update({modules.wrapped_key(key): value for key, value in unplaced.items()})
    with ExitStack() as stack:
        for table in live.tables.values():
            stack.enter_context(table.already_loaded())
        # For what is filled, this is a copy to itself: free.
        model.load_state_dict(wrapped, **({"strict": False} if is_partial else {}))


def _assign(modules: Modules, key: str, own: Any, value: Any, *, is_taken: bool) -> bool:
    """Puts a value in place that `load_state_dict` could not copy in. Returns whether it did."""
    if not (torch.is_tensor(own) and torch.is_tensor(value)) or nn.parameter.is_lazy(own):
        return False
    if own.layout in COMPRESSED and own is not value:
        own.resize_as_sparse_(value)  # Torch copies only between equal numbers of elements.
    module, name = modules.owner(key)
    if module is None or module._buffers.get(name) is not own:
        return False
    if can_copy_into(own) and not is_taken:
        return False
    replace_buffer(modules, key, value)
    return True


def _copy_but(left_out: set[int], state: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of the state, with its ties, and without the tensors of these `id`s."""
    copies = {id(value): _copied(value) for value in state.values() if id(value) not in left_out}
    return {key: copies[id(value)] for key, value in state.items() if id(value) in copies}


def _copied(value: Any) -> Any:
    if not torch.is_tensor(value):
        return copy.deepcopy(value)
    return value if nn.parameter.is_lazy(value) else value.detach().clone()


def _stored_shapes(chain: Chain) -> dict[str, Any]:
    shapes = {name: blank(spec, "meta") for name, spec in chain.specs.items()}
    return chain.state(shapes, "model", "tables", "resized")


def _entries_by_key(inventory: Inventory) -> dict[str, Entry]:
    by_handle = {id(entry.handle): entry for entry in inventory.entries.values()}
    return {
        key: by_handle.get(id(value)) or Entry.of(value, {})
        for key, value in inventory.state["model"].items()
        if id(value) in by_handle or (torch.is_tensor(value) and is_dense(value))
    }


def _tensor_faults(
    stored: Mapping[str, Any], live: Mapping[str, Any], entries: Mapping[str, Entry]
) -> dict[str, str]:
    """What does not fit, by key."""
    faults = {}
    for key, value in live.items():
        if key not in stored or key.endswith(_MODULE_STATE) or not torch.is_tensor(value):
            continue
        shards = [shard.tensor for shard in entries[key].shards] if key in entries else [value]
        if any(shard.is_meta for shard in shards):
            faults[key] = f"{key} has no memory yet (call `to_empty`)"
        elif not torch.is_tensor(stored[key]):
            faults[key] = f"{key} is a tensor only in the model"
        else:
            then, now = _form(stored[key]), entries[key].spec if key in entries else _form(value)
            if str(then) != str(now):
                faults[key] = f"{key} is {then} in the version and {now} in the model"
    return faults


def _form(tensor: torch.Tensor) -> str:
    if nn.parameter.is_lazy(tensor):
        return "uninitialised"
    layout = "" if tensor.layout is torch.strided else f" in {tensor.layout}"
    return f"{spec_of(tensor) or 'nested'}{layout}"


def _layout_faults(stored: Mapping[str, Any], live: Inventory) -> Iterator[str]:
    for name in sorted(stored.keys() & live.tables.keys()):
        for fault in live.tables[name].layout_faults(stored[name], for_serving=live.for_serving):
            yield f"table {name!r} {fault}"


def name_faults(owner: str, stored: Iterable[str], live: Iterable[str]) -> Iterable[str]:
    stored, live = set(stored), set(live)
    if stored - live:
        yield f"{owner} lacks {_some(stored - live)}"
    if live - stored:
        yield f"the version lacks {_some(live - stored)}"


def refuse_misfit(chain: Chain, faults: list[str], cure: str) -> None:
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise Misfit(
            f"step {chain.manifest.step:,} in {chain.log} does not fit: {'; '.join(faults[:5])}"
            f"{more}. Nothing was changed. {cure}"
        )


def _some(names: set[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(sorted(names)[:5]) + more
