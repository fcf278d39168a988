"""Carrying the RNG of a DataLoader's workers along with its batches.

Each worker sends, with a batch, the states of the generators that the fetch has drawn from. The
loader's iterator is of a subclass that takes them off again, so nothing else can tell.
"""

from __future__ import annotations

import copy
import functools
import itertools
import logging
import os
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn, TypedDict

from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from torchdelta import _compat
from torchdelta.pipeline.generators import GLOBALS, Generators, States, states_of
from torchdelta.pipeline.reachable import forget_loaded_states

logger = logging.getLogger("torchdelta")

_STATEFUL = "torchdata.stateful_dataloader.stateful_dataloader"


class WorkerRecord(TypedDict):
    """The workers after some batch. The tuples go by worker, and have only what was drawn from.

    `start` is for the pass's beginning, and `turn` the worker whose batch is next. Those that have
    `ended` have let their turn pass.
    """

    seed: int
    start: tuple[States, ...]
    now: tuple[States, ...]
    turn: int
    ended: tuple[int, ...]


Schedule = list[dict[int, States]]
"""For each worker: the states to set, by the number of fetches that it has made by then."""

ENDED = -1
"""In a schedule: the worker has no batch left in this pass, and these are its states at the end."""


def is_stock(source: Any) -> bool:
    """Whether it is iterated as torch's DataLoader or StatefulDataLoader is, in a known order."""
    if not (issubclass(type(source), DataLoader) and getattr(source, "in_order", True)):
        return False
    modules = {getattr(type(source), name).__module__ for name in ("__iter__", "_get_iterator")}
    return modules in ({DataLoader.__module__}, {_STATEFUL})


def iterate(
    loader: Any,
    saved: WorkerRecord | None = None,
    schedule: Schedule | None = None,
    *,
    indices: Any = None,
) -> Any:
    """`iter(loader)`, for any iterable, which is afterwards as it was.

    Args:
        saved: Workers to go on from. They are started anew.
        schedule: When they get which states. By default they start with the latest.
        indices: Stands in for its sampler, or for its batch sampler if it has one.
    """
    if not is_stock(loader):
        return iter(loader)
    with ExitStack() as undo:
        if saved:
            loader._iterator = None
            if len(saved["now"]) != loader.num_workers:
                _warn_of_other_count(saved, loader.num_workers)
                saved = None
        if loader.num_workers:
            schedule = schedule or [{0: each} for each in saved["now"]] if saved else None
            start = functools.partial(_start_worker, loader.worker_init_fn, schedule)
            build = functools.partial(_build_iterator, loader, saved)
            undo.enter_context(_replaced(loader, worker_init_fn=start, _get_iterator=build))
        if loader.persistent_workers and (kept := loader._iterator) is not None:
            if not isinstance(kept, _Following):
                kept.__class__ = _following(kept.__class__)  # The program has started it by itself.
                kept._follow(loader, None)
            kept._index_sampler = loader._index_sampler if indices is None else indices
        if indices is not None:
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            undo.enter_context(_replaced(loader, **{name: indices}))
        iterator = iter(loader)
    iterator._index_sampler = loader._index_sampler  # For any pass that is not ours.
    return iterator


def at_start(record: WorkerRecord) -> WorkerRecord:
    return {**record, "now": record["start"], "turn": 0, "ended": ()}


def record_of(iterator: Any) -> WorkerRecord | None:
    """For what `iterate` returned: its workers, after the latest batch."""
    return iterator.record if isinstance(iterator, _Following) else None


def latest_senders(iterator: Any, count: int) -> list[int]:
    """The worker of each of the last batches. It knows two rounds, and a snapshot's worth."""
    return list(itertools.islice(reversed(iterator.senders), count))


@contextmanager
def _replaced(loader: Any, **fields: Any) -> Iterator[None]:
    own = vars(loader)  # It refuses to have some of them assigned.
    earlier = {name: own[name] for name in fields if name in own}
    own.update(fields)
    try:
        yield
    finally:
        for name in fields.keys() - earlier.keys():
            del own[name]
        own.update(earlier)


def _warn_of_other_count(saved: WorkerRecord, count: int) -> None:
    if any(saved["now"]):
        logger.warning(
            "The position was saved with %d workers, and the loader has %d. It goes on with the "
            "same samples, and other random draws.",
            *(len(saved["now"]), count),
        )


def _build_iterator(loader: Any, saved: WorkerRecord | None) -> Any:
    module: Any = sys.modules[type(loader)._get_iterator.__module__]
    loader.check_worker_number_rationality()
    if module.__name__ != _STATEFUL:
        return _following(module._MultiProcessingDataLoaderIter)(saved, loader)
    state, loader.next_iter_state = loader.next_iter_state, None
    return _following(module._StatefulMultiProcessingDataLoaderIter)(saved, loader, state)


@functools.cache
def _following(kind: type) -> Any:
    return type(kind.__name__, (_Following, kind), {})


