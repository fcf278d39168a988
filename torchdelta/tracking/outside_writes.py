"""Finding the rows of one table that changed without any lookup or update naming them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchdelta.arrays import Ints
from torchdelta.tracking.base import HOOK_CONSUMERS
from torchdelta.tracking.dirty import DirtyRows
from torchdelta.tracking.row_hashes import RowHashes, Tensors
from torchdelta.tracking.versions import TensorVersion
from torchdelta.writes import (
    Watched,
    WriteDetector,
    after_announced_writes,
    before_announced_writes,
)

_UNHASHED = HOOK_CONSUMERS + "hashes"  # The rows that have been marked since they were hashed.


class OutsideWrites:
    """Versions of the table's tensors show whether anything unknown may have written to them.

    The first time that it has, all rows count as changed, and hashes begin. From then on they tell
    which rows did. An edit before the table is in use is an initialisation, and begins none.
    """

    def __init__(self, tensors: Tensors) -> None:
        self.is_in_use = False
        self._hashes: RowHashes | None = None
        self._is_in_doubt = self._needs_hashes = False
        self._updating: Watched = []
        self._tensor_versions: dict[Any, TensorVersion] = {}
        self._counters: dict[WriteDetector, int] = {}
        self._read_versions(tensors)

    @property
    def keeps_hashes(self) -> bool:
        return self._hashes is not None

    @property
    def detectors(self) -> Iterable[WriteDetector]:
        return self._counters.keys()

    @property
    def is_unedited(self) -> bool:
        """Whether `find` would have nothing to do."""
        return not (self._is_in_doubt or self._needs_hashes or self._hashes or self._is_exposed())

    def check(self, tensors: Tensors) -> None:
        earlier = self._tensor_versions
        if self._read_versions(tensors) != earlier:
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
            self._counters[detector] = _version(tensor)

    def adopt(self, tensors: Tensors) -> None:
        """Takes in those that an update has just made, which is no edit."""
        earlier = self._tensor_versions
        self._tensor_versions = self._read_versions(tensors) | earlier

    def excuse_rows(self, tensors: Tensors) -> None:
        """Takes the latest write for the one that the user has declared, if it can be that."""
        earlier, versions = self._tensor_versions, self._counters
        was_clean = all(version.is_current for version in earlier.values())
        is_same_memory = _memory(self._read_versions(tensors)) == _memory(earlier)
        # A version counter shows an edit in place, which need not have been declared.
        if not (was_clean and is_same_memory and versions == self._counters):
            self.doubt()

    def excuse_all(self, tensors: Tensors) -> None:
        self._read_versions(tensors)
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
        if compares and self._hashes and self._hashes.fits(rows):
            if self._is_in_doubt:
                mark(self._hashes.scan(rows))
            marked = dirty.take(_UNHASHED)
            if not self._is_in_doubt:
                self._hashes.update(rows, marked()) if marked else self._hashes.scan(rows)
        else:
            if self._is_in_doubt:
                mark(None)
            wants_hashes = self.keeps_hashes or self._needs_hashes or self._is_exposed()
            if self._hashes:
                dirty.unregister(_UNHASHED)
            self._hashes = None  # So that the old ones are freed first.
            if compares and wants_hashes:
                self._hashes = RowHashes(rows)
                dirty.register(_UNHASHED)
        self._is_in_doubt = self._needs_hashes = False

    def _read_versions(self, tensors: Tensors) -> dict[Any, TensorVersion]:
        versions, counters = {}, {}
        for key, tensor in tensors.items():
            versions[key] = version = TensorVersion.of(tensor)
            counters[version.detector] = _version(tensor)
        self._tensor_versions, self._counters = versions, counters
        return versions

    def _is_exposed(self) -> bool:
        return not all(detector.is_armed for detector in self._counters)


def _memory(versions: dict[Any, TensorVersion]) -> dict[Any, Any]:
    return {key: (version.detector, version.layout) for key, version in versions.items()}


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
