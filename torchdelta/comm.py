"""Control traffic between ranks, on private gloo connections that never touch the trainer's group.

The first rank of a group is its hub. In an exchange every rank reports to the hub, which decides
and tells them all. One judge means one verdict, and one connection for each rank means that a
broken one names the rank that is gone, which a collective cannot.
"""

from __future__ import annotations

import json
import os
import secrets
import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from torchdelta import interrupts
from torchdelta.errors import PeerFailedError, SyncTimeoutError, describe, name_ranks
from torchdelta.link import LEAST_WAIT, Link

Decide = Callable[[list[Any]], Any]

_HUB_MARGIN = 1.0  # Seconds that a rank outwaits the hub, so as to hear the hub's verdict.


@dataclass(frozen=True)
class Team:
    """The ranks that work together: `ranks` are global, and `index` is this process's place."""

    ranks: tuple[int, ...] = (0,)
    index: int = 0
    store: Any = None

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> Team:
        if not (dist.is_available() and dist.is_initialized()):
            return cls()
        group = group or dist.group.WORLD
        assert group is not None
        ranks = tuple(dist.get_process_group_ranks(group))
        if hasattr(group, "get_group_store"):
            store = group.get_group_store()
        else:  # torch 2.7
            store = dist.distributed_c10d._get_process_group_store(group)
        return cls(ranks, dist.get_rank(group), store)

    @property
    def size(self) -> int:
        return len(self.ranks)

    @property
    def rank(self) -> int:
        return self.ranks[self.index]

    @property
    def is_hub(self) -> bool:
        return self.index == 0


def _poll(is_done: Callable[[], bool], timeout: float) -> bool:
    """Polls, because a blocking wait would lock the job's Store against every other thread."""
    deadline, nap = time.monotonic() + timeout, 0.001
    while not is_done():
        if time.monotonic() > deadline:
            return False
        interrupts.check()
        time.sleep(nap)
        nap = min(nap * 1.5, 0.05)
    return True


def _call_roll(store: dist.Store, size: int, timeout: float) -> tuple[str, list[int]]:
    """The hub's half of the roll call: a fresh name for the channel, and who is absent.

    Both halves answer the other's random name, so keys that a crashed run left cannot mislead.
    """
    name, absent = secrets.token_hex(8), set(range(1, size))

    def all_present() -> bool:
        for index in sorted(absent):
            present = store.check([f"{name}/here/{index}"])
            if not store.check([f"hello/{index}"]):
                continue
            answer = f"answer/{store.get(f'hello/{index}').decode()}"
            if present:
                absent.remove(index)
                for key in (answer, f"hello/{index}", f"{name}/here/{index}"):
                    store.delete_key(key)
            else:
                store.set(answer, name)
        return not absent

    _poll(all_present, timeout)
    store.set(f"{name}/absent", json.dumps(sorted(absent)))
    return name, sorted(absent)


def _answer_roll(store: dist.Store, index: int, timeout: float) -> tuple[str, list[int]]:
    own_name = secrets.token_hex(8)
    store.set(f"hello/{index}", own_name)
    if not _poll(lambda: store.check([f"answer/{own_name}"]), timeout):
        return "", [0]
    name = store.get(f"answer/{own_name}").decode()
    store.set(f"{name}/here/{index}", "")
    if not _poll(lambda: store.check([f"{name}/absent"]), timeout + _HUB_MARGIN):
        return "", [0]
    return name, json.loads(store.get(f"{name}/absent"))


def _pack(head: dict[str, Any], body: Any = None) -> bytes:
    if isinstance(body, bytes):
        return json.dumps(head).encode() + b"\n" + body
    return json.dumps({**head, "body": body}).encode()


def _unpack(message: bytes) -> dict[str, Any]:
    head, _, raw = message.partition(b"\n")
    return {"body": raw, **json.loads(head)}


def _close_links(links: dict[int, Link], pid: int) -> None:
    if os.getpid() == pid:  # A forked loader worker must leave its parent's sockets alone.
        for link in links.values():
            link.close()


