"""A map-style DataLoader resumes by its indices: any sampler, any workers, any draws."""

import itertools
import random
import weakref

import numpy as np
import pytest
import torch
from torch.utils import data
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

import torchdelta as td
from test.support.positions import assert_resumes_anywhere, built, plainly, staged, train
from test.support.ranks import logged, run_ranks

SIZE = 14
SHARED = np.random.default_rng()


class Negatives(data.Dataset):
    """Draws from every kind of generator, as negative sampling does."""

    def __init__(self):
        self.own, self.reads = random.Random(1), torch.zeros(SIZE).share_memory_()
        SHARED.bit_generator.state = np.random.default_rng(2).bit_generator.state

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        self.reads[index] += 1
        if not hasattr(self, "late"):
            self.late = np.random.default_rng(torch.initial_seed())
        worker = data.get_worker_info()
        own = self.own.random(), self.late.random(), SHARED.random(), worker.id if worker else 0
        return int(index), torch.rand(()), np.random.rand(), random.random(), *own


class Order(data.Sampler):
    def __init__(self):
        self.order, self.epoch, self.own = list(range(SIZE)), 0, np.random.default_rng(1)

    def __len__(self):
        return SIZE


class OwnGenerator(Order):
    def __iter__(self):
        return iter(self.own.permutation(SIZE).tolist())


class CountsItsEpochs(Order):
    def __iter__(self):
        yield from random.Random(self.epoch).sample(self.order, SIZE)
        self.epoch += 1


class ShufflesInPlace(Order):
    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


class ShufflesInPlaceByEpoch(Order):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        random.Random(self.epoch).shuffle(self.order)
        yield from self.order


class ShufflesInSetEpoch(Order):
    def set_epoch(self, epoch):
        self.own.shuffle(self.order)

    def __iter__(self):
        return iter(self.order)


class OneEndlessStream(Order):
    def __init__(self):
        orders = (torch.randperm(SIZE).tolist() for _ in itertools.count())
        self.stream = itertools.chain.from_iterable(orders)

    def __iter__(self):
        return itertools.islice(self.stream, 9)


class DrawsAsItGoes(Order):
    def __iter__(self):
        for start in range(0, SIZE, 2):
            yield from (start + torch.randperm(2)).tolist()


class Buckets:
    """A batch sampler with no length, whose batches differ in size."""

    def __init__(self):
        self.buckets = [[0, 1, 2], [3, 4, 5, 6, 7], [8], [9, 10, 11, 12, 13]]

    def __iter__(self):
        for bucket in self.buckets:
            np.random.shuffle(bucket)
        return map(list, random.sample(self.buckets, 4))


CUSTOM = Order.__subclasses__()
SAMPLERS = {
    "in order": lambda: {},
    "shuffled": lambda: {"shuffle": True, "drop_last": True},
    "a generator": lambda: {"shuffle": True, "generator": torch.Generator().manual_seed(1)},
    "with replacement": lambda: {"sampler": data.RandomSampler(range(SIZE), True, 11)},
    "weighted": lambda: {"sampler": data.WeightedRandomSampler([1, 2] * 7, 10)},
    "a subset": lambda: {"sampler": data.SubsetRandomSampler(range(0, SIZE, 2))},
    "distributed": lambda: {"sampler": data.DistributedSampler(range(SIZE), 2, 1)},
    "stateful": lambda: {"sampler": StatefulDistributedSampler(range(SIZE), 1, 0)},
    "no batching": lambda: {"sampler": ShufflesInPlace(), "batch_size": None},
    "a batch sampler": lambda: {"batch_sampler": Buckets(), "batch_size": 1},
    **{kind.__name__: lambda kind=kind: {"sampler": kind()} for kind in CUSTOM},
}
WORKERS = {
    "no workers": {},
    "workers": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 1},
}


def loader_of(kind, sampler, workers):
    return kind(Negatives(), **{"batch_size": 3, **SAMPLERS[sampler](), **WORKERS[workers]})


def resumes(_, kind, sampler, workers):
    assert_resumes_anywhere(lambda: loader_of(kind, sampler, workers), 9 if WORKERS[workers] else 1)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_any_sampler(kind, sampler):
    resumes(0, kind, sampler, "no workers")


