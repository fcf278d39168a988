"""Real DataLoader2 graphs. These need torchdata 0.9 on the path, as `make test` arranges."""

import itertools
import threading

import pytest
import torch
import torch.distributed as dist
from torchdata.dataloader2 import (
    DataLoader2,
    DistributedReadingService,
    InProcessReadingService,
    MultiProcessingReadingService,
    SequentialReadingService,
)
from torchdata.datapipes.iter import IterableWrapper

import torchdelta as td
from test.support.api import assert_keeps_released_api
from test.support.docs import assert_example_holds, blocks_of, setting
from test.support.logs import steps
from test.support.loops import Loop, boom, helper_threads
from test.support.models import Towers
from test.support.ranks import die, logged, run_ranks
from test.support.resume import Ratings, Recipe, assert_resumes_exactly
from torchdelta.dataloader2 import FullSync, ReadingService

SERVICES = {
    "none": lambda: None,
    "in-process": InProcessReadingService,
    "workers": lambda: MultiProcessingReadingService(2),
    "workers, no prefetch": lambda: MultiProcessingReadingService(2, None, 0, 0),
    "distributed": DistributedReadingService,
    "sequential": lambda: SequentialReadingService(
        DistributedReadingService(), MultiProcessingReadingService(2)
    ),
    "ours": ReadingService,
    "ours, distributed": lambda: ReadingService(DistributedReadingService()),
    "ours, with workers": lambda: ReadingService(MultiProcessingReadingService(2)),
}
PAUSABLE = [name for name in SERVICES if name not in ("none", "distributed")]


def ranks_for(service):
    return 2 if service.startswith(("distributed", "sequential", "ours")) else 1


def graph(count=23):
    return IterableWrapper(range(count)).shuffle().sharding_filter()


class Unpicklable(Towers):
    def __reduce_ex__(self, protocol):
        raise AssertionError("the model was copied")


def with_hooks(rank, service):
    model, calls = Unpicklable(), []
    tracker = td.DeltaTracker(model, ids=lambda batch: {"users": [batch]})

    def hook(boundary):
        calls.append((boundary.step, threading.current_thread().name, model.steps_taken))

    stage = graph().delta_sync(30, tracker=tracker, hooks=[hook])
    assert isinstance(stage, FullSync)
    epochs, model.steps_taken = [], 0
    with stage, DataLoader2(stage, reading_service=SERVICES[service]()) as loader:
        for _ in range(3):
            epochs.append([])
            for item in loader:
                epochs[-1].append(item)
                model.steps_taken += 1
    assert all(call == (call[0], "MainThread", call[0]) for call in calls)
    assert (len(calls), stage.epoch) == (stage.step + 3, 3)
    assert tracker.get_unique_ids()["users"].tolist() == sorted(set().union(*epochs))
    return epochs


