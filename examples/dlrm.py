"""Trains TorchRec's DLRM on random clicks. Stop it at any moment, and run it again to resume.

torchrun --standalone --nproc-per-node 2 examples/dlrm.py runs/dlrm
"""

import argparse
import os
import signal

import torch
import torch.distributed as dist
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad

import torchdelta as td
from torchdelta.torchrec import plan, progress

ROWS = {"user": 200_000, "film": 50_000, "genre": 30}
BATCH_SIZE, WIDTH, DENSE_FEATURES = 256, 16, 4


def build_model(device):
    tables = [
        EmbeddingBagConfig(rows, WIDTH, name, feature_names=[name]) for name, rows in ROWS.items()
    ]
    bags = EmbeddingBagCollection(tables, device=torch.device(device))
    return DLRMTrain(DLRM(bags, DENSE_FEATURES, [32, WIDTH], [32, 1]))


def clicks(seed):
    generator = torch.Generator().manual_seed(seed)
    ids = [torch.randint(rows, (BATCH_SIZE,), generator=generator) for rows in ROWS.values()]
    lengths = torch.ones(len(ROWS) * BATCH_SIZE, dtype=torch.int32)
    sparse = KeyedJaggedTensor(list(ROWS), torch.cat(ids), lengths=lengths)
    dense = torch.rand(BATCH_SIZE, DENSE_FEATURES, generator=generator)
    return Batch(dense, sparse, (ids[-1] % 2 == 0).float())


def train(folder, epochs, device):
    torch.manual_seed(0)
    model = build_model("meta")
    _apply_optimizer_in_backward(RowWiseAdagrad, model.model.sparse_arch.parameters(), {"lr": 0.1})
    sharding = plan(model, f"{folder}/plans", "dlrm", batch_size=BATCH_SIZE, replan=True)
    model = DistributedModelParallel(model, device=device, plan=sharding)
    dense = dict(in_backward_optimizer_filter(model.named_parameters()))
    adagrad = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adagrad(parameters, 0.05))
    optimizer = CombinedOptimizer([model.fused_optimizer, adagrad])
    pipeline = TrainPipelineSparseDist(model, optimizer, device)
    loader = [clicks(1000 * dist.get_rank() + index) for index in range(20)]

    tracker = td.DeltaTracker(model, optimizer)
    checkpoints = td.DeltaCheckpointing(
        f"{folder}/ckpt", tracker, every=10, keep=5, on_signal=signal.SIGTERM
    )
    hooks = [checkpoints, td.DeltaPublish(f"{folder}/serve", tracker, every=5, keep=5)]
    with td.FullSync(loader, 60, tracker=tracker, hooks=hooks, auto_boundary=False) as batches:
        say(f"Starting after step {checkpoints.restore(batches) or 0}.")
        for epoch in range(batches.epoch, epochs):
            losses = [loss for loss, _, _ in progress(pipeline, batches)]
            if losses:  # There are none in the rest of an epoch that was saved at its end.
                say(f"Epoch {epoch}: loss {torch.stack(losses).mean():.4f}.")


def serve(folder):
    replica = build_model("cpu").eval()  # Not sharded: this could be any process.
    step, batch = td.Subscriber(f"{folder}/serve", replica).poll(), clicks(seed=999_999)
    _, (_, scores, labels) = replica(batch)
    accuracy = ((scores > 0) == labels).float().mean()
    say(f"The replica serves step {step}, with accuracy {accuracy:.2f}.")


def say(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--epochs", type=int, default=3)
    options = parser.parse_args()
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    train(options.folder, options.epochs, device)
    serve(options.folder)
    dist.destroy_process_group()
