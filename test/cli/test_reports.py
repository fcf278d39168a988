"""The commands that only read."""

import ctypes
import json
import resource
import sys
import time

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import torchdelta as td
from test.support.logs import contents, file_of, flip_bit, folder
from test.support.models import Towers, assert_same, make_batch
from test.support.ranks import run_ranks
from test.support.runs import Publishing, Run
from torchdelta.cli import main
from torchdelta.config import CONFIG

ARGUMENTS = {
    **{name: [] for name in ("ls", "inspect", "verify", "compact", "gc")},
    "diff": [1, 2],
    "export": ["model.safetensors"],
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(CONFIG, "block_bytes", 7000)
    return Run(tmp_path / "log", Towers(norm=True)).train_and_save(4)


@pytest.mark.parametrize("name", ARGUMENTS)
def test_help_and_errors(cli, tmp_path, name):
    assert "--json" in cli.text(name, "--help") and name in cli.text("--help")
    (tmp_path / "file").touch()
    for path in (tmp_path, tmp_path / "absent", tmp_path / "file"):
        assert "Check the path" in cli.error(name, path, *ARGUMENTS[name])
    assert "is empty" in cli.error(name, "", *ARGUMENTS[name])
    assert "cannot open" in cli.error(name, "nonsense://log", *ARGUMENTS[name])
    assert f"required: PATH{', STEP' * (name == 'diff')}" in cli.error(name, status=2)
    assert [file.name for file in tmp_path.iterdir()] == ["file"]


def test_a_wrong_step_is_explained(cli, run):
    for name in ("inspect", "export", "compact"):
        assert "Its steps: 1, 2, 3, 4" in cli.error(name, run.path, *ARGUMENTS[name], "--step", 9)
    assert "no version at step 9" in cli.error("diff", run.path, 1, 9)
    assert "is no step" in cli.error("diff", run.path, 1, "1,5", status=2)
    assert "1 or more" in cli.error("gc", run.path, "--keep", 0, status=2)


@pytest.mark.parametrize(
    ("name", "bar"),
    [
        ("verify", "verifying"),
        ("diff", "comparing"),
        ("export", "exporting"),
        ("compact", "compacting"),
    ],
)
def test_a_terminal_gets_a_progress_bar_apart_from_the_report(cli, run, monkeypatch, name, bar):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    status, output, errors = cli(name, run.path, *ARGUMENTS[name], "--json")
    assert status == 0 and json.loads(output) and bar in errors and "100%" in errors


def test_ls(cli, run, monkeypatch):
    listed, batch = cli.json("ls", run.path), make_batch(4)
    assert [(v["number"], v["step"], v["kind"], v["nbytes"]) for v in listed] == [
        (v.number, v.step, v.kind, v.nbytes) for v in td.list_versions(run.path)
    ]
    assert listed[3]["nbytes"] == sum(map(len, contents(folder(run.path, 4)).values()))
    assert listed[3]["rows"] == len(batch["user"].unique()) + len(batch["item"].unique())
    later = time.time() + 3 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    heading, base, *deltas = map(str.split, cli.text("ls", run.path).splitlines())
    assert heading == ["version", "step", "kind", "rows", "size", "age"] and len(deltas) == 3
    assert base[:4] + base[5:] == ["1", "1", "base", "4,000", "kB", "3", "h"]


def test_inspect(cli, run, tmp_path):
    found = cli.json("inspect", run.path, "--step", 2)
    users = {"rows": 8, "all_rows": 2000, "dtype": "float32", "nbytes": 8 * (32 + 32 + 8)}
    assert (found["step"], found["purpose"], found["tables"]["users"]) == (2, "checkpoint", users)
    assert "step 4: a checkpoint delta on version 3" in cli.text("inspect", run.path)
    Publishing(tmp_path / "int8", dtype="int8").advance()
    lines = [line.split() for line in cli.text("inspect", tmp_path / "int8").splitlines()]
    assert ["users", "2,000", "2,000", "int8", "32.0", "kB"] in lines


def test_inspect_draws_a_chart(cli, run, tmp_path, monkeypatch):
    cli("inspect", run.path, "--plot", "run.png")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")
    assert "end in .png" in cli.error("inspect", run.path, "--plot", "run.txt", status=2)
    assert "that exists" in cli.error("inspect", run.path, "--plot", "no/run.png", status=2)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install" in cli.error("inspect", run.path, "--plot", "run.png")


@pytest.mark.parametrize(
    ("number", "label", "restorable"),
    [
        (1, "tables", []),
        (3, "rows", [1, 2]),
        (3, "manifest", [1, 2]),
        (2, "dense", [1, 3, 4]),
        (2, "state", [1, 3, 4]),
    ],
)
@pytest.mark.parametrize("is_deleted", [False, True])
def test_verify_agrees_with_restore(cli, run, number, label, restorable, is_deleted):
    assert cli.text("verify", run.path) == "Restorable steps: 1, 2, 3, 4.\n"
    file = file_of(run.path, number, label)
    file.unlink() if is_deleted else flip_bit(file)
    assert "cannot be restored" in cli.error("verify", run.path)
    found = json.loads(cli("verify", run.path, "--json")[1])
    assert found["restorable"] == restorable and str(file) in found["damage"][0]
    run.assert_restores({step: run.saved[step] for step in restorable})
    for step in {1, 2, 3, 4}.difference(restorable):
        with pytest.raises(td.CheckpointError):
            run.restore(step)


def test_diff(cli, run):
    found = cli.json("diff", run.path, 1, 4, "--top", 3)
    (before, _), (after, _) = run.saved[1], run.saved[4]
    assert found["tensors"].keys() == before.keys() and found["incomparable"] == []
    for key, change in found["tensors"].items():
        moved = torch.atleast_1d(after[key].double() - before[key].double())
        moved = moved.reshape(len(moved), -1).norm(dim=1)
        assert (change["rows"], change["changed_rows"]) == (len(moved), moved.count_nonzero())
        assert change["mean_distance"] == pytest.approx(float(moved.sum() / change["changed_rows"]))
        furthest = moved.topk(len(change["top"])).values.tolist()
        assert [float(moved[row["id"]]) for row in change["top"]] == pytest.approx(furthest)
        assert [row["distance"] for row in change["top"]] == pytest.approx(furthest)
    assert len(found["tensors"]["users.weight"]["top"]) == 3
    assert not any(t["changed_rows"] for t in cli.json("diff", run.path, 2, 2)["tensors"].values())


def test_diff_of_values_and_shapes_that_cannot_be_compared(cli, run):
    run.model.users.weight.detach()[3] = torch.nan
    run.model.items = nn.EmbeddingBag(3000, 8, sparse=True)
    run.step += 1
    run.save()
    found = cli.json("diff", run.path, 4, 5)
    assert found["tensors"]["users.weight"]["top"] == [{"id": 3, "distance": None}]
    assert found["incomparable"] == ["items.weight"]
    text = cli.text("diff", run.path, 4, 5)
    assert "3 (not finite)" in text and "another shape or type: items.weight" in text


def test_export(cli, run, tmp_path):
    file = tmp_path / "model.safetensors"
    assert cli.json("export", run.path, file, "--step", 3)["nbytes"] == file.stat().st_size
    assert_same(safetensors.torch.load_file(file), run.saved[3][0])
    assert "--force" in cli.error("export", run.path, file)
    assert "directory that exists" in cli.error("export", run.path, tmp_path / "absent/file")
    assert "Wrote step 4" in cli.text("export", run.path, file, "--force")
    flip_bit(file_of(run.path, 4, "rows"))
    assert "newest step that is whole is 3" in cli.error("export", run.path, file, "--force")
    assert_same(safetensors.torch.load_file(file), run.saved[4][0])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log", file.name]


def loaded_by_dcp(folder, like):
    state = {key: torch.zeros_like(value) for key, value in like.items()}
    dcp.load(state, checkpoint_id=folder, no_dist=True)
    return state


def test_export_for_dcp(cli, run, tmp_path):
    arguments = "export", run.path, tmp_path / "dcp", "--format", "dcp"
    assert cli.json(*arguments, "--step", 3)["step"] == 3
    assert_same(loaded_by_dcp(tmp_path / "dcp", run.saved[3][0]), run.saved[3][0])
    assert len(list((tmp_path / "dcp").iterdir())) > 20
    assert "new directory" in cli.error(*arguments, "--force")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["dcp", "log"]


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 3, dtype=torch.bfloat16)
        self.tied, self.scalar = self.table.weight, nn.Parameter(torch.tensor(2.0))
        self.empty, self.flat = nn.Parameter(torch.ones(0, 3)), nn.Parameter(torch.ones(3, 0))
        self.register_buffer("mask", torch.tensor([True, False]))
        self.register_buffer("graph", torch.eye(2).to_sparse())


