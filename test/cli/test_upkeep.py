"""`compact` and `gc`, alone and beside other users of the log."""

import os
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

import torchdelta as td
from test.support.logs import contents, file_of, flip_bit, folder, kinds
from test.support.models import Towers, assert_same, digest
from test.support.ranks import wait_until
from test.support.replica import replica_of
from test.support.runs import Publishing, Run
from torchdelta.config import CONFIG


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(CONFIG, "block_bytes", 30_000)
    return Run(tmp_path).train_and_save(5)


def test_a_dry_run_changes_nothing_and_foretells_the_real_one(cli, run):
    before = contents(run.path)
    planned = cli.json("compact", run.path, "--dry-run")
    assert "Would write" in cli.text("compact", run.path, "--dry-run")
    assert contents(run.path) == before
    assert cli.json("compact", run.path)["nbytes"] == pytest.approx(planned["nbytes"], rel=0.02)
    before = contents(run.path)
    planned = cli.json("gc", run.path, "--keep", 1, "--dry-run")
    assert "Would delete 4 versions" in cli.text("gc", run.path, "--keep", 1, "--dry-run")
    assert contents(run.path) == before
    assert cli.json("gc", run.path, "--keep", 1) == {**planned, "dry_run": False}
    gone = before.keys() - contents(run.path).keys()
    assert gone == {run.path / name for name in planned["files"]}
    assert planned["nbytes"] == sum(len(before[file]) for file in gone)
    assert [path.name for path in run.path.glob("0*")] == ["0000000005"]


def test_compacting_lets_gc_delete_what_came_before(cli, run):
    assert cli.json("gc", run.path, "--keep", 1)["files"] == []
    assert "Wrote" in cli.text("compact", run.path, "--step", 3)
    assert "nothing to compact" in cli.text("compact", run.path, "--step", 3)
    assert cli.json("gc", run.path)["files"] == []
    assert cli.json("gc", run.path, "--keep", 1)["versions"] == [1, 2]
    run.train_and_save(1)
    assert kinds(run.path) == ["base", "delta", "delta", "delta"]
    Run(run.path).assert_restores({step: run.saved[step] for step in (3, 4, 5, 6)})


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
def test_compacting_changes_no_bit_and_disturbs_no_replica(cli, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(CONFIG, "block_bytes", 30_000)
    Publishing(tmp_path, dtype=dtype).advance(3)
    subscriber, before = td.Subscriber(tmp_path, Towers()), td.load_state_dict(tmp_path)
    assert subscriber.poll() == 3
    cli.text("compact", tmp_path)
    cli.text("gc", tmp_path, "--keep", 1)
    assert kinds(tmp_path) == ["base"] and subscriber.lag == 0
    assert_same(td.load_state_dict(tmp_path), before)


def test_damage_stops_both_before_they_change_anything(cli, run):
    flip_bit(file_of(run.path, 3, "manifest"))
    before = contents(run.path)
    assert "0000000003/manifest.json is damaged" in cli.error("compact", run.path)
    assert "Nothing is deleted" in cli.error("gc", run.path, "--keep", 1)
    assert contents(run.path) == before


def test_gc_deletes_only_litter_that_nobody_can_name_any_more(cli, run):
    def leave(number, name, *, old=False):
        file = folder(run.path, number) / name
        file.parent.mkdir(exist_ok=True)
        file.write_text("?")
        if old:
            os.utime(file, (0, 0))
        return file

    rank = "0123456789abcdef-rank0"
    litter = [
        leave(2, f"{rank}-rows0.safetensors"),
        leave(2, f"{rank}-compact0.safetensors", old=True),
        leave(3, f"{rank}-copy0.safetensors", old=True),
        leave(3, "manifest.json.0123456789abcdef.tmp", old=True),
    ]
    leave(2, "notes.txt", old=True)
    leave(4, f"{rank}-compact0.safetensors")
    leave(6, f"{rank}-rows0.safetensors", old=True)  # The version in flight.
    before = contents(run.path).keys()
    assert "Deleted 0 versions: 4 files" in cli.text("gc", run.path)
    assert before - contents(run.path).keys() == set(litter)


def test_gc_spares_the_version_that_a_trainer_has_just_restored(cli, run):
    cli.text("compact", run.path)
    run.restore(2)
    assert cli.json("gc", run.path, "--keep", 1)["versions"] == [3, 4]
    run.train_and_save(1)
    Run(run.path).assert_restores({3: run.saved[3]})


def test_both_work_on_an_object_store(cli, tmp_path):
    url = f"memory://{tmp_path.name}"
    run = Run(url).train_and_save(3)
    assert cli.json("compact", url)["needed"]
    assert cli.json("gc", url, "--keep", 1)["versions"] == [1, 2]
    assert cli.json("verify", url)["restorable"] == [3]
    Run(url).assert_restores({3: run.saved[3]})


@pytest.mark.parametrize("keep", [None, 2])
def test_both_are_safe_beside_a_trainer_and_a_replica(cli, tmp_path, keep):
    run, stop = Publishing(tmp_path, keep=keep).advance(2), threading.Event()

    def train():
        while not stop.is_set():
            run.advance(size=30)

    with replica_of(tmp_path) as replica, ThreadPoolExecutor(1) as pool:
        trainer = pool.submit(train)
        try:
            for _ in range(15):
                step = run.step
                wait_until(lambda: run.step > step or trainer.done(), "a step")  # noqa: B023
                status, _, errors = cli("compact", tmp_path)
                # The trainer's own retention may take the version away.
                assert status == 0 or (keep and re.search("was deleted|is missing", errors)), errors
                cli.text("gc", tmp_path, "--keep", 1)
                cli.text("verify", tmp_path)
        finally:
            stop.set()
        trainer.result(30)
        digests = {step: digest(state) for step, state in run.published.items()}
        replica.wait_for(run.step, digests[run.step])
    assert replica.seen <= set(digests.items()) and td.list_versions(tmp_path)[0].number > 10
    assert_same(td.load_state_dict(tmp_path), run.published[run.step])


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_kv_table_goes_through_every_command_by_raw_id(cli, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(CONFIG, "block_bytes", 1000)
    table, log, file = td.KVEmbedding(tmp_path / "rows", 4), tmp_path / "log", tmp_path / "file"
    publisher = td.DeltaPublish(log, td.DeltaTracker(table), every=1, dtype=dtype)
    old, new = torch.arange(-100, 100) << 50, torch.tensor([-(1 << 63), 0, (1 << 63) - 1])
    for step, ids in enumerate((old, new), 1):
        table(ids).sum().backward()
        publisher.publish(step)
    publisher.close()
    change = cli.json("diff", log, 1, 2)["tensors"]["records"]
    assert change["rows"] == 202 and {row["id"] for row in change["top"]} == set(new.tolist())
    assert cli.json("inspect", log)["tables"][""]["all_rows"] is None
    before = td.load_state_dict(log)
    assert cli.json("compact", log)["needed"] and cli.json("gc", log, "--keep", 1)["versions"]
    cli.text("export", log, file)
    found = safetensors.torch.load_file(file)
    assert_same(found, before)
    assert_same(found["ids"], torch.cat([old, new]).unique())
    live = table.eval()(found["ids"])
    torch.testing.assert_close(found["records"], live, atol=0.02 if dtype else 0, rtol=0)
    table.close()
