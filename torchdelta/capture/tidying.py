"""Deleting after a commit, on a thread of its own, since that can take longer than writing."""

from __future__ import annotations

import logging
import threading
from contextlib import suppress

from torchdelta.errors import CheckpointError, describe
from torchdelta.storage.log import COMPACT, VersionLog
from torchdelta.storage.retention import Retention, has_label
from torchdelta.storage.route import VersionKey

logger = logging.getLogger("torchdelta")


class Tidying:
    """One pass serves all the commits that came while the last was running."""

    def __init__(self, log: VersionLog, keep: int | None) -> None:
        self._log, self._keep, self._retention = log, keep, Retention(log)
        self._lock = threading.Lock()
        self._commits: list[VersionKey] = []
        self._is_running = False
        self._thread: threading.Thread | None = None

    def after(self, commit: VersionKey) -> None:
        with self._lock:
            self._commits.append(commit)
            if not self._is_running:
                thread = threading.Thread(target=self._run, name="torchdelta-tidy", daemon=False)
                with suppress(RuntimeError):  # No thread starts while the interpreter exits.
                    thread.start()
                    self._thread, self._is_running = thread, True

    def finish(self, timeout: float) -> None:
        if thread := self._thread:
            thread.join(timeout)
            if thread.is_alive():
                raise CheckpointError(
                    f"old versions are still being deleted from {self._log} after {timeout:g} s. "
                    "Check the store, or raise the stage's `pause_timeout`."
                )

    def _run(self) -> None:
        while commits := self._take():
            try:
                self._tidy(commits)
            except Exception as error:
                logger.warning("Old files in %s were not deleted: %s", self._log, describe(error))

    def _take(self) -> list[VersionKey]:
        with self._lock:
            commits, self._commits = self._commits, []
            self._is_running = bool(commits)
        return commits

    def _tidy(self, commits: list[VersionKey]) -> None:
        for number, id in commits:
            # What a crashed writer left under this number can no longer be committed.
            others = (path for path in self._log.our_files(number) if id not in path)
            self._log.remove(number, [path for path in others if not has_label(path, COMPACT)])
        if self._keep is not None:
            self._retention.delete(self._retention.find(self._keep, by_writer=True))