@pytest.mark.parametrize(
    ("kind", "sampler", "workers"),
    [
        (DataLoader, "shuffled", "workers"),
        (DataLoader, "shuffled", "persistent"),
        (DataLoader, "DrawsAsItGoes", "workers"),
        (DataLoader, "CountsItsEpochs", "persistent"),
        (DataLoader, "no batching", "persistent"),
        (DataLoader, "a batch sampler", "workers"),
        (StatefulDataLoader, "shuffled", "workers"),
        (StatefulDataLoader, "ShufflesInPlace", "persistent"),
    ],
)
def test_draws_in_workers(kind, sampler, workers):
    run_ranks(1, resumes, kind, sampler, workers)


class Plain(data.Dataset):
    def __init__(self):
        self.rows, self.epoch = list(range(SIZE)), 0

    def __len__(self):
        return SIZE

    def __getitem__(self, index):
        return self.rows[index], self.epoch


class ResampledNegatives(Plain):
    def prepare(self, loader, epoch):
        self.rows = np.random.randint(999, size=SIZE).tolist()


class CountedEpochs(Plain):
    def prepare(self, loader, epoch):
        self.epoch += 1


class NewSamplers(Plain):
    def prepare(self, loader, epoch):
        loader.batch_sampler.sampler = random.Random(epoch).sample(range(SIZE), 9)


class Caching(Plain):
    def __getitem__(self, index):
        return vars(self).setdefault("cache", {}).setdefault(index, index)


class Odd(Plain):
    """Looking through it must neither fail nor leave a trace."""

    def __init__(self):
        super().__init__()
        self.things = [Odd, weakref.proxy(Plain()), torch.eye(2).to_sparse(), torch.tensor(1)]
        self.grows = torch.zeros(2)

    def prepare(self, loader, epoch):
        self.grows.resize_(2000 * (epoch + 1)).fill_(epoch)


class Noise:
    own = random.Random()

    @staticmethod
    def draw():
        return Noise.own.random()


class FarGenerators(Plain):
    def __init__(self):
        self.rows = [list(range(30)) for _ in range(200)]
        self.parts = data.ConcatDataset([Negatives()] * 299 + [Negatives()])
        Noise.own.seed(0)

    def __getitem__(self, index):
        return Noise.draw(), self.parts.datasets[-1].own.random()


class CountedByIterating(CountsItsEpochs):
    def __len__(self):
        return sum(1 for _ in self)


def prepared(_, dataset, workers):
    sampler = CountedByIterating if dataset is Plain else lambda: None
    options = WORKERS[workers]
    assert_resumes_anywhere(
        lambda: DataLoader(dataset(), 4, sampler=sampler(), **options), 5 if options else 1
    )


@pytest.mark.parametrize(
    ("dataset", "workers"),
    [
        *((each, "no workers") for each in (Plain, *Plain.__subclasses__())),
        (ResampledNegatives, "workers"),
        (CountedEpochs, "persistent"),
        (NewSamplers, "persistent"),
    ],
)
def test_what_the_program_does_around_its_loader(dataset, workers):
    run_ranks(1, prepared, dataset, workers)


class ShuffledAgain(Plain):
    def prepare(self, loader, epoch):
        random.shuffle(self.rows)


def unseeded_split():
    return data.Subset(range(99), random.SystemRandom().sample(range(99), SIZE))


@pytest.mark.parametrize(
    ("dataset", "name"), [(ShuffledAgain, "rows"), (unseeded_split, "indices")]
)
def test_other_data_under_the_same_indices_is_refused(dataset, name):
    def build():
        return DataLoader(dataset(), 4)

    with pytest.raises(td.PositionError, match=f"`loader.dataset.{name}` differs"):
        staged(build, staged(build)[1][7][0])


def test_a_sampler_that_carries_a_list_resumes_after_a_restarted_epoch():
    def build():
        return DataLoader(range(SIZE), 4, sampler=ShufflesInPlace())

    with td.FullSync(built(build)) as stage:
        stage.load_state_dict(staged(build)[1][7][0])
        stage.restart_epoch()
        next(batches := iter(stage))
        state, expected = stage.state_dict(), plainly([*batches])
    assert [batch for _, batch, _ in staged(build, state)[0][:3]] == expected


def reads_only_the_rest(_, kind, workers):
    def build():
        return loaders.append(kind(Fixed(), 3, shuffle=True, **WORKERS[workers])) or loaders[-1]

    class Fixed(Negatives):
        late = np.random.default_rng(0)

    loaders = []
    seen, states = staged(build)
    state, done = states[-4]
    staged(build, state)
    left = [index for _, batch, _ in seen[done:] for index in batch[0]]
    assert loaders[-1].dataset.reads.nonzero().flatten().tolist() == sorted(left) != []
    assert loaders[-1].dataset.reads.max() == 1


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("workers", ["no workers", "persistent"])
def test_no_trained_sample_is_loaded(kind, workers):
    run_ranks(1, reads_only_the_rest, kind, workers)


