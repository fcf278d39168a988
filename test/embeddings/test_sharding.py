import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn, tensor
from torch.nn.parallel import DistributedDataParallel

from test.support.ranks import run_ranks
from torchdelta import (
    KVEmbedding,
    KVEmbeddingBag,
    KVTensor,
    ZchEmbedding,
    ZchEmbeddingBag,
    ZchEmbeddingCollection,
    shard,
)
from torchdelta.embeddings.sharding import Sharder
from torchdelta.errors import TorchDeltaError

ALL_IDS = torch.arange(-150, 150)
STEPS, BATCH = 24, 12


class Model(nn.Module):
    def __init__(self, path):
        super().__init__()
        users = ZchEmbedding(101, 4, num_buckets=5)
        tags = ZchEmbeddingBag(53, 4, eviction="lfu")  # One bucket: most ranks own nothing.
        self.zch = ZchEmbeddingCollection({"users": users, "tags": tags})
        self.items = KVEmbedding(path / "items", 4, cache_rows=7, lr=0.1)
        self.words = KVEmbeddingBag(path / "words", 4, optimizer="sgd", lr=0.1)
        self.head = nn.Linear(4, 1)

    def forward(self, ids):
        found = self.zch({"users": ids[:, 0], "tags": ids})
        items = self.items(ids[:, 0]) * self.items(ids[:, 1]) + self.words(ids)
        return self.head(found["users"] + found["tags"] + items)


def train(rank, path):
    size = dist.get_world_size() if dist.is_initialized() else 1
    model = shard(Model(path))
    wrapped = DistributedDataParallel(model) if size > 1 else model
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.1)
    for step, batch in enumerate(torch.randint(-150, 150, (STEPS, BATCH, 2))):
        own = batch.tensor_split(size)[rank] if step % 4 else batch[: BATCH * (rank == size - 1)]
        optimizer.zero_grad()
        ((wrapped(own) - 1).square().sum() * size / BATCH).backward()
        optimizer.step()
    tables = model.zch["users"], model.zch["tags"]
    stored = KVTensor(model.items.create_checkpoint()).ids()
    assert model.items.owns(stored).all()
    model.items.prefetch(ALL_IDS)
    return {
        "answers": model.eval()(ALL_IDS.view(-1, 2)).detach().numpy(),
        "offsets": [table.row_offset for table in tables],
        "owners": [table.owners.tolist() for table in tables],
        "scores": [table.scores.tolist() for table in tables],
        "clocks": [int(table.clock) for table in tables],
        "evictions": tables[0].stats()["evictions"],
        "stored": stored.tolist(),
    }


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return run_ranks(1, train, tmp_path_factory.mktemp("alone"))[0]


@pytest.mark.parametrize("size", [2, 3])
def test_sharded_training_matches_one_process_on_the_global_batch(alone, size, tmp_path):
    ranks = run_ranks(size, train, tmp_path)
    for rank in ranks:
        torch.testing.assert_close(rank["answers"], alone["answers"])
        assert rank["clocks"] == alone["clocks"]
    for table in 0, 1:
        for key in "owners", "scores":
            assert [entry for rank in ranks for entry in rank[key][table]] == alone[key][table]
        for rank in ranks:
            start, own = rank["offsets"][table], rank["owners"][table]
            assert own == alone["owners"][table][start : start + len(own)]
    assert sum(rank["evictions"] for rank in ranks) == alone["evictions"] > 0
    assert sorted(id_ for rank in ranks for id_ in rank["stored"]) == alone["stored"]
    names = sorted(path.name for path in (tmp_path / "items").iterdir())
    assert names == [f"shard-{rank}-of-{size}" for rank in range(size)]


def misuse(rank, path):
    def build():
        return nn.Sequential(ZchEmbedding(8, 2, num_buckets=2), nn.Linear(2, 1))

    for model in build(), nn.Sequential(KVEmbedding(path, 2), nn.Linear(2, 1)):
        with pytest.raises(TorchDeltaError, match=r"'0'.*td\.shard"):
            DistributedDataParallel(model)(tensor([1]))
    with pytest.raises(TorchDeltaError, match="very module that DDP wraps"):
        DistributedDataParallel(nn.Sequential(shard(build())))(tensor([1]))
    with pytest.raises(ValueError, match="before DDP"):
        shard(DistributedDataParallel(build()))
    with pytest.raises(ValueError, match="rank 1 built other keyed tables"):
        shard(ZchEmbedding(8, 2, seed=rank))
    assert not shard(build(), sharders=[Sharder(KVEmbedding)])[0].is_sharded

    model = build()
    early = torch.optim.Adagrad(model.parameters())
    shard(model)(tensor([1])).sum().backward()
    with pytest.raises(TorchDeltaError, match="before the optimizer"):
        early.step()
    with pytest.raises(TorchDeltaError, match="another mode"):
        model.train(rank == 0)(tensor([1]))

    table = shard(ZchEmbedding(8, 2, num_buckets=2))
    before, mine = copy.deepcopy(table.state_dict()), ALL_IDS[table.owns(ALL_IDS)]
    with pytest.raises(TorchDeltaError, match=("rank 1 failed.*" * (rank == 0)) + "room for 4"):
        table(mine[: 5 if rank else 1])
    torch.testing.assert_close(table.state_dict(), before)
    assert copy.deepcopy(table)(mine[:4]).shape == (4, 2)

    first, second = shard(KVEmbedding(path, 2)), KVEmbedding(path, 2)
    if rank == 0:
        first.close()
    with pytest.raises(TorchDeltaError, match="locked"):
        shard(second)
    assert not second.is_sharded


def test_misuse_raises_on_every_rank(tmp_path):
    run_ranks(2, misuse, tmp_path)


def compiled_inside_ddp(rank):
    model = shard(nn.Sequential(ZchEmbedding(9, 2, num_buckets=2), nn.Linear(2, 1)))
    DistributedDataParallel(torch.compile(model, backend="eager"))(tensor([rank])).backward()
    return model[0].stats()["occupancy"]


def test_a_sharded_model_may_be_compiled():
    assert sum(run_ranks(2, compiled_inside_ddp)) == 2


def in_a_subgroup(rank):
    group, whole = dist.new_group([1, 2]), ZchEmbedding(21, 2, num_buckets=3)
    whole(ALL_IDS[:9])
    if rank == 0:
        with pytest.raises(ValueError, match="not in `group`"):
            shard(whole, group)
        return
    loaded = shard(ZchEmbedding(21, 2, num_buckets=3), group)
    loaded.load_state_dict(whole.state_dict())
    for table in loaded, shard(copy.deepcopy(whole), group):
        assert len(table.weight) < table.num_embeddings
        assert torch.equal(table.eval()(ALL_IDS), whole.eval()(ALL_IDS))


def test_a_subgroup_takes_its_share_of_a_whole_table():
    run_ranks(3, in_a_subgroup)
