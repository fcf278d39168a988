"""The helper thread, the only one that touches the source. A hung source hangs nothing else."""

from __future__ import annotations

import logging
import threading
import time

import torch

from torchdelta.pipeline.board import Board, Fetched, Pass
from torchdelta.pipeline.reading import Progress

logger = logging.getLogger("torchdelta")

_FETCH_GRACE = 1.0
_CLEAN_UP_GRACE = 30.0  # A loader gives each of its workers some seconds to end.


class Fetcher:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._cleaning_up = False
        device = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._thread = threading.Thread(
            target=self._run, args=(device,), name="torchdelta-fetch", daemon=True
        )
        self._thread.start()

    def join(self) -> None:
        """Waits for the thread, once the board has a farewell. A hung fetch is left behind."""
        self._thread.join(_FETCH_GRACE)
        if self._cleaning_up:
            self._thread.join(_CLEAN_UP_GRACE)
        if self._thread.is_alive():
            logger.warning("The source is stuck in a fetch. Its thread ends when that returns.")

    def _run(self, device: int | None) -> None:
        if device is not None:
            torch.cuda.set_device(device)  # Each thread has its own, and a source may rely on it.
        board = self._board
        while True:
            with board.lock:
                board.fetching = False
                if board.watchers:
                    board.for_callers.notify_all()
                board.for_fetcher.wait_for(self._has_work)
                if board.farewell and board.opened is None:
                    return
                board.fetching, self._cleaning_up = True, self._is_stale()
                board.opened = board.opened or board.current
            (self._clean_up if self._cleaning_up else self._fetch)(board.opened)

    def _is_stale(self) -> bool:
        opened = self._board.opened
        return opened is not None and bool(opened.is_closed or self._board.farewell)

    def _has_work(self) -> bool:
        board, current = self._board, self._board.current
        if board.farewell:
            return True
        if board.holds:
            return False
        wanted = current.ready < current.allowed and not (current.exhausted or current.is_closed)
        return wanted or self._is_stale()

    def _clean_up(self, finished: Pass) -> None:
        """Lets go of the source's iterator, which ends a loader's workers."""
        reader, finished.reader, self._board.opened = finished.reader, None, None
        assert reader is not None
        with self._board.lock:
            finished.batches.clear()  # One may have come in after the pass was closed.
        try:
            reader.close()
            if finished.rewind:
                finished.rewind()
        except Exception:  # The next pass needs this thread.
            logger.exception("The source raised while it was closed.")

    def _fetch(self, current: Pass) -> None:
        assert current.reader is not None
        board, began = self._board, time.monotonic()
        item, exhausted, error = None, False, None
        try:
            item = next(current.reader)
            if item is Progress.REOPENING:
                with board.clocks_stopped():
                    item, began = next(current.reader), time.monotonic()
        except StopIteration:
            exhausted = True
        except BaseException as raised:  # Even SystemExit belongs to the training thread.
            exhausted, error = True, raised
        now = time.monotonic()
        with board.lock:
            if isinstance(item, Progress):
                board.credit(now - began)  # A replay that gets on is not lateness.
                return
            if item is not None:
                current.batches.append(Fetched(*item))
                current.ready += 1
            current.exhausted, current.error = exhausted, error
            current.answered_at.append(now)
            board.for_agreement.notify()
