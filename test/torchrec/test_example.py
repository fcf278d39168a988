import subprocess
import sys

import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.train_pipeline import TrainPipelineBase

import torchdelta as td
from test.support.api import assert_keeps_released_api
from test.support.docs import ROOT, blocks_of, setting
from test.support.ranks import run_ranks, torchrun
from test.torchrec.models import Setup
from torchdelta.torchrec import recorded_plan


def test_dlrm_trains_under_torchrun_and_goes_on(tmp_path):
    def run(epochs):
        command = [*torchrun(), ROOT / "examples/dlrm.py", tmp_path, f"--epochs={epochs}"]
        return subprocess.check_output([sys.executable, *command], text=True)

    assert "Starting after step 0." in run(1)
    output = run(3)
    assert "Starting after step 20." in output
    assert "Epoch 0" not in output
    assert "serves step 60, with accuracy 1.00" in output
    base, *deltas = td.list_versions(tmp_path / "ckpt")
    assert max(delta.nbytes for delta in deltas) < base.nbytes / 10
    assert [recorded_plan(tmp_path / "ckpt").name] == td.PlanStore(tmp_path / "plans").names()


def run_the_page(_, folder):
    training, planning = blocks_of("torchrec")
    setup, names = Setup("table"), setting(folder)
    model, optimizer = setup.build()
    names["tracker"] = tracker = td.DeltaTracker(model, optimizer)
    names["checkpoints"] = td.DeltaCheckpointing("checkpoints", tracker, every=2)
    names["pipeline"] = TrainPipelineBase(model, optimizer, torch.device("cpu"))
    names["scheduler"] = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    exec(training, names | {"loader": setup.batches(4, dist.get_rank())})
    assert td.list_versions("checkpoints")[-1].step == 12
    exec(
        planning, {"model": setup.unsharded(), "DistributedModelParallel": DistributedModelParallel}
    )
    assert len(td.PlanStore("runs/plans").names("ranker")) == 1


def test_the_manuals_code(tmp_path):
    run_ranks(1, run_the_page, tmp_path)


def test_what_was_released_can_still_be_called():
    assert_keeps_released_api("torchdelta.torchrec")
