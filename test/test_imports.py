"""What a user has with only the required dependencies."""

import subprocess
import sys

OPTIONAL = ["torchrec", "fbgemm_gpu", "rocksdict", "s3fs", "matplotlib", "torchdata"]
OPTIONAL += ["lightning", "accelerate"]

SCRIPT = f"""
import sys
import torchdelta as td

assert not sys.modules.keys() & {OPTIONAL}
sys.modules.update(dict.fromkeys({OPTIONAL}))
for need, command in [
    (lambda: __import__("torchdelta.torchrec"), "torchdelta[torchrec]"),
    (lambda: __import__("torchdelta.dataloader2"), "torchdelta[dataloader2]"),
    (lambda: __import__("torchdelta.nodes"), "torchdata>=0.10"),
    (lambda: __import__("torchdelta.lightning"), "torchdelta[lightning]"),
    (lambda: td.KVEmbedding("rows", 2), "torchdelta[kv]"),
    (lambda: td.PlanStore("s3://tests/plans"), "torchdelta[s3]"),
]:
    try:
        need()
    except ImportError as error:
        assert f"pip install '{{command}}'" in str(error), error
    else:
        sys.exit(f"nothing asked for {{command}}")
"""


def test_importing_is_silent_and_each_missing_extra_gives_its_command(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
