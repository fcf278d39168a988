"""What the rest of the library needs to know of an embedding module."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn


class Table(ABC):
    """An adapter around one embedding module."""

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

    def has_rows(self, value: Any) -> bool:
        """Whether `value`, from an optimizer's state for the weight, has one row for each id."""
        return (
            isinstance(value, torch.Tensor)
            and value.layout is torch.strided
            and value.shape[:1] == self.weight.shape[:1]
        )
