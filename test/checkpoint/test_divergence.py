"""A run whose weights turn NaN keeps its last finite checkpoint."""

import pytest
import torch

import torchdelta as td
from test.support.fuzzing import rewrite_manifest
from test.support.keyed import EVERY_ID, MixedRun, fill
from test.support.logs import steps
from test.support.models import Towers
from test.support.ranks import logged, run_ranks
from test.support.runs import Run

IDLE_ROW = 1999  # No batch has it, so only one delta does.


def poison_a_row(run):
    run.model.users.weight.data[IDLE_ROW] = torch.inf
    run.tracker.mark("users", [IDLE_ROW])


def poison_the_head(run):
    run.model.head[2].bias.data.fill_(torch.nan)


def finite_steps(cli, path):
    return [version["step"] for version in cli.json("ls", path) if version["finite"]]


@pytest.mark.parametrize("poison", [poison_a_row, poison_the_head])
def test_keep_spares_it_and_one_warning_names_it(tmp_path, cli, poison):
    run = Run(tmp_path, keep=2).train_and_save(3, size=200, rows=IDLE_ROW)
    poison(run)
    with logged() as messages:
        run.train_and_save(15, size=200, rows=IDLE_ROW)
    assert len(messages) == 1 and "Step 4 " in messages[0] and "`step=3`" in messages[0]
    assert finite_steps(cli, tmp_path)[-1] == 3 and 8 not in steps(tmp_path)
    lines = cli.text("ls", tmp_path).splitlines()
    notes = dict(zip(reversed(steps(tmp_path)), reversed(lines), strict=False))
    assert "last finite" in notes[3] and "NaN" in notes[18]
    cli.json("compact", tmp_path), cli.json("gc", tmp_path, "--keep", 1)
    other = Run(tmp_path, keep=2).restore().train_and_save(3, rows=IDLE_ROW)
    assert finite_steps(cli, tmp_path)[-1] == 3
    other.assert_restores({3: run.saved[3]})
    other.train_and_save(15, size=200)
    assert 3 not in steps(tmp_path) and "NaN" not in cli.text("ls", tmp_path)


def test_a_row_that_is_mended_makes_the_run_finite_again(tmp_path, cli):
    run = Run(tmp_path).train_and_save(1)
    poison_a_row(run)
    run.train_and_save(2)
    run.model.users.weight.data[IDLE_ROW] = 0
    run.tracker.mark("users", [IDLE_ROW])
    run.train_and_save(1)
    assert finite_steps(cli, tmp_path) == [1, 4]


def test_buffers_and_optimizer_state_do_not_count(tmp_path, cli):
    run = Run(tmp_path)
    run.model.register_buffer("mask", torch.tensor(-torch.inf))
    run.optimizers[0].state[run.model.users.weight]["sum"][IDLE_ROW] = torch.inf
    assert finite_steps(cli, run.train_and_save(2).path) == [1, 2]


def test_a_kv_row(tmp_path, cli):
    run = MixedRun(tmp_path)
    fill(run.bare)
    run.train().save().bare.items.write_records(EVERY_ID[-1:], torch.full((1, 4), torch.nan))
    run.train().save().train().save()
    assert finite_steps(cli, tmp_path / "checkpoints") == [1]


def on_one_rank(rank, path):
    torch.manual_seed(0)
    run = Run(path).train_and_save(1)
    if rank == 1:
        poison_a_row(run)
    run.train_and_save(2)


def test_a_parameter_that_diverges_on_one_rank(tmp_path, cli):
    run_ranks(2, on_one_rank, tmp_path)
    assert finite_steps(cli, tmp_path) == [1]


def test_versions_whose_manifests_do_not_say_are_read(tmp_path, cli):
    run = Run(tmp_path).train_and_save(2, size=400, rows=IDLE_ROW)
    poison_a_row(run)
    run.train_and_save(8, size=400, rows=IDLE_ROW)
    for root in tmp_path.glob("*/manifest.json"):
        rewrite_manifest(root, lambda manifest: manifest.pop("non_finite"))
    assert cli.json("gc", tmp_path, "--keep", 1)["versions"][0] == 3
    with logged() as messages:
        Run(tmp_path, keep=1).restore().train_and_save(1, size=1, rows=IDLE_ROW)
    assert td.list_versions(tmp_path)[-1].kind == "delta" and "`step=2`" in messages[0]
    Run(tmp_path).assert_restores({2: run.saved[2]})


def test_a_parameter_that_is_infinite_on_purpose_does_not_cost_the_way_back(tmp_path):
    model = Towers()
    model.mask = torch.nn.Parameter(torch.tensor(-torch.inf), requires_grad=False)
    run = Run(tmp_path, model, keep=2).train_and_save(3)
    poison_the_head(run)
    with logged() as messages:
        run.train_and_save(15, size=400)
    assert len(messages) == 1 and "`step=3`" in messages[0] and 8 not in steps(tmp_path)
    run.assert_restores({3: run.saved[3]})


def test_of_two_versions_at_the_named_step_the_finite_one_is_restored(tmp_path):
    run = Run(tmp_path).train_and_save(2)
    finite = {2: run.saved[2]}
    poison_the_head(run)
    assert steps(run.save().path) == [1, 2, 2]
    run.assert_restores(finite)
