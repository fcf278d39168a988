"""The tracker for tables that are indexed by row."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

from torchdelta import devices, interrupts
from torchdelta.arrays import Ints, sparse_rows_of_each
from torchdelta.optimizer_steps import listen_to_optimizers, parameters_of
from torchdelta.tables.base import RecordTable, RowTable, Table, takes_raw_ids
from torchdelta.tables.optimizers import is_wrapper, with_wrapped, working_optimizers
from torchdelta.tables.registry import TableFinder
from torchdelta.tracking.audit import Audit
from torchdelta.tracking.base import (
    HOOK_CONSUMERS,
    Delta,
    LazyIds,
    ModelDeltaTracker,
    TrackingMode,
    UniqueRows,
)
from torchdelta.tracking.batch_ids import TableNames, as_ids, ids_on_device
from torchdelta.tracking.record_tracker import RecordTracker
from torchdelta.tracking.row_tracker import RowTracker
from torchdelta.tracking.table_tracker import TableTracker
from torchdelta.tracking.versions import overlapping

logger = logging.getLogger("torchdelta")


class DeltaTracker(ModelDeltaTracker):
    """Tracks the rows of a model's embedding tables. A KV table's rows go by raw id.

    It follows lookups and updates. Where anything else had write access to a table, it finds the
    changed rows by comparing a hash of each.

    Args:
        model: The model, wrapped or not by DDP, DistributedModelParallel or torch.compile.
        optimizer: One or a list. These are what a checkpoint stores.
        ids: Maps a batch to `{table: ids}` or a KeyedJaggedTensor, which are marked and checked
            as it is handed over. Optional, since the tracker also sees lookups and gradients.
        mode: What `get_unique` gives beside the ids, such as each row's value before it changed.
        consumers: Names under which to read the dirty rows, each at its own pace.
        audit: Keep a full copy of the tables, and raise TrackingError from `take` for a row that
            changed without being marked.

    Examples:
        >>> tracker = td.DeltaTracker(model, optimizer)
        >>> model.users(torch.tensor([7, 3, 7])).sum().backward()
        >>> optimizer.step()
        >>> tracker.get_unique_ids()["users"]
        tensor([3, 7])
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        *,
        ids: Callable[[Any], Any] | None = None,
        mode: TrackingMode = TrackingMode.ID_ONLY,
        consumers: Iterable[str] = ("default",),
        audit: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"`model` must be an nn.Module, not {type(model).__name__}.")
        if ids is not None and not callable(ids):
            raise TypeError('`ids` must be a function, such as `lambda b: {"users": b["user"]}`.')
        if not isinstance(mode, TrackingMode):
            raise TypeError(f"`mode` must be a TrackingMode, not {mode!r}.")
        names = _consumer_names(consumers)
        self.model, self.optimizers = model, _optimizer_list(optimizer)
        self._working = with_wrapped(working_optimizers(model, self.optimizers))
        self._ids_of, self._mode = ids, mode
        self._finder = TableFinder(model)
        self._tables: dict[str, Table] | None = None
        self._trackers: dict[str, TableTracker] = {}
        self._unfused: list[RowTracker] = []  # Those whose updates are an optimizer's steps.
        self._stepping: dict[int, list[RowTracker]] = {}  # By the `id` of the optimizer.
        self._audits: dict[str, Audit] | None = {} if audit else None
        self._consumers: list[str] = []
        self._follow_tables()
        _warn_of_strangers(model, self._working)
        for name in names:
            self.register(name)
        listen_to_optimizers(self)

    def observe(self, batch: Any) -> None:
        """Marks the batch's ids. Raises as `mark` does, with no table marked.

        The range of ids that are on a device is not checked, since that would wait for them.
        """
        if self._ids_of is None:
            return
        named = self._names.ids_by_table(self._ids_of(batch))
        for name, ids in [(name, self._batch_ids(name, ids)) for name, ids in named]:
            tracked = self._trackers[name]
            if takes_raw_ids(tracked.table):  # Only its lookup finds the rows.
                continue
            if isinstance(ids, np.ndarray):
                tracked.declare(ids)
            elif isinstance(tracked, RowTracker):
                tracked.declare_on_device(ids)

    def prefetch(self, batch: Any) -> None:
        stored = {n: t.table for n, t in self._trackers.items() if isinstance(t.table, RecordTable)}
        if stored and self._ids_of is not None:
            for name, ids in self._names.ids_by_table(self._ids_of(batch)):
                if name in stored:
                    stored[name].prefetch(torch.from_numpy(as_ids(name, ids)))

    def mark(self, table: str, ids: Any = None) -> None:
        """Names the rows, or all, that were just edited through `.data` or numpy, to spare a scan.

        It must name all that were so edited in that table since its last update, and is believed.
        Raises ValueError for an unknown table or an id out of range, and TypeError for ids that are
        not integers.
        """
        meant = self._names.meant_by(table)
        edits = [(name, None if ids is None else self._rows(name, ids)) for name in meant]
        with interrupts.deferred():
            for name, rows in edits:
                self._tracker(name).declare_edited(rows)

    def restored(self) -> None:
        self._follow_tables()
        for tracked in self._trackers.values():
            tracked.restored()

    def register(self, consumer: str) -> None:
        if consumer in self._consumers:
            return
        (consumer,) = _consumer_names([consumer])
        self._consumers.append(consumer)
        devices.synchronize()
        for tracked in self._trackers.values():
            self._register(tracked, consumer)

    def release(self, consumer: str) -> Callable[[], None]:
        self._catch_up(consumer)
        delta = self._take(consumer)
        marks = {tracked: tracked.marks for tracked in self._trackers.values()}
        self._consumers.remove(consumer)
        for tracked in marks:
            tracked.unregister(consumer)

        def bring_back() -> None:
            self.register(consumer)
            self.abort(delta)
            for tracked in self._trackers.values():
                if tracked.marks != marks.get(tracked):
                    tracked.roll_back(consumer, None, None)

        return bring_back

    def get_unique(self, consumer: str = "default") -> dict[str, UniqueRows]:
        """Each table's dirty rows, with the states that `mode` gives. It does not clear them."""
        return {
            name: UniqueRows(ids, self._states(self._trackers[name], consumer))
            for name, ids in self.get_unique_ids(consumer).items()
        }

    def get_unique_ids(self, consumer: str = "default") -> dict[str, torch.Tensor]:
        """Each table's dirty rows, as sorted int64. It does not clear them."""
        self._catch_up(consumer)
        return {
            name: torch.from_numpy(tracked.read(consumer))
            for name, tracked in self._trackers.items()
        }

    def take(self, consumer: str) -> Delta:
        self._catch_up(consumer)
        for audit in (self._audits or {}).values():
            audit.check()
        return self._take(consumer)

    def abort(self, delta: Delta) -> None:
        for name in delta.ids.keys() & self._trackers.keys():
            taken = delta.ids[name]
            ids = None if taken is None else taken.numpy()
            self._trackers[name].roll_back(delta.consumer, ids, delta.states.get(name))

    def before_optimizer_step(self, optimizer: Optimizer) -> None:
        stepped, sparse, gradients = list[RowTracker](), [], []
        self._stepping[id(optimizer)] = stepped
        groups = {id(p): group for group in optimizer.param_groups for p in group["params"]}
        for tracked in () if is_wrapper(optimizer) else self._unfused:
            if group := groups.get(id(tracked.table.weight)):
                stepped.append(tracked)
                if (gradient := tracked.before_step(optimizer, group)) is not None:
                    sparse.append(tracked)
                    gradients.append(gradient)
        for tracked, ids in zip(sparse, sparse_rows_of_each(gradients), strict=True):
            tracked.mark(ids)

    def after_optimizer_step(self, optimizer: Optimizer) -> None:
        with torch.no_grad():  # In which the flags are set faster.
            for tracked in self._stepping.pop(id(optimizer), ()):
                tracked.after_step(optimizer)

    def _take(self, consumer: str) -> Delta:
        compared = frozenset(
            name for name, tracked in self._trackers.items() if tracked.keeps_hashes
        )
        states = self._first_values(consumer)
        taken = {name: tracked.take(consumer) for name, tracked in self._trackers.items()}
        reasons = {name: t.why_unknown for name, t in self._trackers.items() if t.why_unknown}
        return Delta(consumer, LazyIds(taken), states, compared, reasons)

    def _register(self, tracked: TableTracker, consumer: str) -> None:
        is_hook = consumer.startswith(HOOK_CONSUMERS)
        tracked.register(consumer, TrackingMode.ID_ONLY if is_hook else self._mode)

    def _states(self, tracked: TableTracker, consumer: str) -> torch.Tensor | None:
        return tracked.states(consumer, self._mode)

    def _follow_tables(self) -> None:
        """A module that has replaced another, or is new, is dirty all over for every consumer."""
        if (tables := self._finder.find()) is self._tables:
            return
        earlier, trackers = self._trackers, {}
        self._names = TableNames(tables)
        readers = Counter(map(_weight_id, tables.values()))
        for name, table in tables.items():
            if name in earlier and earlier[name].table.module is table.module:
                trackers[name] = earlier[name]
                continue
            tracked = self._new_tracker(name, table, shared=readers[_weight_id(table)] > 1)
            for consumer in self._consumers:
                self._register(tracked, consumer)
            tracked.declare(None)
            trackers[name] = tracked
            if self._audits is not None:
                self._audits[name] = Audit(tracked)
        self._trackers = trackers  # At once, since the fetching thread reads it.
        by_row = (tracked for tracked in trackers.values() if isinstance(tracked, RowTracker))
        self._unfused, self._tables = [each for each in by_row if not each.table.fused], tables

    def _new_tracker(self, name: str, table: Table, *, shared: bool) -> TableTracker:
        if isinstance(table, RowTable):
            return RowTracker(name, table, self._working, shared=shared)
        assert isinstance(table, RecordTable)
        return RecordTracker(name, table)

    def _catch_up(self, consumer: str) -> None:
        if consumer not in self._consumers:
            known = [name for name in self._consumers if not name.startswith(HOOK_CONSUMERS)]
            raise ValueError(
                f"There is no consumer {consumer!r}; there are {known}. Name it in `consumers`, "
                "or call `register`."
            )
        with interrupts.deferred():
            devices.synchronize()  # The rows may have been marked on any stream.
            self._follow_tables()
            by_row = [t for t in self._trackers.values() if isinstance(t, RowTracker)]
            stepped = [p for each in self._working for p in parameters_of(each)]
            # An update of one of two such parameters would pass for an update of the other.
            tied = overlapping([*stepped, *(each.table.weight for each in by_row)])
            for each in by_row if tied else ():
                if id(each.table.weight) in tied:
                    each.outside.doubt()
            for tracked in self._trackers.values():
                tracked.notice_outside_writes()

    def _first_values(self, consumer: str) -> dict[str, torch.Tensor]:
        if self._mode is TrackingMode.ID_ONLY:
            return {}
        found = {name: tracked.first_values(consumer) for name, tracked in self._trackers.items()}
        return {name: values for name, values in found.items() if values is not None}

    def _tracker(self, table: str) -> TableTracker:
        if table not in self._trackers:
            self._follow_tables()
        if table not in self._trackers:
            raise ValueError(
                f"The model has no table {table!r}. Its tables: {list(self._trackers)}."
            )
        return self._trackers[table]

    def _batch_ids(self, table: str, given: Any) -> Ints | torch.Tensor:
        is_raw = takes_raw_ids(self._tracker(table).table)
        if (on_device := ids_on_device(given)) is not None:
            return on_device
        return as_ids(table, given) if is_raw else self._checked(table, given)

    def _rows(self, table: str, given: Any) -> Ints:
        """The rows that `mark` is told of."""
        return self._checked(table, given)

    def _checked(self, table: str, given: Any) -> Ints:
        tracked, ids = self._tracker(table), as_ids(table, given)
        if tracked.stray(ids):
            self._follow_tables()  # A larger one may have replaced it.
            if fault := self._tracker(table).stray(ids):
                raise ValueError(f"{fault} Pass the ids that it looks up, or enlarge it.")
        return ids


