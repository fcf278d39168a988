"""Taking replicas back to an earlier version, and stopping a bad one at the gate."""

from contextlib import contextmanager
from unittest import mock

import pytest
import torch

import torchdelta as td
from test.support.keyed import Mixed, MixedRun, answers, fill
from test.support.logs import file_of, flip_bit, steps
from test.support.models import Towers, assert_same, ddp, make_batches, snapshot, train_step
from test.support.ranks import logged, run_ranks
from test.support.runs import Publishing
from torchdelta.storage.log import VersionLog


@contextmanager
def bytes_read():
    sizes, real = [], VersionLog.load

    def load(log, file, **options):
        sizes.append(file.nbytes)
        return real(log, file, **options)

    with mock.patch.object(VersionLog, "load", load):
        yield sizes


def following(path):
    (subscriber := td.Subscriber(path, Towers())).poll()
    return subscriber


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_all_replicas_serve_the_pin_while_the_trainer_goes_on(tmp_path, dtype, cli):
    run = Publishing(tmp_path, dtype=dtype, keep=3).advance()
    behind = following(tmp_path)
    run.advance(2)
    (expected,) = snapshot(following(tmp_path)._model)
    run.advance()
    lagging = following(tmp_path)
    run.advance(2)
    current = following(tmp_path)
    td.pin(tmp_path, "serving", 3)
    assert current.lag > 0
    run.advance(12, size=600)
    cli.text("gc", tmp_path, "--keep", 1)
    for subscriber in (current, lagging):
        with bytes_read() as sizes:
            subscriber.poll()
        assert sum(sizes) < td.list_versions(tmp_path)[0].nbytes / 5
    for subscriber in (current, lagging, behind, following(tmp_path)):
        assert (subscriber.poll(), subscriber.lag, subscriber.error) == (3, 0, None)
        assert_same(subscriber._model.state_dict(), expected)
    td.unpin(tmp_path, "serving")
    assert current.poll() == 18
    assert_same(current._model.state_dict(), following(tmp_path)._model.state_dict())


def test_going_back_past_a_restart_that_wrote_a_base(tmp_path):
    run = Publishing(tmp_path).advance(3)
    flip_bit(file_of(tmp_path, 3, "rows0"))
    run.publisher.close()
    run.publisher = td.DeltaPublish(tmp_path, run.tracker, every=1)
    run.advance(2)
    subscriber = following(tmp_path)
    with pytest.raises(td.CheckpointError, match="is damaged"):
        td.pin(tmp_path, "serving", 3)
    td.pin(tmp_path, "serving", 2)
    with bytes_read() as sizes:
        subscriber.poll()
    run.assert_served(subscriber, 2)
    assert sum(sizes) < td.list_versions(tmp_path)[0].nbytes / 5


def test_the_pin_moves_both_ways_and_a_damaged_patch_is_passed_by(tmp_path):
    run = Publishing(tmp_path).advance(5)
    subscriber = following(tmp_path)
    for step in (2, 4, 1, 5, 3):
        td.pin(tmp_path, "serving", step)
        if step == 3:
            flip_bit(file_of(tmp_path, 3, "rollback0"))
        subscriber.poll()
        run.assert_served(subscriber, step)
    td.pin(tmp_path, "serving", 1), flip_bit(tmp_path / "pins/serving.json")
    assert subscriber.poll() == 3 and "Pin 'serving' again" in str(subscriber.error)


def test_keyed_tables_go_back_with_their_owners(tmp_path):
    run, replica = MixedRun(tmp_path), Mixed(tmp_path / "replica")
    fill(run.bare)
    expected = answers(run.train().publish().train().publish().bare)
    run.train(2).publish()
    subscriber = td.Subscriber(tmp_path / "published", replica)
    subscriber.poll(), td.pin(tmp_path / "published", "serving", 2)
    assert subscriber.poll() == 2
    assert_same(answers(replica), expected)


def gated(rank, path):
    asked = []

    def gate(boundary):
        asked.append(boundary.step), torch.rand(1)
        return not (rank and boundary.step in (2, 3))

    run = Publishing(path, gate=gate)
    model, before = ddp(run.model), torch.get_rng_state()
    with logged() as warnings, td.FullSync(make_batches(5, rank), hooks=[run.publisher]) as batches:
        for batch in batches:
            train_step(model, run.optimizers, batch)
    assert asked == [1, 2, 3, 4, 5] and steps(path) == [1, 4, 5]
    assert len(warnings) == 1 and "stopped step 2" in warnings[0]
    assert_same(torch.get_rng_state(), before)
    assert_same(td.load_state_dict(path), dict(run.model.state_dict()))


def test_one_rank_shuts_the_gate_and_the_rows_stay_dirty(tmp_path):
    run_ranks(2, gated, tmp_path)


def test_the_gate_with_no_stage(tmp_path):
    verdicts = iter([torch.tensor(True), False, False, None, True])
    run = Publishing(tmp_path, gate=lambda _: next(verdicts))
    assert run.train().publisher.maybe_publish(1)
    assert not run.train().publisher.maybe_publish(2) and not run.publisher.publish(2)
    with pytest.raises(TypeError, match="returned None"):
        run.publisher.publish(2)
    run.advance().assert_served(following(tmp_path))
    assert steps(tmp_path) == [1, 3]
    with pytest.raises(TypeError, match="`gate` must be"):
        Publishing(tmp_path, gate=True)
