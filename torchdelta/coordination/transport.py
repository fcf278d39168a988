"""Messages between a group's leader and its other ranks, apart from the trainer's process group.

There is one connection for each rank, and one thread that reads them all. So a connection that
breaks names the rank that is gone, which a collective cannot. Channels share the connections, and
none can hold another up.
"""

from __future__ import annotations

import os
import queue
import selectors
import socket
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import msgspec

from torchdelta import interrupts
from torchdelta.coordination.rendezvous import LEADER, MARGIN, Group
from torchdelta.errors import Fault, describe, name_ranks

Decide = Callable[[list[Any]], Any]

# In place of a message, which is always a list: the sender closed the channel, or is gone.
CLOSED, LOST = "closed", "lost"

_SIZE_BYTES, _READ_BYTES = 8, 1 << 16
_SLICE, _LEAST_WAIT, _CLOSE_SECONDS = 0.05, 0.01, 1.0

_OPEN: weakref.WeakSet[Transport] = weakref.WeakSet()


class Transport:
    """The sockets of one rank. They stay open until the last of its channels is closed."""

    def __init__(self, group: Group, sockets: dict[int, socket.socket]) -> None:
        self.group = group
        self._sockets = sockets
        self._sending = {index: threading.Lock() for index in sockets}
        self._lock = threading.RLock()  # The collector may close a channel from inside it.
        self._inboxes: dict[str, queue.SimpleQueue[tuple[int, Any]]] = {}
        self._lost: list[int] = []
        self._channels = 0
        self._thread = threading.Thread(target=self._read, name="torchdelta-receive", daemon=True)
        if sockets:
            self._selector = selectors.DefaultSelector()
            for index, each in sockets.items():
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._selector.register(each, selectors.EVENT_READ, (index, bytearray()))
            _OPEN.add(self)
            self._thread.start()

    def subscribe(self, name: str) -> queue.SimpleQueue[tuple[int, Any]]:
        """The channel's inbox, with whatever has come for it so far."""
        with self._lock:
            self._channels += 1
            return self._inbox(name)

    def unsubscribe(self, name: str) -> None:
        with self._lock:
            del self._inboxes[name]
            self._channels -= 1
            if self._channels or not self._thread.is_alive():
                return
        # Reading goes on until the peers hang up too, or a reset could cost them our last words.
        for how in (socket.SHUT_WR, socket.SHUT_RDWR):
            for each in self._sockets.values():
                with suppress(OSError):
                    each.shutdown(how)
            if threading.current_thread() is not self._thread:
                self._thread.join(_CLOSE_SECONDS)

    def send(self, indexes: Iterable[int], name: str, message: Any, seconds: float) -> None:
        """Never raises for a rank that is gone: the inboxes tell of that."""
        body = msgspec.msgpack.encode((name, message))
        frame = len(body).to_bytes(_SIZE_BYTES, "little") + body
        for index in indexes:
            if index in self._sockets and self._sending[index].acquire(timeout=seconds):
                peer = self._sockets[index]
                try:
                    if peer.gettimeout() != seconds:  # Setting it is a system call.
                        peer.settimeout(seconds)
                    peer.sendall(frame)
                except BaseException as error:
                    with suppress(OSError):  # Nothing could follow half a frame.
                        peer.shutdown(socket.SHUT_RDWR)
                    if not isinstance(error, OSError):
                        raise
                finally:
                    self._sending[index].release()

    def _inbox(self, name: str) -> queue.SimpleQueue[tuple[int, Any]]:
        with self._lock:
            if name not in self._inboxes:
                self._inboxes[name] = queue.SimpleQueue()
                for index in self._lost:
                    self._inboxes[name].put((index, LOST))
            return self._inboxes[name]

    def _read(self) -> None:
        with self._selector:
            while self._selector.get_map():
                for key, _ in self._selector.select():
                    index, unread = key.data
                    if not self._deliver(index, unread):
                        self._drop(index)

    def _deliver(self, index: int, unread: bytearray) -> bool:
        """Reads what that rank has sent. Returns whether it is still there."""
        try:
            received = self._sockets[index].recv(_READ_BYTES)
            unread += received
            while len(unread) >= _SIZE_BYTES:
                end = _SIZE_BYTES + int.from_bytes(unread[:_SIZE_BYTES], "little")
                if len(unread) < end:
                    break
                name, message = msgspec.msgpack.decode(unread[_SIZE_BYTES:end])
                del unread[:end]
                self._inbox(name).put((index, message))
        except (OSError, ValueError):
            return False
        return bool(received)

    def _drop(self, index: int) -> None:
        peer = self._sockets[index]
        self._selector.unregister(peer)
        with self._lock:
            self._lost.append(index)
            for inbox in list(self._inboxes.values()):
                inbox.put((index, LOST))
        with suppress(OSError):
            peer.shutdown(socket.SHUT_RDWR)  # Which ends a send that is under way.
        with self._sending[index]:
            peer.close()

    def _leave_to_parent(self) -> None:
        """A forked loader worker that kept the sockets open would hide its parent's death."""
        self._lock, sockets, self._sockets = threading.RLock(), self._sockets, {}
        for each in sockets.values():
            each.close()


def _after_fork() -> None:
    for transport in _OPEN:
        transport._leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)


