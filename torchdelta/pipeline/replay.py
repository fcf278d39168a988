"""Resuming any iterable, by reading the pass again under the random numbers that it had."""

from __future__ import annotations

import functools
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import rich.progress
import torch.distributed as dist
from rich.console import Console

from torchdelta.errors import PositionError
from torchdelta.pipeline import rng, workers
from torchdelta.pipeline.draws import DrawHistory, states_by_call
from torchdelta.pipeline.fingerprint import fingerprint
from torchdelta.pipeline.generators import GLOBALS, Generators, states_of
from torchdelta.pipeline.position import Fetched, Opening, Progress, SourceState

logger = logging.getLogger("torchdelta")

_END: Any = object()
_QUIET_SECONDS = 2.0
_RESTART = (
    "To go on from the epoch's start instead, call `restart_epoch()` on the stage after restoring."
)
_OTHER_ORDER = (
    "the source's order differs from the saved run's. Seed the source from the epoch "
    f"(`torch.manual_seed`, a `generator=`, `set_epoch`), or give it `state_dict` and "
    f"`load_state_dict`. {_RESTART}"
)
_FORGOTTEN = (
    "the source's order depends on more of its draws from the trainer's RNG than a position keeps. "
    f"Give it a generator of its own, or `state_dict` and `load_state_dict`. {_RESTART}"
)


def begin(
    source: Any, generators: Generators, length: int | None, *, is_watched: bool
) -> Iterator[Fetched]:
    """A pass from its start. It `is_watched` if the trainer draws nothing during a fetch."""
    state, before = SourceState(0, rng.capture(generators), length=length), rng.global_digest()
    batches = workers.iterate(source)
    history = DrawHistory(generators, start=states_of(GLOBALS | generators.followed))
    return _read(batches, state, history if is_watched else None, before)


def resume(source: Any, generators: Generators, saved: SourceState, *, is_watched: bool) -> Opening:
    assert saved.start is not None
    rng.apply(saved.start, generators)
    batches = workers.iterate(source, saved.workers and workers.at_start(saved.workers))
    states = states_by_call(saved.draws) if saved.draws else {}
    since, seen, after_first = saved.draws and saved.draws["since"], 0, None
    with _progress_bar(saved.offset) as show:
        for index in range(saved.offset):
            generators.set(states.get(index, {}))
            if (batch := next(batches, _END)) is _END:
                raise PositionError(
                    f"the source ended after {index:,} batches, and the position is after "
                    f"{saved.offset:,}. Use the same data, or call `restart_epoch()` on the stage "
                    "after restoring."
                )
            seen = fingerprint(batch, since[1] if since and index == since[0] else seen)
            if index == 0:
                if seen != saved.first:
                    raise PositionError(_OTHER_ORDER)
                generators.refresh(is_in_use=True)
                after_first = rng.global_digest()
            show(index + 1)
            yield Progress.REPLAYED
    if seen != saved.last:
        if saved.draws or rng.global_digest() == after_first:
            raise PositionError(_FORGOTTEN if since else _OTHER_ORDER)
        logger.warning(
            "The source draws from the global RNG as it goes, and the position has no record of "
            "that, so only the first of the %d batches replayed could be checked.",
            saved.offset,
        )
    history = DrawHistory(generators, saved.draws) if is_watched and saved.draws else None
    return _read(batches, saved, history, None)


def _read(
    batches: Iterator[Any], state: SourceState, history: DrawHistory | None, digest: int | None
) -> Iterator[Fetched]:
    fetch = functools.partial(next, batches, _END)
    while (
        batch := history.watch(state.offset, fetch, state.last) if history else fetch()
    ) is not _END:
        last = fingerprint(batch, state.last)
        # A pass that began with no record of its workers cannot gain one.
        record = workers.record_of(batches) if state.workers or not state.offset else None
        if not state.offset:
            state = state._replace(first=last, has_drawn=rng.global_digest() != digest)
        state = state._replace(
            offset=state.offset + 1,
            last=last,
            draws=history.record if history else None,
            workers=record,
        )
        yield Fetched(batch, state)


@contextmanager
def _progress_bar(total: int) -> Iterator[Callable[[int], None]]:
    """Shows on the first rank, once the replay has taken a while. With no terminal it logs."""
    is_first = not (dist.is_available() and dist.is_initialized() and dist.get_rank())
    console, began = Console(stderr=True), time.monotonic()
    bars = rich.progress.Progress(console=console, redirect_stdout=False, redirect_stderr=False)
    task, is_shown = bars.add_task("Replaying the source", total=total), False

    def show(done: int) -> None:
        nonlocal is_shown
        if is_shown:
            bars.update(task, completed=done)
        elif is_first and (seconds := time.monotonic() - began) > _QUIET_SECONDS:
            is_shown = True
            bars.update(task, completed=done)
            shown.enter_context(bars)
            if not console.is_terminal:
                text = "Replaying %d batches of the source, which will take about %.0f s."
                logger.warning(text, total, seconds * total / done)

    with ExitStack() as shown:
        yield show
