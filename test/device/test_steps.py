"""What a training step on a device waits for, and what it may do unseen."""

import itertools
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchdelta as td
from test.device.machine import captured, device, in_a_process, moved, on_host, side_stream, waits
from test.support.models import Towers, assert_same, ids_of, make_batch, snapshot, train_step
from test.support.ranks import run_ranks, wait_until
from test.support.runs import Publishing, Run
from test.support.writes import scans
from torchdelta import devices, graphs
from torchdelta.config import CONFIG
from torchdelta.storage.codecs import CODECS


def sgd(model):
    return [torch.optim.SGD(model.parameters(), lr=0.1)]


@in_a_process
def test_a_step_waits_no_more_than_without_us_and_its_rows_are_known(path):
    batches = moved([make_batch(seed) for seed in range(8)])
    for sparse, is_lazy in [(True, False), (False, False), (False, True)]:
        model = Towers(sparse=sparse).to(device())
        optimizers = sgd(model)
        train_step(model, optimizers, batches[0])
        with waits() as plain:
            for batch in batches[5:]:
                train_step(model, optimizers, batch)
        optimizers = [td.LazyAdamW(model)] if is_lazy else optimizers
        tracker = td.DeltaTracker(model, optimizers, ids=ids_of if sparse else None)
        hook = td.DeltaCheckpointing(path / f"{sparse}{is_lazy}", tracker, every=100)
        with td.FullSync(iter(batches), tracker=tracker, hooks=[hook]) as stage, scans() as scanned:
            staged = iter(stage)
            for batch in itertools.islice(staged, 5):
                train_step(model, optimizers, batch)
            tracker.clear()
            with waits() as ours:
                for batch in itertools.islice(staged, 3):
                    train_step(model, optimizers, batch)
            found = tracker.get_unique_ids()
        assert len(ours) == len(plain) and not scanned, (ours, plain, scanned)
        for table, ids in found.items():
            expected = torch.cat([ids_of(batch)[table].flatten().cpu() for batch in batches[5:]])
            assert_same(ids, expected.unique())


@in_a_process
def test_lookups_count_before_their_step_and_stray_ids_are_passed_over(path):
    table = nn.Embedding(50, 2).to(device())
    tracker = td.DeltaTracker(table, ids=lambda ids: {"": ids})
    tracker.observe(moved(torch.tensor([-1, 49, 50, 1 << 40])))
    for row in range(20):
        table(moved(torch.tensor([[row]], dtype=torch.int32)))
    assert tracker.get_unique_ids()[""].tolist() == [*range(20), 49]


@in_a_process
def test_first_values_are_kept(path):
    model = Towers(sparse=False).to(device())
    optimizers, (before,) = sgd(model), on_host(snapshot(model))
    tracker = td.DeltaTracker(model, optimizers, mode=td.TrackingMode.EMBEDDING)
    for seed in (0, 0, 1):
        train_step(model, optimizers, moved(make_batch(seed)))
    for table, (ids, first) in tracker.get_unique().items():
        assert len(ids) > 8
        assert_same(first, before[f"{table}.weight"][ids])


@in_a_process
def test_an_edit_from_outside_is_found(path):
    run = Run(path, Towers().to(device()))
    for step in range(1, 5):
        train_step(run.model, run.optimizers, moved(make_batch(step)))
        run.model.users.weight.data[step] += 1
        run.step = step
        run.save(wait=False)
    run.checkpoints.wait()
    assert run.checkpoints.stats()["rows"] < 30
    run.assert_restores(run.saved)


@in_a_process
def test_lazy_adamw_has_the_same_idle_rows_as_on_the_host(path):
    CONFIG.transfer_bytes, states = 4096, []
    for place in ("cpu", device()):
        torch.manual_seed(0)
        model = Towers(sparse=False).to(place)
        optimizer = td.LazyAdamW(model)
        for seed in range(3):
            train_step(model, optimizer, {k: v.to(place) for k, v in make_batch(seed).items()})
        states.append(on_host([model.state_dict(), optimizer.state_dict()["state"]]))
    torch.testing.assert_close(*states)
    assert_same(*(state[1][0]["exp_avg"].any(1) for state in states))
    with pytest.raises(td.TorchDeltaError, match="outside the graph"):
        captured(optimizer.step)