class Channel:
    """One conversation between the leader and the other ranks, for one thread at a time.

    All ranks open it under the same name, at any time: what comes earlier is kept for it.
    """

    def __init__(self, transport: Transport, name: str) -> None:
        self.group = transport.group
        self._transport, self._name = transport, name
        self._inbox = transport.subscribe(name)
        self._peers = range(1, self.group.size) if self.group.is_leader else range(1)
        self._gone: set[int] = set()
        self._unclosed = [True]  # A list, because `pop` is atomic.

    @property
    def is_closed(self) -> bool:
        return not self._unclosed

    def close(self, *, quietly: bool = False) -> None:
        """Ends any wait on it, here and, unless `quietly`, on its peers. Safe from any thread."""
        with suppress(IndexError):
            self._unclosed.pop()
            self._inbox.put((self.group.index, CLOSED))
            if not quietly:
                self._transport.send(self._peers, self._name, CLOSED, _CLOSE_SECONDS)
            self._transport.unsubscribe(self._name)

    def send(self, message: Any, seconds: float) -> None:
        """From the leader to all others, or from another rank to the leader."""
        if self._peers and self._unclosed:
            self._transport.send(self._peers, self._name, message, seconds)

    def send_to_self(self, message: Any) -> None:
        self._inbox.put((self.group.index, message))

    def receive(self, deadline: float | None) -> tuple[int, Any] | None:
        """The next message with its sender's index, or None at the deadline."""
        while deadline is not None:
            left = deadline - time.monotonic()
            try:
                return self._inbox.get(timeout=min(max(left, _LEAST_WAIT), _SLICE))
            except queue.Empty:
                if left <= 0:
                    return None
            interrupts.check()
        return self._inbox.get()

    def exchange(
        self,
        topic: str,
        report: Any,
        decide: Decide,
        *,
        step: int,
        timeout: float,
        error: BaseException | None = None,
        may_be_late: bool = False,
    ) -> Any:
        """Returns, on every rank, what `decide` makes on the leader of all ranks' reports.

        Collective. Reports and the answer travel as MessagePack, so tuples arrive as lists. Raises
        PeerFailedError on all ranks if one is lost, sends an `error`, or is at another topic or
        step. One that is silent for `timeout` counts as lost, unless it `may_be_late`: then the
        error is SyncTimeoutError. After a loss or a silence, the channel is closed.
        """
        own = step, topic, None if error is None else describe(error), report
        if self.is_closed:
            raise self.group.lost([self.group.index], step).error()

        def silence(indexes: Iterable[int]) -> Fault:
            late = self.group.late(indexes, step, timeout)
            return late if may_be_late else self.group.lost(indexes, step)

        if self.group.is_leader:
            fault, is_broken, answer = self._lead(own, decide, timeout, silence)
        else:
            fault, is_broken, answer = self._follow(own, timeout, silence)
        if is_broken:
            self.close()
        if fault:
            raise Fault(*fault).error()
        return answer

    def _follow(self, own: Any, timeout: float, silence: Callable[[Any], Fault]) -> Any:
        deadline = time.monotonic() + timeout + MARGIN
        self.send(own, timeout)
        if (received := self.receive(deadline)) is None:
            self.send([fault := silence([LEADER])], _CLOSE_SECONDS)  # So that it raises the same.
            return fault, True, None
        _, reply = received
        is_cut_off = reply in (CLOSED, LOST)
        return (self.group.lost([LEADER], own[0]), True, None) if is_cut_off else reply

    def _lead(
        self, own: Any, decide: Decide, timeout: float, silence: Callable[[Any], Fault]
    ) -> Any:
        deadline, messages, fault = time.monotonic() + timeout, {LEADER: own}, None
        while not fault and (len(messages) < self.group.size or not self._inbox.empty()):
            if self.is_closed or not self._gone <= messages.keys():
                fault = self.group.lost(self._gone - messages.keys() or [LEADER], own[0])
            elif (received := self.receive(deadline)) is None:
                fault = silence(set(self._peers) - messages.keys())
            elif received[1] in (CLOSED, LOST):
                self._gone.add(received[0])  # If it has reported, the next exchange names it.
            elif len(received[1]) == 1:  # That rank has given up on this one.
                fault = Fault(*received[1][0])
            else:
                messages[received[0]] = received[1]
        reply: tuple[Fault | None, bool, Any] = fault, True, None
        if not fault:
            ordered = [messages[index] for index in range(self.group.size)]
            fault = self._objection(ordered)
            try:
                reply = fault, False, None if fault else decide([each[3] for each in ordered])
            except Exception as error:
                self.send((self._objection([(*own[:2], describe(error))]), False, None), timeout)
                raise
        self.send(reply, timeout)
        return reply

    def _objection(self, messages: list[Any]) -> Fault | None:
        """The fault, if a rank has sent an error or the ranks are at different calls."""
        ranks = self.group.ranks
        errors = {rank: each for rank, each in zip(ranks, messages, strict=False) if each[2]}
        if errors:
            step, topic, cause = next(iter(errors.values()))[:3]
            text = f"{name_ranks(errors)} failed in {topic} at step {step:,}: {cause}"
            return Fault(False, text, step, list(errors))
        places = [(each[0], each[1]) for each in messages]
        if places.count(places[0]) == len(places):
            return None
        votes = Counter(places)
        step, topic = usual = max(votes, key=lambda place: (votes[place], place))
        astray = {rank: place for rank, place in zip(ranks, places, strict=True) if place != usual}
        their_step, their_topic = next(iter(astray.values()))
        text = (
            f"{name_ranks(astray)} reached {their_topic} at step {their_step:,}, and the others "
            f"{topic} at step {step:,}. Every rank must make the same calls at the same step."
        )
        return Fault(False, text, step, list(astray))
