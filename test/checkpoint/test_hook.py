"""Saving and restoring when things go wrong, and when they are asked for wrongly."""

import errno
import gc
import json
import resource
import shutil
import signal
import tracemalloc
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchdelta as td
from test.support.loops import resources
from test.support.models import Towers, assert_same, make_batches, train_step
from test.support.ranks import KILLED, die, logged, run_ranks
from test.support.runs import Run, file_of, flip_bit
from torchdelta.storage.directory import Directory
from torchdelta.storage.log import VersionLog


def steps(path):
    return [version.step for version in td.list_versions(path)]


def test_a_first_run_restores_nothing_and_creates_nothing(tmp_path):
    assert Run(tmp_path / "new").restore().step is None
    assert td.list_versions(tmp_path / "new") == [] == list(tmp_path.iterdir())


def test_versions_are_listed_with_their_sizes(tmp_path):
    run = Run(tmp_path).train_and_save(2)
    run.checkpoints.save()
    run.checkpoints.wait()
    versions = td.list_versions(tmp_path)
    listed = [(version.number, version.step, version.kind) for version in versions]
    assert listed == [(1, 1, "base"), (2, 2, "delta"), (3, 3, "delta")]
    for version, folder in zip(versions, sorted(tmp_path.glob("0*")), strict=True):
        assert version.nbytes == sum(file.stat().st_size for file in folder.iterdir())


def test_load_state_dict_gives_the_plain_model(tmp_path):
    run = Run(tmp_path, Towers(norm=True)).train_and_save(3)
    assert_same(td.load_state_dict(tmp_path), run.saved[3][0])
    assert_same(td.load_state_dict(str(tmp_path), 2), run.saved[2][0])
    with pytest.raises(td.CheckpointError, match=r"no version at step 7\. Its steps: 1, 2, 3"):
        td.load_state_dict(tmp_path, 7)
    with pytest.raises(td.CheckpointError, match="no versions"):
        td.load_state_dict(tmp_path / "nothing")


def test_any_fsspec_file_system(tmp_path):
    run = Run(f"memory://{tmp_path.name}", keep=2).train_and_save(3)
    Run(run.path).assert_restores(run.saved)


def test_going_on_from_an_older_step_starts_a_branch_whose_versions_win(tmp_path):
    run = Run(tmp_path).train_and_save(4)
    run.tracker.clear()
    run.restore(2)
    assert len(run.tracker.get_unique_ids()["users"]) == len(run.model.users.weight)
    run.train(rank=5).save()
    assert (steps(tmp_path), run.kinds()[-1]) == ([1, 2, 3, 4, 3], "delta")
    assert Run(tmp_path).restore().step == 3
    Run(tmp_path).assert_restores(run.saved)


def test_another_runs_directory_is_refused_and_a_restore_takes_it_over(tmp_path):
    first, second = Run(tmp_path).train_and_save(2), Run(tmp_path)
    with pytest.raises(td.CheckpointError, match=r"another run's checkpoints.*`restore`"):
        second.save()
    second.restore()
    with pytest.raises(td.CheckpointError, match="taken over"):
        first.train().save()
    Run(tmp_path).assert_restores(second.train(rank=1).save().saved)
    assert steps(tmp_path) == [1, 2, 3]


def renamed():
    model = Towers()
    model.people = model._modules.pop("users")
    return model


def sgd(model):
    return [torch.optim.SGD(model.parameters(), lr=0.1)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": Towers(rows=99)}, r"users\.weight is float32 \[2000, 8\] .* \[99, 8\]"),
        ({"model": Towers().double()}, r"users\.weight is float32 .* float64"),
        ({"model": renamed()}, r"model lacks users\.weight; the version lacks people\.weight"),
        ({"model": nn.Linear(2, 2)}, "model lacks"),
        ({"optimizers": sgd}, "was Adagrad and is now SGD"),
        ({"optimizers": lambda m: []}, "1 optimizers and the tracker 0"),
        ({"optimizers": lambda m: [torch.optim.Adagrad(m.tables())]}, "optimizer 0 lacks head"),
        ({"optimizers": lambda m: [torch.optim.Adagrad([*m.parameters()][::-1])]}, "another order"),
        ({"extra": {"scaler": nn.Identity()}}, r"no extra\['scaler'\]"),
    ],
)
def test_a_checkpoint_of_something_else_changes_nothing(tmp_path, options, message):
    Run(tmp_path).train_and_save(2)
    other = Run(tmp_path, **options)
    before = other.state()
    with pytest.raises(td.CheckpointError, match=message):
        other.restore(fallback=True)
    assert_same(other.state(), before)


def test_an_extra_that_refuses_its_state_changes_nothing(tmp_path):
    Run(tmp_path, extra={"a": nn.Linear(1, 1), "b": nn.Linear(2, 2)}).train_and_save(1)
    extra = {"a": nn.Linear(1, 1), "b": nn.Linear(3, 3)}
    other = Run(tmp_path, extra=extra)
    before = other.state(), extra["a"].weight.item()
    with pytest.raises(td.CheckpointError, match=r"extra\['b'\] refused"):
        other.restore()
    assert_same((other.state(), extra["a"].weight.item()), before)


DAMAGE = {
    "is missing": lambda file: file.unlink(),
    "is damaged: it has": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "is damaged: its checksum": flip_bit,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("number", "label", "whole"), [(4, "state", 3), (3, "rows", 2)])
