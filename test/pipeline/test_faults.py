"""Three real ranks, in a bare loop and under DDP, reach the same end."""

import itertools
import os
import signal
import time

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader

import torchdelta as td
from test.support.logs import steps
from test.support.loops import Boom, Loop, Source, boom, both_loops, hang, helper_threads, resources
from test.support.models import Towers
from test.support.ranks import KILLED, die, logged, run_ranks, wait_until
from torchdelta.config import CONFIG


def uneven(rank, ddp, lengths, prefetch):
    loop = Loop(ddp)
    with logged() as messages, td.FullSync(Source(lengths[rank]), prefetch=prefetch) as stage:
        loop.run(stage, epochs=2)
        return loop, stage.epoch, messages, [s["dropped_batches"] for s in stage.gather_stats()]


@both_loops
@pytest.mark.parametrize("prefetch", [0, 4])
def test_an_epoch_ends_with_the_shortest_shard(ddp, prefetch):
    for loop, *rest in run_ranks(3, uneven, ddp, (5, 7, 9), prefetch):
        assert (loop.seen, loop.error, *rest) == ([1, 2, 3, 4, 5] * 2, None, 2, [], [0, 4, 8])


@both_loops
def test_an_empty_shard_is_named(ddp):
    for loop, epoch, messages, dropped in run_ranks(3, uneven, ddp, (5, 0, 9), 4):
        assert (loop.seen, loop.error, epoch, dropped) == ([], None, 2, [10, 0, 18])
        assert "rank 1 had no batch" in messages[0]


def faulty_source(rank, ddp, fault, culprits, timeout, prefetch=4):
    source, loop = Source(20, {4: fault} if rank in culprits else {}), Loop(ddp)
    with logged() as loop.messages, td.FullSync(source, timeout, prefetch=prefetch) as stage:
        loop.run(stage)
    assert source.fired == ([4] if rank in culprits else [])
    return loop


@both_loops
@pytest.mark.parametrize("culprits", [[0], [2], [1, 2]])
def test_a_source_raises(ddp, culprits):
    for rank, loop in enumerate(run_ranks(3, faulty_source, ddp, boom, culprits, 1000)):
        assert loop.seen == [1, 2, 3]
        assert "the disk is on fire" in str(loop.error)
        if rank in culprits:
            assert isinstance(loop.error, Boom)
        else:
            assert loop.failed_with(td.PeerFailedError, 4, culprits)


@both_loops
@pytest.mark.parametrize("culprits", [[0], [1, 2]])
def test_a_source_hangs(ddp, culprits):
    loops = run_ranks(3, faulty_source, ddp, hang, culprits, 1.5)
    for loop in loops:
        assert loop.failed_with(td.SyncTimeoutError, 4, culprits)
        assert (loop.seen, str(loop.error)) == ([1, 2, 3], str(loops[0].error))
        assert any(f"{culprits[-1]} had no batch for step 4" in text for text in loop.messages)


@both_loops
@pytest.mark.parametrize("culprit", [0, 2])
def test_a_rank_is_killed(ddp, culprit):
    # The timeout is beyond the test's deadline: a death is noticed without it.
    loops = run_ranks(3, faulty_source, ddp, die, [culprit], 1000, prefetch=0)
    assert loops.pop(culprit) == KILLED
    for loop in loops:
        assert loop.failed_with(td.PeerFailedError, 4, [culprit])


def frozen(rank):
    pids = [None] * 3
    dist.all_gather_object(pids, os.getpid())
    loop = faulty_source(rank, False, lambda: signal.raise_signal(signal.SIGSTOP), [1], 1, 0)
    if rank == 0:
        os.kill(pids[1], signal.SIGKILL)
    return loop


def test_a_rank_freezes():
    first, culprit, last = run_ranks(3, frozen)
    assert culprit == KILLED
    assert all(loop.failed_with(td.PeerFailedError, 4, [1]) for loop in (first, last))


def faulty_hook(rank, ddp, part):
    class Failing(td.Hook):
        def due(self, boundary):
            return not (part == "due" and rank == 1 and boundary.step == 2 and boom())

        def __call__(self, boundary):
            if part == "call" and rank == 1 and boundary.step == 2:
                boom()

    loop, later = Loop(ddp), []
    with td.FullSync(Source(4), 1000, hooks=[Failing(), later.append]) as stage:
        loop.run(stage)
        assert [boundary.step for boundary in later] == [1]
        error, loop.error = loop.error, None
        assert (loop.run(stage).seen, loop.error) == ([1, 2, 3, 4], None)
    loop.error = error
    return loop


