"""Saving and restoring when things go wrong, and when they are asked for wrongly."""

import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchdelta as td
from test.support.fuzzing import rewrite_manifest
from test.support.logs import file_of, flip_bit, kinds, steps
from test.support.models import Towers, assert_same, make_batch
from test.support.ranks import logged, run_ranks
from test.support.runs import Run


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
    assert (steps(tmp_path), kinds(run.path)[-1]) == ([1, 2, 3, 4, 3], "delta")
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
    rewrite_manifest(file, lambda manifest: manifest.update(format=99, parts=None))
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
        ({"keep": 0}, ValueError, "`keep`.*None to keep all"),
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


class Vocabulary(Towers):
    def __init__(self, words):
        super().__init__()
        self.words = words

    def get_extra_state(self):
        return self.words

    def set_extra_state(self, words):
        if len(words) != len(self.words):
            raise ValueError("another vocabulary")
        self.words = words


def test_a_module_that_refuses_its_state_changes_nothing(tmp_path):
    Run(tmp_path, Vocabulary(["a", "b"])).train_and_save(1)
    assert Run(tmp_path, Vocabulary(["x", "y"])).restore().model.words == ["a", "b"]
    other = Run(tmp_path, Vocabulary(["x"]))
    before = other.state()
    with pytest.raises(td.CheckpointError, match="another vocabulary"):
        other.restore()
    assert_same(other.state(), before)


def test_fallback_never_goes_forward_into_a_branch_that_was_given_up(tmp_path):
    Run(tmp_path).train_and_save(4).restore(1).train().save()
    flip_bit(file_of(tmp_path, 5, "rows"))
    assert Run(tmp_path).restore(fallback=True).step == 2


def test_a_warm_start_on_new_data_saves_its_epochs_end(tmp_path):
    for _ in range(2):
        checkpoints = td.DeltaCheckpointing(tmp_path, td.DeltaTracker(Towers()), every=100)
        for _ in range(2):
            with td.FullSync([1, 2, 3], hooks=[checkpoints]) as batches:
                checkpoints.restore()
                list(batches)
    assert steps(tmp_path) == [3] * 4


def test_a_damaged_manifest_is_left_out_of_the_list(tmp_path):
    Run(tmp_path).train_and_save(2)
    flip_bit(file_of(tmp_path, 2, "manifest"))
    with logged() as messages:
        assert steps(tmp_path) == [1]
    assert "0000000002/manifest.json is damaged" in messages[0]


def test_a_spent_sparse_gradient_comes_back_in_memory_of_its_own(tmp_path):
    run = Run(tmp_path).train()
    run.model.zero_grad(set_to_none=False)
    run.save().restore().model(make_batch(2)).backward()
    assert_same(run.state(), run.saved[1])


@pytest.mark.parametrize("path", ["file", "file/ckpt", "link", "link/ckpt"])
def test_a_path_that_can_hold_no_checkpoints_is_no_fresh_start(tmp_path, path):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    with pytest.raises(td.CheckpointError, match="not a directory"):
        Run(tmp_path / path).restore()
