"""Keyed tables under loss scaling, validation, activation checkpointing and an early crash."""

import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.amp import GradScaler
from torch.utils.checkpoint import checkpoint

import torchdelta as td
from test.support.keyed import records_of
from test.support.models import assert_same, snapshot
from test.support.ranks import KILLED, die, run_ranks

IDS = torch.arange(8)


def kv(path, **options):
    return td.KVEmbedding(path, 4, cache_rows=4, optimizer="adam", lr=0.1, **options)


def trained(path, scaler, overflow_at=None, left_out=None):
    table, scale = kv(path), nn.Parameter(torch.ones(1))
    table.scaler, optimizer = scaler, torch.optim.SGD([scale], lr=0.1)
    for step in (each for each in range(6) if each != left_out):
        optimizer.zero_grad()
        loss = (table(IDS + step) * scale).square().sum() * (1e38 if step == overflow_at else 1)
        scaler.scale(loss).backward()
        scaler.step(optimizer), scaler.update()
    return records_of(table)


def test_a_scale_is_divided_out_and_an_overflow_changes_no_row(tmp_path):
    expected = trained(tmp_path / "plain", GradScaler("cpu", enabled=False), left_out=3)
    scaler = GradScaler("cpu", growth_interval=2)
    assert_same(trained(tmp_path / "scaled", scaler, overflow_at=3), expected)
    assert scaler.get_scale() == 2**17


def untold(_, path):
    table, scaler = kv(path / "first"), GradScaler("cpu")
    before = table(IDS).detach()
    for _ in range(2):
        with pytest.raises(td.TorchDeltaError, match=r"table\.scaler = scaler"):
            scaler.scale(table(IDS).sum()).backward()
    assert_same(table(IDS).detach(), before)
    table.scaler = None
    table(IDS).sum().backward()
    assert not torch.equal(table(IDS), before)
    with pytest.raises(TypeError, match="GradScaler or None"):
        table.scaler = 1024
    gc.disable()
    scaler.itself, scaler = scaler, GradScaler("cpu", enabled=False)  # The first is garbage now.
    kv(path / "second")(IDS).sum().backward()


def test_a_table_that_is_not_told_of_a_scaler_refuses_to_update(tmp_path):
    run_ranks(1, untold, tmp_path)


def not_finite_in_one_place(rank, path):
    tables = td.shard(nn.ModuleList([kv(path / "first"), kv(path / "second")]))
    loss = tables[0](IDS).sum() + (tables[1](IDS[:1]) * (torch.nan if rank == 0 else 1)).sum()
    before = [records_of(table) for table in tables]
    loss.backward()
    assert_same([records_of(table) for table in tables], before)
    tables[0](IDS).sum().backward()
    assert not torch.equal(records_of(tables[0])[1], before[0][1])


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_gradient_that_is_not_finite_stops_every_table_on_every_rank(tmp_path, ranks):
    run_ranks(ranks, not_finite_in_one_place, tmp_path)


class Both(nn.Module):
    """Each table is looked up in two segments, and once between them."""

    def __init__(self, path):
        super().__init__()
        torch.manual_seed(0)
        self.zch = td.ZchEmbeddingCollection({"a": td.ZchEmbedding(32, 4, eviction="lfu")})
        self.kv, self.start = kv(path), nn.Parameter(torch.ones(4))
        self.kv.scaler = None

    def forward(self, ids, run=lambda segment, x: segment(x)):
        def segment(part):
            return lambda x: (x * self.zch({"a": part})["a"] + self.kv(part)).tanh().sum(0)

        x = run(segment(ids[:6]), self.start)
        x = segment(ids[4:8])(x)
        return run(lambda x: run(segment(ids[2:]), x), x).sum()

    def state(self):
        return snapshot(self), records_of(self.kv)


def batches(rank=0):
    return torch.randint(60, (12, 10), generator=torch.Generator().manual_seed(rank))


def train(model, rank=0, after_step=lambda: None, **options):
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    for ids in batches(rank):
        optimizer.zero_grad()
        model(ids, **options).backward()
        optimizer.step()
        after_step()
    return model.state(), snapshot(optimizer)


def with_checkpoints(rank, path):
    plain = td.shard(Both(path / "plain"))
    expected = train(plain, rank)
    assert rank or plain.zch["a"].stats()["evictions"] > 10
    for is_reentrant in (True, False):

        def run(segment, x, is_reentrant=is_reentrant):
            return checkpoint(segment, x, use_reentrant=is_reentrant)

        model = td.shard(Both(path / str(is_reentrant)))

        @torch.no_grad()
        def validate(model=model, run=run):
            model(batches()[0] + 1000, run)

        found = train(model, rank, validate, run=run)
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-6, check_layout=False)


