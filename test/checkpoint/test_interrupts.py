"""Ctrl-C at any moment leaves no wrong version and no hang.

`STRIDE=1 pytest test/checkpoint/test_interrupts.py` tries every moment.
"""

import itertools
import os
import signal
import threading

import pytest
import torch
from torch.utils.data import DataLoader

import torchdelta as td
from test.support.interrupts import ctrl_c_at
from test.support.keyed import MixedRun, answers
from test.support.logs import steps
from test.support.loops import Loop, Source, helper_threads
from test.support.models import Towers, assert_same, make_batches, train_step
from test.support.ranks import run_ranks
from test.support.runs import Run
from torchdelta import interrupts
from torchdelta.config import CONFIG
from torchdelta.storage.log import VersionLog


def sweep(attempt, count):
    """Calls `attempt(moment)` for so many moments, evenly spread, or as STRIDE says."""
    total = attempt(None).moments
    stride = int(os.environ.get("STRIDE", 0)) or total // count
    caught = [attempt(moment).caught for moment in range(1, total, stride)]
    assert sum(caught) > 0.8 * len(caught)  # Waits take more moments in one run than in another.


def in_a_loop(_, path):
    folders = (path / str(number) for number in itertools.count())

    def attempt(moment):
        run = Run(next(folders), Towers(rows=200))
        publisher = td.DeltaPublish(run.path / "served", run.tracker, every=2)
        source, hooks = make_batches(2, rows=200), [run.checkpoints, publisher]
        with td.FullSync(source, 10, tracker=run.tracker, hooks=hooks) as batches:

            def loop():
                for batch in batches:
                    train_step(run.model, run.optimizers, batch)
                    with batches.paused():
                        pass

            with ctrl_c_at(moment) as outcome:
                loop()
            torch.set_grad_enabled(True)  # Torch's own optimizers may be cut off with it off.
            for go_on in (int, loop):
                go_on()
                (
                    run.checkpoints.save(),
                    run.checkpoints.wait(),
                    publisher.publish(),
                    publisher.wait(),
                )
                for log in (run.path, run.path / "served"):
                    assert_same(td.load_state_dict(log), run.state()[0], f"moment {moment}")
        assert_same(Run(run.path, Towers(rows=200)).restore().state(), run.state())
        assert not helper_threads()
        return outcome

    sweep(attempt, 60)


def in_a_pause(_, path):
    def attempt(moment):
        with td.FullSync([1]) as batches:
            with ctrl_c_at(moment) as outcome, batches.paused():
                pass
            assert list(batches) == [1]
        return outcome

    sweep(attempt, attempt(None).moments)


def in_keyed_tables(_, path):
    folders = (path / str(number) for number in itertools.count())

    def attempt(moment):
        run = MixedRun(folder := next(folders), users=40, tags=40, cache_rows=4).train(3).save()
        with ctrl_c_at(moment) as outcome:
            run.train()
        torch.set_grad_enabled(True)
        run.optimizer.zero_grad()
        run.step = 10
        run.train(2).save()
        other = MixedRun(folder, database="other", users=40, tags=40).restore()
        assert_same(other.state(), run.state(), f"moment {moment}")
        assert_same(answers(other.bare), answers(run.bare), f"moment {moment}")
        run.bare.items.close(), other.bare.items.close()
        return outcome

    sweep(attempt, 15)


def in_a_restore(_, path):
    saved = Run(path, Towers(rows=200, norm=True)).train_and_save(2, rows=200).state()

    def attempt(moment):
        run = Run(path, Towers(rows=200, norm=True))
        before = run.state()
        with ctrl_c_at(moment) as outcome:
            run.restore()
        assert torch.is_grad_enabled()
        is_restored = torch.equal(run.model.users.weight, saved[0]["users.weight"])
        assert_same(run.state(), saved if is_restored else before, f"moment {moment}")
        assert_same(run.restore().state(), saved)
        return outcome

    sweep(attempt, 40)


@pytest.mark.parametrize("where", [in_a_loop, in_a_pause, in_keyed_tables, in_a_restore])
def test_at_any_moment(tmp_path, where):
    run_ranks(1, where, tmp_path, deadline=7200 if "STRIDE" in os.environ else 300)


