"""Gathering and filling on two threads, which small models otherwise never reach."""

import torch

from test.support.logs import kinds
from test.support.models import make_batch
from test.support.runs import Run
from torchdelta.config import CONFIG
from torchdelta.storage import chunks


def test_every_step_is_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(CONFIG, "parallel_bytes", 1)
    monkeypatch.setattr(CONFIG, "split_bytes", 1)
    run = Run(tmp_path).train_and_save(4, size=7)
    assert kinds(run.path) == ["base", "delta", "delta", "delta"]
    Run(tmp_path).assert_restores(run.saved)


def test_a_row_that_many_deltas_have_is_patched_once(tmp_path, monkeypatch):
    run, scatter, patched = Run(tmp_path).train_and_save(6, size=150, rows=300), chunks._scatter, []
    monkeypatch.setattr(
        chunks,
        "_scatter",
        lambda *args: (patched.append(0 if args[1] is None else len(args[1])), scatter(*args)),
    )
    Run(tmp_path).assert_restores({6: run.saved[6]})
    batches = [make_batch(step, 150, 300) for step in range(2, 7)]
    rows = [torch.cat([batch[key] for batch in batches]).unique() for key in ("user", "item")]
    assert kinds(run.path).count("base") == 1 and sum(patched) == 2 * sum(map(len, rows))
