"""Deletions that run late, while the writer goes on."""

import errno
import threading
import time
from contextlib import contextmanager

import pytest

import torchdelta as td
from test.support.logs import contents, kinds
from test.support.models import Towers, make_batches
from test.support.ranks import run_ranks, wait_until
from test.support.runs import Run
from test.support.streaming import FILE_BYTES, SlowCopy, copy_threads
from torchdelta.config import CONFIG
from torchdelta.storage.log import VersionLog
from torchdelta.storage.retention import Retention

ROWS = 300


class Gate:
    """Holds the clean-up before a method of Retention, until it is opened."""

    def __init__(self, monkeypatch, method):
        self.reached, self.opened = threading.Event(), threading.Event()
        real = getattr(Retention, method)

        def held(*args, **options):
            if threading.current_thread().name == "torchdelta-cleanup":
                self.reached.set()
                assert self.opened.wait(30)
            return real(*args, **options)

        monkeypatch.setattr(Retention, method, held)


def new_run(path, **options):
    return Run(path, Towers(rows=ROWS), **options)


def commit(run):
    """Without waiting for the clean-up."""
    run.train(size=20, rows=ROWS).save(wait=False).checkpoints._wait_for_write()


@contextmanager
def a_late_pass(path, monkeypatch, meanwhile):
    """The block runs during a copy, before the pass looks. `meanwhile` runs before it deletes."""
    monkeypatch.setattr(CONFIG, "file_bytes", FILE_BYTES)
    run = new_run(path, keep=1)
    with SlowCopy(monkeypatch) as copy:
        while not copy_threads():
            assert run.train_and_save(1, size=20, rows=ROWS).step < 20
        copy.allow(1)
        looking, deleting = Gate(monkeypatch, "find"), Gate(monkeypatch, "delete")
        commit(run)
        assert looking.reached.wait(30)
        yield run, copy
        looking.opened.set()
        assert deleting.reached.wait(30)
    meanwhile(run)
    deleting.opened.set()
    run.checkpoints.close()
    new_run(path).assert_restores({run.step: run.saved[run.step]})


def test_a_compaction_does_not_cost_a_copy_its_files(tmp_path, monkeypatch, cli):
    with a_late_pass(tmp_path, monkeypatch, commit) as (run, _):
        assert cli.json("compact", tmp_path)["needed"]
    assert kinds(run.path) == ["base"]


def test_a_base_that_was_taken_for_failed_does_not_cost_the_chain(tmp_path, monkeypatch):
    def lose_the_answer(log, manifest, real=VersionLog.commit):
        monkeypatch.setattr(VersionLog, "commit", real)
        real(log, manifest)
        raise OSError(errno.EIO, f"no answer for a {manifest.kind}")

    with a_late_pass(tmp_path, monkeypatch, commit) as (run, copy):
        copy.allow(1000)
        monkeypatch.setattr(VersionLog, "commit", lose_the_answer)
        with pytest.raises(td.CheckpointError, match="no answer for a base"):
            commit(run)


def test_a_displaced_writer_deletes_nothing(tmp_path, monkeypatch):
    old = new_run(tmp_path, keep=1).train_and_save(1, rows=ROWS)
    looking = Gate(monkeypatch, "find")
    old.train(size=1000, rows=ROWS).save(wait=False).checkpoints._wait_for_write()
    assert kinds(old.path) == ["base", "base"]
    new = new_run(tmp_path).restore(1)
    looking.opened.set()
    old.checkpoints.wait()
    new.train_and_save(1, rows=ROWS).assert_restores({1: old.saved[1]})


def test_the_writer_waits_once_it_is_far_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(CONFIG, "cleanup_backlog", 2)
    run, looking = new_run(tmp_path, keep=1), Gate(monkeypatch, "find")
    commit(run)
    assert looking.reached.wait(30)
    commit(run)
    writer = run.train(rows=ROWS).save(wait=False).checkpoints._engine._writer
    wait_until(lambda: len(kinds(run.path)) == 3, "the commit")
    assert writer.wait(0.1) is None
    looking.opened.set()
    run.checkpoints.wait()


def wait_for_slow_deletions(rank, path):
    run, delete, slept = new_run(path, keep=1), Retention.delete, []
    Retention.delete = lambda *args: (slept or slept.append(time.sleep(3)), delete(*args))
    with td.FullSync(make_batches(3), timeout=1.5, hooks=[run.checkpoints], prefetch=0) as batches:
        for _ in batches:
            run.checkpoints.wait()
    return len(slept)


def test_waiting_for_deletions_times_no_rank_out(tmp_path):
    assert run_ranks(2, wait_for_slow_deletions, tmp_path) == [1, 0]


@pytest.mark.parametrize("keep", [[], ["--keep", 1]])
def test_nothing_is_deleted_for_a_version_whose_parent_is_missing(tmp_path, cli, keep):
    new_run(tmp_path).train_and_save(4, rows=ROWS)
    (tmp_path / "0000000003/manifest.json").unlink()
    before = contents(tmp_path)
    line = cli.error("gc", tmp_path, *keep)
    assert "0000000003/manifest.json is missing. Nothing is deleted" in line
    assert contents(tmp_path) == before
    assert new_run(tmp_path, keep=1).restore(fallback=True).train_and_save(1, rows=ROWS).step == 3
    assert cli.json("verify", tmp_path)["restorable"] == [1, 2, 3]
