"""Memory that is used again and again. Fresh pages would cost more than the copy into them."""

from __future__ import annotations

import math
import mmap
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress

import torch

from torchdelta import graphs
from torchdelta._compat import tensors_on
from torchdelta.config import CONFIG
from torchdelta.devices import streams_of

_WIDEST_TYPE = 16
_HEADROOM = 1.25


class StagingBuffer:
    """Tensors of one type follow each other with no gap, as they do in a file.

    `held` is the most of its memory that has been asked for.
    """

    _buffer: torch.Tensor

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._device: torch.device | None = None
        self.release()
        _BUFFERS.add(self)

    def pin_for(self, devices: Sequence[torch.device]) -> None:
        """Has its memory pinned from now on, if there is any device to copy from."""
        if devices and self._device is None:
            self._device = devices[0]
            self.release()

    def reset(self, nbytes: int, tensors: int) -> None:
        """Makes room for so many bytes in so many tensors. Any still in use keep their memory."""
        needed, self._used = nbytes + _WIDEST_TYPE * (tensors + 1), 0
        with self._lock:
            if needed > len(self._buffer) or tensors_on(self._buffer.untyped_storage()) > 1:
                self._buffer, self.held = self._with_room_for(needed), 0
            self.held = max(self.held, nbytes)

    @property
    def capacity(self) -> int:
        return len(self._buffer)

    def prepare(self, nbytes: int) -> None:
        """Takes the page faults now, for a later use of about that size. From any thread."""
        if nbytes > len(self._buffer):
            larger = self._with_room_for(nbytes)
            larger[: nbytes : mmap.PAGESIZE] = 0
            with self._lock:
                self._buffer, self.held = max(self._buffer, larger, key=len), max(self.held, nbytes)

    def release(self) -> None:
        self._buffer, self._used, self.held = _new_buffer(_WIDEST_TYPE), 0, 0

    def allocate(self, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        start = self._used + -self._used % dtype.itemsize
        self._used = start + math.prod(shape) * dtype.itemsize
        return self._buffer[start : self._used].view(dtype).view(tuple(shape))

    def _with_room_for(self, nbytes: int) -> torch.Tensor:
        if self._device is None or nbytes > CONFIG.pinned_bytes:
            return _new_buffer(int(nbytes * _HEADROOM))
        with graphs.NO_CAPTURE, torch.inference_mode(False):
            return streams_of(self._device).pinned(1 << (nbytes - 1).bit_length())


_BUFFERS: weakref.WeakSet[StagingBuffer] = weakref.WeakSet()


def bytes_held() -> int:
    """By all buffers of this process."""
    return sum(buffer.held for buffer in list(_BUFFERS))


def _new_buffer(nbytes: int) -> torch.Tensor:
    # Not from malloc, which would keep what each passing thread has freed.
    memory = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has them.
        memory.madvise(mmap.MADV_HUGEPAGE)
    with torch.inference_mode(False):  # Or it could be written only in that mode.
        return torch.frombuffer(memory, dtype=torch.uint8)