def test_odd_tensors_go_through_every_command(cli, tmp_path):
    model, log, file = Odd(), tmp_path / "log", tmp_path / "file"
    tracker = td.DeltaTracker(model)
    publisher = td.DeltaPublish(log, tracker, every=1)
    publisher.publish(1)
    model.table.weight.data[4] += 1
    tracker.mark("table", [4])
    publisher.publish(2)
    publisher.close()
    changed = {k for k, t in cli.json("diff", log, 1, 2)["tensors"].items() if t["changed_rows"]}
    assert changed == {"tied", "table.weight"} and cli.json("inspect", log)["tables"]["table"]
    cli.text("compact", log)
    status, _, errors = cli("export", log, file)
    assert (status, errors) == (0, "Left out, as they are not dense tensors: graph.\n")
    expected = {key: value for key, value in model.state_dict().items() if key != "graph"}
    assert_same(safetensors.torch.load_file(file), expected)
    assert cli("export", log, tmp_path / "dcp", "--format", "dcp")[0] == 0
    assert_same(loaded_by_dcp(tmp_path / "dcp", expected), expected)


def peak_growth(_, small, large):
    # Or glibc would keep freed blocks, by an amount that varies from run to run.
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD
    CONFIG.block_bytes = 1 << 20
    peaks = []
    for path in (small, large):  # The first loads the code.
        for name, more in {**ARGUMENTS, "export": [f"{path}.safetensors"]}.items():
            assert main([name, str(path), *map(str, more)]) == 0
        peaks.append(1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    return peaks[1] - peaks[0]


def test_no_command_holds_a_table_in_memory(run, tmp_path, monkeypatch):
    monkeypatch.setattr(CONFIG, "file_bytes", 2 << 20)
    table = nn.Embedding.from_pretrained(torch.ones(1 << 19, 32))
    tracker = td.DeltaTracker(table)
    publisher = td.DeltaPublish(tmp_path / "large", tracker, every=1)
    publisher.publish(1)
    tracker.mark("", torch.arange(0, 1 << 19, 100))
    publisher.publish(2)
    publisher.close()
    (growth,) = run_ranks(1, peak_growth, run.path, tmp_path / "large")
    assert growth < table.weight.nbytes / 3
