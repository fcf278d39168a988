"""A KV table against bare rocksdict, and the cost of a handle, as ratios within one run.

python benchmarks/kv_tables.py [rows] [handle] [--quick]
"""

from __future__ import annotations

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from measuring import seconds
from raw_ids import BATCH, RANDOM, WIDTH, popular, race, run_parts, scatter, trainer

from torchdelta import KVEmbedding, KVTensor
from torchdelta.embeddings.database import tuned_options


def stored_table(path: Path, size: int, cache_rows: int) -> KVEmbedding:
    table = KVEmbedding(path, WIDTH, cache_rows=cache_rows)
    for start in range(0, size, BATCH):
        table.write_records(scatter(np.arange(BATCH) + start), torch.rand(BATCH, WIDTH + 1))
    table.create_checkpoint().release()
    return table


def rows(sizes: list[int], rounds: int) -> None:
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
            own, other = race([ours, theirs], batches, rounds)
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


if __name__ == "__main__":
    run_parts(__doc__, rows, handle)
