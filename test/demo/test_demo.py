"""The demo, through the command line."""

import json
import subprocess
import sys

import numpy as np
import pytest

import torchdelta as td
from torchdelta.cli import main
from torchdelta.demo.experiment import auc


def test_the_synthetic_demo_says_so_and_keeps_its_promises(tmp_path):
    command = [sys.executable, "-m", "torchdelta", "demo", "--json", "--dir", tmp_path]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    outcome = json.loads(finished.stdout)
    assert "synthetic" in finished.stderr and outcome["synthetic"]
    assert outcome["resumed_exactly"] and 0 < outcome["resumed_from"] <= outcome["killed_at"]
    assert outcome["auc"] > 0.7 and outcome["full_bytes"] > 5 * outcome["delta_bytes"]
    assert td.list_versions(tmp_path / "checkpoints")[-1].step == outcome["served_step"]


def test_a_tiny_file_ends_in_a_table(tmp_path, capsys):
    file = tmp_path / "ratings.csv"
    file.write_text(
        "user;item;rating\n;x;1\n" + "".join(f"u{n};i{n % 3};{n % 5}\n" for n in range(9))
    )
    assert main(["demo", "--data", str(file)]) == 0
    printed = capsys.readouterr().out
    assert all(text in printed for text in ("9 ratings", "Skipped 1", "bit for bit", "torch.save"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--data", "{}/missing.csv"], "missing.csv"),
        (["--user", "1"], "Add --data"),
        (["--dir", "{}"], "is not the demo's"),
    ],
)
def test_a_mistake_gets_one_line_and_touches_nothing(tmp_path, capsys, arguments, message):
    (tmp_path / "checkpoints").mkdir()
    assert main(["demo", *(argument.format(tmp_path) for argument in arguments)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and [entry.name for entry in tmp_path.iterdir()] == ["checkpoints"]


def test_auc_counts_ties_as_half():
    assert auc(np.array([1, 2, 2, 3]), np.array([0, 0, 1, 1])) == 0.875
    assert auc(np.array([1, 2]), np.array([1, 1])) is None
