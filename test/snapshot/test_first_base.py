"""The base that is copied from a run's first steps on."""

import threading
import time

import pytest
import torch

import torchdelta as td
from test.support.crashes import assert_no_litter
from test.support.logs import kinds
from test.support.models import Towers, assert_same, ddp, make_batch, train_step
from test.support.ranks import run_ranks, wait_until
from test.support.runs import Run, adagrad
from test.support.streaming import FILE_BYTES, SlowCopy, copy_threads
from torchdelta._compat import address_of
from torchdelta.config import CONFIG
from torchdelta.snapshot import gather
from torchdelta.storage.log import COPY, VersionLog


@pytest.fixture(autouse=True)
def small_files(monkeypatch):
    monkeypatch.setattr(CONFIG, "file_bytes", FILE_BYTES)


def train(run, steps, after_step=lambda: None):
    for _ in range(steps):
        run.train(size=60)
        run.saved[run.step] = run.state()
        run.checkpoints.maybe_save(run.step)
        after_step()
    return run


def copied(path, steps=2, **options):
    run = train(Run(path, every=5, **options), steps)
    wait_until(lambda: not copy_threads(), "the copy to end")
    return run


def is_on_a_copy(path):
    return VersionLog(path).manifest(1).base_parts is not None


def assert_last_restores(run, **options):
    run.checkpoints.close()
    assert_no_litter(run.path)
    Run(run.path, **options).assert_restores({run.step: run.saved[run.step]})


def sparse_adam(model):
    return [torch.optim.SparseAdam(model.tables()), torch.optim.Adam(model.head.parameters())]


def beside_training(rank, root):
    CONFIG.file_bytes = FILE_BYTES
    run = Run(root / "saved", every=8, keep=1)
    model = ddp(run.model)
    publisher = td.DeltaPublish(root / "served", run.tracker, every=8)
    source = [make_batch(100 * rank + number, 30) for number in range(16)]
    with td.FullSync(source, hooks=[run.checkpoints, publisher]) as batches:
        with pytest.MonkeyPatch.context() as patch, SlowCopy(patch) as copy:
            for _, batch in zip(range(7), epoch := iter(batches), strict=False):
                train_step(model, run.optimizers, batch)
                copy.allow(1)  # So rows change both before and after they are copied.
            assert copy_threads() and not td.list_versions(run.path)
        for batch in epoch:
            train_step(model, run.optimizers, batch)
            run.saved[batches.step] = run.state()
    Run(run.path).assert_restores({step: run.saved[step] for step in (8, 16)})
    assert_same(td.load_state_dict(root / "served", 8), run.saved[8][0])


@pytest.mark.parametrize("size", [1, 2])
def test_the_first_version_patches_it(tmp_path, cli, size):
    run_ranks(size, beside_training, tmp_path)
    for path in (tmp_path / "saved", tmp_path / "served"):
        assert is_on_a_copy(path) and kinds(path) == ["base", "delta"]
        assert cli.json("verify", path)["damage"] == cli.json("gc", path)["files"] == []
        cli.json("compact", path)
        assert cli.json("gc", path, "--keep", 1)["versions"] == [1]


@pytest.mark.parametrize("optimizers", [adagrad, sparse_adam])
def test_training_does_not_wait_for_that_versions_write(tmp_path, monkeypatch, optimizers):
    run, goes_on, write = (
        copied(tmp_path, optimizers=optimizers),
        threading.Event(),
        VersionLog.write,
    )
    monkeypatch.setattr(VersionLog, "write", lambda *args: goes_on.wait(30) and write(*args))
    assert train(run, 5).step == 7 and not td.list_versions(tmp_path)
    goes_on.set()
    assert_last_restores(train(run, 3), optimizers=optimizers)


def test_a_step_that_is_due_before_it_has_ended_waits_for_the_rest(tmp_path, monkeypatch):
    with SlowCopy(monkeypatch) as copy:
        run = train(Run(tmp_path, every=3), 2)
        threading.Timer(0.1, copy.allow, [1000]).start()
        train(run, 1)
        assert not copy_threads()
    assert_last_restores(run)
    assert is_on_a_copy(tmp_path)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda run: run.model.users.weight.data.mul_(2),
        lambda run: next(run.path.glob(f"*/*-{COPY}*")).unlink(),
    ],
)
def test_a_copy_that_will_not_do_costs_no_version(tmp_path, spoil):
    spoil(run := copied(tmp_path))
    assert_last_restores(train(run, 3))
    assert not is_on_a_copy(tmp_path)


def with_tables_of_their_own(rank, path):
    CONFIG.file_bytes = FILE_BYTES
    run = Run(path, every=5)
    run.model.users.weight.data[[0, -1]] += rank
    assert_last_restores(train(run, 5))


def test_ranks_whose_tables_differ_in_rows_that_are_never_dirty_keep_their_own(tmp_path):
    run_ranks(2, with_tables_of_their_own, tmp_path)


def test_a_move_to_shared_memory_waits_for_the_rows_that_are_being_read(tmp_path, monkeypatch):
    is_reading, real, addresses = threading.Event(), gather._copy, []

    def slow(source, *more):
        if not is_reading.is_set():
            addresses.append(address_of(source))
            is_reading.set(), time.sleep(0.2)
            addresses.append(address_of(source))
        real(source, *more)

    monkeypatch.setattr(gather, "_copy", slow)
    run = train(Run(tmp_path, every=5), 2)
    assert is_reading.wait(30) and run.model.items.weight.share_memory_().is_shared()
    assert_last_restores(train(run, 3))
    assert addresses[0] == addresses[1]


def test_a_nan_that_only_the_copy_has_is_found(tmp_path):
    model = Towers(rows=2001)
    model.users.weight.data[2000] = torch.nan
    train(copied(tmp_path, model=model), 3).checkpoints.close()
    assert is_on_a_copy(tmp_path)
    assert VersionLog(tmp_path).manifest(1).non_finite == {"model/users.weight"}
    publisher = td.DeltaPublish(tmp_path / "served", td.DeltaTracker(model), every=3)
    with pytest.raises(td.CheckpointError, match="NaN"):
        list(map(publisher.maybe_publish, (1, 2, 3)))


def test_runs_that_end_before_their_first_version_leave_one_copy_at_most(tmp_path):
    runs = [copied(tmp_path) for _ in range(3)]
    assert len({file.name[:16] for file in tmp_path.glob("*/*")}) == 1
    runs[-1].checkpoints.close()
    assert not list(tmp_path.glob("*/*")) and runs[0].checkpoints.restore() is None
    assert_last_restores(train(runs[0], 3))


def test_a_log_in_use_gets_no_copy_and_loses_nothing(tmp_path):
    first = train(copied(tmp_path), 3)
    first.checkpoints.close()
    before = set(tmp_path.glob("*/*"))
    with pytest.raises(td.CheckpointError, match="another run's"):
        train(copied(tmp_path), 3)
    assert set(tmp_path.glob("*/*")) == before
