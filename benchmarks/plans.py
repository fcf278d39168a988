"""Loading a stored sharding plan against planning it, as a ratio within one run.

python benchmarks/plans.py [--tables 100] [--ranks 64] [--device cpu]
"""

from __future__ import annotations

import argparse
import logging
import statistics
import tempfile
import time
from collections import Counter

import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.sharding_plan import get_default_sharders

from torchdelta.torchrec import plan
from torchdelta.torchrec.plan_json import plan_to_json

BATCH, LOADS, TARGET = 4096, 9, 50


def build(tables: int) -> torch.nn.Module:
    configs = [
        EmbeddingBagConfig(
            name=f"table_{index}",
            num_embeddings=100_000 * (1 + index % 50),
            embedding_dim=32 << index % 3,
            feature_names=[f"feature_{index}"],
        )
        for index in range(tables)
    ]
    return torch.nn.ModuleDict(
        {"sparse": EmbeddingBagCollection(configs, device=torch.device("meta"))}
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=100)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="to plan for")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    model = build(options.tables)
    topology = Topology(options.ranks, options.device, local_world_size=min(8, options.ranks))

    # The baseline is TorchRec alone, so that none of our own work counts in our favour.
    start = time.perf_counter()
    planned = EmbeddingShardingPlanner(topology, BATCH).plan(model, get_default_sharders())
    planning = time.perf_counter() - start

    seconds = []
    with tempfile.TemporaryDirectory() as store:
        for _ in range(1 + LOADS):
            start = time.perf_counter()
            loaded = plan(model, store, "benchmark", topology=topology, batch_size=BATCH)
            seconds.append(time.perf_counter() - start)
    assert plan_to_json(loaded) == plan_to_json(planned), "the loaded plan is not the planner's"

    loading = statistics.median(seconds[1:])
    kinds = Counter(table.sharding_type for table in loaded.plan["sparse"].values())
    print(f"{options.tables} tables on {options.ranks} {options.device} ranks: {dict(kinds)}")
    print(f"TorchRec's planner        {planning:8.2f} s")
    print(f"plan(), first run         {seconds[0]:8.2f} s")
    print(f"plan(), stored            {1000 * loading:8.1f} ms (median of {LOADS})")
    print(f"planning / loading        {planning / loading:8.0f} (target: {TARGET} or more)")
    return int(planning / loading < TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
