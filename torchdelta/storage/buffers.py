"""Memory that is used again and again. Fresh pages would cost more than the copy into them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch

from torchdelta._compat import tensors_on

_ALIGNMENT = 64
_HEADROOM = 1.25


class StagingBuffer:
    def __init__(self) -> None:
        self._buffer, self._used = _new_buffer(_ALIGNMENT), 0

    def reset(self, nbytes: int, tensors: int) -> None:
        """Makes room for so many bytes in so many tensors. Any still in use keep their memory."""
        if tensors_on(self._buffer.untyped_storage()) > 1:
            self._buffer = _new_buffer(_ALIGNMENT)
        self._grow(nbytes + _ALIGNMENT * tensors)
        self._used = 0

    def prepare(self, nbytes: int) -> None:
        """Takes the page faults now, for a later use of about that size."""
        if self._grow(nbytes):
            self._buffer[:nbytes].zero_()

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        start, nbytes = self._used, torch.Size(shape).numel() * dtype.itemsize
        self._used += nbytes + -nbytes % _ALIGNMENT
        return self._buffer[start : start + nbytes].view(dtype).view(tuple(shape))

    def _grow(self, needed: int) -> bool:
        if grows := needed > len(self._buffer):
            self._buffer = _new_buffer(int(needed * _HEADROOM))
        return grows


def _new_buffer(nbytes: int) -> torch.Tensor:
    with torch.inference_mode(False):  # Or it could be written only in that mode.
        return torch.from_numpy(np.empty(nbytes, np.uint8))  # Unlike torch, it asks for huge pages.
