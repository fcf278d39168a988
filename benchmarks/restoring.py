"""A restore, checksums included, beside loading one safetensors file and `dcp.load`.

python benchmarks/restoring.py [--deltas 1000]

To save time, only the last 60 deltas are trained. The rows of the others are just marked. Files are
in the page cache, unless the measure says cold.
"""

from __future__ import annotations

import argparse
import os
import statistics
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from measuring import Results, extra_memory, median_seconds, seconds
from training import Trainer
from workload import EVERY, Workload, ids_of

import torchdelta as td
from torchdelta.storage.log import VersionLog
from torchdelta.storage.read_plan import ReadPlan

KEPT = 30  # More than the deltas between two bases, so that the longest chain is among them.


def longest_chain(folder: str) -> tuple[int, int]:
    """The bytes that the costliest version reads, and its step."""
    log = VersionLog(folder)
    plans = ((ReadPlan(log, m, m.tensors), m.step) for m in log.manifests())
    return max((sum(file.nbytes for file in plan.files()), step) for plan, step in plans)


def median_seconds_cold(work: Callable[[], object], folder: str) -> float:
    times = []
    for _ in range(3):
        for path in Path(folder).rglob("*.safetensors"):
            with path.open() as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        times.append(seconds(work))
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    Workload.add_arguments(parser)
    parser.add_argument("--deltas", type=int, default=1000)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    workload, add = Workload.of(options), Results("restoring").add
    trainer = Trainer(workload)
    # The peers get a copy, since the tracker would have to find what they write to the model.
    state = {key: tensor.clone() for key, tensor in trainer.state().items()}
    batches = workload.batches(EVERY * options.deltas)
    tracker = td.DeltaTracker(trainer.model, trainer.optimizer, ids=ids_of)

    @torch.no_grad()
    def load_one_file() -> None:
        for key, tensor in safetensors.torch.load_file(f"{folder}/all.safetensors").items():
            state[key].copy_(tensor)

    def measure(name: str, step: int) -> None:
        print(f"{name}, the first time: {seconds(lambda: checkpoints.restore(step=step)):.2f} s")
        with extra_memory() as peak:
            ours = median_seconds(lambda: checkpoints.restore(step=step), 5)
            memory = peak()
        load_one_file()
        add(name, ours, "safetensors", median_seconds(load_one_file, 5), "ms", at_most=2)
        theirs = median_seconds(lambda: dcp.load(state, checkpoint_id=f"{folder}/dcp"))
        add(name, ours, "dcp.load", theirs, "ms", at_most=1)
        add(f"extra memory, {name}", memory, "the model", trainer.nbytes, "MB", at_most=0.1)

    with tempfile.TemporaryDirectory() as folder:
        safetensors.torch.save_file(state, f"{folder}/all.safetensors")
        dcp.save(state, checkpoint_id=f"{folder}/dcp")
        checkpoints = td.DeltaCheckpointing(f"{folder}/ours", tracker, every=1, keep=KEPT)
        checkpoints.save(0)
        for step, batch in enumerate(batches, 1):
            is_trained = step > EVERY * (options.deltas - 2 * KEPT)
            trainer.step(batch) if is_trained else tracker.observe(batch)
            if step % EVERY == 0:
                checkpoints.save(step)
            if step == 10 * EVERY:
                measure("restore after 10 deltas", step)
                ours, theirs = (
                    median_seconds_cold(w, folder) for w in (checkpoints.restore, load_one_file)
                )
                add("restore after 10 deltas, cold", ours, "safetensors", theirs, "ms")
        checkpoints.close()
        nbytes, worst = longest_chain(f"{folder}/ours")
        measure(f"restore after {options.deltas:,} deltas", step)
        measure("restore of the longest chain", worst)
        add("bytes of the longest chain", nbytes, "the model", trainer.nbytes, "MB", at_most=1.5)


if __name__ == "__main__":
    main()
