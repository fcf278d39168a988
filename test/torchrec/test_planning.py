import copy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner
from torchrec.distributed.sharding_plan import get_default_sharders

from test.support.ranks import KILLED, die, logged, run_ranks, wait_until
from test.torchrec.test_plan_context import limit, model, name_of
from torchdelta.errors import PlanFileError, PlanMismatchError, SyncTimeoutError
from torchdelta.plans.store import PlanStore
from torchdelta.torchrec import plan, planning
from torchdelta.torchrec.plan_json import plan_from_json, plan_to_json
from torchdelta.torchrec.planning import stored_name

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


def test_the_second_call_does_not_plan(tmp_path, monkeypatch):
    topology = Topology(8, "cuda", local_world_size=4)
    options = limit(sharding_types=["row_wise"])
    theirs = EmbeddingShardingPlanner(topology, **options).plan(model(), get_default_sharders())
    first = plan(model(), tmp_path, "job", topology=topology, **options)
    monkeypatch.delattr(planning, "EmbeddingShardingPlanner")
    second = plan(model(), tmp_path, "job", topology=topology, **options)
    assert repr(first) == repr(second) == repr(theirs)
    assert [stored_name(first)] == [stored_name(second)] == PlanStore(tmp_path).names()


def test_replan_adds_a_plan_and_says_why(tmp_path):
    old = name_of(tmp_path)
    with logged() as messages:
        new = name_of(tmp_path, batch_size=8, replan=True)
    assert "batch_size: 512 -> 8" in messages[0]
    assert (name_of(tmp_path), name_of(tmp_path, batch_size=8)) == (old, new)


def test_only_an_unchanged_stored_plan_has_a_name(tmp_path):
    stored = plan(model(), tmp_path, "job", topology=Topology(2, "cpu"))
    assert stored_name(copy.deepcopy(stored)) == stored_name(stored) is not None
    assert stored_name(plan_from_json(plan_to_json(stored))) is None
    stored.plan["sparse"]["users"].ranks = [5]
    assert stored_name(stored) is None


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (lambda tables: tables.pop("films"), "sparse.films"),
        (lambda tables: tables["users"].update(ranks=[2]), "rank that a job of 2 lacks"),
        (lambda tables: tables["users"].update(ranks=[]), "not on its ranks"),
        (lambda tables: tables["users"]["sharding_spec"][0].update(sizes=[63, 8]), "cover"),
        (lambda tables: tables["users"]["sharding_spec"][0].update(offsets=[1, 0]), "cover"),
        (lambda tables: tables["users"].update(compute_kernel="new"), "compute kernel"),
    ],
)
def test_a_whole_file_with_a_wrong_plan_is_refused(tmp_path, edit, reason):
    store, options = PlanStore(tmp_path), limit(sharding_types=["table_wise"])
    stored = store.read(name_of(store, **options))
    edit(stored.plan["sparse"])
    store.save(stored.job, stored.plan, stored.context)
    with pytest.raises(PlanFileError, match=reason):
        name_of(store, replan=True, **options)


