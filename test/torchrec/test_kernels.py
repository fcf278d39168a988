"""What a kernel does on a GPU, as far as its CPU build can show."""

from unittest import mock

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    SplitTableBatchedEmbeddingBagsCodegen as Operator,
)
from torchrec import EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

import torchdelta as td
from test.support.models import assert_same
from test.support.ranks import run_ranks
from test.support.writes import scans
from test.torchrec.models import FEATURES, KEYS, WIDTH, Ranker, Setup, train_step
from torchdelta import devices
from torchdelta.torchrec import kernels


def build(sharding):
    if sharding:
        return Setup(*sharding).build()
    torch.manual_seed(0)
    configs = [
        EmbeddingBagConfig(1001, WIDTH, name=name, feature_names=features)
        for name, features in FEATURES.items()
    ]
    tables = FusedEmbeddingBagCollection(configs, torch.optim.Adagrad, {"lr": 0.1})
    model = Ranker(tables, is_bag=True, is_mapped=False)
    return model, torch.optim.SGD(model.head.parameters(), lr=0.1)


def marks(rank, sharding):
    found, setup = [], Setup()
    for is_on_device in (False, True):
        model, optimizer = build(sharding)
        tracker = td.DeltaTracker(model, optimizer, audit=True)
        lengths = torch.tensor([0, 3, 1, 0, 2, 0, 0, 1, 1, 1, 3, 0], dtype=torch.int32)
        with (
            mock.patch.object(devices, "is_on_device", return_value=is_on_device),
            mock.patch.object(kernels, "rows_hit", wraps=kernels.rows_hit) as on_host,
        ):
            for batch in setup.batches(3, rank):
                batch.ids.values()[0] = 5000
                batch.ids = KeyedJaggedTensor(KEYS, batch.ids.values(), lengths=lengths)
                train_step(model, optimizer, batch)
        assert any(len(call.args[0]) for call in on_host.mock_calls) != is_on_device
        found.append(dict(tracker.take("default").ids))
    assert_same(*found)
    assert sum(map(len, found[0].values())) > 10


@pytest.mark.parametrize(("sharding", "ranks"), [(None, 1), (("row", "columns"), 2)])
def test_marking_with_no_wait_finds_the_same_rows(sharding, ranks):
    run_ranks(ranks, marks, sharding)


def forward_with_write_access(_, path):
    forward = Operator.forward

    def as_on_cuda(operator, *args, **options):
        operator.weights_host.data_ptr()
        return forward(operator, *args, **options)

    with (
        mock.patch.object(devices, "is_on_device", return_value=True),
        mock.patch.object(Operator, "forward", as_on_cuda),
        scans() as scanned,
    ):
        model, optimizer = build(("table",))
        checkpoints = td.DeltaCheckpointing(path, td.DeltaTracker(model, optimizer), every=1)
        for step in range(4):
            train_step(model, optimizer, Setup().batch(step))
            checkpoints.save(step)
        checkpoints.wait()
    assert not scanned and checkpoints.stats()["rows"] <= 12


def test_a_lookup_that_asks_for_write_access_costs_no_scan(tmp_path):
    run_ranks(1, forward_with_write_access, tmp_path)


class Cache:
    """As fbgemm's: row 0's newest value is here, and reaches its table only in a flush."""

    def __init__(self):
        self.value = None

    def flush(self, operator):
        if self.value is not None:
            operator.split_embedding_weights()[0].data[0] = self.value

    def reset(self, operator):
        self.value = None


def cached(_, path, sharding):
    cache, (model, optimizer) = Cache(), build(sharding)
    with (
        mock.patch.object(kernels, "has_cache", return_value=True),
        mock.patch.object(Operator, "flush", lambda operator: cache.flush(operator)),
        mock.patch.object(Operator, "reset_cache_states", lambda operator: cache.reset(operator)),
    ):
        checkpoints = td.DeltaCheckpointing(path, td.DeltaTracker(model, optimizer), every=1)
        for step in (1, 2):
            batch = Setup().batch(step)
            batch.ids.values().zero_()
            train_step(model, optimizer, batch)
            cache.value = float(step)
            checkpoints.save(step)
        checkpoints.restore(step=1)
        assert cache.value is None
    for step in (1, 2):
        rows = [value[0] for value in td.load_state_dict(path, step).values() if len(value) == 1001]
        assert any(row.eq(step).all() for row in rows)


@pytest.mark.parametrize("sharding", [None, ("table",)])
def test_a_cache_is_flushed_before_a_capture_and_purged_after_a_restore(tmp_path, sharding):
    run_ranks(1, cached, tmp_path, sharding)
