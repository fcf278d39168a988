import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn, optim, tensor
from torch.nn import functional

from test.support.models import assert_same_numbers
from torchdelta import ZchEmbedding, ZchEmbeddingBag, ZchEmbeddingCollection
from torchdelta.errors import Misfit, TorchDeltaError

OPTIMIZERS = {
    "adagrad": lambda table: optim.Adagrad(table.parameters(), initial_accumulator_value=0.5),
    "momentum": lambda table: optim.SGD(table.parameters(), lr=0.1, momentum=0.9),
    "sparse_adam": lambda table: optim.SparseAdam(table.parameters()),
}


def step(table, optimizer, ids):
    optimizer.zero_grad()
    table(torch.as_tensor(ids)).square().sum().backward()
    optimizer.step()


def live(table):
    return sorted(table.owners[table.scores > 0].tolist())


def test_a_row_starts_from_its_id_and_the_seed_alone():
    generator = torch.get_rng_state()
    alone = ZchEmbedding(8, 5)(tensor([42]))[0]
    assert_same_numbers(ZchEmbedding(5000, 5)(torch.arange(100))[42], alone)
    assert not torch.equal(ZchEmbedding(8, 5, seed=1)(tensor([42]))[0], alone)
    assert 0.009 < ZchEmbedding(99, 5, init_range=0.01)(torch.arange(99)).abs().max() <= 0.01
    assert_same_numbers(torch.get_rng_state(), generator)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (2, 0), (2, 3, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_lookups_and_gradients_are_those_of_nn_embedding(shape, dtype):
    table, ids = ZchEmbedding(9, 4).to(dtype), torch.randint(-3, 3, shape, dtype=torch.int32)
    found = table(ids)
    plain = nn.Embedding.from_pretrained(table.weight.detach().clone(), freeze=False)
    expected = plain(table.slots_of(ids))
    assert_same_numbers(found, expected)
    (found.square().sum() + expected.square().sum()).backward()
    assert table.weight.grad.is_sparse
    torch.testing.assert_close(table.weight.grad.to_dense(), plain.weight.grad)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize(
    ("ids", "offsets", "closed"),
    [
        ([[5, -1], [5, 5]], None, False),
        ([7, 8, 7], [0, 0, 2, 3], False),
        ([7, 8, 7], [0, 1, 3], True),
        ([], [0, 0], False),
        ([], [], False),
    ],
)
def test_bags_are_those_of_nn_embedding_bag(mode, ids, offsets, closed):
    table = ZchEmbeddingBag(9, 4, mode=mode, include_last_offset=closed)
    ids, offsets = tensor(ids).long(), None if offsets is None else tensor(offsets).long()
    weights = torch.rand(ids.shape, requires_grad=True) if mode == "sum" else None
    found = table(ids, offsets, weights)
    plain = table.weight.detach().clone().requires_grad_()
    expected = functional.embedding_bag(
        table.slots_of(ids),
        plain,
        offsets,
        mode=mode,
        per_sample_weights=weights,
        include_last_offset=closed,
    )
    torch.testing.assert_close(found, expected)
    (found.square().sum() + expected.square().sum()).backward()
    torch.testing.assert_close(table.weight.grad.to_dense(), plain.grad)


@pytest.mark.parametrize(
    "arguments",
    [
        ([[1]],),
        (tensor([[1.0]]),),
        (tensor([1]),),
        (tensor([[1]]), tensor([0])),
        (tensor([1, 2]), tensor([1])),
        (tensor([1, 2]), tensor([0, 3])),
        (tensor([1, 2]), tensor([0]), torch.ones(3)),
    ],
)
def test_bad_input_changes_nothing(arguments):
    table = ZchEmbeddingBag(4, 2, mode="sum")
    with pytest.raises((TypeError, ValueError)):
        table(*arguments)
    assert not live(table) and table.clock == 0


@pytest.mark.parametrize(
    "options",
    [
        {"eviction": "fifo"},
        {"num_buckets": 5},
        {"seed": 0.5},
        {"mode": "median"},
        {"num_embeddings": 2**63},
        {"embedding_dim": 2**63},
    ],
)
def test_bad_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        ZchEmbeddingBag(**{"num_embeddings": 4, "embedding_dim": 2, **options})


@pytest.mark.parametrize(("eviction", "kept"), [("lru", [2, 3]), ("lfu", [1, 3])])
def test_eviction_and_its_counts(eviction, kept):
    table = ZchEmbedding(2, 2, eviction=eviction)
    for ids in [1, 1, 1], [2], [3]:
        table(tensor(ids))
    assert live(table) == kept
    assert table.stats() == {"capacity": 2, "occupancy": 2, "hits": 2, "misses": 3, "evictions": 1}


def test_eval_changes_nothing_from_any_thread():
    table = ZchEmbedding(64, 3)
    expected = torch.cat([table(torch.arange(40)).detach(), torch.zeros(40, 3)])
    before, counts = copy.deepcopy(table.eval().state_dict()), table.stats()
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(table, [torch.arange(80)] * 40):
            assert_same_numbers(found, expected)
    assert_same_numbers(table.state_dict(), before)
    assert table.stats() == counts


def test_a_row_is_protected_from_its_lookup_to_its_step():
    table = ZchEmbedding(1, 2)
    optimizer, rows = optim.SGD(table.parameters(), lr=1), table(tensor([1]))
    for proceed in rows.sum().backward, optimizer.step:
        with pytest.raises(TorchDeltaError, match="await an optimizer step"):
            table(tensor([2]))
        proceed()
    table(tensor([2])).sum().backward()
    optimizer.zero_grad()  # As when a scaler skips the step.
    table(tensor([3]))
    assert live(table) == [3]


def test_a_late_gradient_never_reaches_a_new_owner():
    table = ZchEmbedding(1, 2)
    rows = table(tensor([1]))
    optim.SGD(table.parameters(), lr=1).step()
    table(tensor([2]))
    rows.sum().backward()
    assert table.weight.grad._nnz() == 0


@pytest.mark.parametrize("closure", [False, True])
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_new_owner_inherits_nothing(kind, closure):
    results = []
    for earlier in 1, 2:
        table = ZchEmbedding(1, 4)
        optimizer = OPTIMIZERS[kind](table)
        step(table, optimizer, [earlier])
        optimizer.zero_grad()
        if closure:
            optimizer.step(lambda table=table: table(tensor([9])).sum().backward())
        else:
            step(table, optimizer, [9])
        results.append(table.weight)
    assert_same_numbers(*results)


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
@pytest.mark.parametrize("stop", [20, 21, 22])
def test_a_state_dict_resumes_exactly_inside_an_accumulation(eviction, stop):
    batches = torch.randint(200, (40, 6))

    def build():
        table = ZchEmbedding(61, 3, eviction=eviction, num_buckets=2)
        return table, OPTIMIZERS["adagrad"](table)

    def train(table, optimizer, numbers):
        for number in numbers:
            table(batches[number]).square().sum().backward()
            if number % 3 == 2:
                optimizer.step()
                optimizer.zero_grad()

    first, second = build(), build()
    train(*first, range(stop))
    train(*second, range(30, 35))  # Nothing of this may survive the load.
    for source, target in zip(first, second, strict=True):
        target.load_state_dict(copy.deepcopy(source.state_dict()))
    second[0].weight.grad = copy.deepcopy(first[0].weight.grad)
    for run in first, second:
        train(*run, range(stop, 40))
    assert_same_numbers(first[0].state_dict(), second[0].state_dict())
    assert_same_numbers(first[1].state_dict()["state"], second[1].state_dict()["state"])


def test_hooks_announce_every_write_first_and_a_replica_can_follow_them():
    table, replica = (ZchEmbedding(30, 2, num_buckets=2) for _ in range(2))
    optimizer, changes = OPTIMIZERS["adagrad"](table), []
    names = ["weight", *table.row_buffers()]
    handle = table.register_change_hook(lambda change: changes.append((change, live(table))))
    for ids in torch.randint(90, (30, 6)):
        earlier, versions = live(table), [getattr(table, name)._version for name in names]
        table(ids).sum().backward()
        change, seen = changes[0]
        assert seen == earlier and change.ids.tolist() == ids.unique().tolist()
        assert set(change.evicted_ids.tolist()) == set(earlier) - set(live(table))
        assert versions == [getattr(table, name)._version for name in names]
        optimizer.step()
        optimizer.zero_grad()
        while changes:
            for row in changes.pop()[0].slots.split(2):
                for name in names:
                    getattr(replica, name).data[row] = getattr(table, name).data[row]
                replica.rows_loaded(row)
        assert_same_numbers(
            [getattr(replica, n) for n in names], [getattr(table, n) for n in names]
        )
        assert_same_numbers(replica.slots_of(torch.arange(90)), table.slots_of(torch.arange(90)))
    assert optimizer.state[table.weight]["sum"]._version == 30
    handle.remove()
    table(tensor([1]))
    assert not changes


def test_loading_its_own_tensors_rebuilds_nothing(monkeypatch):
    table = ZchEmbedding(4, 2)
    monkeypatch.setattr(table, "rows_loaded", pytest.fail)
    table.load_state_dict(table.state_dict())


@pytest.mark.parametrize("options", [{"seed": 1}, {"num_buckets": 2}, {"eviction": "lfu"}])
def test_other_settings_are_refused_and_change_nothing(options):
    saved, table = ZchEmbedding(4, 2, **options), ZchEmbedding(4, 2)
    saved(tensor([1]))
    with pytest.raises(Misfit, match="was saved with"):
        table.load_state_dict(saved.state_dict())
    assert not live(table) and not table.weight.any()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_trains_alone_and_has_no_hooks(duplicate):
    table, changes = ZchEmbedding(2, 2), []
    table(tensor([1]))
    table.register_change_hook(lambda change: changes.append(change))
    other = duplicate(table)
    step(other, OPTIMIZERS["adagrad"](other), [1, 2])
    assert (live(table), live(other), changes) == ([1], [1, 2], [])
    assert not other.fresh.any()


def test_a_compiled_model_gives_the_same():
    model = nn.Sequential(ZchEmbedding(8, 2), nn.Linear(2, 1))
    compiled = torch.compile(copy.deepcopy(model), backend="eager")
    assert_same_numbers(compiled(tensor([5, 6])), model(tensor([5, 6])))


def test_a_collection_maps_dicts():
    tables = ZchEmbeddingCollection({"items": ZchEmbedding(4, 2), "tags": ZchEmbeddingBag(4, 3)})
    found = tables({"tags": (tensor([1, 2, 3]), tensor([0, 1])), "items": tensor([7])})
    assert {name: rows.shape for name, rows in found.items()} == {"items": (1, 2), "tags": (2, 3)}
    assert tables.stats()["tags"]["occupancy"] == 3
    assert tables.get_submodule("items") is tables["items"]
    with pytest.raises(ValueError, match="no table 'users'"):
        tables({"users": tensor([1])})
    with pytest.raises(ValueError, match="Rename table 'type'"):
        ZchEmbeddingCollection({"type": ZchEmbedding(4, 2)})
