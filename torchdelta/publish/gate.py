"""A lock for many readers or one writer, where a waiting writer keeps new readers out."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from torchdelta.errors import CheckpointError

_FIRST_PATIENCE = 0.25
_LONGEST_PATIENCE = 32.0
_BREATHER = 0.01


class Gate:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._readers: Counter[int] = Counter()
        self._is_shut = False

    @property
    def is_reading(self) -> bool:
        """Whether this thread is."""
        return threading.get_ident() in self._readers

    @contextmanager
    def reading(self) -> Iterator[None]:
        thread = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: not self._is_shut or thread in self._readers)
            self._readers[thread] += 1
        try:
            yield
        finally:
            with self._changed:
                self._readers[thread] -= 1
                if not self._readers[thread]:
                    del self._readers[thread]
                if self._is_shut and not self._readers:
                    self._changed.notify_all()

    @contextmanager
    def writing(self) -> Iterator[None]:
        """For one thread at a time."""
        try:
            self._await_readers()
            yield
        finally:
            self._open()

    def _await_readers(self) -> None:
        patience = _FIRST_PATIENCE
        while patience <= _LONGEST_PATIENCE:
            with self._changed:
                self._is_shut = True
                if self._changed.wait_for(lambda: not self._readers, patience):
                    return
            self._open()  # One slow reader must not hold up all the others.
            time.sleep(_BREATHER)
            patience *= 2
        raise CheckpointError("a `read()` block has been open for a minute. Keep them short.")

    def _open(self) -> None:
        with self._changed:
            self._is_shut = False
            self._changed.notify_all()
