"""Work that all ranks do together."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

from torchdelta.comm import Channel, Decide, Team
from torchdelta.errors import CheckpointError, PeerFailedError, SyncTimeoutError

_KNOWN_TO_PEERS = "_known_to_peers"  # Marks an error, so that an outer meeting does not retell it.


class Meeting:
    """A block of work that succeeds or fails on all ranks together.

    A rank that raises inside the block keeps its exception, and the others get PeerFailedError
    from their next `agree`, or from the block's end. It waits `patience` seconds to tell them.
    """

    def __init__(
        self,
        channel: Channel,
        topic: str,
        *,
        step: int,
        timeout: float,
        patience: float | None = None,
        waiting: Callable[[], AbstractContextManager[Any]] = nullcontext,
    ) -> None:
        self.team = channel.team
        self._channel, self._topic, self._step = channel, topic, step
        self._timeout, self._patience, self._waiting = timeout, patience or timeout, waiting
        self._failed = False

    @classmethod
    def alone(cls) -> Meeting:
        """For code that serves both a team and a single process."""
        return cls(Channel(Team(), "", step=0, timeout=1), "", step=0, timeout=1)

    def agree(self, report: Any = None, decide: Decide = list) -> Any:
        """One exchange. By default every rank gets the list of all reports."""
        return self._exchange(report, decide, self._timeout)

    def on_hub(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on the hub alone once all ranks are here, and gives each its result."""
        return self.agree(None, lambda _: work())

    def try_on_hub(self, work: Callable[[], Any]) -> Any:
        """As `on_hub`, but a CheckpointError is no rank's fault, so all raise it alike."""
        cause: CheckpointError | None = None

        def attempt() -> tuple[Any, str | None]:
            nonlocal cause
            try:
                return work(), None
            except CheckpointError as error:
                cause = error
                return None, str(error)

        result, trouble = self.on_hub(attempt)
        if trouble:
            raise CheckpointError(trouble) from cause
        return result

    def __enter__(self) -> Meeting:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._failed or _KNOWN_TO_PEERS in getattr(error, "__dict__", ()):
            return
        if error is None:
            self.on_hub(lambda: None)
        elif isinstance(error, Exception):
            with suppress(PeerFailedError, SyncTimeoutError):
                self._exchange(None, list, self._patience, error)
            vars(error)[_KNOWN_TO_PEERS] = True
        elif self.team.size > 1:
            self._channel.close()  # An interrupt must not wait for anyone.

    def _exchange(
        self, report: Any, decide: Decide, timeout: float, error: BaseException | None = None
    ) -> Any:
        try:
            with self._waiting():
                return self._channel.exchange(
                    self._topic, report, decide, step=self._step, timeout=timeout, error=error
                )
        except Exception as failure:
            self._failed = vars(failure)[_KNOWN_TO_PEERS] = True
            raise
