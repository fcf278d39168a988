"""Reading a source: how far ahead that is safe, and one pass from its start or a saved state."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from importlib import import_module
from typing import Any

import torch
from torch.utils import data
from torch.utils.data.dataloader import _InfiniteConstantSampler

from torchdelta import _compat
from torchdelta.errors import PositionError
from torchdelta.pipeline import replay, rng, stateful, workers
from torchdelta.pipeline.draws import DrawHistory
from torchdelta.pipeline.generators import Generators, states_of
from torchdelta.pipeline.position import Fetched, Opening, Phase, Position, Progress, SourceState
from torchdelta.pipeline.preparation import Preparation, PreparationRecord
from torchdelta.pipeline.reachable import has_plain_length
from torchdelta.pipeline.samplers import IndexStream, Samplers

Reader = Generator[Fetched | Progress, None, None]
_Opened = tuple[Iterator[Fetched], PreparationRecord | None]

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
_UNKNOWN_REMAINDER = (
    "the position was saved within an epoch by another number of ranks, and the samples that are "
    "left can be known only for a DataLoader with a DistributedSampler. Finish the epoch on as "
    "many ranks as before, or call `restart_epoch()` after restoring, to train it again."
)


class Source:
    """A stage's source, over all of its passes.

    A map-style DataLoader resumes by its indices, a source with `state_dict` from that, and any
    other by a replay. An adapter may read another `iterable` than the one that was `given`.

    Attributes:
        reads_ahead: Whether each batch waits for the next, for a trainer that must know the last.
        is_even: Whether all ranks are known to have as many batches.
    """

    reads_ahead = is_even = False

    @staticmethod
    def of(given: Any) -> Source:
        if any(kind.__module__ == "accelerate.data_loader" for kind in type(given).__mro__):
            return import_module("torchdelta.accelerate").source_for(given)
        return Source(given)

    def __init__(self, iterable: Any) -> None:
        self.given = self.iterable = iterable
        self._opened: _Opened | None = None
        is_indexed = workers.is_stock(iterable) and not _is_stream_loader(iterable)
        self._samplers = Samplers(iterable) if is_indexed else None
        self.generators = Generators(iterable, follows_all=isinstance(iterable, data.DataLoader))
        self._caught_up: SourceState | None = None
        self._error: Exception | None = None
        self._preparation = Preparation(iterable)
        self.pass_ended()

    @property
    def default_prefetch(self) -> int:
        """How many batches to fetch ahead when the user has not said.

        An unknown source may refill a buffer that the loop still holds, draw from a generator that
        the loop draws from too, or depend on what the loop has done. It gets 0.
        """
        source = self.iterable
        if type(source) is data.DataLoader:
            # Persistent workers would carry the draws for batches that a `break` gives up.
            has_own_workers = source.num_workers > 0 and not source.persistent_workers
            sampler = source.sampler if source.batch_sampler is None else source.batch_sampler
            is_safe = has_own_workers and _draws_at_once(sampler) and not self.generators.found
        else:
            is_safe = type(source) in _SEQUENCES
        return _DEFAULT_DEPTH if is_safe else 0

    def depth(self, prefetch: int | None) -> int:
        """How many batches to fetch ahead, given the user's choice."""
        return self.default_prefetch if prefetch is None else prefetch

    def before_pass(self, *, is_resumed: bool) -> None:
        """For an adapter, on the training thread, like the next two."""

    def hand_over(self, batch: Any, *, is_last: bool) -> Any:
        """What the loop gets for a batch."""
        return batch

    def after_epoch(self) -> None:
        """Learns that a pass has run to its end."""

    def pass_ended(self) -> None:
        """Learns that the program has left its loop, or is about to enter the first."""
        self._preparation.pass_ended(self.generators)

    def load(self, position: Position, resumed: rng.RngState) -> None:
        """Sets the RNG, and does all that must come before the program prepares its next pass."""
        saved, is_before = position.source_state, position.phase is Phase.BEFORE
        self._caught_up = self._error = self._opened = None
        if self._samplers and saved and saved.indices:
            self._samplers.set_first_iterator_aside()
        try:
            if saved and saved.indices and self._samplers and self._has_custom_order(saved):
                if self._samplers.is_as_built:
                    self._samplers.catch_up(saved.indices, self.generators, sets_epoch=is_before)
                if is_before:
                    deque(self._catch_up(position), maxlen=0)
                    self._caught_up = saved
        except Exception as error:  # The loop gets it, unless `restart_epoch()` comes first.
            self._error = error
        rng.apply(resumed, self.generators)
        if saved and saved.preparation and is_before:
            self._preparation.go_on_from(saved.preparation, is_checked=False)
            self.pass_ended()
        elif saved and saved.preparation:
            self.generators.set(saved.preparation["rng"])

    def restart_epoch(self) -> None:
        self._error = self._opened = None

    def open_early(
        self, position: Position, resumed: rng.RngState | None, *, is_ahead: bool
    ) -> None:
        """Opens what the next `read` is to give, for a trainer that would have opened it now."""
        self._opened = None
        self.generators.refresh()
        opening = self._open(position, resumed, is_ahead=is_ahead)
        try:
            while True:
                next(opening)
        except StopIteration as done:
            self._opened = done.value

    def read(
        self,
        position: Position,
        resumed: rng.RngState | None,
        *,
        is_ahead: bool,
        warm: Callable[[Any], None] | None,
    ) -> Reader:
        """The pass that follows `position`. `resumed` is the saved RNG, if that was loaded."""
        opened, self._opened, generators = self._opened, None, self.generators
        batches, prepared = opened or (yield from self._open(position, resumed, is_ahead=is_ahead))
        saved = position.source_state
        if resumed and position.phase is Phase.ENDED:
            rng.apply(resumed, generators)
        elif resumed and saved and position.phase is Phase.WITHIN:
            rng.apply(resumed)
            generators.refresh()
            generators.set(saved.generators, only_followed=True)
        for number, (batch, state) in enumerate(batches):
            if not number:
                generators.refresh(is_in_use=True)
            if warm:
                with suppress(Exception):  # It is a hint. A bad batch is refused at its own step.
                    warm(batch)
            own = states_of(generators.followed)
            yield Fetched(batch, state._replace(generators=own, preparation=prepared))

    def _open(
        self, position: Position, resumed: rng.RngState | None, *, is_ahead: bool
    ) -> Generator[Progress, None, _Opened]:
        saved = position.source_state if resumed else None
        is_ahead |= type(self.iterable) in _SEQUENCES  # So nothing looks for draws.
        if self._error:
            raise self._error
        if self._samplers and not self._samplers.are_of(self.iterable):
            self._samplers = Samplers(self.iterable, is_replacement=True)
        prepared = saved.preparation if saved and position.phase is not Phase.BEFORE else None
        if saved and prepared:
            is_checked = position.phase is Phase.WITHIN and saved.indices is not None
            self._preparation.go_on_from(prepared, is_checked=is_checked)
        if resumed and position.phase is not Phase.WITHIN and saved is not self._caught_up:
            yield from self._catch_up(position)
        if position.phase is Phase.ENDED:
            return iter(()), prepared
        if resumed and saved and position.phase is Phase.WITHIN:
            if not (saved.workers or saved.stateful or saved.is_foreign) and position.passes > 1:
                self._start_workers(None)
            with self._as_workers_had_it(saved):
                batches = yield from self._resume(
                    saved._replace(is_last=None, ahead=None), is_ahead=is_ahead
                )
            rng.apply(saved.ahead or resumed, self.generators if saved.ahead else None)
        else:
            prepared = self._preparation.pass_begins(self.generators)
            batches = self._begin(position.epoch, is_ahead=is_ahead)
        if self.reads_ahead:
            batches = self._one_ahead(batches, next(batches, None), is_ahead=is_ahead)
        return batches, prepared

    def _one_ahead(
        self, batches: Iterator[Fetched], upcoming: Fetched | None, *, is_ahead: bool
    ) -> Iterator[Fetched]:
        while current := upcoming:
            before = None if is_ahead else rng.capture(self.generators)
            upcoming = next(batches, None)
            state = current.state._replace(is_last=upcoming is None, ahead=before)
            yield Fetched(current.batch, state)

    def _begin(self, epoch: int, *, is_ahead: bool) -> Iterator[Fetched]:
        source, length = self.iterable, self._length()
        if self._samplers and not self._keeps_own_place(self._samplers):
            history = self._history(None)
            stream = self._samplers.begin(epoch, history)
            return self._open_indexed(stream, history, SourceState(0, length=length), is_ahead)
        if stateful.is_stateful(source):
            return stateful.begin(source, self.generators, length)
        return replay.begin(source, self.generators, length, is_watched=not is_ahead)

    def _resume(self, saved: SourceState, *, is_ahead: bool) -> Opening:
        source, generators, samplers = self.iterable, self.generators, self._samplers
        if saved.is_foreign and not (saved.indices and saved.indices["shard"]):
            if saved.length is None or saved.offset < saved.length:
                raise PositionError(_UNKNOWN_REMAINDER)
            return iter(())
        if saved.stateful:
            return (yield from stateful.resume(source, generators, saved))
        if not saved.indices:
            return (yield from replay.resume(source, generators, saved, is_watched=not is_ahead))
        if not samplers:
            raise PositionError(
                f"the position was saved by a map-style DataLoader, and the source is a "
                f"{type(source).__name__}. Use the same kind of source, or call `restart_epoch()` "
                "after restoring."
            )
        yield Progress.REOPENING
        if stateful.is_stateful(source):
            source.load_state_dict({})  # It may be in `extra` too.
        history, length = self._history(saved), self._length()
        stream = samplers.resume(saved.indices, history, generators, is_foreign=saved.is_foreign)
        offset = samplers.batches_before(stream.record)
        state = saved._replace(offset=offset, length=length, is_foreign=False)
        batches = self._open_indexed(stream, history, state, is_ahead)
        yield Progress.REPLAYED
        return batches

    def _open_indexed(
        self, stream: IndexStream, history: DrawHistory, state: SourceState, is_ahead: bool
    ) -> Iterator[Fetched]:
        loader, generators = self.iterable, self.generators
        is_stock = bool(self._samplers and self._samplers.is_stock)
        stream.is_watched = not is_ahead and bool(generators.followed or not is_stock)
        if not loader.num_workers:
            load = functools.partial(_compat.load_batch, loader)
            stream.before_first = lambda indices: generators.make_missing(lambda: load(indices))
        batches = workers.iterate(loader, state.workers, indices=stream)

        def fetched(offset: int, batch: Any) -> Fetched:
            after = state._replace(
                offset=offset,
                indices=stream.place_after_next(),
                workers=workers.record_of(batches),
                has_drawn=state.has_drawn or (history.has_drawn and not is_stock),
            )
            return Fetched(batch, after)

        return (fetched(*each) for each in enumerate(batches, state.offset + 1))

    def _catch_up(self, position: Position) -> Generator[Progress, None, None]:
        """Leaves a new source as the last pass left the old one, by finishing that pass again."""
        saved, samplers = position.source_state, self._samplers
        if saved is None or saved.is_foreign:
            return
        is_persistent = _has_persistent_workers(self.iterable)
        if saved.indices and samplers:
            is_custom = self._has_custom_order(saved) and not samplers.is_restored
            is_needed = (is_persistent or is_custom) and not saved.indices["is_replaced"]
        else:
            has_drawn = saved.workers is not None and any(saved.workers["now"])
            is_needed = saved.stateful or (is_persistent and has_drawn)
        with rng.preserved(self.generators), self._as_workers_had_it(saved):
            if is_needed:
                rest = yield from self._resume(saved, is_ahead=False)
                if not saved.is_cut or saved.is_last is not None:
                    next(rest, None)
            else:
                self._start_workers(saved.workers, indices=() if saved.indices else None)

    def _has_custom_order(self, saved: SourceState) -> bool:
        """Whether the loader has a sampler of the user's, and the one that the state is of."""
        is_own = saved.indices and not (saved.is_foreign or saved.indices["is_replaced"])
        return bool(is_own and self._samplers and not self._samplers.is_stock)

    def _as_workers_had_it(self, saved: SourceState) -> AbstractContextManager[None]:
        is_persistent = _has_persistent_workers(self.iterable)
        return self._preparation.as_at_first(saved.preparation) if is_persistent else nullcontext()

    def _start_workers(self, saved: workers.WorkerRecord | None, indices: Any = None) -> None:
        # Persistent workers draw their seed in the loader's first pass alone.
        if _has_persistent_workers(self.iterable):
            workers.iterate(self.iterable, saved, indices=indices)

    def _keeps_own_place(self, samplers: Samplers) -> bool:
        """For a StatefulDataLoader with stateful parts, or one whose state the program is using."""
        loader = self.iterable
        if not stateful.is_stateful(loader):
            return False
        is_in_use = getattr(loader, "next_iter_state", True) or loader._initial_iter_for_state_dict
        return bool(is_in_use) or samplers.has_state_dict or stateful.is_stateful(loader.dataset)

    def _history(self, saved: SourceState | None) -> DrawHistory:
        ahead = self.iterable.num_workers * (self.iterable.prefetch_factor or 0)
        draws = saved.indices["current"]["draws"] if saved and saved.indices else None
        return DrawHistory(self.generators, draws, ahead=ahead)

    def _length(self) -> int | None:
        """Only where asking for it changes nothing. That of a loader over a stream is a guess."""
        if isinstance(self.iterable, data.DataLoader):
            is_plain = self._samplers is not None and self._samplers.has_plain_length
        else:
            is_plain = has_plain_length(self.iterable)
        with suppress(Exception):
            return len(self.iterable) if is_plain else None
        return None


def is_one_shot(source: Any) -> bool:
    """Whether a new pass would only go on with the old one, as with a generator."""
    if not isinstance(source, Iterator):
        return False
    # An `__iter__` that names nothing can only return the object as it is, not rewind it.
    code = getattr(type(source).__iter__, "__code__", None)
    return code is None or not code.co_names


def _draws_at_once(sampler: Any) -> bool:
    if type(sampler) is data.BatchSampler:
        return _draws_at_once(sampler.sampler)
    return type(sampler) in (*_SAMPLERS, *_SEQUENCES)


def _is_stream_loader(source: Any) -> bool:
    return isinstance(source, data.DataLoader) and isinstance(source.dataset, data.IterableDataset)


def _has_persistent_workers(source: Any) -> bool:
    return bool(getattr(source, "persistent_workers", False))
