"""The base that is copied while training goes on."""

import errno
import threading

import pytest
import torch
import torch.distributed as dist

import torchdelta as td
from test.support.logs import kinds
from test.support.models import Towers, assert_same, ddp, make_batch, train_step
from test.support.ranks import logged, run_ranks, wait_until
from test.support.runs import Publishing, Run
from test.support.streaming import FILE_BYTES, SlowCopy, copy_threads
from test.support.writes import scans
from torchdelta.config import CONFIG
from torchdelta.storage.log import COPY, VersionLog


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(CONFIG, "file_bytes", FILE_BYTES)


def base_files(path):
    log = VersionLog(path)
    return [tuple(log.files(m, m.base_parts)) for m in log.manifests() if m.base_parts]


def train_beside_copies(rank, root, keep):
    CONFIG.file_bytes = FILE_BYTES
    run, replica = Run(root / "saved", keep=keep), Towers()
    model = ddp(run.model)
    publisher = td.DeltaPublish(root / "served", run.tracker, every=1, keep=keep)
    subscriber, streamed = td.Subscriber(root / "served", replica), set()
    with pytest.MonkeyPatch.context() as patch, SlowCopy(patch) as copy:
        for run.step in range(1, 25):
            size = 120 // (dist.get_world_size() if dist.is_initialized() else 1)
            train_step(model, run.optimizers, make_batch(1000 * rank + run.step, size))
            run.save()
            publisher.publish(run.step)
            publisher.wait()
            copy.allow(3 - rank)  # So rows change both before and after they are copied.
            assert subscriber.poll() == run.step
            assert_same(replica.state_dict(), run.model.state_dict())
            if rank == 0:
                for path in (run.path, root / "served"):
                    assert_same(td.load_state_dict(path), run.saved[run.step][0])
                    streamed |= {(path.name, f) for f in base_files(path)}
    run.checkpoints.close()
    publisher.close()
    assert not copy_threads()
    steps = [version.step for version in td.list_versions(run.path)]
    Run(run.path).assert_restores({step: run.saved[step] for step in steps})
    return steps, streamed


@pytest.mark.parametrize(("size", "keep"), [(1, None), (1, 1), (2, 2)])
def test_every_step_is_exact_while_bases_stream(tmp_path, cli, size, keep):
    (steps, streamed), *_ = run_ranks(size, train_beside_copies, tmp_path, keep)
    assert steps == list(range(steps[0], 25)) and (steps[0] > 1) == bool(keep)
    assert {name for name, _ in streamed} == {"saved", "served"} and len(streamed) > 2
    assert all(any(file.inherited for file in files) for _, files in streamed)
    copies = {file.path for _, files in streamed for file in files if not file.inherited}
    assert all(any(f"-rank{rank}-" in path for path in copies) for rank in range(size))
    for name in ("saved", "served"):
        assert cli.json("verify", tmp_path / name)["damage"] == []
        assert cli.json("gc", tmp_path / name)["files"] == []  # No litter.


def start_a_copy(run):
    while not copy_threads():
        assert run.advance(size=120).step < 20


def finish_the_copy(run, copy):
    copy.allow(1000)
    wait_until(lambda: not copy_threads(), "the copy to end")
    run.advance(size=120)


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_replica_reads_nothing_of_a_new_base(tmp_path, monkeypatch, dtype):
    run, model = Publishing(tmp_path, dtype=dtype), Towers()
    subscriber = td.Subscriber(tmp_path, model)
    with SlowCopy(monkeypatch) as copy:
        start_a_copy(run)
        copy.allow(2)
        assert run.advance(size=120) and subscriber.poll()
        finish_the_copy(run, copy)
    assert kinds(tmp_path)[-1] == "base"
    expected = td.load_state_dict(tmp_path)
    for file in tmp_path.glob(f"*/*-{COPY}*"):
        file.unlink()
    assert subscriber.poll() == run.step
    assert_same(model.state_dict(), expected)


def test_a_copy_that_fails_costs_no_version_and_is_retried(tmp_path, monkeypatch):
    run = Publishing(tmp_path)
    with SlowCopy(monkeypatch) as copy, logged() as messages:
        start_a_copy(run)
        copy.allow(2)
        copy.error = OSError(errno.ENOSPC, "No space left on device")
        copy.allow(1)
        assert "No space left" in messages[0] and not list(tmp_path.glob(f"*/*-{COPY}*"))
        copy.error = None
        start_a_copy(run)
        finish_the_copy(run, copy)
    assert kinds(tmp_path) == ["base", *["delta"] * (run.step - 2), "base"]
    assert_same(td.load_state_dict(tmp_path), run.published[run.step])


def test_a_copy_that_is_given_up_leaves_the_folder_that_another_rank_may_write_in(
    tmp_path, monkeypatch
):
    run = Publishing(tmp_path)
    with SlowCopy(monkeypatch):
        start_a_copy(run)
    rebase = run.publisher._engine._rebase
    rebase.start += 1  # As after a failed write, whose number the next version takes again.
    (shared := tmp_path / f"{rebase.start:010d}").mkdir()
    rebase.cancel(10)
    assert shared.exists()


