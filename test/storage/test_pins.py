"""Versions that are worth keeping: pins and milestones."""

import itertools
import threading
from contextlib import suppress

import pytest

import torchdelta as td
from test.support.logs import flip_bit, steps
from test.support.models import assert_same, ddp, make_batches, train_step
from test.support.ranks import run_ranks
from test.support.runs import Run
from torchdelta.cli import main
from torchdelta.storage.local import LocalDirectory
from torchdelta.storage.log import VersionLog
from torchdelta.storage.retention import Retention

BUSY = {"size": 600}  # So that new bases come often.


def pins(path):
    return {name: version.step for version in td.list_versions(path) for name in version.pins}


def test_a_pin_outlives_keep_compact_and_gc_until_it_is_removed(tmp_path, cli):
    run = Run(tmp_path, keep=1).train_and_save(2, **BUSY)
    assert td.pin(tmp_path, "best") == 2
    run.train_and_save(12, **BUSY)
    cli.text("compact", tmp_path), cli.text("gc", tmp_path, "--keep", 1)
    assert steps(tmp_path)[-2:] == [2, 14]
    assert_same(td.load_state_dict(tmp_path, "best"), dict(run.saved[2][0]))
    cli.text("compact", tmp_path, "--step", "best"), cli.text("gc", tmp_path, "--keep", 1)
    assert steps(tmp_path) == [2, 14]
    td.unpin(tmp_path, "best")
    cli.text("gc", tmp_path, "--keep", 1)
    assert steps(tmp_path) == [14]


def test_a_name_means_its_own_version_of_a_step_that_was_trained_twice(tmp_path):
    run = Run(tmp_path).train_and_save(2)
    first = run.saved[td.pin(tmp_path, "first", 2)]
    run.restore(1).train(size=3).save()
    assert td.pin(tmp_path, "copy", "first") == 2
    assert_same(run.restore("copy").state(), first)
    td.pin(tmp_path, "copy", 1)
    assert pins(tmp_path) == {"copy": 1, "first": 2}


def pin_in_the_loop(rank, path):
    run = Run(path, every=2, keep=1)
    model = ddp(run.model)
    with td.FullSync(make_batches(6, rank), hooks=[run.checkpoints]) as batches:
        for batch in batches:
            train_step(model, run.optimizers, batch)
            if batches.step == 3:
                assert run.checkpoints.pin("best") == 3
                best = run.state()
        run.model.head[2].bias.data.fill_(7)
        assert run.checkpoints.pin("last") == 6
    assert td.load_state_dict(path, "last")["head.2.bias"] == 7
    assert steps(path) == [2, 3, 4, 6, 6] and pins(path) == {"best": 3, "last": 6}
    assert_same(run.restore("best").state(), best)


def test_the_hook_saves_the_step_that_it_pins(tmp_path):
    run_ranks(2, pin_in_the_loop, tmp_path)


def test_with_no_stage_the_hook_must_know_the_step(tmp_path):
    run = Run(tmp_path, every=10).train()
    assert not run.checkpoints.maybe_save(1) and run.checkpoints.pin("one") == 1
    with pytest.raises(ValueError, match="Pass it as `step`"):
        run.train().checkpoints.pin("two")
    assert run.checkpoints.pin("two", 2) == run.checkpoints.pin("too") == 2
    assert steps(tmp_path) == [1, 2, 2]


def test_the_first_version_at_or_after_each_multiple_stays(tmp_path, cli):
    for _ in range(2):
        run = Run(tmp_path, keep=1, keep_every=10)
        run.step = run.checkpoints.restore() or 0
        for _ in range(6):
            run.train(3, **BUSY).save()
    assert [each["step"] for each in cli.json("ls", tmp_path) if each["milestone"]] == [12, 21, 30]
    for step in (12, 21, 30, 36):
        cli.text("compact", tmp_path, "--step", step)
    cli.text("gc", tmp_path, "--keep", 1)
    assert steps(tmp_path) == [12, 21, 30, 36]
    cli.text("gc", tmp_path, "--keep", 1, "--drop-milestones")
    assert steps(tmp_path) == [36]


def test_keep_counts_the_versions_of_one_step_once(tmp_path):
    run = Run(tmp_path, keep=2).train_and_save(3, size=5000)
    for name in ("best", "best"):
        run.checkpoints.pin(name)
    run.checkpoints.wait()
    assert steps(tmp_path)[0] == 2


