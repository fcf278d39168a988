"""FullSync's cost for each batch on 2 ranks with an instant source, beside torchdata 0.9's.

PYTHONPATH=<torchdata 0.9.0> python benchmarks/stage.py
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Iterable
from contextlib import ExitStack

import torch.distributed as dist
from measuring import Results, on_ranks

import torchdelta as td

BATCHES, ROUNDS = 1000, 15


def seconds_a_batch(stage: Iterable[int]) -> float:
    dist.barrier()
    batches = iter(stage)
    next(batches)
    began = time.perf_counter()
    count = sum(1 for _ in batches)
    return (time.perf_counter() - began) / count


def race(rank: int) -> dict[str, tuple[float, ...]]:
    warnings.simplefilter("ignore")
    from torchdata.datapipes.iter import IterableWrapper

    theirs = IterableWrapper(range(BATCHES)).fullsync()
    depths = {"ours": None, "deep": 16, "on demand": 0}
    with ExitStack() as stack:
        stages = {"theirs": theirs} | {
            name: stack.enter_context(td.FullSync(range(BATCHES), prefetch=depth))
            for name, depth in depths.items()
        }
        rounds = [list(map(seconds_a_batch, stages.values())) for _ in range(ROUNDS)]
    theirs.shutdown()
    return dict(zip(stages, zip(*rounds, strict=True), strict=True))


if __name__ == "__main__":
    add, (found, _) = Results("stage").add, on_ranks(2, race)
    add("FullSync", found["ours"], "torchdata's", found["theirs"], "µs", at_most=0.25)
    add("FullSync, prefetch=16", found["deep"], "torchdata's", found["theirs"], "µs")
    add("FullSync, on demand", found["on demand"], "torchdata's", found["theirs"], "µs", at_most=1)
