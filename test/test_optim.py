"""LazyAdamW, beside AdamW."""

import copy

import pytest
import torch
from torch import nn, optim

import torchdelta as td
from test.support.models import Towers, assert_same, ddp, make_batch, snapshot, train_step
from test.support.ranks import logged, run_ranks
from test.support.runs import Run
from torchdelta.storage.log import VersionLog

SETTINGS = {"lr": 0.05, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.1}


def lazy(model):
    return [td.LazyAdamW(model, **SETTINGS)]


def every_row(seed, rows=6):
    ids = torch.arange(rows)
    return make_batch(seed, rows, rows) | {"user": ids, "item": ids.flip(0)[:, None]}


def groups(model):
    return [{"params": model.tables(), "lr": 0.2}, {"params": model.head.parameters(), "eps": 0.1}]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("grouped", [False, True])
def test_with_every_row_in_every_batch_it_has_adamws_bits(sparse, grouped):
    ours, theirs = Towers(6, sparse=sparse, norm=True), Towers(6, sparse=False, norm=True)
    theirs.load_state_dict(ours.state_dict())
    optimizers = {
        ours: td.LazyAdamW(ours, groups(ours) if grouped else None),
        theirs: optim.AdamW(groups(theirs) if grouped else theirs.parameters()),
    }
    for model, optimizer in optimizers.items():
        scheduler = optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        for seed in range(9):
            train_step(model, optimizer, every_row(seed))
            scheduler.step()
    assert_same(ours.state_dict(), theirs.state_dict())
    assert_same(*(each.state_dict()["state"] for each in optimizers.values()))


@pytest.mark.parametrize("sparse", [False, True])
def test_idle_rows_stand_still_and_the_others_get_adamws_update(sparse):
    model = Towers(50, sparse=sparse)
    (optimizer,), weight = lazy(model), model.users.weight
    train_step(model, optimizer, make_batch(0, 30, 50))
    reference = Towers(50, sparse=False)
    reference.load_state_dict(model.state_dict())
    adamw = optim.AdamW(reference.parameters())
    adamw.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    before, batch = copy.deepcopy((weight, optimizer.state[weight])), make_batch(1, 8, 50)
    train_step(model, optimizer, batch), train_step(reference, adamw, batch)
    is_idle = ~torch.isin(torch.arange(50), batch["user"])
    assert_same(weight[is_idle], before[0][is_idle])
    assert_same(optimizer.state[weight]["exp_avg"][is_idle], before[1]["exp_avg"][is_idle])
    torch.testing.assert_close(weight[~is_idle], reference.users.weight[~is_idle])
    assert not torch.equal(weight[is_idle], reference.users.weight[is_idle])


def scaled_and_clipped(rank, path, sparse):
    def rows_written(optimizers, path):
        torch.manual_seed(0)
        scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        run = Run(path, Towers(sparse=sparse), optimizers, extra={"scaler": scaler})
        model, (optimizer,) = ddp(run.model), run.optimizers
        for run.step in range(1, 6):
            optimizer.zero_grad()
            loss = model(make_batch(100 * rank + run.step)) * (torch.inf if run.step == 3 else 1)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_((run.model.head if sparse else model).parameters(), 0.1)
            scaler.step(optimizer), scaler.update()
            run.save()
        Run(path, Towers(sparse=sparse), optimizers).assert_restores(run.saved)
        assert all(tensor.isfinite().all() for tensor in run.model.parameters())
        return [manifest.rows_by_table() for manifest in VersionLog(path).manifests()]

    with logged() as messages:
        rows = rows_written(lazy, path / "lazy")
    assert rows == rows_written(lambda model: [optim.Adagrad(model.parameters())], path / "adagrad")
    assert max(rows[-1].values()) < 40 and not any("whole" in each for each in messages)


@pytest.mark.parametrize(("size", "sparse"), [(1, True), (2, False)])
def test_its_deltas_have_adagrads_rows_with_a_scaler_and_clipping(tmp_path, size, sparse):
    run_ranks(size, scaled_and_clipped, tmp_path, sparse)


def test_a_zch_tables_new_owner_has_no_moments_of_the_old(tmp_path):
    def build():
        return nn.Sequential(td.ZchEmbedding(2, 3, num_buckets=1))

    run = Run(tmp_path, build(), lazy)
    for run.step, ids in enumerate([[1, 2], [2], [3]]):
        run.optimizers[0].zero_grad()
        run.model(torch.tensor(ids)).sum().backward()
        run.optimizers[0].step()
        run.save()
    slots = run.model[0].slots_of(torch.tensor([2, 3]))
    means = run.optimizers[0].state[run.model[0].weight]["exp_avg"][slots, 0]
    assert means.tolist() == pytest.approx([0.36, 0.2])
    Run(tmp_path, build(), lazy).assert_restores(run.saved)


def test_a_copy_is_lazy_too_and_a_closure_is_run():
    model, optimizer = copy.deepcopy((original := Towers(sparse=False), *lazy(original)))
    before = snapshot(model)[0]["users.weight"]
    loss = optimizer.step(lambda: (loss := model(make_batch(0)), loss.backward())[0])
    assert loss > 0 and (model.users.weight != before).any(dim=1).sum() == 8


@pytest.mark.parametrize(
    "options", [{"lr": -1}, {"betas": (0.9, 1)}, {"betas": (0.9,)}, {"weight_decay": float("nan")}]
)
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        td.LazyAdamW(Towers(), **options)
    with pytest.raises(TypeError, match="takes the model itself"):
        td.LazyAdamW(Towers().parameters())