def test_damage_is_named_and_fallback_takes_the_newest_whole_step(
    tmp_path, damage, number, label, whole
):
    run, other = Run(tmp_path).train_and_save(4), Run(tmp_path)
    file, before = file_of(tmp_path, number, label), other.state()
    DAMAGE[damage](file)
    with pytest.raises(td.CheckpointError, match=f"{file} {damage}.*whole is {whole}.*fallback"):
        other.restore()
    assert_same(other.state(), before)
    assert other.restore(fallback=True).step == whole
    assert_same(other.state(), run.saved[whole])
    Run(tmp_path).assert_restores(other.train().save().saved)


def test_a_damaged_base_leaves_nothing_to_fall_back_on(tmp_path):
    Run(tmp_path).train_and_save(3)
    flip_bit(file_of(tmp_path, 1, "tables"))
    with pytest.raises(td.CheckpointError, match="No older step is whole"):
        Run(tmp_path).restore(fallback=True)


def test_a_manifest_from_a_newer_format_is_not_fallen_back_from(tmp_path):
    Run(tmp_path).train_and_save(2)
    file = file_of(tmp_path, 2, "manifest")
    file.write_text(json.dumps({**json.loads(file.read_text()), "format": 99}))
    with pytest.raises(td.CheckpointError, match=f"{file} has format 99.*Upgrade"):
        Run(tmp_path).restore(fallback=True)


def one_ranks_file_is_damaged(rank, path):
    Run(path).train_and_save(2)
    if rank == 0:
        flip_bit(file_of(path, 2, "rank1-state"))
    dist.barrier()
    with pytest.raises(td.CheckpointError, match="rank1-state"):
        Run(path).restore()
    return Run(path).restore(fallback=True).step


def test_ranks_agree_on_damage_that_one_alone_meets(tmp_path):
    assert run_ranks(2, one_ranks_file_is_damaged, tmp_path) == [1, 1]


def disk_fills(rank, path, culprit):
    run, errors = Run(path), []
    model = nn.parallel.DistributedDataParallel(run.model) if dist.is_initialized() else run.model
    limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    with td.FullSync(make_batches(6, rank), hooks=[run.checkpoints]) as batches:
        while batches.epoch == 0:
            try:
                for batch in batches:
                    train_step(model, run.optimizers, batch)
                    run.saved[batches.step] = run.state()
                    if (rank, batches.step) == (culprit, 2):
                        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limit[1]))
            except td.CheckpointError as error:
                resource.setrlimit(resource.RLIMIT_FSIZE, limit)
                errors.append((batches.step, str(error)))
    assert steps(path) == [1, 4, 5, 6]
    Run(path).assert_restores({step: run.saved[step] for step in steps(path)})
    return errors


@pytest.mark.parametrize(("size", "culprit"), [(1, 0), (3, 0), (3, 2)])
def test_a_failed_write_is_told_to_all_and_the_next_delta_has_its_rows(tmp_path, size, culprit):
    errors, *others = run_ranks(size, disk_fills, tmp_path, culprit)
    ((step, text),) = errors
    assert others == [errors] * (size - 1) and step == 3
    assert "step 2 was not written" in text and f"rank {culprit} met OSError" in text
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
        write = Directory.write
        Directory.write = lambda *args: (write(*args), die())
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
    ((early, late),) = run_ranks(1, five_hundred_saves, tmp_path, deadline=200)
    assert late[0] == early[0] and late[1] <= early[1] + 10 and late[2] < early[2] + 200_000


def test_restore_and_save_after_shutdown(tmp_path):
    run = Run(tmp_path)
    with td.FullSync([1, 2], hooks=[run.checkpoints]) as batches:
        list(batches)
    assert (run.checkpoints.restore(step=1), batches.step) == (1, 2)
    assert (run.checkpoints.restore(batches, 1), batches.step) == (1, 1)
    run.checkpoints.save()
    assert steps(tmp_path) == [1, 2, 1]


def test_an_extra_that_is_left_out_is_warned_of(tmp_path):
    Run(tmp_path, extra={"old": nn.Identity()}).save()
    with logged() as messages:
        Run(tmp_path).restore()
    assert "['old']" in messages[0]


class Opaque(nn.Identity):
    def state_dict(self):
        return {"function": len}


@pytest.mark.parametrize(
    ("arguments", "kind", "names"),
    [
        ({"path": None}, TypeError, "path"),
        ({"path": ""}, ValueError, "path"),
        ({"tracker": Towers()}, TypeError, "tracker"),
        ({"every": 0}, ValueError, "every"),
        ({"every": 1.5}, TypeError, "every"),
        ({"every": timedelta(0)}, ValueError, "every"),
        ({"keep": 0}, ValueError, "keep"),
        ({"keep": "all"}, TypeError, "keep"),
        ({"extra": [nn.Identity()]}, TypeError, "extra"),
        ({"extra": {"step": 3}}, TypeError, "state_dict"),
        ({"extra": {"a": Opaque()}}, TypeError, r"extra\['a'\]\['function'\]"),
        ({"on_signal": "SIGTERM"}, TypeError, "on_signal"),
        ({"on_signal": signal.SIGKILL}, ValueError, "cannot be caught"),
    ],
)
def test_bad_arguments(tmp_path, arguments, kind, names):
    with pytest.raises(kind, match=names):
        td.DeltaCheckpointing(
            **{"path": tmp_path, "tracker": td.DeltaTracker(Towers()), "every": 1, **arguments}
        )


def test_bad_arguments_to_restore(tmp_path):
    with pytest.raises(TypeError, match="`step=`"):
        Run(tmp_path).checkpoints.restore(5)
    with pytest.raises(ValueError, match="step"):
        Run(tmp_path).restore(-1)
