import argparse
import json

import pytest

from torchdelta.cli import plans
from torchdelta.errors import TorchDeltaError
from torchdelta.plans.store import PlanStore


def command(*arguments):
    parser = argparse.ArgumentParser()
    plans.add_arguments(parser)
    return plans.run(parser.parse_args(map(str, arguments)))


@pytest.fixture
def names(tmp_path):
    store = PlanStore(tmp_path)
    context = {"tables": {"users": {}}, "batch_size": 512}
    return [
        store.save("ads", {"users": [0]}, {**context, "topology": {"world_size": 2}}),
        store.save("ads", {"users": [3]}, {**context, "topology": {"world_size": 4}}),
        store.save("feed", [], {"topology": "ring", "batch_size": [1]}),
    ]


def test_lists_every_plan(tmp_path, names, capsys):
    assert command(tmp_path) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert [names[0], "1", "2", "512"] in rows
    assert [names[2], "-", "-", "-"] in rows


def test_a_damaged_plan_is_listed_and_fails_the_command(tmp_path, names, capsys):
    (tmp_path / names[0]).write_text("{")
    assert command(tmp_path, "--job", "ads", "--json") == 1
    listed = {entry["name"]: entry for entry in json.loads(capsys.readouterr().out)["plans"]}
    assert listed.keys() == set(names[:2])
    assert "damaged" in listed[names[0]]["error"]
    assert listed[names[1]]["ranks"] == 4
    assert command(tmp_path) == 1
    assert "REFUSED" in capsys.readouterr().out


def test_compares_by_name_or_hash(tmp_path, names, capsys):
    assert command(tmp_path, "--compare", names[0], names[1][4:10]) == 0
    assert capsys.readouterr().out.splitlines()[1:] == [
        "inputs:",
        "  topology.world_size: 2 -> 4",
        "plan:",
        "  users: [0] -> [3]",
    ]
    assert command(tmp_path, "--compare", "feed", "feed", "--json") == 0
    assert json.loads(capsys.readouterr().out)["inputs"] == []


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--compare", "ads", "feed"], "matches 2 plans"),
        (["--compare", "../x", "feed"], "matches 0 plans"),
        (["--job", "../x"], "job's name"),
        (["--job", "news"], "no plans of job 'news'"),
    ],
)
def test_bad_arguments_are_explained(tmp_path, names, arguments, reason):
    with pytest.raises(TorchDeltaError, match=reason):
        command(tmp_path, *arguments)
