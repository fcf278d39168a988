"""What the rest of the library needs to know of an embedding module."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
from torch import nn


class Span(NamedTuple):
    """Where one rank's rows lie in a sharded table."""

    first_row: int
    all_rows: int


class Table(ABC):
    """An adapter around one embedding module."""

    keeps_an_index = False
    """Whether the module must be told of rows that are loaded straight into its tensors."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    @classmethod
    @abstractmethod
    def adapts(cls, module: nn.Module) -> bool:
        """Whether `module` is of this adapter's kind."""

    @property
    @abstractmethod
    def weight(self) -> nn.Parameter:
        """The live parameter, with one row for each id."""

    @property
    @abstractmethod
    def sparse(self) -> bool:
        """Whether lookups give sparse gradients."""

    @property
    @abstractmethod
    def lookup_writes(self) -> bool:
        """Whether a lookup can change the rows that it reads."""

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

    def rows_loaded(self, rows: torch.Tensor | None) -> None:  # noqa: B027
        """Learns of those global rows, or of all, if it `keeps_an_index`."""

    def has_rows(self, value: Any) -> bool:
        """Whether `value`, from an optimizer's state for the weight, has one row for each id."""
        return (
            isinstance(value, torch.Tensor)
            and value.layout is torch.strided
            and value.shape[:1] == self.weight.shape[:1]
        )
