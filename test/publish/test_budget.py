"""Publishing only the rows that moved most."""

from unittest import mock

import pytest
import torch
from torch import nn

import torchdelta as td
from test.support.keyed import Mixed, MixedRun, answers, fill
from test.support.logs import kinds, steps
from test.support.models import ROWS, Towers, assert_same, ddp, make_batches, train_step
from test.support.ranks import run_ranks
from test.support.runs import Publishing
from torchdelta.storage.log import VersionLog


def rows_sent(path):
    return [each.rows_by_table() for each in VersionLog(path).manifests()][1:]


def assert_level(path, model):
    assert_same(td.load_state_dict(path), dict(model.state_dict()))


class Pushed:
    """A table whose rows are moved by given distances."""

    def __init__(self, path, budget=0.016):
        self.path, self.table = path, nn.Embedding(1000, 16, sparse=True)
        self.optimizer = torch.optim.SGD(self.table.parameters(), lr=1)
        tracker = td.DeltaTracker(self.table, self.optimizer)
        self.publisher = td.DeltaPublish(path, tracker, every=1, budget=budget)
        self.publisher.publish()

    def push(self, ids, distance):
        self.optimizer.zero_grad()
        (self.table(torch.tensor(ids)).sum() * distance).backward()
        self.optimizer.step()
        return self

    def stale(self):
        self.publisher.publish(), self.publisher.wait()
        differs = td.load_state_dict(self.path)["weight"] != self.table.weight
        return set(differs.any(1).nonzero().flatten().tolist())


def test_the_rows_that_moved_most_go_first_and_none_waits_for_ever(tmp_path):
    run, small, large = Pushed(tmp_path), range(20), range(100, 114)
    run.push(range(500, 520), 9).push(range(500, 520), -8.999).push(small, 0.01)
    for left in range(38, -1, -2):  # An eighth of the 16 rows go by their age.
        stale = run.push(large, 1).stale()
        assert stale.isdisjoint(large) and len(stale) in (left, left + 1, left + 2)
    assert not run.stale()


def test_rows_that_a_failed_write_had_are_sent_again(tmp_path):
    run = Pushed(tmp_path).push(range(14), 1).push(range(20, 60), 0.1)
    failing = mock.patch.object(VersionLog, "commit", side_effect=OSError("full"))
    with failing as commit, pytest.raises(td.CheckpointError):
        run.stale()
    assert commit.called and run.stale().isdisjoint(range(14))
    run.publisher.close()
    assert_level(tmp_path, run.table)


def test_a_publisher_that_is_used_again_after_its_close(tmp_path):
    run = Publishing(tmp_path, budget=0.01)
    for _ in range(2):
        run.advance(3, size=100).publisher.close()
        assert_level(tmp_path, run.model)


def budgeted(rank, path, closes):
    run = Publishing(path, budget=0.01)
    model, data = ddp(run.model), make_batches(6, rank, size=40)
    with td.FullSync(data, hooks=[run.publisher]) as batches:
        for batch in batches:
            train_step(model, run.optimizers, batch)
        if closes:
            run.publisher.close()
    *limited, last = rows_sent(path)
    assert limited == [{"users": ROWS // 100, "items": ROWS // 100}] * 5 and last["items"] > 100
    assert steps(path) == [1, 2, 3, 4, 5, 6, 6]
    assert_level(path, run.model)


@pytest.mark.parametrize(("ranks", "closes"), [(1, False), (2, False), (2, True)])
def test_a_delta_keeps_to_the_budget_and_closing_brings_replicas_level(tmp_path, ranks, closes):
    run_ranks(ranks, budgeted, tmp_path, closes)


def test_under_adamw_which_moves_every_row(tmp_path):
    def adamw(model):
        return [torch.optim.AdamW(model.parameters())]

    run = Publishing(tmp_path, Towers(sparse=False), adamw, budget=0.05).advance(8)
    assert [each["users"] for each in rows_sent(tmp_path)[-5:]] == [ROWS // 20] * 5
    run.publisher.close()
    assert_level(tmp_path, run.model)


def test_a_replica_that_follows_equals_one_that_starts_from_a_new_base(tmp_path):
    run, early = Publishing(tmp_path, budget=0.2), td.Subscriber(tmp_path, first := Towers())
    while "base" not in kinds(tmp_path)[1:]:
        assert run.advance(size=600).step < 40
        early.poll()
    assert_level(tmp_path, first)


def test_after_a_restart_no_row_of_the_lost_steps_lingers(tmp_path):
    Publishing(tmp_path, budget=0.01).advance(4, size=100)
    torch.manual_seed(0)
    assert_level(tmp_path, Publishing(tmp_path, budget=0.01).advance().model)


def test_the_last_version_must_pass_the_gate(tmp_path):
    run = Publishing(tmp_path, budget=0.01, gate=lambda _: run.model.users.weight.max() < 100)
    run.advance(3, size=100).model.users.weight.data[0] = 1000
    run.publisher.close()
    assert steps(tmp_path) == [1, 2, 3]


def test_a_budget_of_one_row_goes_by_distance_too(tmp_path):
    assert 77 not in Pushed(tmp_path, budget=0.001).push(range(9), 0.1).push([77], 9).stale()


def test_new_and_evicted_owners_always_go(tmp_path):
    run, replica = MixedRun(tmp_path), Mixed(tmp_path / "replica")
    run.publisher = td.DeltaPublish(path := tmp_path / "few", run.tracker, every=1, budget=0.001)
    subscriber, is_stale = td.Subscriber(path, replica), False
    fill(run.bare)
    for number in range(12):
        run.train(seed=-(number % 2)).publish(), subscriber.poll()  # Each batch comes twice.
        live, served = answers(run.bare), answers(replica)
        for name in live:
            assert_same(served[name].any(1), live[name].any(1), name)
        is_stale |= all(not served[name].equal(live[name]) for name in live)
    run.publisher.close(), subscriber.poll()
    assert is_stale
    assert_same(answers(replica), answers(run.bare))


@pytest.mark.parametrize("budget", [0, 1.5, -1, float("nan"), "0.1", True])
def test_a_budget_is_a_share(tmp_path, budget):
    with pytest.raises((ValueError, TypeError), match="`budget` must be"):
        Publishing(tmp_path, budget=budget)
