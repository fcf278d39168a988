"""Putting a version into a live model: every check first, and only then any change."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn

from torchdelta._compat import drop_write_flag, is_write_flag_set, lazy_clone
from torchdelta.errors import Misfit, describe
from torchdelta.snapshot.fit import (
    Rules,
    entries_by_key,
    name_faults,
    placeholders,
    refuse_misfit,
    row_counts,
    rows_to_follow,
    stored_shapes,
    table_faults,
    tensor_faults,
)
from torchdelta.snapshot.modules import (
    EXTRA_STATE,
    BuiltBuffers,
    Modules,
    can_copy_into,
    live_state_dict,
    replace_buffer,
    reshape,
    takes,
)
from torchdelta.snapshot.state import FlatState, TensorEntry
from torchdelta.storage.chain import Chain
from torchdelta.storage.layouts import COMPRESSED
from torchdelta.storage.manifest import MODEL
from torchdelta.storage.tensors import Shard, blank, is_dense, padded
from torchdelta.tables.base import SlotTable
from torchdelta.tables.registry import plain_name
from torchdelta.writes import can_copy_on_write


class ModelLoad:
    """Loads a version into the live model. Building it checks the fit, and changes nothing.

    Attributes:
        entries: Where the stored tensors go, by name. A grown one has only its stored rows.
        grown: For each key that has gained rows, how many it had and has.
        left_out: The keys that only one side has, or that do not fit. None if it is strict.
        unmatched: What a user should be told of those.
    """

    def __init__(self, chain: Chain, flat: FlatState, *, strict: bool = True) -> None:
        self.flat, self._chain = flat, chain
        self._modules, live = Modules(flat.model), flat.state["model"]
        self._users_loaders = set(self._modules.users_loaders())
        entries, (stored, names) = entries_by_key(flat), stored_shapes(chain)
        sinks = {name: e.records for name, e in flat.entries.items() if e.records}
        misshapen = tensor_faults(stored["model"], live, entries)
        misnamed = [
            *name_faults("the model", stored["model"], live),
            *name_faults("the model", chain.manifest.keyed, sinks),
        ]
        self._sinks = {name: sink for name, sink in sinks.items() if name in chain.manifest.keyed}
        self.grown: dict[str, tuple[int, int]] = {}
        self.left_out = None if strict else stored["model"].keys() ^ live.keys()
        self.unmatched, misnamed = ([], misnamed) if strict else (misnamed, [])
        if not strict and stored["model"].keys().isdisjoint(live) and not self._sinks:
            misnamed = ["no name is the same in both", *self.unmatched]
        if not (strict or flat.for_serving):
            self._allow_for(misshapen, stored["model"], entries)
        faults = [
            *table_faults(stored["tables"], flat),
            *misnamed,
            *misshapen.values(),
            *self._tie_faults(live),
        ]
        has_grown = any(row_counts(stored["model"][key], live[key]) for key in misshapen)
        cure = "Build the model as it was when that step was written."
        if strict and (misnamed or has_grown):
            cure += " To take only what fits, pass `strict=False`."
        refuse_misfit(chain, faults, cure)
        taken = [key for key in live if key in names and key not in (self.left_out or ())]
        self._keys = {names[key]: key for key in reversed(taken)}
        self._keys |= {names[key]: key for key in taken if names[key] == MODEL + key}
        self.entries = {
            name: entries[key].first_rows(chain.specs[name]) if key in self.grown else entries[key]
            for name, key in self._keys.items()
        }
        handles = placeholders(chain) | {name: entry.handle for name, entry in self.entries.items()}
        state = chain.state(handles, "model")["model"]
        self._state = {key: state[key] for key in state if key not in (self.left_out or ())}
        for key in self.grown.keys() - names.keys():
            self._state[key] = padded(state[key], live[key])
        # Those of them that differed between the ranks are in each rank's own state.
        own = (key for key in flat.direct & self._state.keys() if key not in self._keys.values())
        self._copies = [(entries[key], self._state[key]) for key in own]

    @classmethod
    def reshaping(
        cls,
        chain: Chain,
        flatten: Callable[[], FlatState],
        built: BuiltBuffers,
        undo: ExitStack,
        rules: Rules,
    ) -> ModelLoad:
        """The same, after any tensors whose size the model does not know yet are given theirs.

        That changes the model, and `undo` gets what puts it back.
        """
        live = flatten()
        with suppress(Misfit):
            exact = cls(chain, live)
            return exact if rules.strict else cls(chain, live, strict=False)
        (stored, _), state, modules = stored_shapes(chain), live.state["model"], Modules(live.model)
        unlike = stored["model"].keys() ^ state.keys()
        unlike |= tensor_faults(stored["model"], state, entries_by_key(live)).keys()
        values = {key: stored["model"].get(key) for key in sorted(unlike - live.direct)}
        extra = {key: value for key, value in stored["model"].items() if key.endswith(EXTRA_STATE)}
        load = partial(_load_state_dict, modules, live)
        if extra and values:  # A module may size its tensors from that.
            earlier = {key: state[key] for key in extra.keys() & state.keys()}
            undo.callback(load, _copy_but(set(), earlier))
        resized = {*(stored["resized"] or ()), *built.resized()}
        rows = rows_to_follow(values, state, modules, resized, rules)
        reshape(modules, values, resized, rows, lambda sized: load({**extra, **sized}), undo)
        return cls(chain, flatten(), strict=rules.strict)

    def _allow_for(
        self,
        misshapen: dict[str, str],
        stored: Mapping[str, Any],
        entries: Mapping[str, TensorEntry],
    ) -> None:
        """Takes out of `misshapen` what has grown, and what can be left as it was built."""
        assert self.left_out is not None
        for key, entry in ((key, entries.get(key)) for key in list(misshapen)):
            rows = entry and row_counts(stored[key], blank(entry.spec, "meta"))
            if entry and any(shard.tensor.is_meta for shard in entry.shards):
                continue
            if rows and rows[0] < rows[1]:
                self.grown[key] = rows
                self.unmatched.append(f"{key} has {rows[1] - rows[0]:,} new rows")
                del misshapen[key]
            elif entry and not entry.tables:
                self.left_out.add(key)
                self.unmatched.append(misshapen.pop(key))

    def try_out(self, undo: ExitStack) -> None:
        """Lets the modules' own loading code refuse now, while `undo` can still put all back."""
        if not self._users_loaders:
            return
        live, common = self.flat.state["model"], {id(e.handle) for e in self.entries.values()}
        undo.callback(self._load, _copy_but(common, live))
        try:
            self._load(_copy_but(common, self._state))  # A loader may keep what it is given.
        except Exception as error:
            fault = f"a module refused its saved state ({describe(error)})"
            refuse_misfit(self._chain, [fault], "Build that module as it was.")

    def apply(self, more: Mapping[str, tuple[Shard, ...]] | None = None) -> None:
        """Fills the model's tensors and `more` in place, then loads the rest, such as buffers."""
        targets = {name: entry.shards for name, entry in self.entries.items()}
        indexed = {n: t for n, t in self.flat.tables.items() if isinstance(t, SlotTable)}
        written = {
            table: self._chain.rows_written(
                {n for n, e in self.entries.items() if table in e.tables}
            )
            for table in indexed
        }
        # Asked for first, since it may flush a cache into the tensors.
        wrapped = live_state_dict(self.flat.model)
        self._chain.fill({**targets, **(more or {})}, self._sinks)
        for entry, value in self._copies:
            if entry.replicated and entry.handle is not value:
                entry.handle.copy_(value)
        self._follow_moved_shards(wrapped)
        self._load(self._state, wrapped)
        for name, rows in written.items():
            indexed[name].rows_loaded(rows)
        for table in self.flat.tables.values():
            table.purge_cache()

    @torch.no_grad()
    def _follow_moved_shards(self, wrapped: Mapping[str, Any]) -> None:
        """Older FSDP2 gives an uneven shard new memory at each load, and so in `try_out`."""
        entries = entries_by_key(self.flat) if self._users_loaders else {}
        for key, value in wrapped.items():
            entry = entries.get(plain_name(self.flat.model, key))
            local = value.to_local() if hasattr(value, "to_local") else None
            if entry and entry.shards and local is not None and is_dense(local):
                filled = entry.shards[0].tensor
                if filled.untyped_storage() is not local.untyped_storage():
                    local.copy_(filled)

    @torch.no_grad()
    def _load(self, values: Mapping[str, Any], wrapped: Any = None) -> None:
        """Parameters are filled in place, so a loader is given the very tensors that it writes to.

        The user's may clear one first. So it gets copies, or for a table only if it does write.
        """
        load = partial(_load_state_dict, self._modules, self.flat)
        copies, lazy = dict[str, torch.Tensor](), dict[str, torch.Tensor]()
        for key, own, has_rows in self._under_users_loaders():
            filled = self._state[key]
            is_table = has_rows and own.is_set_to(filled)
            if is_table and own.is_cpu and can_copy_on_write(own):
                lazy[key] = lazy_clone(own.data)
            elif own.untyped_storage() is filled.untyped_storage():  # A loader may have moved it.
                copies[key] = filled.to("cpu" if is_table else filled.device, copy=True)

        def overwritten() -> dict[str, torch.Tensor]:
            return {k: v for k, v in lazy.items() if not is_write_flag_set(self._state[k])}

        try:
            try:
                load({**values, **copies}, wrapped)
            except Exception:
                if not overwritten():  # Otherwise it may only have minded the shared memory.
                    raise
            if tables := overwritten():
                load({**values, **copies, **tables})
        except BaseException:
            for key, earlier in (copies | overwritten()).items():
                self._state[key].copy_(earlier)
            raise
        for key in list(lazy):  # A replica has many threads, and no tracker to need the flag.
            del lazy[key]
            drop_write_flag(self._state[key])

    def _under_users_loaders(self) -> Iterator[tuple[str, torch.Tensor, bool]]:
        for name, key in self._keys.items() if self._users_loaders else ():
            module, own_name = self._modules.owner(key)
            own = getattr(module, own_name, None)
            is_exposed = not self._users_loaders.isdisjoint(self._modules.loaders(key))
            if is_exposed and isinstance(own, nn.Parameter) and key not in self.flat.direct:
                yield key, own, bool(self.entries[name].tables)

    def _tie_faults(self, live: Mapping[str, Any]) -> Iterator[str]:
        tied_to: dict[int, str] = {}
        for key, value in live.items():
            if MODEL + key in self._chain.specs and tied_to.setdefault(id(value), key) != key:
                yield f"{key} is tied to {tied_to[id(value)]} only in the model"


@torch.no_grad()
def _load_state_dict(
    modules: Modules, live: FlatState, values: Mapping[str, Any], wrapped: Any = None
) -> None:
    """Loads the model's own state dict, with `values` by plain key in place of what it has."""
    model, unplaced = live.model, dict(values)
    wrapped = live_state_dict(model) if wrapped is None else wrapped
    taken_by: dict[int, Any] = {}  # One buffer may have two names, which had a tensor each.
    for key, own in list(wrapped.items()):
        plain = plain_name(model, key)
        wrapped[key] = value = unplaced.pop(plain, own)
        is_taken = taken_by.setdefault(id(own), value) is not value
        if plain in live.direct or _assign(modules, plain, own, value, is_taken=is_taken):
            del wrapped[key]
    wrapped.update({modules.wrapped_key(key): value for key, value in unplaced.items()})
    with live.loading():
        # For what is filled, this is a copy to itself: free. The names have been checked.
        options = {"strict": False} if takes(model.load_state_dict, "strict") else {}
        model.load_state_dict(wrapped, **options)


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
