"""Finding the rows of one table that changed without any lookup or update naming them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchdelta.arrays import Ints
from torchdelta.tracking.base import HOOK_CONSUMERS
from torchdelta.tracking.dirty import DirtyRows
from torchdelta.tracking.row_hashes import RowHashes, Tensors
from torchdelta.tracking.stamps import Stamp
from torchdelta.writes import (
    Watched,
    WriteDetector,
    after_announced_writes,
    before_announced_writes,
)

_UNHASHED = HOOK_CONSUMERS + "hashes"  # The rows that have been marked since they were hashed.


class OutsideWrites:
    """Stamps of the table's tensors show whether anything unknown may have written to them.

    The first time that it has, all rows count as changed, and hashes begin. From then on they tell
    which rows did. An edit before the table is in use is an initialisation, and begins none.
    """

    def __init__(self, tensors: Tensors) -> None:
        self.is_in_use = False
        self._hashes: RowHashes | None = None
        self._is_in_doubt = self._needs_hashes = False
        self._updating: Watched = []
        self._stamps: dict[Any, Stamp] = {}
        self._versions: dict[WriteDetector, int] = {}
        self._stamp(tensors)

    @property
    def keeps_hashes(self) -> bool:
        return self._hashes is not None

    def check(self, tensors: Tensors) -> None:
        earlier = self._stamps
        if self._stamp(tensors) != earlier:
            self.doubt()

    def doubt(self) -> None:
        """Learns that any row may have changed."""
        self._is_in_doubt = True
        self._needs_hashes |= self.is_in_use

    def before_update(self, tensors: Iterable[torch.Tensor]) -> None:
        """Until `after_update`, these are written only in rows that are marked."""
        self._updating = before_announced_writes(tensors)

    def after_update(self) -> None:
        updated, self._updating = self._updating, []
        after_announced_writes(updated)
        for detector, tensor in updated:
            self._versions[detector] = _version(tensor)

    def adopt(self, tensors: Tensors) -> None:
        """Takes in those that an update has just made, which is no edit."""
        earlier = self._stamps
        self._stamps = self._stamp(tensors) | earlier

    def excuse_rows(self, tensors: Tensors) -> None:
        """Takes the latest write for the one that the user has declared, if it can be that."""
        earlier, versions = self._stamps, self._versions
        was_clean = all(stamp.is_current for stamp in earlier.values())
        is_same_memory = _memory(self._stamp(tensors)) == _memory(earlier)
        # A version counter shows an edit in place, which need not have been declared.
        if not (was_clean and is_same_memory and versions == self._versions):
            self.doubt()

    def excuse_all(self, tensors: Tensors) -> None:
        self._stamp(tensors)
        self._is_in_doubt = self._needs_hashes = False

    def find(
        self,
        rows: Tensors,
        dirty: DirtyRows,
        mark: Callable[[Ints | None], None],
        *,
        compares: bool,
    ) -> None:
        """Marks what has changed since the last call. Call `check` first.

        `rows` has the tensors by row. Without `compares`, as when every row moves, hashes end.
        """
        is_exposed = not all(stamp.detector.is_armed for stamp in self._stamps.values())
        if compares and self._hashes and self._hashes.fits(rows):
            if self._is_in_doubt:
                mark(self._hashes.update(rows, None))
            marked = dirty.take(_UNHASHED)
            if not self._is_in_doubt:
                self._hashes.update(rows, marked)
        else:
            if self._is_in_doubt:
                mark(None)
            wants_hashes = compares and (self.keeps_hashes or self._needs_hashes or is_exposed)
            if self._hashes:
                dirty.unregister(_UNHASHED)
            self._hashes = None  # So that the old ones are freed first.
            if wants_hashes:
                self._hashes = RowHashes(rows)
                dirty.register(_UNHASHED)
        self._is_in_doubt = self._needs_hashes = False

    def _stamp(self, tensors: Tensors) -> dict[Any, Stamp]:
        self._stamps = {key: Stamp.of(each) for key, each in tensors.items()}
        self._versions = {
            self._stamps[key].detector: _version(each) for key, each in tensors.items()
        }
        return self._stamps


def _memory(stamps: dict[Any, Stamp]) -> dict[Any, Any]:
    return {key: (stamp.detector, stamp.layout) for key, stamp in stamps.items()}


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
