import copy
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchrec.distributed import sharding_plan, types

from test.plans.test_store import JSON
from test.support.fuzzing import places
from test.torchrec.test_plan_context import model
from torchdelta.torchrec.plan_json import plan_from_json, plan_to_json

KINDS = {
    "table_wise": sharding_plan.table_wise(1),
    "row_wise": sharding_plan.row_wise(),
    "column_wise": sharding_plan.column_wise([1, 0]),
    "table_row_wise": sharding_plan.table_row_wise(1),
    "data_parallel": sharding_plan.data_parallel(),
}


def by_hand(kind, device="cpu"):
    tables = sharding_plan.construct_module_sharding_plan(
        model()["sparse"],
        {"users": KINDS[kind], "films": KINDS["table_wise"]},
        local_size=2,
        world_size=4,
        device_type=device,
    )
    return types.ShardingPlan({"sparse": tables})


def with_every_option():
    plan = by_hand("column_wise")
    users = plan.plan["sparse"]["users"]
    users.cache_params = types.CacheParams(
        algorithm=types.CacheAlgorithm.LFU,
        load_factor=1,
        precision=types.DataType.FP16,
        multipass_prefetch_config=types.MultiPassPrefetchConfig(num_passes=3),
    )
    users.key_value_params = types.KeyValueParams(
        ps_hosts=(("server", 1),),
        l2_cache_size=2,
        kvzch_tbe_config=types.KVZCHTBEConfig(),
        stats_reporter_config=types.TBEStatsReporterConfig(interval=5),
    )
    users.enforce_hbm, users.stochastic_rounding = True, False
    users.bounds_check_mode, users.output_dtype = types.BoundsCheckMode.FATAL, types.DataType.BF16
    return plan


def through_json(plan):
    return plan_from_json(json.loads(json.dumps(plan_to_json(plan))))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("kind", KINDS)
def test_every_sharding_type_comes_back(kind, device):
    plan = by_hand(kind, device)
    assert repr(through_json(plan)) == repr(plan)


def test_every_option_comes_back():
    assert repr(through_json(with_every_option())) == repr(with_every_option())


def test_a_part_that_cannot_be_rebuilt_is_named():
    class Reporter(types.TBEStatsReporterConfig):
        pass

    plan = with_every_option()
    plan.plan["sparse"]["users"].key_value_params.stats_reporter_config = Reporter()
    with pytest.raises(TypeError, match=r"users\.key_value_params\.stats_reporter_config"):
        plan_to_json(plan)


@pytest.fixture(scope="module")
def written():
    return plan_to_json(with_every_option())


@given(st.data())
def test_any_edit_gives_a_plan_or_a_value_error(written, data):
    edited = copy.deepcopy(written)
    spots = list(places(edited))
    owner, key = spots[data.draw(st.integers(0, len(spots) - 1))]
    if data.draw(st.booleans()):
        del owner[key]
    else:
        owner[key] = data.draw(JSON)
    try:
        plan = plan_from_json(edited)
    except ValueError as error:
        assert "sparse" in str(error)
    else:
        assert repr(through_json(plan)) == repr(plan)
