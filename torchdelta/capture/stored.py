"""A stored model, read a block of rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from torchdelta.capture.inventory import MODEL, RECORDS
from torchdelta.capture.loading import is_of_model
from torchdelta.storage.chain import Chain
from torchdelta.storage.log import VersionLog
from torchdelta.storage.tensors import Spec, blank


class StoredModel:
    """`state` is the state dict, with a meta tensor for each key in `shared`.

    A keyed table is not in it: `keyed` names those, each by the prefix of its keys.
    """

    def __init__(self, log: VersionLog, number: int, *, pinned: bool = False) -> None:
        self.chain = Chain(log, log.manifest(number), wanted=is_of_model, pinned=pinned)
        shapes = {name: blank(spec, "meta") for name, spec in self.chain.specs.items()}
        names = {id(shape): name for name, shape in shapes.items()}
        self.state: dict[str, Any] = self.chain.state(shapes, "model")["model"]
        self.shared = {key: names[id(v)] for key, v in self.state.items() if id(v) in names}
        self.keyed = {
            name.removeprefix(MODEL).removesuffix(RECORDS): name
            for name in sorted(self.chain.manifest.keyed)
        }

    def tensors(self) -> dict[str, tuple[Spec, Iterator[torch.Tensor]]]:
        """Each tensor's type, shape and blocks. A keyed table gives its `ids` and `records`."""
        found = {
            key: (
                Spec.of(value),
                self._blocks(self.shared[key]) if value.is_meta else iter([value]),
            )
            for key, value in self.state.items()
            if isinstance(value, torch.Tensor) and value.layout is torch.strided
        }
        for prefix, name in self.keyed.items():
            (dtype, (_, width)), rows = self.chain.specs[name], sum(map(len, self._blocks(name, 0)))
            found[prefix + "ids"] = Spec(torch.int64, (rows,)), self._blocks(name, 0)
            found[prefix + RECORDS] = Spec(dtype, (rows, width)), self._blocks(name)
        return found

    def _blocks(self, name: str, part: int = 1) -> Iterator[torch.Tensor]:
        return (self.chain.read(name, *block)[part] for block in self.chain.blocks(name))
