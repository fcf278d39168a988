"""The errors that torchdelta raises. Bad arguments raise ValueError or TypeError instead."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple


class TorchDeltaError(RuntimeError):
    """The base of every error of this library.

    Examples:
        >>> try:
        ...     td.load_state_dict("runs/nothing")
        ... except td.TorchDeltaError as error:
        ...     type(error).__name__
        'CheckpointError'
    """


class RankError(TorchDeltaError):
    """A fault that all ranks report alike: at `step`, because of `ranks` (global, sorted)."""

    def __init__(self, message: str, step: int, ranks: Iterable[int]) -> None:
        super().__init__(message)
        self.step = step
        self.ranks = sorted(ranks)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.step, self.ranks)


class SyncTimeoutError(RankError):
    """`ranks` kept the others waiting for `step`, or stayed paused, for too long."""


class PeerFailedError(RankError):
    """`ranks` raised, died or left the loop, so `step` cannot happen."""


class Fault(NamedTuple):
    """A RankError as data, for the leader to send. The first `exchanges` can still complete."""

    is_timeout: bool
    message: str
    step: int
    ranks: Sequence[int]
    exchanges: int = 0

    def error(self) -> RankError:
        kind = SyncTimeoutError if self.is_timeout else PeerFailedError
        return kind(self.message, self.step, self.ranks)


class PositionError(TorchDeltaError):
    """A saved position in the data cannot be reached."""


class TrackingError(TorchDeltaError):
    """An audit found a row that changed without being marked."""


class CheckpointError(TorchDeltaError):
    """A version, checkpointed or published, cannot be written, read or applied."""


class Unusable(CheckpointError):
    """The fault is in one version, and not in the store."""


class Damaged(Unusable):
    """A version's files are missing, or not as they were written. An older one may be whole."""


class Misfit(Unusable):
    """A version is whole, but is for another model or a newer release. No older one is tried."""


class Unreachable(CheckpointError):
    """The store is down or refuses us. The version may be whole, so no older one is tried."""


class PlanMismatchError(TorchDeltaError):
    """A job has stored sharding plans, but only for other inputs."""


class PlanFileError(TorchDeltaError):
    """A stored plan is damaged, renamed or from a newer release, or its store cannot be used."""


class Preempted(TorchDeltaError):
    """A signal stopped the run, after `step` was checkpointed on all ranks."""

    def __init__(self, step: int) -> None:
        super().__init__(step)
        self.step = step

    def __str__(self) -> str:
        return f"a signal stopped the run. Step {self.step:,} is saved: restart to go on from it."


class Unwinding:
    """True while an exception is being handled, other than one that was when this was made."""

    def __init__(self) -> None:
        self._outer = id(sys.exc_info()[1])

    def __bool__(self) -> bool:
        error = sys.exc_info()[1]
        return error is not None and id(error) != self._outer


def describe(error: BaseException) -> str:
    """An exception in one piece of text, for another rank to show."""
    return f"{type(error).__name__}: {as_text(error)}"


def as_text(error: BaseException) -> str:
    """Its message, in a form that can be sent even if it names a path that is not UTF-8."""
    return str(error).encode(errors="backslashreplace").decode()


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 2' or 'ranks 0, 1, 3', cut short for large jobs."""
    ordered = sorted(ranks)
    listed = ", ".join(map(str, ordered[:16]))
    more = f" and {len(ordered) - 16} more" if len(ordered) > 16 else ""
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}{more}"
