"""Holding Ctrl-C back while state is half changed.

Python raises KeyboardInterrupt between any two calls, even inside a `finally`. So our bookkeeping
runs `deferred`, and takes the interrupt at its end, in a `wait`, or where the user's code runs.
All of this does nothing off the main thread, which alone handles signals.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` wraps it, at ten times the cost.
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

_WAIT_SLICE = 0.05
_INSISTENCE = 1.0  # Seconds. A launcher may pass one Ctrl-C on twice, but not so far apart.


class _Handler:
    """Stands in front of the program's own handler of SIGINT, for one outermost deferred block."""

    current: _Handler | None = None

    def __init__(self, own: Any) -> None:
        self.own, self.is_deferring = own, True
        self.pending_since: float | None = None

    def __call__(self, number: int, frame: FrameType | None) -> None:
        now = time.monotonic()
        self.pending_since = self.pending_since or now
        if not self.is_deferring or now - self.pending_since > _INSISTENCE:
            self.deliver(frame)

    def deliver(self, frame: FrameType | None = None) -> None:
        if self.pending_since is not None:
            self.pending_since = None
            self.own(signal.SIGINT, frame)

    def uninstall(self) -> None:
        installed: object = _signal.getsignal(signal.SIGINT)
        if installed == self:  # A hook may have put another in its place, which may call this one.
            _signal.signal(signal.SIGINT, self.own)


def _leave_in_child() -> None:
    if _Handler.current:
        _Handler.current.uninstall()


os.register_at_fork(after_in_child=_leave_in_child)


class deferred:
    """A block that Ctrl-C does not cut into, unless it is pressed again a second later."""

    def __enter__(self) -> None:
        installed = _signal.getsignal(signal.SIGINT) if _is_main_thread() else None
        self._handler, self._outer = None, _Handler.current
        if isinstance(installed, _Handler) and installed is self._outer:
            self._handler, self._was_deferring = installed, installed.is_deferring
            installed.is_deferring = True
        elif callable(installed):
            self._handler, self._was_deferring = _Handler(installed), False
            _signal.signal(signal.SIGINT, self._handler)
            _Handler.current = self._handler

    def __exit__(self, *_: object) -> None:
        if (handler := self._handler) is None:
            return
        _Handler.current = self._outer
        if handler is not self._outer:
            handler.uninstall()
        handler.is_deferring = self._was_deferring
        if not self._was_deferring:
            handler.deliver()


@contextmanager
def allowed() -> Iterator[None]:
    """A block inside a deferred one that may take long, and leaves nothing half changed."""
    if not ((handler := _Handler.current) and _is_main_thread()):
        yield
        return
    handler.deliver()
    was_deferring, handler.is_deferring = handler.is_deferring, False
    try:
        yield
    finally:
        handler.is_deferring = was_deferring


def check() -> None:
    """Raises the interrupt that was deferred, if there is one."""
    if (handler := _Handler.current) and _is_main_thread():
        handler.deliver()


def wait(for_seconds: Callable[[float], object], timeout: float = float("inf")) -> bool:
    """Waits in short turns, with a `check` between them. Returns whether one answered true."""
    end = time.monotonic() + timeout
    while not for_seconds(max(0.0, min(_WAIT_SLICE, end - time.monotonic()))):
        if time.monotonic() >= end:
            return False
        check()
    return True


def join(thread: threading.Thread, timeout: float) -> bool:
    """Whether the thread has ended in time."""

    def has_ended(seconds: float) -> bool:
        thread.join(seconds)
        return not thread.is_alive()

    return wait(has_ended, timeout)


def _is_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident
