"""The README's example, as written, alone and under torchrun."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import torchdelta as td
from test.support.ranks import free_ports

ROOT = Path(__file__).parents[1]

BEFORE = f"""
import os, sys, torch
sys.path.insert(0, {str(ROOT)!r})
from test.support import models

model, serving_model = models.Towers(), models.Towers()
optimizer = torch.optim.Adagrad(model.parameters())
loader = models.make_batches(40 + int(os.environ.get("RANK", 0)), int(os.environ.get("RANK", 0)))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)

def train_step(batch):
    models.train_step(model, optimizer, batch)
"""

AFTER = """
assert subscriber.step == 120
models.assert_same(serving_model.state_dict(), getattr(model, "module", model).state_dict())
"""


def torchrun():
    place = ["--master-addr=127.0.0.1", f"--master-port={free_ports(1)[0]}"]
    return ["-m", "torch.distributed.run", "--nproc-per-node=2", *place]


@pytest.mark.parametrize("launcher", [list, torchrun])
def test_the_opening_example(tmp_path, launcher):
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    (tmp_path / "example.py").write_text(BEFORE + example + AFTER)
    subprocess.run([sys.executable, *launcher(), "example.py"], cwd=tmp_path, check=True)
    assert [v.step for v in td.list_versions(tmp_path / "runs/ckpt")] == [40, 80, 100, 120]
