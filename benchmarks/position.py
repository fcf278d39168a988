"""The data position: the time to a resumed epoch's first batch, and what keeping it costs a loader.

python benchmarks/position.py [resuming] [keeping]
"""

from __future__ import annotations

import itertools
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from measuring import Results
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

import torchdelta as td
from torchdelta.pipeline.position import Position
from torchdelta.pipeline.sources import Source

SAMPLES, BATCH, ROUNDS = 10_000_000, 1024, 3
DONE = SAMPLES * 9 // 10 // BATCH

add = Results("position").add


class Ids(Dataset):
    """So cheap that all of a first batch's time is the loader's."""

    def __len__(self) -> int:
        return SAMPLES

    def __getitems__(self, indices: list[int]) -> Any:
        return np.array(indices)


class Negatives(Dataset):
    def __len__(self) -> int:
        return 1 << 17

    def __getitem__(self, index: int) -> Any:
        return torch.tensor(index), np.random.randint(SAMPLES, size=4)


def to_first_batch(open_batches: Callable[[], Iterable[Any]]) -> tuple[float, int]:
    began = time.perf_counter()
    batches = iter(source := open_batches())
    first = next(batches)
    seconds = time.perf_counter() - began
    getattr(source, "shutdown", int)()
    return seconds, int(first[0])


def resuming() -> None:
    for name in ("shuffled", "distributed", "in order"):

        def build(kind: Any = DataLoader, name: str = name) -> Any:
            torch.manual_seed(0)
            sampler = DistributedSampler(Ids(), 1, 0) if name == "distributed" else None
            options = {"shuffle": name == "shuffled", "sampler": sampler, "num_workers": 2}
            return kind(Ids(), BATCH, collate_fn=np.asarray, **options)

        def stopped(source: Any) -> tuple[Callable[[Any], Any], int]:
            batches = iter(source)
            sum(1 for _ in itertools.islice(batches, DONE))
            state = source.state_dict()
            return lambda new: new.load_state_dict(state) or new, int(next(batches)[0])

        with td.FullSync(build()) as stage:
            load_ours, ours_next = stopped(stage)
        load_theirs, theirs_next = stopped(build(StatefulDataLoader))
        ways = [
            build,
            lambda load=load_ours, build=build: load(td.FullSync(build())),
            lambda load=load_theirs, build=build: load(build(StatefulDataLoader)),
        ]
        rounds = [list(map(to_first_batch, ways)) for _ in range(ROUNDS)]
        assert {(ours[1], theirs[1]) for _, ours, theirs in rounds} == {(ours_next, theirs_next)}
        fresh, ours, theirs = (statistics.median(r[way][0] for r in rounds) for way in range(3))
        add(f"first batch at 90%, {name}", ours, "a fresh epoch's", fresh, "ms", at_most=2)
        add(f"first batch at 90%, {name}", ours, "StatefulDataLoader's", theirs, "ms")


def seconds_a_batch(open_batches: Callable[[], Iterable[Any]], count: int) -> float:
    next(batches := iter(open_batches()))
    next(batches)  # Both workers are under way.
    began = time.perf_counter()
    assert sum(1 for _ in itertools.islice(batches, count)) == count
    return (time.perf_counter() - began) / count


def keeping() -> None:
    for batch_size in (256, 4096):
        keep(batch_size, max(12, 25_600 // batch_size))


def keep(batch_size: int, count: int) -> None:
    loader = DataLoader(Negatives(), batch_size, shuffle=True, num_workers=2)
    position = partial(Source(loader).read, Position(), None, is_ahead=True, warm=None)
    with td.FullSync(loader) as stage:
        ways = {
            "plain": lambda: loader,
            "plain again": lambda: loader,  # How far two runs of the same thing differ.
            "with its position kept": position,
            "behind a stage": lambda: stage,
        }
        orders = itertools.islice(itertools.cycle(itertools.permutations(ways)), 48)
        rounds = [{name: seconds_a_batch(ways[name], count) for name in order} for order in orders]
    plain = statistics.median(each["plain"] for each in rounds)
    for name in list(ways)[1:]:
        ours = plain * statistics.median(each[name] / each["plain"] for each in rounds)
        most = 1.02 if ways[name] is position else None
        add(f"a batch of {batch_size:,}, {name}", ours, "a plain one", plain, "µs", at_most=most)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    for part in sys.argv[1:] or ("resuming", "keeping"):
        {"resuming": resuming, "keeping": keeping}[part]()
