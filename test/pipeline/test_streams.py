"""Sources that are no map-style loader: those with a state of their own, and those replayed."""

import itertools
import random
import time

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

import torchdelta as td
from test.support.docs import blocks_of
from test.support.positions import assert_resumes_anywhere, built, draws, staged
from test.support.ranks import logged, run_ranks
from torchdelta.config import CONFIG
from torchdelta.pipeline import replay


class Noisy(data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return index + torch.rand(())


class Cursor:
    done = epoch = 0

    def state_dict(self):
        return {"done": self.done, "epoch": self.epoch}

    def load_state_dict(self, state):
        vars(self).update(state)


class OpensLate(Cursor):
    rows = range(10)

    def __iter__(self):
        order = torch.randperm(10).tolist()
        for batch in DataLoader(self.rows, 2, sampler=order[2 * self.done :]):
            self.done += 1
            yield batch
        self.done = 0


class OpensLateAndDraws(OpensLate):
    rows = Noisy()


class RollsOver(Cursor):
    size = 4

    def __iter__(self):
        for index in range(self.done, self.size):
            batch = self.epoch, index
            self.epoch, self.done = divmod(self.epoch * self.size + index + 1, self.size)
            yield batch


class RollsOverAtOnce(RollsOver):
    size = 1


class RollsOverWithALength(RollsOver):
    def __len__(self):
        return self.size


class OnlyCounts(Cursor, data.IterableDataset):
    def __iter__(self):
        for _ in range(self.done % 4, 4):
            self.done += 1
            yield self.done


class Delegating:
    def __init__(self):
        self.loader = StatefulDataLoader(range(8), 2)
        self.state_dict, self.load_state_dict = self.loader.state_dict, self.loader.load_state_dict

    def __iter__(self):
        yield from self.loader


class StartsAgainUnlessLoaded(Cursor):
    is_loaded = False

    def load_state_dict(self, state):
        vars(self).update(state, is_loaded=True)

    def __iter__(self):
        self.done, self.is_loaded = self.done * self.is_loaded, False
        for self.done in range(self.done + 1, 5):  # noqa: B020
            yield self.done, torch.rand(())


class Stream(data.IterableDataset):
    """It shuffles as it is opened, and draws for each sample. The second worker has fewer."""

    def __iter__(self):
        worker = data.get_worker_info()
        return self.rest(np.random.permutation(11 - 7 * (worker.id if worker else 0)))

    def rest(self, order):
        yield from (index + np.random.rand() for index in order)
        random.random()


class StreamWithState(Stream, Cursor):
    def __iter__(self):
        yield from super().__iter__()

    def rest(self, order):
        for index in order[self.done :]:
            self.done += 1
            yield index + np.random.rand() + random.random()
        self.done = 0


class ResetsAtItsEnd(StreamWithState):
    def __iter__(self):
        for self.done in range(self.done + 1, 6 - 3 * data.get_worker_info().id):  # noqa: B020
            yield self.done
        self.done = 0


class NoisyWithState(Noisy, Cursor):
    pass


class Reopening:
    """One pass opens a shuffled loader again and again."""

    def __init__(self, rows=range(4), times=3):
        self.loader, self.times = DataLoader(rows, 2, shuffle=True), times

    def __iter__(self):
        return (batch for _ in range(self.times) for batch in self.loader)


class ShuffleBuffer:
    def __iter__(self):
        held = list(range(6))
        for number in range(6, 30):
            place = random.randrange(6)
            yield held[place]
            held[place] = number


class OwnGenerator:
    def __init__(self):
        self.own = random.Random(0)

    def __iter__(self):
        return iter(self.own.sample(range(99), 4))


def table():
    import datasets  # Here, since most ranks that import this module can spare the seconds.

    return datasets.Dataset.from_dict({"id": list(range(12))})


def rows():
    return table().to_iterable_dataset(2)


class WithoutSetEpoch:
    def __init__(self):
        self.rows = rows()
        self.state_dict, self.load_state_dict = self.rows.state_dict, self.rows.load_state_dict

    def __iter__(self):
        return self.rows.iter(3)


def accelerated():
    from accelerate.data_loader import prepare_data_loader

    return prepare_data_loader(DataLoader(range(8), 2, shuffle=True), rng_types=[])


def node():
    sampled = nodes.Mapper(nodes.SamplerWrapper(data.RandomSampler(range(8))), Noisy().__getitem__)
    return nodes.Loader(nodes.Batcher(sampled, 2))


def in_a_buffer():
    stream = rows().shuffle(seed=0, buffer_size=4)
    exec(blocks_of("stage")[1], names := {"td": td, "DataLoader": DataLoader, "stream": stream})
    return names["loader"]


IN_PROCESS = [
    *(OpensLate, RollsOver, OnlyCounts, Delegating, StartsAgainUnlessLoaded),
    *(OpensLateAndDraws, RollsOverAtOnce, RollsOverWithALength),
    *(
        Reopening,
        ShuffleBuffer,
        OwnGenerator,
        rows,
        WithoutSetEpoch,
        node,
        in_a_buffer,
        accelerated,
    ),
    lambda: DataLoader(Stream(), 2),
    lambda: StatefulDataLoader(OnlyCounts(), 2),
    lambda: StatefulDataLoader(StreamWithState(), 2),
    lambda: StatefulDataLoader(NoisyWithState(), 2, shuffle=True),
    lambda: StatefulDataLoader(rows(), 3),
    lambda: DataLoader(table(), 3, shuffle=True),
]


@pytest.mark.parametrize("build", IN_PROCESS)
def test_in_the_training_process(build):
    assert_resumes_anywhere(build)


def in_workers(_, kind, dataset, options):
    assert_resumes_anywhere(
        lambda: kind(dataset(), **{"batch_size": 2, **options}, num_workers=2), 4
    )


@pytest.mark.parametrize(
    ("kind", "dataset", "options"),
    [
        (DataLoader, Stream, {"persistent_workers": True, "drop_last": True}),
        (StatefulDataLoader, Stream, {"persistent_workers": True}),
        (StatefulDataLoader, StreamWithState, {}),
        (StatefulDataLoader, OnlyCounts, {"persistent_workers": True}),
        (StatefulDataLoader, ResetsAtItsEnd, {"batch_size": None}),
        (StatefulDataLoader, StreamWithState, {"persistent_workers": True}),
        (StatefulDataLoader, NoisyWithState, {"snapshot_every_n_steps": 3}),
        (StatefulDataLoader, NoisyWithState, {"persistent_workers": True}),
        (StatefulDataLoader, rows, {"persistent_workers": True}),
    ],
)
def test_in_workers(kind, dataset, options):
    run_ranks(1, in_workers, kind, dataset, options)


def test_a_generator_that_opens_a_loader_again_and_again():
    def run(state, steps):
        with td.FullSync(iter(built(lambda: Reopening(times=10**6)))) as stage:
            if state:
                stage.load_state_dict(state)
            seen = [(batch.tolist(), draws()) for batch in itertools.islice(stage, steps)]
            return seen, stage.state_dict()

    first, state = run(None, 2 * CONFIG.rng_states + 41)
    assert first + run(state, 9)[0] == run(None, len(first) + 9)[0]
    assert len(state["bookmark"]["draws"]["states"]) == 8


def test_past_the_bound_a_resume_is_exact_or_refused(monkeypatch):
    monkeypatch.setattr(CONFIG, "rng_states", 10)
    assert_resumes_anywhere(lambda: Reopening(times=14), 9)
    assert_resumes_anywhere(Drawing, 9)
    with pytest.raises(td.PositionError, match="than a position keeps"):
        staged(ShuffleBuffer, staged(ShuffleBuffer)[1][20][0])


class Drawing:
    def __iter__(self):
        return (number + random.random() for number in range(20))


def test_a_long_replay_shows_its_progress(monkeypatch, capsys):
    class Slow:
        def __iter__(self):
            return (time.sleep(0.01) or number for number in range(9))

    state, _ = staged(Slow)[1][7]
    with logged() as messages:
        staged(Slow, state)
        assert not messages and not capsys.readouterr().err
        monkeypatch.setattr(replay, "_QUIET_SECONDS", 0)
        staged(Slow, state)
    assert "Replaying 8 batches" in messages[0] and "100%" in capsys.readouterr().err
