"""Memory that is used again and again. Fresh pages would cost more than the copy into them."""

from __future__ import annotations

import math
import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch

from torchdelta._compat import tensors_on

_WIDEST_TYPE = 16
_HEADROOM = 1.25


class StagingBuffer:
    """Tensors of one type follow each other with no gap, as they do in a file."""

    def __init__(self) -> None:
        self._buffer, self._used = _new_buffer(_WIDEST_TYPE), 0

    def reset(self, nbytes: int, tensors: int) -> None:
        """Makes room for so many bytes in so many tensors. Any still in use keep their memory."""
        needed, self._used = nbytes + _WIDEST_TYPE * (tensors + 1), 0
        if needed > len(self._buffer) or tensors_on(self._buffer.untyped_storage()) > 1:
            self._buffer = _new_buffer(int(needed * _HEADROOM))

    def prepare(self, nbytes: int) -> None:
        """Takes the page faults now, for a later use of about that size. From any thread."""
        if nbytes > len(self._buffer):
            larger = _new_buffer(int(nbytes * _HEADROOM))
            larger[: nbytes : mmap.PAGESIZE] = 0
            self._buffer = max(self._buffer, larger, key=len)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        start = self._used + -self._used % dtype.itemsize
        self._used = start + math.prod(shape) * dtype.itemsize
        return self._buffer[start : self._used].view(dtype).view(tuple(shape))


def _new_buffer(nbytes: int) -> torch.Tensor:
    # Not from malloc, which would keep what each passing thread has freed.
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):  # Or it could be written only in that mode.
        return torch.frombuffer(memory, dtype=torch.uint8)
