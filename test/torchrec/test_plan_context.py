"""What changes a plan's name, and what does not."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torchrec
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import fbgemm_qcomm_codec as qcomm
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner import storage_reservations as reservations
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner
from torchrec.distributed.planner.proposers import GreedyProposer
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.types import CacheParams
from torchrec.modules import mc_modules
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingCollection

from torchdelta.errors import PlanMismatchError
from torchdelta.plans.store import PlanStore
from torchdelta.torchrec import plan
from torchdelta.torchrec.planning import stored_name

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def model(*, optimizer=torch.optim.SGD, lr=0.1, weighted=False, dense=4, device="meta", **users):
    sizes = {"num_embeddings": 64, "embedding_dim": 8}
    configs = [
        torchrec.EmbeddingBagConfig(name="users", **{**sizes, "feature_names": ["user"], **users}),
        torchrec.EmbeddingBagConfig(name="films", feature_names=["item"], **sizes),
    ]
    sparse = torchrec.EmbeddingBagCollection(configs, weighted, torch.device(device))
    _apply_optimizer_in_backward(optimizer, sparse.parameters(), {"lr": lr})
    return nn.ModuleDict({"sparse": sparse, "dense": nn.Linear(16, dense)})


def zch_model():
    configs = [torchrec.EmbeddingConfig(64, 8, "users", feature_names=["user"])]
    device = torch.device("cpu")
    ids = mc_modules.MCHManagedCollisionModule(
        64, device, mc_modules.LFU_EvictionPolicy(), 2, buckets=2
    )
    collection = ManagedCollisionEmbeddingCollection(
        torchrec.EmbeddingCollection(configs, torch.device("meta")),
        mc_modules.ManagedCollisionCollection({"users": ids}, configs),
    )
    return nn.ModuleDict({"zch": collection, "plain": model()})


def name_of(store, net=None, **options):
    options.setdefault("topology", Topology(2, "cpu"))
    return stored_name(plan(net or model(), store, "sample", **options))


def limit(**fields):
    return {"constraints": {"users": ParameterConstraints(**fields)}}


def sharder(**options):
    return {"sharders": [EmbeddingBagCollectionSharder(**options)]}


HALF = qcomm.get_qcomm_codecs_registry(qcomm.QCommsConfig(qcomm.CommType.FP16))
CHANGES = {
    "tables.sparse.users.num_embeddings: 64 -> 65": {"net": model(num_embeddings=65)},
    "tables.sparse.users.embedding_dim": {"net": model(embedding_dim=16)},
    "tables.sparse.users.feature_names": {"net": model(feature_names=["viewer"])},
    "tables.sparse.users.data_type": {"net": model(data_type=torchrec.DataType.FP16)},
    "tables.sparse.users.pooling": {"net": model(pooling=torchrec.PoolingType.MEAN)},
    "tables.sparse.users.optimizer": {"net": model(optimizer=torch.optim.Adagrad)},
    "modules.sparse.is_weighted": {"net": model(weighted=True)},
    "dense.parameters_bytes": {"net": model(dense=5)},
    "batch_size: 512 -> 513": {"batch_size": 513},
    "topology.world_size: 2 -> 4": {"topology": Topology(4, "cpu")},
    "topology.local_world_size": {"topology": Topology(2, "cpu", local_world_size=1)},
    "topology.ddr_cap": {"topology": Topology(2, "cpu", ddr_cap=2**34 + 1)},
    "topology.comms_bandwidths.inter_host_bw": {"topology": Topology(2, "cpu", inter_host_bw=1.5)},
    "constraints.users": limit(pooling_factors=[2.0]),
    "fused_params.cache_load_factor": sharder(fused_params={"cache_load_factor": 0.5}),
    "qcomm_bytes": sharder(qcomm_codecs_registry=HALF),
    "storage_reservation.percentage": {
        "storage_reservation": reservations.HeuristicalStorageReservation(0.2)
    },
    "proposer": {"proposer": GreedyProposer()},
    "partitioner": {"partitioner": GreedyPerfPartitioner()},
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = PlanStore(tmp_path_factory.mktemp("plans"))
    name_of(store)
    return store


@pytest.mark.parametrize("named", CHANGES)
def test_each_input_is_named_when_it_changes(store, named):
    with pytest.raises(PlanMismatchError) as caught:
        name_of(store, **CHANGES[named])
    assert named in str(caught.value)


@pytest.mark.parametrize(
    "options",
    [
        {"net": model(device="cpu")},
        {"net": model(lr=0.5, weight_init_max=3.0).eval()},
        {"batch_size": 512, "constraints": {"unused": ParameterConstraints()}},
        {"topology": Topology(2, "cpu", local_world_size=2, created_by_factory=True)},
        sharder(fused_params={"learning_rate": 0.5}),
    ],
)
def test_nothing_else_changes_the_name(store, options):
    assert [name_of(store, **options)] == store.names()


def test_the_dense_part_counts_only_where_the_planner_measures_it(tmp_path):
    fixed = {"storage_reservation": reservations.FixedPercentageStorageReservation(0.1)}
    assert name_of(tmp_path, **fixed) == name_of(tmp_path, model(dense=9), **fixed)


def test_objects_that_planned_once_give_the_same_name(tmp_path):
    stats = EmbeddingOffloadStats(0.5, 100, torch.tensor([9.0, 3, 1]), 64)
    options = {
        "topology": Topology(2, "cuda"),
        "proposer": [GreedyProposer()],
        "partitioner": GreedyPerfPartitioner(),
        "storage_reservation": reservations.HeuristicalStorageReservation(0.2),
        **limit(cache_params=CacheParams(load_factor=0.5, stats=stats)),
    }
    assert name_of(tmp_path, **options) == name_of(tmp_path, **options)
    options["constraints"]["users"].cache_params.stats = EmbeddingOffloadStats(
        0.5, 100, torch.tensor([9.0, 2, 1]), 64
    )
    with pytest.raises(PlanMismatchError, match=r"cache_params\.stats"):
        name_of(tmp_path, **options)


def test_an_input_with_no_stable_form_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"fused_params\.hook is a function"):
        name_of(tmp_path, **sharder(fused_params={"hook": lambda: None}))
    assert not list(tmp_path.iterdir())


def test_another_process_finds_the_same_name(tmp_path):
    options = {"topology": Topology(2, "cuda")}
    code = (
        f"from {__name__} import *\n"
        f"print(json.dumps(name_of({str(tmp_path)!r}, zch_model(), topology=Topology(2, 'cuda'))))"
    )
    name = name_of(tmp_path, zch_model(), **options)
    environment = {**os.environ, "PYTHONHASHSEED": "7"}
    output = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=environment)
    assert json.loads(output.splitlines()[-1]) == name


def test_the_format_1_sample_still_matches_its_model():
    store = PlanStore(ROOT / "test" / "samples" / "plans-1")
    (name,) = store.names()
    assert name_of(store) == name
