"""The chart that `inspect --plot` draws."""

from __future__ import annotations

import argparse
from pathlib import Path

from torchdelta.cli import ls
from torchdelta.cli.options import local_path
from torchdelta.errors import TorchDeltaError
from torchdelta.storage.log import VersionLog


def chart_file(text: str) -> Path:
    file = local_path(text)
    if file.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise argparse.ArgumentTypeError(f"must end in .png, .svg or .pdf, not {text!r}")
    if not file.parent.is_dir():
        raise argparse.ArgumentTypeError(f"must be in a directory that exists, not {file.parent}")
    return file


def draw_chart(log: VersionLog, file: Path) -> None:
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
