"""Saving and loading the place in the data."""

import itertools
import random
import time
from collections import deque

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import torchdelta as td
from test.support.loops import Loop, Source, both_loops
from test.support.ranks import logged, run_ranks, wait_until


def draws():
    return torch.rand(()).item(), random.random(), np.random.rand()


def pulled_ahead(batches, depth):
    """As TorchRec's pipelines do: `depth` more batches are in hand than are trained."""
    iterator = iter(batches)
    queue = deque(itertools.islice(iterator, depth))
    for batch in iterator:
        queue.append(batch)
        yield queue.popleft()
    yield from queue


def run(rank, ddp, depth, state=None):
    """What three epochs train and draw, and the state and progress at every boundary."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(rank if state is None else 99)
    loop, saves = Loop(ddp), []
    hooks = [lambda _: saves.append((stage.state_dict(), len(loop.seen)))]
    loader = DataLoader(range(100 * rank, 100 * rank + 4 + rank), shuffle=True)
    with td.FullSync(loader, hooks=hooks, auto_boundary=not depth) as stage:
        if state:
            stage.load_state_dict(state)
        for epoch in range(stage.epoch, 3):
            for batch in pulled_ahead(stage, depth):
                loop.step((epoch, batch.item(), draws()))
                if depth:
                    stage.step_done()
            loop.seen.append(f"scheduler after {epoch}")
    return loop.seen, saves


def resume_everywhere(rank, ddp, depth):
    seen, saves = run(rank, ddp, depth)
    assert len(saves) == 15
    for index, (state, done) in enumerate(saves):
        rest, later_saves = run(rank, ddp, depth, state)
        assert rest == seen[done:]
        if not depth:
            assert len(later_saves) == len(saves) - index - 1  # No boundary fires twice.
    return seen


@both_loops
@pytest.mark.parametrize("depth", [0, 2], ids=["plain", "pulling ahead"])
def test_each_rank_resumes_from_every_boundary(ddp, depth):
    first, second, _ = run_ranks(3, resume_everywhere, ddp, depth)
    assert first[0][2] != second[0][2]


def test_a_trainer_may_pull_across_an_epochs_end():
    def train(state):
        seen, states = [], []
        with td.FullSync([1, 2, 3], auto_boundary=False) as stage:
            stage.load_state_dict(state or stage.state_dict())
            epochs = itertools.chain.from_iterable([stage] * (3 - stage.epoch))
            for batch in pulled_ahead(epochs, 2):
                seen.append((stage.epoch, batch))
                stage.step_done()
                states.append(stage.state_dict())
        return seen, states

    seen, states = train(None)
    assert seen == list(itertools.product(range(3), [1, 2, 3]))
    for done, state in enumerate(states, 1):
        assert train(state)[0] == seen[done:]


def state_after(source, steps):
    with td.FullSync(source) as stage:
        list(itertools.islice(stage, steps))
        return stage.state_dict()


def resumed(source, state):
    with td.FullSync(source) as stage:
        stage.load_state_dict(state)
        return list(stage)


def test_the_position_is_not_that_of_the_prefetch():
    source = Source(9)
    with td.FullSync(source, prefetch=4) as stage:
        iterator = iter(stage)
        next(iterator)
        wait_until(lambda: source.fetched == 5, "the prefetch")
        assert resumed(Source(9), stage.state_dict()) == [*range(2, 10)]


class Counting(torch.utils.data.Dataset):
    def __init__(self):
        self.reads = torch.zeros(20, dtype=torch.int64).share_memory_()

    def __len__(self):
        return 20

    def __getitem__(self, index):
        self.reads[index] += 1
        return index


def without_replay(rank, workers):
    state = state_after(StatefulDataLoader(Counting(), None, num_workers=workers), 15)
    data = Counting()
    assert resumed(StatefulDataLoader(data, None, num_workers=workers), state) == [*range(15, 20)]
    assert data.reads.tolist() == [0] * 15 + [1] * 5


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stateful_loader_resumes_without_replay(workers):
    run_ranks(1, without_replay, workers)


class Unseeded:
    def __iter__(self):
        return iter(random.SystemRandom().sample(range(10**9), 9))


def misuse(rank, ddp):
    loop, state = Loop(ddp), state_after(Unseeded() if rank == 1 else Source(9), 4)
    with td.FullSync(Unseeded() if rank == 1 else Source(9)) as stage:
        iterator = iter(stage)
        with pytest.raises(td.TorchDeltaError, match=r"after `iter\(\)`"):
            stage.load_state_dict(state)
        del iterator
        stage.load_state_dict(state)
        error = loop.run(stage).error
        stage.restart_epoch()
        return type(error), str(error), len(loop.run(stage).seen), stage.step


@both_loops
def test_a_late_load_and_an_order_that_cannot_be_reproduced(ddp):
    for rank, (kind, text, *progress) in enumerate(run_ranks(3, misuse, ddp)):
        assert kind is (td.PositionError if rank == 1 else td.PeerFailedError)
        assert "Seed the source" in text and "restart_epoch()" in text
        assert progress == [9, 13]


@pytest.mark.parametrize(
    ("source", "message"), [([1, 2], "ended after 2 batches"), ([1, 2, 9, 4, 5], "order differs")]
)
def test_other_data_is_refused(source, message):
    with pytest.raises(td.PositionError, match=message):
        resumed(source, state_after([1, 2, 3, 4, 5], 4))


def test_a_state_of_another_kind_or_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="not a `FullSync"):
        resumed([1], {"step": 3})
    with pytest.raises(td.PositionError, match="Upgrade"):
        resumed([1], {**state_after([1], 1), "format": 99})


@pytest.mark.parametrize("prefetch", [None, 4])
@pytest.mark.parametrize("taken", [3, 4])
def test_a_break_leaves_the_loaders_generator_as_a_plain_loop_does(taken, prefetch):
    def orders(wrap):
        generator = torch.Generator().manual_seed(0)
        batches = wrap(DataLoader(range(4), None, shuffle=True, generator=generator))
        slowly = ((time.sleep(0.02), batch)[1] for batch in itertools.islice(batches, taken))
        return [list(slowly), list(batches)]

    assert orders(lambda loader: td.FullSync(loader, prefetch=prefetch)) == orders(
        lambda loader: loader
    )


def test_a_resumed_end_of_epoch_is_no_empty_shard():
    states = []
    with td.FullSync([1, 2], hooks=[lambda _: states.append(stage.state_dict())]) as stage:
        list(stage)
    with logged() as messages:
        assert [resumed([1, 2], state) for state in states] == [[2], [], []]
    assert ["no batch was left" in each for each in messages] == [True, True]


class Drawing(torch.utils.data.Dataset):
    def __init__(self, size, generator):
        self.size, self.generator = size, generator

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return index, torch.rand((), generator=self.generator).item()


def with_generators(rank, kind, prefetch):
    def train(state):
        generator, seen, saves = torch.Generator().manual_seed(rank), [], []
        loader = kind(Drawing(4 + rank, generator), None, shuffle=True, generator=generator)
        hooks = [lambda _: saves.append((stage.state_dict(), len(seen)))]
        with td.FullSync(loader, hooks=hooks, prefetch=prefetch) as stage:
            if state:
                stage.load_state_dict(state)
            for _ in range(stage.epoch, 3):
                for batch in stage:
                    seen.append(batch)
        return seen, saves

    seen, saves = train(None)
    for state, done in saves:
        assert train(state)[0] == seen[done:]


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("prefetch", [None, 4])
def test_a_sources_own_generator_resumes_on_uneven_shards(kind, prefetch):
    run_ranks(2, with_generators, kind, prefetch)


class Slow(torch.utils.data.IterableDataset):
    def __iter__(self):
        return (time.sleep(0.15) or number for number in range(12))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_finding_the_place_does_not_count_towards_the_timeout(kind):
    state = state_after(kind(Slow(), None), 11)
    with td.FullSync(kind(Slow(), None), 1.2) as stage:
        stage.load_state_dict(state)
        assert list(stage) == [11]
