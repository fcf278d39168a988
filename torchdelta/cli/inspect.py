"""Show one version by table, and chart the whole run."""

from __future__ import annotations

import argparse
from collections import Counter
from pathlib import Path
from typing import Any

from torchdelta.capture.recorder import PUBLISH
from torchdelta.checkpoint.reading import open_manifest
from torchdelta.cli import ls
from torchdelta.cli.terminal import (
    add_log_arguments,
    count,
    local_path,
    open_log,
    print_json,
    print_table,
    size,
)
from torchdelta.errors import TorchDeltaError
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import Manifest
from torchdelta.storage.tensors import Spec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser, step=True)
    parser.add_argument(
        "--plot",
        metavar="FILE",
        type=_chart_file,
        help="chart bytes and changed rows, as .png or .svg",
    )


def _chart_file(text: str) -> Path:
    file = local_path(text)
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"must end in .png, .svg or .pdf, not {text!r}")
    if not file.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must be in a directory that exists, not {file.parent}")
    return file


def run(options: argparse.Namespace) -> int:
    log = open_log(options)
    manifest = open_manifest(log, options.step)
    if options.plot:
        _plot(log, options.plot)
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
            "dtype": manifest.codecs.get(weight, str(manifest.tensors[weight]).split()[0]),
            "nbytes": nbytes[table],
        }
    return tables


def _plot(log: VersionLog, file: Path) -> None:
    try:
        from matplotlib.figure import Figure
        from matplotlib.ticker import EngFormatter
    except ImportError:
        raise TorchDeltaError("--plot needs matplotlib: pip install 'torchdelta[plot]'.") from None
    versions = [ls.summary(manifest) for manifest in log.manifests()]
    figure = Figure(figsize=(8, 5), layout="constrained")
    charts = figure.subplots(2, sharex=True)
    for chart, key, label in zip(
        charts, ("nbytes", "rows"), ("bytes written", "rows changed"), strict=True
    ):
        for kind, marker in (("delta", "."), ("base", "s")):
            points = [(v["step"], v[key]) for v in versions if v["kind"] == kind]
            chart.plot([x for x, _ in points], [y for _, y in points], marker, label=kind)
        # Beside a base, deltas would all lie on a linear axis's floor. This one also has a zero.
        chart.set_yscale("symlog", linthresh=1)
        values = [v[key] for v in versions]
        chart.set(ylabel=label, ylim=(min(values) / 10 - 0.2, 3 * max(1, *values)))
        chart.yaxis.set_major_formatter(EngFormatter())
        chart.grid(axis="y", alpha=0.3)
    charts[0].legend(ncols=2, loc="lower right", bbox_to_anchor=(1, 1), frameon=False)
    charts[1].set_xlabel("step")
    charts[1].locator_params(axis="x", integer=True)
    figure.savefig(file)