@both_loops
@pytest.mark.parametrize("part", ["due", "call"])
def test_a_hook_raises(ddp, part):
    first, culprit, last = run_ranks(3, faulty_hook, ddp, part)
    assert isinstance(culprit.error, Boom)
    for loop in (first, last):
        assert loop.failed_with(td.PeerFailedError, 2, [1])
        assert "on fire" in str(loop.error)


def hook_fails_beside_a_slow_one(rank, timeout, patience):
    def hook(boundary):
        boom() if rank == 1 else dist.barrier()

    CONFIG.hook_patience = patience
    with td.FullSync(Source(4), timeout, hooks=[hook]) as stage:
        loop = Loop(False).run(stage)
        if rank == 1:
            dist.barrier()  # Only now do the others' hooks end.
    return loop


@pytest.mark.parametrize(("timeout", "patience"), [(1.5, 1000), (1000, 0.5)])
def test_a_failed_hook_does_not_wait_for_slow_ones(timeout, patience):
    first, culprit, last = run_ranks(3, hook_fails_beside_a_slow_one, timeout, patience)
    assert isinstance(culprit.error, Boom)
    for loop in (first, last):
        assert loop.failed_with(td.PeerFailedError, 1, [1])
        assert "on fire" in str(loop.error)


def training_step_raises(rank):
    loop = Loop(False)
    try:
        with td.FullSync(Source(9), 1000, prefetch=0) as stage:
            loop.run(stage, lambda batch: rank == 1 and batch == 2 and boom())
            if rank == 1:
                raise loop.error
    except Boom:
        pass
    return loop


def test_a_training_step_raises():
    first, _, last = run_ranks(3, training_step_raises)
    assert all(loop.failed_with(td.PeerFailedError, 3, [1]) for loop in (first, last))


def break_out(rank, ddp, breakers, prefetch, epochs):
    loop = Loop(ddp)
    with td.FullSync(Source(20), 1000, prefetch=prefetch) as stage:
        return loop.run(stage, lambda _: rank in breakers and stage.step == 3, epochs)


@both_loops
def test_all_ranks_break_and_start_again(ddp):
    for loop in run_ranks(3, break_out, ddp, [0, 1, 2], 4, 2):
        assert (loop.error, loop.seen) == (None, [1, 2, 3, *range(1, 21)])


@both_loops
@pytest.mark.parametrize("epochs", [1, 2], ids=["and leaves", "and starts again"])
def test_one_rank_breaks(ddp, epochs):
    first, culprit, last = run_ranks(3, break_out, ddp, [1], 0, epochs)
    assert first.seen == culprit.seen == last.seen == [1, 2, 3]
    for loop in (first, last) if epochs == 1 else (first, culprit, last):
        assert loop.failed_with(td.PeerFailedError, 4, [1])


def test_one_rank_breaks_after_its_peers_were_cleared_ahead():
    first, culprit, last = run_ranks(3, break_out, False, [1], 4, 2)
    assert culprit.seen == [1, 2, 3]
    assert first.seen == last.seen == list(range(1, len(first.seen) + 1))
    for loop in (first, culprit, last):
        assert loop.failed_with(td.PeerFailedError, len(first.seen) + 1, [1])


def never_arrives(rank):
    loop = Loop(False)
    if rank != 2:
        with td.FullSync(Source(3), 1) as stage:
            loop.run(stage)
    dist.barrier()
    return loop


def test_a_rank_that_never_builds_its_stage_is_named():
    assert all(
        loop.failed_with(td.SyncTimeoutError, 1, [2]) for loop in run_ranks(3, never_arrives)[:2]
    )


def in_a_subgroup(rank, ddp):
    group = dist.new_group([1, 2])
    if rank == 0:
        with pytest.raises(ValueError, match="not in `group`"):
            td.FullSync([], group=group)
        return None
    loop, source = Loop(ddp, group), Source(2 + rank)
    with td.FullSync(source, group=group) as stage:
        loop.run(stage)
        source.faults = {2: boom} if rank == 2 else {}
        return loop.run(stage)