class Mean:
    def __init__(self, value=None):
        self.value = value

    def state_dict(self):
        return {"values": [self.value, torch.ones(1)]}

    def load_state_dict(self, state):
        self.value, self.on_host = state["values"]


@in_a_process
def test_state_comes_back_on_its_device(path):
    def run(mean):
        rate = torch.tensor(0.1).to(device())
        optimizers = lambda model: [torch.optim.SGD(model.parameters(), lr=rate)]  # noqa: E731
        return Run(path, Towers().to(device()), optimizers, extra={"mean": mean}), rate

    first, rate = run(Mean(torch.arange(3.0).to(device())))
    rate.fill_(0.5)
    first.save()
    draws = torch.rand(3, device=device())
    second, rate = run(mean := Mean())
    second.restore()
    assert (mean.value.device, mean.on_host.is_cpu) == (device(), True)
    assert second.optimizers[0].param_groups[0]["lr"] is rate and rate.item() == 0.5
    assert_same(torch.rand(3, device=device()), draws)
    assert_same(mean.value, torch.arange(3.0))


@in_a_process
def test_int8_rows_have_the_same_bytes_as_on_the_host(path):
    rows = torch.randn(200_000, 4) * torch.logspace(-20, 3, 200_000)[:, None]
    rows[:2] = torch.tensor([[0.0, -0.0, 0.0, -0.0], [-0.0, 0.0, -0.0, 0.0]])
    # Ranges at which a step that is one bit too small would be rounded down.
    steps = (torch.rand(1000).view(torch.int32) & -(1 << 14)).view(torch.float32)
    for first, shift in enumerate((-1, 0, 1)):
        ends = ((steps * 255).view(torch.int32) + shift).view(torch.float32)
        rows[2 + 1000 * first :][:1000] = ends[:, None] * torch.tensor([0.0, 1, 0.3, 0.7])
    codec = CODECS["int8"]
    assert_same(dict(parts := codec.encode(moved(rows))), dict(expected := codec.encode(rows)))
    assert_same(codec.decode(parts, torch.float32), codec.decode(expected, torch.float32))


