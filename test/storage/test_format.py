"""The reader in docs/format.md, which has only json, safetensors and numpy to work with."""

import subprocess
import sys

import numpy as np
import pytest

import torchdelta as td
from test.support.docs import ROOT, blocks_of
from test.support.logs import kinds
from test.support.runs import Run
from test.support.streaming import FILE_BYTES, SlowCopy
from torchdelta.config import CONFIG

(READER,) = blocks_of("format")
USE = """
import sys
np.savez(sys.argv[3], **read_model(Path(sys.argv[1]), int(sys.argv[2])))
assert not {"torch", "torchdelta", "xxhash"} & sys.modules.keys()
"""


@pytest.fixture
def assert_reads(tmp_path):
    def check(log, version):
        arguments = log, str(version.number), tmp_path / "read.npz"
        subprocess.run([sys.executable, "-c", READER + USE, *arguments], check=True)
        expected = td.load_state_dict(log, version.step)
        with np.load(tmp_path / "read.npz") as found:
            assert set(found) == set(expected)
            for key, value in expected.items():
                np.testing.assert_array_equal(found[key], value.numpy(), key, strict=True)

    return check


@pytest.mark.parametrize(
    ("name", "index"),
    [
        *((name, -1) for name in ("checkpoints-1", "published-1", "keyed-1/log", "published-2")),
        *((name, index) for name in ("rebased-1", "rebased-2") for index in (-2, -1)),
    ],
)
def test_the_stored_samples(assert_reads, name, index):
    log = ROOT / "test/samples" / name
    assert_reads(log, td.list_versions(log)[index])


def test_streamed_and_compacted_bases(tmp_path, assert_reads, monkeypatch, cli):
    monkeypatch.setattr(CONFIG, "file_bytes", FILE_BYTES)
    run = Run(tmp_path / "log")
    with SlowCopy(monkeypatch) as copy:
        while kinds(run.path)[-2:] != ["base", "delta"] or run.step < 3:
            assert run.train_and_save(1, size=60).step < 30
            copy.allow(6)
    run.checkpoints.close()
    assert_reads(run.path, td.list_versions(run.path)[-1])
    assert cli.json("compact", run.path)["needed"]
    assert_reads(run.path, td.list_versions(run.path)[-1])
