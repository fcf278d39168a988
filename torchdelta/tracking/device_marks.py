"""Marking rows on their device, so that a step never waits for it."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from torchdelta import graphs
from torchdelta.arrays import Ints
from torchdelta.config import CONFIG
from torchdelta.devices import streams_of
from torchdelta.tracking.bits import has_bits


class DeviceMarks:
    """A byte for each row, which `drain` brings to the host.

    Nothing is marked in a graph's capture, since the graph could outlive the bytes. Its rows are
    found by comparison.
    """

    def __init__(self, rows: int, device: torch.device) -> None:
        self.rows, self.device = rows, device
        self._map: torch.Tensor | None = None  # With one more byte, for ids that are no row's.
        self._is_empty = True

    def add(self, ids: torch.Tensor, *, may_stray: bool = False) -> None:
        if (marks := self._writable()) is not None:
            ids = ids.reshape(-1).long()
            ids = ids.where((ids >= 0) & (ids < self.rows), self.rows) if may_stray else ids
            marks.index_fill_(0, ids, True)

    def add_nonzero(self, values: torch.Tensor) -> None:
        """Marks each row in which `values` has any bit set."""
        if (marks := self._writable()) is not None and values.numel():
            step = max(1, CONFIG.transfer_bytes * len(values) // values.nbytes)
            for start in range(0, self.rows, step):
                stop = min(start + step, self.rows)
                marks[start:stop].logical_or_(has_bits(values[start:stop]))

    def drain(self) -> Iterator[Ints]:
        """The rows marked since the last call, some at a time. Other streams must have ended."""
        if self._map is None or self._is_empty:
            return
        step = max(1, CONFIG.transfer_bytes // 8)
        for start in range(0, self.rows, step):
            marks = self._map[start : min(start + step, self.rows)]
            yield marks.nonzero()[:, 0].cpu().numpy() + start
        self._map.zero_()
        streams_of(self.device).synchronize(all_streams=False)  # The next mark may be on another.
        self._is_empty = True

    def _writable(self) -> torch.Tensor | None:
        if graphs.is_capturing():
            return None
        if self._map is None:
            with torch.inference_mode(False):
                self._map = torch.zeros(self.rows + 1, dtype=torch.bool, device=self.device)
        self._is_empty = False
        return self._map
