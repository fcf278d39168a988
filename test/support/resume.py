"""The one check of a resume: kill a run, restart it, and compare it with a plain loop."""

import contextlib
import itertools
import random
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler

import torchdelta as td
from test.support.models import ROWS, Towers, assert_same, ddp, snapshot
from test.support.ranks import KILLED, die, run_ranks


class Ratings(Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        item = torch.tensor([index * 31 % ROWS, index * 17 % 50])
        return {"user": index * 7 % ROWS, "item": item, "label": float(index % 2)}


@dataclass
class Recipe:
    """Shuffling, dropout, buffers, a scheduler and two optimizers, for subclasses to vary."""

    epochs: int = 3
    steps: int = 6  # In each epoch.
    every: int = 2
    accumulate: int = 1
    prefetch: int | None = 4
    warm_up: bool = False  # A throwaway backward before the restore.

    def model(self):
        return Towers(dropout=0.3, norm=True)

    def optimizers(self, model):
        return [
            torch.optim.Adagrad(model.tables(), lr=0.1),
            torch.optim.Adam(model.head.parameters(), lr=0.01),
        ]

    def wrap(self, model):
        return ddp(model)

    def source(self, rank, size):
        data = Ratings(4 * self.steps * size)
        if size == 1:
            return DataLoader(data, 4, shuffle=True)
        return DataLoader(data, 4, sampler=DistributedSampler(data))

    def begin_epoch(self, source, epoch):
        with contextlib.suppress(AttributeError):
            source.sampler.set_epoch(epoch)

    def stage(self, source, **options):
        """The stage, and what the loop iterates."""
        stage = td.FullSync(source, 30, prefetch=self.prefetch, **options)
        return stage, stage

    def tracker(self, model, optimizers):
        return td.DeltaTracker(model, optimizers, audit=True)

    def loss(self, model, batch):
        return model(batch)

    def on_host(self, state):
        return state

    def plain(self, source):
        return source

    def state(self, model):
        return snapshot(model)


class Trainer:
    def __init__(self, recipe, rank):
        self.recipe, self.size = recipe, dist.get_world_size() if dist.is_initialized() else 1
        torch.manual_seed(0)
        self.bare = recipe.model()
        self.model = recipe.wrap(self.bare) if self.size > 1 else self.bare
        self.optimizers = recipe.optimizers(self.bare)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizers[-1], 1, gamma=0.5)
        self.source, self.seen = recipe.source(rank, self.size), []
        if recipe.warm_up:
            self.model(next(iter(self.source))).backward()
            self.model.zero_grad()
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(100 + rank)

    def step(self, batch, step):
        self.seen.append(batch["user"].tolist())
        applies = step % self.recipe.accumulate == 0
        syncs = applies or self.model is self.bare
        with contextlib.nullcontext() if syncs else self.model.no_sync():
            (
                self.recipe.loss(self.model, batch) * (1 + random.random() + np.random.rand())
            ).backward()
        for optimizer in self.optimizers if applies else []:
            optimizer.step()
            optimizer.zero_grad()

    def outcome(self):
        draws = torch.rand(1), random.random(), np.random.rand()
        state = self.recipe.state(self.bare), snapshot(*self.optimizers, self.scheduler), draws
        return self.recipe.on_host(state), self.seen


def plain_run(rank, recipe):
    trainer, steps = Trainer(recipe, rank), itertools.count(1)
    batches = recipe.plain(trainer.source)
    for epoch in range(recipe.epochs):
        recipe.begin_epoch(batches, epoch)
        for batch in batches:
            trainer.step(batch, next(steps))
        trainer.scheduler.step()
    return trainer.outcome()


def checkpointed_run(rank, recipe, path, kill_at=None, save_after_epochs=False):
    trainer = Trainer(recipe, rank)
    tracker = recipe.tracker(trainer.model, trainer.optimizers)
    extra = {"scheduler": trainer.scheduler}
    checkpoints = td.DeltaCheckpointing(path, tracker, every=recipe.every, extra=extra)
    stage, batches = recipe.stage(trainer.source, tracker=tracker, hooks=[checkpoints])
    with stage:
        restored = checkpoints.restore(stage)
        for epoch in range(stage.epoch, recipe.epochs):
            recipe.begin_epoch(batches if batches is not stage else trainer.source, epoch)
            for batch in batches:
                trainer.step(batch, stage.step)
                if stage.step == kill_at:
                    checkpoints.wait()
                    if trainer.size > 1:
                        dist.barrier()
                    die()
            trainer.scheduler.step()
            if save_after_epochs:
                checkpoints.save()
    return restored, *trainer.outcome()


def assert_resumes_exactly(recipe, path, *, ranks=1, kills=(9,), **options):
    """Returns the step that the last run restored."""
    expected = run_ranks(ranks, plain_run, recipe)
    for kill_at in kills:
        outcomes = run_ranks(ranks, checkpointed_run, recipe, path, kill_at, **options)
        assert outcomes == [KILLED] * ranks
    resumed = run_ranks(ranks, checkpointed_run, recipe, path, **options)
    for (restored, state, seen), (plain_state, plain_seen) in zip(resumed, expected, strict=True):
        assert 0 < restored < kills[-1]
        assert seen == plain_seen[restored:]
        assert_same(state, plain_state)
    return restored
