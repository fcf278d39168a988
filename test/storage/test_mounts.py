"""File systems that differ from a local disk, each played by one that behaves so."""

import errno
import fcntl
import json
import os
import signal
from collections import Counter
from types import SimpleNamespace
from typing import ClassVar

import fsspec
import psutil
import pytest
from fsspec.asyn import AsyncFileSystem

import torchdelta as td
from test.support.logs import file_of, steps
from test.support.models import Towers
from test.support.ranks import CONTEXT, DEADLINE
from test.support.runs import Publishing, Run
from torchdelta.storage.chain import Chain


def mount(path, kind, assign=setattr):
    mounts = [
        SimpleNamespace(mountpoint=str(at), fstype=t) for at, t in [("/", "ext4"), (path, kind)]
    ]
    assign(psutil, "disk_partitions", lambda all: mounts)


def read_while_another_host_deletes(path, kind):
    """As on NFS, the pages of a mapping go with the file."""
    run, real = Publishing(path).advance(2), Chain.check
    mount(path, kind)

    def check(*args):
        real(*args)
        for file in path.rglob("*.safetensors"):
            os.truncate(file, 0), file.unlink()

    Chain.check, subscriber = check, td.Subscriber(path, Towers())
    subscriber.poll()
    run.assert_served(subscriber)
    with pytest.raises(td.CheckpointError, match="is missing"):
        td.load_state_dict(path)


@pytest.mark.parametrize(("kind", "status"), [("nfs4", 0), ("fuse", 0), ("ext4", -signal.SIGBUS)])
def test_a_file_of_a_network_mount_is_not_mapped(tmp_path, kind, status):
    """The last case shows the fault. A real disk keeps a deleted file for its readers."""
    reader = CONTEXT.Process(target=read_while_another_host_deletes, args=(tmp_path, kind))
    reader.start(), reader.join(DEADLINE)
    assert reader.exitcode == status


def refuse(monkeypatch, name, code, applies=lambda *_: True):
    real, refused = getattr(os, name), []

    def call(*args):
        if not applies(*args):
            return real(*args)
        refused.append(args)
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(os, name, call)
    return refused


def test_a_file_that_goes_stale_while_it_is_read_is_missing(tmp_path, monkeypatch):
    Run(tmp_path).train_and_save(2)
    mount(tmp_path, "nfs", monkeypatch.setattr)
    gone = file_of(tmp_path, 2, "rows0")
    refuse(monkeypatch, "pread", errno.ESTALE, lambda file, *_: os.path.samefile(file, gone))
    with pytest.raises(td.CheckpointError, match=f"{gone.name} is missing"):
        Run(tmp_path).restore()


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM, errno.ENOTSUP])
def test_a_mount_with_no_hard_links_commits_by_a_rename(tmp_path, monkeypatch, code):
    links = refuse(monkeypatch, "link", code)
    syncs = refuse(monkeypatch, "fsync", errno.EINVAL, os.path.isdir)
    run = Run(tmp_path, keep=1).train_and_save(3)
    Run(tmp_path).assert_restores(run.saved)
    assert len(links) == 3 and syncs and not list(tmp_path.rglob("*.tmp"))
    with pytest.raises(td.CheckpointError, match="another writer has taken over"):
        run.train().save()


def test_a_mount_with_no_rename_is_refused_at_the_first_save(tmp_path, monkeypatch):
    refuse(monkeypatch, "link", errno.EPERM), refuse(monkeypatch, "replace", errno.ENOSYS)
    with pytest.raises(td.CheckpointError, match="give its URL in place of that path, such as s3:"):
        Run(tmp_path).train().save(wait=False)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("is_supported", [True, False])
def test_on_macos_a_durable_write_is_a_full_sync(tmp_path, monkeypatch, is_supported):
    full, plain, real = [], [], fcntl.fcntl

    def call(descriptor, command, *args):
        if command != 51:
            return real(descriptor, command, *args)
        full.append(descriptor)
        if not is_supported:
            raise OSError(errno.ENOTSUP, "not on this share")
        return 0

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", call)
    monkeypatch.setattr(os, "fsync", plain.append)
    Run(tmp_path).train_and_save(1)
    assert len(full) > 5 and plain == ([] if is_supported else full)


class Namespace(AsyncFileSystem):
    """An object store whose folders outlive their files. A listing has 5 names to a page.

    If it cannot remove a folder, its listings must grow, so their pages are not counted.
    """

    protocol = "namespace"
    files: ClassVar = {}
    folders: ClassVar = set()
    requests: ClassVar = Counter()

    async def _info(self, path, **_):
        self.requests["info"] += 1
        if path not in self.files and "/" in path:
            raise FileNotFoundError(path)
        return {"size": len(self.files.get(path, ""))}

    async def _ls(self, path, **_):
        found = [each for each in (*self.files, *self.folders) if os.path.dirname(each) == path]
        self.requests["list"] += 1 + len(found) // 5 * self.storage_options["can_remove"]
        return found

    async def _cat_file(self, path, start, end):
        await self._info(path)
        return self.files[path][start:end]

    async def _pipe_file(self, path, value, **_):
        self.files[path] = value
        self.folders.add(os.path.dirname(path))

    async def _rm_file(self, path):
        await self._info(path)
        del self.files[path]

    async def _rmdir(self, path):
        self.requests["rmdir"] += 1
        assert not any(each.startswith(path) for each in self.files)
        if self.storage_options["can_remove"]:
            self.folders.remove(path)


fsspec.register_implementation("namespace", Namespace)


@pytest.mark.parametrize("can_remove", [True, False])
def test_where_folders_outlive_their_files_a_commit_costs_the_same(can_remove):
    url, options, costs = f"namespace://bucket/{can_remove}", {"can_remove": can_remove}, []
    run = Run(url, Towers(rows=20), keep=1, storage_options=options)
    for _ in range(4):
        Namespace.requests.clear()
        run.train_and_save(20, rows=20, size=100)
        costs.append(Namespace.requests.total())
    assert costs[1] == costs[3] and Namespace.requests["rmdir"] == 20
    assert steps(url, options) == [80]


def test_gc_removes_the_folders_that_it_left_before(cli):
    url, options = "namespace://bucket/gc", {"can_remove": True}
    run = Run(url, Towers(rows=20), storage_options=options)
    for _ in range(3):
        run.train_and_save(5, rows=20, size=100)
        cli.text("gc", url, "--keep", 1, "--storage-options", json.dumps(options))
    assert sum(each.startswith("bucket/gc/") for each in Namespace.folders) == 1 + 5
