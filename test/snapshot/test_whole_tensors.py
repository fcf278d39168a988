"""Tensors that are saved whole are copied behind training too, as far as memory allows."""

import copy
import threading

import pytest
import torch
from torch import nn, optim

import torchdelta as td
from test.support.models import Towers, assert_same, snapshot
from test.support.ranks import wait_until
from test.support.runs import Run, adagrad
from test.support.writes import late_gathers
from torchdelta._compat import address_of
from torchdelta.config import CONFIG
from torchdelta.snapshot import gather
from torchdelta.storage import buffers
from torchdelta.storage.log import VersionLog


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    monkeypatch.setattr(CONFIG, "file_bytes", 4000)
    monkeypatch.setattr(CONFIG, "watched_bytes", 10_000)


def wide():
    model = Towers(sparse=False)
    model.head[1] = nn.Sequential(nn.Linear(16, 500), nn.Linear(500, 16))
    return model


def adamw(model):
    return [optim.AdamW(model.parameters())]


class Averaged(Run):
    def __init__(self, path, **options):
        self.average = copy.deepcopy(model := wide())
        super().__init__(path, model, adamw, extra={"average": self.average}, **options)

    @torch.no_grad()
    def update_average(self):
        torch._foreach_lerp_(list(self.average.parameters()), list(self.model.parameters()), 0.1)
        return self

    def train(self):
        return super().train().update_average()

    def state(self):
        return snapshot(self.model, *self.optimizers, self.average)

    def places(self):
        return list(map(address_of, [*self.model.parameters(), *self.average.parameters()]))


def test_nothing_large_is_copied_at_the_boundary_and_the_buffers_are_reused(tmp_path, monkeypatch):
    run, sizes, real = Averaged(tmp_path).train_and_save(2), [], gather._copy
    places, made, new_buffer = run.places(), [], buffers._new_buffer
    monkeypatch.setattr(gather, "_copy", lambda *a: (sizes.append(a[2].nbytes), real(*a)))
    monkeypatch.setattr(buffers, "_new_buffer", lambda n: made.append(n) or new_buffer(n))
    with late_gathers():
        for _ in range(3):
            run.train().checkpoints.wait()
            sizes.clear()
            run.save(wait=False)
            assert max(sizes) < CONFIG.watched_bytes
        run.train().checkpoints.wait()
    assert max(sizes) == run.model.users.weight.nbytes and run.places() == places and not made
    Averaged(tmp_path).assert_restores(run.saved)


@pytest.mark.parametrize("from_the_start", [False, True])
def test_an_average_that_is_updated_right_after_the_boundary(tmp_path, from_the_start):
    run, moves = Averaged(tmp_path).train_and_save(0 if from_the_start else 2), 0
    with late_gathers():
        for _ in range(3):
            before = run.train().places()
            moves += run.save(wait=False).update_average().places() != before
    run.checkpoints.wait()
    assert moves == (0 if from_the_start else 1)
    Averaged(tmp_path).assert_restores(run.saved)


def test_training_does_not_wait_for_the_write(tmp_path, monkeypatch):
    run, goes_on, write = Averaged(tmp_path).train_and_save(1), threading.Event(), VersionLog.write
    monkeypatch.setattr(VersionLog, "write", lambda *args: goes_on.wait(30) and write(*args))
    run.train().save(wait=False).train().train()
    assert len(td.list_versions(tmp_path)) == 1
    goes_on.set()
    run.checkpoints.wait()
    Averaged(tmp_path).assert_restores(run.saved)


@pytest.mark.parametrize("budget", [0, 50_000, 300_000])
def test_past_the_budget_they_are_streamed(tmp_path, monkeypatch, budget):
    run, made, new_buffer = Averaged(tmp_path, memory_budget=budget), [], buffers._new_buffer
    monkeypatch.setattr(buffers, "_new_buffer", lambda n: made.append(n) or new_buffer(n))
    for _ in range(4):
        run.train().save(wait=False)
    run.checkpoints.wait()
    assert budget / 2 < max(made) < 1.3 * budget + 3 * CONFIG.file_bytes
    Averaged(tmp_path).assert_restores(run.saved)


def test_and_so_are_dirty_rows(tmp_path, monkeypatch):
    run = Run(tmp_path, optimizers=adagrad, memory_budget=0).train_and_save(1)
    made, new_buffer, places = [], buffers._new_buffer, address_of(run.model.users.weight)
    monkeypatch.setattr(buffers, "_new_buffer", lambda n: made.append(n) or new_buffer(n))
    for _ in range(3):
        run.train(size=200).save(wait=False)
    run.train().checkpoints.close()
    assert max(made) < 2 * CONFIG.file_bytes and address_of(run.model.users.weight) == places
    Run(tmp_path).assert_restores(run.saved)
    assert_same(td.load_state_dict(tmp_path), run.saved[4][0])


@pytest.mark.parametrize("budget", [-1, 1.5, "1 GB"])
def test_a_budget_is_a_number_of_bytes(tmp_path, budget):
    with pytest.raises((TypeError, ValueError), match="memory_budget"):
        Run(tmp_path, memory_budget=budget)


@pytest.mark.parametrize("build", [Averaged, lambda path: Run(path, with_a_view())])
def test_a_save_in_inference_mode(tmp_path, build):
    run = build(tmp_path).train_and_save(2).train()
    with torch.inference_mode():
        run.checkpoints.save(3)
    run.checkpoints.wait()
    assert_same(td.load_state_dict(tmp_path), run.state()[0])


def with_a_view():
    model = Towers()
    model.outside = model.users.weight.detach().numpy()
    return model


def test_a_large_buffer_can_still_be_resized_in_place(tmp_path):
    model = Towers()
    model.register_buffer("queue", torch.zeros(10_000))
    run = Run(tmp_path, model).train_and_save(3)
    model.queue.resize_(20_000).fill_(1)
    assert td.load_state_dict(run.save().path)["queue"].sum() == 20_000


def test_a_step_does_not_wait_for_a_frozen_parameter(tmp_path):
    model = wide()
    model.head[1].requires_grad_(False)
    run = Run(tmp_path, model, adamw).train_and_save(2)
    with late_gathers(before_plan=True) as held:
        run.train().save(wait=False).train()
        wait_until(lambda: held, "the plan to be held")
        assert len(td.list_versions(tmp_path)) == 2
    run.checkpoints.wait()
    Run(tmp_path, wide(), adamw).assert_restores(run.saved)
