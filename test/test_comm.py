"""Exchanges between real ranks: messages of any length, and a loss in the middle of one."""

import os
import random
import signal

import pytest
import torch.distributed as dist

import torchdelta as td
from test.support.ranks import KILLED, run_ranks
from torchdelta.comm import Channel, Team
from torchdelta.link import Link

NEVER = 1000  # Beyond the test's deadline: a loss is noticed without the timeout.
LONG = 64 << 20  # More than the sockets between two ranks can hold.


def connect():
    return Channel(Team.of(None), "a test", step=0, timeout=30)


def swap_messages(rank):
    channel, draw = connect(), random.Random(0)
    for size in [0, *range(440, 520), 5 << 20, 1, 1]:
        reports = [draw.randbytes(size) for _ in range(3)]
        answer = channel.exchange("a swap", reports[rank], b"".join, step=0, timeout=30)
        assert answer == b"".join(reports)


def test_messages_arrive_whole_on_either_side_of_a_frames_length():
    run_ranks(3, swap_messages)


def lose_a_rank_in_mid_message(rank, sender, victim):
    pids, channel, post = [None] * 2, connect(), Link._post
    dist.all_gather_object(pids, os.getpid())

    def post_and_kill(link, operation, buffer, *tag):
        transfer = post(link, operation, buffer, *tag)
        if operation == "recv" and len(buffer) > LONG / 2:
            while not buffer[0]:  # A sleep here could outlast the transfer.
                pass
            os.kill(pids[victim], signal.SIGKILL)
        return transfer

    Link._post = post_and_kill
    message = b"x" * (LONG if rank == sender else 1)
    with pytest.raises(td.PeerFailedError) as caught:
        for _ in range(2):  # The hub reports a loss during its answer at the next exchange.
            channel.exchange("a swap", message, lambda _: message, step=0, timeout=NEVER)
    return caught.value.ranks


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("sender", [0, 1])
def test_a_rank_that_dies_in_mid_message_is_named_without_the_timeout(sender, victim):
    outcomes = run_ranks(2, lose_a_rank_in_mid_message, sender, victim, deadline=25)
    assert (outcomes[victim], outcomes[1 - victim]) == (KILLED, [victim])
