"""The stage in one process: batches, boundaries, hooks and where it may be used."""

import copy
import gc
import pickle
import threading
from datetime import timedelta

import pytest
import torch
from torch.utils.data import DataLoader
from torch.utils.data.datapipes.iter import IterableWrapper

import torchdelta as td
from test.support.loops import Boom, Loop, Source, boom, hang, helper_threads
from test.support.models import Towers, ids_of, make_batches
from test.support.ranks import logged, run_ranks, wait_until


@pytest.mark.parametrize("prefetch", [0, 1, 4])
def test_boundaries_fall_between_steps_and_the_epoch_grows_last(prefetch):
    events = []

    def hook(boundary):
        events.append((boundary.step, boundary.epoch, boundary.end_of_epoch, stage.epoch))

    with td.FullSync(["a", "b"], hooks=[hook], prefetch=prefetch) as stage:
        for _ in range(2):
            events.extend(stage)
    assert events == [
        *("a", (1, 0, False, 0), "b", (2, 0, False, 0), (2, 0, True, 0)),
        *("a", (3, 1, False, 1), "b", (4, 1, False, 1), (4, 1, True, 1)),
    ]
    assert (stage.step, stage.epoch) == (4, 2)


def test_a_boundary_comes_before_the_wait_for_data():
    fired = threading.Event()
    source = Source(2, {2: fired.wait})
    with td.FullSync(source, 10, hooks=[lambda _: fired.set()]) as stage:
        assert list(stage) == [1, 2]


def test_break_makes_no_boundary_and_the_next_pass_is_fresh():
    boundaries = []
    with td.FullSync(Source(5), hooks=[boundaries.append]) as stage:
        loop = Loop(False).run(stage, lambda batch: batch == 2, epochs=2)
    assert loop.seen == [1, 2, 1, 2]
    assert boundaries == [td.Boundary(1, 0, False), td.Boundary(3, 0, False)]


@pytest.mark.parametrize("wrap", [Source, lambda n: DataLoader(range(1, n + 1), None)])
def test_an_iterator_loses_nothing_to_a_break(wrap):
    with td.FullSync(iter(wrap(9))) as stage:
        assert Loop(False).run(stage, lambda batch: batch % 3 == 0, epochs=3).seen == [
            *range(1, 10)
        ]


def test_none_is_a_batch_like_any_other():
    with td.FullSync([None, 0, None]) as stage:
        assert list(stage) == [None, 0, None]


@pytest.mark.parametrize("prefetch", [0, 3])
def test_prefetch_is_bounded_and_the_tracker_sees_only_what_is_handed_over(prefetch):
    batches, source = make_batches(9), Source(9)
    tracker = td.DeltaTracker(Towers(), ids=ids_of)
    with td.FullSync((batches[n - 1] for n in source), tracker=tracker, prefetch=prefetch) as stage:
        iterator = iter(stage)
        next(iterator), next(iterator)
        wait_until(lambda: source.fetched >= 2 + prefetch, "the prefetch")
        stage.pause()
        assert source.fetched == 2 + prefetch
    expected = torch.cat([batch["user"] for batch in batches[:2]]).unique()
    assert torch.equal(tracker.get_unique_ids()["users"], expected)


class Recording(td.Hook):
    def __init__(self, name, events):
        self.name, self.events = name, events

    def attach(self, stage):
        self.events.append(f"attach {self.name}")

    def due(self, boundary):
        return boundary.end_of_epoch

    def __call__(self, boundary):
        self.events.append(f"{self.name} on {threading.current_thread().name}")

    def close(self):
        self.events.append(f"close {self.name}")


def test_hooks_run_in_order_on_the_training_thread_and_close_once():
    events, thread = [], threading.current_thread().name
    with td.FullSync([1, 2], hooks=[Recording("a", events), Recording("b", events)]) as stage:
        list(stage)
        stage.shutdown()
    assert events == [
        "attach a",
        "attach b",
        f"a on {thread}",
        f"b on {thread}",
        "close a",
        "close b",
    ]
    assert list(stage.stats()["hook_seconds"]) == ["Recording", "Recording#1"]


def test_after_a_hook_raises_the_next_loop_goes_on():
    with td.FullSync(Source(4), hooks=[lambda b: b == td.Boundary(2, 0) and boom()]) as stage:
        first, second = Loop(False).run(stage), Loop(False).run(stage)
    assert isinstance(first.error, Boom)
    assert (first.seen, second.seen, second.error, stage.epoch) == ([1, 2], [3, 4], None, 1)


def test_a_failing_close_hides_no_error_and_skips_no_hook():
    events = []
    failing = Recording("a", [])
    failing.close = boom
    with pytest.raises(Boom), td.FullSync([], hooks=[failing, Recording("b", events)]):
        pass
    assert events[-1] == "close b"
    with logged() as messages, pytest.raises(KeyError), td.FullSync([], hooks=[failing]):
        raise KeyError
    assert "on fire" in messages[0]


def test_a_source_error_comes_after_the_batches_before_it():
    with td.FullSync(Source(5, {4: boom})) as stage:
        loop = Loop(False).run(stage)
    assert (loop.seen, type(loop.error), stage.epoch) == ([1, 2, 3], Boom, 0)


