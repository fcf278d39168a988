"""The rules of the rounds, on a clock that the test moves."""

import pytest

from torchdelta.pipeline.policy import RankStatus, ShutdownNotice, SyncPolicy

TIMEOUT, PAUSE_TIMEOUT = 60, 300
RANKS = [10, 11, 12]


def at(step, ready=None, **fields):
    """A rank in its first pass, which has trained `step` and waits for the next."""
    ready = step + 1 if ready is None else ready
    known = {"number": 1, "step": step, "ready": ready, "waiting": step + 1, "asked": ready == step}
    return RankStatus(**known | fields)


READY, NO_BATCH = at(3), at(3, 3)
TRAINING = at(2, 3, waiting=0)
PAUSED = at(3, 3, waiting=0, paused=True, paused_share=1.0)


class Job:
    def __init__(self):
        self.policy, self.now = SyncPolicy(RANKS, TIMEOUT, PAUSE_TIMEOUT), 1.0
        self.warnings = []

    def run(self, seconds, *statuses):
        """A round now and each second, until there is a fault. Returns the last decision."""
        for second in range(seconds + 1):
            self.now += bool(second)
            decision = self.policy.decide(statuses, self.now)
            self.warnings += [decision.warning] if decision.warning else []
            if decision.fault:
                break
        return decision


@pytest.fixture
def job():
    return Job()


def blame(fault):
    return fault and (fault.is_timeout, fault.step, fault.ranks)


@pytest.mark.parametrize(("ready", "agreed"), [((4, 4, 4), 4), ((7, 5, 6), 5), ((3, 9, 9), 3)])
def test_the_step_agreed_is_the_last_that_all_have(job, ready, agreed):
    decision = job.run(0, *(at(3, each) for each in ready))
    assert decision[:5] == (1, agreed, None, None, None)


def test_an_epoch_ends_only_when_every_rank_has_answered(job):
    dry = at(3, 3, exhausted=True)
    assert job.run(5, dry, NO_BATCH, READY).exhausted is None
    assert job.run(0, dry, dry, READY)[1:3] == (3, [10, 11])


def test_a_sources_error_waits_a_moment_for_the_same_on_others(job):
    failed = at(3, 3, exhausted=True, error="OSError: on fire")
    assert job.run(0, failed, NO_BATCH, READY).source_fault is None
    assert blame(job.run(0, failed, failed, READY).source_fault) == (False, 4, [10, 11])


def test_but_not_for_a_source_that_hangs(job):
    failed = at(3, 3, exhausted=True, error="OSError: on fire")
    decision = job.run(1, failed, NO_BATCH, READY)
    assert blame(decision.source_fault) == (False, 4, [10])
    assert (
        "on fire" in decision.source_fault.message
        and not job.run(99, failed, NO_BATCH, READY).fault
    )


