"""Turning a signal into a flag that the next boundary reads."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Iterable
from typing import Any

from torchdelta.arguments import is_whole


class SignalFlag:
    """Catches the signals from `install` to `release`, and remembers that one came."""

    def __init__(self, signals: int | Iterable[int] | None) -> None:
        given = [] if signals is None else signals if isinstance(signals, Iterable) else [signals]
        self.signals = list(map(_checked, given))
        self._received: int | None = None
        self._was_answered = False
        self._earlier: dict[int, Any] = {}
        self._pid = os.getpid()
        if self.signals and not _on_main_thread():
            raise ValueError("`on_signal` needs the main thread, where Python handles signals.")

    @property
    def is_set(self) -> bool:
        return self._received is not None

    def clear(self) -> None:
        self._received, self._was_answered = None, True

    def release(self) -> None:
        """Puts the earlier handlers back, and gives them a signal that came too late for us."""
        self._uninstall()
        received, self._received = self._received, None
        if received and not (self._was_answered or self._earlier or sys.exc_info()[1]):
            signal.raise_signal(received)

    def install(self) -> None:
        for number in self.signals:
            if signal.getsignal(number) != self._handle:
                self._earlier[number] = signal.signal(number, self._handle)

    def _uninstall(self) -> None:
        while self._earlier and _on_main_thread():
            number, earlier = self._earlier.popitem()
            if signal.getsignal(number) == self._handle:
                signal.signal(number, signal.SIG_DFL if earlier is None else earlier)

    def _handle(self, number: int, frame: object) -> None:
        if os.getpid() == self._pid:
            self._received = number
        else:  # A forked worker inherits the handler, and must still be able to be ended.
            self._uninstall()
            signal.raise_signal(number)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _checked(number: Any) -> int:
    if not is_whole(number):
        raise TypeError(f"`on_signal` must be a signal, such as `signal.SIGTERM`, not {number!r}.")
    if number not in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        raise ValueError(
            f"Signal {number} cannot be caught. Use another, such as `signal.SIGTERM`."
        )
    return int(number)
