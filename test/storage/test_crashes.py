"""A crash at every operation that changes the store. STRIDE=1 makes each a real SIGKILL."""

import errno
import itertools
import os

import pytest

import torchdelta as td
from test.support.crashes import (
    assert_no_litter,
    assert_recovers_from_every_moment,
    assert_survives_kills,
    new_run,
    train,
    watch,
)
from test.support.logs import kinds
from torchdelta.config import CONFIG


@pytest.mark.parametrize(("size", "culprit"), [(1, 0), (2, 0), (2, 1)])
def test_a_crash_anywhere_leaves_a_whole_step(tmp_path, monkeypatch, cli, size, culprit):
    monkeypatch.setattr(CONFIG, "abandoned_seconds", 0)
    assert_recovers_from_every_moment(tmp_path, cli, size, culprit)


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("size", "culprit", "stride"), [(1, 0, 19), (2, 0, 23), (2, 1, 13)])
def test_and_so_does_a_real_kill(tmp_path, monkeypatch, cli, size, culprit, stride):
    monkeypatch.setattr(CONFIG, "abandoned_seconds", 0)
    assert_survives_kills(tmp_path, None, tmp_path, cli, size, culprit, stride)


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
                assert "No space left" in str(error) and kinds(run.path) == ["base"]
        if len(operations) <= fail_at:
            break
        train(run, run.model)
        assert kinds(run.save().path)[-1] == "delta"
        new_run(run.path).assert_restores({2: run.saved[2]})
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
    new_run(tmp_path / "log").save()
    (commit,) = (index for index, event in enumerate(events) if event.startswith("link"))
    for index, (operation, file) in enumerate(event.split(" ", 1) for event in events[:commit]):
        if operation == "write":
            assert f"sync {file}" in events[index:commit]
        if operation in ("open", "mkdir"):
            assert f"sync {os.path.dirname(file)}" in events[index:commit]
    assert f"sync {tmp_path}/log/0000000001" in events[commit:]