def press():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def while_waiting_for_a_batch(_):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    goes_on = threading.Event()
    source = Source(3, {2: lambda: source.passes == 1 and (press(), goes_on.wait(60))})
    with td.FullSync(source) as batches:
        with pytest.raises(KeyboardInterrupt):
            list(batches)
        goes_on.set()
        assert (batches.step, list(batches)) == (1, [1, 2, 3])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_it_ends_the_wait_for_a_source_that_hangs():
    run_ranks(1, while_waiting_for_a_batch)


def while_the_tables_are_written(_, path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    CONFIG.file_bytes, goes_on, write = 10_000, threading.Event(), VersionLog.write
    run = Run(path).train()

    def held(*args):
        VersionLog.write = write
        press(), goes_on.wait(60)
        return write(*args)

    VersionLog.write = held
    with pytest.raises(KeyboardInterrupt):
        run.save()
    run.train()
    goes_on.set()
    Run(path).assert_restores(run.save().saved)
    assert steps(path) == [2]


def test_a_base_that_training_went_on_under_is_given_up_quietly(tmp_path):
    run_ranks(1, while_the_tables_are_written, tmp_path)


def on_one_of_two(rank, path):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run, loop = Run(path), Loop(False)
    hooks = [run.checkpoints, lambda boundary: rank == 1 and boundary.step == 2 and press()]
    try:
        with td.FullSync(Source(5), hooks=hooks) as batches:
            loop.run(batches)
    except KeyboardInterrupt:
        return "interrupted"
    return type(loop.error), loop.error.ranks


def test_the_other_ranks_are_told(tmp_path):
    assert run_ranks(2, on_one_of_two, tmp_path) == [(td.PeerFailedError, [1]), "interrupted"]
    assert steps(tmp_path) == [1, 2]


def pressed_again(_):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    reached = []
    with pytest.raises(KeyboardInterrupt), interrupts.deferred():
        for number in itertools.count():
            signal.raise_signal(signal.SIGINT)
            reached.append(number)
            interrupts._Handler.current.pending_since -= 0.6
    assert reached == [0, 1]


def test_pressing_again_a_second_later_is_not_deferred():
    run_ranks(1, pressed_again)


def test_an_exception_that_cannot_be_deferred_costs_a_base_and_no_row(tmp_path, monkeypatch):
    run = Run(tmp_path).train_and_save(1).train()
    take = run.tracker.take

    def terminated(consumer):
        take(consumer)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(run.tracker, "take", terminated)
        run.save()
    Run(tmp_path).assert_restores(run.save().saved)


def with_a_handler_that_chains(_):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    calls = []

    def install(boundary):
        if boundary.step == 1:
            earlier = signal.signal(signal.SIGINT, lambda *how: (calls.append(1), earlier(*how)))

    with pytest.raises(KeyboardInterrupt), td.FullSync(range(9), hooks=[install]) as batches:
        for batch in batches:
            if batch == 4:
                signal.raise_signal(signal.SIGINT)
    assert calls == [1]


def test_a_handler_that_a_hook_installs_can_call_the_earlier_one():
    run_ranks(1, with_a_handler_that_chains)


def in_a_fetch_that_draws(_):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    caught = threading.Event()

    class Draws(list):
        def __getitem__(self, index):
            drawn = torch.rand(())
            if index in self:
                os.kill(os.getpid(), signal.SIGINT)
                caught.wait(10)
            return drawn

    def stage(*presses):
        torch.manual_seed(0)
        return td.FullSync(DataLoader(Draws(presses), sampler=range(6)))

    seen = []
    with stage(3) as batches:
        with pytest.raises(KeyboardInterrupt):
            seen.extend(batches)
        caught.set()
        state = batches.state_dict()
    with stage() as batches:
        batches.load_state_dict(state)
        seen.extend(batches)
    with stage() as batches:
        assert seen == list(batches)


def test_a_save_after_it_does_not_show_the_draws_of_the_fetch_that_it_stopped():
    run_ranks(1, in_a_fetch_that_draws)