def test_the_commands(tmp_path, cli):
    Run(tmp_path).train_and_save(3)
    assert cli.text("pin", tmp_path, "best", "--step", 2) == "Pinned step 2 as 'best'.\n"
    assert "best" in cli.text("ls", tmp_path)
    assert [each["pins"] for each in cli.json("ls", tmp_path)] == [[], ["best"], []]
    assert cli.json("inspect", tmp_path, "--step", "best")["step"] == 2
    assert cli.json("diff", tmp_path, "best", 3) == cli.json("diff", tmp_path, 2, 3)
    assert "no pin 'bset'. Its pins: best." in cli.error("inspect", tmp_path, "--step", "bset")
    assert "no name for a pin" in cli.error("pin", tmp_path, "../up", status=2)
    assert "step 9" in cli.error("pin", tmp_path, "best", "--step", 9)
    assert pins(tmp_path) == {"best": 2}
    cli.text("unpin", tmp_path, "best")
    assert "It has none." in cli.error("unpin", tmp_path, "best")


@pytest.mark.parametrize("name", ["", "12", "Best", "a/b", "..", "a b", "é", "a\n", "a" * 65])
def test_names_that_could_be_taken_for_a_step_or_a_path_are_refused(tmp_path, name):
    with pytest.raises(ValueError, match="no name for a pin"):
        td.pin(tmp_path, name)


def test_nothing_is_deleted_while_a_pin_is_damaged(tmp_path, cli):
    Run(tmp_path).train_and_save(3)
    td.pin(tmp_path, "best", 1), cli.text("compact", tmp_path)
    flip_bit(tmp_path / "pins/best.json")
    assert "Pin 'best' again, or unpin it" in cli.error("gc", tmp_path, "--keep", 1)
    assert steps(tmp_path) == [1, 2, 3]
    td.unpin(tmp_path, "best")


@pytest.mark.parametrize("outer", ["pin", "delete"])
def test_a_pin_and_a_deletion_that_meet_at_any_operation(tmp_path, monkeypatch, outer):
    """Either the pin is refused, or its version is whole."""
    outcomes = set()
    for at in itertools.count():
        run = Run(path := tmp_path / str(at)).train_and_save(3)
        main(["compact", str(path)])
        retention = Retention(VersionLog(path))
        garbage, calls = retention.find(1), itertools.count()
        acts = {"pin": lambda: td.pin(path, "best", 2), "delete": lambda: retention.delete(garbage)}  # noqa: B023
        first, inner = acts.pop(outer), acts.popitem()[1]

        def interrupted(real, at=at, calls=calls, inner=inner):
            def call(*args, **options):
                if next(calls) == at:
                    with suppress(td.CheckpointError):
                        inner()
                return real(*args, **options)

            return call

        with monkeypatch.context() as patch, suppress(td.CheckpointError):
            for name in ("names", "size", "read", "commit", "remove"):
                patch.setattr(LocalDirectory, name, interrupted(getattr(LocalDirectory, name)))
            first()
        if next(calls) <= at:
            break
        outcomes.add(is_pinned := (path / "pins/best.json").exists())
        if is_pinned:
            assert_same(td.load_state_dict(path, "best"), dict(run.saved[2][0]))
    assert outcomes == {False, True}


def test_pins_beside_a_trainer_and_gc(tmp_path):
    run, done = Run(tmp_path, keep=2).train_and_save(1), threading.Event()

    def collect():
        while not done.is_set():
            main(["compact", str(tmp_path)]), main(["gc", str(tmp_path), "--keep", "1"])

    def pin_the_oldest():
        for number in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
            with suppress(td.CheckpointError):
                td.pin(tmp_path, f"pin{number % 3}", steps(tmp_path)[-2:][0])

    threads = [threading.Thread(target=each) for each in (collect, pin_the_oldest)]
    for thread in threads:
        thread.start()
    try:
        run.train_and_save(15, **BUSY)
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert len(list((tmp_path / "pins").iterdir())) == len(pins(tmp_path)) == 3
    for name, step in pins(tmp_path).items():
        assert_same(td.load_state_dict(tmp_path, name), dict(run.saved[step][0]))
