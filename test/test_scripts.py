"""The README's example and the migration page's script, as written."""

import re
import subprocess
import sys

import pytest

from test.support.docs import ROOT, blocks_of
from test.support.logs import steps
from test.support.ranks import torchrun

BEFORE = f"""
import os, sys, torch
sys.path.insert(0, {str(ROOT)!r})
from test.support import models

model, serving_model = models.Towers(), models.Towers()
optimizer = torch.optim.Adagrad(model.parameters())
loader = models.make_batches(40 + int(os.environ.get("RANK", 0)), int(os.environ.get("RANK", 0)))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = models.ddp(model)

def train_step(batch):
    models.train_step(model, optimizer, batch)
"""

AFTER = """
assert subscriber.step == 120
models.assert_same(serving_model.state_dict(), getattr(model, "module", model).state_dict())
"""


@pytest.mark.parametrize("launcher", [list, torchrun])
def test_the_opening_example(tmp_path, launcher):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    (tmp_path / "example.py").write_text(BEFORE + example + AFTER)
    subprocess.run([sys.executable, *launcher(), "example.py"], cwd=tmp_path, check=True)
    assert steps(tmp_path / "runs/ckpt") == [40, 80, 100, 120]


def test_a_ddp_script_gains_both_hooks_in_six_lines(tmp_path):
    (script,) = blocks_of("migrating")
    assert (script.count("# new"), script.count("# was")) == (6, 2)
    assert all("# new" in line for line in script.splitlines() if re.search(r"\btd\b", line))
    (tmp_path / "train.py").write_text(script)
    subprocess.run([sys.executable, *torchrun(), "train.py"], cwd=tmp_path, check=True)
    assert [steps(tmp_path / "runs" / log)[-1] for log in ("ckpt", "serve")] == [300, 300]
