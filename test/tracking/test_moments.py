"""The modes that follow an optimizer's state. `test/torchrec` sets them beside TorchRec's."""

import pytest
import torch
from torch import nn

import torchdelta as td

Mode = td.TrackingMode
BATCHES = [[1, 2], [2, 3], [3, 5, 3]]


def train(table, optimizer, ids):
    table(torch.tensor(ids)).square().sum().backward()
    if optimizer:
        optimizer.step(), optimizer.zero_grad()


def expected(mode, history):
    """`history` has all rows' moments before each batch but the first, and after the last."""
    if mode is not Mode.MOMENTUM_LAST:
        return (history[2] - history[0])[[2, 3, 5]].squeeze(1)
    return torch.stack([history[0][2], history[1][3], history[1][5]]).norm(dim=1)


def assert_follows(mode, table, optimizer, moments, kind=td.DeltaTracker):
    tracker, history = kind(table, optimizer, mode=mode), []
    for number, ids in enumerate(BATCHES):
        train(table, optimizer, ids)
        history.append(moments().clone())
        if not number:
            tracker.clear()
    for _ in range(2):
        ((ids, states),) = tracker.get_unique().values()
        assert ids.tolist() == [2, 3, 5] and states.abs().sum() > 0
        torch.testing.assert_close(states, expected(mode, history))
        tracker.abort(tracker.take("default"))


@pytest.mark.parametrize("mode", [Mode.MOMENTUM_LAST, Mode.MOMENTUM_DIFF])
@pytest.mark.parametrize(
    ("build", "key"),
    [(torch.optim.Adagrad, "sum"), (torch.optim.SparseAdam, "exp_avg"), (td.LazyAdamW, "exp_avg")],
)
def test_a_plain_table(mode, build, key):
    table = nn.Embedding(8, 3, sparse=True)
    optimizer = build(table if build is td.LazyAdamW else table.parameters())
    assert_follows(mode, table, optimizer, lambda: optimizer.state[table.weight][key])


@pytest.mark.parametrize("mode", [Mode.MOMENTUM_LAST, Mode.MOMENTUM_DIFF, Mode.ROWWISE_ADAGRAD])
def test_keyed_tables_by_raw_id(tmp_path, mode):
    every = torch.arange(8)
    zch, kv = td.ZchEmbedding(64, 3), td.KVEmbedding(tmp_path / "db", 3)
    optimizer = torch.optim.Adagrad(zch.parameters())

    def of_zch():
        slots = zch.slots_of(every)
        return optimizer.state[zch.weight]["sum"][slots] * (slots >= 0)[:, None]

    def of_kv():
        ids, records = kv.find_records(every)
        return torch.zeros(8, 1).index_copy(0, ids, records[:, 3:])

    assert_follows(mode, zch, optimizer, of_zch, td.RawIdTracker)
    assert_follows(mode, kv, None, of_kv)


@pytest.mark.parametrize(
    ("mode", "build"),
    [(Mode.MOMENTUM_DIFF, torch.optim.SGD), (Mode.ROWWISE_ADAGRAD, torch.optim.SparseAdam)],
)
def test_a_table_without_that_state_has_only_ids(mode, build):
    table = nn.Embedding(8, 3, sparse=True)
    tracker = td.DeltaTracker(table, optimizer := build(table.parameters()), mode=mode)
    train(table, optimizer, [4])
    ((ids, states),) = tracker.get_unique().values()
    assert ids.tolist() == [4] and states is None


def test_a_state_that_begins_with_the_first_step_began_at_zero():
    table = nn.Embedding(8, 3, sparse=True)
    optimizer = torch.optim.SparseAdam(table.parameters())
    tracker = td.DeltaTracker(table, optimizer, mode=Mode.MOMENTUM_DIFF)
    train(table, optimizer, [4]), train(table, optimizer, [1, 4])
    ((_, states),) = tracker.get_unique().values()
    torch.testing.assert_close(states, optimizer.state[table.weight]["exp_avg"][[1, 4]])
