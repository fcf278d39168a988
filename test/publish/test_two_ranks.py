"""A trainer on two ranks, and a replica in its own process."""

import shutil

import pytest
import torch

import torchdelta as td
from test.support.logs import deliver, folder, kinds, outage_at, steps
from test.support.models import Towers, ddp, digest, make_batches, train_step
from test.support.ranks import KILLED, die, run_ranks
from test.support.replica import replica_of
from test.support.runs import Publishing


def train(rank, root, steps, *, seed=0, resume=None, dies=False):
    """Returns each step's digest, through a file if it dies."""
    torch.manual_seed(seed)
    model, digests = Towers(), {}
    wrapped = ddp(model)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    tracker = td.DeltaTracker(wrapped, optimizer)
    checkpoints = td.DeltaCheckpointing(root / "saved", tracker, every=3)
    publisher = td.DeltaPublish(root / "served", tracker, every=1)
    source = make_batches(steps, rank + 10 * seed)
    with td.FullSync(source, tracker=tracker, hooks=[checkpoints, publisher]) as batches:
        if resume:
            checkpoints.restore(step=resume)
        for batch in batches:
            if dies and batches.step == steps:
                publisher.wait()
                checkpoints.wait()
                torch.save(digests, root / f"digests{rank}")
                torch.distributed.barrier()
                die()
            train_step(wrapped, optimizer, batch)
            digests[batches.step] = digest(model.state_dict())
    return digests


def test_a_restart_from_an_older_step_heals_the_replica_with_one_delta(tmp_path):
    with replica_of(tmp_path / "served") as replica:
        assert run_ranks(2, train, tmp_path, 12, dies=True) == [KILLED, KILLED]
        lost = torch.load(tmp_path / "digests0")
        replica.wait_for(11, lost[11])
        # With other data, so that no row of the lost steps is written again by chance.
        again, _ = run_ranks(2, train, tmp_path, 4, seed=1, resume=3)
        replica.wait_for(4, again[4])
    assert replica.seen <= {*lost.items(), *again.items()}  # Each read met one whole version.
    versions = td.list_versions(tmp_path / "served")
    assert [version.step for version in versions] == [*range(1, 12), *range(1, 5)]
    assert kinds(tmp_path / "served") == ["base"] + ["delta"] * 14
    assert versions[12].nbytes < versions[11].nbytes < versions[0].nbytes / 4


def train_twice(rank, root):
    return [train(rank, root / name, 4, seed=seed) for seed, name in enumerate("ab")]


def test_a_version_that_is_missing_or_from_another_run_is_never_applied(tmp_path):
    (ours, theirs), _ = run_ranks(2, train_twice, tmp_path)
    own, other, path = tmp_path / "a/served", tmp_path / "b/served", tmp_path / "log"
    with replica_of(path) as replica:
        deliver(own, path, 1)
        replica.wait_for(1, ours[1])
        deliver(own, path, 3)
        replica.wait_for_error("0000000002/manifest.json is missing")
        assert replica.serving == (1, ours[1])
        deliver(own, path, 2)
        replica.wait_for(3, ours[3])
        deliver(other, path, 4)
        replica.wait_for_error("is from another run")
        assert replica.serving == (3, ours[3])
        # Once the other run's own base is there, the replica reloads from it.
        for number in (3, 2, 1):
            shutil.rmtree(folder(path, number))
        deliver(other, path, 3, 2, 1)
        replica.wait_for(4, theirs[4])
    assert replica.seen <= {*ours.items(), *theirs.items()}


def diverge(rank, path):
    model = Towers()
    publisher = td.DeltaPublish(path, td.DeltaTracker(model), every=1, dtype="int8")
    publisher.publish(1)
    with torch.no_grad():
        model.items.weight[7, 1] = torch.nan
    with pytest.raises(td.CheckpointError) as caught:
        publisher.publish(2)
        publisher.wait()
    publisher.close()
    return str(caught.value)


def test_every_rank_is_told_of_a_nan_in_any_ranks_share(tmp_path):
    first, second = run_ranks(2, diverge, tmp_path)
    assert first == second and "table 'items' has NaN" in first
    assert kinds(tmp_path) == ["base"]


def join_during_an_outage(rank, path):
    Publishing(path).advance().publisher.close()
    run = Publishing(path)
    with outage_at(1), pytest.raises(td.CheckpointError, match="store is down") as caught:
        run.advance()
    assert rank or "store is down" in str(caught.value.__cause__)
    run.advance().publisher.close()


def test_an_outage_while_joining_a_log_is_no_ranks_fault(tmp_path):
    run_ranks(2, join_during_an_outage, tmp_path)
    assert steps(tmp_path) == [1, 2]
