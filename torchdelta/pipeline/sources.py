"""Reading a source: how far ahead that is safe, and one pass from its start or a saved state."""

from __future__ import annotations

import copy
import logging
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from enum import Enum
from typing import Any, NamedTuple

import torch
from torch.utils import data
from torch.utils.data.dataloader import _InfiniteConstantSampler

from torchdelta.errors import PositionError
from torchdelta.pipeline import rng
from torchdelta.pipeline.fingerprint import fingerprint
from torchdelta.pipeline.position import Phase, Position, SourceState

logger = logging.getLogger("torchdelta")


class Progress(Enum):
    REPLAYED = "a batch was skipped"
    REOPENING = "the source is about to find its own place, which may take as long as a replay"


class Fetched(NamedTuple):
    """A batch, and the source's state after it."""

    batch: Any
    state: SourceState


Reader = Generator[Fetched | Progress, None, None]

_DEFAULT_DEPTH = 4

# Types match exactly, because a subclass may do anything.
_SEQUENCES = (list, tuple, range, torch.Tensor)
# From the global RNG, these draw only when the loader is opened, while the trainer waits.
_SAMPLERS = (
    data.SequentialSampler,
    data.RandomSampler,
    data.SubsetRandomSampler,
    data.WeightedRandomSampler,
    data.DistributedSampler,
    _InfiniteConstantSampler,
)

_END: Any = object()
_OTHER_ORDER = (
    "the source's order differs from the saved run's. "
    "Seed the source from the epoch (`torch.manual_seed`, a `generator=`, `set_epoch`), or give it "
    "`state_dict` and `load_state_dict`. To go on from the epoch's start instead, call "
    "`restart_epoch()` on the stage after restoring."
)
_PERSISTENT = (
    "Persistent workers carry their RNG from one epoch to the next, and it cannot be saved. If the "
    "dataset draws from the global RNG, pass `persistent_workers=False` for an exact resume."
)
_RESEEDED = (
    "This loader resumes without its workers' RNG. If the dataset draws from the global RNG, the "
    "draws may now differ from an undisturbed run's. For an exact resume, use a plain DataLoader, "
    "or seed each sample's draws from the epoch and its index."
)


def default_prefetch(source: Any) -> int:
    """How many batches to fetch ahead when the user has not said.

    An unknown source may refill a buffer that the loop still holds, draw from a generator that the
    loop draws from too, or depend on what the loop has done. It gets 0.
    """
    if type(source) is data.DataLoader:
        # Persistent workers would carry the draws for batches that a `break` gives up.
        has_own_workers = source.num_workers > 0 and not source.persistent_workers
        sampler = source.sampler if source.batch_sampler is None else source.batch_sampler
        is_safe = has_own_workers and _draws_at_once(sampler) and not rng.generators_of(source)
    else:
        is_safe = type(source) in _SEQUENCES
    return _DEFAULT_DEPTH if is_safe else 0


def _draws_at_once(sampler: Any) -> bool:
    if type(sampler) is data.BatchSampler:
        return _draws_at_once(sampler.sampler)
    return type(sampler) in (*_SAMPLERS, *_SEQUENCES)


def read_pass(
    source: Any,
    position: Position,
    resumed: rng.RngState | None,
    warm: Callable[[Any], None] | None,
) -> Reader:
    """The pass that follows `position`. `resumed` is the saved RNG, if the position was loaded."""
    generators = rng.generators_of(source)
    saved = position.source_state if resumed else None
    if resumed:
        _warn_of_lost_draws(source, position)
    if resumed and position.phase is not Phase.WITHIN:
        yield from _catch_up(source, position)
    if position.phase is Phase.ENDED:
        if resumed:
            rng.apply(resumed, generators)
        return
    if resumed and saved and position.phase is Phase.WITHIN:
        if saved.stateful:
            batches = yield from _reopen(source, saved)
        else:
            _start_workers(source, earlier_passes=position.passes - 1)
            batches = yield from _replay(source, saved)
        rng.apply(resumed)
        rng.set_generators(generators, saved.generators)
    else:
        saved = SourceState(0, rng.capture(generators), is_stateful(source))
        batches = iter(source)
    offset, start, stateful, state, first, last, _ = saved
    while (batch := next(batches, _END)) is not _END:
        offset += 1
        if stateful:
            state = copy.deepcopy(source.state_dict())  # It may alias what the next fetch changes.
        else:
            last = fingerprint(batch, last)
            first = last if offset == 1 else first
        states = tuple(generator.get_state() for generator in generators)
        if warm:
            with suppress(Exception):  # It is a hint. A bad batch is refused at its own step.
                warm(batch)
        yield Fetched(batch, SourceState(offset, start, stateful, state, first, last, states))