class Graphed:
    """A whole step as one graph, over inputs that stay where they are."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Embedding(2000, 8), nn.Linear(8, 1)).to(device())
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.ids = moved(torch.arange(8))
        with side_stream():
            self.work()

    def work(self):
        self.optimizer.zero_grad()
        self.model(self.ids).square().sum().backward()
        self.optimizer.step()

    def capture(self):
        self.optimizer.zero_grad()
        self.graph = captured(self.work)
        return self

    def step(self, seed):
        self.ids.copy_(make_batch(seed)["user"])
        self.graph.replay()


@in_a_process
def test_a_graphs_rows_are_saved_whether_the_tracker_came_before_or_after(path):
    CONFIG.file_bytes = CONFIG.copy_bytes = 1024  # So a first base is copied during the capture.
    for is_early in (True, False):
        trainer, saved = Graphed() if is_early else Graphed().capture(), {}
        tracker = td.DeltaTracker(trainer.model, trainer.optimizer)
        hook = td.DeltaCheckpointing(path / str(is_early), tracker, every=3)
        for step in (1, 2) if is_early else ():
            with side_stream():
                trainer.work()
            hook.maybe_save(step)
        address = (trainer.capture() if is_early else trainer).model[0].weight.data_ptr()
        for step in range(3, 13):
            trainer.step(step)
            if hook.maybe_save(step):
                saved[step] = on_host(snapshot(trainer.model))
        hook.wait()
        assert 0 < hook.stats()["rows"] <= 24, hook.stats()
        for step, state in saved.items():
            assert_same(td.load_state_dict(path / str(is_early), step), dict(state[0]))
        assert hook.restore(step=9) == 9 and trainer.model[0].weight.data_ptr() == address
        for step in (10, 11, 12):
            trainer.step(step)
        assert_same(snapshot(trainer.model), saved[12])
        assert hook.maybe_save(12)
        hook.close()


@in_a_process
def test_a_mark_does_not_excuse_a_replay_and_first_values_are_refused(path):
    trainer = Graphed().capture()
    tracker = td.DeltaTracker(trainer.model, trainer.optimizer)
    keeper = td.DeltaTracker(trainer.model, trainer.optimizer, mode=td.TrackingMode.EMBEDDING)
    trainer.step(0)
    tracker.mark("0", [0])
    assert set(make_batch(0)["user"].tolist()) <= set(tracker.get_unique_ids()["0"].tolist())
    with pytest.raises(td.TrackingError, match="CUDA graph"):
        keeper.get_unique()


@in_a_process
def test_a_restore_keeps_what_a_graph_has_the_address_of(path):
    trainer = Graphed()
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.1, momentum=0.9)
    hook = td.DeltaCheckpointing(path, td.DeltaTracker(trainer.model, trainer.optimizer), every=1)
    for step in (0, 1):
        trainer.optimizer.zero_grad()
        hook.save(step)
        with side_stream():
            trainer.work()
    gradient = trainer.capture().model[0].weight.grad
    assert hook.restore(step=1) == 1 and trainer.model[0].weight.grad is gradient
    with pytest.raises(td.CheckpointError, match="had no state yet, and a CUDA graph"):
        hook.restore(step=0)


@in_a_process
def test_a_capture_may_read_while_an_update_waits(path):
    run, served = Publishing(path).advance(), Towers().to(device())
    (subscriber := td.Subscriber(path, served)).poll()
    run.advance()
    updater = threading.Thread(target=subscriber.poll)

    def read():
        updater.start()
        wait_until(lambda: subscriber._lock._is_shut, "the update to begin")
        with subscriber.read():
            served.users.weight.sum()

    captured(read)
    updater.join()
    assert subscriber.step == 2


def test_torchs_own_graphs_are_followed():
    before = graphs.uses()
    for method in ("capture_begin", "capture_end", "replay"):
        with pytest.raises((TypeError, AttributeError)):
            getattr(torch.cuda.CUDAGraph, method)(object())
    assert graphs.uses() == before + 3 and not graphs.is_capturing()


def opened_by_a_cpu_job(_, path):
    Run(path).train_and_save(2).restore()
    return devices.in_use(), torch.cuda.is_initialized()


def test_a_cpu_job_opens_no_device(tmp_path):
    assert run_ranks(1, opened_by_a_cpu_job, tmp_path) == [([], False)]


def racing_backwards(rank, path, kv_ids_on):
    zch, kv = td.ZchEmbedding(64, 4, num_buckets=2), td.KVEmbedding(path, 4, optimizer="sgd", lr=1)
    other = td.ZchEmbedding(64, 4, num_buckets=2)
    td.shard(nn.ModuleList([zch.to(device()), kv, other]))
    ids = torch.arange(8)
    first, second = zch(moved(ids)), kv(ids.to(kv_ids_on or device()))
    with pytest.raises(td.TorchDeltaError, match="Put the ids of all on one device"):
        other(ids)
    threads = []
    (second if rank else first).register_hook(lambda _: time.sleep(0.2))
    for rows in (first, second):
        rows.register_hook(lambda _: threads.append(threading.get_ident()))
    (first.sum() + 100 * second.sum().to(device())).backward()
    assert len(set(threads)) == (2 if kv_ids_on else 1)
    assert zch.weight.grad._values().cpu().unique().tolist() == [1]
    torch.testing.assert_close(kv.eval()(ids), second.detach().cpu() - 100)
    dist.barrier()


@pytest.mark.parametrize("kv_ids_on", [None, "cpu"])
def test_sharded_tables_keep_their_own_gradients(tmp_path, kv_ids_on):
    run_ranks(2, racing_backwards, tmp_path, kv_ids_on)
