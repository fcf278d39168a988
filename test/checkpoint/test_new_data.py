"""One script, run each day and again after any crash, trains each day's data once."""

import contextlib
import datetime
import itertools

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import torchdelta as td
from test.support.logs import steps
from test.support.loops import Boom
from test.support.models import Towers, assert_same, ddp, make_batches, train_step
from test.support.ranks import KILLED, die, logged, run_ranks, wait_until
from test.support.resume import Ratings
from test.support.runs import Run


def crash():
    raise Boom


def job(rank, path, day, *, epochs=2, stop=None, how=crash, restarts=False, kind=list, every=2):
    """Returns the steps that it trained, and its last state."""
    torch.manual_seed(0)
    run, trained = Run(path, Towers(dropout=0.3), every=every), []
    model, data = ddp(run.model), make_batches(5, rank + 10 * len(str(day)))
    source = {list: data, iter: iter(data), DataLoader: DataLoader(Ratings(20), 4, shuffle=True)}
    with td.FullSync(source[kind], hooks=[run.checkpoints], data_id=day) as batches:
        run.checkpoints.restore(batches)
        if restarts:
            batches.restart_epoch()
        for _ in range(batches.epoch, epochs):
            for batch in batches:
                if batches.step == stop:
                    run.checkpoints.wait()
                    how()
                train_step(model, run.optimizers, batch)
                trained.append(batches.step)
    return trained, run.state()


@pytest.mark.parametrize("kind", [list, DataLoader])
def test_each_day_is_trained_once_whenever_a_job_fails(tmp_path, kind):
    days = {"monday": (3, 6), "tuesday": (11, 12, 16), datetime.date(2026, 1, 7): (30,)}
    for number, (day, stops) in enumerate(days.items()):
        trained, expected = job(0, tmp_path / "calm", day, kind=kind)
        assert trained == list(range(10 * number + 1, 10 * number + 11))
        for stop in stops:
            with pytest.raises(Boom):
                job(0, tmp_path / "rough", day, stop=stop, kind=kind)
        assert_same(job(0, tmp_path / "rough", day, kind=kind)[1], expected)
    for day in days:
        with logged() as warnings:
            trained, state = job(0, tmp_path / "rough", day, kind=kind)
        assert trained == [] and f"no batch was left to train of `data_id='{day}'`" in warnings[0]
        assert_same(state, expected)
    assert job(0, tmp_path / "rough", "thursday", kind=kind)[0][0] == 31


def test_on_two_ranks_with_a_kill(tmp_path):
    for day in ("monday", "tuesday"):
        expected = run_ranks(2, job, tmp_path / "calm", day)
    run_ranks(2, job, tmp_path / "rough", "monday")
    assert run_ranks(2, job, tmp_path / "rough", "tuesday", stop=14, how=die) == [KILLED] * 2
    assert run_ranks(2, job, tmp_path / "rough", "monday")[0][0] == []
    for found, calm in zip(run_ranks(2, job, tmp_path / "rough", "tuesday"), expected, strict=True):
        assert found[0] == list(range(13, 21))
        assert_same(found[1], calm[1])


def test_data_that_was_left_inside_an_epoch_is_given_up_only_when_told(tmp_path):
    with pytest.raises(Boom):
        job(0, tmp_path, "monday", stop=4)
    with pytest.raises(td.PositionError, match=r"`data_id='monday'`.*`restart_epoch\(\)`"):
        job(0, tmp_path, "tuesday")
    assert steps(tmp_path) == [2]
    assert job(0, tmp_path, "tuesday", restarts=True)[0] == list(range(3, 13))


@pytest.mark.parametrize("every", [5, 7])
def test_the_end_of_a_stream_is_stored(tmp_path, every):
    days = (job(0, tmp_path, day, epochs=1, kind=iter, every=every)[0] for day in (1, 2, 1, 3))
    assert list(itertools.chain(*days)) == list(range(1, 16))


def test_what_follows_the_loop_is_kept_and_a_lone_pass_is_not_repeated(tmp_path):
    trained = []
    for day in (1, 1, 2, 2, 3):
        run = Run(tmp_path, every=100)
        group = run.optimizers[0].param_groups[0]
        with td.FullSync([day], hooks=[run.checkpoints], data_id=day) as batches:
            run.checkpoints.restore(batches)
            trained += [(batch, group["lr"]) for batch in batches]
            group["lr"] /= 2
    assert trained == [(1, 0.1), (2, 0.05), (3, 0.025)]


def test_a_retry_a_pin_and_a_look_at_the_best_change_nothing_for_the_next_day(tmp_path):
    def day(name, after):
        run, rates = Run(tmp_path, every=100), []
        group = run.optimizers[0].param_groups[0]
        with td.FullSync([name], hooks=[run.checkpoints], data_id=name) as batches:
            run.checkpoints.restore(batches)
            for _ in batches:
                group["lr"] /= 2
                rates.append(group["lr"])
            group["lr"] /= 10
            after(run.checkpoints)
        return rates

    try:
        raise Boom
    except Boom:
        assert day(1, lambda _: None) == [0.05]
    assert day(1, lambda hook: hook.pin("best")) == []
    assert day(2, lambda hook: hook.restore(step="best")) == [0.0025]
    assert day(3, lambda _: None) == [0.00125]


def late_on_one_rank(rank, path):
    run = Run(path)
    batches = td.FullSync(range(2), 3, hooks=[run.checkpoints], data_id=1)
    dist.barrier()
    with logged() as warnings, contextlib.suppress(td.SyncTimeoutError), batches:
        list(batches)
        if rank == 0:
            wait_until(lambda: not batches._controller.runtime.is_live, "the other to give up")
    return any("no last version" in each for each in warnings)


def test_a_rank_that_leaves_too_late_is_told(tmp_path):
    assert run_ranks(2, late_on_one_rank, tmp_path) == [True, False]


def test_a_break_before_any_checkpoint_leaves_the_data_unfinished(tmp_path):
    with td.FullSync(range(5), hooks=[Run(tmp_path, every=100).checkpoints], data_id=1) as batches:
        next(iter(batches))
    with pytest.raises(td.PositionError):
        job(0, tmp_path, 2)


def test_a_run_with_no_name_that_trains_nothing_says_so(tmp_path):
    with logged() as warnings:
        job(0, tmp_path, None)
        assert not warnings and job(0, tmp_path, None)[0] == []
    assert len(warnings) == 1 and "its name as `data_id`" in warnings[0]
    assert job(0, tmp_path, "tuesday")[0][0] == 11


def test_a_name_must_be_the_same_in_the_next_run():
    with pytest.raises(TypeError, match="`data_id` must be"):
        td.FullSync([], data_id=object())
