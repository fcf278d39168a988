"""TorchRec's own tracker, as one that can drive the hooks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torchrec.distributed.model_tracker.model_delta_tracker import ModelDeltaTrackerTrec

from torchdelta.arrays import Ints
from torchdelta.tables.base import RowTable, SlotTable, Table
from torchdelta.torchrec.tables import ShardedTable
from torchdelta.tracking.delta_tracker import DeltaTracker
from torchdelta.tracking.dirty import Taken
from torchdelta.tracking.listeners import WeakHook
from torchdelta.tracking.row_tracker import RowTracker
from torchdelta.tracking.table_tracker import TableTracker


class TrecTracker(DeltaTracker):
    """Takes the rows of sharded tables from `tracker`, whose own consumers lose nothing by it.

    A sharded table of which it would miss rows is left to the hooks, which compare it.

    Args:
        tracker: The ModelDeltaTrackerTrec that tracks `model`.
        model: The DistributedModelParallel.
        optimizer: As for DeltaTracker, like `consumers` and `audit`.

    Examples:
        >>> from torchdelta.torchrec import TrecTracker
        >>> tracker = TrecTracker(ModelDeltaTrackerTrec(model), model, optimizer)
        >>> checkpoints = td.DeltaCheckpointing("runs/ckpt", tracker, every=100)
        >>> checkpoints.save()
    """

    def __init__(
        self,
        tracker: ModelDeltaTrackerTrec,
        model: nn.Module,
        optimizer: Optimizer | Iterable[Optimizer] | None = None,
        *,
        consumers: Iterable[str] = ("default",),
        audit: bool = False,
    ) -> None:
        if not isinstance(tracker, ModelDeltaTrackerTrec):
            raise TypeError(
                f"`tracker` must be a ModelDeltaTrackerTrec, not {type(tracker).__name__}. Without "
                "one, use `td.DeltaTracker(model, optimizer)`."
            )
        self._trec = tracker
        super().__init__(model, optimizer, consumers=consumers, audit=audit)
        # As it records, because reading it later would depend on who else reads and clears it.
        append, tell = tracker.store.append, WeakHook(self._on_record)

        def append_and_tell(
            batch_idx: int, fqn: str, ids: torch.Tensor, *more: Any, **named: Any
        ) -> None:
            tell(fqn, ids)
            append(batch_idx, fqn, ids, *more, **named)

        tracker.store.append = append_and_tell

    def step(self) -> None:
        for tracked in self._trackers.values():
            if isinstance(tracked, _ReportedTracker):
                tracked.latest = None

    def _new_tracker(self, name: str, table: Table, *, shared: bool) -> TableTracker:
        if isinstance(table, ShardedTable):
            return _ReportedTracker(name, table, self._working, self._trec)
        return super()._new_tracker(name, table, shared=shared)

    def _on_record(self, fqn: str, ids: torch.Tensor) -> None:
        for tracked in self._trackers.values():
            if (
                isinstance(tracked, _ReportedTracker)
                and tracked.fqn == fqn
                and tracked.table.layout.rows
            ):
                tracked.record(ids)


class _ReportedTracker(RowTracker):
    """`latest` has the rows of the last lookup, until the step is known to be over."""

    table: ShardedTable

    def __init__(self, name: str, table: RowTable, optimizers: Any, trec: Any) -> None:
        self._trec, self.fqn = trec, trec.table_to_fqn.get(table.short_name)
        self.latest: torch.Tensor | None = None
        super().__init__(name, table, optimizers, shared=False)

    def record(self, ids: torch.Tensor) -> None:
        # A kernel takes an id that is out of range for row 0.
        self.latest = ids.where((ids >= 0) & (ids < self.table.layout.rows), 0).long()
        self.mark(self.latest.numpy()) if ids.is_cpu else self.mark_on_device(self.latest)

    def notice_outside_writes(self) -> None:
        if reason := self._why_missed():
            self.mark_all(f"TorchRec's tracker {reason}. Use `td.DeltaTracker` for small deltas.")
        super().notice_outside_writes()

    def take(self, consumer: str) -> Taken | None:
        taken = super().take(consumer)
        if self.latest is not None:  # Their backward may be still to come.
            self.dirty.mark(self.latest.cpu().numpy(), consumer)
        return taken

    def _on_change(self, rows: Ints) -> None:
        """TorchRec's tracker names the rows."""
        super()._on_change(rows[:0])

    def _why_missed(self) -> str | None:
        table, trec = self.table, self._trec
        if isinstance(table, SlotTable):
            return "sees nothing of a managed collision table"
        if not table.fused:
            return "sees a dense kernel's lookups, and not its updates"
        namesakes = [
            module
            for module in trec.get_tracked_modules().values()
            if table.short_name in module._table_name_to_config
        ]
        if namesakes != [table.collection]:
            return "skips it, or confuses it with a table of the same name"
        if any(trec.feature_to_fqn.get(feature) != self.fqn for feature in table.features):
            return "credits one of its features to another table"
        lookups = (getattr(lookup, "module", lookup) for lookup in table.collection._lookups)
        recorders = [table.collection.post_lookup_tracker_fn]
        recorders += [getattr(lookup, "optim_state_tracker_fn", None) for lookup in lookups]
        if not any(getattr(recorder, "__self__", None) is trec for recorder in recorders):
            return "has lost its callback to another"
        return None
