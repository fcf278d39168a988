"""A stored model, read a block of rows at a time."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch

from torchdelta.snapshot.state import RECORDS
from torchdelta.storage.blocks import blocks_of, read_block
from torchdelta.storage.chain import Chain
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import MODEL, is_of_model
from torchdelta.storage.tensors import Spec, blank, is_storable

Tensors = dict[str, tuple[Spec, Iterator[torch.Tensor]]]
"""By key: each tensor's type, shape and blocks of rows."""


class StoredModel:
    """`state` is the state dict, with a meta tensor for each key in `shared`.

    A keyed table is not in it: `keyed` names those, each by the prefix of its keys.
    """

    def __init__(self, log: VersionLog, number: int, *, pinned: bool = False) -> None:
        self.chain = Chain(log, log.manifest(number), wanted=is_of_model, pinned=pinned)
        shapes = {name: blank(spec, "meta") for name, spec in self.chain.specs.items()}
        names = {id(shape): name for name, shape in shapes.items()}
        stored = self.chain.state(shapes, "model", "orders")
        with self.chain.distrusted():
            self.state: dict[str, Any] = dict(**stored["model"])  # Which takes only names.
            self._orders = [self._checked_order(**order) for order in stored["orders"] or []]
        self.shared = {key: names[id(v)] for key, v in self.state.items() if id(v) in names}
        self.keyed = {
            name.removeprefix(MODEL).removesuffix(RECORDS): name
            for name in sorted(self.chain.manifest.keyed)
        }

    def tensors(self) -> Tensors:
        """A keyed table gives its `ids` and `records`."""
        found = {
            key: (
                Spec.of(value),
                self._blocks(self.shared[key]) if key in self.shared else iter([value]),
            )
            for key, value in self.state.items()
            if isinstance(value, torch.Tensor) and (key in self.shared or is_storable(value))
        }
        for order in self._orders:
            found |= {key: (found[key][0], self._sorted(key, **order)) for key in order["keys"]}
        for prefix, name in self.keyed.items():
            (dtype, (_, width)), rows = self.chain.specs[name], sum(map(len, self._blocks(name, 0)))
            found[prefix + "ids"] = Spec(torch.int64, (rows,)), self._blocks(name, 0)
            found[prefix + RECORDS] = Spec(dtype, (rows, width)), self._blocks(name)
        return found

    def _checked_order(self, keys: list[str], cuts: list[int]) -> dict[str, Any]:
        (rows,), lengths = self.state[keys[0]].shape, {self.state[key].shape[0] for key in keys}
        is_dense = all(self.state[key].layout is torch.strided for key in keys)
        rising = sorted(map(operator.index, cuts))
        if not (
            is_dense and lengths == {rows} and cuts == rising and cuts[0] == 0 <= cuts[-1] <= rows
        ):
            raise ValueError(f"{keys[0]} cannot be put in order")
        return {"keys": keys, "cuts": cuts}

    def _sorted(self, key: str, keys: list[str], cuts: list[int]) -> Iterator[torch.Tensor]:
        """For a tensor that is stored in another order than the state dict has it."""
        for start, stop in itertools.pairwise([*cuts, len(self.state[key])]):
            values, by = (self._rows(each, start, stop) for each in (key, keys[0]))
            yield values[by.argsort(stable=True)]

    def _rows(self, key: str, start: int, stop: int) -> torch.Tensor:
        if key in self.shared:
            return read_block(self.chain, self.shared[key], start, stop)[1]
        return self.state[key][start:stop]

    def _blocks(self, name: str, part: int = 1) -> Iterator[torch.Tensor]:
        return (read_block(self.chain, name, *block)[part] for block in blocks_of(self.chain, name))
