"""Holding the copy for a new base back, so that a test decides what is trained beside it."""

import threading
from collections import Counter

from test.support.ranks import wait_until
from torchdelta.storage.log import COPY, VersionLog

FILE_BYTES = 16 << 10


def copy_threads():
    return [thread for thread in threading.enumerate() if thread.name == "torchdelta-rebase"]


class SlowCopy:
    """Inside its block a copy writes a file only when allowed to, or raises `error` instead."""

    def __init__(self, monkeypatch):
        self.error, self._is_over = None, False
        self._asked, self._allowed, write = Counter(), Counter(), VersionLog.write

        def held_back(log, number, id, rank, label, tensors):
            if label.startswith(COPY):
                self._await_turn(threading.current_thread())
            return write(log, number, id, rank, label, tensors)

        monkeypatch.setattr(VersionLog, "write", held_back)

    def allow(self, files):
        """Returns when each copy under way has written so many more, or has ended."""
        threads = copy_threads()
        self._allowed.update(dict.fromkeys(threads, files))
        wait_until(
            lambda: all(self._asked[t] > self._allowed[t] or not t.is_alive() for t in threads),
            "the copies to write their files",
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._is_over = True
        wait_until(lambda: not copy_threads(), "the copies to end")

    def _await_turn(self, thread):
        self._asked[thread] += 1
        wait_until(lambda: self._is_over or self._asked[thread] <= self._allowed[thread], "a turn")
        if self.error:
            raise self.error