class Channel:
    """A private connection of a team, for one thread at a time. Opening it is collective."""

    def __init__(self, team: Team, purpose: str, *, step: int, timeout: float) -> None:
        self.team = team
        self._links: dict[int, Link] = {}
        self._finalizer = weakref.finalize(self, _close_links, self._links, os.getpid())
        if team.size > 1:
            self._connect(dist.PrefixStore(f"torchdelta/{purpose}", team.store), step, timeout)

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def close(self) -> None:
        """Breaks off an exchange under way. Local, and safe from any thread."""
        self._finalizer()

    def exchange(
        self,
        topic: str,
        report: Any,
        decide: Decide,
        *,
        step: int,
        timeout: float,
        error: BaseException | None = None,
    ) -> Any:
        """Returns, on every rank, what `decide` makes of all ranks' reports on the hub.

        Reports and the answer are JSON values or bytes. Collective. Raises PeerFailedError on all
        ranks if one is lost, sends an `error`, or is at another topic or step.
        """
        head = {"at": [step, topic], "error": None if error is None else describe(error)}
        deadline = time.monotonic() + timeout
        if self.team.is_hub:
            reply = self._chair({**head, "body": report}, decide, deadline)
        else:
            margin = _HUB_MARGIN + LEAST_WAIT * self.team.size
            reply = self._attend(_pack(head, report), step, deadline + margin)
        if reply.get("lost"):
            self.close()
        if "fault" in reply:
            raise PeerFailedError(*reply["fault"])
        return reply["body"]

    def _connect(self, store: dist.Store, step: int, timeout: float) -> None:
        team, other = self.team, 0
        try:
            if team.is_hub:
                name, absent = _call_roll(store, team.size, timeout)
            else:
                name, absent = _answer_roll(store, team.index, timeout)
            others = range(1, team.size) if team.is_hub else [0]
            for other in [] if absent else others:
                pair = dist.PrefixStore(f"{name}/{other or team.index}", store)
                self._links[other] = Link(pair, int(not team.is_hub), max(timeout, 10))
            if team.is_hub and not absent:
                store.delete_key(f"{name}/absent")
        except RuntimeError as error:
            self.close()
            raise PeerFailedError(*self._loss([other], step)["fault"]) from error
        if absent:
            late = [team.ranks[index] for index in absent]
            raise SyncTimeoutError(
                f"{name_ranks(late)} did not arrive for step {step:,} within {timeout:g} s. "
                "Every rank of the group must make the same calls; or raise `timeout`.",
                step,
                late,
            )

    def _attend(self, message: bytes, step: int, deadline: float) -> dict[str, Any]:
        try:
            self._links[0].send(message, deadline)
            return _unpack(self._links[0].receive(deadline))
        except RuntimeError:
            return self._loss([0], step)

    def _chair(self, own: dict[str, Any], decide: Decide, deadline: float) -> dict[str, Any]:
        messages, lost = [own], []
        for index, link in self._links.items():
            try:
                messages.append(_unpack(link.receive(deadline)))
            except RuntimeError:
                lost.append(index)
        reply = self._loss(lost, own["at"][0]) if lost else self._objection(messages)
        if reply:
            self._broadcast(reply)
            return reply
        try:
            answer = decide([message["body"] for message in messages])
        except Exception as error:
            self._broadcast(self._objection([{**own, "error": describe(error)}]))
            raise
        self._broadcast({}, answer)
        return {"body": answer}

    def _broadcast(self, head: dict[str, Any], body: Any = None) -> None:
        message = _pack(head, body) if self._links else b""
        for link in self._links.values():
            with suppress(RuntimeError):  # The next exchange reports the loss, to all at once.
                link.send(message, time.monotonic() + 30)

    def _loss(self, indexes: list[int], step: int) -> dict[str, Any]:
        ranks = [self.team.ranks[index] for index in indexes]
        text = (
            f"{name_ranks(ranks)} died or stopped answering, at step {step:,}. "
            "Look for the cause in that rank's log, and restart from the last checkpoint."
        )
        return {"fault": [text, step, ranks], "lost": True}

    def _objection(self, messages: list[dict[str, Any]]) -> dict[str, Any]:
        by_rank = dict(zip(self.team.ranks, messages, strict=False))
        if failed := [rank for rank, message in by_rank.items() if message["error"]]:
            (step, topic), cause = by_rank[failed[0]]["at"], by_rank[failed[0]]["error"]
            text = f"{name_ranks(failed)} failed in {topic} at step {step:,}: {cause}"
            return {"fault": [text, step, failed]}
        votes = Counter(tuple(message["at"]) for message in messages)
        if len(votes) == 1:
            return {}
        step, topic = max(votes, key=lambda at: (votes[at], at))
        astray = [rank for rank, message in by_rank.items() if message["at"] != [step, topic]]
        their_step, their_topic = by_rank[astray[0]]["at"]
        text = (
            f"{name_ranks(astray)} reached {their_topic} at step {their_step:,}, and the others "
            f"{topic} at step {step:,}. Every rank must make the same calls at the same step."
        )
        return {"fault": [text, step, astray]}
