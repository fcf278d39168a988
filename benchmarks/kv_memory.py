"""Peak memory of a KV table that trains, checkpoints and restores, as it outgrows its cache.

python benchmarks/kv_memory.py [TIMES_THE_CACHE ...]     (Linux only)
"""

from __future__ import annotations

import argparse
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
import xxhash
from measuring import extra_memory, in_a_new_process, resident
from raw_ids import BATCH, WIDTH, popular, scatter, trainer

import torchdelta as td

CACHE_ROWS = 100_000


class Job:
    """One process's table. Its peaks count mapped files too, over what the libraries take."""

    def __init__(self, folder: Path, rows: int) -> None:
        torch.set_num_threads(1)
        self.rows, self.idle = rows, resident()
        self.table = td.KVEmbedding(folder / "db", WIDTH, cache_rows=CACHE_ROWS)
        self.checkpoints = td.DeltaCheckpointing(
            folder / "log", td.DeltaTracker(self.table), every=1
        )

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        with extra_memory(over=self.idle) as extra:
            began = time.perf_counter()
            yield
        peak, size = extra(), self.rows * 4 * self.table.record_width
        took = time.perf_counter() - began
        print(f"  {name:<28}: {peak / 1e6:4.0f} MB, {peak / size:.2f} x the table, {took:5.1f} s")

    def save(self, step: int) -> None:
        self.checkpoints.save(step)
        self.checkpoints.wait()

    def digest(self) -> str:
        digest = xxhash.xxh3_128()
        with self.table.create_checkpoint() as handle:
            for ids, records in td.KVTensor(handle).chunks():
                digest.update(ids.numpy().tobytes() + records.numpy().tobytes())
        return digest.hexdigest()


def train(folder: Path, rows: int) -> str:
    job = Job(folder, rows)
    step = trainer(job.table)

    def train_on_first(count: int) -> None:
        for start in range(0, count, BATCH):
            step(scatter(np.arange(start, start + BATCH) % count))

    with job.phase("train on every row"):
        train_on_first(rows)
    with job.phase("write a base"):
        job.save(1)
    with job.phase("10 steps and their delta"):
        for _ in range(10):
            step(scatter(popular(rows)))
        job.save(2)
    with job.phase("a delta of a third of it"):
        train_on_first(rows // 3)
        job.save(3)
    return job.digest()


def restore(folder: Path, rows: int) -> str:
    shutil.rmtree(folder / "db")
    job = Job(folder, rows)
    with job.phase("restore, with no database"):
        job.checkpoints.restore()
    return job.digest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", nargs="*", type=int, default=[10, 30])
    for times in parser.parse_args().times:
        rows = times * CACHE_ROWS
        print(f"{rows:,} rows, {times} times the cache", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            trained, restored = (in_a_new_process(w, Path(folder), rows) for w in (train, restore))
        if trained != restored:
            raise SystemExit("The restored table differs from the trained one.")


if __name__ == "__main__":
    main()
