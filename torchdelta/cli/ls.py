"""List the versions, oldest first."""

from __future__ import annotations

import argparse
import time
from typing import Any

from torchdelta.cli.options import add_log_arguments, open_log
from torchdelta.cli.terminal import age, print_json, print_table, size
from torchdelta.storage.finite import newest_finite
from torchdelta.storage.manifest import Manifest

add_arguments = add_log_arguments


def run(options: argparse.Namespace) -> int:
    log = open_log(options)
    versions = [summary(manifest) for manifest in log.manifests()]
    if options.json:
        print_json(versions)
        return 0
    columns = ">version|>step|kind|>rows|>size|>age"
    rows = [
        [v["number"], v["step"], v["kind"], v["rows"], size(v["nbytes"]), age(v["age_seconds"])]
        for v in versions
    ]
    if diverged := {v["number"] for v in versions if v["finite"] is False}:
        way_back = newest_finite(log)
        for row in rows:
            is_way_back = way_back is not None and row[0] == way_back.number
            row.append("NaN or infinite" if row[0] in diverged else "last finite" * is_way_back)
        columns += "|weights"
    print_table(columns, rows)
    return 0


def summary(manifest: Manifest) -> dict[str, Any]:
    return {
        "number": manifest.number,
        "step": manifest.step,
        "kind": manifest.kind,
        "rows": sum(manifest.rows_by_table().values()),
        "nbytes": manifest.nbytes,
        "age_seconds": time.time() - manifest.created,
        "finite": None if manifest.non_finite is None else not manifest.non_finite,
    }
