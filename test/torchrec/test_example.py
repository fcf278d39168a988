import subprocess
import sys

import torchdelta as td
from test.test_readme import ROOT, torchrun
from torchdelta.torchrec import recorded_plan


def test_dlrm_trains_under_torchrun_and_goes_on(tmp_path):
    def run(epochs):
        command = [*torchrun(), ROOT / "examples/dlrm.py", tmp_path, f"--epochs={epochs}"]
        return subprocess.check_output([sys.executable, *command], text=True)

    assert "Starting after step 0." in run(1)
    output = run(3)
    assert "Starting after step 20." in output
    assert "Epoch 0" not in output
    assert "serves step 60, with accuracy 1.00" in output
    base, *deltas = td.list_versions(tmp_path / "ckpt")
    assert max(delta.nbytes for delta in deltas) < base.nbytes / 10
    assert [recorded_plan(tmp_path / "ckpt").name] == td.PlanStore(tmp_path / "plans").names()
