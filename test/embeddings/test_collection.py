"""A collection looks up all of its tables, or none."""

import pytest
import torch

import torchdelta as td
from test.support.models import assert_same, snapshot
from test.support.ranks import run_ranks


def refused_batch(rank):
    sizes = {"first": 8, "full": 4, "last": 8}
    tables = {name: td.ZchEmbedding(size, 2, num_buckets=2) for name, size in sizes.items()}
    tables, changes = td.shard(td.ZchEmbeddingCollection(tables)), []
    few = torch.tensor([1, 2])
    tables(dict.fromkeys(sizes, few))
    before = snapshot(tables), tables.stats()
    tables.first.register_change_hook(changes.append)
    with pytest.raises(td.TorchDeltaError, match="has room for"):
        tables({"first": few + 10, "full": torch.arange(9 if rank == 0 else 0), "last": few + 10})
    assert_same((snapshot(tables), tables.stats()), before)
    assert not changes
    return tables({"first": few})["first"].tolist()


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_batch_that_one_table_refuses_changes_none(ranks):
    expected = td.ZchEmbedding(8, 2)(torch.tensor([1, 2])).tolist()
    assert run_ranks(ranks, refused_batch) == [expected] * ranks


def test_a_table_with_two_names_needs_room_for_both():
    table = td.ZchEmbedding(4, 2)
    tables = td.ZchEmbeddingCollection({"seen": table, "bought": table})
    with pytest.raises(td.TorchDeltaError, match="has room for"):
        tables({"seen": torch.tensor([1, 2, 3]), "bought": torch.tensor([4, 5])})
    assert table.stats()["occupancy"] == 0
    found = tables({"seen": torch.tensor([1, 2, 3]), "bought": torch.tensor([3, 4])})
    assert torch.equal(found["seen"][2], found["bought"][0]) and table.stats()["occupancy"] == 4


def test_a_forward_hook_may_replace_the_ids_also_when_compiled():
    tables = td.ZchEmbeddingCollection({"users": td.ZchEmbedding(4, 2)})
    tables.users.register_forward_pre_hook(lambda _, args: args[0] + 100)
    torch.compile(tables, backend="eager")({"users": torch.tensor([1])})
    assert tables.users.slots_of(torch.tensor([1, 101])).tolist() == [-1, 0]


class Shifted(td.ZchEmbeddingCollection):
    def forward(self, ids):
        return super().forward({name: values + 100 for name, values in ids.items()})


def test_a_subclass_runs_its_forward_once_also_when_compiled():
    tables = Shifted({"users": td.ZchEmbedding(4, 2)})
    torch.compile(tables, backend="eager")({"users": torch.tensor([1])})
    assert tables.users.slots_of(torch.tensor([101, 201])).tolist() == [0, -1]


def malformed_batches(rank):
    tables = {"users": td.ZchEmbedding(8, 2), "tags": td.ZchEmbeddingBag(8, 2)}
    tables, ids = td.shard(td.ZchEmbeddingCollection(tables)), torch.tensor([1, 2])
    before = snapshot(tables)
    empty, offsets = ids if rank else torch.tensor([]), torch.tensor([0 if rank else 1])
    for look_up, error, text in [
        (lambda: tables.users(empty), TypeError, "ids must be"),
        (lambda: tables.tags(ids, offsets), ValueError, "offsets must"),
        (lambda: tables({"users": ids, "tags": (ids, offsets)}), ValueError, "offsets must"),
    ]:
        expected = (td.TorchDeltaError, f"rank 0 failed.*{text}") if rank else (error, text)
        for training in True, False:
            tables.train(training)
            with pytest.raises(expected[0], match=expected[1]):
                look_up()
    assert_same(snapshot(tables), before)
    assert tables.train()({"users": ids, "tags": ids[None]})["users"].all()


@pytest.mark.parametrize("ranks", [1, 2])
def test_malformed_input_on_one_rank_raises_on_all_and_changes_nothing(ranks):
    run_ranks(ranks, malformed_batches)