@pytest.mark.parametrize("ranks", [1, 2])
def test_activation_checkpoints_and_validation_leave_training_as_it_is(tmp_path, ranks):
    run_ranks(ranks, with_checkpoints, tmp_path)


def test_a_lookup_under_no_grad_reads_what_training_would_and_changes_nothing(tmp_path):
    model = Both(tmp_path)
    (before, _), ids = train(model), batches()[0] + 55
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            loss = model.zch({"a": ids})["a"].sum() + model.kv(ids).sum()
        assert_same(model.state(), before)
    assert loss == model.zch({"a": ids})["a"].sum() + model.kv(ids).sum()


def fill(table, value):
    own = IDS[table.owns(IDS)]
    table.write_records(own, torch.full((len(own), 4), value))


def run(_, path, kill_at=None, value=None, every=100):
    table = td.shard(kv(path / "db"))
    if value:
        fill(table, value)
    checkpoints = td.DeltaCheckpointing(path / "log", td.DeltaTracker(table), every=every)
    with td.FullSync(list(batches()[:6] % 12), hooks=[checkpoints]) as stage:
        checkpoints.restore(stage)
        for ids in stage:
            table(ids).square().sum().backward()
            if stage.step == kill_at:
                table.create_checkpoint(), checkpoints.wait()  # So that rows reach the disk.
                dist.barrier() if dist.is_initialized() else None
                die()
    return records_of(table)


def filled_beforehand(_, path):
    table = td.shard(kv(path / "db"))
    fill(table, 0.5)
    table.close()


@pytest.mark.parametrize(
    ("ranks", "is_filled", "values"),
    [
        (1, False, (None, None)),
        (1, True, (None, None)),
        (2, True, (None, None)),
        (1, False, (1.0, 2.0)),  # The script fills the table, and is changed before the second run.
    ],
)
def test_a_run_that_is_killed_before_its_first_checkpoint(tmp_path, ranks, is_filled, values):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    for path in (whole, killed) if is_filled else ():
        run_ranks(ranks, filled_beforehand, path)
    for kill_at in (4, 2):
        assert run_ranks(ranks, run, killed, kill_at, values[0]) == [KILLED] * ranks
    expected = run_ranks(ranks, run, whole, value=values[1])
    assert_same(run_ranks(ranks, run, killed, value=values[1]), expected)
    assert len(list((killed / "db").iterdir())) == ranks


def test_what_a_program_without_checkpoints_trains_is_not_taken_back(tmp_path):
    assert run_ranks(1, run, tmp_path, 4) == [KILLED]
    table = kv(tmp_path / "db")
    table.scaler = None
    table(IDS).sum().backward()
    expected = records_of(table)
    table.close()
    td.DeltaCheckpointing(tmp_path / "log", td.DeltaTracker(table := copy.deepcopy(table)), every=1)
    assert_same(records_of(table), expected)


def on_other_ranks(_, path):
    table = td.shard(kv(path / "db"))
    with pytest.raises(td.TorchDeltaError, match="rows of another world size"):
        table(IDS)
    table.clear()
    table(IDS)


def test_rows_of_another_world_size_are_not_passed_over_in_silence(tmp_path):
    assert run_ranks(1, run, tmp_path / "early", 4) == [KILLED]
    run_ranks(2, run, tmp_path / "early")  # That run began with no rows.
    filled_beforehand(0, tmp_path)
    run_ranks(2, on_other_ranks, tmp_path)


def test_what_was_trained_before_a_hook_is_built_is_not_taken_back(tmp_path):
    assert run_ranks(1, run, tmp_path, 4) == [KILLED]
    table = kv(tmp_path / "db")
    table.scaler = None
    table(IDS + 100).sum().backward()
    expected = records_of(table)
    td.DeltaCheckpointing(tmp_path / "log", td.DeltaTracker(table), every=1)
    assert_same(records_of(table), expected)


def test_a_scaler_backs_off_when_only_the_rows_gradient_overflows(tmp_path):
    table, bias = kv(tmp_path), nn.Parameter(torch.ones(1))
    table.scaler, optimizer = GradScaler("cpu"), torch.optim.SGD([bias])
    before = table(IDS).detach()
    for _ in range(4):
        table.scaler.scale(table(IDS).half().sum().float() + bias).backward()
        table.scaler.step(optimizer), table.scaler.update()
    assert table.scaler.get_scale() == 2**15 and not torch.equal(table(IDS), before)


def frozen_scaler(_, path):
    scaler = GradScaler("cpu")
    gc.freeze()
    with pytest.raises(td.TorchDeltaError, match=r"table\.scaler = scaler"):
        scaler.scale(kv(path)(IDS).sum()).backward()


def test_a_scaler_is_found_where_the_collector_does_not_look(tmp_path):
    run_ranks(1, frozen_scaler, tmp_path)
