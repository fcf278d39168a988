"""List the versions, oldest first."""

from __future__ import annotations

import argparse
import time
from typing import Any

from torchdelta.checkpoint.versions import names_by_version
from torchdelta.cli.options import add_log_arguments, open_log
from torchdelta.cli.terminal import age, print_json, print_table, size
from torchdelta.storage.finite import way_back
from torchdelta.storage.manifest import Manifest

add_arguments = add_log_arguments


def run(options: argparse.Namespace) -> int:
    log = open_log(options)
    manifests = list(log.manifests())
    pins = names_by_version(log)
    versions: list[dict[str, Any]] = [
        summary(each) | {"pins": pins.get(each.key, ()), "milestone": each.milestone}
        for each in manifests
    ]
    if options.json:
        print_json(versions)
        return 0
    columns = ">version|>step|kind|>rows|>size|>age"
    rows = [
        [v["number"], v["step"], v["kind"], v["rows"], size(v["nbytes"]), age(v["age_seconds"])]
        for v in versions
    ]
    kept = [", ".join([*v["pins"], *["(milestone)"] * v["milestone"]]) for v in versions]
    if any(kept):
        columns += "|pins"
        rows = [[*row, why] for row, why in zip(rows, kept, strict=True)]
    worst = max(manifests, key=lambda manifest: len(manifest.non_finite or ()), default=None)
    if worst and worst.non_finite:
        good = way_back(log, worst)
        for row, manifest in zip(rows, manifests, strict=True):
            is_good = good is not None and good.key == manifest.key
            row.append("last finite" if is_good else "NaN or infinite" * bool(manifest.non_finite))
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
