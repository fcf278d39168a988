"""Gathering and filling on two threads, which small models otherwise never reach."""

from test.support.logs import kinds
from test.support.runs import Run
from torchdelta.config import CONFIG


def test_every_step_is_exact(tmp_path, monkeypatch):
    monkeypatch.setattr(CONFIG, "parallel_bytes", 1)
    monkeypatch.setattr(CONFIG, "split_bytes", 1)
    run = Run(tmp_path).train_and_save(4, size=7)
    assert kinds(run.path) == ["base", "delta", "delta", "delta"]
    Run(tmp_path).assert_restores(run.saved)
