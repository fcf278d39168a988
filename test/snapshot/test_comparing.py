"""Rows that no tracker can name are found by their hashes."""

import threading

import pytest
import torch
from torch import nn, optim

import torchdelta as td
from test.support.models import ROWS, Towers, assert_same, ddp, make_batch, train_step
from test.support.ranks import logged, run_ranks
from test.support.runs import Publishing, Run
from test.support.streaming import FILE_BYTES, SlowCopy
from test.support.writes import scans
from torchdelta.config import CONFIG
from torchdelta.snapshot import comparing
from torchdelta.storage.log import VersionLog


def rows_of(path, name="model/users.weight"):
    return [manifest.tensors[name].rows for manifest in VersionLog(path).manifests()]


def with_optimizer(kind, **options):
    return lambda model: [kind(model.parameters(), **options)]


class Unknown(optim.SGD):
    pass


class Indexed(Towers):
    """Its users are a bare parameter."""

    def __init__(self):
        super().__init__(sparse=False)
        self.users = Lookup()


class Lookup(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(ROWS, 8))

    def forward(self, ids):
        return self.weight[ids]


def small_deltas(rank, path, build, kind):
    CONFIG.compared_bytes = 1000
    with logged() as messages:
        run = Run(path, build(), with_optimizer(kind))
        model, seen, expected = ddp(run.model), set(), []
        for run.step in range(1, 5):
            train_step(model, run.optimizers, make_batch(100 * rank + run.step))
            touched = set(run.model.users.weight.grad.any(dim=1).nonzero()[:, 0].tolist())
            seen |= touched
            expected.append(len(seen if kind is optim.Adam else touched))
            run.save()
    assert rows_of(path) == [ROWS, *expected[1:]] and not messages
    Run(path, build(), with_optimizer(kind)).assert_restores(run.saved)


def each_case(rank, path):
    dense = lambda: Towers(sparse=False)  # noqa: E731
    for number, case in enumerate(
        [(dense, optim.Adam), (dense, Unknown), (Indexed, optim.Adagrad)]
    ):
        small_deltas(rank, path / str(number), *case)


@pytest.mark.parametrize("size", [1, 2])
def test_only_the_rows_that_moved_are_written_and_nothing_is_warned_of(tmp_path, size):
    run_ranks(size, each_case, tmp_path)


def test_a_table_that_moves_all_over_is_rarely_compared_until_that_pays_again(tmp_path):
    run = Run(tmp_path, Towers(sparse=False), with_optimizer(optim.AdamW))
    with logged() as messages, scans() as made:
        run.train_and_save(20)
    assert set(rows_of(tmp_path)) == {ROWS} and len(made) == 2 * 8
    assert len(messages) == 2 and "written whole" in messages[0] and "td.LazyAdamW" in messages[0]
    run.optimizers[0].param_groups[0]["weight_decay"] = 0
    assert max(rows_of(run.train_and_save(16).path)[-3:]) < 300
    Run(tmp_path, Towers(sparse=False), with_optimizer(optim.AdamW)).assert_restores(run.saved)


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_under_adamw_a_replica_gets_only_the_rows_that_it_would_see_change(tmp_path, dtype):
    run = Publishing(tmp_path, Towers(sparse=False), with_optimizer(optim.AdamW), dtype=dtype)
    subscriber = td.Subscriber(tmp_path, replica := Towers())
    with logged() as messages:
        for _ in range(6):
            before = replica.users.weight.detach().clone()
            run.advance(), subscriber.poll()
            assert rows_of(tmp_path)[-1] == (replica.users.weight != before).any(dim=1).sum()
    assert max(rows_of(tmp_path)[1:]) < ROWS / 10 and not messages
    fresh = td.DeltaPublish(tmp_path / "fresh", run.tracker, every=1, dtype=dtype)
    fresh.publish()
    assert_same(replica.state_dict(), td.load_state_dict(tmp_path / "fresh"))


def test_a_publisher_reads_its_log_once_after_a_restart_and_behind_training(tmp_path, monkeypatch):
    Publishing(tmp_path, model := Towers(sparse=False), with_optimizer(optim.Adam)).advance(2)
    readers, real = [], comparing.read_block
    monkeypatch.setattr(
        comparing, "read_block", lambda *a: readers.append(threading.current_thread()) or real(*a)
    )
    run = Publishing(tmp_path, model, with_optimizer(optim.Adam)).advance(3)
    assert [thread.name for thread in readers] == ["torchdelta-write"] * 2
    assert max(rows_of(tmp_path)[1:]) <= 24
    assert_same(td.load_state_dict(tmp_path), run.published[3])


def test_the_rows_of_a_failed_write_are_not_taken_for_stored(tmp_path, monkeypatch):
    options = Towers(sparse=False), with_optimizer(Unknown)
    run = Run(tmp_path, *options).train_and_save(2)
    with monkeypatch.context() as patch, pytest.raises(td.CheckpointError):
        patch.setattr(VersionLog, "write", lambda *_: open("/"))  # noqa: SIM115
        run.train().save()
    del run.saved[3]
    run.train_and_save(2).assert_restores(run.saved)


def with_backbone():
    model = Towers()
    model.backbone = nn.Linear(40, 40).requires_grad_(False)
    return model


def trainable(model):
    return [optim.Adagrad([each for each in model.parameters() if each.requires_grad])]


@pytest.mark.parametrize("is_large", [False, True])
def test_a_frozen_parameter_is_written_once_and_again_where_it_is_edited(
    tmp_path, monkeypatch, is_large
):
    monkeypatch.setattr(CONFIG, "watched_bytes", 1000 if is_large else 1 << 30)
    run = Run(tmp_path, with_backbone(), trainable).train_and_save(1)
    with scans() as made:
        run.train_and_save(2)
    assert len(made) == (2 if is_large else 4)  # A large one's write flag spares the scan.
    run.model.backbone.weight.data[7] += 1
    run.train_and_save(2)
    assert rows_of(tmp_path, "model/backbone.weight") == [40, 0, 0, 1, 0]
    assert rows_of(tmp_path, "model/backbone.bias") == [40, 0, 0, 0, 0]
    Run(tmp_path, with_backbone(), trainable).assert_restores(run.saved)


def test_hashes_do_not_outlive_a_time_in_which_they_were_not_kept(tmp_path):
    run = Run(tmp_path, with_backbone(), trainable).train_and_save(2)
    weight = run.model.backbone.weight
    pretrained = weight.clone()
    weight.add_(1).requires_grad_()
    run.train_and_save(1)
    weight.requires_grad_(False).copy_(pretrained)
    Run(tmp_path, with_backbone(), trainable).assert_restores(run.train_and_save(1).saved)


def test_a_change_that_is_undone_beside_a_copy_gets_into_no_base(tmp_path, monkeypatch):
    monkeypatch.setattr(CONFIG, "file_bytes", FILE_BYTES)
    run = Run(tmp_path, with_backbone(), trainable)
    with SlowCopy(monkeypatch) as copy:
        for _ in range(14):
            run.train_and_save(1, size=120).model.backbone.weight.neg_()
            copy.allow(20)
            run.model.backbone.weight.neg_()
    run.checkpoints.close()
    assert any(manifest.base_parts for manifest in VersionLog(tmp_path).manifests())
    Run(tmp_path, with_backbone(), trainable).assert_restores(run.saved)
