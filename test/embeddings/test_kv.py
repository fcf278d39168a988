import copy
import gc
import json
import pickle
import shutil
import sys
import threading
from pathlib import Path

import pytest
import rocksdict
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import tensor

from test.support.models import assert_same_numbers
from test.support.ranks import KILLED, die, run_ranks
from torchdelta import (
    KVEmbedding,
    KVEmbeddingBag,
    KVTensor,
    RocksDBCheckpointHandle,
    ZchEmbedding,
    ZchEmbeddingBag,
)
from torchdelta.errors import TorchDeltaError

EDGES = [-(2**63), -1, 0, 256, 2**63 - 1]


def contents(table):
    return list(KVTensor(table.create_checkpoint()).chunks())


class RowwiseAdagrad:
    def __init__(self, parameters, lr):
        self.row, self.lr, self.total = parameters[0], lr, 0

    def step(self):
        self.total += self.row.grad.square().mean()
        self.row.data -= self.lr * self.row.grad / (self.total.sqrt() + 1e-10)


@pytest.mark.parametrize(
    ("name", "reference"),
    [("sgd", torch.optim.SGD), ("rowwise_adagrad", RowwiseAdagrad), ("adam", torch.optim.Adam)],
)
def test_fused_optimizers_match_a_reference_with_two_lookups_a_step(name, reference, tmp_path):
    table = KVEmbedding(tmp_path, 3, optimizer=name, lr=0.05, cache_rows=5)
    rows = [row.clone().requires_grad_() for row in ZchEmbedding(20, 3)(torch.arange(20)).detach()]
    optimizers = [reference([row], lr=0.05) for row in rows]
    for left, right in torch.randint(20, (30, 2, 6)):
        (table(left) * table(right) - 1).square().sum().backward()
        whole = torch.stack(rows)
        (whole[left] * whole[right] - 1).square().sum().backward()
        for id_ in {*left.tolist(), *right.tolist()}:
            optimizers[id_].step()
            rows[id_].grad = None
    torch.testing.assert_close(table.eval()(torch.arange(20)), torch.stack(rows))


@settings(max_examples=12)
@given(
    st.integers(1, 9),
    st.lists(st.lists(st.sampled_from(EDGES) | st.integers(0, 12), max_size=12), max_size=20),
)
def test_results_do_not_depend_on_the_cache(tmp_path_factory, cache_rows, batches):
    small, large = (
        KVEmbedding(tmp_path_factory.mktemp("kv"), 3, optimizer="adam", cache_rows=rows)
        for rows in (cache_rows, 100)
    )
    for ids in batches:
        found = [table(tensor(ids, dtype=torch.int64)) for table in (small, large)]
        small.prefetch(torch.randint(20, (6,)))
        assert_same_numbers(*found)
        torch.stack(found).square().sum().backward()
        assert len(small._cache) <= cache_rows
    assert_same_numbers(contents(small), contents(large))


def test_prefetching_from_a_thread_changes_nothing(tmp_path):
    tables = [KVEmbedding(tmp_path / name, 4, cache_rows=16) for name in "ab"]
    done = threading.Event()

    def warm():
        while not done.wait(0.0005):
            tables[0].prefetch(torch.arange(0, 200, 9))

    thread = threading.Thread(target=warm)
    thread.start()
    try:
        for ids in torch.randint(100, (60, 12)):
            for table in tables:
                table(ids).square().sum().backward()
    finally:
        done.set()
        thread.join()
    assert_same_numbers(*map(contents, tables))
    tables[0].close()
    tables[0].prefetch(tensor([1]))


def test_bags_pool_and_eval_allocates_nothing(tmp_path):
    table = KVEmbeddingBag(tmp_path, 3, mode="sum")
    bags = tensor([4, 5, 4]), tensor([0, 0, 2]), torch.rand(3)
    assert not table.eval()(*bags).any() and not contents(table)
    assert_same_numbers(table.train()(*bags), ZchEmbeddingBag(4, 3, mode="sum")(*bags))


def test_hooks_come_before_the_lookup_and_the_update(tmp_path):
    table, seen = KVEmbedding(tmp_path, 2), []
    table.register_change_hook(lambda change: seen.append((change, contents(table))))
    rows = table(tensor([3, 3, 1]))
    looked_up = contents(table)
    rows.sum().backward()
    assert [(c.ids.tolist(), c.slots, len(c.evicted_ids)) for c, _ in seen] == [
        ([1, 3], None, 0)
    ] * 2
    assert_same_numbers([state for _, state in seen], [[], looked_up])


def test_a_failed_backward_updates_nothing(tmp_path):
    table, other = KVEmbedding(tmp_path, 2, optimizer="sgd"), torch.ones(1, requires_grad=True)
    other.register_hook(lambda _: 1 / 0)
    loss = (other * 2).sum() + table(tensor([1])).sum()
    before = table.read_records(tensor([1]))
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    table(tensor([2])).sum().backward()
    assert_same_numbers(table.read_records(tensor([1])), before)


def test_records_and_the_state_dict_resume_exactly(tmp_path):
    first, second = (KVEmbedding(tmp_path / n, 3, optimizer="adam", cache_rows=4) for n in "ab")
    first.lr = 0.3
    first(torch.arange(10)).square().sum().backward()
    second(torch.arange(5, 30)).sum().backward()
    second.clear()
    second.half().load_state_dict(first.state_dict())
    for ids, records in KVTensor(first.create_checkpoint()).chunks(rows=3):
        assert_same_numbers(first.read_records(ids), records)
        second.write_records(ids, records)
    for table in first, second:
        table(torch.arange(7, 14)).square().sum().backward()
    assert_same_numbers(contents(second), contents(first))
    assert list(first.state_dict()) == ["learning_rate"] and first.record_width == 10


