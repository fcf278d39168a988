"""The live tensors of a model and its optimizers, under the names that versions use."""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer

from torchdelta.config import CONFIG
from torchdelta.snapshot.modules import live_state_dict
from torchdelta.storage import tagged
from torchdelta.storage.blocks import row_blocks
from torchdelta.storage.finite import is_finite
from torchdelta.storage.manifest import MODEL
from torchdelta.storage.tensors import DTYPES, Shard, Spec, blank, dtype_name, is_storable
from torchdelta.tables.base import RecordTable, RowTable, Table
from torchdelta.tables.layout import is_distributed, is_dtensor, placement_of
from torchdelta.tables.optimizers import (
    local_optimizer,
    state_dict_of,
    state_of,
    with_wrapped,
    working_optimizers,
    wrapped_left_out,
)
from torchdelta.tables.registry import TableFinder, plain_name, table_weights, torchrec_support
from torchdelta.writes import account_for

OPTIMIZER, RECORDS = "optimizer", "records"


class TensorEntry(NamedTuple):
    """A tensor that the ranks have in common. `handle` stands for it in the state dicts.

    Each rank has the whole of a `replicated` one, and `shards` of any other, which are `spare` if
    another rank writes them. The rows in its `dirty_sets` describe it: those of its `tables`, or
    of a parameter that is compared. With none it is always written whole, unless it is `constant`.
    A keyed one has no shards and no number of rows, and is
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
    dirty_sets: tuple[str, ...] = ()

    @classmethod
    def of(cls, tensor: torch.Tensor, tables: Mapping[str, RowTable]) -> TensorEntry:
        if is_distributed(tensor):
            return cls(*placement_of(tensor), tensor)
        place = next(iter(tables.values())).layout.place if tables else placement_of
        spec, shards, replicated, spare = place(tensor)
        handle = shards[0].tensor if replicated else tensor.detach()
        if tables:
            account_for([handle] if replicated else [handle, *(shard.tensor for shard in shards)])
        return cls(
            spec, shards, replicated, spare, handle, tuple(tables), None, False, tuple(tables)
        )

    def first_rows(self, spec: Spec) -> TensorEntry:
        """The part of it that a tensor with fewer rows fills. Its `handle` stays whole."""
        shards = [Shard(t[: max(0, spec.shape[0] - at[0])], at) for t, at in self.shards]
        account_for(shard.tensor for shard in shards)
        return self._replace(spec=spec, shards=tuple(each for each in shards if len(each.tensor)))

    def is_finite(self) -> bool:
        """Reads this rank's live values, as far as the first NaN or infinity."""
        if self.records:
            return all(is_finite(records) for _, records in self.records.snapshot())
        tensors = [torch.atleast_1d(shard.tensor) for shard in self.shards]
        return all(is_finite(t[slice(*rows)]) for t in tensors for rows in row_blocks(Spec.of(t)))


class EntryCache:
    """What one version's FlatState can take over from the last: all that has not moved."""

    def __init__(self, model: nn.Module) -> None:
        self._finder = TableFinder(model)
        self._tables: dict[str, Table] | None = None
        self._entries: dict[str, tuple[TensorEntry, object]] = {}

    def tables(self) -> dict[str, Table]:
        if (tables := self._finder.find()) is not self._tables:
            self.clear()
        self._tables = tables
        return tables

    def entry(self, name: str, tensor: torch.Tensor, tables: Mapping[str, RowTable]) -> TensorEntry:
        if is_distributed(tensor):
            return TensorEntry.of(tensor, tables)
        if known := self._entries.get(name):
            entry = known[0]
            is_alike = entry.tables == tuple(tables) and tensor.dtype == entry.handle.dtype
            if is_alike and tensor.is_set_to(entry.handle):
                return entry
        entry, entries, on_drop = TensorEntry.of(tensor, tables), self._entries, None
        account_for([entry.handle])
        # An entry must not keep a dropped moment's memory. Torch cannot swap a parameter that has
        # a weak reference.
        if not isinstance(tensor, nn.Parameter):
            on_drop = weakref.ref(tensor, lambda _: entries.pop(name, None))
        entries[name] = entry, on_drop
        return entry

    def clear(self) -> None:
        self._entries.clear()


