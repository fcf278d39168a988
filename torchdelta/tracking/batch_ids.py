"""What a user's `ids` function may return."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from torchdelta.arrays import Ints
from torchdelta.devices import is_on_device
from torchdelta.tables.base import Table


class TableNames:
    """Besides its qualified name, a TorchRec table answers to its own name and its features."""

    def __init__(self, tables: Mapping[str, Table]) -> None:
        self._by_feature: dict[str, list[str]] = {}
        short: dict[str, list[str]] = {}
        for name, table in tables.items():
            if table.short_name:
                short.setdefault(table.short_name, []).append(name)
            for feature in table.features:
                self._by_feature.setdefault(feature, []).append(name)
        self._meanings = self._by_feature | short | {name: [name] for name in tables}

    def meant_by(self, name: str) -> list[str]:
        """An unknown name stands for itself, for the caller to refuse."""
        return self._meanings.get(name, [name])

    def ids_by_table(self, named: Any) -> Iterator[tuple[str, Any]]:
        """From a dict, or from a KeyedJaggedTensor, which may also have features of no table."""
        if isinstance(named, Mapping):
            return ((table, ids) for name, ids in named.items() for table in self.meant_by(name))
        if not hasattr(named, "offset_per_key"):
            raise TypeError(
                "`ids` must return a dict of table to ids, or a KeyedJaggedTensor, not "
                f"{type(named).__name__}."
            )
        keys = named.keys()
        if keys and self._by_feature.keys().isdisjoint(keys):
            raise ValueError(
                f"No table has any of the features {keys}. The model's: {list(self._by_feature)}."
            )
        if is_on_device(named.values()) and named.offset_per_key_or_none() is None:
            return iter(())  # It would wait for the device. The lookups have the same ids.
        ends = named.offset_per_key()
        return (
            (table, named.values()[ends[index] : ends[index + 1]])
            for index, feature in enumerate(keys)
            for table in self._by_feature.get(feature, ())
        )


def ids_on_device(given: Any) -> torch.Tensor | None:
    ids = _values(given)
    is_ids = isinstance(ids, torch.Tensor) and ids.dtype in (torch.int32, torch.int64)
    return ids if is_ids and is_on_device(ids) else None


def as_ids(table: str, given: Any) -> Ints:
    try:
        given = _values(given)
        array = np.asarray(given.detach().cpu() if isinstance(given, torch.Tensor) else given)
    except (TypeError, ValueError):
        array = np.array(None)
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(
            f"The ids for table {table!r} must be an integer tensor, array or list, not "
            f"{getattr(given, 'dtype', type(given).__name__)} values. Pass what it looks up."
        )
    return array.astype(np.int64, copy=False).ravel()


def _values(given: Any) -> Any:
    is_jagged = getattr(given, "is_nested", False) or hasattr(given, "lengths_or_none")
    return given.values() if is_jagged else given
