"""Every optimizer of torch resumes on the same bits, alone, under DDP and under FSDP2."""

import pytest
import torch
import torch.distributed as dist
from torch import optim
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import torchdelta as td
from test.support.models import ROWS, Towers, assert_same, ddp, make_batch, train_step
from test.support.ranks import logged, run_ranks
from test.support.runs import Run
from torchdelta.storage.log import VersionLog

KINDS = [
    kind
    for kind in vars(optim).values()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and kind is not optim.Optimizer
]


def train(run, model, rank, steps):
    (optimizer,) = run.optimizers
    for run.step in steps:

        def loss():
            optimizer.zero_grad()
            # LBFGS goes by the loss too, which DDP does not average.
            seed = run.step + 100 * rank * (not isinstance(optimizer, optim.LBFGS))
            (value := model(make_batch(seed, rows=200))).backward()
            return value

        optimizer.step(loss)
        run.checkpoints.save(run.step)
    run.checkpoints.close()


def resume_each(rank, path):
    def new_run(kind):
        def build(model):
            if kind is optim.LBFGS:
                return [kind(model.parameters(), lr=0.1, max_iter=2)]
            matrices = [each for each in model.parameters() if each.dim() == 2]
            return [kind(matrices if kind.__name__ == "Muon" else model.parameters())]

        run = Run(path / kind.__name__, Towers(200, sparse=False), build)
        return run, ddp(run.model)

    for kind in KINDS:
        if kind is not optim.SparseAdam:  # It takes no dense layer.
            (first, model), (second, resumed) = new_run(kind), new_run(kind)
            train(first, model, rank, range(1, 7))
            second.restore(3)
            train(second, resumed, rank, range(4, 7))
            assert_same(second.state(), first.state(), kind.__name__)
            assert_same(new_run(kind)[0].restore().state(), first.state(), kind.__name__)


@pytest.mark.parametrize("size", [1, 2])
def test_each_of_torchs(tmp_path, size):
    assert len(KINDS) >= 14
    run_ranks(size, resume_each, tmp_path)


def sharded_run(path, kind):
    torch.manual_seed(0)
    model = fully_shard(
        Towers(sparse=False), mesh=init_device_mesh("cpu", (dist.get_world_size(),))
    )
    return Run(
        path, model, lambda model: [kind(model if kind is td.LazyAdamW else model.parameters())]
    )


def whole_state(run):
    states = [run.model.state_dict(), *run.optimizers[0].state_dict()["state"].values()]
    return [
        {k: v.full_tensor() if v.dim() else v.clone() for k, v in each.items()} for each in states
    ]


def under_fsdp(rank, path, expected=None):
    states = {}
    for kind in (td.LazyAdamW, optim.Adam, optim.AdamW):
        run = sharded_run(path / kind.__name__, kind)
        if expected:
            assert_same(whole_state(run.restore()), expected[kind.__name__])
        with logged() as messages:
            train(run, run.model, rank, range(run.step + 1, run.step + 5))
        assert sum("'users' is written whole" in each for each in messages) == (kind is optim.AdamW)
        states[kind.__name__] = whole_state(run)
        assert_same(whole_state(sharded_run(run.path, kind).restore()), states[kind.__name__])
        *_, last = VersionLog(run.path).manifests()
        rows = last.tensors["model/users.weight"].rows
        assert rows == ROWS if kind is optim.AdamW else 0 < rows <= 200
    if not expected:
        with_one_busy_shard(rank, path / "busy")
    return states


def with_one_busy_shard(rank, path):
    run = sharded_run(path, td.LazyAdamW)
    run.optimizers[0].param_groups[0]["lr"] = 0.5
    publisher = td.DeltaPublish(path / "served", run.tracker, every=1, dtype="int8")
    for step in range(2):
        train_step(run.model, run.optimizers, make_batch(2 * step + rank, 600, 700))
        publisher.publish(step)
    publisher.close()
    users = VersionLog(path / "served").manifest(2).tensors["model/users.weight"]
    assert ROWS / 4 < users.rows < ROWS / 2 and users.codec == "int8"
    stored = td.load_state_dict(path / "served")["users.weight"]
    torch.testing.assert_close(stored, whole_state(run)[0]["users.weight"], atol=0.02, rtol=0)


def test_fsdp2_writes_the_rows_that_changed_and_resumes_on_three_ranks(tmp_path):
    states, _ = run_ranks(2, under_fsdp, tmp_path)
    run_ranks(3, under_fsdp, tmp_path, states)


@pytest.mark.parametrize("is_extra", [False, True])
def test_one_that_no_checkpoint_would_store_is_warned_of_once(tmp_path, is_extra):
    optimizer = optim.Adagrad((model := Towers()).parameters())
    run = Run(tmp_path, model, lambda _: [], extra={"it": optimizer} if is_extra else None)
    with logged() as messages:
        for seed in range(2):
            train_step(run.model, optimizer, make_batch(seed))
    assert ["Adagrad, so checkpoints lack" in each for each in messages] == [True] * (not is_extra)