@pytest.mark.parametrize(
    "options",
    [{"topology": None}, {"batch_size": 0}, {"sharders": [1]}, {"timeout": 0}, {"group": -100}],
)
def test_a_bad_argument_is_named(tmp_path, options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        name_of(tmp_path, **options)
    assert not list(tmp_path.iterdir())


def train(rank, sharding):
    torch.manual_seed(0)
    sharded = DistributedModelParallel(model(), plan=sharding)
    sparse, outputs = sharded.module["sparse"], []
    torch.manual_seed(rank)
    for _ in range(4):
        ids, lengths = torch.randint(64, (32,)), torch.full((16,), 2)
        output = sparse(KeyedJaggedTensor(["user", "item"], ids, lengths=lengths)).wait().values()
        output.square().sum().backward()
        outputs.append(output.tolist())
    return outputs, sharded


def trains_alike(rank, folder):
    for kind in ["table_wise", "column_wise", "data_parallel"]:
        options = limit(sharding_types=[kind], min_partition=4)
        theirs = EmbeddingShardingPlanner(Topology(2, "cpu"), **options).collective_plan(model())
        store = folder / f"rank-{rank}"
        plan(model(), store, kind, **options)
        outputs, sharded = train(rank, plan(model(), store, kind, **options))
        assert outputs == train(rank, theirs)[0]
        assert [stored_name(sharded.plan)] == PlanStore(folder / "rank-0").names(kind)
    assert not (folder / "rank-1").exists()
    with pytest.raises(ValueError, match="sharded already"):
        plan(sharded, store, "again")


def outcome(*arguments, **options):
    try:
        return stored_name(plan(*arguments, **options))
    except Exception as error:
        return type(error).__name__, str(error)


def fails_alike(rank, folder):
    name = outcome(model(), folder, "job")
    outcomes = [
        outcome(model(), folder, "job", batch_size=8),
        outcome(model(), folder, "small", topology=Topology(2, "cpu", ddr_cap=1)),
        outcome(model(), folder, "job", batch_size=[8, "8"][rank]),
        outcome(model(num_embeddings=64 + rank), folder, "job"),
        outcome(model(), folder, f"job{rank}"),
        outcome(model(), folder, "../job"),
        outcome(model(), folder, "job", topology=Topology(4, "cpu")),
        outcome(model(), folder / name / "below", "job"),
    ]
    if rank == 0:
        (folder / name).write_text("{}")
    return [*outcomes, outcome(model(), folder, "job")]


class Slow(GreedyPerfPartitioner):
    def __init__(self, signal):
        super().__init__()
        self.signal = str(signal)

    def partition(self, *arguments, **options):
        wait_until(Path(self.signal).exists, "the other rank to give up")
        return super().partition(*arguments, **options)


class Fatal(GreedyPerfPartitioner):
    def partition(self, *arguments, **options):
        die()


def meets_faults(rank, folder):
    alone = dist.new_group([1])
    if rank == 1:
        assert outcome(model(), folder, "alone", group=alone).startswith("alone-")
        with pytest.raises(SyncTimeoutError, match="rank 0"):
            plan(model(), folder, "absent", timeout=0.2)
    dist.barrier()
    with pytest.raises(SyncTimeoutError, match="rank 0"):
        plan(model(), folder, "slow", partitioner=Slow(folder / "signal"), timeout=3)
    (folder / "signal").touch()
    dist.barrier()
    assert PlanStore(folder).names("slow")
    return outcome(model(), folder, "killed", partitioner=Fatal())


def scenarios(rank, folder):
    trains_alike(rank, folder / "trained")
    errors = fails_alike(rank, folder / "failed")
    (folder / f"errors-{rank}").write_text(repr(errors))
    expected = [
        (PlanMismatchError.__name__, "batch_size: 512 -> 8"),
        ("TorchDeltaError", "PlannerError: Unable to find a plan"),
        ("TypeError", "on rank 1: `batch_size`"),
        ("ValueError", "rank 1 passed other tables"),
        ("ValueError", "rank 1 passed another job name"),
        ("ValueError", "job's name"),
        ("ValueError", "`topology` has 4 ranks"),
        ("PlanFileError", "NotADirectoryError"),
        ("PlanFileError", "damaged"),
    ]
    for (kind, text), (wanted, reason) in zip(errors, expected, strict=True):
        assert kind == wanted and reason in text, (kind, text)
    return meets_faults(rank, folder / "faults")


def test_ranks_share_the_plan_or_the_error(tmp_path):
    # One job for all of them, because each process takes seconds to import TorchRec.
    first, (kind, text) = run_ranks(2, scenarios, tmp_path)
    assert (tmp_path / "errors-0").read_text() == (tmp_path / "errors-1").read_text()
    assert (first, kind) == (KILLED, "PeerFailedError")
    assert "rank 0 died" in text
    assert PlanStore(tmp_path / "faults").names("killed") == []
