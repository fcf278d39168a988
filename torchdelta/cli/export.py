"""Write one step's model as a plain state dict, which loads without torchdelta."""

from __future__ import annotations

import argparse
import secrets
import shutil
import sys
from collections.abc import Callable
from pathlib import Path

from torchdelta.checkpoint.reading import open_version
from torchdelta.cli.options import add_log_arguments, local_path, open_log
from torchdelta.cli.terminal import print_json, progress_bars, size
from torchdelta.errors import TorchDeltaError
from torchdelta.snapshot.stored import StoredModel, Tensors
from torchdelta.storage.local import flush
from torchdelta.storage.tensors import serialize_blocks


def _write_safetensors(tensors: Tensors, file: Path, progress: Callable[[int], None]) -> None:
    specs = {key: spec for key, (spec, _) in tensors.items()}
    with file.open("wb") as output:
        for chunk in serialize_blocks(specs, lambda key: tensors[key][1]):
            output.write(chunk)
            progress(output.tell())
        output.flush()
        flush(output.fileno())


def _write_dcp(tensors: Tensors, folder: Path, progress: Callable[[int], None]) -> None:
    from torchdelta.cli.dcp import write_dcp  # Slow to import, and no other command needs it.

    write_dcp(tensors, folder, progress)


_WRITERS = {"safetensors": _write_safetensors, "dcp": _write_dcp}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser, step=True)
    parser.add_argument("file", metavar="FILE", type=local_path, help="the file to write")
    parser.add_argument(
        "--format",
        choices=list(_WRITERS),
        default="safetensors",
        help="with dcp, FILE is a new directory for torch.distributed.checkpoint.load",
    )
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")


def run(options: argparse.Namespace) -> int:
    file: Path = options.file
    _check_place(file, is_folder=options.format == "dcp", force=options.force)
    with progress_bars() as show:
        show("checking", 0, 0)
        model = open_version(open_log(options), options.step, StoredModel)
        tensors = model.tensors()
    if left_out := [key for key in model.state if key not in tensors]:
        print(f"Left out, as they are not dense tensors: {', '.join(left_out)}.", file=sys.stderr)
    total = sum(spec.nbytes for spec, _ in tensors.values())
    temporary = file.with_name(f"{file.name}.{secrets.token_hex(8)}.tmp")
    try:
        with progress_bars() as show:
            _WRITERS[options.format](
                tensors, temporary, lambda done: show("exporting", done, total)
            )
        temporary.replace(file)
    finally:
        shutil.rmtree(temporary) if temporary.is_dir() else temporary.unlink(missing_ok=True)
    step = model.chain.manifest.step
    nbytes = sum(part.stat().st_size for part in (file.iterdir() if file.is_dir() else [file]))
    if options.json:
        print_json({"step": step, "file": str(file), "tensors": len(tensors), "nbytes": nbytes})
    else:
        print(f"Wrote step {step:,} to {file}: {len(tensors):,} tensors, {size(nbytes)}.")
    return 0


def _check_place(file: Path, *, is_folder: bool, force: bool) -> None:
    if is_folder and file.exists():  # Even with --force: it may hold anything.
        raise TorchDeltaError(f"{file} exists. Name a new directory for the checkpoint.")
    if file.is_dir() or not file.parent.is_dir():
        raise TorchDeltaError(f"cannot write {file}. Name a file in a directory that exists.")
    if file.exists() and not force:
        raise TorchDeltaError(f"{file} exists. Choose another name, or add --force.")