def shared_with_the_program(_, kind):
    def run(wrap):
        loader, seen = built(lambda: loader_of(kind, "shuffled", "persistent")), []
        fields = dict(vars(loader))
        seen.append(plainly(next(iter(loader))))
        batches = wrap(loader)
        train(loader, batches, seen, length=2, after_epoch=lambda: seen.append(plainly([*loader])))
        train(loader, batches, seen, length=1)
        getattr(batches, "shutdown", int)()
        assert vars(loader) == fields | {"_iterator": loader._iterator}
        return seen, plainly([*loader])

    assert run(td.FullSync) == run(lambda loader: loader)


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_the_program_may_break_and_use_its_loader_before_between_and_after(kind):
    run_ranks(1, shared_with_the_program, kind)


def after_a_break(_):
    def run(state=None):
        loader = built(lambda: loader_of(DataLoader, "shuffled", "persistent"))
        with td.FullSync(loader) as stage:
            if state:
                stage.load_state_dict(state)
                batches = stage
            else:
                [*itertools.islice(stage, 1)]
                next(batches := iter(stage))
                state = stage.state_dict()
            return state, plainly([*batches, *stage])

    state, expected = run()
    assert run(state)[1] == expected


def test_the_draws_for_batches_that_a_break_gave_up_are_carried():
    run_ranks(1, after_a_break)


def on_uneven_shards(rank):
    def build():
        loader = loader_of(DataLoader, "CountsItsEpochs", "persistent")
        return loader if rank else DataLoader(range(2))

    seen, states = staged(build)
    for state, done in states[1:5]:
        assert staged(build, state)[0] == seen[done:]


def test_workers_that_were_cut_off_by_a_shorter_shard():
    run_ranks(2, on_uneven_shards)


def started_afresh(_):
    def build():
        return DataLoader(Negatives(), 3, num_workers=1, multiprocessing_context="forkserver")

    with td.FullSync(built(build)) as stage:
        next(batches := iter(stage))
        state, expected = stage.state_dict(), plainly([*batches])
    with td.FullSync(built(build)) as stage:
        stage.load_state_dict(state)
        assert plainly([*stage]) == expected


def test_workers_that_are_not_forked():
    run_ranks(1, started_afresh)


def with_other_settings(_):
    def indices(seen):
        return [index for _, batch, _ in seen for index in batch[0]]

    seen, states = staged(lambda: DataLoader(Negatives(), 3, shuffle=True, num_workers=2))
    with logged() as messages:
        rest, _ = staged(lambda: DataLoader(Negatives(), 5, shuffle=True), states[-5][0])
    assert indices(rest) == indices(seen[-2:]) and "saved with 2 workers" in messages[0]


def test_another_batch_size_and_worker_count_go_on_with_the_same_samples():
    run_ranks(1, with_other_settings)


class Unrepeatable(Order):
    def __iter__(self):
        return iter(random.SystemRandom().sample(self.order, SIZE))


@pytest.mark.parametrize("number", [3, 5, 6], ids=["within", "at the end", "after the loop"])
def test_a_sampler_that_cannot_be_repeated_is_refused_until_the_epoch_is_restarted(number):
    def build():
        return DataLoader(range(SIZE), 3, sampler=Unrepeatable())

    state, _ = staged(build)[1][number]
    with td.FullSync(build()) as stage:
        stage.load_state_dict(state)
        with pytest.raises(td.PositionError, match=r"sampler's order differs.*restart_epoch"):
            list(stage)
        stage.restart_epoch()
        assert sorted(torch.cat([*stage] or [*stage]).tolist()) == [*range(SIZE)]


def test_a_stateful_loaders_own_state_still_resumes_it():
    def build():
        return built(lambda: StatefulDataLoader(range(SIZE), 3, shuffle=True))

    with td.FullSync(loader := build()) as stage:
        next(batches := iter(stage))
        state, expected = loader.state_dict(), plainly([*batches])
    (loader := build()).load_state_dict(state)
    assert plainly([*td.FullSync(loader)]) == expected


def test_a_stage_has_its_sources_length_and_is_true():
    assert (len(td.FullSync(DataLoader(range(9), 2))), bool(td.FullSync([]))) == (5, True)
    with pytest.raises(TypeError, match="has no len"):
        len(td.FullSync(iter([1])))
    assert list(td.FullSync(iter([1]))) == [1]
