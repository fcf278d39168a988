"""List the versions, oldest first."""

from __future__ import annotations

import argparse
import time
from typing import Any

from torchdelta.cli.options import add_log_arguments, open_log
from torchdelta.cli.terminal import age, print_json, print_table, size
from torchdelta.storage.manifest import Manifest

add_arguments = add_log_arguments


def run(options: argparse.Namespace) -> int:
    versions = [summary(manifest) for manifest in open_log(options).manifests()]
    if options.json:
        print_json(versions)
        return 0
    print_table(
        ">version|>step|kind|>rows|>size|>age",
        (
            (v["number"], v["step"], v["kind"], v["rows"], size(v["nbytes"]), age(v["age_seconds"]))
            for v in versions
        ),
    )
    return 0


def summary(manifest: Manifest) -> dict[str, Any]:
    return {
        "number": manifest.number,
        "step": manifest.step,
        "kind": manifest.kind,
        "rows": sum(manifest.rows_by_table().values()),
        "nbytes": manifest.nbytes,
        "age_seconds": time.time() - manifest.created,
    }
