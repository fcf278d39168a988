import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from torchdelta.config import CONFIG
from torchdelta.errors import PlanFileError, PlanMismatchError
from torchdelta.plans import file as plan_file
from torchdelta.plans.differences import differences
from torchdelta.plans.store import PlanStore

SAMPLE = Path(__file__).parents[1] / "samples" / "plans-1"
CONTEXT = {"batch_size": 512, "topology": {"world_size": 2, "device": "cpu"}}
PLAN = {"users": [0], "items": [1, 0]}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text('a"\\[{é\x1b'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner),
    max_leaves=8,
)


@pytest.fixture(params=["local", "memory"])
def store(request, tmp_path):
    return PlanStore(tmp_path / "new" if request.param == "local" else f"memory://{tmp_path}")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    file = folder / PlanStore(folder).save("job", PLAN, CONTEXT)
    return PlanStore(folder), file, file.read_bytes()


def test_a_plan_comes_back_in_its_order(store):
    assert store.load("job", CONTEXT) is None
    name = store.save("job", PLAN, CONTEXT)
    assert store.names() == [name] == [store.name("job", dict(reversed(CONTEXT.items())))]
    assert list(store.load("job", CONTEXT).items()) == list(PLAN.items())
    assert store.save("job", {}, CONTEXT) == name
    assert store.load("job", CONTEXT) == {}


def test_jobs_with_a_common_start_are_apart(store):
    store.save("job-0123456789abcdef", PLAN, CONTEXT)
    assert store.load("job", CONTEXT) is None


def test_a_mismatch_names_what_differs_from_the_nearest(store):
    store.save("job", PLAN, {"other": 1})
    name = store.save("job", PLAN, CONTEXT)
    with pytest.raises(PlanMismatchError) as caught:
        store.load("job", {"batch_size": 512.0, "topology": {"world_size": 4, "device": "cpu"}})
    assert str(caught.value).splitlines()[1:-1] == [
        f"The nearest is {name} (stored -> now):",
        "  batch_size: 512 -> 512.0",
        "  topology.world_size: 2 -> 4",
    ]


@pytest.mark.parametrize("job", ["", "..", "../up", "a/b", "/a", "a\\b", "a\n", "a*", "a" * 129])
def test_a_job_name_cannot_leave_the_store(tmp_path, job):
    store = PlanStore(tmp_path / "plans")
    with pytest.raises(ValueError, match="job's name"):
        store.save(job, PLAN, CONTEXT)
    with pytest.raises(ValueError, match="job's name"):
        store.load(job, CONTEXT)
    with pytest.raises(ValueError, match="plan's name"):
        store.read(f"{job}-{'0' * 16}.json")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "bad", [{1: 2}, {2}, object(), float("nan"), json.loads("[" * 40 + "]" * 40)]
)
def test_what_is_not_json_is_refused(store, bad):
    with pytest.raises((TypeError, ValueError), match=r"plan\.x"):
        store.save("job", {"x": bad}, CONTEXT)
    with pytest.raises((TypeError, ValueError), match=r"context\.x"):
        store.save("job", PLAN, {"x": bad})
    assert store.names() == []


def test_the_deepest_plan_that_saves_also_loads(store):
    depth = plan_file.MAX_DEPTH - 1
    deep = json.loads("[" * depth + "]" * depth)
    store.save("job", deep, CONTEXT)
    assert store.load("job", CONTEXT) == deep
    with pytest.raises(ValueError, match="nested"):
        store.save("job", [deep], CONTEXT)


@pytest.mark.parametrize(("job", "context"), [("other", CONTEXT), ("job", {"batch_size": 1})])
def test_a_renamed_file_is_refused(tmp_path, job, context):
    store = PlanStore(tmp_path)
    name = store.save("job", PLAN, CONTEXT)
    (tmp_path / name).rename(tmp_path / store.name(job, context))
    with pytest.raises(PlanFileError, match=f"renamed: it holds the plan {name}"):
        store.load(job, context)
    with pytest.raises(PlanMismatchError, match="renamed"):
        store.load(job, {})


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda file: file.write_text(""), "damaged"),
        (lambda file: file.write_text("[" * 10**6), "nested"),
        (lambda file: file.write_text('["\\\\",' + '{"a":' * 10**5), "nested"),
        (lambda file: file.write_text("9" * 10**5), "damaged"),
        (lambda file: os.truncate(file, 2**36), "68,719,476,736 bytes"),
        (lambda file: file.write_text(file.read_text().replace("[1,0]", "[0,1]")), "checksum"),
        (lambda file: file.write_text('{"format":2}'), "Upgrade torchdelta"),
        (lambda file: (file.unlink(), file.mkdir()), "cannot read|damaged"),
    ],
)
def test_damage_is_named(tmp_path, damage, reason):
    store = PlanStore(tmp_path)
    damage(tmp_path / store.save("job", PLAN, CONTEXT))
    with pytest.raises(PlanFileError, match=reason):
        store.load("job", CONTEXT)


def test_a_plan_too_large_to_read_is_not_written(store, monkeypatch):
    monkeypatch.setattr(CONFIG, "plan_bytes", 100)
    with pytest.raises(ValueError, match="limit"):
        store.save("job", PLAN, CONTEXT)
    assert store.names() == []


@given(st.data())
def test_any_edit_gives_the_plan_or_our_error(saved, data):
    store, file, content = saved
    if data.draw(st.booleans()):
        start = data.draw(st.integers(0, len(content)))
        end = start + data.draw(st.integers(0, 8) | st.just(len(content)))
        file.write_bytes(content[:start] + data.draw(st.binary(max_size=4)) + content[end:])
    else:
        fields = json.loads(content)
        fields[data.draw(st.sampled_from([*fields, "more"]))] = data.draw(JSON)
        file.write_text(json.dumps(fields))
    try:
        assert store.load("job", CONTEXT) == PLAN
    except PlanFileError as error:
        assert file.name in str(error)


@given(JSON, JSON)
def test_any_json_is_kept_and_any_change_is_named(first, second):
    store = PlanStore("memory://any-json")
    name = store.save("job", [first], {"x": first})
    assert store.load("job", {"x": first}) == [first]
    changes = differences({"x": first}, {"x": second})
    assert bool(changes) == (name != store.name("job", {"x": second}))
    assert all(change.isprintable() for change in changes)


def test_format_1_opens_also_when_indented(tmp_path):
    (file,) = Path(shutil.copytree(SAMPLE, tmp_path / "plans")).iterdir()
    stored = PlanStore(SAMPLE).read(file.name)
    assert list(stored.plan["sparse"]) == ["users", "films"]
    file.write_text(json.dumps(json.loads(file.read_text()), indent=2))
    assert PlanStore(file.parent).load("sample", stored.context) == stored.plan


def test_a_store_that_cannot_be_written_says_so(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(PlanFileError, match=r"cannot write .*NotADirectoryError"):
        PlanStore(tmp_path / "file").save("job", PLAN, CONTEXT)