def test_a_copy_that_lost_a_file_is_not_made_a_base(tmp_path, monkeypatch):
    run = Publishing(tmp_path)
    with SlowCopy(monkeypatch) as copy:
        start_a_copy(run)
        copy.allow(2)
        next(tmp_path.glob(f"*/*-{COPY}*")).unlink()
        finish_the_copy(run, copy)
    assert kinds(tmp_path).count("base") == 1
    assert_same(td.load_state_dict(tmp_path), run.published[run.step])


def test_a_copy_of_rows_that_a_restore_took_back_is_given_up(tmp_path, monkeypatch):
    run = Publishing(tmp_path)
    with SlowCopy(monkeypatch) as copy:
        start_a_copy(run)
        for step in range(5):  # Copied, but never published.
            train_step(run.model, run.optimizers, make_batch(500 + step))
        copy.allow(1000)
        assert not copy_threads()
        run.model.load_state_dict(run.published[run.step])
        run.publish()
        assert kinds(tmp_path)[-1] == "delta"
        finish_the_copy(run, copy)
    assert kinds(tmp_path)[-1] == "base"
    assert_same(td.load_state_dict(tmp_path), run.published[run.step])


def test_the_chain_ends_even_if_no_tracker_knows_the_rows(tmp_path):
    def adam(model):
        return [torch.optim.Adam(model.parameters())]

    run = Publishing(tmp_path, Towers(sparse=False), adam, keep=1)
    for _ in range(30):
        run.advance(size=200, rows=400)
        assert_same(td.load_state_dict(tmp_path), run.published[run.step])
        assert len(kinds(tmp_path)) < 8
    run.publisher.close()


def test_gc_spares_a_copy_under_way_and_what_it_will_need(tmp_path, monkeypatch, cli):
    run = Publishing(tmp_path)
    with SlowCopy(monkeypatch) as copy:
        start_a_copy(run)
        copy.allow(2)
        run.advance(2, size=120)
        assert cli.json("compact", tmp_path)["needed"]
        assert cli.json("gc", tmp_path, "--keep", 1)["files"] == []
        finish_the_copy(run, copy)
    assert kinds(tmp_path)[-2:] == ["base", "base"]
    assert not cli.json("compact", tmp_path)["needed"]
    assert cli.json("gc", tmp_path, "--keep", 1)["versions"] == list(range(1, run.step))
    assert_same(td.load_state_dict(tmp_path), run.published[run.step])


def test_closing_stops_the_copy_and_deletes_its_files(tmp_path, monkeypatch):
    run = Publishing(tmp_path)
    with SlowCopy(monkeypatch) as copy:
        start_a_copy(run)
        copy.allow(2)
        rebase = run.publisher._engine._rebase
        closing = threading.Thread(target=run.publisher.close)
        closing.start()
        wait_until(lambda: rebase._is_cancelled, "the copy to be cancelled")
    closing.join(30)
    assert len(rebase._copy) == 3 and not copy_threads() and not list(tmp_path.glob(f"*/*-{COPY}*"))


def swapped_while_copied(rank, root):
    """Other weights are in the model whenever the copy may write, and at no boundary."""
    CONFIG.file_bytes, CONFIG.block_bytes = FILE_BYTES, FILE_BYTES
    run = Run(root / "saved")
    publisher = td.DeltaPublish(root / "served", run.tracker, every=1, dtype="int8")
    subscriber = td.Subscriber(root / "served", replica := Towers())
    with pytest.MonkeyPatch.context() as patch, SlowCopy(patch) as copy:
        for _ in range(24):
            run.train(size=120).save(), publisher.publish(run.step), publisher.wait()
            subscriber.poll()
            assert_same(td.load_state_dict(root / "served"), replica.state_dict())
            if run.step > 3 or copy_threads():
                trained = run.model.users.weight.detach().clone()
                run.model.users.weight.data.mul_(0.5)
                copy.allow(6)
                run.model.users.weight.data.copy_(trained)
            if dist.is_initialized():
                dist.barrier()
    run.checkpoints.close(), publisher.close()
    Run(run.path).assert_restores(run.saved)
    assert len(base_files(run.path)) > 1 and len(base_files(root / "served")) > 1


@pytest.mark.parametrize("size", [1, 2])
def test_averaged_weights_that_are_swapped_in_and_out_get_into_no_base(tmp_path, size):
    run_ranks(size, swapped_while_copied, tmp_path)


def test_a_copy_is_no_reason_to_compare_rows(tmp_path, monkeypatch):
    run = Publishing(tmp_path, dtype="int8")
    with SlowCopy(monkeypatch) as copy, scans() as made:
        start_a_copy(run)
        copy.allow(2)
        run.model.users.weight.data[5] += 1
        run.tracker.mark("users", [5])
        finish_the_copy(run.advance(size=120), copy)
    assert not made and kinds(tmp_path)[-1] == "base"


def test_a_damaged_chain_of_compared_tables_is_followed_by_a_whole_base(tmp_path):
    run = Run(tmp_path, Towers().share_memory()).train_and_save(1)
    next(tmp_path.glob("*/*-tables0*")).unlink()
    with logged() as messages:
        while kinds(tmp_path).count("base") == 1:
            assert run.train_and_save(1, size=120).step < 30
            wait_until(lambda: not copy_threads(), "the copy to end")
    run.checkpoints.close()
    assert "is missing" in messages[0]
    Run(tmp_path).assert_restores({run.step: run.saved[run.step]})
