"""Saving and publishing from a loop that has no stage."""

import contextlib
import os
import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import torchdelta as td
from test.support.logs import kinds, steps
from test.support.loops import helper_threads
from test.support.models import Towers, assert_same, ddp, make_batch, snapshot, train_step
from test.support.ranks import KILLED, die, run_ranks, wait_until
from test.support.runs import Run
from torchdelta.storage.log import VersionLog


def plain_loop(rank, path, kill_at=None):
    torch.manual_seed(rank)
    model = Towers(dropout=0.3)
    wrapped, optimizer = ddp(model), torch.optim.Adagrad(model.parameters(), lr=0.1)
    tracker = td.DeltaTracker(wrapped, optimizer)
    checkpoints = td.DeltaCheckpointing(path / "saved", tracker, every=3, timeout=60)
    publisher = td.DeltaPublish(path / "served", tracker, every=2, timeout=timedelta(minutes=1))
    for step in range((checkpoints.restore() or 0) + 1, 11):
        train_step(wrapped, optimizer, make_batch(1000 * rank + step))
        assert checkpoints.maybe_save(step) == (step % 3 == 0)
        assert publisher.maybe_publish(step) == (step % 2 == 0)
        if step == kill_at:
            checkpoints.wait(), publisher.wait()
            dist.barrier() if dist.is_initialized() else None
            die()
    checkpoints.close(), publisher.close()
    assert not helper_threads()
    return snapshot(model, optimizer)


@pytest.mark.parametrize("size", [1, 2])
def test_a_killed_loop_resumes_exactly(tmp_path, size):
    expected = run_ranks(size, plain_loop, tmp_path / "whole")
    assert run_ranks(size, plain_loop, tmp_path, 7) == [KILLED] * size
    assert_same(run_ranks(size, plain_loop, tmp_path), expected)
    assert (steps(tmp_path / "saved"), kinds(tmp_path / "served")[-1]) == ([3, 6, 9], "delta")
    assert_same(td.load_state_dict(tmp_path / "served"), expected[0][0])


def test_a_due_checkpoint_waits_for_pending_gradients(tmp_path):
    run, saved = Run(tmp_path), []
    checkpoints = td.DeltaCheckpointing(tmp_path, run.tracker, every=2)
    for step in range(1, 7):
        run.model(make_batch(step)).backward()
        if step % 3 == 0:
            run.optimizers[0].step(), run.optimizers[0].zero_grad()
        saved += [step] * checkpoints.maybe_save(step)
    checkpoints.wait()
    assert saved == steps(tmp_path) == [3, 6]
    assert_same(td.load_state_dict(tmp_path), dict(run.model.state_dict()))


def signalled(rank, path, culprit):
    model = Towers(rows=20)
    wrapped, optimizer = ddp(model), torch.optim.SGD(model.parameters(), lr=0.1)
    tracker = td.DeltaTracker(wrapped, optimizer)
    checkpoints = td.DeltaCheckpointing(path, tracker, every=10**6, on_signal=signal.SIGTERM)
    with pytest.raises(td.Preempted) as caught:
        for step in range(1, 50):
            train_step(wrapped, optimizer, make_batch(step, rows=20))
            if (rank, step) == (culprit, 5):
                os.kill(os.getpid(), signal.SIGTERM)
            checkpoints.maybe_save(step)
    assert steps(path) == [step] == [caught.value.step]
    assert_same(td.load_state_dict(path), dict(model.state_dict()))
    checkpoints.close()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    return step


@pytest.mark.parametrize(("size", "culprit"), [(1, 0), (3, 0), (3, 2)])
def test_one_ranks_signal_stops_all_within_two_steps(tmp_path, size, culprit):
    (step,) = set(run_ranks(size, signalled, tmp_path, culprit))
    assert step in ((5, 6) if size > 1 else (5,))


def signalled_before_a_save(rank, path):
    run = Run(path, on_signal=signal.SIGTERM).train().save().train()
    if rank == 1:
        signal.raise_signal(signal.SIGTERM)
    with pytest.raises(td.Preempted, match="Step 2 is saved"):
        run.save()


def test_a_save_by_hand_answers_a_signal_too(tmp_path):
    run_ranks(2, signalled_before_a_save, tmp_path)
    assert steps(tmp_path) == [1, 2]


def by_one_ranks_clock(rank, path):
    publisher = td.DeltaPublish(path, td.DeltaTracker(Towers(rows=10)), every=timedelta(hours=1))
    for step in range(1, 10_000):
        if (rank, step) == (1, 3):
            publisher._schedule._last_time -= 3600
        dist.barrier()
        if publisher.maybe_publish(step):
            break
    assert not any(publisher.maybe_publish(later) for later in range(step + 1, step + 9))
    publisher.close()
    return step


def test_one_ranks_clock_publishes_once_on_all(tmp_path):
    (step,) = set(run_ranks(3, by_one_ranks_clock, tmp_path))
    assert step >= 3 and steps(tmp_path) == [step]


def in_two_groups(rank, path):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    torch.manual_seed(rank % 2)
    run = Run(path / str(rank % 2), group=groups[rank % 2]).train_and_save(2 + rank % 2)
    Run(run.path, group=groups[rank % 2]).assert_restores(run.saved)
    with pytest.raises(ValueError, match="not in `group`"):
        Run(path, group=groups[1 - rank % 2])