@pytest.mark.parametrize("service", SERVICES)
def test_epochs_stop_at_the_shortest_shard_and_hooks_see_the_live_model(service):
    ranks = ranks_for(service)
    for shards in zip(*run_ranks(ranks, with_hooks, service), strict=True):
        assert [len(shard) for shard in shards] == [23 // ranks] * ranks
        assert len(set().union(*shards)) == 23 // ranks * ranks


def orders(rank, service):
    def order(seed, finish):
        with DataLoader2(finish(graph()), reading_service=SERVICES[service]()) as loader:
            loader.seed(seed)
            return list(loader), list(loader)

    ours = [order(seed, lambda pipe: pipe.delta_sync()) for seed in (1, 1, 2)]
    assert ours[0] == ours[1] != ours[2]
    if service.startswith("ours"):
        assert ours[0][0] != ours[0][1]
    else:
        assert ours[0] == order(1, lambda pipe: pipe)


@pytest.mark.parametrize("service", ["in-process", "workers", "distributed", "ours, with workers"])
def test_equal_seeds_give_equal_orders_and_the_same_as_upstream(service):
    run_ranks(ranks_for(service), orders, service)


def limited(rank, service, path):
    checkpoints = td.DeltaCheckpointing(path, td.DeltaTracker(Towers(rows=10)), every=100)
    stage = graph(24).delta_sync(30, hooks=[checkpoints], prefetch=4)
    with stage, DataLoader2(stage, reading_service=SERVICES[service]()) as loader:
        iterator = iter(loader)
        iterator.limit(5)
        seen = list(iterator)
        assert (len(seen), stage.step, stage.epoch) == (5, 5, 0)
        assert stage.stats()["paused_seconds"] > 0
        checkpoints.save()
        iterator.resume()
        iterator.limit(None)
        seen.append(next(iterator))
        iterator._pause()
        iterator.resume()
        seen += iterator
        assert stage.epoch == 1
    assert steps(path) == [5, len(seen)]
    return seen


@pytest.mark.parametrize("service", PAUSABLE)
def test_limit_pause_and_resume_lose_nothing(tmp_path, service):
    shards = run_ranks(ranks_for(service), limited, service, tmp_path)
    assert sorted(itertools.chain(*shards)) == list(range(24))


def break_and_start_again(rank, service):
    stage = graph(40).delta_sync(30, prefetch=4)
    with stage, DataLoader2(stage, reading_service=SERVICES[service]()) as loader:
        for _ in range(5):
            next(iter(loader))
        if service.startswith("ours"):
            iterator = iter(loader)
            iterator.limit(1)
            list(iterator)
            with logged() as messages:
                iterator = iter(loader)
            assert "paused" in messages[0]
            iterator.resume()
            return list(iterator)
        return list(loader)


@pytest.mark.parametrize("service", SERVICES)
def test_a_pass_after_a_break_is_whole(service):
    shards = run_ranks(ranks_for(service), break_and_start_again, service)
    assert sorted(itertools.chain(*shards)) == list(range(40))


def fail_on_rank_one(item):
    return boom() if dist.get_rank() == 1 and item > 6 else item


def failing(rank):
    stage = IterableWrapper(range(20)).sharding_filter().map(fail_on_rank_one).delta_sync(30)
    loop = Loop(True).run(DataLoader2(stage, reading_service=ReadingService()))
    assert not helper_threads()  # The loader shuts itself down on an error, and so the stage.
    return loop


def test_a_source_error_is_no_end_of_epoch():
    first, second = run_ranks(2, failing)
    assert first.failed_with(td.PeerFailedError, 4, [1])
    assert "on fire" in str(second.error)


def between_epochs(rank, fault):
    stage = graph().delta_sync(1.5)
    loader = DataLoader2(stage, reading_service=ReadingService(DistributedReadingService()))
    loop = Loop(False).run(loader)
    if rank == 1:
        die() if fault == "killed" else dist.barrier()
    loop.run(loader)
    if rank != 1 and fault == "late":
        dist.barrier()  # Only now does rank 1 go on.
    return loop


@pytest.mark.parametrize(
    ("fault", "kind"), [("late", td.SyncTimeoutError), ("killed", td.PeerFailedError)]
)
def test_a_fault_at_an_epochs_start_names_the_rank(fault, kind):
    first, _, last = run_ranks(3, between_epochs, fault)
    assert first.failed_with(kind, 8, [1]) and last.failed_with(kind, 8, [1])


def in_a_subgroup(rank):
    group = dist.new_group([0, 2])
    if rank == 1:
        return []
    with DataLoader2(graph(10).delta_sync(group=group), reading_service=ReadingService()) as loader:
        return list(loader)


def test_a_subgroup_shards_among_its_own_ranks():
    assert sorted(itertools.chain(*run_ranks(3, in_a_subgroup))) == list(range(10))


def collate(indexes):
    return torch.utils.data.default_collate([Ratings(0)[index] for index in indexes])


class InTheGraph(Recipe):
    """The plain run has the stage too, for our seeding, but no hook and no restart."""

    def source(self, rank, size):
        return graph(4 * self.steps * size).batch(4).map(collate)

    def service(self):
        services = [DistributedReadingService()] if dist.is_initialized() else []
        return ReadingService(*services, MultiProcessingReadingService(2))

    def stage(self, source, **options):
        stage = source.delta_sync(30, **options)
        return stage, DataLoader2(stage, reading_service=self.service())

    def plain(self, source):
        return self.stage(source)[1]


class SeededByHand(InTheGraph):
    def service(self):
        return SERVICES["sequential"]()

    def begin_epoch(self, loader, epoch):
        loader.seed(7 + epoch)

    def plain(self, source):
        return DataLoader2(source, reading_service=self.service())


class Wrapped(Recipe):
    def source(self, rank, size):
        return DataLoader2(
            InTheGraph().source(rank, size), reading_service=SERVICES["sequential"]()
        )


@pytest.mark.parametrize(
    ("recipe", "ranks", "kills"),
    [
        (InTheGraph(), 1, (4, 10)),
        (InTheGraph(), 2, (10,)),
        (InTheGraph(every=4), 2, (7,)),
        (SeededByHand(), 2, (10,)),
        (Wrapped(), 2, (10,)),
    ],
)
def test_a_shuffled_sharded_graph_with_workers_resumes_exactly(tmp_path, recipe, ranks, kills):
    assert_resumes_exactly(recipe, tmp_path, ranks=ranks, kills=kills)


def test_a_restore_after_iter_is_refused_until_the_next_loop(tmp_path):
    checkpoints = td.DeltaCheckpointing(tmp_path, td.DeltaTracker(Towers(rows=10)), every=2)
    stage = graph().delta_sync(hooks=[checkpoints])
    with DataLoader2(stage, reading_service=ReadingService()) as loader:
        seen = list(itertools.islice(loader, 4))
        assert checkpoints.restore(stage) == 2
        iterator = iter(loader)
        assert list(itertools.islice(iterator, 2)) == seen[2:]
        checkpoints.restore(stage)
        with pytest.raises(td.PositionError, match="before the loop"):
            next(iterator)


def test_misuse():
    with pytest.raises(TypeError, match=r"ends in `\.delta_sync"):
        iter(DataLoader2(graph(), reading_service=ReadingService()))
    with pytest.raises(TypeError, match="reading services"):
        ReadingService(2)
    with pytest.raises(ImportError, match="pip install"):
        import torchdelta.nodes  # noqa: F401


def run_the_page(_, folder):
    names = setting(folder) | {"graph": IterableWrapper([Ratings(0)[n] for n in range(1024)])}
    train_step = names["train_step"]
    names["train_step"] = lambda rows: train_step(torch.utils.data.default_collate(rows))
    exec(blocks_of("torchdata")[1], globals() | names)
    assert td.list_versions("checkpoints")[-1].step == 12


def test_the_manuals_code(tmp_path):
    run_ranks(1, run_the_page, tmp_path)


def test_what_was_released_can_still_be_called():
    assert_keeps_released_api("torchdelta.dataloader2")


@pytest.mark.parametrize("name", ["FullSync", "ReadingService"])
def test_the_references_examples(name):
    names = {"IterableWrapper": IterableWrapper, "DataLoader2": DataLoader2}
    assert_example_holds(getattr(td.dataloader2, name), names)
