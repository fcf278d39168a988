"""Tables that gain rows, and models that gain or lose parts."""

from functools import partial

import pytest
import torch
from torch import nn

import torchdelta as td
from test.support.logs import files_of, kinds
from test.support.models import ROWS, Towers, assert_same, ddp, grow, make_batch, train_step
from test.support.ranks import logged, run_ranks
from test.support.runs import Publishing, Run
from torchdelta.config import CONFIG
from torchdelta.storage.log import VersionLog

OPTIMIZERS = {
    "Adagrad": partial(torch.optim.Adagrad, initial_accumulator_value=0.5),
    "Adam": torch.optim.Adam,
    "SGD": partial(torch.optim.SGD, momentum=0.9),
    "LazyAdamW": td.LazyAdamW,
}


def run_of(path, kind, rows=ROWS, change=lambda model: None):
    change(model := Towers(rows, sparse=False))
    build = OPTIMIZERS[kind]
    return Run(path, model, lambda m: [build(m if kind == "LazyAdamW" else m.parameters())])


def by_name(run):
    """Each parameter, and its optimizer's tensors."""
    states = (each.state for each in run.optimizers)
    states = {key: value for state in states for key, value in state.items()}
    return {
        name: {"value": each.detach().clone()}
        | {key: value.clone() for key, value in states.get(each, {}).items()}
        for name, each in run.model.named_parameters()
    }


def assert_grown(found, stored, built):
    for name, tensors in stored.items():
        for key, then in tensors.items():
            now = found[name][key]
            assert_same(now[: len(then)] if then.dim() else now, then, f"{name} {key}")
            if now.shape != then.shape:
                new = built[name].get(key, torch.zeros_like(now))
                assert_same(now[len(then) :], new[len(then) :], f"new rows of {name} {key}")


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_grown_table_keeps_its_rows_and_their_optimizer_state(tmp_path, kind):
    old, new = run_of(tmp_path, kind).train_and_save(3), run_of(tmp_path, kind, ROWS + 100)
    built = by_name(new)
    with pytest.raises(td.CheckpointError, match="pass `strict=False`"):
        new.restore()
    assert_same(by_name(new), built)
    with logged() as warnings:
        assert new.restore(strict=False).step == 3
    assert "users.weight has 100 new rows" in warnings[0]
    assert_grown(by_name(new), by_name(old), built)
    new.train_and_save(2, rows=ROWS + 100)
    run_of(tmp_path, kind, ROWS + 100).assert_restores(new.saved)
    run_of(tmp_path, kind).assert_restores(old.saved)


def with_days(model):
    """Ahead of the others, so that every parameter has another place in the optimizer."""
    model._modules = {"days": nn.Embedding(7, 2), **model._modules}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_new_table_stays_as_it_was_built_and_may_go_again(tmp_path, kind):
    old, new = run_of(tmp_path, kind), run_of(tmp_path, kind, change=with_days)
    old.optimizers[0].param_groups[0]["lr"] = 0.25
    old.train_and_save(2)
    expected = by_name(new) | by_name(old)
    with logged() as warnings:
        new.restore(strict=False)
    assert "the version lacks days.weight" in warnings[0]
    assert_same(by_name(new), expected)
    assert new.optimizers[0].param_groups[0]["lr"] == 0.25
    new.train_and_save(1)
    last = run_of(tmp_path, kind).restore(strict=False)
    assert_same(by_name(last), {k: v for k, v in by_name(new).items() if k != "days.weight"})


def test_what_fits_restores_as_it_does_when_strict(tmp_path):
    old = Run(tmp_path).train_and_save(2)
    with logged() as warnings:
        new = Run(tmp_path).restore(strict=False)
    assert_same(new.state(), old.saved[2])
    new.train_and_save(1)
    assert not warnings and kinds(tmp_path) == ["base", "delta", "delta"]