def is_stateful(source: Any) -> bool:
    # DataLoader2 has the methods, but its state is a pickled graph with no place in the epoch.
    if any(kind.__module__.startswith("torchdata.dataloader2") for kind in type(source).__mro__):
        return False
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def is_one_shot(source: Any) -> bool:
    """Whether a new pass would only go on with the old one, as with a generator."""
    if not isinstance(source, Iterator):
        return False
    # An `__iter__` that names nothing can only return the object as it is, not rewind it.
    code = getattr(type(source).__iter__, "__code__", None)
    return code is None or not code.co_names


def _warn_of_lost_draws(source: Any, position: Position) -> None:
    """For the resumes that no replay checks. We cannot see whether a worker draws."""
    is_within = position.phase is Phase.WITHIN
    if is_within and is_stateful(source) and getattr(source, "num_workers", None):
        logger.warning(_RESEEDED)
    elif not is_within and position.passes and _has_persistent_workers(source):
        logger.warning(_PERSISTENT)


def _has_persistent_workers(source: Any) -> bool:
    return bool(getattr(source, "persistent_workers", False))


def _other_order(source: Any) -> PositionError:
    hint = f" {_PERSISTENT}" if _has_persistent_workers(source) else ""
    return PositionError(_OTHER_ORDER + hint)


def _reopen(source: Any, saved: SourceState) -> Generator[Progress, None, Iterator[Any]]:
    if not is_stateful(source):
        raise PositionError(
            f"the position was saved by a source with `state_dict`, which {type(source).__name__} "
            "lacks. Use the same kind of source, or call `restart_epoch()` after restoring."
        )
    yield Progress.REOPENING
    rng.apply(saved.start, rng.generators_of(source))  # Its state may leave its shuffle out.
    source.load_state_dict(copy.deepcopy(saved.state))
    batches = _open_in_place(source)
    yield Progress.REPLAYED
    return batches


def _open_in_place(source: Any) -> Iterator[Any]:
    if not getattr(source, "restart_on_stop_iteration", False):
        return iter(source)
    # A nodes.Loader would slip into its next epoch if it was saved at the last batch.
    source.restart_on_stop_iteration = False
    try:
        return iter(source)
    finally:
        source.restart_on_stop_iteration = True


def _catch_up(source: Any, position: Position) -> Generator[Progress, None, None]:
    """Leaves a new source as the finished passes left the old one."""
    with rng.preserved(rng.generators_of(source)):
        if position.source_state and position.source_state.stateful:
            next((yield from _reopen(source, position.source_state)), None)
        else:
            _start_workers(source, earlier_passes=position.passes)


def _start_workers(source: Any, earlier_passes: int) -> None:
    # Persistent workers draw their seed in the loader's first pass alone.
    if earlier_passes and _has_persistent_workers(source):
        iter(source)


def _replay(source: Any, saved: SourceState) -> Generator[Progress, None, Iterator[Any]]:
    rng.apply(saved.start, rng.generators_of(source))
    batches, seen, after_first = iter(source), 0, None
    for index in range(saved.offset):
        if (batch := next(batches, _END)) is _END:
            raise PositionError(
                f"the source ended after {index:,} batches, and the position is after "
                f"{saved.offset:,}. Use the same data, or call `restart_epoch()` on the stage "
                "after restoring."
            )
        seen = fingerprint(batch, seen)
        if index == 0:
            if seen != saved.first:
                raise _other_order(source)
            after_first = rng.global_digest()
        yield Progress.REPLAYED
    if seen != saved.last:
        if rng.global_digest() == after_first:
            raise _other_order(source)
        logger.warning(
            "The source draws from the global RNG as it goes, so only the first of the %d batches "
            "replayed could be checked. If the draws decide the order, give it its own generator.",
            saved.offset,
        )
    return batches
