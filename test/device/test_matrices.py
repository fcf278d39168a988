"""Exact resumes and publishing, for each kind of table, with the model on a device."""

from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import torchdelta as td
from test.device.machine import IS_REAL, device, group_for_model, moved, on_host
from test.support.keyed import EVERY_ID, Mixed, mixed_batch, mixed_ids, records_of
from test.support.logs import kinds
from test.support.models import Towers, assert_same, ddp, ids_of, make_batch, snapshot, train_step
from test.support.ranks import run_ranks, wait_until
from test.support.resume import Recipe, assert_resumes_exactly
from test.support.runs import Run
from torchdelta.config import CONFIG
from torchdelta.storage.codecs import CODECS

OPTIMIZERS = {
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), lr=0.1),
    "adam": lambda model: torch.optim.Adam(model.parameters(), lr=0.1),
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), lr=0.1),
    "lazy": lambda model: td.LazyAdamW(model, lr=0.1),
}


def small_blocks():
    CONFIG.transfer_bytes = 4096


@dataclass
class OnDevice(Recipe):
    optimizer: str = "adagrad"
    sparse: bool = False
    epochs: int = 2

    def model(self):
        small_blocks()
        return Towers(sparse=self.sparse, dropout=0.3, norm=True).to(device())

    def optimizers(self, model):
        return [OPTIMIZERS[self.optimizer](model)]

    def wrap(self, model):
        if IS_REAL:
            return ddp(model, process_group=group_for_model())
        for parameter in model.parameters():  # Gloo does not know the stand-in.
            if not any(parameter is each for each in self.sharded(model)):
                parameter.register_post_accumulate_grad_hook(self.average)
        return model

    def sharded(self, model):
        return []

    def average(self, parameter):
        dist.all_reduce(total := parameter.grad.to_dense().cpu())
        parameter.grad = total.div_(dist.get_world_size()).to(parameter.device)

    def tracker(self, model, optimizers):
        return td.DeltaTracker(model, optimizers, ids=lambda batch: ids_of(moved(batch)))

    def loss(self, model, batch):
        return model(moved(batch))

    def on_host(self, state):
        return on_host(state)


@pytest.mark.parametrize(
    ("recipe", "ranks", "kind"),
    [
        (OnDevice(sparse=True), 1, "delta"),
        (OnDevice(optimizer="lazy"), 2, "delta"),
        (OnDevice(optimizer="adam", accumulate=4, every=1), 1, "delta"),
        (OnDevice(optimizer="adamw"), 1, "base"),
    ],
    ids=["sparse", "lazy", "compared", "whole"],
)
def test_plain_tables_resume_exactly(tmp_path, recipe, ranks, kind):
    assert_resumes_exactly(recipe, tmp_path, ranks=ranks, kills=(7,))
    assert kinds(tmp_path)[-1] == kind


@dataclass
class Keyed(OnDevice):
    folder: Path = Path()

    def model(self):
        small_blocks()
        database = self.folder / ("db" if (self.folder / "plain-done").exists() else "plain-db")
        return td.shard(Mixed(database, users=41, tags=51).to(device()), group_for_model())

    def sharded(self, model):
        return list(model.zch.parameters())

    def source(self, rank, size):
        return []

    def begin_epoch(self, source, epoch):
        first = 1000 * (dist.get_rank() if dist.is_initialized() else 0) + self.steps * epoch
        source[:] = [mixed_batch(first + index, size=4) for index in range(self.steps)]

    def tracker(self, model, optimizers):
        return td.RawIdTracker(model, optimizers, ids=lambda batch: mixed_ids(moved(batch)))

    def state(self, model):
        assert any(stats["evictions"] for stats in model.zch.stats().values())
        (self.folder / "plain-done").touch()
        return snapshot(model), records_of(model.items)


@pytest.mark.parametrize("ranks", [1, 2])
def test_keyed_tables_resume_exactly(tmp_path, ranks):
    assert_resumes_exactly(Keyed(folder=tmp_path), tmp_path / "log", ranks=ranks, kills=(7,))
    assert "delta" in kinds(tmp_path / "log")


def answers(model):
    if isinstance(model, Towers):
        return on_host({name: model.state_dict()[f"{name}.weight"] for name in ("users", "items")})
    ids, was_training = moved(EVERY_ID), model.training
    found = model.eval().zch({"users": ids, "tags": ids[:, None]}) | {"items": model.items(ids)}
    found["days"] = model.train(was_training).days.weight
    return on_host(found)


def publishing(_, folder, dtype):
    small_blocks()
    for number, optimizer in enumerate(["adagrad", "adagrad", "adam", "adamw"]):
        is_keyed, path = number == 0, folder / str(number)
        model, served = (
            (Mixed(path / name) if is_keyed else Towers(sparse=False)).to(device())
            for name in ("trained", "served")
        )
        optimizer = OPTIMIZERS[optimizer](model)
        publisher = td.DeltaPublish(
            path / "log", td.DeltaTracker(model, optimizer), every=1, dtype=dtype
        )
        subscriber = td.Subscriber(path / "log", served)
        for step in range(1, 5):
            train_step(model, optimizer, moved((mixed_batch if is_keyed else make_batch)(step)))
            publisher.publish(step)
            expected = answers(model)
            train_step(model, optimizer, moved((mixed_batch if is_keyed else make_batch)(-step)))
            publisher.wait()
            assert subscriber.poll() == step
            if codec := CODECS.get(dtype):
                expected = {n: codec.decode(codec.encode(t), t.dtype) for n, t in expected.items()}
            assert_same(answers(served), expected)
        assert "delta" in kinds(path / "log") or isinstance(optimizer, torch.optim.AdamW)


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_replicas_follow(tmp_path, dtype):
    run_ranks(1, publishing, tmp_path, dtype)


def with_new_bases(_, path, budget):
    small_blocks()
    CONFIG.file_bytes = CONFIG.copy_bytes = 16 << 10
    run = Run(path, Towers().to(device()), every=4, memory_budget=budget)
    for step in range(1, 21):
        train_step(run.model, run.optimizers, moved(make_batch(step, size=200)))
        if run.checkpoints.maybe_save(step):
            run.saved[step] = on_host(run.state())
        if rebase := step % 4 == 3 and run.checkpoints._engine._rebase:
            wait_until(lambda: not rebase._thread.is_alive(), "the copy")
    run.checkpoints.close()
    assert kinds(path).count("base") > 1 and any(path.glob("*/*copy*"))
    Run(path, Towers().to(device())).assert_restores(run.saved)
    Run(path).assert_restores(run.saved)


@pytest.mark.parametrize("budget", [None, 0], ids=["copied", "streamed"])
def test_new_bases_restore_on_the_device_and_on_the_host(tmp_path, budget):
    run_ranks(1, with_new_bases, tmp_path, budget)
