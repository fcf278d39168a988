"""Rows that are gathered behind training are those of the boundary, whoever writes next."""

import threading
import time

import pytest
import torch
import torch.distributed as dist

import torchdelta as td
from test.support.logs import kinds
from test.support.models import Towers, assert_same, ddp, make_batch, snapshot, train_step
from test.support.ranks import run_ranks, wait_until
from test.support.runs import Run
from test.support.writes import EDITS, VIEWS, late_gathers
from torchdelta import memory
from torchdelta._compat import address_of
from torchdelta.config import CONFIG
from torchdelta.snapshot import capture, gather
from torchdelta.snapshot.local_plan import LocalPlanner
from torchdelta.storage.log import VersionLog

either_moment = pytest.mark.parametrize("before_plan", [False, True])


@pytest.fixture
def copies(monkeypatch):
    """The thread of each gather of a table's rows."""
    threads, real = [], gather._copy

    def noted(source, ids, target):
        threads.extend([] if ids is None else [threading.current_thread().name])
        real(source, ids, target)

    monkeypatch.setattr(gather, "_copy", noted)
    return threads


def places(run):
    return [address_of(tensor) for tensor in run.model.tables()]


def assert_all_restore(run, **options):
    run.checkpoints.wait()
    assert set(kinds(run.path)[1:]) == {"delta"}
    Run(run.path, **options).assert_restores(run.saved)


def with_evictions():
    model = Towers()
    model.users = td.ZchEmbedding(12, 8, num_buckets=1)
    return model


def fused(model):
    return [torch.optim.Adagrad(model.parameters(), 0.1, fused=True)]


@either_moment
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (Towers, {}),
        (lambda: Towers(sparse=False), {"optimizers": fused}),
        (lambda: Towers(max_norm=0.1), {}),
        (with_evictions, {}),
    ],
    ids=["sparse", "fused", "max_norm", "evictions"],
)
def test_a_writer_that_we_know_waits_and_moves_nothing(tmp_path, build, options, before_plan):
    run = Run(tmp_path, build(), **options).train_and_save(1)
    before = places(run)
    with late_gathers(before_plan=before_plan) as held:
        for _ in range(3):
            run.train().save(wait=False).train()
        run.checkpoints.wait()
    assert len(held) == 3 and places(run) == before
    assert_all_restore(run, model=build(), **options)


@either_moment
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_moves_its_table_once_and_then_that_is_gathered_at_the_boundary(
    tmp_path, edit, before_plan
):
    run, moved = Run(tmp_path).train_and_save(1), []
    with late_gathers(before_plan=before_plan):
        for _ in range(3):
            before = places(run)
            run.train().save(wait=False)
            edit(run.model.users.weight, make_batch(run.step)["user"][0])
            edit(run.model.head[2].weight, 0)
            moved.append([now != then for now, then in zip(places(run), before, strict=True)])
    assert moved == [[True, False], [False, False], [False, False]]
    assert_all_restore(run)


def test_a_loop_that_edits_after_its_step_is_still_gathered_behind(tmp_path, copies):
    run = Run(tmp_path).train_and_save(1)
    for _ in range(3):
        run.train().model.users.weight.data[7] += 1
        run.tracker.mark("users", [7])
        run.save()
    assert copies == ["torchdelta-write"] * 12
    assert_all_restore(run)


@pytest.mark.parametrize("view", VIEWS)
def test_a_table_with_an_outside_view_is_gathered_at_the_boundary(tmp_path, copies, view):
    run = Run(tmp_path)
    outside = VIEWS[view](run.model.users.weight)
    run.train_and_save(2)
    copies.clear()
    with late_gathers() as held:
        run.train().save(wait=False)
        assert copies == ["MainThread"]
        outside[:] = 1
        run.checkpoints.wait()
    assert held and run.model.users.weight.eq(1).all()
    assert_all_restore(run)


def test_so_are_the_tables_that_there_is_no_memory_to_move(tmp_path, copies, monkeypatch):
    run = Run(tmp_path).train_and_save(1)
    monkeypatch.setattr(capture, "spare_bytes", lambda _: 3 * run.model.users.weight.nbytes)
    run.train_and_save(1)
    assert copies == ["MainThread", *["torchdelta-write"] * 3]


def test_the_spare_memory_is_the_containers_and_is_shared(tmp_path, monkeypatch):
    (job := tmp_path / "jobs/ours").mkdir(parents=True)
    for folder, limit in ((job, "max"), (job.parent, 9000)):
        (folder / "memory.max").write_text(f"{limit}\n")
        (folder / "memory.current").write_text("6000\n")
        (folder / "memory.stat").write_text("anon 5000\ninactive_file 1000\n")
    (tmp_path / "own").write_text("0::/jobs/ours\n")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_free_bytes", memory._free_bytes.__wrapped__)
    assert memory.spare_bytes(4) == 500
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert memory.spare_bytes(64) == 1000


