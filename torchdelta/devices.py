"""Streams, events and pinned memory behind one seam, and the devices that a process has in use."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch

from torchdelta import _compat, graphs


class Event(Protocol):
    def synchronize(self) -> None:
        """Blocks until the work before it has run."""


class Streams:
    """One device's queues of work. This kind has a single queue, and copies that block.

    Work that is no copy goes on the calling thread's current stream.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pinned(self, nbytes: int) -> torch.Tensor:
        """Bytes on the host which a copy can use without blocking."""
        return torch.empty(nbytes, dtype=torch.uint8, device="cpu")

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> Event:
        """Begins a copy to or from the host, after the work queued so far and beside later work.

        Both tensors must be kept, and left alone, until the event.
        """
        target.copy_(source)
        return _Past()

    def wait(self, event: Event) -> None:
        """Holds later work back until the event, and does not block."""

    def synchronize(self, *, all_streams: bool) -> None:
        """Blocks until the work queued so far has run: on the current stream, or on all."""

    def selector(self) -> Callable[[], None]:
        """What gives another thread this device, and this thread's stream on it."""
        return lambda: None


class _Past:
    def synchronize(self) -> None:
        """It has happened."""


class SideStream(Streams):
    """Copies run on a stream of their own."""

    def pinned(self, nbytes: int) -> torch.Tensor:
        with self._selected():
            return torch.empty(nbytes, dtype=torch.uint8, device="cpu", pin_memory=True)

    def copy(self, target: torch.Tensor, source: torch.Tensor) -> Event:
        with self._selected():
            self._side.wait_stream(torch.accelerator.current_stream())
            with self._side:
                target.copy_(source, non_blocking=True)
            return self._side.record_event()

    def wait(self, event: Any) -> None:
        with self._selected():
            torch.accelerator.current_stream().wait_event(event)

    def synchronize(self, *, all_streams: bool) -> None:
        with self._selected():
            (torch.accelerator if all_streams else torch.accelerator.current_stream()).synchronize()

    def selector(self) -> Callable[[], None]:
        stream = torch.accelerator.current_stream(self.device)
        return functools.partial(torch.accelerator.set_stream, stream)

    @functools.cached_property
    def _side(self) -> torch.Stream:
        return torch.Stream(self.device)

    def _selected(self) -> Any:
        # Unlike a stream's own block, this opens no context on the device that it goes back to.
        return torch.get_device_module(self.device).device(self.device)


KINDS: dict[str, type[Streams]] = {"cuda": SideStream, "xpu": SideStream}


@functools.cache
def streams_of(device: torch.device) -> Streams:
    return KINDS.get(device.type, Streams)(device)


def is_on_device(tensor: torch.Tensor) -> bool:
    """Whether the host would have to wait to read it."""
    return not (tensor.is_cpu or tensor.is_meta)


def devices_of(tensors: Iterable[torch.Tensor]) -> list[torch.device]:
    return list({tensor.device: None for tensor in tensors if is_on_device(tensor)})


def synchronize() -> None:
    """Blocks until all the work that this process has queued has run, on any stream."""
    for device in in_use():
        with graphs.NO_CAPTURE:
            streams_of(device).synchronize(all_streams=True)


def in_use() -> list[torch.device]:
    """Those that this process has opened, this thread's first. Asking opens none."""
    if (kind := torch.accelerator.current_accelerator()) is None:
        return []
    module = torch.get_device_module(kind)
    if not (hasattr(module, "is_initialized") and module.is_initialized()):
        return []
    current, found = module.current_device(), range(module.device_count())
    opened = [index for index in found if _compat.has_context(kind.type, index, current)]
    return [torch.device(kind.type, index) for index in sorted(opened, key=current.__ne__)]


def nearest(stored: str) -> torch.device:
    """Where to put what was on that device: the same one, or else one that this process uses."""
    device, kind = torch.device(stored), torch.accelerator.current_accelerator()
    if kind is None or kind.type != device.type or not torch.accelerator.is_available():
        return torch.device("cpu")
    used = in_use()
    return device if device in used else next(iter(used), kind)


def helper_thread(
    work: Callable[[], object], name: str, *, daemon: bool = False
) -> threading.Thread:
    """One that takes this thread's current device and stream, which a new thread would not have."""
    current = (d for d in in_use() if d.index == torch.get_device_module(d).current_device())
    selectors = [streams_of(device).selector() for device in current]

    def run() -> None:
        for select in selectors:
            select()
        work()

    return threading.Thread(target=run, name=f"torchdelta-{name}", daemon=daemon)
