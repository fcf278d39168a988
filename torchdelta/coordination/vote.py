"""Acting at one boundary on all ranks, for a reason that only one of them has seen."""

from __future__ import annotations

import threading
from functools import partial

from torchdelta import interrupts
from torchdelta.coordination.rendezvous import LEADER, MARGIN
from torchdelta.coordination.transport import CLOSED, LOST, Channel

_ASK, _CALL, _ANSWER, _DECISION, _END = range(5)


class Vote:
    """Turns one rank's signal or clock into "act at boundary N" for all, at no cost until then.

    A rank asks the leader, which calls on all for the last boundary that they passed. A thread of
    their own answers, so a trainer that is in a step or a collective holds nothing up. Each then
    passes no boundary until it hears the decision, which is the first that none of them has passed.
    """

    def __init__(self, channel: Channel, timeout: float) -> None:
        self._channel, self._group, self._timeout = channel, channel.group, timeout
        self._changed = threading.Condition()
        self._passed = self._asked = 0
        self._decisions: dict[int, int] = {}
        self._has_answered = self._has_ended = False
        self._gone: tuple[int, int] | None = None  # Who ended it, after so many boundaries.
        self._answers: dict[int, list[int]] | None = None  # The leader's, during a call.
        self._thread = threading.Thread(target=self._run, name="torchdelta-vote", daemon=True)
        self._thread.start()

    def at_boundary(self, step: int, reason: int, *, is_urgent: bool) -> int:
        """The greatest reason that any rank had to act here, or 0. All ranks get the same.

        Every rank calls it at every boundary. One that has a `reason` above 0 asks for a vote, and
        if that `is_urgent`, waits for it, so that this very boundary may be chosen.
        """
        with self._changed:
            self._await_decision(step, is_needed=False)
            if reason > max(self._asked, *self._decisions.values(), 0):
                self._asked = reason
                self._tell_leader([_ASK])
            self._await_decision(step, is_needed=is_urgent)
            if reason and self._gone and self._passed >= self._gone[1]:
                raise self._group.lost([self._gone[0]], step).error()
            self._passed += 1
            return self._decisions.pop(self._passed, 0)

    def close(self) -> None:
        self._channel.send([_END, self._group.index, self._passed], MARGIN)
        self._channel.close()
        if threading.current_thread() is not self._thread:
            self._thread.join(self._timeout)

    def _await_decision(self, step: int, *, is_needed: bool) -> None:
        def can_pass() -> bool:
            return self._has_ended or not (self._has_answered or (is_needed and self._asked))

        if not (
            can_pass() or interrupts.wait(partial(self._changed.wait_for, can_pass), self._timeout)
        ):
            silent = set(range(self._group.size)) - self._answers.keys() if self._answers else None
            raise self._group.late(silent or [LEADER], step, self._timeout).error()

    def _run(self) -> None:
        while not self._has_ended and (received := self._channel.receive(None)):
            sender, message = received
            with self._changed:
                if message in (CLOSED, LOST):
                    self._end(sender, 0)
                else:
                    self._handle(sender, *message)
                self._changed.notify_all()

    def _handle(self, sender: int, kind: int, *values: int) -> None:
        if kind == _ASK and self._answers is None:
            self._answers = {}
            self._tell_all([_CALL])
        elif kind == _CALL:
            self._has_answered = True
            self._tell_leader([_ANSWER, self._passed, self._asked])
        elif kind == _ANSWER and self._answers is not None:
            self._answers[sender] = list(values)
            if len(self._answers) == self._group.size:
                passed, reason = map(max, zip(*self._answers.values(), strict=True))
                self._answers = None
                self._tell_all([_DECISION, passed + 1, reason])
        elif kind == _DECISION:
            boundary, reason = values
            self._decisions[boundary] = max(reason, self._decisions.get(boundary, 0))
            self._has_answered, self._asked = False, 0
        elif kind == _END:
            self._end(*values)

    def _end(self, index: int, passed: int) -> None:
        """Up to the last boundary of a rank that has finished, there is nothing left to decide."""
        self._has_ended, self._gone = True, (index, passed)
        if self._group.is_leader:
            self._channel.send([_END, index, passed], self._timeout)

    def _tell_leader(self, message: list[int]) -> None:
        if self._group.is_leader:
            self._channel.send_to_self(message)
        else:
            self._channel.send(message, self._timeout)

    def _tell_all(self, message: list[int]) -> None:
        self._channel.send(message, self._timeout)
        self._channel.send_to_self(message)