class _Following:
    """Mixed into the class of a loader's iterator, to keep the `record` of its workers."""

    def __init__(self, saved: WorkerRecord | None, loader: Any, *state: Any) -> None:
        self._follow(loader, saved)
        # A StatefulDataLoader that has a state knows whose turn it is.
        self._turn = saved["turn"] if saved and not any(state) else 0
        super().__init__(loader, *state)  # type: ignore[call-arg]

    @property
    def _base_seed(self) -> int:
        return self.record["seed"]

    @_base_seed.setter
    def _base_seed(self, drawn: int) -> None:
        self.record["seed"] = self.record["seed"] or drawn

    def _follow(self, loader: Any, saved: WorkerRecord | None) -> None:
        unused: tuple[States, ...] = ({},) * loader.num_workers
        seed, interval = vars(self).get("_base_seed", 0), vars(loader).get("snapshot_every_n_steps")
        self.record = (
            saved or WorkerRecord(seed=seed, start=unused, now=unused, turn=0, ended=())
        ).copy()
        self.senders: deque[int] = deque(maxlen=2 * loader.num_workers + (interval or 0))
        self._turn = 0

    def _reset(self: Any, loader: Any, first_iter: bool = False, **options: Any) -> None:
        queues = self._index_queues
        if not first_iter:
            # Batches that were given up have drawn too, so the workers are asked where they are.
            self._index_queues = [_Question(*each) for each in enumerate(queues)]
        try:
            super()._reset(loader, first_iter, **options)  # type: ignore[misc]
        finally:
            self._index_queues = queues
        if not first_iter:
            ended: Any = {**self.record, "start": self.record["now"]}
            self.record = at_start(ended)

    def _next_index(self: Any) -> Any:
        for _ in range(self._turn):
            next(self._worker_queue_idx_cycle)
        self._turn = 0
        return super()._next_index()  # type: ignore[misc]

    def _get_data(self) -> Any:
        key, data = super()._get_data()  # type: ignore[misc]
        if isinstance(key, _compat.ResumeIteration):
            self._note(*vars(key)["answer"])
        return key, data

    def _process_data(self, data: Any, worker: int, *more: Any) -> Any:
        batch, drawn = super()._process_data(data, worker, *more)  # type: ignore[misc]
        count, turn = len(self.record["now"]), self.record["turn"]
        passed = ((turn + n) % count for n in range((worker - turn) % count))
        if ended := [each for each in passed if each not in self.record["ended"]]:
            self.record = {**self.record, "ended": (*self.record["ended"], *ended)}
        self._note(worker, drawn)
        self.senders.append(worker)
        return batch

    def _note(self, worker: int, drawn: States) -> None:
        now = self.record["now"]
        if drawn:
            now = (*now[:worker], now[worker] | drawn, *now[worker + 1 :])
        self.record = {**self.record, "now": now, "turn": (worker + 1) % len(now)}


class _Question:
    """Stands in for a worker's queue. A new pass's marker gets an `answer` as it is unpickled."""

    def __init__(self, worker: int, queue: Any) -> None:
        self._worker, self._queue = worker, queue

    def put(self, message: Any) -> None:
        if isinstance(message, _compat.ResumeIteration):
            self._marker, message = message, self
        self._queue.put(message)

    def __reduce__(self) -> tuple[Any, ...]:
        return _answer, (self._marker, self._worker)


# The rest runs in the workers.

_WORKERS: dict[int, _Worker] = {}  # By process id, so at most one is this process's.


class _Worker:
    """Sets a worker's generators on schedule, and says with each batch which it has drawn from."""

    def __init__(self, schedule: dict[int, States], *, is_new: bool) -> None:
        info: Any = get_worker_info()
        self._parts = SimpleNamespace(dataset=info.dataset, collate_fn=None)
        self._generators = Generators(self._parts, follows_all=True)
        self._schedule, self._fetches, self._is_new_pass = dict(schedule), 0, True
        self._generators.set(self._schedule.pop(0, {}))
        self._told = self._states() if is_new else {}
        self._drawn: set[str] = set()
        _compat.wrap_fetchers(info.dataset, self._fetch)
        _WORKERS[os.getpid()] = self

    def end_pass(self) -> States:
        """The states of all that it has drawn from."""
        for number in sorted(self._schedule):
            self._set(self._schedule.pop(number))
        forget_loaded_states(self._parts.dataset)
        self._is_new_pass = True
        self._news()  # What it has told may have come with a batch that was given up.
        return {name: self._told[name] for name in self._drawn & self._told.keys()}

    def _fetch(self, fetcher: Any, fetch: Callable[[], Any]) -> tuple[Any, States]:
        if ENDED in self._schedule:
            _run_out(fetcher.dataset, fetch)
        self._parts.collate_fn = fetcher.collate_fn
        if self._fetches in self._schedule:
            self._set(self._schedule.pop(self._fetches))
        self._fetches += 1
        if self._is_new_pass and not isinstance(fetcher.dataset, IterableDataset):
            self._generators.make_missing(fetch)
        batch = fetch()
        if self._is_new_pass:
            self._generators.refresh(is_in_use=True)
            self._is_new_pass = False
        return batch, self._news()

    def _set(self, states: States) -> None:
        self._generators.set(states)
        self._told |= states

    def _states(self) -> States:
        return states_of(GLOBALS | self._generators.found)

    def _news(self) -> States:
        told, self._told = self._told, self._states()
        news = {name: state for name, state in self._told.items() if state != told.get(name)}
        self._drawn |= news.keys()
        return news


def _run_out(dataset: Any, fetch: Callable[[], Any]) -> NoReturn:
    """Lets the dataset come to its end. If its state has rolled over, it stays as it is."""
    state = copy.deepcopy(dataset.state_dict()) if hasattr(dataset, "state_dict") else None
    fetch()
    if state is not None:
        dataset.load_state_dict(state)
    raise StopIteration


def _start_worker(users: Callable[[int], None] | None, schedule: Schedule | None, id: int) -> None:
    if users is not None:
        users(id)
    _Worker(schedule[id] if schedule else {}, is_new=True)


def _answer(marker: Any, worker: int) -> Any:
    own = _WORKERS.get(os.getpid()) or _Worker({}, is_new=False)
    vars(marker)["answer"] = worker, own.end_pass()
    return marker
