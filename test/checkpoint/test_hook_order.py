"""A resume is exact wherever the checkpoint stands among the hooks."""

import contextlib
import itertools

import pytest
import torch
from torch.utils.data import DataLoader

import torchdelta as td
from test.support.logs import steps
from test.support.loops import Boom, boom
from test.support.models import Towers, assert_same, snapshot, train_step
from test.support.ranks import run_ranks
from test.support.resume import Ratings
from test.support.runs import Run
from test.support.writes import scans


def train(path, place, stop=None, *, by_hand=False, pulls_ahead=False):
    """Its other hooks step a scheduler, draw random numbers and edit the model."""
    torch.manual_seed(0)
    model = Towers(dropout=0.3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    tracker, every = td.DeltaTracker(model, optimizer), 1000 if by_hand else 2
    checkpoints = td.DeltaCheckpointing(path, tracker, every=every, extra={"schedule": scheduler})
    hooks = [lambda _: scheduler.step(), lambda _: model.head[2].bias.data.add_(torch.rand(1))]
    hooks.insert(place, checkpoints)
    loader = DataLoader(Ratings(12), 4, shuffle=True)
    stage = td.FullSync(loader, hooks=hooks, auto_boundary=not pulls_ahead)
    with contextlib.suppress(Boom), stage:
        checkpoints.restore(stage)
        for _ in range(stage.epoch, 3):
            for batch in stage:
                train_step(model, optimizer, batch)
                if stage.step + pulls_ahead == stop:
                    if by_hand:
                        checkpoints.save()
                    boom()
                if pulls_ahead:
                    stage.step_done()
    return snapshot(model, optimizer), torch.rand(1)


def resume_from_everywhere(_, path, options):
    expected = train(path / "whole", 2)
    # At 3 the newest is within an epoch, at 4 at its end, and at 7 at its last batch.
    for place, stop in itertools.product(range(3), (3, 4, 7)):
        train(path / f"{place}-{stop}", place, stop, **options)
        assert_same(train(path / f"{place}-{stop}", place, **options), expected)


@pytest.mark.parametrize("options", [{}, {"by_hand": True}, {"pulls_ahead": True}], ids=str)
@pytest.mark.parametrize("ranks", [1, 2])
def test_hooks_that_change_the_training_state(tmp_path, ranks, options):
    run_ranks(ranks, resume_from_everywhere, tmp_path, options)


def test_a_resume_runs_only_the_later_hooks_for_the_saved_boundary(tmp_path):
    def run(stop):
        seen, checkpoints = [], Run(tmp_path).checkpoints
        hooks = [lambda b: seen.append(("before", b.step)), checkpoints]
        with td.FullSync(range(9), hooks=[*hooks, lambda b: seen.append(("after", b.step))]) as it:
            checkpoints.restore(it)
            list(itertools.islice(it, stop))
        return seen

    run(3)
    assert run(2) == [("after", 2), ("before", 3), ("after", 3)]
    assert steps(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize("failing", [td.Boundary(1, 0), td.Boundary(2, 0, True)])
def test_a_new_loop_runs_the_hooks_after_one_that_raised(failing):
    seen = []
    with td.FullSync([1, 2], hooks=[lambda b: b == failing and boom(), seen.append]) as batches:
        with pytest.raises(Boom):
            list(batches)
        list(batches)
    assert seen == [td.Boundary(1, 0), td.Boundary(2, 0), td.Boundary(2, 0, True)]


def test_a_hook_that_restores_ends_its_boundary(tmp_path):
    seen, due, checkpoints = [], [3], Run(tmp_path).checkpoints

    def roll_back(boundary):
        if boundary.step in due:
            checkpoints.restore(batches, due.pop() - 2)

    with td.FullSync(range(3), hooks=[checkpoints, roll_back, seen.append]) as batches:
        list(batches)
    assert [boundary.step for boundary in seen] == [1, 2, 1, 2, 3, 3]


def test_a_duck_typed_hook_gets_all_that_a_hook_does(tmp_path):
    class Duck:
        catches_up = True

        def __call__(self, boundary):
            seen.append(boundary)

        def source_failed(self, boundary):
            seen.append("failed")

    seen = []
    with pytest.raises(Boom), td.FullSync((boom() for _ in [0]), hooks=[Duck()]) as batches:
        list(batches)
    assert seen == ["failed"]
    for _ in range(2):
        seen, run = [], Run(tmp_path / "unused")
        checkpoints = td.DeltaCheckpointing(tmp_path / "log", run.tracker, every=5)
        with td.FullSync([1], hooks=[Duck(), checkpoints]) as batches:
            checkpoints.restore(batches)
            list(batches)
    assert seen == [td.Boundary(1, 0, True)]


def test_a_closed_hook_gives_up_its_consumer_and_can_still_save(tmp_path):
    run = Run(tmp_path).train_and_save(1).train()
    with scans() as made:
        run.checkpoints.close()
        assert run.tracker._consumers == ["default"]
        run.save().checkpoints.close()
        assert run.tracker._consumers == ["default"]
        run.train().save().train().save()
    assert [each.kind for each in td.list_versions(tmp_path)] == ["base", "delta", "base", "delta"]
    assert not made
    Run(tmp_path).assert_restores(run.saved)


def test_hooks_that_come_and_go_take_no_more_room(tmp_path):
    run = Run(tmp_path)
    for number in range(20):
        td.DeltaPublish(tmp_path / str(number), run.tracker, every=1).close()
    windows = run.tracker._trackers["users"].dirty._sets.values()
    assert len(windows) == 2 and len({id(window.plane) for window in windows}) == 1


def every_other(path):
    return td.DeltaCheckpointing(path, td.DeltaTracker(Towers()), every=2)


def test_a_hook_that_restores_is_not_shown_the_same_cause_again(tmp_path):
    checkpoints, spikes, spiked, restores = every_other(tmp_path), [3], False, []

    def guard(boundary):
        if spiked and len(restores) < 3:
            restores.append(checkpoints.restore(batches))

    with td.FullSync(range(4), hooks=[checkpoints, guard]) as batches:
        for _ in batches:
            spiked = batches.step in spikes and spikes.pop()
    assert restores == [2]


class Sometimes(td.Hook):
    """Asking whether it is due draws."""

    def __init__(self):
        self.seen = []

    def due(self, boundary):
        return bool(torch.rand(1) < 0.7)

    def __call__(self, boundary):
        self.seen.append((boundary.step, torch.rand(1, generator=self.shared).item()))


def test_a_later_hook_draws_as_it_would_have(tmp_path):
    def run(step):
        checkpoints, hook = every_other(tmp_path), Sometimes()
        hook.shared = torch.Generator().manual_seed(torch.manual_seed(1).initial_seed())
        loader = DataLoader(range(5), shuffle=True, generator=hook.shared)
        with td.FullSync(loader, hooks=[checkpoints, hook]) as batches:
            checkpoints.restore(batches, step)
            for _ in range(batches.epoch, 2):
                list(batches)
        return hook.seen

    whole = run(None)
    assert {2, 4} & dict(whole).keys()
    for step in (4, 2):
        assert run(step) == [each for each in whole if each[0] >= step]
