"""Runs that are killed with SIGKILL end on the bits of a loop with no torchdelta in it."""

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import torchdelta as td
from test.support.logs import kinds
from test.support.models import Towers, assert_same, make_batches, snapshot, train_step
from test.support.ranks import logged, run_ranks
from test.support.resume import (
    Ratings,
    Recipe,
    Trainer,
    assert_resumes_exactly,
    checkpointed_run,
    plain_run,
)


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
        return {**super().__getitem__(index), "label": torch.rand(()).item()}


class Workers(Recipe):
    def source(self, rank, size):
        return DataLoader(NoisyRatings(24), 4, shuffle=True, num_workers=2)


class DrawsAsItGoes(Recipe):
    def source(self, rank, size):
        return DataLoader(NoisyRatings(24), 4, shuffle=True)


class Stateful(Recipe):
    workers = 0

    def source(self, rank, size):
        data = Ratings(24 * size)
        sampler = DistributedSampler(data) if size > 1 else None
        return StatefulDataLoader(
            data, 4, shuffle=size == 1, sampler=sampler, num_workers=self.workers
        )


class StatefulWorkers(Stateful):
    workers = 2


@pytest.mark.parametrize("kill_at", [7, 10], ids=["at an epoch's end", "mid-epoch"])
@pytest.mark.parametrize(
    ("recipe", "ranks"),
    [
        (OwnGenerator(every=4), 2),
        (Workers(every=4), 1),
        (DrawsAsItGoes(every=4, prefetch=None), 1),
        (Stateful(every=4), 1),
        (Stateful(every=4), 3),
        (StatefulWorkers(every=4), 1),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, Recipe) else None,
)
def test_sources(tmp_path, recipe, ranks, kill_at):
    assert_resumes_exactly(recipe, tmp_path, ranks=ranks, kills=(kill_at,))


class PersistentWorkers(Recipe):
    def source(self, rank, size):
        return DataLoader(Ratings(24), 4, shuffle=True, num_workers=1, persistent_workers=True)


@pytest.mark.parametrize("kill_at", [4, 7, 10])
def test_persistent_workers(tmp_path, kill_at):
    assert_resumes_exactly(PersistentWorkers(every=3), tmp_path, kills=(kill_at,))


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


def restore_elsewhere(rank, path):
    trainer = Trainer(Recipe(), rank)
    tracker = td.DeltaTracker(trainer.model, trainer.optimizers)
    checkpoints = td.DeltaCheckpointing(path, tracker, every=2)
    with logged() as messages, td.FullSync(trainer.source, hooks=[checkpoints]) as batches:
        checkpoints.restore(batches, step=8)
        state = snapshot(trainer.bare, *trainer.optimizers)
        position = batches.step, batches.epoch
        trainer.recipe.begin_epoch(trainer.source, batches.epoch)
        for batch in batches:
            trainer.step(batch, batches.step)
    assert_same(td.load_state_dict(path)["users.weight"], trainer.bare.users.weight)
    return state, position, len(trainer.seen), messages


@pytest.mark.parametrize(("before", "after"), [(2, 1), (2, 3), (1, 2)])
def test_another_world_size_restarts_the_epoch(tmp_path, before, after):
    run_ranks(before, checkpointed_run, Recipe(epochs=2), tmp_path)
    expected, *_ = run_ranks(before, restore_elsewhere, tmp_path)[0]
    for state, position, steps, messages in run_ranks(after, restore_elsewhere, tmp_path):
        assert_same(state, expected)
        assert (position, steps) == ((8, 1), 6)
        assert any("epoch 1 starts again" in message for message in messages)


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
