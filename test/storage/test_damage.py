"""Each file of a log, flipped, cut and missing."""

import random
import shutil

import pytest

import torchdelta as td
from test.support.logs import flip_bit, folder, kinds, outage_at
from test.support.models import Towers, assert_same
from test.support.runs import Run
from torchdelta.storage.log import VersionLog


def cut(file, at):
    file.write_bytes(file.read_bytes()[:at])


HARMS = {"flip": flip_bit, "cut": cut, "delete": lambda file, _: file.unlink()}


def new_run(path):
    return Run(path, Towers(rows=300))


@pytest.mark.parametrize("harm", HARMS)
def test_damage_to_any_file_is_named_and_changes_nothing(tmp_path, cli, harm):
    saved = new_run(tmp_path / "whole").train_and_save(3, rows=300).saved
    draw, log = random.Random(0), tmp_path / "log"
    files = sorted(file.relative_to(tmp_path / "whole") for file in tmp_path.glob("whole/*/*"))
    assert len(files) == 15
    for name in files:
        size, step = (tmp_path / "whole" / name).stat().st_size, int(name.parent.name)
        for at in [0] if harm == "delete" else [0, 9, draw.randrange(size), size - 1]:
            shutil.rmtree(log, ignore_errors=True)
            shutil.copytree(tmp_path / "whole", log)
            HARMS[harm](log / name, at)
            status, report, _ = cli("verify", log)
            assert status == 1 and str(name) in report
            # Later versions have a state and dense weights of their own.
            is_superseded = step < 3 and ("state" in name.name or "dense" in name.name)
            run = new_run(log)
            if is_superseded:
                assert_same(run.restore().state(), saved[3])
            before = run.state()
            with pytest.raises(td.CheckpointError, match=str(name)):
                run.restore(step if is_superseded else None)
            assert_same(run.state(), before)
            if not is_superseded and step > 1:
                assert_same(run.restore(fallback=True).state(), saved[step - 1])


def test_every_bit_of_a_manifest_counts(tmp_path):
    new_run(tmp_path).save()
    log, file = VersionLog(tmp_path), tmp_path / "0000000001/manifest.json"
    content = file.read_bytes()
    for bit in range(0, 8 * len(content), 3):
        flipped = bytearray(content)
        flipped[bit // 8] ^= 1 << bit % 8
        file.write_bytes(flipped)
        with pytest.raises(td.CheckpointError, match=r"0000000001/manifest\.json"):
            log.manifest(1)


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("name", ["writer.json", "latest.json"])
def test_the_notes_are_not_needed(tmp_path, harm, name):
    saved = new_run(tmp_path).train_and_save(2, rows=300).saved
    HARMS[harm](tmp_path / name, 12)
    assert td.Subscriber(tmp_path, Towers(rows=300)).poll() == 2
    run = new_run(tmp_path).restore()
    assert_same(run.state(), saved[2])
    assert kinds(run.train_and_save(1, rows=300).path) == ["base", "delta", "delta"]


def test_an_outage_at_a_parent_is_not_reported_as_damage(tmp_path, cli):
    new_run(tmp_path).train_and_save(2, rows=300)
    shutil.rmtree(folder(tmp_path, 1))
    with outage_at(1):
        assert "the store is down" in cli.error("verify", tmp_path)
