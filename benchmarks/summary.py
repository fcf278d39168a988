"""Prints the ratios that have a target, from the last run of each benchmark.

python benchmarks/summary.py
"""

from __future__ import annotations

import json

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