def flat_state(
    model: nn.Module,
    optimizers: Sequence[Optimizer] | None,
    *,
    for_serving: bool,
    cache: EntryCache | None = None,
) -> FlatState:
    """The state of the model, and of its optimizers unless they are None."""
    support = torchrec_support("state")
    kind = support.PlannedState if support else FlatState
    return kind(model, optimizers, cache or EntryCache(model), for_serving=for_serving)


class FlatState:
    """A view of the live state, by which it is saved and restored. Nothing in it is a copy.

    Attributes:
        state: The state dicts, with an entry's `handle` in place of each such tensor.
        entries: The parameters and moments, by the names that versions use.
        sources: The program's own tensor for each entry that is neither a table's nor sharded.
        direct: The keys whose entries the model's `load_state_dict` would not know.
        rules: What this rank alone knows of the optimizers, and every rank must store.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[Optimizer] | None,
        cache: EntryCache,
        *,
        for_serving: bool,
    ) -> None:
        self.model, self.for_serving, self.tables = model, for_serving, cache.tables()
        self._cache = cache
        self.state: dict[str, Any] = {}
        self.entries: dict[str, TensorEntry] = {}
        self.sources: dict[str, torch.Tensor] = {}
        self.direct: set[str] = set()
        self.rules: dict[str, Any] = {}
        self.optimizers: list[Optimizer] = []
        self._owners: dict[int, dict[str, RowTable]] = {}
        self._keys: dict[int, str] = {}
        self._by_key: dict[str, torch.Tensor] = {}
        self._add_tables()
        self._add_model(self._stand_ins())
        if optimizers is not None:
            self._add_optimizers(optimizers)

    def moment_like(self, key: str, spec: Spec) -> TensorEntry:
        """New memory for a tensor that goes with the model's `key`, and is sharded as that is."""
        parameter: Any = self._by_key.get(key)
        if is_dtensor(parameter) and parameter.shape == spec.shape:
            return TensorEntry.of(torch.empty_like(parameter.detach(), dtype=spec.dtype), {})
        tables = self._owners.get(id(parameter), {})
        for table in tables.values():
            rows = table.layout.blank_rows(spec) if table.layout.span else None
            if rows is not None:
                return TensorEntry.of(rows, tables)._replace(spec=spec)
        entry = TensorEntry.of(blank(spec, "cpu" if parameter is None else parameter.device), {})
        # It may become a table's moment, whose tracker must not take our views for a user's.
        account_for([entry.handle, *(shard.tensor for shard in entry.shards)])
        return entry

    def encoded_rules(self) -> dict[str, str]:
        """`rules` as text, to send to the other ranks. Their only tensors are single numbers."""

        def inline(tensor: torch.Tensor) -> str:
            return json.dumps([dtype_name(tensor.dtype), tensor.tolist()])

        return {
            key: json.dumps(tagged.encode(rule, inline, key)) for key, rule in self.rules.items()
        }

    def loading(self) -> AbstractContextManager[None]:
        """A block in which the model's `load_state_dict` can do without the `direct` keys."""
        return nullcontext()

    def _stand_ins(self) -> dict[str, torch.Tensor]:
        """The tensors that are stored in place of what the state dict has, by its keys."""
        return {}

    def _store_apart(self, key: str, kind: str, group: Mapping[str, Any], state: Any) -> bool:
        """A chance to keep a parameter's `state` out of its optimizer's. Returns whether it did."""
        return False

    def _add_tables(self) -> None:
        self.state["tables"] = {}
        for name, table in self.tables.items():
            if settings := table.settings(for_serving=self.for_serving):
                self.state["tables"][name] = settings
            if isinstance(table, RowTable):
                table.refresh()
                for tensor in table.row_tensors().values():
                    self._owners.setdefault(id(tensor), {})[name] = table
            elif isinstance(table, RecordTable):
                spec = Spec(torch.float32, (0, table.width(for_serving=self.for_serving)))
                entry = TensorEntry(spec, (), False, False, blank(spec), (name,), table)
                entry = entry._replace(dirty_sets=entry.tables)
                self.entries[MODEL + f"{name}.{RECORDS}".lstrip(".")] = entry

    def _add_model(self, stand_ins: dict[str, torch.Tensor]) -> None:
        state = self.state["model"] = {}
        for wrapped_key, value in live_state_dict(self.model).items():
            key = plain_name(self.model, wrapped_key)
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
                value = self._add_parameter(key, value, tables)
            state[key] = value

    def _add_parameter(self, key: str, value: Any, tables: dict[str, RowTable]) -> torch.Tensor:
        handle, entry = self._add(MODEL + key, value, tables), self.entries[MODEL + key]
        if not tables and _is_worth_comparing(value, entry.spec):
            # No tracker follows a table that is a DTensor, but it is published as one.
            is_table = is_dtensor(value) and id(value) in self._table_weights
            named = (key.rpartition(".")[0],) if is_table else ()
            self.entries[MODEL + key] = entry._replace(tables=named, dirty_sets=(MODEL + key,))
        return handle

    @cached_property
    def _table_weights(self) -> set[int]:
        return set(map(id, table_weights(self.model)))

    def _add_optimizers(self, given: Sequence[Optimizer]) -> None:
        self.optimizers = working_optimizers(self.model, given)
        self.state["optimizers"] = [
            self._optimizer_state(f"{OPTIMIZER}{index}/", optimizer)
            for index, optimizer in enumerate(self.optimizers)
        ]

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
            moments = saved["state"].get(index)
            if self._store_apart(name, kind, group, moments):
                saved["state"].pop(index, None)
            elif isinstance(moments, dict):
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
                if not tables:
                    self._compare_with(MODEL + name, (f"{prefix}{name}/{key}" for key in moments))
        return record | {"saved": saved}

    def _compare_with(self, parameter: str, moments: Iterable[str]) -> None:
        """Gives the moments that have a row for each of the parameter's its dirty set."""
        weight = self.entries.get(parameter)
        for name in moments if weight and weight.dirty_sets else ():
            entry = self.entries.get(name)
            if weight and entry and entry.spec.shape[:1] == weight.spec.shape[:1]:
                self.entries[name] = entry._replace(dirty_sets=weight.dirty_sets)

    def _moment(self, name: str, value: Any, tables: dict[str, RowTable], *, is_own: bool) -> Any:
        """`is_own` says that no other rank has it."""
        is_array = isinstance(value, torch.Tensor) and value.dim() and is_storable(value)
        if not (is_array or is_distributed(value)):
            return value
        handle = self._add(
            name, value, {n: t for n, t in tables.items() if t.layout.has_rows(value)}
        )
        if is_own:
            self.entries[name] = self.entries[name]._replace(replicated=False)
        return handle

    def _add(self, name: str, tensor: torch.Tensor, tables: dict[str, RowTable]) -> torch.Tensor:
        self.entries[name] = entry = self._cache.entry(name, tensor, tables)
        if entry.replicated and not tables:
            self.sources[name] = tensor
        return entry.handle


def _is_worth_comparing(parameter: torch.Tensor, spec: Spec) -> bool:
    """Whether few of its rows may change, and their hashes take little memory beside them."""
    is_large = spec.nbytes >= CONFIG.compared_bytes
    if len(spec.shape) < 2 or not spec.nbytes:
        return bool(spec.shape and spec.nbytes) and not (is_large or parameter.requires_grad)
    return is_large or is_dtensor(parameter) or not parameter.requires_grad


def decode_rules(encoded: Mapping[str, str]) -> dict[str, Any]:
    def rebuild(text: str) -> torch.Tensor:
        dtype, values = json.loads(text)
        return torch.tensor(values, dtype=DTYPES[dtype], device="cpu")

    return {key: tagged.decode(json.loads(text), rebuild) for key, text in encoded.items()}
