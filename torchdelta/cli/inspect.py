"""Show one version by table, and chart the whole run."""

from __future__ import annotations

import argparse
from collections import Counter
from typing import Any

from torchdelta.checkpoint.reading import open_manifest
from torchdelta.cli import ls
from torchdelta.cli.chart import chart_file, draw_chart
from torchdelta.cli.options import add_log_arguments, open_log
from torchdelta.cli.terminal import count, print_json, print_table, size
from torchdelta.snapshot.local_plan import PUBLICATION
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import Manifest
from torchdelta.storage.tensors import Spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser, step=True)
    parser.add_argument(
        "--plot",
        metavar="FILE",
        type=chart_file,
        help="chart bytes and changed rows, as .png or .svg",
    )


def run(options: argparse.Namespace) -> int:
    log = open_log(options)
    manifest = open_manifest(log, options.step)
    if options.plot:
        draw_chart(log, options.plot)
    tables = _tables(log, manifest)
    if options.json:
        about = {key: getattr(manifest, key) for key in ("purpose", "run", "world_size")}
        print_json({**ls.summary(manifest), **about, "tables": tables})
        return 0
    on = f" on version {manifest.parent[0]}" if manifest.parent and manifest.kind == "delta" else ""
    purpose = "published" if manifest.purpose == PUBLICATION.purpose else manifest.purpose
    print(
        f"Version {manifest.number}, step {manifest.step:,}: a {purpose} {manifest.kind}"
        f"{on}, {size(manifest.nbytes)}, from {count(manifest.world_size, 'rank')}."
    )
    rest = manifest.nbytes - sum(table["nbytes"] for table in tables.values())
    rows = [
        (
            name,
            t["rows"],
            "" if t["all_rows"] is None else t["all_rows"],
            t["dtype"],
            size(t["nbytes"]),
        )
        for name, t in tables.items()
    ]
    print_table("table|>rows|>of|stored as|>size", [*rows, ("(the rest)", "", "", "", size(rest))])
    return 0


def _tables(log: VersionLog, manifest: Manifest) -> dict[str, dict[str, Any]]:
    nbytes: Counter[str | None] = Counter()
    for file in (file for file in log.files(manifest, manifest.all_parts) if not file.inherited):
        for chunk in file.chunks:
            spec = Spec(manifest.specs[chunk.tensor].dtype, chunk.shape)
            parts = manifest.codec(chunk.tensor).layout(spec).values()
            nbytes[manifest.tensors[chunk.tensor].table] += sum(part.nbytes for part in parts)
        for chunk in {chunk.ids: chunk for chunk in file.chunks if chunk.ids}.values():
            nbytes[manifest.tensors[chunk.tensor].table] += 8 * sum(chunk.shape[:1])
    tables = {}
    for table, rows in manifest.rows_by_table().items():
        weight = next(tensor for tensor in manifest.tensors.values() if tensor.table == table)
        tables[table] = {
            "rows": rows,
            "all_rows": None if weight.keyed else sum(weight.shape[:1]),
            "dtype": weight.codec or weight.dtype,
            "nbytes": nbytes[table],
        }
    return tables
