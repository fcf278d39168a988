"""A replica of sharded keyed tables, in a process of its own."""

import pytest
import torch
import torch.distributed as dist

import torchdelta as td
from test.support.keyed import Mixed, MixedRun, answers, fill
from test.support.logs import kinds
from test.support.models import assert_same
from test.support.ranks import CONTEXT, run_ranks


def serve(folder, pipe):
    torch.set_num_threads(1)
    model = Mixed(folder / "replica", optimizer="sgd").eval()
    subscriber = td.Subscriber(folder / "published", model)
    while pipe.recv():
        step = subscriber.poll()
        pipe.send((step, {name: rows.numpy() for name, rows in answers(model).items()}))


def assert_served(run, pipe, dtype):
    """Returns which ids have a row."""
    expected = answers(run.publish().bare)
    if run.rank == 0:
        pipe.send(True)
        assert pipe.poll(30)
        step, served = pipe.recv()
        assert step == run.step
        for name, rows in expected.items():
            found = torch.from_numpy(served[name])
            # Far less than lies between the rows of two owners, and nothing for an unknown id.
            allowed = rows.abs().amax(1, keepdim=True) / 100 if dtype else 0
            assert ((found - rows).abs() <= allowed).all(), (name, step)
            assert torch.equal(found, rows) == (dtype is None)
    dist.barrier()
    return {name: rows.any(1) for name, rows in expected.items()}


def lost(earlier, later):
    return {name for name in earlier if (earlier[name] & ~later[name]).any()}


def first_life(rank, folder, pipe, dtype):
    run = MixedRun(folder, td.RawIdTracker, dtype)
    fill(run.bare)
    known = [assert_served(run.train().save(), pipe, dtype) for _ in range(3)]
    assert lost(known[0], known[2]) == {"users", "tags"}
    run.train().publish().train().publish()  # The replica skips these two.
    assert_served(run.train(), pipe, dtype)
    assert set(kinds(folder / "published")[1:3]) == {"delta"}
    assert_served(run.restore(2), pipe, dtype)
    return assert_served(run.train(3, seed=100), pipe, dtype)


def second_life(rank, folder, pipe, dtype):
    run = MixedRun(folder, td.RawIdTracker, dtype).restore(1)
    known = assert_served(run.train(seed=200), pipe, dtype)
    assert_served(run.train(seed=200), pipe, dtype)
    return known


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_replica_answers_by_raw_id_through_evictions_and_restarts(tmp_path, dtype):
    ours, theirs = CONTEXT.Pipe()
    replica = CONTEXT.Process(target=serve, args=(tmp_path, theirs))
    replica.start()
    try:
        earlier, _ = run_ranks(2, first_life, tmp_path, ours, dtype)
        later, _ = run_ranks(2, second_life, tmp_path, ours, dtype)
        assert lost(earlier, later) == {"users", "tags", "items"}
        ours.send(False)
        replica.join(30)
        assert replica.exitcode == 0
    finally:
        replica.kill()


def test_a_replica_with_another_optimizer_may_follow_checkpoints(tmp_path):
    run, replica = MixedRun(tmp_path), Mixed(tmp_path / "replica", optimizer="sgd").eval()
    subscriber = td.Subscriber(tmp_path / "checkpoints", replica)
    fill(run.bare)
    for _ in range(2):
        assert run.train().save().step == subscriber.poll()
        assert_same(answers(replica), answers(run.bare))
