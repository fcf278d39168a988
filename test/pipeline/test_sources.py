"""With the default `prefetch`, a loop behind the stage sees what it would without it."""

import itertools
import time

import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader

import torchdelta as td
from test.support.loops import Source
from test.support.ranks import logged, run_ranks, wait_until
from torchdelta.pipeline import sources


class Refilling:
    def __iter__(self):
        buffer = torch.zeros(1)
        return (buffer.fill_(number) for number in range(6))


class Drawing(data.Dataset):
    def __len__(self):
        return 12

    def __getitem__(self, index):
        return index + torch.rand(())


class Steered(data.Sampler):
    """The loop decides what comes next."""

    last = 0

    def __iter__(self):
        return (Steered.last % 12 for _ in range(12))


def sharing_a_generator(shared, **options):
    sampler = data.RandomSampler(range(99), True, 40, generator=shared)
    return DataLoader(range(99), sampler=sampler, **options)


SOURCES = {
    "a refilled buffer": lambda _: Refilling(),
    "draws in the training process": lambda _: DataLoader(Drawing(), 2, shuffle=True),
    "draws in workers": lambda _: DataLoader(Drawing(), shuffle=True, num_workers=1),
    "a steered sampler": lambda _: DataLoader(range(12), sampler=Steered(), num_workers=1),
    "a generator for weights": lambda shared: DataLoader(
        range(9), sampler=data.WeightedRandomSampler([1] * 9, 9, generator=shared), num_workers=1
    ),
    "a shared generator": sharing_a_generator,
    "a shared generator and workers": lambda shared: sharing_a_generator(shared, num_workers=1),
}


def loop(batches, shared, lengths=(2, None)):
    seen, Steered.last = [], 0
    for length in lengths:
        for batch in itertools.islice(batches, length):
            time.sleep(0.002)  # Time for a fetch ahead, if there were one.
            Steered.last += 5
            seen.append((batch.tolist(), torch.rand(1).item(), torch.rand(1, generator=shared)))
    return seen


def with_and_without(_, name):
    outcomes = []
    for wrap in (lambda source: source, td.FullSync):
        shared = torch.Generator().manual_seed(torch.manual_seed(0).initial_seed())
        with logged() as messages:
            outcomes.append(loop(wrap(SOURCES[name](shared)), shared))
    assert outcomes[0] == outcomes[1] and not messages


@pytest.mark.parametrize("name", SOURCES)
def test_the_loop_sees_the_same_batches_and_draws(name):
    run_ranks(1, with_and_without, name)


def test_a_generator_that_the_loop_shares_resumes_where_the_loop_left_it():
    def run(state, length):
        shared = torch.Generator().manual_seed(0)
        with td.FullSync(DataLoader(range(9), shuffle=True, generator=shared)) as batches:
            if state:
                batches.load_state_dict(state)
            return [each[::2] for each in loop(batches, shared, [length])], batches.state_dict()

    first, state = run(None, 3)
    assert first + run(state, None)[0] == run(None, None)[0]


class Subclass(DataLoader):
    pass


@pytest.mark.parametrize(
    ("source", "is_safe"),
    [
        ([1], True),
        (range(3), True),
        (DataLoader(range(3), 2, shuffle=True, num_workers=1), True),
        (DataLoader(range(3), None, num_workers=1), True),
        (DataLoader([], sampler=data.DistributedSampler([], 2, 0), num_workers=1), True),
        (DataLoader(range(3)), False),
        (Subclass(range(3), num_workers=1), False),
        (DataLoader(range(3), batch_sampler=Steered(), num_workers=1), False),
        (DataLoader(range(3), num_workers=1, persistent_workers=True), False),
        (iter([1]), False),
    ],
)
def test_only_sources_that_are_known_to_be_safe_are_fetched_ahead(source, is_safe):
    assert sources.Source(source).default_prefetch == (4 if is_safe else 0)


@pytest.mark.parametrize(("source", "ready"), [([*range(9)], 5), (Source(9), 1)])
def test_the_stage_follows_that(source, ready):
    with td.FullSync(source) as batches:
        next(iterator := iter(batches))
        wait_until(
            lambda: batches._controller.runtime.queue.next_fetch - 1 >= ready, "the prefetch"
        )
        with batches.paused():
            assert batches._controller.runtime.queue.next_fetch - 1 == ready
        assert len(list(iterator)) == 8
