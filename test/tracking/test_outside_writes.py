"""Writes that no lookup and no optimizer's update explains."""

import io
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchdelta as td
from test.support.models import ROWS, Towers, assert_same, ddp, make_batch, train_step
from test.support.ranks import logged, run_ranks
from test.support.runs import Run
from test.support.writes import EDITS, VIEWS, from_another_process, scans
from torchdelta._compat import is_write_flag_set
from torchdelta.storage.chunks import Chunk
from torchdelta.storage.log import VersionLog
from torchdelta.tracking.row_hashes import RowHashes


class Zch(Towers):
    def __init__(self):
        super().__init__()
        self.users = td.ZchEmbedding(ROWS, 8)


def rows_written(run):
    *_, newest = VersionLog(run.path).manifests()
    return newest.rows_by_table()["users"]


def sum_of(run):
    return run.optimizers[0].state[run.model.users.weight]["sum"]


TARGETS = {"weight": lambda run: run.model.users.weight, "state": sum_of}


@pytest.mark.parametrize("kind", [Towers, Zch])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_reaches_checkpoints_and_replicas_and_later_ones_cost_their_rows(
    tmp_path, kind, target, edit
):
    run, replica = Run(tmp_path / "saved", kind()), kind()
    publisher = td.DeltaPublish(tmp_path / "served", run.tracker, every=1)
    subscriber = td.Subscriber(tmp_path / "served", replica)
    for row in (None, 1500, 1600):
        run.train()
        if row:
            edit(TARGETS[target](run), row)
        run.train().save()
        publisher.publish(), publisher.wait(), subscriber.poll()
        assert_same(replica.state_dict(), run.saved[run.step][0])
    assert rows_written(run) <= 17
    Run(run.path, kind()).assert_restores(run.saved)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize("is_older", [True, False], ids=["before the tracker", "after it"])
def test_a_view_that_is_kept(tmp_path, target, view, is_older):
    run = Run(tmp_path / "unused").train()
    kept = VIEWS[view](TARGETS[target](run))
    if is_older:
        model, optimizers = run.model, run.optimizers
        del run
        run = Run(tmp_path / "log", model, lambda _: optimizers)
    for row in range(1500, 1504):
        run.train().save()
        kept[row] += 1
    assert rows_written(run.train().save()) <= 9
    del kept
    with scans() as made:
        run.train_and_save(1)
        made.clear()
        run.train_and_save(2)
    assert not made
    Run(run.path).assert_restores(run.saved)


def hogwild(_, path):
    run = Run(path).train_and_save(1)
    for row in (5, 6, 7):
        from_another_process(run.model.users.weight, row)
        run.step += 1
        run.save()
    assert rows_written(run) == 1
    Run(path).assert_restores(run.saved)


def test_another_process_over_shared_memory(tmp_path):
    run_ranks(1, hogwild, tmp_path)


def add_noise(run):
    run.model.users.weight.grad.data[1500] += 1


def clamp(run):
    run.model.users.weight.data[1500] += 1


@pytest.mark.parametrize("where", ["pre-hook", "post-hook", "closure"])
def test_code_that_runs_inside_the_optimizers_step(tmp_path, where):
    run = Run(tmp_path, Towers(sparse=False)).train_and_save(1)
    (optimizer,) = run.optimizers
    register = {
        "pre-hook": lambda: optimizer.register_step_pre_hook(lambda *_: add_noise(run)),
        "post-hook": lambda: optimizer.register_step_post_hook(lambda *_: clamp(run)),
    }

    def closure():
        optimizer.zero_grad()
        run.model(make_batch(run.step)).backward()
        clamp(run)

    handle = register[where]() if where in register else None
    for _ in range(3):
        run.step += 1
        optimizer.step(closure) if handle is None else run.train()
        run.save()
    assert rows_written(run) <= 17
    Run(tmp_path, Towers(sparse=False)).assert_restores(run.saved)


def test_a_gradient_that_a_later_hook_edits_costs_no_scan(tmp_path):
    run = Run(tmp_path, Towers(sparse=False)).train_and_save(1)
    run.optimizers[0].register_step_pre_hook(lambda *_: add_noise(run))
    with scans() as made:
        assert rows_written(run.train_and_save(1)) == 9
    assert not made