def test_a_new_extra_and_a_wider_layer_stay_as_they_were_built(tmp_path):
    old, model = Run(tmp_path).train_and_save(2), Towers()
    model.head[2] = nn.Linear(16, 1, dtype=torch.float64)
    new = Run(tmp_path, model, extra={"average": nn.Linear(1, 1)})
    expected = by_name(new) | {k: v for k, v in by_name(old).items() if "head" not in k}
    with logged() as warnings:
        new.restore(strict=False)
    assert_same(by_name(new), expected)
    assert "head.2.weight" in warnings[0] and "extra['average']" in warnings[0]


@pytest.mark.parametrize(
    "model", [partial(Towers, ROWS - 1), partial(Towers, ROWS + 1, 9), partial(nn.Linear, 1, 1)]
)
def test_fewer_rows_another_width_and_another_model_are_refused(tmp_path, model):
    Run(tmp_path).train_and_save(1)
    before = (new := Run(tmp_path, model())).state()
    with pytest.raises(td.CheckpointError, match="does not fit"):
        new.restore(strict=False)
    assert_same(new.state(), before)


def under_ddp(rank, path, rows):
    run = Run(path, Towers(rows, sparse=False))
    model, built = ddp(run.model), by_name(run)
    step, restored = run.checkpoints.restore(strict=False) or 0, by_name(run)
    for step in (step + 1, step + 2):  # noqa: B020
        train_step(model, run.optimizers, make_batch(10 * step + rank, rows=rows))
        run.checkpoints.save(step)
    run.checkpoints.close()
    return built, restored, by_name(run)


def test_growth_along_with_another_number_of_ranks(tmp_path):
    (*_, stored), _ = run_ranks(2, under_ddp, tmp_path, ROWS)
    for built, restored, last in run_ranks(3, under_ddp, tmp_path, ROWS + 7):
        assert_grown(restored, stored, built)
        assert_same(td.load_state_dict(tmp_path)["users.weight"], last["users.weight"]["value"])


@pytest.mark.parametrize("is_new_module", [False, True])
def test_a_table_grows_within_a_run(tmp_path, is_new_module):
    run = Run(tmp_path).train_and_save(2)
    grow(run.model, run.optimizers, ROWS + 50, is_new_module=is_new_module)
    run.train_and_save(2, rows=ROWS + 50)
    assert td.list_versions(tmp_path)[-1].nbytes < td.list_versions(tmp_path)[0].nbytes / 5
    resumed = Run(tmp_path).restore()  # As the script builds it.
    assert resumed.model.users.num_embeddings == ROWS + 50
    for each in (run, resumed):
        each.train(2, rows=ROWS + 50)
    assert_same(resumed.state(), run.state())


def test_replicas_grow_in_place_and_shrink_for_a_rollback(tmp_path):
    run, model = Publishing(tmp_path).advance(2), Towers()
    subscriber, weight = td.Subscriber(tmp_path, model), model.users.weight
    subscriber.poll()
    grow(run.model, run.optimizers, ROWS + 50)
    run.advance(2, rows=ROWS + 50)
    for each in (subscriber, td.Subscriber(tmp_path, Towers())):
        each.poll()
        run.assert_served(each)
    assert model.users.weight is weight and model.users.num_embeddings == ROWS + 50
    td.pin(tmp_path, "serving", 1)
    subscriber.poll()
    run.assert_served(subscriber, 1)


def test_a_replica_serves_one_tower_and_reads_only_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(CONFIG, "file_bytes", ROWS * 8)
    run, tower = Publishing(tmp_path).advance(3), nn.Module()
    tower.users = nn.Embedding(ROWS, 8)
    with pytest.raises(td.CheckpointError, match="pass `strict=False`"):
        td.Subscriber(tmp_path, tower).poll()
    files = files_of(tmp_path, VersionLog(tmp_path).manifest(1))
    others = [f for f in files if {each.tensor for each in f.chunks} == {"model/items.weight"}]
    (tmp_path / others[0].path).unlink()
    subscriber = td.Subscriber(tmp_path, tower, strict=False)
    for _ in range(2):
        assert (subscriber.poll(), subscriber.error) == (run.step, None)
        assert_same(tower.users.weight.data, run.published[run.step]["users.weight"])
        run.advance()
    with pytest.raises(td.CheckpointError, match="no name is the same"):
        td.Subscriber(tmp_path, nn.Embedding(ROWS, 8), strict=False).poll()
