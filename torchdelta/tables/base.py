"""What the rest of the library needs to know of an embedding module."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

Records = tuple[torch.Tensor, torch.Tensor]
"""Raw ids in rising order, and a row for each."""


class Span(NamedTuple):
    """Where one rank's rows lie in a sharded table."""

    first_row: int
    all_rows: int


class Table(ABC):
    """An adapter around one embedding module. It is a RowTable or a RecordTable."""

    takes_raw_ids = False

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @classmethod
    @abstractmethod
    def adapts(cls, module: nn.Module) -> bool:
        """Whether `module` is of this adapter's kind."""

    @property
    def is_sharded(self) -> bool:
        return False

    @property
    def lookup_writes(self) -> bool:
        """Whether a lookup can rewrite the rows that it reads, on this rank alone."""
        return False

    def layout(self, *, for_serving: bool) -> dict[str, Any]:
        """The settings without which stored rows would mean something else."""
        return {}

    def on_change(self, hook: Callable[[torch.Tensor], None]) -> RemovableHandle | None:
        """Has the module name the rows that it is about to write by itself, if it ever does."""
        return None


class RowTable(Table):
    """A table whose rows are those of a parameter."""

    @property
    @abstractmethod
    def weight(self) -> nn.Parameter:
        """The live parameter, or this rank's rows of it."""

    @property
    @abstractmethod
    def sparse(self) -> bool:
        """Whether lookups give sparse gradients."""

    @abstractmethod
    def looked_up(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> torch.Tensor | None:
        """The rows that a call of the module reads, or None if its arguments do not tell."""

    @property
    def span(self) -> Span | None:
        """None if this rank has the whole table."""
        return None

    @property
    def is_sharded(self) -> bool:
        return self.span is not None

    def row_tensors(self) -> dict[str, torch.Tensor]:
        """The module's own tensors that have one row for each of the weight's."""
        return {"weight": self.weight}

    def has_rows(self, value: Any) -> bool:
        """Whether `value`, from an optimizer's state for the weight, has one row for each id."""
        return (
            isinstance(value, torch.Tensor)
            and value.layout is torch.strided
            and value.shape[:1] == self.weight.shape[:1]
        )


class SlotTable(RowTable):
    """A RowTable that lends its rows to raw ids."""

    takes_raw_ids = True

    @abstractmethod
    def owners(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """The raw id of each of these local rows, and whether it has one."""

    @abstractmethod
    def rows_of(self, ids: torch.Tensor) -> torch.Tensor:
        """The local row of each raw id, or -1."""

    @abstractmethod
    def rows_loaded(self, rows: torch.Tensor | None) -> None:
        """Learns that these global rows, or all, were written straight into its tensors."""


class RecordTable(Table):
    """A table outside the state dict: for each raw id, an embedding and its optimizer state."""

    takes_raw_ids = True

    @abstractmethod
    def width(self, *, for_serving: bool) -> int:
        """Of a record, or of its embedding, which comes first."""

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
    def write(self, ids: torch.Tensor, records: torch.Tensor) -> None:
        """Sets the records of those ids that belong on this rank."""

    @abstractmethod
    def clear(self) -> None: ...

    @abstractmethod
    def snapshot(self) -> Iterator[Records]:
        """All of this rank's records as they are now, for any thread to read later."""

    @abstractmethod
    def prefetch(self, ids: torch.Tensor) -> None:
        """A hint, from any thread."""
