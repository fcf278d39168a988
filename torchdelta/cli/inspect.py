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
from torchdelta.snapshot.engine import PUBLISH
from torchdelta.storage.manifest import Manifest
from torchdelta.storage.tensors import Spec, dtype_name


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
    tables = _tables(manifest)
    if options.json:
        about = {key: getattr(manifest, key) for key in ("purpose", "run", "world_size")}
        print_json({**ls.summary(manifest), **about, "tables": tables})
        return 0
    on = f" on version {manifest.parent[0]}" if manifest.parent and manifest.kind == "delta" else ""
    purpose = "published" if manifest.purpose == PUBLISH else manifest.purpose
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


def _tables(manifest: Manifest) -> dict[str, dict[str, Any]]:
    nbytes: Counter[str | None] = Counter()
    for file in (file for file in manifest.all_files if not file.inherited):
        for piece in file.pieces:
            spec = Spec(manifest.tensors[piece.tensor].dtype, piece.shape)
            parts = manifest.codec(piece.tensor).layout(spec).values()
            nbytes[manifest.tables.get(piece.tensor)] += sum(part.nbytes for part in parts)
        for piece in {piece.ids: piece for piece in file.pieces if piece.ids}.values():
            nbytes[manifest.tables.get(piece.tensor)] += 8 * piece.shape[0]
    tables = {}
    for table, rows in manifest.rows_by_table().items():
        weight = next(name for name, owner in manifest.tables.items() if owner == table)
        tables[table] = {
            "rows": rows,
            "all_rows": None if weight in manifest.keyed else manifest.tensors[weight].shape[0],
            "dtype": manifest.codecs.get(weight, dtype_name(manifest.tensors[weight].dtype)),
            "nbytes": nbytes[table],
        }
    return tables
