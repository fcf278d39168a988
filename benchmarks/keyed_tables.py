"""Tables keyed by raw id against their peers, as ratios within one run.

python benchmarks/keyed_tables.py [zch] [torchrec] [kv] [handle] [--quick]
"""

from __future__ import annotations

import argparse
import itertools
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import nn

from torchdelta.embeddings import KVEmbedding, KVTensor, ZchEmbedding
from torchdelta.embeddings.database import tuned_options

BATCH, WIDTH = 4096, 32
RANDOM = np.random.default_rng(0)
Step = Callable[[torch.Tensor], object]


def scatter(numbers: np.ndarray) -> torch.Tensor:
    """Distinct numbers as distinct ids, all over the range that TorchRec accepts."""
    return torch.from_numpy(numbers.astype(np.int64) * 0x1E3779B97F4A7C15 & (2**62 - 1))


def popular(count: int) -> np.ndarray:
    """One batch of log-uniform numbers below `count`."""
    return (count ** RANDOM.random(BATCH)).astype(np.int64) - 1


def seconds(work: Callable[..., object], *args: object) -> float:
    start = time.perf_counter()
    work(*args)
    return time.perf_counter() - start


def trainer(table: nn.Module, look_up: Callable[..., torch.Tensor] | None = None) -> Step:
    """A step of the table alone. A dense part would add the same to all, and flatter the ratios."""
    parameters, upstream = list(table.parameters()), torch.randn(BATCH, WIDTH)
    optimizer = torch.optim.Adagrad(parameters) if parameters else None

    def step(ids: torch.Tensor) -> None:
        (look_up or table)(ids).backward(upstream)
        if optimizer:
            optimizer.step()
            optimizer.zero_grad()

    return step


def race(steps: list[Step], batches: Iterator[list[torch.Tensor]], rounds: int) -> list[float]:
    """Mean seconds for each step. They take turns, so that noise meets all alike."""
    times = [list(map(seconds, steps, ids)) for ids in itertools.islice(batches, rounds + 10)]
    return np.mean(times[10:], axis=0).tolist()


