"""Runs with one hook, which keep a live copy of every step that they store."""

import torch

import torchdelta as td
from test.support.models import (
    Towers,
    assert_same,
    ddp,
    make_batch,
    make_batches,
    snapshot,
    train_step,
)


def adagrad(model):
    return [torch.optim.Adagrad(model.parameters(), lr=0.1)]


class _Training:
    def __init__(self, path, model, optimizers):
        self.path, self.model, self.step = path, model or Towers(), 0
        self.optimizers = optimizers(self.model)
        self.tracker = td.DeltaTracker(self.model, self.optimizers)

    def train(self, steps=1, rank=0, **options):
        for _ in range(steps):
            self.step += 1
            train_step(self.model, self.optimizers, make_batch(1000 * rank + self.step, **options))
        return self


class Run(_Training):
    def __init__(self, path, model=None, optimizers=adagrad, every=1, **options):
        super().__init__(path, model, optimizers)
        self.checkpoints = td.DeltaCheckpointing(path, self.tracker, every=every, **options)
        self.saved = {}

    def state(self):
        return snapshot(self.model, *self.optimizers)

    def save(self, wait=True):
        self.checkpoints.save(self.step)
        self.saved[self.step] = self.state()
        if wait:
            self.checkpoints.wait()
        return self

    def train_and_save(self, versions, **options):
        for _ in range(versions):
            self.train(**options).save()
        return self

    def restore(self, step=None, **options):
        self.step = self.checkpoints.restore(step=step, **options)
        return self

    def assert_restores(self, saved):
        for step, state in saved.items():
            assert self.restore(step).step == step
            assert_same(self.state(), state, f"step {step}")


class Publishing(_Training):
    def __init__(self, path, model=None, optimizers=adagrad, **options):
        super().__init__(path, model, optimizers)
        self.publisher = td.DeltaPublish(path, self.tracker, every=1, **options)
        self.published = {}

    def publish(self):
        self.publisher.publish(self.step)
        self.publisher.wait()
        (self.published[self.step],) = snapshot(self.model)
        return self

    def advance(self, versions=1, **options):
        for _ in range(versions):
            self.train(**options).publish()
        return self

    def assert_served(self, subscriber, step=None):
        step = self.step if step is None else step
        with subscriber.read() as model:
            assert subscriber.step == step
            assert_same(model.state_dict(), self.published[step])


def train_through_failed_writes(run, rank, after_step, after_error):
    """Six steps with a checkpoint at each. Returns the step and text of each error."""
    model, errors = ddp(run.model), []
    with td.FullSync(make_batches(6, rank), hooks=[run.checkpoints]) as batches:
        while batches.epoch == 0:
            try:
                for batch in batches:
                    train_step(model, run.optimizers, batch)
                    run.saved[batches.step] = run.state()
                    after_step(batches.step)
            except td.CheckpointError as error:
                after_error()
                errors.append((batches.step, str(error)))
    return errors
