"""Running the manual's code blocks, with the names that they take for granted."""

import doctest
import os
import re
from pathlib import Path

import safetensors.torch
import torch

import torchdelta as td
from test.support import models

ROOT = Path(__file__).parents[2]

# The pages that `test/test_docs.py` cannot run by itself.
RUN_ELSEWHERE = {
    "accelerate": "test/trainers/test_accelerate.py",
    "lightning": "test/trainers/test_lightning.py",
    "reference": "test/test_reference.py, and the suites of the optional libraries",
    "format": "test/storage/test_format.py",
    "migrating": "test/test_scripts.py",
    "storage": "test/storage/test_s3.py",
    "torchdata": "test/test_nodes.py and test/dataloader2/test_graphs.py",
    "torchrec": "test/torchrec/test_example.py",
}


def blocks_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text(), re.S)


def assert_example_holds(kind, names):
    """Runs the example in a class's own docstring."""
    test = doctest.DocTestParser().get_doctest(kind.__doc__, names, kind.__name__, None, 0)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(test, out=(report := []).append)
    assert attempted and not failed, "".join(report)


def setting(folder):
    """A small training job, in `folder`. Call it in a process of its own."""
    os.chdir(folder)
    model = models.Towers()
    optimizer = torch.optim.Adagrad(model.parameters())
    tracker = td.DeltaTracker(model, optimizer)
    return {
        **{"td": td, "torch": torch, "safetensors": safetensors},
        **{"model": model, "optimizer": optimizer, "tracker": tracker},
        "checkpoints": td.DeltaCheckpointing("checkpoints", tracker, every=2),
        "train_step": lambda batch: models.train_step(model, optimizer, batch),
    }
