"""Copying the tables for a new base while they are trained, as a database takes a fuzzy backup."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING

from torchdelta.capture.drafts import Draft
from torchdelta.capture.growth import Growth
from torchdelta.errors import describe
from torchdelta.storage.log import COPY, VersionLog
from torchdelta.storage.manifest import File

if TYPE_CHECKING:
    from torchdelta.capture.writer import Write

logger = logging.getLogger("torchdelta")

FAILED, RUNNING, DONE = range(3)  # The least of all ranks' is the state of the whole.


class Rebase:
    """This rank's share of a copy. It starts once `after` is committed, and goes in its folder.

    The copy is no version by itself: see `storage.route.foundation_for`.
    """

    def __init__(
        self, log: VersionLog, after: Write, drafts: Iterator[Draft], rank: int, growth: Growth
    ) -> None:
        self.state, self.growth_at_start = RUNNING, growth
        self._after = after
        self.files: list[File] = []
        self._log, self._rank = log, rank
        self._cancelled = False
        self._thread = threading.Thread(
            target=self._run, args=(drafts,), name="torchdelta-rebase", daemon=False
        )
        self._thread.start()

    @property
    def start(self) -> int:
        return self._after.manifest.number

    def cancel(self, timeout: float) -> None:
        """Stops after the file in hand, and deletes what no manifest can name."""
        self._cancelled = True
        self._thread.join(timeout)
        if not self._thread.is_alive():
            self._discard()

    def _run(self, drafts: Iterator[Draft]) -> None:
        after = self._after
        try:
            after.finished.wait()
            # At the interpreter's exit the main thread has ended, and waits for this one.
            while not (after.error or self._cancelled) and threading.main_thread().is_alive():
                if (draft := next(drafts, None)) is None:
                    self.state = DONE
                    return
                # Rows that are torn, or not finite for a moment, are patched by a later version.
                file = draft.write(self._log, after.manifest, self._rank, only_finite=False)
                self.files.append(file)
        except Exception as error:
            logger.warning(
                "A new base for %s failed, and is retried: %s", self._log, describe(error)
            )
        self._discard()
        self.state = FAILED

    def _discard(self) -> None:
        with suppress(Exception):  # `gc` finds what is left.
            own = f"/{self._after.manifest.id}-rank{self._rank}-{COPY}"
            self._log.remove(self.start, [p for p in self._log.our_files(self.start) if own in p])
