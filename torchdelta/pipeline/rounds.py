"""The thread by which the ranks agree on each step, whatever their sources and trainers do."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

import msgspec

from torchdelta.coordination.coordinator import Coordinator
from torchdelta.errors import Fault, RankError, describe
from torchdelta.pipeline.policy import Decision, RankStatus, SyncPolicy
from torchdelta.pipeline.queue import PrefetchQueue

logger = logging.getLogger("torchdelta")

_TICK = 0.1  # The longest that a rank with no news holds up a round.
_SHORTEST_IDLE_ROUND = 0.005
_GRACE = 1.0


class Rounds:
    """In each round, every rank sends its RankStatus, and gets the Decision of the leader's policy.

    They go on until there is a fault, which is also how a shutdown reaches the other ranks.
    `trained` gives the last step that this rank has trained.
    """

    def __init__(
        self, queue: PrefetchQueue, coordinator: Coordinator, trained: Callable[[], int]
    ) -> None:
        self._queue, self._coordinator, self._trained = queue, coordinator, trained
        self._channel = coordinator.channel("rounds")
        timeouts = coordinator.timeout, coordinator.pause_timeout
        self._policy = SyncPolicy(coordinator.group.ranks, *timeouts)
        self._decision = Decision(0, trained())
        self._reported_at = time.monotonic()
        self._reported_stop = coordinator.clock.seconds(self._reported_at)
        self._thread = threading.Thread(target=self._run, name="torchdelta-agree", daemon=True)
        self._thread.start()

    def join(self) -> None:
        """Waits for the last round, once the queue is shut down."""
        self._thread.join(_GRACE)
        self._channel.close()
        self._thread.join(2 * _GRACE)

    def _run(self) -> None:
        fault = None
        while fault is None:
            try:
                fault = self._round()
            except RankError as error:
                fault = Fault(False, str(error), error.step, error.ranks)
            except Exception as error:  # Whatever happens, no one may be left waiting.
                logger.exception("The agreement between ranks failed.")
                rank = self._channel.group.rank
                fault = Fault(False, describe(error), self._trained() + 1, [rank])
        self._coordinator.fail(fault)
        self._queue.fail(fault)
        self._channel.close()

    def _round(self) -> Fault | None:
        before, began, coordinator = self._decision, time.monotonic(), self._coordinator
        # Only a frozen process misses a round. A paused one may be in a call that keeps the GIL.
        silence = coordinator.timeout + _GRACE + (coordinator.pause_timeout if before.paused else 0)
        answer = self._channel.exchange(
            "the rounds", self._status(), self._decide, step=before.agreed + 1, timeout=silence
        )
        self._decision = decision = msgspec.convert(answer, Decision)
        if decision.warning:
            logger.warning("%s", decision.warning)
        if decision[:4] != before[:4]:
            self._queue.apply(decision)
        elif not decision.fault:  # All may have answers and still be stuck, in different passes.
            time.sleep(max(0.0, began + _SHORTEST_IDLE_ROUND - time.monotonic()))
        return decision.fault

    def _status(self) -> RankStatus:
        # The queue's part first, so that the exchanges before a shutdown or a `break` all count.
        status = self._queue.status(_TICK)
        exchanges, exchange = self._coordinator.progress()
        clock, now = self._coordinator.clock, time.monotonic()
        stopped = clock.seconds(now)
        share = (stopped - self._reported_stop) / max(now - self._reported_at, 1e-6)
        self._reported_at, self._reported_stop = now, stopped
        return status._replace(
            step=self._trained(),
            waiting=exchange[1] + 1 if exchange else status.waiting,
            exchanges=exchanges,
            topic=exchange[0] if exchange else None,
            paused=clock.is_stopped,
            paused_share=share,
        )

    def _decide(self, statuses: list[Any]) -> Decision:
        return self._policy.decide(msgspec.convert(statuses, list[RankStatus]), time.monotonic())
