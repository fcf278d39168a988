"""The one object through which a stage and its hooks talk to the other ranks."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, Protocol

import torch.distributed as dist

from torchdelta.coordination.clock import PauseClock
from torchdelta.coordination.rendezvous import Group, connect
from torchdelta.coordination.transport import Channel, Decide, Transport
from torchdelta.errors import (
    CheckpointError,
    Fault,
    PeerFailedError,
    RankError,
    TorchDeltaError,
    as_text,
)

DEFAULT_TIMEOUT = 1800.0

_TOLD = "_told_through"  # On an error: the coordinators whose other ranks know of it.
_GRACE = 1.0


class Peers(Protocol):
    """The ranks with which one thread makes exchanges: a Coordinator, or else ChannelPeers."""

    @property
    def group(self) -> Group: ...

    def exchange(self, report: Any, decide: Decide) -> Any: ...


class ChannelPeers(NamedTuple):
    """For a thread behind training."""

    channel: Channel
    topic: str
    step: int
    timeout: float

    @property
    def group(self) -> Group:
        return self.channel.group

    def exchange(self, report: Any, decide: Decide, error: BaseException | None = None) -> Any:
        how = {"step": self.step, "timeout": self.timeout, "error": error}
        return self.channel.exchange(self.topic, report, decide, **how)  # type: ignore[arg-type]


class Coordinator:
    """Owns a group's connections and timeouts, and makes the training thread's exchanges.

    In an exchange, every rank reports to the leader, which decides and tells them all. So all get
    the same answer, or the same error. Other threads get a `channel` each.

    Args:
        group: The ranks that take part. A process group is looked up only when it is needed.
        name: Tells it from the other coordinators of the group while they connect.
        timeout: The seconds that ranks wait for each other.
        pause_timeout: The seconds that they wait for work between steps, such as a write.
        exchange_timeout: The deadline of an exchange.
        is_supervised: Whether a stage times the exchanges too, and calls `fail` with its verdict.
    """

    def __init__(
        self,
        group: Group | dist.ProcessGroup | None,
        name: str,
        timeout: float = DEFAULT_TIMEOUT,
        pause_timeout: float | None = None,
        exchange_timeout: float | None = None,
        *,
        is_supervised: bool = False,
    ) -> None:
        self.timeout, self.pause_timeout = timeout, pause_timeout or timeout
        self.clock = PauseClock()
        self._group, self._name, self._is_supervised = group, name, is_supervised
        self._exchange_timeout = exchange_timeout or timeout
        self._changed = threading.Condition()
        self._transport: Transport | None = None
        self._channel: Channel | None = None
        self._block = "", 0  # The topic and the step of the innermost `together`.
        self._exchanges = 0
        self._waiting_in: tuple[str, int] | None = None
        self._wait_seconds = 0.0
        self._numbered_channels = 0
        self._fault: Fault | None = None
        self._is_closed = self._has_raised_fault = False

    @property
    def group(self) -> Group:
        # Until it connects it is looked up anew: a stage may be built before the process group.
        return self._group if isinstance(self._group, Group) else Group.of(self._group)

    @property
    def wait_seconds(self) -> float:
        """The time spent in exchanges so far."""
        return self._wait_seconds

    @property
    def is_usable(self) -> bool:
        """Whether the ranks can still exchange here."""
        return not (self._is_closed or self._fault or (self._channel and self._channel.is_closed))

    @property
    def is_known_over(self) -> bool:
        """Whether the program has closed it, or has been told that it failed."""
        return self._is_closed or self._has_raised_fault

    def connect(self, step: int) -> None:
        """Finds the other ranks, unless it has. Collective. Raises a RankError on all of them."""
        if self._transport is None:
            if self._is_closed or self._fault:
                raise self.error()
            group = self.group
            transport = Transport(group, connect(group, self._name, step, self.timeout))
            self._group, self._transport = group, transport
            self._channel = Channel(transport, "training")
            weakref.finalize(self, self._channel.close)

    def channel(self, name: str | None = None) -> Channel:
        """A channel for another thread. All ranks must open those with no name in one order.

        It keeps the connections open until it is closed, even if the coordinator is closed first.
        """
        assert self._transport is not None
        self._numbered_channels += name is None
        return Channel(self._transport, name or str(self._numbered_channels))

    @contextmanager
    def together(
        self, topic: str, step: int, *, patience: float | None = None, confirm: bool = True
    ) -> Iterator[None]:
        """A block that succeeds or fails on all ranks, and in which they may `exchange`.

        A rank that raises in it keeps its exception, and waits `patience` seconds to tell the
        others. They get PeerFailedError from their next exchange: with `confirm`, there is one at
        the block's end.
        """
        self.connect(step)
        outer, self._block = self._block, (topic, step)
        try:
            yield
            if confirm:
                self.exchange(None, lambda _: None)
        except Exception as error:
            if id(self) not in vars(error).get(_TOLD, ()):
                with suppress(TorchDeltaError):
                    self._exchange(None, list, patience or self._exchange_timeout, error)
                self._mark_told(error)
            raise
        except BaseException:
            if self._channel and self.group.size > 1:
                self._channel.close()  # An interrupt must not wait for anyone.
            raise
        finally:
            self._block = outer

    def exchange(self, report: Any = None, decide: Decide = list) -> Any:
        """What the leader's `decide` makes of all ranks' reports: by default, their list."""
        return self._exchange(report, decide, self._exchange_timeout)

    def on_leader(self, work: Callable[[], Any]) -> Any:
        """Runs `work` on the leader once all ranks are here, and gives each its result.

        A CheckpointError is no rank's fault, so all raise it alike.
        """
        cause: CheckpointError | None = None

        def attempt(_: object) -> tuple[Any, str | None]:
            nonlocal cause
            try:
                return work(), None
            except CheckpointError as error:
                cause = error
                return None, as_text(error)

        result, trouble = self.exchange(None, attempt)
        if trouble:
            raise CheckpointError(trouble) from cause
        return result

    def progress(self) -> tuple[int, tuple[str, int] | None]:
        """How many exchanges this rank has entered, and the topic and step of one that it is in."""
        with self._changed:
            return self._exchanges, self._waiting_in

    def fail(self, fault: Fault) -> None:
        """Makes the exchanges that can no longer complete raise the fault. From any thread."""
        with self._changed:
            self._fault = fault
            is_hopeless = self._waiting_in and self._exchanges > fault.exchanges
            self._changed.notify_all()
        if is_hopeless and self._channel:
            self._channel.close()

    def error(self, *, is_shut_down: bool = False) -> TorchDeltaError:
        """Why it cannot go on, for the caller to raise."""
        self._has_raised_fault = True
        if self._fault and not (self._is_closed or is_shut_down):
            return self._fault.error()
        return TorchDeltaError("this stage is shut down. Build a new FullSync to go on.")

    def close(self) -> None:
        """Ends any exchange under way. Local, and safe from any thread."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        if self._channel:
            self._channel.close()

    def _exchange(
        self, report: Any, decide: Decide, timeout: float, error: BaseException | None = None
    ) -> Any:
        assert self._channel is not None
        topic, step = self._block
        try:
            with self._waiting():
                return self._channel.exchange(
                    *(topic, report, decide),
                    step=step,
                    timeout=timeout,
                    error=error,
                    may_be_late=not self._is_supervised,
                )
        except Exception as failure:
            self._mark_told(failure)
            raise

    def _mark_told(self, error: Exception) -> None:
        """So that an outer block does not tell of it again."""
        vars(error)[_TOLD] = (*vars(error).get(_TOLD, ()), id(self))

    @contextmanager
    def _waiting(self) -> Iterator[None]:
        began = time.monotonic()
        with self._changed:
            if self._waiting_in:
                raise RuntimeError(f"two threads call {self._waiting_in[0]} and {self._block[0]}")
            if self._is_closed or (self._fault and self._fault.exchanges <= self._exchanges):
                raise self.error()
            self._exchanges, self._waiting_in = self._exchanges + 1, self._block
        self.clock.add(waits=+1)
        try:
            yield
        except PeerFailedError as failure:
            raise self._first_cause(failure) from None
        finally:
            self._wait_seconds += time.monotonic() - began
            self.clock.add(waits=-1)
            with self._changed:
                self._waiting_in = None

    def _first_cause(self, failure: RankError) -> TorchDeltaError:
        """A broken channel says that someone is gone. The stage knows who was first, and why."""
        if self._is_supervised and self._channel and self._channel.is_closed:
            with self._changed:
                if self._changed.wait_for(lambda: self._fault or self._is_closed, _GRACE):
                    return self.error()
        return failure
