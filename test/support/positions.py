"""Resuming a source from its positions, beside a plain loop that has no torchdelta in it."""

import io
import itertools
import json
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, RandomSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import torchdelta as td
from test.support.ranks import logged
from torchdelta.storage import tagged

EPOCHS = 3

# `test/samples/positions-1` has what 0.1.0 saved of these.
LOADERS = {
    "shuffled": lambda: DataLoader(range(8), 2, shuffle=True),
    "generators": lambda: DataLoader(
        range(8),
        2,
        sampler=RandomSampler(range(8), generator=torch.Generator().manual_seed(1)),
        generator=torch.Generator().manual_seed(2),
    ),
    "persistent": lambda: DataLoader(range(8), 2, True, num_workers=1, persistent_workers=True),
    "stateful": lambda: StatefulDataLoader(range(8), 2, shuffle=True, num_workers=1),
}


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def built(build):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    return build()


def plainly(batch):
    if isinstance(batch, dict):
        return {key: plainly(value) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        return list(map(plainly, batch))
    return batch.tolist() if hasattr(batch, "tolist") else batch


def train(source, batches, seen, first=0, length=None, after_epoch=lambda: None):
    for epoch in range(first, EPOCHS):
        parts = source, getattr(source, "sampler", None), getattr(source, "batch_sampler", None)
        for part in parts:
            getattr(part, "set_epoch", int)(epoch)
        getattr(getattr(source, "dataset", None), "prepare", lambda *_: None)(source, epoch)
        for batch in itertools.islice(batches, length):
            seen.append((epoch, plainly(batch), draws()))
        after_epoch()


def as_stored(state):
    tensors = []
    encoded = tagged.encode(state, lambda each: tensors.append(each) or str(len(tensors) - 1), "")
    torch.save(state, file := io.BytesIO())
    torch.load(io.BytesIO(file.getvalue()))
    return tagged.decode(json.loads(json.dumps(encoded)), lambda name: tensors[int(name)])


def staged(build, state=None, **options):
    """What a run sees, and its position at each boundary and after each epoch's loop."""
    source, seen, states = built(build), [], []

    def keep(_=None):
        states.append((stage.state_dict(), len(seen)))

    with td.FullSync(source, 30, hooks=[keep], **options) as stage:
        if state:
            draws()
            stage.load_state_dict(as_stored(state))
        train(source, stage, seen, stage.epoch, after_epoch=keep)
    if getattr(source, "persistent_workers", False):
        source._iterator = None  # Left to the collector, each worker takes five seconds to end.
    return seen, states


def assert_resumes_anywhere(build, stride=1, **options):
    """From every `stride`th position, from each around an epoch's end, and once more from there."""
    train(source := built(build), source, expected := [])
    del source
    with logged() as messages:
        seen, states = staged(build, **options)
        assert seen == expected
        ends = [n for n, (state, _) in enumerate(states) if state["phase"] == "ended"]
        for number in {*range(0, len(states), stride), *range(ends[1] - 1, ends[1] + 3)}:
            state, done = states[number]
            rest, later = staged(build, state, **options)
            assert rest == expected[done:], (number, state["phase"])
            if number == ends[0] + 3 or (stride == 1 and number % 4 == 0 and later):
                state, more = later[min(len(later) - 1, number % 7)]
                assert staged(build, state, **options)[0] == expected[done + more :], number
    assert [each for each in messages if "no batch was left" not in each] == []
