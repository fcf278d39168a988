"""Whatever the model and the optimizer, a restored step has the bits that were live."""

import threading

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim

import torchdelta as td
from test.support.logs import files_of, steps
from test.support.models import ROWS, Towers, assert_same, ddp, make_batch, make_batches, snapshot
from test.support.ranks import logged, run_ranks
from test.support.runs import Run
from torchdelta.config import CONFIG
from torchdelta.storage.log import VersionLog


class Tied(Towers):
    def __init__(self, **options):
        super().__init__(**options)
        self.output = nn.Linear(8, ROWS, bias=False)
        self.output.weight = self.users.weight

    def forward(self, batch):
        return super().forward(batch) + self.output(self.users(batch["user"])).logsumexp(1).mean()


class Penalised(Towers):
    def forward(self, batch):
        return super().forward(batch) + self.items.weight.square().mean()


class Negatives(Towers):
    def forward(self, batch):
        return super().forward(batch) + self.users(torch.randint(ROWS, (5,))).square().mean()


class SharedTable(Towers):
    def __init__(self, **options):
        super().__init__(**options)
        self.items.weight = self.users.weight


class SameShortNames(Towers):
    def __init__(self, **options):
        super().__init__(**options)
        self.inner = Towers(**options)

    def forward(self, batch):
        return super().forward(batch) + self.inner({**batch, "user": batch["user"] // 2})


class EmptyBags(Towers):
    def forward(self, batch):
        offsets = torch.zeros(3, dtype=torch.int64)
        return self.items(offsets[:0], offsets).sum() + self.users(batch["user"]).square().mean()


def split(table_optimizer, **options):
    def build(model):
        tables = {
            m.weight: 0 for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)
        }
        rest = [parameter for parameter in model.parameters() if parameter not in tables]
        return [table_optimizer(list(tables), lr=0.05, **options), optim.Adam(rest)]

    return build


# Each with whether its gradients are sparse, and whether its deltas are small.
OPTIMIZERS = {
    "SGD": (split(optim.SGD), True, True),
    "Adagrad": (split(optim.Adagrad, initial_accumulator_value=0.1), True, True),
    "SparseAdam": (split(optim.SparseAdam), True, True),
    "dense SGD": (split(optim.SGD), False, True),
    "dense Adagrad": (split(optim.Adagrad, lr_decay=0.1), False, True),
    "fused Adagrad": (split(optim.Adagrad, fused=True), False, True),
    "sparse momentum": (split(optim.SGD, momentum=0.9), True, True),
    "momentum": (split(optim.SGD, momentum=0.9, nesterov=True), False, True),
    "weight decay": (split(optim.SGD, weight_decay=0.1), False, False),
    "Adam": (split(optim.Adam, amsgrad=True), False, True),
    "AdamW": (split(optim.AdamW, fused=True), False, False),
    "RMSprop": (split(optim.RMSprop), False, True),
    "Adafactor": (split(optim.Adafactor), False, True),
}
ACTIONS = ["step", "step", "step", "save", "save", "evaluate", "edit", "mark", "restore"]


@settings(max_examples=120)
@given(
    kind=st.sampled_from(
        [Towers, Tied, Penalised, Negatives, SharedTable, SameShortNames, EmptyBags]
    ),
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    options=st.sampled_from([{}, {"max_norm": 1.0}, {"padding_idx": 3}, {"norm": True}]),
    dtype=st.sampled_from([torch.float32, torch.float32, torch.bfloat16, torch.float64]),
    actions=st.lists(st.sampled_from(ACTIONS), min_size=4, max_size=14),
)
def test_every_restored_step_equals_a_live_copy(
    tmp_path_factory, kind, optimizer, options, dtype, actions
):
    build, sparse, _ = OPTIMIZERS[optimizer]
    if kind in (Tied, Penalised) and sparse:
        build, sparse = OPTIMIZERS["dense Adagrad"][:2]
    if kind in (Tied, Penalised, Negatives, SharedTable) and "max_norm" in options:
        options = {}  # Torch cannot differentiate through a second renormalisation.

    if (
        sparse
        and dtype is torch.bfloat16
        and (kind in (Negatives, SharedTable) or "mom" in optimizer)
    ):
        dtype = torch.float32  # Nor can it add two sparse tensors of this type.

    def new_run():
        return Run(path, kind(sparse=sparse, **options).to(dtype), build)

    path = tmp_path_factory.mktemp("log")
    run = new_run().save()
    for index, action in enumerate([*actions, "save"]):
        if action == "step":
            run.train()
        elif action == "save":
            run.save(wait=False)
        elif action == "evaluate":
            with torch.no_grad():
                run.model(make_batch(500 + index))
        elif action == "edit":
            run.model.users.weight.detach()[index] += 1
        elif action == "mark":
            run.model.items.weight.data[index] += 1
            run.tracker.mark("items", [index])
        else:
            run.assert_restores(dict([list(run.saved.items())[index % len(run.saved)]]))
    run.checkpoints.wait()
    new_run().assert_restores(run.saved)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_deltas_are_small_or_else_a_warning_says_why(tmp_path, optimizer):
    build, sparse, small = OPTIMIZERS[optimizer]
    with logged() as messages:
        run = Run(tmp_path, Towers(width=64, sparse=sparse), build).train_and_save(3)
    base, *_, last = td.list_versions(tmp_path)
    assert (last.nbytes < base.nbytes / 10, not messages) == (small, small)
    Run(tmp_path, Towers(width=64, sparse=sparse), build).assert_restores(run.saved)


def sized_delta(rank, path, size):
    run = Run(path, Towers(rows=100_000, width=32))
    if size > 1:
        run.model = ddp(run.model)
    run.train().save().tracker.clear()
    run.train(4, rank, size=512, rows=100_000).save()
    return sum(map(len, run.tracker.get_unique_ids().values()))


@pytest.mark.parametrize("size", [1, 3])
def test_a_delta_is_its_rows_their_ids_and_little_more(tmp_path, size):
    rows, *_ = run_ranks(size, sized_delta, tmp_path, size)
    payload = rows * (2 * 32 * 4 + 8)
    assert payload < td.list_versions(tmp_path)[-1].nbytes <= 1.05 * payload


def sparse_under_ddp(rank, path):
    """With one parameter gloo reduces one gradient at a time, which is safe."""
    table = nn.Embedding(ROWS, 8, sparse=True)
    run = Run(path, nn.parallel.DistributedDataParallel(table))
    for run.step in range(3):
        run.model(make_batch(10 * rank + run.step)["user"]).sum().backward()
        run.optimizers[0].step(), run.optimizers[0].zero_grad()
        run.save()
    run.assert_restores(run.saved)


def test_a_sparse_gradient_under_ddp_marks_every_ranks_rows(tmp_path):
    run_ranks(2, sparse_under_ddp, tmp_path)
    assert 8 < VersionLog(tmp_path).manifest(3).rows_by_table()[""] <= 16


def differing_marks(rank, path):
    run = Run(path, Towers()).save()
    # Every rank makes the same edit, and each declares only a part of it.
    run.model.users.weight.data[:3] += 1
    run.model.items.weight.data += 1
    run.tracker.mark("users", [rank])
    run.tracker.mark("items", None if rank == 1 else [0])
    run.step = 1
    Run(path).assert_restores(run.save().saved)


def test_a_row_is_dirty_when_any_rank_says_so(tmp_path):
    run_ranks(3, differing_marks, tmp_path)


def test_no_later_update_appears_in_a_version_being_written(tmp_path, monkeypatch):
    run, gate, write = Run(tmp_path).train().save(), threading.Event(), VersionLog.write
    monkeypatch.setattr(VersionLog, "write", lambda *args: gate.wait(30) and write(*args))
    run.train().save(wait=False)
    run.step -= 1  # The same rows again.
    run.train(3)
    assert len(td.list_versions(tmp_path)) == 1
    gate.set()
    run.checkpoints.wait()
    Run(tmp_path).assert_restores(run.saved)


def in_many_files(rank, path):
    CONFIG.file_bytes = 10_000
    run = Run(path).train_and_save(3, size=100)
    Run(path).assert_restores(run.saved)


@pytest.mark.parametrize("size", [1, 3])
def test_tables_too_large_to_copy_are_written_from_the_model_in_parts(tmp_path, size):
    run_ranks(size, in_many_files, tmp_path)
    files = files_of(tmp_path, VersionLog(tmp_path).manifest(1))
    assert len(files) > 20 and sum(file.nbytes for file in files) < 1.5 * 4 * ROWS * 8 * 4


def test_a_long_run_rebases_and_keep_deletes_what_is_not_needed(tmp_path):
    run = Run(tmp_path, keep=3).train_and_save(40, size=64)
    versions = td.list_versions(tmp_path)
    assert versions[0].kind == "base" and versions[0].step > 20
    assert len(list(tmp_path.glob("0*"))) == len(versions)
    Run(tmp_path).assert_restores({step: run.saved[step] for step in (38, 39, 40)})


def test_lazy_optimizer_state_is_created_and_dropped(tmp_path):
    run = Run(tmp_path, optimizers=split(optim.SparseAdam)).save().train().save()
    run.assert_restores(run.saved)
    assert not run.restore(0).optimizers[0].state


class Master(optim.SGD):
    """Keeps float32 state, and text, for parameters of any type."""

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter].update(copy=torch.rand(parameter.shape), note="kept")


