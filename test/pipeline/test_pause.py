"""Pausing, in one process and across ranks."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import torchdelta as td
from test.support.logs import steps
from test.support.loops import Loop, Source, both_loops, hang
from test.support.models import Towers, assert_same, make_batches, snapshot, train_step
from test.support.ranks import run_ranks, wait_until


def test_pause_returns_only_once_no_fetch_is_in_flight():
    gate = threading.Event()
    source = Source(6, {2: gate.wait})
    with td.FullSync(source, prefetch=4) as stage, ThreadPoolExecutor() as pool:
        iterator = iter(stage)
        seen = [next(iterator)]
        wait_until(lambda: source.fired, "the fetch to start")
        pausing = pool.submit(stage.pause)
        with pytest.raises(TimeoutError):
            pausing.exception(0.2)
        gate.set()
        pausing.result(10)
        assert source.fetched == 2
        stage.resume()
        assert [*seen, *iterator] == [1, 2, 3, 4, 5, 6]


def test_a_pause_that_cannot_take_effect_raises_and_leaves_the_stage_running():
    gate = threading.Event()
    source = Source(3, {2: gate.wait})
    with td.FullSync(source, 1, prefetch=4) as stage:
        iterator = iter(stage)
        next(iterator)
        wait_until(lambda: source.fired, "the fetch to start")
        with pytest.raises(td.SyncTimeoutError, match="cannot pause") as caught:
            stage.pause()
        gate.set()
        assert (caught.value.step, caught.value.ranks, list(iterator)) == (2, [0], [2, 3])


def test_blocks_nest_and_outlast_resume():
    with td.FullSync([1, 2]) as stage:
        iterator = iter(stage)
        with stage.paused():
            with stage.paused():
                stage.pause(), stage.pause(), stage.resume()
            with pytest.raises(td.TorchDeltaError, match="this thread paused"):
                next(iterator)
        assert list(iterator) == [1, 2]


def test_another_threads_pause_holds_the_trainer_until_it_ends():
    with td.FullSync([1, 2], 1) as stage, ThreadPoolExecutor() as pool:
        pool.submit(stage.pause).result()
        resumed = threading.Event()
        threading.Timer(1.5, lambda: (resumed.set(), stage.resume())).start()
        assert [(batch, resumed.is_set()) for batch in stage] == [(1, True), (2, True)]
        assert stage.stats()["paused_seconds"] > 1


def test_shutdown_wakes_a_trainer_that_is_held():
    with td.FullSync([1, 2]) as stage, ThreadPoolExecutor() as pool:
        pool.submit(stage.pause).result()
        threading.Timer(0.2, stage.shutdown).start()
        with pytest.raises(td.TorchDeltaError, match="shut down"):
            list(stage)


@pytest.mark.parametrize("caller", ["the loop", "a hook", "another thread"])
def test_a_checkpoint_inside_a_pause(tmp_path, caller):
    model = Towers()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    checkpoints = td.DeltaCheckpointing(tmp_path, td.DeltaTracker(model, optimizer), every=100)

    def save():
        with stage.paused():
            paused.set()
            checkpoints.save()
            checkpoints.wait()

    def hook(boundary):
        if caller == "a hook" and boundary == td.Boundary(2, 0):
            save()

    states, paused = [], threading.Event()
    with td.FullSync(make_batches(5), hooks=[hook, checkpoints]) as stage:
        for batch in stage:
            if caller == "another thread" and stage.step == 2:
                threading.Thread(target=save).start()  # Mid-step: it must wait for the update.
                assert paused.wait(10)
            train_step(model, optimizer, batch)
            states.append(snapshot(model)[0])
            if caller == "the loop" and stage.step == 2:
                save()
    assert steps(tmp_path) == [2, 5]
    assert_same(td.load_state_dict(tmp_path, 2), dict(states[1]))


def test_a_checkpoint_never_waits_for_a_fetch(tmp_path):
    gate = threading.Event()
    source = Source(3, {2: gate.wait})
    checkpoints = td.DeltaCheckpointing(tmp_path, td.DeltaTracker(Towers()), every=100)
    with td.FullSync(source, 5, hooks=[checkpoints], prefetch=4) as stage:
        iterator = iter(stage)
        next(iterator)
        wait_until(lambda: source.fired, "the fetch to start")
        checkpoints.save()
        assert (source.fetched, td.list_versions(tmp_path)[0].step) == (1, 1)
        gate.set()


def pause_for_long(rank, ddp, who):
    def hook(boundary):
        if who == "one rank's hook" and rank == 1 and boundary.step == 3:
            time.sleep(2)

    def after_step(batch):
        if batch == 3 and who == "one rank" and rank == 1:
            with stage.paused():
                time.sleep(2)

    loop = Loop(ddp)
    with td.FullSync(Source(12), 1, hooks=[hook] if "hook" in who else [], prefetch=1) as stage:
        return loop.run(stage, after_step)


@pytest.mark.parametrize(("ddp", "who"), [(True, "one rank"), (False, "one rank's hook")])
def test_a_pause_longer_than_the_timeout_is_no_error(ddp, who):
    for loop in run_ranks(3, pause_for_long, ddp, who):
        assert (loop.error, loop.seen) == (None, list(range(1, 13)))
        assert loop.seconds > 1.5


def never_resume(rank, ddp):
    def after_step(batch):
        if rank == 1 and batch == 2:
            with ThreadPoolExecutor() as pool:
                pool.submit(stage.pause).result()

    loop = Loop(ddp)
    with td.FullSync(Source(9), 30, pause_timeout=1, prefetch=0) as stage:
        return loop.run(stage, after_step)


@both_loops
def test_a_pause_without_end_names_the_rank(ddp):
    for loop in run_ranks(3, never_resume, ddp):
        assert loop.failed_with(td.SyncTimeoutError, 3, [1])
        assert "resume()" in str(loop.error)


def while_paused(rank, ddp):
    loop = Loop(ddp)
    with td.FullSync(Source(4), 30) as stage:
        loop.run(stage, lambda batch: batch == 2 and stage.pause())
        assert "this thread paused" in str(loop.error)
        loop.error = None
        loop.run(stage)  # A new `iter()` lifts this thread's pause, and nothing is lost.
        stage.pause()
        dist.barrier()
    return loop


@both_loops
def test_next_iter_and_shutdown_while_paused(ddp):
    for loop in run_ranks(3, while_paused, ddp):
        assert (loop.error, loop.seen) == (None, [1, 2, 3, 4])


def pause_beside_a_hung_fetch(rank):
    source, loop = Source(9, {4: hang} if rank == 1 else {}), Loop(False)

    def pause_at_two(batch):
        if batch == 2:
            wait_until(lambda: source.fired or rank != 1, "the fetch to start")
            with stage.paused():
                time.sleep(1.5)

    with contextlib.suppress(td.SyncTimeoutError), td.FullSync(source, 1, prefetch=4) as stage:
        raise loop.run(stage, pause_at_two).error
    return loop


def test_a_rank_that_cannot_pause_is_a_timeout_on_all():
    for loop in run_ranks(3, pause_beside_a_hung_fetch):
        assert loop.failed_with(td.SyncTimeoutError, 4, [1])
