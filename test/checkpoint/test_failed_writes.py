"""Writes that fail, hang or are cut off."""

import errno
import gc
import os
import resource
import shutil
import tempfile
import threading
import tracemalloc
from functools import partial
from pathlib import Path

import pytest
import torch

import torchdelta as td
from test.support.logs import kinds, steps
from test.support.loops import helper_threads, resources
from test.support.models import Towers, assert_same
from test.support.ranks import KILLED, die, run_ranks, wait_until
from test.support.runs import Run, train_through_failed_writes
from torchdelta.config import CONFIG
from torchdelta.storage.local import LocalDirectory
from torchdelta.storage.log import VersionLog

NOBODY = 65534


def disk_fills(rank, path, culprit):
    run, limit = Run(path), resource.getrlimit(resource.RLIMIT_FSIZE)
    set_limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE)

    def fill_up(step):
        if (rank, step) == (culprit, 2):
            set_limit((100, limit[1]))

    errors = train_through_failed_writes(run, rank, fill_up, partial(set_limit, limit))
    assert steps(path) == [1, 4, 5, 6]
    Run(path).assert_restores({step: run.saved[step] for step in steps(path)})
    return errors


@pytest.mark.parametrize(("size", "culprit"), [(1, 0), (3, 0), (3, 2)])
def test_a_failed_write_is_told_to_all_and_the_next_delta_has_its_rows(tmp_path, size, culprit):
    errors, *others = run_ranks(size, disk_fills, tmp_path, culprit)
    ((step, text),) = errors
    assert others == [errors] * (size - 1) and step == 3
    assert "step 2 was not written" in text and f"rank {culprit}, OSError" in text
    assert len(list(tmp_path.glob("*/*-state.*"))) == 4 * size  # Nothing of the failed one is left.


def test_a_commit_that_fails_is_raised_by_shutdown(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EACCES, "Permission denied")

    run = Run(tmp_path).train().save()
    monkeypatch.setattr(VersionLog, "commit", refuse)
    stage = td.FullSync([1], hooks=[run.checkpoints])
    list(stage)
    with pytest.raises(td.CheckpointError, match="Permission denied"):
        stage.shutdown()
    assert [folder.name for folder in tmp_path.glob("0*")] == ["0000000001"]


def test_a_path_that_is_a_file(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(td.CheckpointError, match="file"):
        Run(tmp_path / "file").save()


def test_a_directory_that_is_removed_under_the_run(tmp_path):
    run = Run(tmp_path / "log").train_and_save(1)
    shutil.rmtree(run.path)
    with pytest.raises(td.CheckpointError, match="emptied or moved"):
        run.train().save()


def separate_paths(rank, path):
    with pytest.raises(td.CheckpointError, match=r"rank 1 are not there.*same directory"):
        Run(path / str(rank)).save()


def test_ranks_that_do_not_share_the_path(tmp_path):
    run_ranks(2, separate_paths, tmp_path)


def dies_while_writing(rank, path, culprit):
    run = Run(path).train_and_save(1)
    if rank == culprit:
        write = LocalDirectory.write
        LocalDirectory.write = lambda *args, **how: (write(*args, **how), die())
    with pytest.raises(td.PeerFailedError) as caught:
        run.train().save()
    return caught.value.ranks, {1: run.saved[1]}


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_rank_that_dies_while_writing_leaves_no_version(tmp_path, culprit):
    outcomes = run_ranks(2, dies_while_writing, tmp_path, culprit)
    (blamed, saved) = outcomes[1 - culprit]
    assert (outcomes[culprit], blamed, steps(tmp_path)) == (KILLED, [culprit], [1])
    run = Run(tmp_path)
    run.assert_restores(saved)
    run.train().save()
    assert len({file.name[:16] for file in tmp_path.glob("0000000002/*.safetensors")}) == 1


def five_hundred_saves(rank, path):
    run = Run(path, Towers(rows=500), keep=2)

    def held_after(saves):
        for _ in range(saves):
            run.train(rows=500).checkpoints.save()
        run.checkpoints.wait()
        tensors = sum(type(each) is torch.Tensor for each in gc.get_objects())
        return resources()[1], tensors, tracemalloc.get_traced_memory()[0]

    held_after(50)
    tracemalloc.start()
    return held_after(50), held_after(400)


def test_memory_and_descriptors_stay_flat(tmp_path):
    ((early, late),) = run_ranks(1, five_hundred_saves, tmp_path, deadline=400)
    assert late[0] == early[0] and late[1] <= early[1] + 10 and late[2] < early[2] + 200_000


def test_a_write_from_the_live_model_that_is_given_up_is_never_committed(tmp_path, monkeypatch):
    run, gate, write = Run(tmp_path), threading.Event(), VersionLog.write
    monkeypatch.setattr(CONFIG, "file_bytes", 10_000)
    monkeypatch.setattr(VersionLog, "write", lambda *args: gate.wait(30) and write(*args))
    with td.FullSync([], hooks=[run.checkpoints], pause_timeout=0.3):
        with pytest.raises(td.CheckpointError, match="still not written"):
            run.checkpoints.save()
        run.train()
        gate.set()
        wait_until(lambda: "torchdelta-write" not in helper_threads(), "the write to end")
        with pytest.raises(td.CheckpointError, match="training went on"):
            run.checkpoints.wait()
    assert steps(tmp_path) == []


def test_a_delta_whose_parent_was_deleted_is_refused_and_a_base_follows(tmp_path):
    run = Run(tmp_path).train_and_save(2)
    shutil.rmtree(tmp_path / "0000000002")
    with pytest.raises(td.CheckpointError, match="builds on was deleted"):
        run.train().save()
    Run(tmp_path).assert_restores({4: run.train().save().saved[4]})
    assert kinds(run.path) == ["base", "base"]


def read_only_for_a_while(rank, path):
    run = Run(path).train_and_save(1)
    if os.getuid() == 0:  # Whom no permission stops.
        os.chown(path, NOBODY, -1)
        os.seteuid(NOBODY)
    path.chmod(0o555)
    with pytest.raises(td.CheckpointError, match=r"step 2 was not written.*Permission denied"):
        run.train().save()
    reader = Run(path).restore()
    assert_same(reader.state(), run.saved[1])
    with pytest.raises(td.CheckpointError, match=r"cannot write to .*Permission denied"):
        reader.save()
    path.chmod(0o755)
    run.train().save()
    assert steps(path) == [1, 3] and kinds(run.path) == ["base", "delta"]
    Run(path).assert_restores({3: run.saved[3]})
    os.seteuid(os.getuid())


def test_a_read_only_directory_restores_and_refuses_writes():
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        run_ranks(1, read_only_for_a_while, Path(folder, "log"))
