"""Write one step's model as a .safetensors state dict, which loads without torchdelta."""

from __future__ import annotations

import argparse
import os
import secrets
import sys
from pathlib import Path

from torchdelta.capture.stored import StoredModel
from torchdelta.checkpoint.reading import open_version
from torchdelta.cli.terminal import add_log_arguments, open_log, print_json, progress_bars, size
from torchdelta.errors import TorchDeltaError
from torchdelta.storage.tensors import serialize_blocks


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser, step=True)
    parser.add_argument("file", metavar="FILE", type=Path, help="the file to write")
    parser.add_argument("--force", action="store_true", help="replace the file if it exists")


def run(options: argparse.Namespace) -> int:
    file: Path = options.file
    if file.is_dir() or not file.parent.is_dir():
        raise TorchDeltaError(f"cannot write {file}. Name a file in a directory that exists.")
    if file.exists() and not options.force:
        raise TorchDeltaError(f"{file} exists. Choose another name, or add --force.")
    with progress_bars() as show:
        show("checking", 0, 0)
        model = open_version(open_log(options), options.step, StoredModel)
        tensors = model.tensors()
    if left_out := [key for key in model.state if key not in tensors]:
        print(f"Left out, as they are not dense tensors: {', '.join(left_out)}.", file=sys.stderr)
    specs = {key: spec for key, (spec, _) in tensors.items()}
    total = sum(spec.nbytes for spec in specs.values())
    draft = file.with_name(f"{file.name}.{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("wb") as output, progress_bars() as show:
            for chunk in serialize_blocks(specs, lambda key: tensors[key][1]):
                output.write(chunk)
                show("exporting", output.tell(), total)
            output.flush()
            os.fsync(output.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    step, nbytes = model.chain.manifest.step, file.stat().st_size
    if options.json:
        print_json({"step": step, "file": str(file), "tensors": len(specs), "nbytes": nbytes})
    else:
        print(f"Wrote step {step:,} to {file}: {len(specs):,} tensors, {size(nbytes)}.")
    return 0
