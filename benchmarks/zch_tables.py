"""A ZCH step against its peers, as ratios within one run.

python benchmarks/zch_tables.py [plain] [torchrec] [--quick]
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from raw_ids import BATCH, RANDOM, WIDTH, Step, popular, race, run_parts, scatter, trainer
from torch import nn

from torchdelta import ZchEmbedding


def full_table(size: int, eviction: str) -> ZchEmbedding:
    table = ZchEmbedding(size, WIDTH, eviction=eviction)
    for start in range(size + size // 5, 0, -size // 10):  # The popular ids come last.
        table(scatter(np.arange(max(start - size // 10, 0), start)))
    return table


def stream(size: int, new_share: float) -> Iterator[list[torch.Tensor]]:
    """Raw ids, and rows with the same repeats. That share of each batch was never seen before."""
    while True:
        numbers, new = popular(size // 2), int(BATCH * new_share)
        numbers[:new] = RANDOM.integers(2 * size, 2**40, new)
        yield [scatter(numbers), torch.from_numpy(numbers % size * 7919 % size)]


def plain(sizes: list[int], rounds: int) -> None:
    print("ZCH step against nn.Embedding(sparse=True); full tables, Adagrad, no dense part")
    smallest: dict[tuple[str, float], float] = {}
    for size in sizes:
        peer = trainer(nn.Embedding(size, WIDTH, sparse=True))
        for eviction, shares in ("lru", (0, 0.1, 1)), ("lfu", (0, 0.1)):
            step = trainer(full_table(size, eviction))
            for share in shares:
                # Enough steps to use up the queues of victims, so that sorting them is counted.
                count = max(rounds, size // 2 // BATCH if share == 1 else 0)
                ours, theirs = race([step, peer], stream(size, share), count)
                growth = ours / smallest.setdefault((eviction, share), ours)
                print(
                    f"  {size:>10,} slots, {eviction}, {share:4.0%} of ids new: {ours * 1e3:5.2f} "
                    f"ms, {ours / theirs:.2f} x nn.Embedding, {growth:.2f} x the smallest table"
                )
            del step
        del peer


def torchrec(sizes: list[int], rounds: int) -> None:
    print("ZCH step against TorchRec's MCHManagedCollisionModule; LRU, 10% of ids new")
    for size in sizes[:2]:  # It sorts the whole table, which takes seconds at the largest size.
        step = trainer(full_table(size, "lru"))
        for interval in 1, 10:  # It gives new ids a row only at every `interval`th step.
            batches = ([ids, ids] for ids, _ in stream(size, 0.1))
            count = max(10, rounds * 50_000 // size // 10 * 10)
            ours, theirs = race([step, mch_trainer(size, interval)], batches, count)
            print(
                f"  {size:>10,} slots, eviction_interval={interval:<2}: {ours * 1e3:5.2f} ms "
                f"against {theirs * 1e3:7.2f} ms, {ours / theirs:.3f} x"
            )


def mch_trainer(size: int, interval: int) -> Step:
    from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule
    from torchrec.sparse.jagged_tensor import JaggedTensor

    mapper = MCHManagedCollisionModule(size, torch.device("cpu"), LRU_EvictionPolicy(), interval)
    table, lengths = nn.Embedding(size, WIDTH, sparse=True), torch.ones(BATCH, dtype=torch.int64)

    def look_up(ids: torch.Tensor) -> torch.Tensor:
        rows = mapper({"ids": JaggedTensor(values=ids, lengths=lengths)})["ids"].values()
        if (evicted := mapper.evict()) is not None:
            table.weight.data[evicted] = 0
        return table(rows)

    return trainer(table, look_up)


if __name__ == "__main__":
    run_parts(__doc__, plain, torchrec)
