"""How the hooks use RocksDB handles, and how the stage warms a KV table's cache."""

import errno
import threading

import pytest
import torch

import torchdelta as td
from test.support.keyed import EVERY_ID, handles_in, raw, records_of
from test.support.models import assert_same
from test.support.ranks import wait_until
from torchdelta.config import CONFIG
from torchdelta.embeddings.database import Database
from torchdelta.storage.log import VersionLog


class Store:
    """The real log, with writes that can be held back or made to fail."""

    def __init__(self, monkeypatch):
        self.open, self.failures, self.is_full = threading.Event(), 0, False
        self.open.set()
        write = VersionLog.write

        def gated(*args):
            assert self.open.wait(30)
            if self.is_full:
                self.failures += 1
                raise OSError(errno.ENOSPC, "No space left on device")
            return write(*args)

        monkeypatch.setattr(VersionLog, "write", gated)


class Job:
    def __init__(self, folder, ids):
        self.database, self.log = folder / "db", folder / "log"
        self.table = td.KVEmbedding(self.database, 2, cache_rows=8)
        self.head = torch.nn.Linear(1, 1)  # Its file is written before the table's.
        tracker = td.DeltaTracker(torch.nn.ModuleList([self.table, self.head]))
        self.checkpoints = td.DeltaCheckpointing(self.log, tracker, every=1)
        self.train(ids).checkpoints.save(0)
        self.train(ids[: len(ids) // 2]).checkpoints.save(0)
        self.checkpoints.wait()

    def train(self, ids):
        self.table(ids).square().sum().backward()
        return self

    def stored(self, step):
        state = td.load_state_dict(self.log, step)
        return state["0.ids"], state["0.records"]

    def newest(self):
        return td.list_versions(self.log)[-1]


# Patches as large as the model call for a base. A delta of this many rows outgrows the cache, so it
# is read from a handle too.
versions = pytest.mark.parametrize(
    ("kind", "rows", "changed"), [("base", 1000, 900), ("delta", 40_000, 17_000)]
)


@versions
def test_a_handle_is_taken_in_the_loop_and_uploaded_behind_it(
    tmp_path, monkeypatch, kind, rows, changed
):
    store, ids = Store(monkeypatch), raw(range(rows))
    job = Job(tmp_path, ids).train(ids[:changed])
    expected = records_of(job.table)
    store.open.clear()
    job.checkpoints.save(1)
    assert len(handles_in(job.database)) == 1 and job.newest().step == 0
    job.train(raw(range(-50, 50)))
    store.open.set()
    job.checkpoints.wait()
    assert (job.newest().kind, handles_in(job.database)) == (kind, [])
    assert_same(job.stored(1), expected)


@versions
def test_a_failed_write_leaves_no_handle_and_loses_no_row(
    tmp_path, monkeypatch, kind, rows, changed
):
    store, ids = Store(monkeypatch), raw(range(rows))
    job = Job(tmp_path, ids).train(ids[:changed])
    store.is_full = True
    job.checkpoints.save(1)
    with pytest.raises(td.CheckpointError, match="No space") as kept:
        job.checkpoints.wait()
    assert store.failures and kept.value.__cause__ and not handles_in(job.database)
    store.is_full = False
    job.train(ids[-5:]).checkpoints.save(2)
    job.checkpoints.wait()
    assert job.newest().kind == kind
    assert_same(job.stored(2), records_of(job.table))


def test_a_large_table_is_rebased_from_a_handle_while_deltas_go_on(tmp_path, monkeypatch):
    monkeypatch.setattr(CONFIG, "file_bytes", 4096)
    job, saved = Job(tmp_path, EVERY_ID[:1000]), {}

    def save_another():
        step = len(saved) + 1
        job.train(EVERY_ID[900:1100].roll(step * 37)[:100]).checkpoints.save(step)
        job.checkpoints.wait()
        saved[step] = records_of(job.table)
        return job.newest().kind == "base"

    wait_until(save_another, "a new base")
    job.checkpoints.close()
    assert list(job.log.glob("*/*copy*keyed*")) and not handles_in(job.database)
    for step, expected in saved.items():
        assert_same(job.stored(step), expected)


def test_the_stage_warms_the_cache_and_changes_no_bit(tmp_path, monkeypatch):
    batches, get, outcomes, reads = EVERY_ID[:60].split(10), Database.get, [], []

    def counted(database, ids):
        if threading.current_thread() is threading.main_thread():
            reads[-1] += len(ids)
        return get(database, ids)

    monkeypatch.setattr(Database, "get", counted)
    for name, ids in ("cold", None), ("warm", lambda batch: {"": batch}):
        reads.append(0)
        table = td.KVEmbedding(tmp_path / name, 2, cache_rows=60)
        table(EVERY_ID[:200]).sum().backward()
        table.close()
        table = td.KVEmbedding(tmp_path / name, 2, cache_rows=60)
        reads[-1] = 0
        with td.FullSync(batches, tracker=td.DeltaTracker(table, ids=ids)) as stage:
            for batch in stage:
                table(batch).square().sum().backward()
        outcomes.append((reads[-1], records_of(table)))
    (cold_reads, cold), (warm_reads, warm) = outcomes
    assert (cold_reads, warm_reads) == (60, 0)
    assert_same(warm, cold)
