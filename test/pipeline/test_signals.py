"""Signals and clocks: what falls due on one rank fires on all."""

import os
import signal
from datetime import timedelta

import pytest
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

import torchdelta as td
from test.support.logs import steps
from test.support.loops import Loop, Source, boom, both_loops, hang
from test.support.models import Towers
from test.support.ranks import run_ranks, wait_until


def by_the_clock(rank, ddp, path):
    tracker = td.DeltaTracker(Towers(rows=10))
    checkpoints = td.DeltaCheckpointing(path, tracker, every=timedelta(minutes=10))
    loop = Loop(ddp)
    with td.FullSync(Source(10_000), hooks=[checkpoints]) as stage:

        def after_step(batch):
            if (rank, batch) == (1, 4):
                checkpoints._schedule._last_time -= 600
            return checkpoints._engine.head is not None

        return loop.run(stage, after_step).error, stage.step


@both_loops
def test_a_time_trigger_fires_at_one_step_on_all(tmp_path, ddp):
    ((error, last),) = set(run_ranks(3, by_the_clock, ddp, tmp_path))
    assert error is None and last > 4 and steps(tmp_path) == [last - 1]


def signalled(rank, ddp, path):
    tracker, loop, later = td.DeltaTracker(Towers(rows=10)), Loop(ddp), []
    checkpoints = td.DeltaCheckpointing(path, tracker, every=100, on_signal=signal.SIGTERM)
    with td.FullSync(Source(10), hooks=[checkpoints, later.append]) as stage:
        loop.run(stage, lambda n: (rank, n) == (2, 3) and os.kill(os.getpid(), signal.SIGTERM))
        assert steps(path) == [later[-1].step] == [stage.step]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return loop


@both_loops
def test_one_ranks_signal_checkpoints_and_stops_all(tmp_path, ddp):
    for loop in run_ranks(3, signalled, ddp, tmp_path):
        assert (type(loop.error), [loop.error.step]) == (td.Preempted, steps(tmp_path))
        assert loop.seen in ([1, 2, 3], [1, 2, 3, 4])


def signalled_after_a_failed_vote(rank, path):
    class Unsure(td.Hook):
        def due(self, boundary):
            return (rank, boundary.step) == (1, 2) and boom()

        def __call__(self, boundary):
            raise AssertionError

    tracker, loop = td.DeltaTracker(Towers(rows=10)), Loop(True)
    checkpoints = td.DeltaCheckpointing(path, tracker, every=100, on_signal=signal.SIGTERM)
    with td.FullSync(Source(20), hooks=[Unsure(), checkpoints]) as stage:
        assert loop.run(stage).error and stage.step == 2
        loop.run(stage, lambda n: (rank, n) == (1, 6) and os.kill(os.getpid(), signal.SIGTERM))
    return type(loop.error), stage.step


def test_an_earlier_hook_that_raised_in_due_leaves_the_ranks_in_step(tmp_path):
    ((kind, step),) = set(run_ranks(2, signalled_after_a_failed_vote, tmp_path))
    assert (kind, [step]) == (td.Preempted, steps(tmp_path))


class SignalsItsGroup(IterableDataset):
    """Signals while the trainer waits for the fourth batch."""

    def __init__(self, cue):
        self.cue = cue

    def __iter__(self):
        yield from (1, 2, 3)
        wait_until(self.cue.exists, "the third boundary")
        os.killpg(0, signal.SIGTERM)
        hang()


def signalled_as_torchrun_does(rank, path, cue):
    def give_cue(boundary):
        if boundary.step == 3:
            cue.touch()

    tracker = td.DeltaTracker(Towers(rows=10))
    checkpoints = td.DeltaCheckpointing(path, tracker, every=100, on_signal=signal.SIGTERM)
    source = DataLoader(SignalsItsGroup(cue), None, num_workers=1) if rank else Source(9)
    with td.FullSync(source, hooks=[checkpoints, give_cue]) as stage:
        error = Loop(False).run(stage).error
        dist.barrier()
    return error


def test_a_signal_that_also_ends_the_loaders_workers(tmp_path):
    for error in run_ranks(2, signalled_as_torchrun_does, tmp_path / "log", tmp_path / "cue"):
        assert (type(error), error.step) == (td.Preempted, 3)
    assert steps(tmp_path / "log") == [3]


def test_a_signal_after_the_last_boundary_goes_to_the_earlier_handler(tmp_path):
    tracker = td.DeltaTracker(Towers(rows=10))
    checkpoints = td.DeltaCheckpointing(tmp_path, tracker, every=100, on_signal=signal.SIGINT)
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt), td.FullSync([1], hooks=[checkpoints]) as stage:
        list(stage)
        signal.raise_signal(signal.SIGINT)
        stage.carried_on = True
    signal.signal(signal.SIGINT, earlier)
    assert stage.carried_on