def test_a_hook_that_shifts_the_ids_of_a_lookup_that_renormalises(tmp_path):
    run = Run(tmp_path, Towers(max_norm=0.5)).train_and_save(1)
    run.model.users.register_forward_pre_hook(lambda _, args: ((args[0] + 1) % ROWS,))
    with torch.no_grad():
        run.model(make_batch(99))
    Run(tmp_path, Towers()).assert_restores(run.train_and_save(1).saved)


def test_tables_that_are_tied_through_data(tmp_path):
    run = Run(tmp_path)
    run.model.items.weight.data = run.model.users.weight.data
    run.train_and_save(4)
    assert rows_written(run) <= 24
    Run(tmp_path).assert_restores(run.saved)


def averaged(rank, path):
    run = Run(path).train_and_save(1, rank=0)
    for _ in range(2):
        run.train()
        run.model.users.weight.data[1500 + rank] += 1
        dist.all_reduce(run.model.users.weight.data, dist.ReduceOp.MAX)
        run.save()
    assert rows_written(run) <= 10
    Run(path).assert_restores(run.saved)


def one_of_many_rows_differs(rank, path):
    torch.manual_seed(0)
    run = Run(path).train_and_save(1).train(size=900)
    dirty = run.tracker.get_unique_ids()["users"]
    run.model.users.weight.data[dirty[1]] += rank
    run.tracker.mark("users", dirty[1:2])
    Run(path).assert_restores(run.save().saved)


def followed_under_ddp(rank, path, is_tracker_first):
    torch.manual_seed(0)
    model = Towers()
    wrapped = model if is_tracker_first else ddp(model)
    with scans() as made:
        run = Run(path, wrapped)
        run.model = ddp(model) if is_tracker_first else wrapped
        for _ in range(3):
            run.train(rank=rank)
            model.users.weight.data[1500] += 1
            run.tracker.mark("users", [1500])
            run.save()
    assert not made and rows_written(run) <= 17


def on_two_ranks(rank, path):
    averaged(rank, path / "averaged")
    one_of_many_rows_differs(rank, path / "differing")
    for is_tracker_first in (False, True):
        followed_under_ddp(rank, path / str(is_tracker_first), is_tracker_first)


def test_collectives_and_rows_that_differ_between_ranks(tmp_path):
    run_ranks(2, on_two_ranks, tmp_path)


