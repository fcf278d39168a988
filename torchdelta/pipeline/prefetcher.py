"""The helper thread, the only one that touches the source. A hung source hangs nothing else."""

from __future__ import annotations

import logging
import time

from torchdelta.coordination.clock import PauseClock
from torchdelta.devices import helper_thread
from torchdelta.pipeline.position import Progress
from torchdelta.pipeline.queue import PrefetchQueue
from torchdelta.pipeline.sources import Reader

logger = logging.getLogger("torchdelta")

_FETCH_GRACE = 1.0
_CLOSE_GRACE = 30.0  # A loader gives each of its workers some seconds to end.


class Prefetcher:
    """Reads the source into the queue, as far ahead as the queue allows."""

    def __init__(self, queue: PrefetchQueue, clock: PauseClock) -> None:
        self._queue, self._clock = queue, clock
        self._is_closing = False
        self._thread = helper_thread(self._run, "fetch", daemon=True)
        self._thread.start()

    def join(self) -> None:
        """Waits for the thread, once the queue is shut down. A hung fetch is left behind."""
        self._thread.join(_FETCH_GRACE)
        if self._is_closing:
            self._thread.join(_CLOSE_GRACE)
        if self._thread.is_alive():
            logger.warning("The source is stuck in a fetch. Its thread ends when that returns.")

    def _run(self) -> None:
        while self._work():
            pass

    def _work(self) -> bool:
        """One job, in a frame of its own so that no batch stays alive while the thread waits."""
        if (job := self._queue.next_job()) is None:
            return False
        reader, self._is_closing = job
        (self._close if self._is_closing else self._fetch)(reader)
        return True

    def _close(self, reader: Reader) -> None:
        """Lets go of the source's iterator, which ends a loader's workers."""
        rewind = self._queue.forget_reader()
        try:
            reader.close()
            if rewind:
                rewind()
        except Exception:  # The next pass needs this thread.
            logger.exception("The source raised while it was closed.")

    def _fetch(self, reader: Reader) -> None:
        began = time.monotonic()
        try:
            item = next(reader, None)
            if item is Progress.REOPENING:
                with self._clock.busy():
                    item, began = next(reader, None), time.monotonic()
        except BaseException as error:  # Even SystemExit belongs to the training thread.
            self._queue.put(None, error)
            return
        if isinstance(item, Progress):
            self._clock.credit(time.monotonic() - began)  # A replay that gets on is not lateness.
        else:
            self._queue.put(item)