def hung_alone(rank):
    with logged() as messages, td.FullSync(Source(5, {3: hang}), timedelta(seconds=1)) as stage:
        return Loop(False).run(stage), messages


def test_one_process_times_out_too_after_a_warning_and_can_exit():
    ((loop, messages),) = run_ranks(1, hung_alone)
    assert loop.failed_with(td.SyncTimeoutError, 3, [0])
    assert any(text.startswith("rank 0 had no batch for step 3") for text in messages)


def test_step_done_drives_steps_and_boundaries():
    boundaries = []
    with td.FullSync([1, 2, 3], hooks=[boundaries.append], auto_boundary=False) as stage:
        assert list(stage) == [1, 2, 3]
        assert (stage.step, stage.epoch, boundaries) == (0, 0, [])
        for _ in range(3):
            stage.step_done()
        assert (stage.step, stage.epoch) == (3, 1)
        assert boundaries == [*(td.Boundary(n, 0) for n in (1, 2, 3)), td.Boundary(3, 0, True)]
        with pytest.raises(td.TorchDeltaError, match="more often than batches"):
            stage.step_done()
    with pytest.raises(td.TorchDeltaError, match="auto_boundary=False"):
        td.FullSync([1]).step_done()


def test_the_functional_form():
    with IterableWrapper([1, 2, 3]).delta_sync(5, hooks=[lambda _: None]) as stage:
        assert isinstance(stage, td.FullSync) and list(stage) == [1, 2, 3]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickle.dumps])
def test_a_copy_is_refused(duplicate):
    with pytest.raises(td.TorchDeltaError, match=r"being copied.*Put it last"):
        duplicate(td.FullSync([1]))


def inside_a_worker(rank, context):
    loader = DataLoader(td.FullSync([1, 2]), num_workers=1, multiprocessing_context=context)
    with pytest.raises(td.TorchDeltaError, match=r"worker.*Put it last"):
        list(loader)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_inside_a_loader_worker_is_an_error(context):
    run_ranks(1, inside_a_worker, context)


def test_off_the_training_thread_is_an_error_only_with_hooks():
    with td.FullSync(td.FullSync([1, 2])) as outer:
        assert list(outer) == [1, 2]
    inner = td.FullSync([1, 2], hooks=[print])
    with td.FullSync(inner) as outer, pytest.raises(td.TorchDeltaError, match="Put it last"):
        list(outer)


def test_a_stage_that_is_dropped_ends_its_threads():
    gc.collect()
    before = helper_threads()
    stage = td.FullSync(Source(100))
    next(iter(stage))
    assert len(helper_threads()) == len(before) + 2
    del stage
    gc.collect()
    wait_until(lambda: helper_threads() == before, "the threads to end")


def test_use_after_shutdown_is_an_error():
    stage = td.FullSync([1])
    stage.shutdown()
    with pytest.raises(td.TorchDeltaError, match="shut down"):
        list(stage)


class Noise:
    def __iter__(self):
        return (torch.rand(1) for _ in range(5))


@pytest.mark.parametrize(
    ("source", "prefetch", "warnings"),
    [
        (Noise(), 4, 1),
        (Noise(), 0, 0),
        (Noise(), None, 0),
        (DataLoader(range(9), shuffle=True), 4, 0),
    ],
)
def test_a_race_for_the_global_rng_is_warned_of(source, prefetch, warnings):
    with logged() as messages, td.FullSync(source, prefetch=prefetch) as stage:
        list(stage), list(stage)
    assert sum("leave `prefetch` out" in message for message in messages) == warnings


@pytest.mark.parametrize(
    ("arguments", "kind", "names"),
    [
        ({"source": 5}, TypeError, "source"),
        ({"timeout": 0}, ValueError, "timeout"),
        ({"timeout": float("nan")}, ValueError, "timeout"),
        ({"timeout": "60"}, TypeError, "timeout"),
        ({"pause_timeout": -1}, ValueError, "pause_timeout"),
        ({"prefetch": -1}, ValueError, "prefetch"),
        ({"prefetch": 1.5}, TypeError, "prefetch"),
        ({"hooks": print}, TypeError, "hooks"),
        ({"hooks": [3]}, TypeError, "hook"),
        ({"tracker": object()}, TypeError, "tracker"),
        ({"group": [0, 1]}, TypeError, "group"),
    ],
)
def test_bad_arguments(arguments, kind, names):
    with pytest.raises(kind, match=names):
        td.FullSync(**{"source": [1], **arguments})


@pytest.mark.parametrize("loops_over_the_stage", [False, True])
def test_looping_over_the_source_by_mistake_gives_a_warning(loops_over_the_stage):
    with logged() as messages, td.FullSync(range(3), hooks=[lambda _: None]) as batches:
        list(batches if loops_over_the_stage else batches.source)
    assert ["hooks never ran" in text for text in messages] == [True] * (not loops_over_the_stage)


def test_a_stage_without_hooks_or_at_a_restored_end_need_not_be_looped_over():
    with td.FullSync(range(3)) as finished:
        list(finished)
        state = finished.state_dict()
    with logged() as messages:
        with td.FullSync(range(3)):
            pass
        with td.FullSync(range(3), hooks=[lambda _: None]) as batches:
            batches.load_state_dict(state)
    assert ["no batch was left" in each for each in messages] == [True]