def _weight_id(table: Table) -> int:
    return id(table.weight if isinstance(table, RowTable) else table.module)


def _warn_of_strangers(model: nn.Module, optimizers: list[Optimizer]) -> None:
    own = set(map(id, model.parameters()))
    stepped = {id(p) for each in optimizers for p in parameters_of(each)}
    if stepped and own.isdisjoint(stepped):
        logger.warning("The tracker's optimizer has none of its model's parameters. Check both.")


def _optimizer_list(given: Optimizer | Iterable[Optimizer] | None) -> list[Optimizer]:
    listed = [] if given is None else list(given) if isinstance(given, Iterable) else [given]
    for optimizer in listed:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"`optimizer` must be one optimizer or a list, not {type(optimizer).__name__}."
            )
    if len(set(map(id, listed))) < len(listed):
        raise ValueError("`optimizer` lists the same optimizer twice.")
    return listed


def _consumer_names(given: Iterable[str]) -> list[str]:
    names = None if isinstance(given, str) or not isinstance(given, Iterable) else list(given)
    if names is None or not all(isinstance(name, str) for name in names):
        raise TypeError(f"`consumers` must be a list of names, such as ['default'], not {given!r}.")
    if len(set(names)) < len(names):
        raise ValueError(f"`consumers` repeats a name: {names}.")
    return names
