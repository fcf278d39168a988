"""Runs that are killed with SIGKILL end on the bits of a loop with no torchdelta in it."""

import random
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import torchdelta as td
from test.support.logs import kinds
from test.support.models import Towers, assert_same, ddp, make_batches, snapshot, train_step
from test.support.ranks import run_ranks
from test.support.resume import (
    Ratings,
    Recipe,
    assert_resumes_exactly,
    checkpointed_run,
    plain_run,
)
from test.support.writes import scans


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_mid_epoch_and_twice_over(tmp_path, ranks):
    assert assert_resumes_exactly(Recipe(), tmp_path, ranks=ranks, kills=(4, 10)) == 8
    assert "delta" in kinds(tmp_path)


def test_a_throwaway_backward_does_as_well_on_three_ranks(tmp_path):
    assert_resumes_exactly(Recipe(warm_up=True), tmp_path, ranks=3)


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    ("every", "save_after_epochs"),
    [(3, False), (5, False), (5, True)],
    ids=["after the last batch", "at the epoch's end", "after the inner loop"],
)
def test_around_an_epochs_end(tmp_path, ranks, every, save_after_epochs):
    restored = assert_resumes_exactly(
        Recipe(every=every), tmp_path, ranks=ranks, kills=(7,), save_after_epochs=save_after_epochs
    )
    assert restored == 6


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(("kill_at", "expected"), [(6, 4), (7, 6), (10, 8)])
def test_accumulation_defers_but_not_at_an_epochs_end(tmp_path, ranks, kill_at, expected):
    recipe = Recipe(every=1, accumulate=4)
    assert assert_resumes_exactly(recipe, tmp_path, ranks=ranks, kills=(kill_at,)) == expected


class OwnGenerator(Recipe):
    def source(self, rank, size):
        generator = torch.Generator().manual_seed(rank)
        return DataLoader(Ratings(24), 4, shuffle=True, generator=generator)


class NoisyRatings(Ratings):
    def __getitem__(self, index):
        return {**super().__getitem__(index), "label": torch.rand(()).item() + np.random.rand()}


class CarriedOrder:
    def __init__(self, data):
        self.order = list(range(len(data)))

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


@dataclass
class Loading(Recipe):
    kind: type = DataLoader
    sampler: type | None = None
    workers: int = 0
    is_persistent: bool = False
    prefetch: int | None = None

    def source(self, rank, size):
        data = NoisyRatings(24 * size)
        order = {"sampler": self.sampler(data)} if self.sampler else {"shuffle": True}
        options = {"num_workers": self.workers, "persistent_workers": self.is_persistent}
        return self.kind(data, 4, **order, **options)


@pytest.mark.parametrize("kills", [(7,), (3, 10)], ids=["at an epoch's end", "mid-epoch"])
@pytest.mark.parametrize(
    ("recipe", "ranks"),
    [
        (OwnGenerator(), 2),
        (Loading(), 1),
        (Loading(workers=2, sampler=CarriedOrder), 1),
        (Loading(workers=2, is_persistent=True, sampler=DistributedSampler), 2),
        (Loading(kind=StatefulDataLoader, sampler=DistributedSampler), 3),
        (Loading(kind=StatefulDataLoader, workers=2, is_persistent=True), 1),
    ],
)
def test_sources(tmp_path, recipe, ranks, kills):
    assert_resumes_exactly(recipe, tmp_path, ranks=ranks, kills=kills)


@dataclass
class Wrapped(Recipe):
    options: dict = field(default_factory=dict)
    to_none: bool = True

    def model(self):
        return Towers(width=64, dropout=0.3, norm=True)

    def wrap(self, model):
        return ddp(model, bucket_cap_mb=0.01, **self.options)

    def optimizers(self, model):
        optimizers = super().optimizers(model)
        for each in optimizers:
            each.zero_grad = partial(each.zero_grad, self.to_none)
        return optimizers


class Compressed(Wrapped):
    def wrap(self, model):
        wrapped = super().wrap(model)
        wrapped.register_comm_hook(None, default_hooks.fp16_compress_hook)
        return wrapped


class TrackedBare(Compressed):
    def tracker(self, model, optimizers):
        return td.DeltaTracker(model.module, optimizers)


@pytest.mark.parametrize(
    ("recipe", "kills"),
    [
        (Wrapped(every=1), (2,)),
        (TrackedBare(), (4,)),
        (Wrapped(every=1, options={"static_graph": True}), (3, 4, 6)),
        (Wrapped(options={"gradient_as_bucket_view": True}, to_none=False), (4,)),
        (Wrapped(every=1, accumulate=4, options={"find_unused_parameters": True}), (7,)),
    ],
    ids=[
        "after one step",
        "the bare module and a hook",
        "a static graph",
        "bucket views",
        "unused ones",
    ],
)
def test_ddp_rounds_alike_on_three_ranks(tmp_path, recipe, kills):
    assert_resumes_exactly(recipe, tmp_path, ranks=3, kills=kills)


def scans_of_a_run(rank, path, epochs):
    with scans() as found:
        checkpointed_run(rank, Recipe(epochs=epochs), path)
    return found


def test_new_buckets_are_no_reason_to_compare_rows(tmp_path):
    assert [run_ranks(3, scans_of_a_run, tmp_path, epochs) for epochs in (1, 2)] == [[[]] * 3] * 2


class Renormalised(Recipe):
    def model(self):
        return Towers(max_norm=1.0)


def test_tables_that_differ_by_rank_are_kept_by_rank(tmp_path):
    assert_resumes_exactly(Renormalised(), tmp_path, ranks=2)


class Unwrapped(Recipe):
    def wrap(self, model):
        return model


def test_ranks_without_ddp_each_get_their_own_model_back(tmp_path):
    assert_resumes_exactly(Unwrapped(), tmp_path, ranks=2)


def test_a_finished_run_has_nothing_left_to_do(tmp_path):
    ((expected, _),) = run_ranks(1, plain_run, Recipe())
    run_ranks(1, checkpointed_run, Recipe(), tmp_path)
    ((restored, state, seen),) = run_ranks(1, checkpointed_run, Recipe(), tmp_path)
    assert (restored, seen) == (18, [])
    assert_same(state, expected)


def test_restoring_mid_pass_sends_the_loop_back(tmp_path):
    model = Towers(dropout=0.5)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    checkpoints = td.DeltaCheckpointing(tmp_path, td.DeltaTracker(model, optimizer), every=3)
    states = {}
    with td.FullSync(make_batches(6), hooks=[checkpoints]) as batches:
        for batch in batches:
            train_step(model, optimizer, batch)
            states.setdefault(batches.step, []).append(snapshot(model))
            if batches.step == 5 and len(states[5]) == 1:
                assert checkpoints.restore(batches) == 3
    assert [len(visits) for visits in states.values()] == [1, 1, 1, 2, 2, 1]
    assert_same(*states[5])
