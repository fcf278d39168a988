"""Files whose checksums are right, and whose content is not."""

import json
import os
import random
from collections import Counter

import pytest
import safetensors.torch
import torch

import torchdelta as td
from test.support.fuzzing import (
    FUZZERS,
    rewrite_file,
    rewrite_manifest,
    rewrite_part,
    with_checksum,
)
from test.support.logs import file_of
from test.support.models import Towers, assert_same
from test.support.runs import Run
from torchdelta.config import CONFIG

USERS = "model/users.weight"


@pytest.mark.parametrize("name", FUZZERS)
def test_readers_raise_only_our_own_errors(tmp_path, name):
    fuzzer, outcomes = FUZZERS[name](tmp_path), Counter()
    for seed in range(80):
        outcomes.update(fuzzer.try_once(random.Random(seed)))
    assert outcomes[True] > 10 and outcomes[False] > 100


@pytest.fixture
def refuses(tmp_path, cli):
    Run(tmp_path, Towers(rows=500)).train_and_save(2, rows=500)

    def check(reason):
        run = Run(tmp_path, Towers(rows=500))
        before = run.state()
        with pytest.raises(td.CheckpointError, match=reason):
            run.restore()
        assert_same(run.state(), before)
        assert cli("verify", tmp_path)[0] == 1

    return check


def users_piece(manifest):
    return next(p for file in manifest["files"] for p in file["pieces"] if p["tensor"] == USERS)


@pytest.mark.parametrize(
    ("number", "change", "reason"),
    [
        (2, lambda m: m["parts"][0].update(path="../other/file"), "outside the log"),
        (2, lambda m: m["parts"].append(m["parts"][0]), "lacks part of"),
        (2, lambda m: m.update(parent=[2, m["id"]]), "parent is not older"),
        (1, lambda m: m.update(parent=[2, m["id"]]), "parent is not older"),
        (2, lambda m: m["tensors"][USERS].update(shape=[2**40, 2**40]), "no tensor may have"),
        (2, lambda m: m["tensors"][USERS].update(shape=[2**40, 0]), "no tensor may have"),
        (2, lambda m: m["tensors"][USERS].update(shape=[2**40, 8]), "has another"),
    ],
)
def test_an_absurd_root(tmp_path, refuses, number, change, reason):
    rewrite_manifest(tmp_path / f"{number:010d}/manifest.json", change)
    refuses(reason)


@pytest.mark.parametrize(
    ("number", "change", "reason"),
    [
        (2, lambda m: m["files"][0].update(path="../other/file"), "outside the log"),
        (2, lambda m: m["files"][0].update(path="0000000001/../../file"), "outside the log"),
        (2, lambda m: m["files"][0].update(path="/etc/hostname"), "outside the log"),
        (2, lambda m: m["files"][0].update(nbytes=2**60), "bytes, not 1,152,"),
        (2, lambda m: m["files"].append(m["files"][0]), "a file twice"),
        (1, lambda m: users_piece(m).update(offset=[1, 0]), "lacks part of"),
        (1, lambda m: users_piece(m).update(shape=[499, 8]), "lacks part of"),
        (2, lambda m: users_piece(m).update(span=[0, 1]), "does not fit"),
    ],
)
def test_an_absurd_manifest_of_a_rank(tmp_path, refuses, number, change, reason):
    rewrite_part(tmp_path / f"{number:010d}", change)
    refuses(reason)


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda file: with_checksum(file, b'{"a":' + b"[" * 10**6), "recursion"),
        (lambda file: os.truncate(file, 2**36), "the limit is 268,435,456"),
        (lambda file: (file.unlink(), os.mkfifo(file)), "not a file"),
    ],
)
def test_a_manifest_that_is_not_worth_parsing(tmp_path, refuses, spoil, reason):
    spoil(tmp_path / "0000000002/manifest.json")
    refuses(reason)


@pytest.mark.parametrize("spoil", [torch.neg, torch.zeros_like, lambda ids: ids + 2**40])
def test_absurd_row_ids(tmp_path, refuses, spoil):
    tensors = safetensors.torch.load((file := file_of(tmp_path, 2, "rows")).read_bytes())
    rewrite_file(file, safetensors.torch.save({**tensors, "ids/0": spoil(tensors["ids/0"])}))
    refuses("does not fit")


def test_a_tensor_that_the_state_names_many_times_is_copied_once(tmp_path):
    Run(tmp_path, Towers(norm=True)).save()
    tensors = safetensors.torch.load((file := file_of(tmp_path, 1, "state")).read_bytes())
    state = json.loads(tensors["state"].numpy().tobytes())
    state["model"] |= dict.fromkeys("abc", state["model"]["head.0.running_mean"])
    tensors["state"] = torch.frombuffer(bytearray(json.dumps(state).encode()), dtype=torch.uint8)
    rewrite_file(file, safetensors.torch.save(tensors))
    loaded = td.load_state_dict(tmp_path)
    assert loaded["a"] is loaded["b"] is loaded["c"]


def test_no_state_is_written_that_a_reader_would_refuse(tmp_path, monkeypatch):
    class Holder(dict):
        state_dict, load_state_dict = dict.copy, dict.update

    deepest = {}
    for _ in range(63):
        deepest = {0: deepest}
    with pytest.raises(TypeError, match="nested too deep"):
        Run(tmp_path, extra={"deep": Holder({0: deepest})})
    run = Run(tmp_path, extra={"deep": (holder := Holder(deepest))}).save()
    holder.clear()
    assert run.restore() and holder == deepest
    holder["wide"] = torch.empty(0, 2**25)
    with pytest.raises(ValueError, match="no tensor may have the shape"):
        run.save()
    holder.clear()
    monkeypatch.setattr(CONFIG, "state_bytes", 100)
    with pytest.raises(td.CheckpointError, match="the limit is 100"):
        run.save()


def test_a_delta_that_lists_a_file_of_its_parent(tmp_path, refuses):
    stored = json.loads(file_of(tmp_path, 1, "-manifest").read_text())["files"]
    (tables,) = (file for file in stored if "tables" in file["path"])
    rewrite_part(tmp_path / "0000000002", lambda m: m["files"].append(tables))
    refuses("a file of another version")