def test_embeddings_alone_may_be_written_and_bad_records_not(tmp_path):
    table = KVEmbedding(tmp_path, 2)
    table.write_records(tensor([7]), torch.ones(1, 2))
    for ids, records in ([7], torch.zeros(1, 4)), ([7, 7], torch.zeros(2, 2)):
        with pytest.raises(ValueError):
            table.write_records(tensor(ids), records)
    assert table.read_records(tensor([7])).tolist() == [[1, 1, 0]]
    with pytest.raises(TorchDeltaError, match="Id 8 has no row"):
        table.read_records(tensor([7, 8]))


def read_view(rank, view):
    return view[EDGES].tolist()


def test_a_view_is_frozen_and_outlives_its_table(tmp_path):
    table = KVEmbedding(tmp_path, 2, cache_rows=2)
    rows = table(tensor(EDGES))
    view = KVTensor(table.create_checkpoint())
    rows.sum().backward()
    table.clear()
    table.close()
    KVEmbedding(tmp_path, 2).close()
    assert run_ranks(1, read_view, view) == [rows.tolist()]
    assert view.ids().tolist() == EDGES and view.shape == (5, 2)
    assert_same_numbers(view[tensor([[0, 5]])], torch.stack([rows[2], torch.zeros(2)])[None])
    assert view[[]].shape == (0, 2) and view[5].shape == (2,)
    assert [len(ids) for ids, _ in view.chunks(rows=1)] == [1] * 5
    del view
    gc.collect()
    assert [path.name for path in tmp_path.iterdir()] == ["shard-0-of-1"]


def test_a_released_handle_is_an_error(tmp_path):
    table = KVEmbedding(tmp_path, 2)
    table(tensor(EDGES))
    with table.create_checkpoint() as handle:
        assert all(file.stat().st_nlink == 2 for file in handle.path.glob("*.sst"))
        borrowed = KVTensor(RocksDBCheckpointHandle(handle.path))
        chunks = KVTensor(handle).chunks(rows=1)
        next(chunks)
    for use in borrowed.ids, chunks.__next__, lambda: KVTensor(handle):
        with pytest.raises(TorchDeltaError, match="was released"):
            use()
    assert not handle.path.exists()


def test_a_damaged_file_does_not_end_a_scan_quietly(tmp_path):
    table = KVEmbedding(tmp_path, 16)
    table(torch.arange(2000))
    handle = table.create_checkpoint()
    with max(handle.path.glob("*.sst"), key=lambda file: file.stat().st_size).open("r+b") as file:
        file.seek(50_000)
        file.write(b"damage")
    with pytest.raises(TorchDeltaError, match="could not be read"):
        KVTensor(handle).ids()


def open_then_die(rank, locked, path):
    with pytest.raises(TorchDeltaError, match="locked by another table"):
        KVEmbedding(locked, 2)
    handle = KVEmbedding(path, 2).create_checkpoint()
    assert handle.path.exists()
    die()


def test_locks_hold_across_processes_and_a_kill_leaves_no_handle_for_good(tmp_path):
    table = KVEmbedding(tmp_path / "locked", 2)
    assert run_ranks(1, open_then_die, table.path, tmp_path / "killed") == [KILLED]
    assert len(list((tmp_path / "killed").iterdir())) == 2
    KVEmbedding(tmp_path / "killed", 2)
    assert len(list((tmp_path / "killed").iterdir())) == 1


def test_reopening(tmp_path):
    table = KVEmbedding(tmp_path, 2)
    rows = table(tensor(EDGES)).detach()
    table.register_change_hook(lambda change: pytest.fail("a copy has hooks"))
    copies = copy.deepcopy(table), pickle.loads(pickle.dumps(table))
    with pytest.raises(TorchDeltaError, match="locked by another table"):
        KVEmbedding(tmp_path, 2)
    table.close()
    with pytest.raises(TorchDeltaError, match="is closed"):
        table(tensor([1]))
    with pytest.raises(TorchDeltaError, match="embedding_dim=2, not 3"):
        KVEmbedding(tmp_path, 3)
    with pytest.raises(TorchDeltaError, match="optimizer='rowwise_adagrad', not 'sgd'"):
        KVEmbedding(tmp_path, 2, optimizer="sgd")
    for other in copies:
        assert_same_numbers(other.eval()(tensor(EDGES)), rows)
        other.train()(tensor([9]))
        other.close()
    KVEmbedding(tmp_path, 2)(tensor([10]))  # Never closed: it is written out when it is collected.
    assert KVEmbedding(tmp_path, 2).eval()(tensor([9, 10])).all()


def test_format_1_opens_and_a_newer_one_is_refused(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "samples/kv-1", tmp_path, dirs_exist_ok=True)
    table = KVEmbedding(tmp_path, 2)
    assert_same_numbers(contents(table), [(tensor(EDGES), torch.arange(15.0).view(5, 3))])
    table.close()
    database = rocksdict.Rdict(str(tmp_path / "shard-0-of-1"), rocksdict.Options(raw_mode=True))
    database[b"\x00"] = json.dumps({"format": 2}).encode()
    database.close()
    with pytest.raises(TorchDeltaError, match=r"format 2.*Upgrade"):
        KVEmbedding(tmp_path, 2)


def test_a_missing_rocksdict_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "rocksdict", None)
    with pytest.raises(ImportError, match=r"pip install 'torchdelta\[kv\]'"):
        KVEmbedding(tmp_path, 2)
