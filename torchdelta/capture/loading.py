"""Putting a version into a live model: every check first, and only then any change."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from torchdelta.capture.inventory import MODEL, Entry, Inventory
from torchdelta.errors import Misfit, describe
from torchdelta.storage.chain import Chain
from torchdelta.storage.tensors import Shard, Spec, blank
from torchdelta.tables import SlotTable, plain_name

_MODULE_STATE = "_extra_state"


def is_of_model(name: str) -> bool:
    return name.startswith(MODEL)


class ModelLoad:
    """Checks the live model against a version when it is built.

    `relaid` names the tables that fit, although their layout is not what it was.
    """

    def __init__(self, chain: Chain, inventory: Inventory) -> None:
        self._chain, self._model, self._direct = chain, inventory.model, inventory.direct
        self._tables, live = inventory.tables, inventory.state["model"]
        by_handle = {id(entry.handle): entry for entry in inventory.entries.values()}
        entries = {
            key: by_handle.get(id(value)) or Entry.of(value, {})
            for key, value in live.items()
            if isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
        }
        shapes = {name: blank(spec, "meta") for name, spec in chain.specs.items()}
        stored = chain.state(shapes, "model", "tables")
        self._sinks = {name: e.records for name, e in inventory.entries.items() if e.records}
        faults = [
            *_layout_faults(stored["tables"], inventory),
            *self._faults(stored["model"], live, entries),
            *name_faults("the model", chain.manifest.keyed, self._sinks),
        ]
        refuse_misfit(chain, faults, "Build the model as it was when that step was written.")
        names = set(filter(is_of_model, chain.specs)) - chain.manifest.keyed
        self.entries = {name: entries[name.removeprefix(MODEL)] for name in names}
        handles = {name: entry.handle for name, entry in self.entries.items()}
        self._state = chain.state(handles, "model")["model"]
        # Those of them that differed between the ranks are in each rank's own state.
        self._copies = [
            (entries[key], self._state[key]) for key in self._direct if MODEL + key not in names
        ]
        layouts = inventory.state["tables"]
        self.relaid = {name for name in layouts if stored["tables"].get(name) != layouts[name]}

    def load_module_state(self) -> Callable[[], None]:
        """Loads what modules keep by `set_extra_state`, which alone may refuse. Returns an undo."""
        with ExitStack() as undo:
            for name, module in self._model.named_modules():
                key = plain_name(self._model, f"{name}.{_MODULE_STATE}".lstrip("."))
                if key in self._state:
                    earlier = copy.deepcopy(module.get_extra_state())
                    undo.callback(module.set_extra_state, earlier)
                    try:
                        module.set_extra_state(self._state[key])
                    except Exception as error:
                        fault = f"{key} was refused ({describe(error)})"
                        refuse_misfit(self._chain, [fault], "Build that module as it was.")
            return undo.pop_all().close

    def apply(self, more: Mapping[str, tuple[Shard, ...]] | None = None) -> None:
        """Fills the model's tensors and `more` in place, then loads the rest, such as buffers."""
        targets = {name: entry.shards for name, entry in self.entries.items()}
        indexed = {name: t for name, t in self._tables.items() if isinstance(t, SlotTable)}
        written = {
            table: self._chain.rows_written(
                {n for n, e in self.entries.items() if table in e.tables}
            )
            for table in indexed
        }
        # Asked for first, since it may flush a cache into the tensors.
        wrapped = self._model.state_dict(keep_vars=True)
        self._chain.fill({**targets, **(more or {})}, self._sinks)
        for entry, value in self._copies:
            if entry.replicated and entry.handle is not value:
                entry.handle.copy_(value)
        for key in list(wrapped):
            if (plain := plain_name(self._model, key)) in self._direct:
                del wrapped[key]
            else:
                wrapped[key] = self._state[plain]
        with ExitStack() as stack:
            for table in self._tables.values():
                stack.enter_context(table.already_loaded())
            # For what is filled, this is a copy to itself: free.
            self._model.load_state_dict(wrapped, **({"strict": False} if self._direct else {}))
        for name, rows in written.items():
            indexed[name].rows_loaded(rows)

    def _faults(
        self, stored: Mapping[str, Any], live: Mapping[str, Any], entries: Mapping[str, Entry]
    ) -> Iterator[str]:
        yield from name_faults("the model", stored, live)
        tied_to: dict[int, str] = {}
        for key, value in live.items():
            if key not in stored or key.endswith(_MODULE_STATE) or not torch.is_tensor(value):
                continue
            if key not in entries or any(shard.tensor.is_meta for shard in entries[key].shards):
                yield f"{key} has no memory yet (run a lazy module once, or call `to_empty`)"
            elif not isinstance(stored[key], torch.Tensor):
                yield f"{key} is a tensor only in the model"
            elif (then := Spec.of(stored[key])) != (now := entries[key].spec):
                yield f"{key} is {then} in the version and {now} in the model"
            elif MODEL + key in self._chain.specs and tied_to.setdefault(id(value), key) != key:
                yield f"{key} is tied to {tied_to[id(value)]} only in the model"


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
