"""The coordinator on real sockets. Ranks are threads, unless one has to be killed."""

import json
import os
import random
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch.distributed as dist

import torchdelta as td
from test.support.loops import Boom, boom, helper_threads
from test.support.ranks import KILLED, die, run_ranks, wait_until
from torchdelta.coordination import rendezvous
from torchdelta.coordination.coordinator import Coordinator
from torchdelta.coordination.rendezvous import Group
from torchdelta.coordination.transport import Transport
from torchdelta.coordination.vote import Vote

NEVER = 1000  # Beyond the test's deadline: a loss is noticed without the timeout.
LONG = 64 << 20  # More than the sockets between two ranks can hold.


def on_threads(size, function, *, store=None, timeout=NEVER, absent=()):
    """What `function(coordinator)` returned or raised on each rank."""
    store = store or dist.HashStore()

    def rank(index):
        with closing(Coordinator(Group(tuple(range(size)), index, store), "test", timeout)) as own:
            try:
                return function(own)
            except Exception as error:
                return error

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(rank, [index for index in range(size) if index not in absent]))


def gather(coordinator, report=None):
    with coordinator.together("a test", 7):
        return coordinator.exchange(coordinator.group.index if report is None else report)


def assert_blamed(outcomes, kind, ranks, text):
    for error in outcomes:
        assert (type(error), error.ranks, str(error)) == (kind, ranks, str(outcomes[0])), error
        assert text in str(error)


def test_messages_of_any_length_arrive_whole():
    def swap(coordinator):
        draw = random.Random(0)
        for size in [1, 2, (1 << 16) - 30, 1 << 16, 5 << 20, 1]:
            reports = [draw.randbytes(size) for _ in range(3)]
            assert gather(coordinator, reports[coordinator.group.index]) == reports

    assert on_threads(3, swap) == [None] * 3


def test_many_ranks_leave_no_thread_and_one_key():
    before, store = helper_threads(), dist.HashStore()
    for _ in range(3):
        assert on_threads(24, gather, store=store) == [list(range(24))] * 24
    assert (helper_threads(), store.num_keys()) == (before, 1)


def test_a_rank_that_raises_keeps_its_error_and_all_can_go_on():
    def fail_once(coordinator):
        try:
            with coordinator.together("a test", 7):
                assert coordinator.group.index != 1 or boom()
        except (Boom, td.PeerFailedError) as error:
            return error, gather(coordinator)

    (first, culprit, last), later = zip(*on_threads(3, fail_once), strict=True)
    assert isinstance(culprit, Boom) and later == ([0, 1, 2],) * 3
    assert_blamed([first, last], td.PeerFailedError, [1], "failed in a test at step 7: Boom")


def test_an_error_that_one_coordinator_has_told_is_news_to_another(tmp_path):
    def read_nothing(coordinator):
        with coordinator.together("a test", 7):
            assert coordinator.group.index == 0 or td.load_state_dict(tmp_path)

    assert_blamed(on_threads(2, read_nothing)[:1], td.PeerFailedError, [1], "has no versions")


def test_a_path_that_is_not_utf8_can_be_told():
    def refuse():
        raise td.CheckpointError(os.fsdecode(b"runs/\xff is full"))

    def on_leader(coordinator):
        with coordinator.together("a test", 7):
            coordinator.on_leader(refuse)

    for error in on_threads(2, on_leader):
        assert type(error) is td.CheckpointError and "is full" in str(error)


def test_ranks_at_different_calls_are_named():
    def stray(coordinator):
        with coordinator.together("a test", 7 + (coordinator.group.index == 2)):
            pass

    assert_blamed(on_threads(4, stray), td.PeerFailedError, [2], "reached a test at step 8")


def test_a_rank_that_is_running_but_late_is_a_timeout():
    others_are_done = threading.Barrier(3, timeout=30)

    def wait_for_rank_two(coordinator):
        coordinator.connect(0)
        coordinator._exchange_timeout = 0.2
        try:
            return coordinator.group.index == 2 or gather(coordinator)
        finally:
            others_are_done.wait()

    assert_blamed(on_threads(3, wait_for_rank_two)[:2], td.SyncTimeoutError, [2], "did not arrive")


@pytest.mark.parametrize("absent", [0, 2])
def test_a_rank_that_never_connects_is_named(absent):
    outcomes = on_threads(3, gather, timeout=1, absent=[absent])
    assert_blamed(outcomes, td.SyncTimeoutError, [absent], "did not arrive for step 7")