def test_a_checkpoint_and_a_publication_share_one_gather(tmp_path, copies, monkeypatch):
    run = Run(tmp_path / "saved").train_and_save(1)
    publisher = td.DeltaPublish(tmp_path / "served", run.tracker, every=1)
    publisher.publish(1)
    goes_on, write = threading.Event(), VersionLog.write

    def slow_to_publish(log, *args):
        assert "served" not in str(log) or goes_on.wait(30)
        return write(log, *args)

    monkeypatch.setattr(VersionLog, "write", slow_to_publish)
    with late_gathers():
        run.train().save(wait=False), publisher.publish(2)
        run.train()
        assert len(copies) == 4  # Two weights and their moments.
    run.save().train().save()  # Into the buffer that the publication would still be reading.
    goes_on.set()
    publisher.wait()
    assert_same(td.load_state_dict(tmp_path / "served"), run.saved[2][0])


def disagreeing(rank, path):
    """Rank 1 alone has an outside view for a while, and at last the replicas drift apart."""
    run = Run(path)
    model = ddp(run.model)
    with late_gathers(before_plan=True) as held:
        for run.step in range(1, 8):
            train_step(model, run.optimizers, make_batch(100 * rank + run.step))
            if run.step == 3:
                train_step(run.model, run.optimizers, make_batch(rank))
            if run.step == 6 and rank:
                run.view = VIEWS["numpy"](run.model.users.weight)
            run.save(wait=False)
        run.checkpoints.wait()
    dist.barrier()
    Run(path).assert_restores(run.saved)
    return len(held)


def test_ranks_that_disagree_find_out_behind_training(tmp_path):
    assert run_ranks(2, disagreeing, tmp_path) == [5, 5]


def failing_to_plan(rank, path):
    run, plan = Run(path).train_and_save(1), LocalPlanner.plan
    if rank == 1:
        LocalPlanner.plan = lambda *_: [][0]
    run.train().checkpoints.save(2)
    run.train()
    with pytest.raises(td.CheckpointError, match="IndexError"):
        run.checkpoints.wait()
    LocalPlanner.plan = plan
    Run(run.save().path).assert_restores(run.saved)


def test_a_rank_that_fails_behind_training_holds_no_other_up(tmp_path):
    run_ranks(2, failing_to_plan, tmp_path)


def behind_a_slow_store(rank, path):
    CONFIG.file_bytes, write = 1000, VersionLog.write
    run = Run(path, every=2, memory_budget=0).train_and_save(1)
    delays = [2.5] * rank
    VersionLog.write = lambda *args: (delays and time.sleep(delays.pop()), write(*args))[1]
    with td.FullSync(range(5), 1.5, hooks=[run.checkpoints], prefetch=0) as batches:
        for _ in batches:
            train_step(run.model, run.optimizers, make_batch(batches.step))
    assert not delays and run.checkpoints.stats()["total_stall_seconds"] > 2 * rank


def test_an_update_that_waits_for_a_slow_store_is_no_late_step(tmp_path):
    run_ranks(2, behind_a_slow_store, tmp_path)


def test_an_update_does_not_wait_for_ever(tmp_path, monkeypatch):
    run, goes_on, plan = (
        Run(tmp_path, timeout=1).train_and_save(1),
        threading.Event(),
        LocalPlanner.plan,
    )
    monkeypatch.setattr(LocalPlanner, "plan", lambda *args: goes_on.wait(30) and plan(*args))
    before = snapshot(run.train().save(wait=False).model)
    with pytest.raises(td.CheckpointError, match="still needs the tables after 1 s"):
        run.train()
    goes_on.set()
    assert_same(snapshot(run.model), before)
    assert_all_restore(run)


@pytest.mark.parametrize("kind", [td.DeltaCheckpointing, td.DeltaPublish])
def test_stats_are_of_the_last_commit_and_need_no_wait(tmp_path, kind):
    run = Run(tmp_path / "unused")
    hook = kind(tmp_path / "log", run.tracker, every=1)
    write = getattr(hook, "maybe_save", None) or hook.maybe_publish
    assert set(hook.stats().values()) == {0}
    write(run.train().step), write(run.train().step)
    wait_until(lambda: hook.stats()["versions"] == 2, "the commit")
    stats, batch, versions = hook.stats(), make_batch(2), td.list_versions(tmp_path / "log")
    assert (stats["step"], stats["bytes"]) == (2, versions[1].nbytes)
    assert stats["rows"] == len(batch["user"].unique()) + len(batch["item"].unique())
    assert stats["total_bytes"] == sum(version.nbytes for version in versions)
    assert (
        0 < stats["stall_seconds"] < stats["total_stall_seconds"] and stats["durable_seconds"] > 0
    )
    assert {type(value) for value in stats.values()} == {int, float}
    hook.close()
