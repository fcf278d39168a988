"""Draws the ratios that have a target, from the last run of each benchmark.

python benchmarks/chart.py [FILE]
"""

from __future__ import annotations

import json
import sys

from matplotlib.figure import Figure
from measuring import RESULTS

rows = [
    row
    for name in ("saving", "restoring", "stage", "tracking", "position", "scaling")
    for row in json.loads((RESULTS / f"{name}.json").read_text())
    if row["at_most"]
][::-1]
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
