from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from test.support.ranks import run_ranks
from torchdelta.demo.gloo import init_gloo


def reduce_many_at_once(_):
    init_gloo(store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=7))
    tensors = [torch.ones(2, 2).to_sparse(1) for _ in range(200)]
    for _ in range(30):  # With two workers, a few thousand are enough to crash.
        for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
            work.wait()
    threads = [file.read_text().strip() for file in Path("/proc/self/task").glob("*/comm")]
    gloo = dist.group.WORLD._get_backend(torch.device("cpu"))
    return threads.count("pt_gloo_runloop"), gloo.options._timeout.seconds


def test_one_worker_survives_a_flood_of_sparse_gradients():
    assert run_ranks(1, reduce_many_at_once) == [(1, 7)]