@pytest.mark.parametrize(
    "build", [Towers, Zch, lambda: Towers(sparse=False), lambda: Towers(max_norm=1.0)]
)
@pytest.mark.parametrize("threads", [1, 2])
def test_a_table_that_can_be_followed_keeps_no_hashes(tmp_path, build, threads, request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(threads)
    with scans() as made:
        run = Run(tmp_path / "saved", build())
        other = td.DeltaTracker(run.model, run.optimizers)
        publisher = td.DeltaPublish(tmp_path / "served", other, every=1, dtype="int8")
        nn.init.normal_(run.model.items.weight.data)
        for _ in range(3):
            kept = run.train(size=300).model.state_dict()
            with torch.no_grad():
                run.model(make_batch(99))
            run.save(), publisher.publish(), publisher.wait()
        del kept
        run = Run(run.path, build()).restore().train_and_save(2)
        run.restore(4).train()
        run.model.users.weight.data[1500] += 1
        sum_of(run).data[1500] = 0
        run.tracker.mark("users", [1500])
        run.save()
    assert not made and rows_written(run) == 9
    Run(run.path, build()).assert_restores(run.saved)


def test_state_that_a_restore_creates_is_followed(tmp_path):
    def new_run():
        return Run(tmp_path, optimizers=lambda model: [torch.optim.SparseAdam(model.tables())])

    with scans() as made:
        new_run().train_and_save(2)
        assert rows_written(new_run().restore().train_and_save(1)) == 8
    assert not made


def reading_it(run):
    torch.save(run.model.state_dict(), io.BytesIO())


def swapping_in_averages(run):
    trained = run.model.users.weight.data.clone()
    run.model.users.weight.data.mul_(0.5)
    run.model.users.weight.data.copy_(trained)


@pytest.mark.parametrize("habit", [reading_it, swapping_in_averages])
def test_a_loop_that_leaves_the_rows_as_they_were_has_small_deltas(tmp_path, habit):
    run, written = Run(tmp_path), []
    with logged() as messages:
        for _ in range(14):
            habit(run.train())
            written.append(rows_written(run.save()))
    assert written.count(ROWS) <= 2 and max(written[2:]) <= 8 and not messages


def test_weights_that_are_mapped_from_a_file(tmp_path):
    torch.save(Towers().state_dict(), tmp_path / "model.pt")
    model = Towers()
    model.load_state_dict(torch.load(tmp_path / "model.pt", mmap=True), assign=True)
    run = Run(tmp_path / "log", model).train_and_save(1)
    model.users.weight.data[1500] += 1
    assert rows_written(run.train_and_save(1)) == 9
    Run(run.path).assert_restores(run.saved)


def compiled(_, path):
    run = Run(path, Towers(sparse=False))
    model = torch.compile(run.model, backend="aot_eager")
    step = torch.compile(run.optimizers[0].step, backend="aot_eager")
    for run.step in range(1, 5):
        run.optimizers[0].zero_grad()
        model(make_batch(run.step)).backward()
        run.model.users.weight.data_ptr()  # As the kernels of Inductor do.
        step()
        run.save()
    assert rows_written(run) <= 8
    Run(path, Towers(sparse=False)).assert_restores(run.saved)


def test_a_compiled_model_and_step(tmp_path):
    run_ranks(1, compiled, tmp_path)


def test_two_trackers_both_see_an_edit():
    model = Towers()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    trackers = [td.DeltaTracker(model, optimizer) for _ in range(2)]
    train_step(model, optimizer, make_batch(0))
    model.users.weight.data[1500] += 1
    assert all(1500 in tracker.get_unique_ids()["users"] for tracker in trackers)


def test_a_mark_does_not_excuse_a_later_edit_or_a_new_tensor():
    model = Towers()
    tracker = td.DeltaTracker(model)
    tracker.clear()
    tracker.mark("users", [1])
    model.users.weight.data[2] += 1
    model.items.weight.data = model.items.weight + 1
    tracker.mark("items", [1])
    assert all(2 in ids for ids in tracker.get_unique_ids().values())


def test_a_mark_does_not_excuse_an_edit_from_before_the_last_step():
    model = Towers()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tracker = td.DeltaTracker(model, optimizer)
    tracker.clear()
    model.users.weight.data[1500] += 1
    train_step(model, optimizer, make_batch(0))
    model.users.weight.data[1] += 1
    tracker.mark("users", [1])
    assert 1500 in tracker.get_unique_ids()["users"]


def test_functional_call_leaves_no_hook_and_marks_nothing():
    table, other = nn.Embedding(100, 4), torch.rand(7, 4, requires_grad=True)
    optimizer = torch.optim.SGD(table.parameters(), lr=0.1)
    tracker = td.DeltaTracker(table, optimizer)
    for _ in range(5):
        table(torch.tensor([1])).sum().backward()
        torch.func.functional_call(table, {"weight": other}, torch.tensor([2])).sum().backward()
        optimizer.step()
    assert len(table.weight._backward_hooks) == 1 and not other._backward_hooks
    assert tracker.get_unique_ids()[""].tolist() == [1]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.uint8])
