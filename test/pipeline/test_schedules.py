"""Random schedules of pauses, delays and faults. Set SCHEDULES=500 for a long run."""

import os
import random
import threading
import time
from dataclasses import dataclass

import pytest
import torch.distributed as dist

import torchdelta as td
from test.support.loops import Boom, Loop, Source, boom
from test.support.ranks import KILLED, die, run_ranks

RANKS, EPOCHS, TIMEOUT = 3, 2, 1.5
FAULTS = [None, None, None, "source raises", "source hangs", "hook raises", "break", "kill"]


@dataclass
class Schedule:
    """The same on all ranks. `fault` strikes rank `culprit` at step `at` of the first epoch."""

    seed: int

    def __post_init__(self):
        draw = random.Random(self.seed)
        self.lengths = [draw.randint(3, 9) for _ in range(RANKS)]
        self.fault, self.culprit = draw.choice(FAULTS), draw.randrange(RANKS)
        self.at = draw.randint(1, min(self.lengths) - 1)
        self.ddp, self.has_hook = draw.random() < 0.5, draw.random() < 0.5
        self.prefetch = draw.choice([0, 1, 4])
        self.long_pause = (draw.randrange(RANKS), 1) if draw.random() < 0.1 else None
        if self.ddp and self.fault in ("break", "kill"):
            self.prefetch = 0  # Or a peer may meet the loss in DDP's own collective.


def play(rank, schedule):
    draw, over = random.Random(f"{schedule.seed}/{rank}"), threading.Event()
    fault = schedule.fault if rank == schedule.culprit else None
    fired, boundaries, loop = [], [], Loop(schedule.ddp)

    def nap():
        time.sleep(draw.choice([0, 0, 0.002, 0.02]))

    def strikes(kind, step):
        fired.extend([kind] if fault == kind and step == schedule.at else [])
        return fault == kind and step == schedule.at

    def hook(boundary):
        boundaries.append(boundary)
        nap()
        if strikes("hook raises", boundary.step):
            boom()

    def after_step(batch):
        nap()
        if (rank, stage.step) == schedule.long_pause and fault != "source hangs":
            with stage.paused():
                time.sleep(TIMEOUT + 0.3)
        elif draw.random() < 0.2 and fault != "source hangs":
            with stage.paused():
                nap()
        return strikes("break", stage.step)

    def pause_at_random():
        while fault != "source hangs" and not over.wait(draw.uniform(0.01, 0.1)):
            stage.pause(), nap(), stage.resume()

    source = Source(schedule.lengths[rank], dict.fromkeys(range(10), nap))
    in_source = {"source raises": boom, "source hangs": over.wait, "kill": die}
    if fault in in_source:
        source.faults[schedule.at] = lambda: (fired.append(fault), in_source[fault]())
    hooks = [hook] if schedule.has_hook or schedule.fault == "hook raises" else []
    dist.barrier()
    with td.FullSync(source, TIMEOUT, hooks=hooks, prefetch=schedule.prefetch) as stage:
        pauser = threading.Thread(target=pause_at_random)
        pauser.start()
        loop.run(stage, after_step, EPOCHS)
        over.set()
        pauser.join()
    assert fired == ([fault] if fault else [])
    return loop, boundaries


@pytest.mark.parametrize("seed", range(int(os.environ.get("SCHEDULES", 16))))
def test_all_ranks_agree_and_no_batch_is_lost_or_repeated(seed):
    schedule = Schedule(seed)
    outcomes = run_ranks(RANKS, play, schedule)
    fault, at, culprit = schedule.fault, schedule.at, outcomes.pop(schedule.culprit)
    (first, boundaries), (second, other_boundaries) = outcomes
    everything = list(range(1, min(schedule.lengths) + 1)) * EPOCHS
    assert first.seen == everything[: len(first.seen)]
    assert second.seen == everything[: len(second.seen)]
    if fault == "kill":
        # A death can cut a broadcast short, so the survivors need not have got equally far.
        assert culprit == KILLED
        for loop in (first, second):
            assert loop.failed_with(td.PeerFailedError, loop.error.step, [schedule.culprit])
            assert len(loop.seen) < loop.error.step + 1 <= at + 1
        return
    culprit, _ = culprit
    assert (first.seen, boundaries) == (second.seen, other_boundaries)
    assert (type(first.error), str(first.error)) == (type(second.error), str(second.error))
    if fault is None:
        assert first.seen == culprit.seen == everything
        assert first.error is culprit.error is None
    elif fault == "break":
        assert culprit.seen[:at] == everything[:at] and len(first.seen) >= at
        assert first.failed_with(td.PeerFailedError, first.error.step, [schedule.culprit])
        assert isinstance(culprit.error, td.PeerFailedError) and len(culprit.seen) == at
    else:
        assert first.seen == culprit.seen == everything[: at - (fault != "hook raises")]
        kind = td.SyncTimeoutError if fault == "source hangs" else td.PeerFailedError
        assert first.failed_with(kind, at, [schedule.culprit])
        assert type(culprit.error) is (kind if fault == "source hangs" else Boom)
