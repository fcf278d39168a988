"""Carrying rows between a device and the host, a block at a time, beside its other work."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterator

import torch

from torchdelta import graphs
from torchdelta.arrays import Ints
from torchdelta.config import CONFIG
from torchdelta.devices import Event, streams_of

_BLOCKS_IN_FLIGHT = 4


class Download:
    """Gathers rows on their device, and copies them to pinned memory on a side stream.

    The sources may change once `release_sources` has returned, and the targets may be read once
    `wait` has. Any thread may call that.
    """

    def __init__(self) -> None:
        self._in_flight: deque[tuple[Event, torch.Tensor]] = deque()
        self._nbytes, self._lock = 0, threading.Lock()
        self._devices: set[torch.device] = set()

    @torch.no_grad()
    def add(self, source: torch.Tensor, ids: torch.Tensor | None, target: torch.Tensor) -> None:
        """Those rows of `source`, or all. It blocks only while too many are in flight."""
        streams = streams_of(source.device)
        self._devices.add(source.device)
        source, target = torch.atleast_1d(source, target)
        for rows in _blocks(target, has_ids=ids is not None):
            with graphs.NO_CAPTURE, self._lock:
                self._make_room((_BLOCKS_IN_FLIGHT - 1) * CONFIG.transfer_bytes)
                if ids is None:
                    block = source[rows].clone(memory_format=torch.contiguous_format)
                else:
                    block = source.index_select(0, ids[rows].to(source.device))
                self._in_flight.append((streams.copy(target[rows], block), block))
                self._nbytes += block.nbytes

    def release_sources(self) -> None:
        # The host waits, since the program may write next on any stream, or by a graph.
        while self._devices:
            with graphs.NO_CAPTURE:
                streams_of(self._devices.pop()).synchronize(all_streams=False)

    def wait(self) -> None:
        if self._in_flight:
            with graphs.NO_CAPTURE, self._lock:
                self._make_room(-1)

    def _make_room(self, most_bytes: int) -> None:
        while self._in_flight and self._nbytes > most_bytes:
            event, block = self._in_flight[0]
            event.synchronize()
            self._in_flight.popleft()
            self._nbytes -= block.nbytes


class Upload:
    """Writes rows into tensors on a device, through two pinned buffers that take turns.

    All streams see them once `wait` has returned. It is for one thread.
    """

    def __init__(self) -> None:
        self._buffers: deque[tuple[torch.Tensor, Event | None]] = deque()
        self._used = 0
        self._devices: set[torch.device] = set()

    @torch.no_grad()
    def add(self, rows: torch.Tensor, ids: Ints | None, target: torch.Tensor) -> None:
        """Puts `rows` at those places of `target`, or in place of all that it has."""
        if self._devices - {target.device}:  # An event covers the earlier ones of its device only.
            self.wait()
        self._devices.add(target.device)
        for some in _blocks(rows, has_ids=ids is not None):
            with graphs.NO_CAPTURE:
                block = self._send(rows[some], target.device)
                if ids is None:
                    target[some].copy_(block)
                else:
                    places = self._send(torch.from_numpy(ids[some]), target.device)
                    target.index_copy_(0, places, block)

    def wait(self) -> None:
        while self._devices:
            with graphs.NO_CAPTURE:
                streams_of(self._devices.pop()).synchronize(all_streams=False)

    def _send(self, values: torch.Tensor, device: torch.device) -> torch.Tensor:
        streams, staged = streams_of(device), self._allocate(values.nbytes, device)
        staged = staged.view(values.dtype).view(values.shape).copy_(values)
        event = streams.copy(sent := torch.empty_like(staged, device=device), staged)
        self._buffers[-1] = self._buffers[-1][0], event
        streams.wait(event)
        return sent

    def _allocate(self, nbytes: int, device: torch.device) -> torch.Tensor:
        start = self._used + -self._used % 16
        if not self._buffers or start + nbytes > len(self._buffers[-1][0]):
            buffer, event = self._buffers.popleft() if len(self._buffers) > 1 else (None, None)
            if event:
                event.synchronize()
            if buffer is None or nbytes > len(buffer):
                buffer = streams_of(device).pinned(max(nbytes, CONFIG.transfer_bytes))
            self._buffers.append((buffer, None))
            start = 0
        self._used = start + nbytes
        return self._buffers[-1][0][start : self._used]


def _blocks(rows: torch.Tensor, *, has_ids: bool) -> Iterator[slice]:
    row_bytes = rows.shape[1:].numel() * rows.itemsize
    step = max(1, CONFIG.transfer_bytes // max(1, row_bytes + 8 * has_ids))
    return (slice(start, start + step) for start in range(0, len(rows) if row_bytes else 0, step))