@pytest.mark.parametrize("width", [1, 3, 8])
def test_hashes_show_any_one_bit(dtype, width):
    bits = 8 * width * dtype.itemsize
    raw = torch.randint(256, (bits + 1, bits // 8), dtype=torch.uint8)[1:]  # Perhaps unaligned.
    hashes = RowHashes({"weight": raw.view(dtype)})
    assert len(hashes.scan({"weight": raw.view(dtype)})) == 0
    raw ^= torch.from_numpy(np.packbits(np.eye(bits, dtype=np.uint8), axis=1))
    assert len(hashes.scan({"weight": raw.view(dtype)})) == bits


@pytest.mark.parametrize(
    "change",
    [
        lambda weight, state: (-weight, state),
        lambda weight, state: (weight * 2, state),
        lambda weight, state: (weight.roll(2, 1), state),
        lambda weight, state: (state, weight),
        lambda weight, state: (weight * torch.tensor([1, -1, 1, -1]), state),
    ],
)
def test_hashes_show_changes_that_cancel_in_a_sum(change):
    tensors = torch.randn(100_000, 4), torch.randn(100_000, 4)
    hashes = RowHashes(dict(enumerate(tensors)))
    assert len(hashes.scan(dict(enumerate(change(*tensors))))) == 100_000


def test_a_frozen_table_on_the_memory_of_one_that_trains(tmp_path):
    run = Run(tmp_path)
    run.model.twin = nn.Embedding.from_pretrained(run.model.users.weight)
    assert_same(td.load_state_dict(run.train_and_save(4).path), dict(run.model.state_dict()))


def test_a_mark_does_not_excuse_a_load_that_came_before_it(tmp_path):
    run = Run(tmp_path).train_and_save(2)
    run.model.load_state_dict(run.saved[1][0])
    run.model.users.weight.data[3] = 0
    run.tracker.mark("users", [3])
    run.step += 1
    Run(tmp_path).assert_restores(run.save().saved)


def test_an_optimizer_whose_step_takes_a_module(tmp_path):
    class ByModule(torch.optim.Optimizer):
        def step(self, model):
            for parameter in model.parameters():
                parameter.data.add_(1)

    run = Run(tmp_path, optimizers=lambda model: [ByModule(model.parameters(), {})]).save()
    run.optimizers[0].step(run.model)
    assert_same(td.load_state_dict(run.save().path), dict(run.model.state_dict()))


def test_a_restore_drops_the_flags_before_its_threads_write(tmp_path, monkeypatch):
    run, flags, copy = Run(tmp_path).train_and_save(2).train(), [], Chunk.copy_into

    def watched(chunk, target, *more):
        flags.append(is_write_flag_set(target))
        return copy(chunk, target, *more)

    monkeypatch.setattr(Chunk, "copy_into", watched)
    assert is_write_flag_set(run.model.users.weight)
    run.assert_restores(run.saved)
    assert flags and not any(flags)


def test_threads_that_step_at_the_same_time_get_no_flag(tmp_path):
    both = threading.Barrier(2, timeout=10)

    class Together(torch.optim.SGD):
        def step(self):
            both.wait()
            run.model.users.weight.data[1500] += 1

    run = Run(tmp_path, optimizers=lambda model: [Together(model.parameters())]).save()
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(Together.step, run.optimizers * 2))
    assert_same(td.load_state_dict(run.save().path), dict(run.model.state_dict()))
    assert not is_write_flag_set(run.model.users.weight)


def test_threads_that_update_by_hand_get_no_flag(tmp_path):
    run, both = Run(tmp_path).save(), threading.Barrier(2, timeout=10)
    table = run.model.users

    def train(row):
        rows = table(torch.tensor([row]))
        both.wait()
        was_flagged = is_write_flag_set(table.weight)
        table.weight.data[row] -= rows[0].detach() / 2
        return was_flagged

    with ThreadPoolExecutor(2) as pool:
        for run.step in (1, 2):
            assert list(pool.map(train, [run.step, 10 + run.step])) == [False, False]
            run.save()
    Run(tmp_path).assert_restores(run.saved)


def test_a_restore_by_a_closed_hook_begins_no_hashes(tmp_path):
    run = Run(tmp_path).train_and_save(2)
    run.checkpoints.close()
    run.restore().train().save()
    assert not run.tracker.take("default").compared


def test_a_wide_row_is_hashed_in_parts_whose_order_counts():
    rows = torch.rand(2, 5, 1 << 14)
    hashes = RowHashes({"weight": rows})
    rows[1] = rows[1].roll(1, 0)
    assert hashes.scan({"weight": rows}).tolist() == [1]
    rows[0, -1, -1] += 1
    assert hashes.scan({"weight": rows}).tolist() == [0]