def full_table(size: int, eviction: str) -> ZchEmbedding:
    table = ZchEmbedding(size, WIDTH, eviction=eviction)
    with torch.no_grad():
        for start in range(size + size // 5, 0, -size // 10):  # The popular ids come last.
            table(scatter(np.arange(max(start - size // 10, 0), start)))
    return table


def stream(size: int, new_share: float) -> Iterator[list[torch.Tensor]]:
    """Raw ids, and rows with the same repeats. That share of each batch was never seen before."""
    while True:
        numbers, new = popular(size // 2), int(BATCH * new_share)
        numbers[:new] = RANDOM.integers(2 * size, 2**40, new)
        yield [scatter(numbers), torch.from_numpy(numbers % size * 7919 % size)]


def zch(sizes: list[int], rounds: int) -> None:
    print("ZCH step against nn.Embedding(sparse=True); full tables, Adagrad, no dense part")
    for size in sizes:
        plain = trainer(nn.Embedding(size, WIDTH, sparse=True))
        for eviction in "lru", "lfu":
            step = trainer(full_table(size, eviction))
            for share in 0, 0.1, 1:
                ours, theirs = race([step, plain], stream(size, share), rounds)
                print(
                    f"  {size:>10,} slots, {eviction}, {share:4.0%} of ids new: "
                    f"{ours * 1e3:5.2f} ms, {ours / theirs:.2f} x"
                )
            del step
        del plain


def torchrec(sizes: list[int], rounds: int) -> None:
    print("ZCH step against TorchRec's MCHManagedCollisionModule; LRU, 10% of ids new")
    for size in sizes:
        step = trainer(full_table(size, "lru"))
        for interval in 1, 10:  # It gives new ids a row only at every `interval`th step.
            batches = ([ids, ids] for ids, _ in stream(size, 0.1))
            count = max(10, rounds * 10_000 // size // 10 * 10)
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


def stored_table(path: Path, size: int, cache_rows: int) -> KVEmbedding:
    table = KVEmbedding(path, WIDTH, cache_rows=cache_rows)
    for start in range(0, size, BATCH):
        table.write_records(scatter(np.arange(BATCH) + start), torch.rand(BATCH, WIDTH + 1))
    table.create_checkpoint().release()
    return table


def kv(sizes: list[int], rounds: int) -> None:
    import rocksdict

    size = sizes[min(1, len(sizes) - 1)]
    print(
        f"KV rows a second against rocksdict, same options; {size:,} rows, a tenth of them cached"
    )
    with tempfile.TemporaryDirectory() as folder:
        table = stored_table(Path(folder, "ours"), size, size // 10)
        bare = rocksdict.Rdict(f"{folder}/bare", tuned_options(rocksdict))
        unlogged, value = rocksdict.WriteOptions(), RANDOM.bytes(4 * table.record_width)
        unlogged.disable_wal = True

        def get(ids: torch.Tensor) -> None:
            bare.get(np.unique(ids.numpy()).view("V8").tolist())

        def put(ids: torch.Tensor) -> None:
            batch = rocksdict.WriteBatch(raw_mode=True)
            for key in np.unique(ids.numpy()).view("V8").tolist():
                batch.put(key, value)
            bare.write(batch, unlogged)

        for start in range(0, size, BATCH):
            put(scatter(np.arange(BATCH) + start))
        bare.flush()
        records = torch.rand(BATCH, table.record_width)

        def uniform() -> np.ndarray:
            return RANDOM.choice(size, BATCH, replace=False)

        for name, draw, ours, theirs in [
            ("read, uniform", uniform, table.read_records, get),
            ("write, uniform", uniform, lambda ids: table.write_records(ids, records), put),
            ("train, uniform", uniform, trainer(table), lambda ids: (get(ids), put(ids))),
            (
                "train, log-uniform",
                lambda: popular(size),
                trainer(table),
                lambda i: (get(i), put(i)),
            ),
        ]:
            batches = ([scatter(draw())] * 2 for _ in itertools.count())
            own, other = race([ours, theirs], batches, min(rounds, 200))
            print(
                f"  {name:<18}: {BATCH / own:9,.0f} against {BATCH / other:9,.0f}, "
                f"{other / own:.2f} x"
            )
        view = KVTensor(table.create_checkpoint())
        print(f"  {'stream a view':<18}: {size / seconds(lambda: view.shape):9,.0f}")
        view.handle.release()
        table.close()
        bare.close()


def handle(sizes: list[int], rounds: int) -> None:
    print(f"Taking a handle after a step on {BATCH:,} rows, against the smallest table")
    with tempfile.TemporaryDirectory() as folder:
        tables = [stored_table(Path(folder, str(size)), size, 10_000) for size in sizes]
        times: list[list[float]] = [[] for _ in sizes]
        for _ in range(15):
            for size, table, own in zip(sizes, tables, times, strict=True):
                trainer(table)(scatter(RANDOM.choice(size, BATCH, replace=False)))
                start = time.perf_counter()
                with table.create_checkpoint():
                    own.append(time.perf_counter() - start)
        medians = list(map(statistics.median, times))
        for size, table, median in zip(sizes, tables, medians, strict=True):
            print(f"  {size:>10,} rows: {median * 1e3:5.1f} ms, {median / medians[0]:.2f} x")
            table.close()


def main() -> None:
    parts = {part.__name__: part for part in (zch, torchrec, kv, handle)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--quick", action="store_true", help="fewer steps, and 1,000,000 at most")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown part {min(unknown)!r}")
    torch.set_num_threads(1)
    torch.sparse.check_sparse_tensor_invariants.disable()
    sizes = [100_000, 1_000_000, 10_000_000][: 2 if options.quick else 3]
    for name in options.parts or parts:
        # With every id new, 1,300 steps use up the victim queues of the largest table once.
        parts[name](sizes, 100 if options.quick else 1300)


if __name__ == "__main__":
    main()
