"""The watch on a table whose rows are a parameter's: all that can change them, as it happens."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim import Optimizer

from torchdelta.arrays import Ints, all_below
from torchdelta.tables import RowTable
from torchdelta.tracking.dirty import DirtyRows
from torchdelta.tracking.first_values import FirstValues
from torchdelta.tracking.listeners import WeakHook
from torchdelta.tracking.optimizers import rows_with_gradient, why_every_row_moves
from torchdelta.tracking.stamps import GradientStamp, Stamp
from torchdelta.tracking.watch import Watch

logger = logging.getLogger("torchdelta")

_HARMLESS_OUTSIDE_WRITES = 10  # An initialisation or a restore is no cause for a warning.


class RowWatch(Watch):
    """Marks a table's rows from its lookups, its gradients and its tensors' version counters.

    Exactness rests on the last two. Under DDP a gradient holds every rank's rows by the time of the
    step, and a row marked then is marked with its update, however early it was looked up.
    """

    table: RowTable

    def __init__(
        self, name: str, table: RowTable, optimizers: Sequence[Optimizer], *, shared: bool
    ) -> None:
        super().__init__(name, table)
        self.dirty = DirtyRows(table.rows)
        self._first_values: dict[str, FirstValues] = {}
        self._optimizers = optimizers
        self._shared = shared  # Another table looks the same weight up.
        self._stamps = self._stamp()
        self._outside_writes = 0
        self._warned = False
        self._marked_gradient: GradientStamp | None = None
        self._looked_up: NDArray[np.bool_] | None = None
        self._used_elsewhere = False
        self._hooked_weight: weakref.ref[torch.Tensor] | None = None
        before = WeakHook(self._before_lookup)
        self._handles.append(table.module.register_forward_pre_hook(before, with_kwargs=True))
        if table.lookup_writes:
            self._handles.append(table.module.register_forward_hook(WeakHook(self._after_lookup)))

    def register(self, consumer: str, *, keep_values: bool) -> None:
        self.notice_outside_writes()
        self.dirty.register(consumer)
        if keep_values:
            self._first_values[consumer] = FirstValues(self.dirty.rows)

    @property
    def offset(self) -> int:
        """The number of this rank's first row. Within this class, rows count from there."""
        span = self.table.span
        return span.first_row if span else 0

    def declare(self, ids: Ints | None) -> None:
        if ids is not None and self.table.is_sharded:
            ids = ids[(ids >= self.offset) & (ids < self.offset + self.table.rows)]
            ids = ids - self.offset
        self.mark(ids)

    def stray(self, ids: Ints) -> str | None:
        rows = span.all_rows if (span := self.table.span) else self.table.rows
        if all_below(ids, rows):
            return None
        first = ids[(ids < 0) | (ids >= rows)][0]
        return f"Id {first} is out of range for table {self.name!r}, which has {rows:,} rows."

    def read(self, consumer: str) -> Ints:
        ids = self.dirty.read(consumer)
        ids = np.arange(self.dirty.rows) if ids is None else ids
        return ids + self.offset if self.offset else ids

    def first_values(self, consumer: str) -> torch.Tensor | None:
        kept = self._first_values.get(consumer)
        return None if kept is None else kept.read(self.table.by_row(self.table.weight))

    def take(self, consumer: str) -> Ints | None:
        if consumer in self._first_values:
            self._first_values[consumer].clear()
        ids = self.dirty.take(consumer)
        return ids + self.offset if ids is not None and self.offset else ids

    def put_back(self, consumer: str, ids: Ints | None, values: torch.Tensor | None) -> None:
        ids = None if ids is None else ids - self.offset
        self.dirty.put_back(consumer, ids)
        if values is not None:
            self._first_values[consumer].put_back(ids, values)

    def contents(self) -> tuple[Ints, dict[Any, torch.Tensor]]:
        by_row = {key: self.table.by_row(tensor) for key, tensor in self.tensors().items()}
        return np.arange(self.table.rows) + self.offset, by_row

    def tensors(self) -> dict[Any, torch.Tensor]:
        """The weight, and the optimizers' state that has a row for each of its rows."""
        weight = self.table.weight
        found: dict[Any, torch.Tensor] = {**self.table.row_tensors()}
        if updater := self.table.updater:
            return found | updater.moments()
        for index, optimizer in enumerate(self._optimizers):
            for key, value in optimizer.state.get(weight, {}).items():
                if self.table.has_rows(value):
                    found[index, key] = value
        return found

    def mark(self, ids: Ints | None) -> None:
        if (rows := self.table.rows) != self.dirty.rows:
            self.dirty, ids = self.dirty.resized(rows), None
            self._first_values = {name: FirstValues(rows) for name in self._first_values}
            self._looked_up = None
        for first_values in self._first_values.values():
            first_values.record(self.table.by_row(self.table.weight), ids)
        self.dirty.mark(ids)

    def mark_all(self, reason: str) -> None:
        self.mark(None)
        if not self._warned:
            self._warned = True
            logger.warning("Table %r is written whole in every version: %s", self.name, reason)

    def notice_outside_writes(self, own_writes: int = 0, *, may_grow: bool = False) -> None:
        """Marks every row if a tensor was replaced, or written more often than we can explain."""
        self.table.refresh()
        earlier, self._stamps = self._stamps, self._stamp()
        if (may_grow or len(earlier) == len(self._stamps)) and all(
            key in self._stamps and self._stamps[key].follows(stamp, own_writes)
            for key, stamp in earlier.items()
        ):
            return
        self._outside_writes += 1
        self.mark(None)
        if self._outside_writes > _HARMLESS_OUTSIDE_WRITES:
            self.mark_all(
                "it keeps being edited in place, or its optimizer's step is compiled. To keep "
                "deltas small, leave the step eager, and edit through `.data` with `tracker.mark`."
            )

    def before_step(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        self.notice_outside_writes()
        self._mark_update(optimizer, group)

    def after_step(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        gradient, marked = self.table.weight.grad, self._marked_gradient
        # A closure, or another hook, may have made or changed the gradient since.
        if gradient is not None and not (marked and marked.matches(gradient)):
            self._mark_update(optimizer, group)
        if self._why_whole(optimizer, group):
            self._stamps = self._stamp()
        else:
            # These optimizers write each tensor once; their fused kernels do not count it.
            counts = gradient is not None and not group.get("fused")
            writes = self.table.writes_per_step if counts else 0
            self.notice_outside_writes(writes, may_grow=True)
        self._looked_up, self._used_elsewhere = None, False

    def _on_change(self, rows: torch.Tensor) -> None:
        if self.table.updater and self.table.updater.moves_every_row:
            self.mark_all("its fused optimizer averages all rows. Use one that does not.")
        self.mark(rows.numpy())

    def _mark_update(self, optimizer: Optimizer, group: dict[str, Any]) -> None:
        gradient = self.table.weight.grad
        if reason := self._why_whole(optimizer, group):
            self.mark_all(reason)
        elif gradient is not None:
            self.mark(rows_with_gradient(self.table.by_row(gradient)))
        self._marked_gradient = None if gradient is None else GradientStamp.of(gradient)

    def _why_whole(self, optimizer: Optimizer, group: dict[str, Any]) -> str | None:
        if not any(optimizer is given for given in self._optimizers):
            return (
                f"the tracker was not given its optimizer, a {type(optimizer).__name__}. "
                "Pass it as `optimizer`."
            )
        if self._used_elsewhere:
            return (
                "its weight is used outside its lookup, as in a tied output layer or a penalty in "
                "the loss. To keep deltas small, use only the rows that the table returns."
            )
        return why_every_row_moves(optimizer, group, self.table.weight.grad)

    def _before_lookup(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        table, weight = self.table, self.table.weight
        trains = weight.requires_grad and torch.is_grad_enabled()
        if table.lookup_writes:
            self.notice_outside_writes()
        elif not trains:
            return
        found = table.looked_up(args, kwargs)
        ids = None if found is None else _readable(found)
        if ids is None or not all_below(ids, table.rows):  # The lookup will refuse bad ids.
            if ids is None and table.lookup_writes:
                self.mark_all("max_norm rewrites rows that its arguments do not name. Remove it.")
            return
        self.mark(ids)
        if trains and not self._shared:
            self._expect_gradient(weight, ids)

    def _after_lookup(self, *_: Any) -> None:
        if self.table.lookup_writes:
            self.notice_outside_writes(own_writes=1)

    def _expect_gradient(self, weight: torch.Tensor, ids: Ints) -> None:
        if self._hooked_weight is None or self._hooked_weight() is not weight:
            self._hooked_weight = weakref.ref(weight)
            self._handles.append(weight.register_hook(WeakHook(self._check_gradient)))
        if not self.table.sparse:
            if self._looked_up is None:
                self._looked_up = np.zeros(len(weight), np.bool_)
            self._looked_up[ids] = True

    def _check_gradient(self, gradient: torch.Tensor | None) -> None:
        """Sees this rank's own gradient, which lookups alone should explain."""
        if gradient is None or gradient.is_sparse or self._used_elsewhere:
            return
        if self._looked_up is not None:
            self._used_elsewhere = not self._looked_up[rows_with_gradient(gradient)].all()
        else:
            self._used_elsewhere = self.table.sparse

    def _stamp(self) -> dict[Any, Stamp]:
        return {key: Stamp.of(tensor) for key, tensor in self.tensors().items()}


def _readable(ids: torch.Tensor) -> Ints | None:
    try:
        return ids.detach().cpu().numpy().astype(np.int64, copy=False).ravel()
    except (RuntimeError, TypeError):
        return None  # Under vmap, or while exporting, a tensor has no values.
