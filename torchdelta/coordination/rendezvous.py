"""How the ranks of a group find each other: through the job's Store, on an interface like gloo's.

The leader listens, and puts its address in the Store with a random token. Each other rank connects
and shows the token, so an address that a crashed run left behind misleads nobody. A rank that
cannot connect says so in the Store, which tells a wrong interface from a rank that is gone.
"""

from __future__ import annotations

import json
import os
import secrets
import socket
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any

import psutil
import torch.distributed as dist

from torchdelta import interrupts
from torchdelta.errors import Fault, describe, name_ranks

LEADER = 0
MARGIN = 1.0  # Seconds that a rank outwaits the leader, so as to hear the leader's verdict.

_ADDRESS, _LOOPBACK = "address", "127.0.0.1"
_GREETING_SECONDS, _DIAL_SECONDS, _LINE_BYTES = 5.0, 30.0, 1 << 16


@dataclass(frozen=True)
class Group:
    """The ranks that work together: `ranks` are global, and `index` is this process's place."""

    ranks: tuple[int, ...] = (0,)
    index: int = LEADER
    store: Any = None

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> Group:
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
    def is_leader(self) -> bool:
        return self.index == LEADER

    def lost(self, indexes: Any, step: int) -> Fault:
        """The fault for these members, whose connections broke or fell silent."""
        ranks = sorted(self.ranks[index] for index in indexes)
        text = (
            f"{name_ranks(ranks)} died or stopped answering, at step {step:,}. "
            "Look for the cause in that rank's log, and restart from the last checkpoint."
        )
        return Fault(False, text, step, ranks)

    def late(self, indexes: Any, step: int, timeout: float) -> Fault:
        """The fault for these members, which are running and have not made a call."""
        ranks = sorted(self.ranks[index] for index in indexes)
        text = (
            f"{name_ranks(ranks)} did not arrive for step {step:,} within {timeout:g} s. "
            "Every rank of the group must make the same calls; or raise `timeout`."
        )
        return Fault(True, text, step, ranks)


def connect(group: Group, name: str, step: int, timeout: float) -> dict[int, socket.socket]:
    """The leader's socket to each other member, or a member's to the leader, by index.

    Collective. Raises SyncTimeoutError for ranks that do not come, and PeerFailedError for those
    that cannot connect.
    """
    if group.size == 1:
        return {}
    store = dist.PrefixStore(f"torchdelta/{name}", group.store)
    with ExitStack() as unless_connected:
        try:
            join = _accept_all if group.is_leader else _join_leader
            sockets, fault = join(group, store, step, timeout, unless_connected)
        except RuntimeError as error:  # The Store mostly lives and dies with the first rank.
            raise group.lost([LEADER], step).error() from error
        if fault:
            raise fault.error()
        unless_connected.pop_all()
    return sockets


Outcome = tuple[dict[int, socket.socket], Fault | None]


def _accept_all(
    group: Group, store: dist.Store, step: int, timeout: float, closing: ExitStack
) -> Outcome:
    token, deadline = secrets.token_hex(16), time.monotonic() + timeout
    sockets: dict[int, socket.socket] = {}
    refused: dict[int, str] = {}
    absent = set(range(1, group.size))
    server, trouble = _listen(group.size)
    with server:
        store.set(_ADDRESS, json.dumps([*server.getsockname()[:2], token, trouble]))
        try:
            while absent and time.monotonic() < deadline:
                interrupts.check()
                if arrival := _accept(server, token):
                    sockets[arrival[0]] = closing.enter_context(arrival[1])
                    absent.discard(arrival[0])
                elif store.check([f"{token}/refused"]):
                    refused = dict(map(json.loads, store.get(f"{token}/refused").splitlines()))
                    absent -= refused.keys()
        finally:
            store.set(_ADDRESS, "")
    fault = group.late(absent, step, timeout) if absent else None
    if refused:
        fault = _unreachable(group, refused, step)
        store.set(f"{token}/verdict", json.dumps(fault))
    for each in sockets.values():
        with suppress(OSError):  # The first exchange reports the loss, to all at once.
            _send_line(each, fault)
    return sockets, fault


