"""Both hooks know only the abstract tracker, on a model with a table of every kind."""

from functools import partial

import pytest

import torchdelta as td
from test.support.keyed import Mixed, MixedRun, OptimizerTracker, answers, fill, mixed_batch
from test.support.models import assert_same, train_step
from test.support.ranks import run_ranks
from torchdelta.storage.log import VersionLog

TRACKERS = {
    "rows": partial(td.DeltaTracker, audit=True),
    "raw": partial(td.RawIdTracker, audit=True, mode=td.TrackingMode.EMBEDDING),
    "third": OptimizerTracker,
}


def both_hooks(rank, folder, tracker):
    run, replica = MixedRun(folder, tracker), Mixed(folder / f"replica-{rank}").eval()
    subscriber = td.Subscriber(folder / "published", replica)
    fill(run.bare)

    def assert_served():
        assert run.publish().step == subscriber.poll()
        assert_same(answers(replica), answers(run.bare))
        assert_same(replica.days.weight.data, run.bare.days.weight.data)

    for _ in range(3):
        run.train().save()
        assert_served()
    for log in "checkpoints", "published":
        base, delta, *_ = td.list_versions(folder / log)
        assert delta.kind == "delta" and delta.nbytes < base.nbytes
    run.restore(1).train(seed=100).save()
    assert_served()
    for step in 3, 2, 1:
        assert_same(run.restore(step).state(), run.saved[step])
    assert_served()


@pytest.mark.parametrize("name", TRACKERS)
def test_one_process(tmp_path, name):
    both_hooks(0, tmp_path, TRACKERS[name])


def every_tracker(rank, folder):
    for name, tracker in TRACKERS.items():
        both_hooks(rank, folder / name, tracker)
    return len(TRACKERS)


def test_two_ranks(tmp_path):
    assert run_ranks(2, every_tracker, tmp_path) == [3, 3]


@pytest.mark.parametrize("name", TRACKERS)
def test_in_a_stage_the_rows_of_a_failed_write_come_with_the_next(tmp_path, monkeypatch, name):
    run, commit, refused = MixedRun(tmp_path, TRACKERS[name]), VersionLog.commit, []

    def refuse_step_2(log, manifest):
        if manifest.step == 2:
            refused.append(manifest.purpose)
            raise OSError("the store is down")
        return commit(log, manifest)

    monkeypatch.setattr(VersionLog, "commit", refuse_step_2)
    fill(run.bare)
    hooks, told = [run.checkpoints, run.publisher], 0
    with td.FullSync(list(map(mixed_batch, range(4))), tracker=run.tracker, hooks=hooks) as stage:
        for batch in stage:
            train_step(run.model, run.optimizer, batch)
            for hook in hooks:
                try:
                    hook.wait()
                except td.CheckpointError:
                    told += 1
    assert told == 2 and sorted(refused) == ["checkpoint", "publish"]
    replica, state = Mixed(tmp_path / "replica").eval(), run.state()
    assert td.Subscriber(tmp_path / "published", replica).poll() == 4
    assert_same(answers(replica), answers(run.bare))
    assert_same(MixedRun(tmp_path, database="other").restore().state(), state)
