"""Keeping a stage in the process and on the thread that train, wherever its graph is copied."""

from __future__ import annotations

import os
import secrets
import threading
import weakref
from typing import Any

from torchdelta.errors import TorchDeltaError

_LIVE: weakref.WeakValueDictionary[str, Shared] = weakref.WeakValueDictionary()

_WRONG_PROCESS = (
    "FullSync is being used in a loader's worker, or some other process that did not build it. "
    "Put it last, in the training process: `FullSync(DataLoader(...))`, or `.delta_sync()` at the "
    "end of a DataLoader2 graph."
)


class Shared:
    """An object that a copy or a pickle only points to, so that no model is copied with it."""

    def __init__(self, pid: int, *, needs_training_thread: bool) -> None:
        self.loop_thread: int | None = None
        self._pid, self._key = pid, secrets.token_hex(8)
        self._needs_training_thread = needs_training_thread
        self._training_threads = {threading.get_ident(), threading.main_thread().ident}
        _LIVE[self._key] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, (self._key,)

    @property
    def is_in_own_process(self) -> bool:
        return os.getpid() == self._pid

    def adopt_thread(self) -> None:
        self._training_threads.add(threading.get_ident())

    def check_caller(self) -> None:
        if not self.is_in_own_process:
            raise TorchDeltaError(_WRONG_PROCESS)
        thread = threading.get_ident()
        if self._needs_training_thread and thread not in self._training_threads:
            raise TorchDeltaError(
                "FullSync has hooks or a tracker, which need the training thread, but thread "
                f"{threading.current_thread().name!r} iterates it. Put it last, after any "
                "prefetcher; or, if this thread trains, enter its `with` block here."
            )
        self.loop_thread = thread


class _Elsewhere:
    """Stands for an object of another process. Unpickling must succeed, for the error to show."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise TorchDeltaError(_WRONG_PROCESS)


def _look_up(key: str) -> Shared | _Elsewhere:
    """A stage that was pickled names this function, so it must stay in this module."""
    return _LIVE.get(key) or _Elsewhere()
