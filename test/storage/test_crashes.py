"""SIGKILL at every operation that changes the store, in turn."""

import errno
import itertools
import os
import re
import shutil
import threading
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchdelta as td
from test.support.models import Towers, assert_same, make_batch, train_step
from test.support.ranks import KILLED, die, run_ranks, wait_until
from test.support.runs import Run
from test.support.serving import Commands
from test.support.streaming import copy_threads
from torchdelta.capture import shares
from torchdelta.cli import main
from torchdelta.storage import retention
from torchdelta.storage.log import VersionLog, manifest_name

ROWS, FILE_BYTES, LAST_STEP = 200, 12_000, 5

# Step 1 is a base and 2 a delta. The copy for a new base follows step 3, and step 4 commits it
# and deletes the old chain. Step 5 is compacted.
SIGNS = {
    "a base": "0000000001/.*tables",
    "a delta": "0000000002/.*rows",
    "a rebase": "0000000003/.*copy",
    "a clean-up": "remove .*0000000001/.*tables",
    "a compaction": "0000000005/.*compact",
}


def watch(path, at_each, patch):
    """Calls `at_each` before each change under `path`, or for a write, halfway through it."""
    turn = threading.RLock()

    def watched(name, real):
        def call(target, *args, **kwargs):
            file = os.readlink(f"/proc/self/fd/{target}") if type(target) is int else str(target)
            if not file.startswith(str(path)) or (name == "open" and not args[0] & os.O_CREAT):
                return real(target, *args, **kwargs)
            with turn:
                done = real(target, args[0][: len(args[0]) // 2]) if name == "write" else 0
                at_each(f"{name} {file}")
                if name == "write":
                    return done + real(target, args[0][done:])
                return real(target, *args, **kwargs)

        return call

    for name in ("open", "write", "mkdir", "link", "replace", "remove", "rmdir"):
        patch.setattr(os, name, watched(name, getattr(os, name)))


def new_run(path):
    torch.manual_seed(0)
    return Run(path / "log", Towers(rows=ROWS), keep=1)


def train(run, model):
    """The same batch on all ranks, so that one process can work out what any number reach."""
    run.step += 1
    train_step(model, run.optimizers, make_batch(run.step, size=19, rows=ROWS))


def live_a_life(rank, path, culprit=0, kill_at=None):
    """Returns the operations, unless a rank is killed. `confirmed` gets each step that is safe."""
    shares.FILE_BYTES, operations, run = FILE_BYTES, [], new_run(path)
    model = nn.parallel.DistributedDataParallel(run.model) if dist.is_initialized() else run.model

    def count(operation):
        if (rank, len(operations)) == (culprit, kill_at):
            die()
        operations.append(operation)

    watch(run.path, count, pytest.MonkeyPatch())
    with suppress(*([] if kill_at is None else [RuntimeError])):  # Ours, or DDP's, for a lost peer.
        while run.step < LAST_STEP:
            train(run, model)
            run.save()
            (path / f"confirmed-{run.step}").touch()
            wait_until(lambda: not copy_threads(), "the copy")
        if rank == 0:
            assert main(["compact", str(run.path)]) == 0
    return operations, run.saved


def assert_recovers(path, saved, commands):
    confirmed = max((int(file.name[-1]) for file in path.glob("confirmed-*")), default=0)
    run = new_run(path)
    step = run.checkpoints.restore() or 0
    assert step >= confirmed
    if step:
        assert_same(run.state(), saved[step])
    run.step = step
    train(run, run.model)
    new_run(path).assert_restores(run.save().saved)
    commands.json("gc", run.path, "--keep", 1)
    assert commands.json("verify", run.path)["restorable"][-1] == step + 1
    assert_no_litter(run.path)


def assert_no_litter(path):
    named = {"writer.json", "latest.json"}
    for manifest in VersionLog(path).manifests():
        named |= {manifest_name(manifest.number), *(file.path for file in manifest.all_files)}
    assert {str(file.relative_to(path)) for file in path.rglob("*") if file.is_file()} == named


@pytest.mark.timeout(600)
@pytest.mark.parametrize(("size", "culprit"), [(1, 0), (2, 0), (2, 1)])
def test_a_crash_anywhere_leaves_a_whole_step(tmp_path, monkeypatch, capsys, size, culprit):
    monkeypatch.setattr(retention, "_ABANDONED_AFTER", 0)
    (tmp_path / "whole").mkdir()
    operations, saved = run_ranks(size, live_a_life, tmp_path / "whole")[culprit]
    for work, sign in list(SIGNS.items())[: 3 if culprit else None]:  # The rest are rank 0's.
        assert any(re.search(sign, operation) for operation in operations), work
    # Whichever rank comes first makes a folder, so the count may differ by a few.
    for kill_at in itertools.count():
        (path := tmp_path / str(kill_at)).mkdir()
        if run_ranks(size, live_a_life, path, culprit, kill_at)[culprit] != KILLED:
            break
        assert_recovers(path, saved, Commands(capsys))
        shutil.rmtree(path)
    assert kill_at >= sum(not operation.startswith("mkdir") for operation in operations)


def test_a_disk_that_is_full_at_any_operation_loses_no_row(tmp_path):
    for fail_at in itertools.count():
        run, operations = new_run(tmp_path / str(fail_at)).save(), []

        def fill_up(operation, operations=operations, fail_at=fail_at):
            if not operation.startswith("r"):  # Renaming and deleting take no room.
                operations.append(operation)
                if len(operations) > fail_at:
                    raise OSError(errno.ENOSPC, "No space left on device")

        train(run, run.model)
        with pytest.MonkeyPatch.context() as patch:
            watch(run.path, fill_up, patch)
            try:
                run.save()
            except td.CheckpointError as error:
                assert "No space left" in str(error) and run.kinds() == ["base"]
        if len(operations) <= fail_at:
            break
        train(run, run.model)
        assert run.save().kinds()[-1] == "delta"
        new_run(run.path.parent).assert_restores({2: run.saved[2]})
        assert_no_litter(run.path)
    assert fail_at > 10


def test_all_that_a_manifest_names_is_on_the_disk_before_it_appears(tmp_path, monkeypatch):
    """A SIGKILL leaves the page cache alone, so only the order of calls can show this."""
    events, fsync = [], os.fsync
    watch(tmp_path, events.append, monkeypatch)
    monkeypatch.setattr(
        os,
        "fsync",
        lambda fd: (fsync(fd), events.append(f"sync {os.readlink(f'/proc/self/fd/{fd}')}")),
    )
    new_run(tmp_path).save()
    (commit,) = (index for index, event in enumerate(events) if event.startswith("link"))
    for index, (operation, file) in enumerate(event.split(" ", 1) for event in events[:commit]):
        if operation == "write":
            assert f"sync {file}" in events[index:commit]
        if operation in ("open", "mkdir"):
            assert f"sync {os.path.dirname(file)}" in events[index:commit]
    assert f"sync {tmp_path}/log/0000000001" in events[commit:]
