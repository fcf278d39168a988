"""Prints and draws the ratios that have a target, from the last run of each benchmark.

python benchmarks/summary.py [CHART]
"""

from __future__ import annotations

import json
import sys

from matplotlib.figure import Figure
from measuring import RESULTS, as_ratio, verdict
from rich.console import Console
from rich.table import Table

NAMES = (
    "saving",
    "restoring",
    "tracking",
    "scaling",
    "stage",
    "publishing",
    "optimizers",
    "position",
    "lightning",
)

files = (RESULTS / f"{name}.json" for name in NAMES)
found = [row for file in files if file.exists() for row in json.loads(file.read_text())]
ratios = {row["measure"]: as_ratio(row["ratio"]) for row in found}
rows = [row for row in found if row["at_most"]]
table = Table("measure", "ours", "beside", "ratio", "p10 to p90", "target", "dcp.async_save")
for row in rows:
    table.add_row(
        *(row["measure"], row["ours"], f"{row['peer']}: {row['theirs']}"),
        *(as_ratio(row["ratio"]), row["spread"], f"{as_ratio(row['at_most'])} {verdict(row)}"),
        ratios.get(f"dcp.async_save: {row['measure']}", ""),
    )
Console(width=180).print(table)

rows.reverse()
figure = Figure(figsize=(9, 0.28 * len(rows) + 1.1), layout="constrained")
chart = figure.subplots()
places = range(len(rows))
chart.barh(
    places,
    [row["ratio"] - 1 for row in rows],
    left=1,
    color=["#3b7ea1" if row["ratio"] <= row["at_most"] else "#d9822b" for row in rows],
)
chart.plot(
    [row["at_most"] for row in rows], places, "k|", markersize=13, markeredgewidth=1.5, zorder=3
)
chart.set_yticks(places, [f"{row['measure']} / {row['peer']}" for row in rows], fontsize=9)
chart.set(
    xscale="log", xlabel="our cost over the peer's; a tick is the target, and orange misses it"
)
chart.xaxis.set_major_formatter(lambda ratio, _: f"{ratio:g}")
chart.axvline(1, color="gray", linewidth=0.8)
chart.margins(y=0.01)
figure.savefig(sys.argv[1] if sys.argv[1:] else RESULTS / "chart.png", dpi=100)
