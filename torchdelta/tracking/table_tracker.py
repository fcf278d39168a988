"""What DeltaTracker needs of the tracker of one table, whatever its kind."""

from __future__ import annotations

import weakref
from abc import ABC, abstractmethod
from contextlib import ExitStack
from typing import Any

import torch

from torchdelta.arrays import Ints
from torchdelta.tables.base import Table
from torchdelta.tracking.base import TrackingMode
from torchdelta.tracking.dirty import Taken
from torchdelta.tracking.listeners import WeakHook


class TableTracker(ABC):
    """Rows go by their number in the whole table, or by raw id if they have none.

    `marks` grows whenever rows are marked. `why_unknown` gives the cause and the cure, for as long
    as each update may move any row.
    """

    why_unknown: str | None = None
    keeps_hashes = False

    def __init__(self, name: str, table: Table) -> None:
        self.name, self.table = name, table
        self.marks = 0
        self._handles = ExitStack()
        weakref.finalize(self, self._handles.close)
        table.on_change(WeakHook(self._on_change), self._handles)

    @abstractmethod
    def register(self, consumer: str, mode: TrackingMode = TrackingMode.ID_ONLY) -> None: ...

    @abstractmethod
    def unregister(self, consumer: str) -> None: ...

    @abstractmethod
    def declare(self, ids: Ints | None) -> None:
        """Marks rows, or all, for every consumer. Those of other ranks are passed over."""

    def declare_edited(self, ids: Ints | None) -> None:
        """As `declare`, and takes them for all that was edited since the table's last update."""
        self.declare(ids)

    def restored(self) -> None:
        """Learns that a restore has overwritten every row."""
        self.declare_edited(None)

    def stray(self, ids: Ints) -> str | None:
        """What is wrong with the first id that is no row's, if there is one."""
        return None

    @abstractmethod
    def notice_outside_writes(self) -> None:
        """Marks what changed unannounced. Call it before any rows are read."""

    @abstractmethod
    def read(self, consumer: str) -> Ints:
        """The dirty rows, sorted."""

    @abstractmethod
    def first_values(self, consumer: str) -> torch.Tensor | None:
        """What the consumer's mode has kept, if anything, for each row of `read`."""

    @abstractmethod
    def moments(self, mode: TrackingMode, ids: Ints) -> torch.Tensor | None:
        """Those rows of the optimizer state that the mode follows, if there is such a state."""

    def states(self, consumer: str, mode: TrackingMode) -> torch.Tensor | None:
        """What `get_unique` gives, for each row of `read`."""
        kept = self.first_values(consumer)
        if kept is None or not mode.moments:
            return kept
        if (now := self.moments(mode, self.read(consumer))) is None:
            return None
        return (kept if mode is TrackingMode.MOMENTUM_LAST else now - kept).squeeze(1)

    @abstractmethod
    def take(self, consumer: str) -> Taken | None:
        """Swaps the dirty rows out. None stands for all."""

    @abstractmethod
    def roll_back(self, consumer: str, ids: Ints | None, values: torch.Tensor | None) -> None: ...

    @abstractmethod
    def contents(self) -> tuple[Ints, dict[Any, torch.Tensor]]:
        """For an audit: all of this rank's rows, and the tensors that have an entry for each."""

    @abstractmethod
    def _on_change(self, rows: Ints) -> None: ...
