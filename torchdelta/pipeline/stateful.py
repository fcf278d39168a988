"""Resuming a source from its own `state_dict`.

Sometimes the state after a batch is not enough. It may have rolled over to the next epoch's start,
or opening the source again may draw random numbers at the first fetch. The resume then begins from
the state a batch earlier, and fetches that batch again.
"""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from torchdelta.errors import PositionError
from torchdelta.pipeline import rng, workers
from torchdelta.pipeline.generators import GLOBALS, Generators, States, states_of
from torchdelta.pipeline.position import Fetched, Opening, Progress, SourceState
from torchdelta.pipeline.reachable import forget_loaded_states

_END: Any = object()


def is_stateful(source: Any) -> bool:
    # DataLoader2 has the methods, but its state is a pickled graph with no place in the epoch.
    if any(kind.__module__.startswith("torchdata.dataloader2") for kind in type(source).__mro__):
        return False
    if hasattr(source, "use_stateful_dataloader"):  # Accelerate's own is a batch off, or raises.
        return False
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def begin(source: Any, generators: Generators, length: int | None) -> Iterator[Fetched]:
    """A pass from its start."""
    state = SourceState(0, rng.capture(generators), stateful=True, length=length)
    batches, states = workers.iterate(source), _recent_states(source)
    before = states_of(GLOBALS | generators.followed)
    with suppress(Exception):  # It may have none before its first batch.
        states.append(_state_of(source))
    return _read(source, batches, generators, state, states, before)


def resume(source: Any, generators: Generators, saved: SourceState) -> Opening:
    if not is_stateful(source):
        raise PositionError(
            f"the position was saved by a source with `state_dict`, which {type(source).__name__} "
            "lacks. Use the same kind of source, or call `restart_epoch()` after restoring."
        )
    yield Progress.REOPENING
    assert saved.start is not None
    rng.apply(saved.start, generators)  # Its state may leave its shuffle out.
    back, state = saved.earlier or (0, saved.state)
    source.load_state_dict(copy.deepcopy(state))
    batches, states = _open_in_place(source, saved, state), _recent_states(source)
    states.append(state)
    for number in range(back):
        if next(batches, _END) is _END and back - number == saved.offset:
            next(batches := _open_afresh(source, saved), None)
        states.append(_state_of(source))
    if saved.workers and workers.record_of(batches) and not _starts_over(source, state):
        batches.record = saved.workers  # type: ignore[attr-defined]
    yield Progress.REPLAYED
    return _then_forget(source, _read(source, batches, generators, saved, states, None))


def _then_forget(source: Any, rest: Iterator[Fetched]) -> Iterator[Fetched]:
    try:
        yield from rest
    finally:
        forget_loaded_states(source)


def _read(
    source: Any,
    batches: Iterator[Any],
    generators: Generators,
    state: SourceState,
    states: deque[Any],
    before: States | None,
) -> Iterator[Fetched]:
    while (batch := next(batches, _END)) is not _END:
        if before:
            now = states_of(GLOBALS | generators.followed)
            state = state._replace(has_drawn=any(now[n] != before[n] for n in before.keys() & now))
            before = None
        states.append(_state_of(source))
        record = workers.record_of(batches)
        state = state._replace(offset=state.offset + 1, state=states[-1], workers=record)
        back = min(_batches_back(source, state, states), len(states) - 1)
        state = state._replace(earlier=(back, states[-1 - back]) if back else None)
        if record:
            again = back + states[-1 - back]["_steps_since_snapshot"]
            state = state._replace(refetched=tuple(workers.latest_senders(batches, again)))
        yield Fetched(batch, state)


def _batches_back(source: Any, state: SourceState, states: deque[Any]) -> int:
    """0 where the state after a batch is known to be enough."""
    if isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset):
        return 0
    if state.workers:
        # Each worker opens the dataset. Until it has, its state may be of the last pass's end.
        count = len(state.workers["now"])
        return state.offset if state.offset < 2 * count else count
    if state.has_drawn:
        return 1
    if type(source).__module__.startswith("torchdata.nodes"):  # These count, and seldom roll over.
        return int(not _has_only_grown(states[0], state.state))
    return int(state.length is None or state.offset >= state.length)


def _has_only_grown(old: Any, new: Any) -> bool:
    """Whether all that differs is numbers that went up. Else it may have rolled over."""
    if isinstance(old, Mapping) and isinstance(new, Mapping) and old.keys() == new.keys():
        return all(_has_only_grown(old[key], new[key]) for key in old)
    if isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        return all(map(_has_only_grown, old, new))
    if isinstance(old, int | float) and isinstance(new, int | float):
        return new >= old
    if isinstance(old, torch.Tensor | np.ndarray):
        return type(new) is type(old) and np.array_equal(old, new)
    return isinstance(old, str | bytes | None) and type(new) is type(old) and old == new


def _recent_states(source: Any) -> deque[Any]:
    return deque(maxlen=2 * (max(1, source.num_workers) if workers.is_stock(source) else 1))


def _state_of(source: Any) -> Any:
    return copy.deepcopy(source.state_dict())  # It may alias what the next fetch changes.


def _open_in_place(source: Any, saved: SourceState, state: Any) -> Iterator[Any]:
    if (record := saved.workers) and _starts_over(source, state):
        return workers.iterate(source, workers.at_start(record))
    if record:
        return workers.iterate(source, record, list(_schedule(record, saved.refetched, state)))
    if not getattr(source, "restart_on_stop_iteration", False):
        return workers.iterate(source)
    # A nodes.Loader would slip into its next epoch if it was saved at the last batch.
    source.restart_on_stop_iteration = False
    try:
        return iter(source)
    finally:
        source.restart_on_stop_iteration = True


def _open_afresh(source: Any, saved: SourceState) -> Iterator[Any]:
    """For when the state from before the first batch was still that of the last pass's end."""
    forget_loaded_states(source)
    if saved.workers:
        source.load_state_dict({})
    return workers.iterate(source, saved.workers and workers.at_start(saved.workers))


def _schedule(
    record: workers.WorkerRecord, refetched: Sequence[int], state: Any
) -> Iterator[dict[int, States]]:
    for worker, own in enumerate(state["_snapshot"]["_worker_snapshots"].values()):
        is_over = worker in record["ended"] or (own["fetcher_state"] or {}).get("fetcher_ended")
        when = refetched.count(worker) or (workers.ENDED if is_over else 0)
        yield {0: record["start"][worker], when: record["now"][worker]}


def _starts_over(loader: Any, state: Any) -> bool:
    """Whether a StatefulDataLoader with workers gets to that state by reading the pass again."""
    snapshot = state["_snapshot"]
    own = next(iter(snapshot["_worker_snapshots"].values()))
    has_state = (
        own["dataset_state"] is not None
        or not own["fetcher_state"]
        or (own["fetcher_state"]["dataset_iter_state"] is not None)
    )
    return not (snapshot["_snapshot_step"] and has_state)