def test_channels_do_not_hold_each_other_up():
    def crosswise(coordinator):
        coordinator.connect(0)
        with closing(coordinator.channel("other")) as other, ThreadPoolExecutor() as pool:
            exchange = lambda: other.exchange("other", 1, sum, step=0, timeout=NEVER)  # noqa: E731
            if coordinator.group.is_leader:
                return gather(coordinator), exchange()
            behind = pool.submit(exchange)
            return gather(coordinator), behind.result()

    assert on_threads(3, crosswise) == [([0, 1, 2], 3)] * 3


def test_an_address_that_a_crashed_run_left_misleads_nobody():
    store = dist.HashStore()
    with socket.create_server(("127.0.0.1", 0)) as closed:
        store.set("torchdelta/test/address", json.dumps([*closed.getsockname(), "old", None]))

    def leader_last(coordinator):
        if coordinator.group.is_leader:
            wait_until(lambda: store.check(["torchdelta/test/old/refused"]), "the stale attempt")
        return gather(coordinator)

    assert on_threads(2, leader_last, store=store) == [[0, 1]] * 2


def test_a_connection_without_the_token_takes_no_ranks_place():
    store, key = dist.HashStore(), "torchdelta/test/address"

    def stranger_first(coordinator):
        if not coordinator.group.is_leader:
            host, port, *_ = json.loads(store.get(key))
            with socket.create_connection((host, port)) as stranger:
                stranger.sendall(b'["a guess", 1]\n')
                assert stranger.recv(1) == b""
        return gather(coordinator)

    assert on_threads(2, stranger_first, store=store) == [[0, 1]] * 2


def test_a_leader_that_cannot_be_reached_is_not_called_dead(monkeypatch):
    dial = rendezvous._dial

    def from_another_host(host, port, greeting, *rest):
        """There, the leader's loopback address leads to a port on which nothing listens."""
        with socket.socket() as unused:
            unused.bind((host, 0))
            return dial(
                host, unused.getsockname()[1] if greeting[1] == 2 else port, greeting, *rest
            )

    monkeypatch.setattr(rendezvous, "_dial", from_another_host)
    outcomes = on_threads(3, gather)
    assert_blamed(outcomes, td.PeerFailedError, [2], "both are running (127.0.0.1, port")
    assert "GLOO_SOCKET_IFNAME" in str(outcomes[0])


def test_an_interface_that_the_leader_lacks_is_named(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "eht0")
    assert_blamed(on_threads(3, gather), td.PeerFailedError, [1, 2], "interface 'eht0'")


def lose_a_rank_in_mid_message(rank, sender, victim):
    pids, coordinator, deliver = [None] * 2, Coordinator(None, "test", NEVER), Transport._deliver
    dist.all_gather_object(pids, os.getpid())

    def deliver_and_kill(transport, index, unread):
        if len(unread) > 1 << 20 and pids:
            os.kill(pids[victim], signal.SIGKILL)
            pids.clear()
        return deliver(transport, index, unread)

    Transport._deliver = deliver_and_kill
    message = b"x" * (LONG if rank == sender else 1)
    with pytest.raises(td.PeerFailedError) as caught, coordinator.together("a swap", 0):
        coordinator.exchange(message, lambda _: message)
    return caught.value.ranks


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("sender", [0, 1])
def test_a_rank_that_dies_in_mid_message_is_named_without_the_timeout(sender, victim):
    outcomes = run_ranks(2, lose_a_rank_in_mid_message, sender, victim, deadline=25)
    assert (outcomes[victim], outcomes[1 - victim]) == (KILLED, [victim])


def die_beside_a_worker(rank):
    coordinator = Coordinator(None, "test", NEVER)
    coordinator.connect(0)
    if rank == 1:
        if os.fork() == 0:
            signal.pause()  # Until the test ends its process group.
        die()
    with pytest.raises(td.PeerFailedError, match="rank 1 died"):
        gather(coordinator)


def test_a_forked_worker_does_not_hide_its_parents_death():
    assert run_ranks(2, die_beside_a_worker, deadline=25) == [None, KILLED]


@pytest.mark.parametrize("seed", range(4))
def test_ranks_that_run_freely_act_at_the_same_boundaries(seed):
    def run(coordinator):
        coordinator.connect(0)
        draw, acted = random.Random(f"{seed}/{coordinator.group.index}"), []
        with closing(Vote(coordinator.channel(), NEVER)) as vote:
            for step in range(300):
                reason = draw.choice([1, 2]) if step % 50 < 25 and draw.random() < 0.1 else 0
                if agreed := vote.at_boundary(step, reason, is_urgent=reason == 2):
                    acted.append((step, agreed))
                if step % 20 == 19:  # As the collectives of training bound the lead.
                    gather(coordinator)
        return acted

    first, *others = on_threads(4, run)
    assert others == [first] * 3 and len(first) > 5