def test_each_group_saves_by_itself(tmp_path):
    run_ranks(4, in_two_groups, tmp_path)
    assert [steps(tmp_path / name) for name in "01"] == [[1, 2], [1, 2, 3]]


def one_rank_is_late(rank, path, late):
    run = Run(path, timeout=60).train_and_save(1).train()
    run.checkpoints._own._exchange_timeout = 0.3
    if rank == late:
        dist.barrier()
    with pytest.raises(td.SyncTimeoutError, match=f"rank {late} did not arrive for step 2"):
        run.checkpoints.maybe_save(2)
    if rank != late:
        dist.barrier()
    run.train().save()
    Run(path).assert_restores(run.saved)


@pytest.mark.parametrize("late", [0, 2])
def test_all_name_a_late_rank_and_can_save_afterwards(tmp_path, late):
    run_ranks(3, one_rank_is_late, tmp_path, late)
    assert (steps(tmp_path), kinds(tmp_path)) == ([1, 3], ["base", "delta"])


def the_leader_is_slow(rank, path, work):
    run, real = Run(path, timeout=60), getattr(VersionLog, work)
    if work == "commit":
        run.train_and_save(1)
    own = run.checkpoints._coordinator()
    own.connect(0)
    own.pause_timeout = own._exchange_timeout = 0.3 if rank else 60

    def slowly(*arguments):
        setattr(VersionLog, work, real)
        wait_until((path.parent / "given up").exists, "the other rank to give up")
        return real(*arguments)

    if rank == 0:
        setattr(VersionLog, work, slowly)
    with (
        contextlib.suppress(td.TorchDeltaError) if rank == 0 else pytest.raises(td.TorchDeltaError)
    ):
        run.train().save()
    if rank == 1:
        wait_until(lambda: "torchdelta-write" not in helper_threads(), "the writer to give up")
        with contextlib.suppress(td.TorchDeltaError):
            run.checkpoints.wait()
        (path.parent / "given up").touch()
        own.pause_timeout = own._exchange_timeout = 60
    dist.barrier()
    run.saved.clear()
    run.train_and_save(2)
    Run(path).assert_restores(run.saved)


@pytest.mark.parametrize("work", ["take_over", "commit"])
def test_ranks_agree_again_after_giving_up_on_work_that_the_leader_finished(tmp_path, work):
    run_ranks(2, the_leader_is_slow, tmp_path / "log", work)
    assert kinds(tmp_path / "log") == ["base", "delta"] * (2 if work == "commit" else 1)


def signalled_after_a_loss(rank, path, is_killed):
    tracker, got = td.DeltaTracker(Towers(rows=10)), []
    signal.signal(signal.SIGTERM, lambda *_: got.append(1))
    checkpoints = td.DeltaCheckpointing(path, tracker, every=100, on_signal=signal.SIGTERM)
    checkpoints.maybe_save(1)
    if rank == 1:
        return die() if is_killed else (checkpoints.maybe_save(2), checkpoints.close())
    wait_until(lambda: "torchdelta-vote" not in helper_threads(), "the news")
    signal.raise_signal(signal.SIGTERM)
    assert is_killed or not checkpoints.maybe_save(2)  # Rank 1 got that far.
    with pytest.raises(td.PeerFailedError, match="rank 1 died"):
        checkpoints.maybe_save(3)
    checkpoints.close()
    assert got


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_signal_that_all_cannot_answer_goes_to_the_earlier_handler(tmp_path, is_killed):
    run_ranks(3, signalled_after_a_loss, tmp_path, is_killed)
    assert not steps(tmp_path)


def staging_fails_on_one(rank, path):
    class Notes(dict):
        state_dict, load_state_dict = dict.copy, dict.update

    run = Run(path, extra={"notes": (notes := Notes())}).train_and_save(1).train()
    notes["odd"] = object() if rank == 1 else None
    with pytest.raises(TypeError if rank == 1 else td.PeerFailedError, match="without pickle"):
        run.save()
    notes.clear()
    run.checkpoints.wait()
    run.train().save()
    Run(path, extra={"notes": notes}).assert_restores(run.saved)


def test_an_error_in_staging_is_raised_once_and_loses_no_row(tmp_path):
    run_ranks(2, staging_fails_on_one, tmp_path)
    assert (steps(tmp_path), kinds(tmp_path)) == ([1, 3], ["base", "delta"])
    assert len(list(tmp_path.glob("*/*-state.*"))) == 4


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda path: Run(path, timeout=0), ValueError, "`timeout`"),
        (lambda path: Run(path, group=[0]), TypeError, "`group`"),
        (lambda path: Run(path).checkpoints.maybe_save(None), TypeError, "`step`"),
        (lambda path: Run(path).checkpoints.maybe_save(-1), ValueError, "`step`"),
        (
            lambda path: td.FullSync([], hooks=[Run(path, timeout=5).checkpoints]),
            ValueError,
            "Give",
        ),
    ],
)
def test_bad_arguments(tmp_path, call, kind, text):
    with pytest.raises(kind, match=text):
        call(tmp_path)
