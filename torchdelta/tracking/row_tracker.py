"""The tracker of a table whose rows are a parameter's: all that can change them, as it happens."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.optim import Optimizer

from torchdelta import _compat, graphs
from torchdelta.arrays import Ints, all_below
from torchdelta.devices import is_on_device
from torchdelta.errors import TrackingError
from torchdelta.tables.base import RowTable
from torchdelta.tables.optimizers import state_of
from torchdelta.tables.torch_nn import TorchTable, lookup_writes
from torchdelta.tracking.base import HOOK_CONSUMERS, TrackingMode
from torchdelta.tracking.device_marks import DeviceMarks
from torchdelta.tracking.dirty import DirtyRows, Taken
from torchdelta.tracking.first_values import FirstValues
from torchdelta.tracking.listeners import WeakHook
from torchdelta.tracking.optimizers import rows_with_gradient, why_any_row_may_move
from torchdelta.tracking.outside_writes import OutsideWrites
from torchdelta.tracking.table_tracker import TableTracker
from torchdelta.writes import WriteDetector

_MOST_LOOKUPS = 16  # That wait for a step.


class RowTracker(TableTracker):
    """Marks a table's rows from its gradients, and from what `outside` finds.

    Under DDP a gradient holds every rank's rows by the time of the step, and a row marked then is
    marked with its update, however early it was looked up. So a lookup's ids are only kept at hand,
    for anyone who reads the dirty rows before that step.

    Rows of a table on a device are marked there, and join the others when they are next read.
    """

    table: RowTable

    def __init__(
        self, name: str, table: RowTable, optimizers: Sequence[Optimizer], *, shared: bool
    ) -> None:
        super().__init__(name, table)
        self.dirty = DirtyRows(table.layout.rows)
        self._device_marks: DeviceMarks | None = None
        self._first_values: dict[str, FirstValues] = {}
        self._graph_uses = graphs.uses()
        self._optimizers = optimizers
        self._shared = shared  # Another table looks the same weight up.
        self._weight = table.weight
        self.outside = OutsideWrites(self.tensors())
        self._state_size: int | None = None  # Of its optimizer's state, before the last step.
        self._looked_up: NDArray[np.bool_] | None = None
        self._lookups: list[torch.Tensor] = []
        self._used_elsewhere = self._had_dense_gradient = False
        self._trainer = threading.main_thread()
        self._gradient_hook = self._handles.enter_context(ExitStack())
        self._has_gradient_hook = False
        self._before_hook = WeakHook(self._before_lookup)
        self._after_hook = WeakHook(self._after_lookup)
        module = table.module
        if isinstance(table, TorchTable):  # The others name their rows by `on_change`.
            hook = module.register_forward_pre_hook(self._before_hook, with_kwargs=True)
            self._handles.enter_context(hook)
        if lookup_writes(table):
            hook = module.register_forward_hook(self._after_hook, prepend=True)
            self._handles.enter_context(hook)

    @property
    def keeps_hashes(self) -> bool:  # type: ignore[override]
        return self.outside.keeps_hashes

    def register(self, consumer: str, mode: TrackingMode = TrackingMode.ID_ONLY) -> None:
        self.notice_outside_writes()
        self.dirty.register(consumer)
        if mode is not TrackingMode.ID_ONLY:
            self._first_values[consumer] = FirstValues(self.dirty.rows, mode)
            self.table.needs_old_rows = True

    def unregister(self, consumer: str) -> None:
        self.dirty.unregister(consumer)
        self._first_values.pop(consumer, None)

    @property
    def offset(self) -> int:
        """The number of this rank's first row. Within this class, rows count from there."""
        span = self.table.layout.span
        return span[0] if span else 0

    def declare(self, ids: Ints | None) -> None:
        if ids is not None and self.table.layout.span:
            ids = ids[(ids >= self.offset) & (ids < self.offset + self.table.layout.rows)]
            ids = ids - self.offset
        self.mark(ids)

    def declare_on_device(self, ids: torch.Tensor) -> None:
        """As `declare`, with no wait for the ids. So those out of range are passed over."""
        self.mark_on_device(ids - self.offset if self.offset else ids, may_stray=True)

    def declare_edited(self, ids: Ints | None) -> None:
        self.table.refresh()
        (self.outside.excuse_all if ids is None else self.outside.excuse_rows)(self.tensors())
        self.declare(ids)
        for detector in self.outside.detectors:  # Native code leaves the flag standing.
            detector.is_edited_early |= detector.is_at_boundary

    def restored(self) -> None:
        super().restored()
        for detector in self.outside.detectors:
            detector.is_edited_early = detector.is_at_boundary = False

    def stray(self, ids: Ints) -> str | None:
        span = self.table.layout.span
        rows = span[1] if span else self.table.layout.rows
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
        if kept and is_on_device(self.table.weight) and graphs.uses() != self._graph_uses:
            raise TrackingError(
                f"A CUDA graph may have changed table {self.name!r}, and no earlier values are "
                "kept of that. Use `TrackingMode.ID_ONLY`, or train without graphs."
            )
        return None if kept is None else kept.read(partial(self._values, kept.mode))

    def moments(self, mode: TrackingMode, ids: Ints) -> torch.Tensor | None:
        return self._values(mode, ids - self.offset)

    def take(self, consumer: str) -> Taken | None:
        if consumer in self._first_values:
            self._first_values[consumer].clear()
        elif consumer.startswith(HOOK_CONSUMERS):
            for detector in self.outside.detectors:
                detector.is_at_boundary = True
        taken, offset, self.outside.is_in_use = self.dirty.take(consumer), self.offset, True
        return (lambda: taken() + offset) if taken and offset else taken

    def roll_back(self, consumer: str, ids: Ints | None, values: torch.Tensor | None) -> None:
        ids = None if ids is None else ids - self.offset
        self.dirty.mark(ids, consumer)
        if kept := self._first_values.get(consumer):
            kept.roll_back(np.arange(self.dirty.rows) if ids is None else ids, values)

    def contents(self) -> tuple[Ints, dict[Any, torch.Tensor]]:
        by_row = {key: self.table.layout.by_row(tensor) for key, tensor in self.tensors().items()}
        return np.arange(self.table.layout.rows) + self.offset, by_row

    def tensors(self) -> dict[Any, torch.Tensor]:
        """The weight, and the optimizers' state that has a row for each of its rows."""
        weight = self.table.weight
        found: dict[Any, torch.Tensor] = {**self.table.row_tensors()}
        if fused := self.table.fused:
            return found | fused.moments()
        for index, optimizer in enumerate(self._optimizers):
            for key, value in state_of(optimizer, weight).items():
                if self.table.layout.has_rows(value):
                    found[index, key] = value
        return found

    def mark(self, ids: Ints | None) -> None:
        if (rows := self.table.layout.rows) != self.dirty.rows:
            self.dirty, ids = self.dirty.resized(rows), None
            self._first_values = {
                n: FirstValues(rows, k.mode) for n, k in self._first_values.items()
            }
            self._looked_up = None
        for kept in self._first_values.values():
            kept.record(partial(self._values, kept.mode), ids)
        self.marks += ids is None or len(ids) > 0
        self.dirty.mark(ids)

    def mark_on_device(self, ids: torch.Tensor, *, may_stray: bool = False) -> None:
        """As `mark`. It waits for the device only where old values are kept."""
        if marks := self._marks_on(ids.device):
            marks.add(ids, may_stray=may_stray)
        else:
            own = ids.to("cpu", torch.int64, copy=True).numpy().ravel()
            self.mark(own[(own >= 0) & (own < self.table.layout.rows)])

    def mark_all(self, reason: str) -> None:
        self.mark(None)
        self.why_unknown = reason

    def notice_outside_writes(self) -> None:
        self.table.refresh()
        self._check_tensors()
        if self._lookups:
            self._mark_lookups()
        self._drain()
        if self.table.layout.rows != self.dirty.rows:
            self.mark(None)  # Which makes a map of the new size.
        if self.outside.is_unedited:
            return
        rows = {key: self.table.layout.by_row(tensor) for key, tensor in self.tensors().items()}
        self.outside.find(rows, self.dirty, self.mark, compares=not self.why_unknown)

    def before_step(self, optimizer: Optimizer, group: dict[str, Any]) -> torch.Tensor | None:
        """Returns a sparse gradient whose rows the caller is to `mark`, with other tables'."""
        weight, outside = self.table.weight, self.outside
        if not outside.is_in_use or weight is not self._weight:
            self._start_use()
        state = state_of(optimizer, weight)
        outside.before_update([weight, *filter(_is_array, state.values())])
        if self._state_size is None:
            WriteDetector.of(weight).learn_holders(weight)
        gradient, self._state_size = weight.grad, len(state)
        self._lookups.clear()
        self.why_unknown = reason = self._why_unknown(optimizer, group)
        if reason:
            self.mark_all(reason)
        elif gradient is not None and is_on_device(gradient):
            self._mark_gradient(gradient)
        elif gradient is not None:
            self._had_dense_gradient = not gradient.is_sparse
            if not self._had_dense_gradient:
                return gradient
            self.mark(rows_with_gradient(self.table.layout.by_row(gradient)))
        return None

    def after_step(self, optimizer: Optimizer) -> None:
        self.outside.after_update()
        if len(state_of(optimizer, self._weight)) != self._state_size:
            self.outside.adopt(self.tensors())
        self._looked_up, self._used_elsewhere = None, False

    def _on_change(self, rows: Ints) -> None:
        if not self.outside.is_in_use:
            self._start_use()
        if self.table.fused and self.table.fused.moves_every_row:
            self.mark_all("its fused optimizer averages all rows. Use one that does not.")
        self.mark(rows)

    def _values(self, mode: TrackingMode, ids: Ints) -> torch.Tensor | None:
        """Those rows of the weight, or of the moment that the mode follows."""
        tensor: torch.Tensor | None = self.table.weight
        if mode.moments:
            named = {
                key if isinstance(key, str) else key[1]: t for key, t in self.tensors().items()
            }
            tensor = next((named[name] for name in mode.moments if name in named), None)
        if tensor is None:
            return None
        rows = self.table.layout.by_row(tensor.detach())[torch.from_numpy(ids).to(tensor.device)]
        return rows.flatten(1) if rows.dim() > 1 else rows[:, None]

    def _mark_gradient(self, gradient: torch.Tensor) -> None:
        if gradient.is_sparse:
            self.mark_on_device(gradient._indices()[0])
        elif marks := self._marks_on(gradient.device):
            marks.add_nonzero(self.table.layout.by_row(gradient.detach()))
        else:
            self.mark(rows_with_gradient(self.table.layout.by_row(gradient)))

    def _marks_on(self, device: torch.device) -> DeviceMarks | None:
        """None if the host must know the rows now."""
        marks, rows = self._device_marks, self.table.layout.rows
        if graphs.is_capturing():
            return DeviceMarks(rows, device)  # Which marks nothing.
        if self.table.needs_old_rows or device != self.table.weight.device:
            return None
        if marks is None or (marks.rows, marks.device) != (rows, device):
            self._drain()
            marks = self._device_marks = DeviceMarks(rows, device)
        return marks

    def _drain(self) -> None:
        marks = self._device_marks
        for ids in marks.drain() if marks else ():
            self.mark(ids if marks and marks.rows == self.dirty.rows else None)

    def _start_use(self) -> None:
        self._check_tensors()
        self.outside.is_in_use = True

    def _check_tensors(self) -> None:
        if self.table.weight is not self._weight:
            self._weight = self.table.weight
            self._gradient_hook.close()
            self._has_gradient_hook = False
        self.outside.check(self.tensors())

    def _why_unknown(self, optimizer: Optimizer, group: dict[str, Any]) -> str | None:
        if optimizer not in self._optimizers:
            return (
                f"the tracker was not given its optimizer, a {type(optimizer).__name__}. "
                "Pass it as `optimizer`."
            )
        if self._used_elsewhere:
            return (
                "its weight is used outside its lookup, as in a tied output layer or a penalty in "
                "the loss. To keep deltas small, use only the rows that the table returns."
            )
        return why_any_row_may_move(optimizer, group, self.table.weight)

    def _before_lookup(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        table: TorchTable = self.table  # type: ignore[assignment]
        weight, writes = table.weight, table.module.max_norm is not None
        if writes:
            self.outside.before_update([])  # In case the last lookup raised.
        trains = weight.requires_grad and torch.is_grad_enabled()
        # `functional_call` puts another tensor in the weight's place for a moment.
        if weight is not self._weight or not (trains or writes):
            return
        if trains and threading.current_thread() is not self._trainer:
            self._change_trainer(threading.current_thread())
        if (found := table.looked_up(args, kwargs)) is None:
            return
        is_checked = found.is_cpu and (self._had_dense_gradient or not table.module.sparse)
        if not (writes or self._first_values or is_checked):
            self._lookups.append(found)
            if len(self._lookups) > _MOST_LOOKUPS:
                self._mark_lookups()
            return
        if graphs.is_capturing() or (ids := self._rows_in(found)) is None:
            return
        if writes and not self._shared and self._encloses_lookup():
            self.outside.before_update([weight])
        self.mark(ids)
        if trains and weight.is_cpu and not self._shared:
            self._expect_gradient(weight, ids)

    def _mark_lookups(self) -> None:
        lookups, self._lookups = self._lookups, []
        for lookup in lookups:
            if is_on_device(lookup) and _compat.has_values(lookup):
                self.mark_on_device(lookup, may_stray=True)
            elif (ids := self._rows_in(lookup)) is not None:
                self.mark(ids)

    def _rows_in(self, lookup: torch.Tensor) -> Ints | None:
        try:
            ids = lookup.detach().cpu().numpy().astype(np.int64, copy=False).ravel()
        except (RuntimeError, TypeError):
            return None  # Under vmap, or while exporting, a tensor has no values.
        return ids if all_below(ids, self.table.layout.rows) else None  # The lookup refuses these.

    def _change_trainer(self, thread: threading.Thread) -> None:
        """Threads that train side by side may also update by hand, which nothing announces."""
        earlier, self._trainer = self._trainer, thread
        if earlier.is_alive() and earlier is not threading.main_thread():
            for tensor in self.tensors().values():
                WriteDetector.of(tensor).give_up(tensor)

    def _after_lookup(self, *_: Any) -> None:
        self.outside.after_update()

    def _encloses_lookup(self) -> bool:
        """Whether no other hook runs between ours, which could change the ids or the weight."""
        module = self.table.module
        before = itertools.dropwhile(_is_ours, reversed(module._forward_pre_hooks.values()))
        after = itertools.dropwhile(_is_ours, module._forward_hooks.values())
        return self._before_hook not in before and self._after_hook not in after

    def _expect_gradient(self, weight: torch.Tensor, ids: Ints) -> None:
        if not self._has_gradient_hook:
            self._gradient_hook.enter_context(weight.register_hook(WeakHook(self._check_gradient)))
            self._has_gradient_hook = True
        if not self.table.module.sparse:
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
            self._used_elsewhere = bool(self.table.module.sparse)


def _is_array(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim > 0 and value.layout is torch.strided


def _is_ours(hook: object) -> bool:
    return isinstance(hook, WeakHook)
