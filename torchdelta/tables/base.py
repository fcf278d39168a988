"""What the rest of the library needs to know of an embedding module.

A table's rows are those of a parameter (RowTable), which it may lend to raw ids (SlotTable), or are
kept outside the state dict (RecordTable). `Layout` says where a rank's rows lie in the whole, and
`FusedState` is the state of an optimizer that runs inside the table's backward.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from torchdelta.arrays import Floats, Ints
from torchdelta.tables.layout import Layout

Records = tuple[torch.Tensor, torch.Tensor]
"""Raw ids in rising order, and a row for each."""

OnChange = Callable[[Ints], None]


class Table:
    """An adapter around one embedding module, for the tracker and the snapshot engine.

    A batch may list its ids under the table's `short_name` or one of its `features`.
    """

    short_name = ""
    features: tuple[str, ...] = ()

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @property
    def share(self) -> tuple[int, int] | None:
        """If sharded by hash: this rank's index, and their number. Equal shares own equal ids."""
        return None

    def on_change(self, hook: OnChange, undo: ExitStack) -> None:
        """Has the module name the rows that it is about to write by itself, until `undo` closes."""

    def purge_cache(self) -> None:
        """Learns that a version was written straight into its tensors."""

    def settings(self, *, for_serving: bool) -> dict[str, Any]:
        """What gives the stored rows their meaning, such as the seed of a hash."""
        return {}

    def misfits(self, stored: Mapping[str, Any], *, for_serving: bool) -> Iterator[str]:
        """The reasons why rows that were stored under those settings cannot be loaded."""
        for setting, now in self.settings(for_serving=for_serving).items():
            if (then := stored.get(setting)) != now:
                yield f"had {setting}={then!r} and now has {now!r}"


class FusedState:
    """The state of an optimizer inside a table's backward. A rank with no rows has this one."""

    moves_every_row = False

    def moments(self) -> dict[str, torch.Tensor]:
        """Live tensors, each with a row for each of the weight's."""
        return {}


class RowTable(Table):
    """A table whose rows are those of a parameter.

    On a device, `on_change` may name rows as late as the next `refresh`, unless a listener
    `needs_old_rows`.
    """

    fused: FusedState | None = None
    needs_old_rows = False

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.layout = Layout(module)

    @property
    def weight(self) -> nn.Parameter:
        """The live parameter, or this rank's rows of it."""
        return self.module._parameters["weight"]  # type: ignore[return-value]

    def row_tensors(self) -> dict[str, torch.Tensor]:
        """The module's own tensors that have one row for each of the weight's."""
        return {"weight": self.weight}

    def refresh(self) -> None:
        """Brings `row_tensors` up to date, for a table where some are copies or have a cache."""


class SlotTable(RowTable, ABC):
    """A RowTable that lends its rows to raw ids."""

    @abstractmethod
    def owners(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The raw id of each of these local rows, and whether it has one."""

    @abstractmethod
    def rows_of(self, ids: torch.Tensor) -> torch.Tensor:
        """The local row of each raw id, or -1."""

    @abstractmethod
    def rows_loaded(self, rows: torch.Tensor | None) -> None:
        """Learns that these global rows, or all, were written straight into its tensors."""


class RecordTable(Table, ABC):
    """A table outside the state dict: for each raw id, an embedding and its optimizer state."""

    @abstractmethod
    def width(self, *, for_serving: bool) -> int:
        """The size of a record, or of its embedding, which comes first."""

    @property
    @abstractmethod
    def approximate_rows(self) -> int: ...

    @property
    @abstractmethod
    def version(self) -> int:
        """Grows with each write that `on_change` does not announce."""

    @abstractmethod
    def read(self, ids: torch.Tensor) -> Records:
        """The records of those among the sorted `ids` that have one on this rank."""

    @abstractmethod
    def snapshot(self, ids: torch.Tensor | None = None) -> Iterator[Records]:
        """This rank's records as they are now, all or the sorted `ids`, for any thread to read."""

    @abstractmethod
    def write(self, ids: torch.Tensor, records: torch.Tensor) -> None:
        """Sets the records of those ids that belong on this rank."""

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def on_move(self, hook: Callable[[Ints, Floats], None], undo: ExitStack) -> None:
        """Has it tell how far each update moves its rows. A new row has moved infinitely far."""

    @property
    @abstractmethod
    def moment_columns(self) -> tuple[str, slice] | None:
        """Torch's name for its optimizer's first moment, and where a record has that."""

    @abstractmethod
    def prefetch(self, ids: torch.Tensor) -> None:
        """Warms a cache, from any thread."""


def takes_raw_ids(table: Table) -> bool:
    """Whether a batch's ids are keys, and not the numbers of its rows."""
    return isinstance(table, SlotTable | RecordTable)
