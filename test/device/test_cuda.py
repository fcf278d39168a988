"""What no stand-in can show: TorchRec's CUDA kernels, NCCL, Inductor's graphs and contexts."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import torchdelta as td
from test.device.machine import device, in_a_process, moved, on_host, waits
from test.support.models import Towers, assert_same, make_batch, snapshot, train_step
from test.support.ranks import run_ranks
from test.support.runs import Run
from test.support.writes import scans
from torchdelta import devices

pytestmark = pytest.mark.gpu


def collection(kernel):
    import torchrec
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
    from torch.distributed.optim import _apply_optimizer_in_backward
    from torchrec.distributed import DistributedModelParallel, sharding_plan
    from torchrec.distributed.types import ShardingPlan
    from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

    configs = [torchrec.EmbeddingBagConfig(2000, 16, name=n, feature_names=[n]) for n in "ab"]
    if kernel is None:
        where = {"device": device(), "location": EmbeddingLocation.MANAGED_CACHING}
        return FusedEmbeddingBagCollection(configs, torch.optim.Adagrad, {"lr": 0.1}, **where)
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), {"lr": 0.1})
    ways = dict.fromkeys("ab", sharding_plan.table_wise(rank=0, compute_kernel=kernel))
    plan = sharding_plan.construct_module_sharding_plan(tables, ways, device_type="cuda")
    return DistributedModelParallel(tables, device=device(), plan=ShardingPlan({"": plan}))


def torchrec_run(_, path, kernel):
    from torchrec import KeyedJaggedTensor

    options = {"store": dist.HashStore(), "rank": 0, "world_size": 1, "device_id": device()}
    dist.init_process_group("nccl", **options)
    model, lengths = collection(kernel), moved(torch.ones(16, dtype=torch.int32))

    def step(seed):
        ids = KeyedJaggedTensor(
            ["a", "b"], moved(make_batch(seed)["item"].flatten()), lengths=lengths
        )
        with waits() as found:
            rows = model(ids)
            (rows := getattr(rows, "wait", lambda: rows)().values()).square().sum().backward()
        return len(found), on_host(rows)

    plain = [step(seed)[0] for seed in range(3)][-1]
    checkpoints = td.DeltaCheckpointing(path, td.DeltaTracker(model), every=2)
    seen = {}
    with scans() as scanned:
        for seed in range(1, 9):
            waited, seen[seed] = step(seed % 3)
            assert waited == plain or seed == 1
            checkpoints.maybe_save(seed)
    assert not scanned or kernel != "fused"
    checkpoints.wait()
    assert checkpoints.stats()["rows"] <= 32 and checkpoints.restore(step=6) == 6
    assert_same([step(seed % 3)[1] for seed in (7, 8)], [seen[7], seen[8]])
    checkpoints.close()
    dist.destroy_process_group()


@pytest.mark.parametrize("kernel", ["fused", "fused_uvm", "fused_uvm_caching", None])
def test_torchrec_on_nccl(tmp_path, kernel):
    run_ranks(1, torchrec_run, tmp_path, kernel)


@in_a_process
def test_ddp_on_nccl_costs_no_scan(path):
    options = {"store": dist.HashStore(), "rank": 0, "world_size": 1, "device_id": device()}
    dist.init_process_group("nccl", **options)
    model = nn.parallel.DistributedDataParallel(Towers(sparse=False).to(device()))
    run = Run(path, model, lambda model: [td.LazyAdamW(model)])
    with scans() as scanned:
        for run.step in range(1, 5):
            train_step(model, run.optimizers, moved(make_batch(run.step)))
            run.save()
    assert not scanned and run.checkpoints.stats()["rows"] <= 24
    run.assert_restores(run.saved)
    dist.destroy_process_group()


@in_a_process
def test_a_model_compiled_into_graphs_is_saved_exactly(path):
    run, saved = Run(path, Towers(sparse=False).to(device())), {}
    compiled = torch.compile(run.model, mode="reduce-overhead")
    for step in range(1, 9):
        torch.compiler.cudagraph_mark_step_begin()
        train_step(compiled, run.optimizers, moved(make_batch(step)))
        run.checkpoints.maybe_save(step)
        saved[step] = on_host(snapshot(run.model, *run.optimizers))
    run.checkpoints.wait()
    assert run.checkpoints.stats()["rows"] <= 24
    run.assert_restores(saved)


def on_the_last_device(_, path):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    run = Run(path, Towers(dropout=0.5).to(last))
    for run.step in (1, 2):
        train_step(run.model, run.optimizers, {k: v.to(last) for k, v in make_batch(0).items()})
        run.save()
    draws = torch.rand(3, device=last)
    run.restore()
    assert_same(torch.rand(3, device=last), draws)
    assert devices.in_use() == [last]


def test_no_other_device_is_opened(tmp_path):
    run_ranks(1, on_the_last_device, tmp_path)
