"""FullSync in a graph of today's torchdata."""

import itertools

import pytest
import torch
from torch.utils.data import DistributedSampler
from torchdata import nodes

import torchdelta as td
from test.support.docs import blocks_of, setting
from test.support.loops import Loop, boom
from test.support.models import make_batches
from test.support.ranks import run_ranks
from test.support.resume import Ratings, Recipe, assert_resumes_exactly
from torchdelta.nodes import FullSync


class Direct(Recipe):
    def source(self, rank, size):
        data = Ratings(4 * self.steps * size)
        indexes = nodes.SamplerWrapper(DistributedSampler(data, size, rank))
        rows = nodes.Batcher(nodes.Mapper(indexes, data.__getitem__), 4)
        return nodes.ParallelMapper(rows, torch.utils.data.default_collate, num_workers=2)

    def stage(self, source, **options):
        stage = FullSync(source, 30, prefetch=4, **options)
        return stage, stage

    def plain(self, source):
        return nodes.Loader(source)

    def begin_epoch(self, source, epoch):
        """SamplerWrapper counts the epochs."""


class InALoader(Direct):
    def stage(self, source, **options):
        stage = FullSync(source, 30, **options)
        return stage, nodes.Loader(stage)


@pytest.mark.parametrize("kills", [(4, 10), (7,)], ids=["mid-epoch", "at an epoch's end"])
@pytest.mark.parametrize(
    ("recipe", "ranks"), [(Direct(), 1), (InALoader(), 3), (Direct(every=4), 2)]
)
def test_resumes_exactly(tmp_path, recipe, ranks, kills):
    assert_resumes_exactly(recipe, tmp_path, ranks=ranks, kills=kills[-1:] if ranks == 2 else kills)


def test_a_loaders_own_state_resumes_without_replay():
    mapped = []

    def build():
        source = nodes.Mapper(nodes.IterableWrapper(range(9)), lambda n: mapped.append(n) or n)
        return FullSync(source)

    with build() as stage:
        loader = nodes.Loader(stage)
        assert list(itertools.islice(loader, 3)) == [0, 1, 2]
        state = loader.state_dict()
    mapped.clear()
    with build() as stage:
        loader = nodes.Loader(stage)
        loader.load_state_dict(state)
        assert list(loader) == mapped == [*range(3, 9)]
        assert (list(loader), stage.step, stage.epoch) == ([*range(9)], 18, 2)


def failing(rank):
    source = nodes.Mapper(nodes.IterableWrapper(range(9)), lambda n: (rank, n) == (1, 3) and boom())
    with FullSync(source) as stage:
        return Loop(True).run(nodes.Loader(stage))


def test_a_source_error_reaches_the_other_ranks():
    assert run_ranks(2, failing)[0].failed_with(td.PeerFailedError, 4, [1])


def test_misuse():
    with pytest.raises(TypeError, match="must be a node"):
        FullSync([1, 2])
    with pytest.raises(ImportError, match=r"torchdelta\[dataloader2\]"):
        import torchdelta.dataloader2  # noqa: F401


class Shuffled(Direct):
    def source(self, rank, size):
        data = Ratings(4 * self.steps)
        rows = nodes.Mapper(
            nodes.SamplerWrapper(torch.utils.data.RandomSampler(data)), data.__getitem__
        )
        return nodes.Mapper(nodes.Batcher(rows, 4), torch.utils.data.default_collate)


def test_a_sampler_whose_state_leaves_its_shuffle_out(tmp_path):
    assert_resumes_exactly(Shuffled(), tmp_path, kills=(10,))


def run_the_page(_, folder):
    exec(
        blocks_of("torchdata")[0],
        setting(folder) | {"node": nodes.IterableWrapper(make_batches(4))},
    )
    assert td.list_versions("checkpoints")[-1].step == 12


def test_the_manuals_code(tmp_path):
    run_ranks(1, run_the_page, tmp_path)
