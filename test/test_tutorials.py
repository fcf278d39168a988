"""Executes the notebooks, each of which asserts its own claims."""

import os
import re
import sys
import tempfile
from pathlib import Path

import nbformat
import pytest
from jupyter_client import AsyncKernelManager
from nbclient import NotebookClient

ROOT = Path(__file__).parents[1]
TUTORIALS = ROOT / "tutorials"
NOTEBOOKS = sorted(path.name for path in TUTORIALS.glob("*.ipynb"))
OLD_TORCHDATA = ROOT / ".venv/torchdata-0.9"


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def assert_tidy(notebook):
    outputs = [output for cell in code_cells(notebook) for output in cell.outputs]
    images = [
        output.data["image/png"] for output in outputs if "image/png" in output.get("data", ())
    ]
    assert images and max(map(len, images)) < 100_000
    for output in outputs:
        assert output.output_type != "error" and output.get("name") != "stderr", output
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"(?<![\w.])/\w+/", text), f"an absolute path in {text!r}"


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_runs_and_leaves_nothing_behind(name, tmp_path):
    notebook = nbformat.read(TUTORIALS / name, as_version=4)
    start, temporary = tmp_path / "start", tmp_path / "temporary"
    start.mkdir()
    temporary.mkdir()
    env = {"DATALOADER2_PATH": str(OLD_TORCHDATA)} if OLD_TORCHDATA.exists() else {}
    env |= {**os.environ, "TMPDIR": str(temporary), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}

    with tempfile.TemporaryDirectory() as sockets:  # `tmp_path` can be too long for a socket.
        kernel = AsyncKernelManager(transport="ipc", ip=f"{sockets}/kernel")
        kernel.kernel_spec.argv[0] = sys.executable  # The user's own "python3" may be another.
        NotebookClient(notebook, km=kernel, timeout=300).execute(
            cwd=str(start), env=env, cleanup_kc=True
        )

    assert list(start.iterdir()) == list(temporary.iterdir()) == []


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_is_stored_with_tidy_outputs_and_working_links(name):
    notebook = nbformat.read(TUTORIALS / name, as_version=4)
    nbformat.validate(notebook)
    counts = [cell.execution_count for cell in code_cells(notebook)]
    assert counts == list(range(1, len(counts) + 1)), "Restart the kernel, run all cells, and save."
    assert_tidy(notebook)

    prose = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    for link in re.findall(r"\]\(([^)#]+)", prose):
        assert (TUTORIALS / link).exists(), link
    assert f"({name})" in (TUTORIALS / "README.md").read_text()
