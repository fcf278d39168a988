"""A lock for many readers or one writer, where a waiting writer keeps new readers out."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from torchdelta.config import CONFIG
from torchdelta.errors import CheckpointError

_FIRST_PATIENCE = 0.05


class RWLock:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._blocks: dict[object, int] = {}  # Each open block, and its thread.
        self._is_shut = False

    @property
    def is_reading(self) -> bool:
        """Whether this thread is."""
        with self._changed:
            return threading.get_ident() in self._blocks.values()

    @contextmanager
    def reading(self) -> Iterator[None]:
        block = object()
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._is_shut or self.is_reading)
                self._blocks[block] = threading.get_ident()
            yield
        finally:
            with self._changed:
                self._blocks.pop(block, None)
                self._changed.notify_all()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """For one thread at a time."""
        try:
            with self._changed:
                self._await_readers()
            yield
        finally:
            with self._changed:
                self._open()

    def _await_readers(self) -> None:
        patience, end = _FIRST_PATIENCE, time.monotonic() + CONFIG.reader_seconds
        while time.monotonic() < end:
            self._is_shut = True
            if self._changed.wait_for(lambda: not self._blocks, patience):
                return
            # A slow reader must not hold up all the others, so they pass until it is done.
            self._open()
            self._await_end_of(set(self._blocks), end)
            patience *= 2  # They may all be slow.
        raise CheckpointError(
            f"a `read()` block has kept an update waiting for {CONFIG.reader_seconds:g} s. Keep "
            "them short."
        )

    def _await_end_of(self, blocks: set[object], end: float) -> None:
        self._changed.wait_for(lambda: blocks.isdisjoint(self._blocks), end - time.monotonic())

    def _open(self) -> None:
        self._is_shut = False
        self._changed.notify_all()
