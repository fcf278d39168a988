"""A map-style DataLoader's place, as indices: recording it, and finding it again with no data."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from inspect import isgeneratorfunction
from typing import Any, TypedDict

import numpy as np
from torch.utils.data import BatchSampler

from torchdelta.config import CONFIG
from torchdelta.errors import PositionError
from torchdelta.pipeline import shards
from torchdelta.pipeline.draws import DrawHistory, DrawRecord, states_by_call
from torchdelta.pipeline.fingerprint import fingerprint, sample_of
from torchdelta.pipeline.generators import GLOBALS, Generators
from torchdelta.pipeline.reachable import SCALARS, fields_of, has_plain_length, reachable

_CHECKED = 8  # The last items that were trained, which a resume must meet again.
_STOCK = {
    "torch.utils.data.sampler",
    "torch.utils.data.distributed",
    "torchdata.stateful_dataloader.sampler",
}
_OTHER_ORDER = (
    "the sampler's order differs from the saved run's. Use the same data, and let the order follow "
    "from how the sampler is built, `set_epoch` and a seeded RNG. To go on in another order, "
    "from the epoch's start, call `restart_epoch()` on the stage after restoring."
)


class PassRecord(TypedDict):
    """All that a sampler was asked in one pass. An *item* is an index, or a batch sampler's batch.

    `scalars` has those of its attributes that had changed since the stage was built, as the pass
    began. It was opened `opens` times, gave `pulled` items, and may have `ended`.
    """

    epoch: int
    scalars: dict[str, Any]
    opens: int
    pulled: int
    ended: bool
    draws: DrawRecord
    was_open: bool  # Before the pass began.


class IndexRecord(TypedDict):
    """The place after `done` items, of which `last` is a fingerprint.

    `earlier` has the passes before, if the sampler carries more than numbers and generators from
    one to the next, and they are within the limit.
    """

    current: PassRecord
    done: int
    last: int
    earlier: tuple[PassRecord, ...]
    shard: shards.ShardRecord | None
    is_replaced: bool  # The program gives the loader other samplers as it goes.


class Samplers:
    """A loader's sampler or batch sampler, over all of its passes."""

    def __init__(self, loader: Any, *, is_replacement: bool = False) -> None:
        self._is_replacement = is_replacement
        self._dataset, self.outermost = loader.dataset, loader._index_sampler
        # Under torch's own batching an item is an index, so that the batch size may change.
        self.is_batched = isinstance(self.outermost, BatchSampler) and _is_stock(self.outermost)
        self._items = self.outermost.sampler if self.is_batched else self.outermost
        self._parts = [self._items]
        while (inner := _inner(self._parts[-1])) is not None and len(self._parts) < 8:
            self._parts.append(inner)
        self.is_stock = all(map(_is_stock, self._parts))
        self.has_state_dict = any(
            hasattr(part, "state_dict") and not _is_stock(part) for part in self._parts
        )
        self._built, self._built_digest = self._scalars(), self._digest()
        self._left = self._built  # The scalars as the last replay left them.
        self._stream: IndexStream | None = None
        self._digest_at_start: int | None = None
        self._replayed: tuple[PassRecord, ...] = ()
        self._first_iterator: Iterator[Any] | None = None

    def are_of(self, loader: Any) -> bool:
        is_same = loader._index_sampler is self.outermost
        inner = [
            *map(_inner, self._parts[:-1]),
            self.outermost.sampler if self.is_batched else None,
        ]
        own = [*self._parts[1:], self._items if self.is_batched else None]
        return is_same and all(map(operator.is_, inner, own))

    @property
    def has_plain_length(self) -> bool:
        return all(map(has_plain_length, [self.outermost, *self._parts]))

    @property
    def is_restored(self) -> bool:
        """Whether the program has loaded a state into it, as through `extra`."""
        return self.has_state_dict and self._digest() != self._built_digest

    @property
    def is_as_built(self) -> bool:
        return self._stream is None and not self.is_restored

    @property
    def _is_open(self) -> bool:
        """torchdata 0.9 opens a sampler as its loader is built, for the first pass."""
        return getattr(self.outermost, "samples_yielded", None) == 0

    def set_first_iterator_aside(self) -> None:
        """Leaves it to a replay of that pass, and has the loader open the sampler for the next."""
        if self._is_open:
            self._first_iterator, self.outermost.samples_yielded = self.outermost.sampler_iter, 1

    def catch_up(self, record: IndexRecord, generators: Generators, *, sets_epoch: bool) -> None:
        """Takes one that `is_as_built` through the earlier passes.

        Args:
            sets_epoch: Whether the program will not call `set_epoch` for the record's pass again.
        """
        passes, self._replayed = record["earlier"][len(self._replayed) :], record["earlier"]
        for each in passes:
            with self._as_at_start(each, sets_epoch=True):
                self._replay(self._items, each, each["pulled"], generators)
        if sets_epoch:
            with self._as_at_start(record["current"], sets_epoch=True):
                pass

    def begin(self, epoch: int, history: DrawHistory) -> IndexStream:
        """A pass from its start."""
        before, digest = self._stream, self._digest()
        earlier = before.earlier if before else self._replayed
        if before and (earlier or digest is None or digest != self._digest_at_start):
            earlier = (*earlier, before.current)
            size = sum(len(each["draws"]["states"]) or 1 / 8 for each in earlier)
            earlier = () if size > CONFIG.rng_states else earlier
        scalars = {k: v for k, v in self._scalars().items() if self._built.get(k, self) != v}
        current = PassRecord(
            epoch=epoch,
            scalars=scalars,
            opens=0,
            pulled=0,
            ended=False,
            draws=history.record,
            was_open=self._is_open,
        )
        shard = shards.record_of(self._items)
        record = IndexRecord(
            current=current,
            done=0,
            last=0,
            earlier=earlier,
            shard=shard,
            is_replaced=self._is_replacement,
        )
        self._digest_at_start, self._stream = digest, IndexStream(self, record, history)
        return self._stream

    def resume(
        self, record: IndexRecord, history: DrawHistory, generators: Generators, *, is_foreign: bool
    ) -> IndexStream:
        """The rest of a pass. Raises PositionError unless the sampler comes to the same place."""
        self._digest_at_start, items, record = self._digest(), self._items, record.copy()
        with self._as_at_start(record["current"]):
            if shard := record["shard"]:
                shard, is_moved = shards.go_on(shard, record["done"], items, is_foreign=is_foreign)
                items, record["shard"] = shards.remainder(items, shard), shard
                if is_moved:
                    current: Any = {**record["current"], "pulled": 0, "ended": False}
                    record.update({"current": current, "done": 0, "last": _fingerprint([])})
            last, rest = self._replay(items, record["current"], record["done"], generators)
        if _fingerprint(last) != record["last"]:
            self._replayed += () if self.is_stock else (record["current"],)
            raise PositionError(_OTHER_ORDER)
        if self.is_batched:
            rest = iter(BatchSampler(rest, self.outermost.batch_size, self.outermost.drop_last))
        self._stream = IndexStream(self, record, history, rest, last)
        return self._stream

    def batches_before(self, record: IndexRecord) -> int:
        """At the present batch size and number of ranks."""
        shard = record["shard"]
        items = record["done"] + (shard["base"] // shard["replicas"] if shard else 0)
        return items // self.outermost.batch_size if self.is_batched else items

    def key(self, item: Any) -> Any:
        """What is kept of an item for the check. A batch sampler may refill its list."""
        return item if self.is_batched else fingerprint(item, 0)

    @contextmanager
    def _as_at_start(self, record: PassRecord, *, sets_epoch: bool = False) -> Iterator[None]:
        """Sets the pass's scalars. The program's own come back, unless the block changes them."""
        given = {k: v for k, v in self._scalars().items() if v != self._left.get(k, self)}
        for part in [each for each in self._parts if sets_epoch and hasattr(each, "set_epoch")][:1]:
            part.set_epoch(record["epoch"])  # If the program never did, the next line undoes it.
        self._set_scalars(at_start := self._built | record["scalars"])
        try:
            yield
        finally:
            self._left = self._scalars()
            self._set_scalars({k: v for k, v in given.items() if self._left[k] == at_start.get(k)})

    def _replay(
        self, items: Any, record: PassRecord, done: int, generators: Generators
    ) -> tuple[list[Any], Iterator[Any]]:
        """Asks what the record says. Returns the last items that are done, and all after them."""
        states = states_by_call(record["draws"])

        def prepare(call: int) -> None:
            if call > 0 and states.get(call, {}).keys() - GLOBALS.keys():
                generators.refresh()  # The sampler may have made them anew for this pass.
            generators.set(states.pop(call, {}))

        # Torch's BatchSampler opens its sampler once, for its first batch.
        opening = type(self.outermost).__iter__
        is_lazy = opening is BatchSampler.__iter__ or (
            self.is_batched and isgeneratorfunction(opening)
        )
        iterator: Any
        calls = [0] if is_lazy else range(-1, -1 - max(record["opens"], 1), -1)
        if record.get("was_open") and self._first_iterator and items is self._items:
            iterator, self._first_iterator, calls = self._first_iterator, None, []
        for call in calls:
            prepare(call)
            iterator = iter(items)
        checked, last, pending = max(0, done - _CHECKED), list[Any](), list[Any]()
        stops = {0, checked, done, record["pulled"], *(call for call in states if call > 0)}
        for start, stop in itertools.pairwise(sorted(n for n in stops if n <= record["pulled"])):
            prepare(start)
            some = itertools.islice(iterator, stop - start)
            if start >= done:
                pending += some
            elif start >= checked:
                last += map(self.key, some)
            elif start == 0 and self.is_stock and type(iterator) in _SEEKABLE:
                iterator.__setstate__(stop)
            else:
                deque(some, maxlen=0)
        if record["ended"]:
            prepare(record["pulled"])
            pending += itertools.islice(iterator, getattr(self.outermost, "batch_size", 1) or 1)
        return last, itertools.chain(pending, iterator)

    def _scalars(self) -> dict[str, Any]:
        return {
            f"{depth}.{name}": value
            for depth, part in enumerate(self._parts)
            for name, value in fields_of(part).items()
            if type(value) in SCALARS
        }

    def _set_scalars(self, scalars: dict[str, Any]) -> None:
        for key, value in scalars.items():
            depth, _, name = key.partition(".")
            for part in self._parts[int(depth) :][:1]:
                fields_of(part)[name] = value

    def _digest(self) -> int | None:
        """A sample of all else that it holds, or None if it has an iterator, which is opaque."""
        if self.is_stock:
            return 0
        digest = 0
        for _, value in reachable(self._items, skip=[self._dataset]):
            if issubclass(type(value), Iterator):
                return None
            is_inner = not any(value is part for part in self._parts)
            fields = [each for each in fields_of(value).values() if type(each) in SCALARS]
            numbers = value if issubclass(type(value), np.generic) else fields * is_inner
            digest = fingerprint([numbers, sample_of(value)], digest)
        return digest


class IndexStream(Iterator[Any]):
    """Stands in for a loader's sampler for one pass, and knows the place after each batch.

    Attributes:
        before_first: Is shown the first batch of indices, before the loader is.
        is_watched: Whether a draw during a call, after the first, can only be the sampler's.
    """

    def __init__(
        self,
        samplers: Samplers,
        record: IndexRecord,
        history: DrawHistory,
        rest: Iterator[Any] | None = None,
        last: Collection[Any] = (),
    ) -> None:
        self.before_first: Callable[[Any], None] | None = None
        self.is_watched = False
        self.earlier, self.current = record["earlier"], record["current"]
        self._samplers, self._record, self._history = samplers, record, history
        self._batches, self._is_resumed, self._has_ended = rest, rest is not None, False
        self._sent, self._last = record["done"], deque(last, maxlen=_CHECKED)
        self._places: deque[tuple[int, int]] = deque()

    def __iter__(self) -> IndexStream:
        if not self._is_resumed and not self._sent:
            opens, call = (
                self.current["opens"] + 1,
                functools.partial(iter, self._samplers.outermost),
            )
            self._batches = self._history.watch(-opens, call)
            self.current = {**self.current, "opens": opens, "draws": self._history.record}
        return self

    def __next__(self) -> Any:
        if self._has_ended or self._batches is None:
            raise StopIteration
        if self._sent and not self.is_watched:
            batch: Any = next(self._batches, self)
        else:
            batch = self._history.watch(self._sent, functools.partial(next, self._batches, self))
        self._has_ended = batch is self
        has_ended = self._has_ended or self.current["ended"]
        if not self._has_ended:
            is_batched = self._samplers.is_batched
            has_ended |= is_batched and len(batch) < self._samplers.outermost.batch_size
            self._sent += len(batch) if is_batched else 1
            self._last.extend(batch[-_CHECKED:] if is_batched else [self._samplers.key(batch)])
            self._places.append((self._sent, _fingerprint(self._last)))
        self.current = {
            **self.current,
            "pulled": max(self._sent, self.current["pulled"]),
            "ended": has_ended,
            "draws": self._history.record,
        }
        if self._has_ended:
            raise StopIteration
        if self.before_first:
            before_first, self.before_first = self.before_first, None
            before_first(batch)
        return batch

    def place_after_next(self) -> IndexRecord:
        """Call it once for each batch that the loader gives."""
        done, last = self._places.popleft()
        self._record = {**self._record, "current": self.current, "done": done, "last": last}
        return self._record

    @property
    def record(self) -> IndexRecord:
        return self._record

    # So that a StatefulDataLoader's own state stays what it would be.

    def state_dict(self) -> Any:
        return getattr(self._batches, "state_dict", lambda: None)()

    def load_state_dict(self, state: Any) -> None:
        self._batches.load_state_dict(state)  # type: ignore[union-attr]


_SEEKABLE: Any = (type(iter([])), type(iter(range(0))))


def _fingerprint(items: Collection[Any]) -> int:
    return fingerprint(list(items), 0)


def _is_stock(sampler: Any) -> bool:
    is_sequence = type(sampler) in (list, tuple, range)
    return is_sequence or getattr(getattr(type(sampler), "__iter__", 0), "__module__", 0) in _STOCK


def _inner(sampler: Any) -> Any:
    fields = fields_of(sampler)
    return fields.get("batch_sampler", fields.get("sampler"))