def test_state_of_another_dtype_and_parameters_outside_the_model(tmp_path):
    def new_run():
        loose = nn.Parameter(torch.rand(3))
        return Run(
            tmp_path, Towers().bfloat16(), lambda m: [Master([*m.parameters(), loose])]
        ), loose

    (run, loose), (other, other_loose) = new_run(), new_run()
    other.assert_restores(run.train().save().saved)
    assert_same(other_loose, loose)


def scaled_run(path, stop_at=None):
    torch.manual_seed(0)
    run = Run(path / "unused", Towers(sparse=False))
    scaler, (optimizer,) = torch.amp.GradScaler("cpu", growth_interval=2), run.optimizers
    checkpoints = td.DeltaCheckpointing(path, run.tracker, every=1, extra={"scaler": scaler})
    with td.FullSync(make_batches(8), hooks=[checkpoints]) as batches:
        checkpoints.restore(batches)
        for batch in batches:
            optimizer.zero_grad()
            scaler.scale(run.model(batch) * (torch.inf if batches.step == 3 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
            if batches.step == stop_at:
                break
    return snapshot(run.model, optimizer, scaler)


def test_a_step_that_a_scaler_skips(tmp_path):
    expected = scaled_run(tmp_path / "whole")
    assert steps(tmp_path / "whole") == [1, 2, 4, 5, 6, 7, 8]
    scaled_run(tmp_path / "cut", stop_at=5)
    assert_same(scaled_run(tmp_path / "cut"), expected)


def test_checkpoints_keep_coming_when_a_gradient_is_never_cleared(tmp_path):
    run = Run(tmp_path, Towers(rows=10))
    run.model(make_batch(0, rows=10)).backward()
    with logged() as messages, td.FullSync(range(67), hooks=[run.checkpoints]) as batches:
        list(batches)
    assert steps(tmp_path) == [65, 66, 67]
    assert len(messages) == 1
    restored = Run(tmp_path, Towers(rows=10)).restore().model
    assert_same([p.grad for p in restored.parameters()], [p.grad for p in run.model.parameters()])


def test_a_fused_optimizer_with_a_transposed_parameter(tmp_path):
    def new_run():
        model = Towers(sparse=False)
        model.users.weight = nn.Parameter(torch.rand(8, ROWS).T)
        return Run(tmp_path, model, lambda m: [optim.Adam(m.parameters(), 0.01, fused=True)])

    run = new_run().train(2).save()
    assert_same(new_run().restore().train(2).state(), run.train(2).state())


def edit_on_one_rank(rank, path):
    run = Run(path, Towers(rows=50_000)).save()
    run.model.users.weight.detach()[101] += rank
    run.step = 1
    Run(path, Towers(rows=50_000)).assert_restores(run.save().saved)


def test_an_edit_on_one_rank_stays_on_that_rank(tmp_path):
    run_ranks(2, edit_on_one_rank, tmp_path)