@pytest.mark.parametrize(
    ("statuses", "late", "text"),
    [
        ((READY, NO_BATCH, READY), [11], "had no batch for step 4 after 60 s (ranks 10, 12 were"),
        ((NO_BATCH, NO_BATCH, READY), [10, 11], "Check that rank's data source"),
        ((NO_BATCH,) * 3, RANKS, "had no batch for step 4 after 60 s."),
        ((READY, READY, TRAINING), [12], "had not got past step 2"),
        ((at(3, topic="save()", exchanges=1), READY, READY), [11, 12], "had not reached save()"),
        ((READY, RankStatus(), READY), [11], "had not got past step 0"),
    ],
)
def test_the_late_ranks_are_warned_of_once_and_then_named(job, statuses, late, text):
    assert not job.run(TIMEOUT // 3, *statuses).fault and not job.warnings
    assert not job.run(TIMEOUT - TIMEOUT // 3, *statuses).fault and len(job.warnings) == 1
    fault = job.run(1, *statuses).fault
    assert blame(fault) == (True, 4, late) and text in fault.message


def test_the_warning_comes_after_a_minute_at_the_latest(job):
    job.policy = SyncPolicy(RANKS, 1800, 1800)
    job.run(61, READY, NO_BATCH, READY)
    assert job.warnings[0].startswith("rank 11 had no batch for step 4 after 61.0 s")


def test_each_step_has_a_clock_of_its_own(job):
    for step in range(3, 9):
        assert not job.run(TIMEOUT - 1, at(step), at(step, step), at(step)).fault


def test_no_clock_runs_while_no_rank_waits(job):
    assert not job.run(10 * PAUSE_TIMEOUT, TRAINING, PAUSED, TRAINING).fault


@pytest.mark.parametrize("others", [(READY, READY), (NO_BATCH, READY), (PAUSED, READY)])
def test_a_pause_on_any_rank_stops_the_clock(job, others):
    assert not job.run(PAUSE_TIMEOUT, PAUSED, *others).fault and not job.warnings


def test_a_pause_without_end_names_those_who_paused(job):
    brief = at(3, paused_share=0.01)
    fault = job.run(PAUSE_TIMEOUT + 1, brief, PAUSED, READY).fault
    assert blame(fault) == (True, 4, [11]) and "resume()" in fault.message


def test_pauses_do_not_hide_a_hung_rank(job):
    for _ in range(TIMEOUT // 10):
        assert not job.run(10, READY, READY, NO_BATCH).fault
        assert not job.run(20, READY, PAUSED._replace(ready=4), NO_BATCH).fault
    assert blame(job.run(1, READY, READY, NO_BATCH).fault) == (True, 4, [12])


def test_only_the_paused_share_of_a_round_is_left_out(job):
    statuses = at(3, paused_share=0.75), NO_BATCH, READY
    assert not job.run(4 * TIMEOUT, *statuses).fault
    assert blame(job.run(1, *statuses).fault) == (True, 4, [11])


@pytest.mark.parametrize(
    "gone", [at(3, 3, left=True, waiting=0), at(3, 3, number=2, origin=(3, 0))]
)
def test_a_rank_that_breaks_out_alone_is_named_at_once(job, gone):
    job.run(0, at(2), at(2), at(2))
    fault = job.run(0, READY, gone, READY).fault
    assert blame(fault) == (False, 4, [11]) and "left the loop after step 3" in fault.message


def test_ranks_that_all_break_out_may_start_again_at_their_own_pace(job):
    job.run(0, at(2), at(2), at(2))
    again, left = at(3, number=2, origin=(3, 0)), at(3, left=True, waiting=0)
    assert not job.run(TIMEOUT - 1, again, left, left).fault
    assert job.run(0, again, again, again)[:2] == (2, 4)


def test_a_pass_that_ranks_began_at_different_steps_agrees_on_nothing(job):
    ahead, behind = at(4, number=2, origin=(4, 1)), at(3, number=2, origin=(3, 0))
    decision = job.run(0, ahead, behind, ahead)
    assert decision.fault.ranks == [11] and decision.number != 2


@pytest.mark.parametrize(
    ("notices", "expected", "text"),
    [
        ({1: (None, None)}, (False, 4, [11]), "left the loop"),
        ({0: (None, None), 1: (None, "Boom")}, (False, 4, [11]), "step 4 cannot end: Boom"),
        ({2: (2, "Boom")}, (False, 2, [12]), "step 2 cannot end"),
        ({1: (4, "rank 11 cannot pause", True)}, (True, 4, [11]), "rank 11 cannot pause"),
    ],
)
def test_a_shutdown_is_blamed_on_the_rank_that_has_a_cause(job, notices, expected, text):
    statuses = [
        NO_BATCH._replace(notice=n in notices and ShutdownNotice(*notices[n])) for n in range(3)
    ]
    fault = job.run(0, *statuses).fault
    assert blame(fault) == expected and text in fault.message


def test_the_exchanges_that_the_culprit_has_entered_can_still_complete(job):
    leaving = at(3, exchanges=5, notice=ShutdownNotice(None, None))
    assert job.run(0, at(3, exchanges=4), leaving, at(3, exchanges=6)).fault.exchanges == 5