@both_loops
def test_only_a_subgroups_ranks_take_part(ddp):
    _, first, second = run_ranks(3, in_a_subgroup, ddp)
    assert first.seen == second.seen == [1, 2, 3, 1]
    assert first.failed_with(td.PeerFailedError, 5, [2])


def save_after_a_timeout(rank, path):
    checkpoints = td.DeltaCheckpointing(path, td.DeltaTracker(Towers(rows=10)), every=100)
    with td.FullSync(Source(9, {4: hang} if rank else {}), 1, hooks=[checkpoints]) as stage:
        assert Loop(False).run(stage).failed_with(td.SyncTimeoutError, 4, [1])
        checkpoints.save()


def test_ranks_can_still_save_after_a_timeout(tmp_path):
    run_ranks(2, save_after_a_timeout, tmp_path)
    assert steps(tmp_path) == [3]


def run_with_a_stuck_step(rank, stage):
    """Rank 1's third step lasts until rank 0 comes to a barrier."""
    return Loop(False).run(stage, lambda n: (rank, n) == (1, 3) and dist.barrier())


def slow_step(rank, prefetch):
    with td.FullSync(Source(20), 1, prefetch=prefetch) as stage:
        loop = run_with_a_stuck_step(rank, stage)
        if rank == 0:
            dist.barrier()
    return loop


@pytest.mark.parametrize(("prefetch", "step"), [(4, 8), (None, 4)])
def test_a_slow_training_step_is_not_blamed_on_the_data(prefetch, step):
    for loop in run_ranks(2, slow_step, prefetch):
        assert loop.failed_with(td.SyncTimeoutError, step, [1])
        assert "had not got past step 3" in str(loop.error)


def save_after_a_slow_step(rank, path):
    checkpoints = td.DeltaCheckpointing(path, td.DeltaTracker(Towers(rows=10)), every=3)
    with td.FullSync(Source(20), 1, hooks=[checkpoints]) as stage:
        assert run_with_a_stuck_step(rank, stage).failed_with(td.SyncTimeoutError, 4, [1])
        if rank == 0:
            with pytest.raises(td.SyncTimeoutError, match="rank 1 did not arrive"):
                checkpoints.save()
            dist.barrier()
        dist.barrier()  # Rank 1 has left its loop.
        checkpoints.save()


def test_ranks_can_save_after_a_timeout_at_a_hook_once_the_late_one_is_back(tmp_path):
    run_ranks(2, save_after_a_slow_step, tmp_path)
    assert steps(tmp_path) == [3]


def one_slow_rank(rank):
    naps = dict.fromkeys(range(1, 6), lambda: time.sleep(0.2 * (rank == 1)))

    def evaluate(boundary):
        time.sleep(1.5 * (rank == 2 and boundary.end_of_epoch))

    with td.FullSync(Source(5, naps), hooks=[evaluate]) as stage:
        list(stage)
        return stage.gather_stats()


def test_stats_point_to_the_slow_rank():
    stats, *others = run_ranks(3, one_slow_rank)
    assert others == [stats, stats]
    assert max(stats, key=lambda s: s["data_wait_seconds"])["rank"] == 1
    assert max(stats, key=lambda s: s["peer_wait_seconds"])["rank"] == 0
    assert max(stats, key=lambda s: s["hook_seconds"]["evaluate"])["rank"] == 2


def many_stages(rank, ddp, path):
    loop, tracker, names = Loop(ddp), td.DeltaTracker(Towers(rows=10)), itertools.count()

    def run_stage(epochs):
        checkpoints = td.DeltaCheckpointing(path / str(next(names)), tracker, every=2)
        loader = DataLoader(range(3 + rank), None, num_workers=1)
        with td.FullSync(loader, hooks=[checkpoints]) as stage:
            assert loop.run(stage, epochs=epochs).error is None
            next(iter(stage))  # Shut down with a pass, and its worker, under way.
        assert not helper_threads()
        dist.barrier()

    run_stage(1)
    before, groups = resources(), len(dist.distributed_c10d._world.pg_map)
    for epochs in (6, 1, 1, 1):
        run_stage(epochs)
    wait_until(lambda: all(a <= b for a, b in zip(resources(), before, strict=True)), "clean-up")
    dist.barrier()
    return before[-1], len(dist.distributed_c10d._world.pg_map) - groups


@both_loops
def test_nothing_is_left_after_any_number_of_stages(tmp_path, ddp):
    assert run_ranks(3, many_stages, ddp, tmp_path) == [(0, 0)] * 3