def _join_leader(
    group: Group, store: Any, step: int, timeout: float, closing: ExitStack
) -> Outcome:
    # It polls, because a blocking wait would lock the job's Store against every other thread.
    deadline, nap, tried = time.monotonic() + timeout, 0.001, None
    while time.monotonic() < deadline:
        address = store.get(_ADDRESS) if store.check([_ADDRESS]) else b""
        host, port, token, trouble = json.loads(address) if address else (None, 0, tried, None)
        if token != tried:
            tried = token
            try:
                leader = _dial(host, port, [token, group.index], trouble, timeout)
            except OSError as error:
                cause = trouble or f"{host}, port {port}: {describe(error)}"
                store.append(f"{token}/refused", json.dumps([group.index, cause]) + "\n")
                deadline = time.monotonic() + timeout + MARGIN
            else:
                closing.enter_context(leader)
                return {LEADER: leader}, _await_verdict(group, leader, step, timeout + MARGIN)
        if tried and store.check([f"{tried}/verdict"]):
            return {}, Fault(*json.loads(store.get(f"{tried}/verdict")))
        interrupts.check()
        time.sleep(nap)
        nap = min(nap * 1.5, max(0.05, group.size / 2000))
    return {}, group.late([LEADER], step, timeout)


def _listen(backlog: int) -> tuple[socket.socket, str | None]:
    """On the interface that gloo would choose, or else with the reason why there is none."""
    trouble = None
    if interface := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        own = psutil.net_if_addrs().get(interface, [])
        places = [(each.family, each.address) for each in own]
        trouble = f"its host has no address on the interface {interface!r}"
    else:
        places = []
        with suppress(OSError):
            found = socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM)
            places = [(family, str(address[0])) for family, *_, address in found]
    for family, host in sorted(places, key=lambda place: place[0] != socket.AF_INET):
        if family in (socket.AF_INET, socket.AF_INET6):
            with suppress(OSError):
                return socket.create_server((host, 0), family=family, backlog=backlog), None
    return socket.create_server((_LOOPBACK, 0), backlog=backlog), trouble


def _accept(server: socket.socket, token: str) -> tuple[int, socket.socket] | None:
    """The index and the socket of a member, if one connects within a moment."""
    server.settimeout(0.05)
    try:
        peer, _ = server.accept()
    except TimeoutError:
        return None
    with suppress(OSError, ValueError, TypeError):
        peer.settimeout(_GREETING_SECONDS)
        shown, index = _read_line(peer)
        if secrets.compare_digest(shown, token):
            _send_line(peer, index)
            return index, peer
    peer.close()
    return None


def _dial(
    host: Any, port: int, greeting: list[Any], trouble: str | None, timeout: float
) -> socket.socket:
    if trouble:
        raise OSError(trouble)
    leader = socket.create_connection((host, port), min(timeout / 2, _DIAL_SECONDS))
    try:
        _send_line(leader, greeting)
        if _read_line(leader) != greeting[1]:
            raise ValueError
    except (OSError, ValueError) as error:
        leader.close()
        raise ConnectionError("what listens there is not this job") from error
    return leader


def _await_verdict(group: Group, leader: socket.socket, step: int, seconds: float) -> Fault | None:
    def has_news(moment: float) -> bool:
        leader.settimeout(max(moment, 0.001))
        with suppress(TimeoutError):
            leader.recv(1, socket.MSG_PEEK)
            return True
        return False

    with suppress(OSError, ValueError):
        if interrupts.wait(has_news, seconds):
            leader.settimeout(_GREETING_SECONDS)
            verdict = _read_line(leader)
            return verdict and Fault(*verdict)
    return group.lost([LEADER], step)


def _unreachable(group: Group, refused: dict[int, str], step: int) -> Fault:
    ranks = sorted(group.ranks[index] for index in refused)
    text = (
        f"{name_ranks(ranks)} could not connect to rank {group.rank}, though both are running "
        f"({refused[min(refused)]}). Set GLOO_SOCKET_IFNAME to a network interface on which the "
        "hosts reach each other, and check any firewall between them."
    )
    return Fault(False, text, step, ranks)


def _send_line(peer: socket.socket, value: Any) -> None:
    peer.sendall(json.dumps(value).encode() + b"\n")


def _read_line(peer: socket.socket) -> Any:
    with peer.makefile("rb", buffering=0) as stream:  # A buffer would swallow what comes next.
        return json.loads(stream.readline(_LINE_BYTES))
