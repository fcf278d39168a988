"""List the sharding plans in a store, or compare two of them."""

from __future__ import annotations

import argparse
from typing import Any

from torchdelta.cli.options import add_storage_options
from torchdelta.cli.terminal import print_json
from torchdelta.errors import PlanFileError, TorchDeltaError
from torchdelta.plans.differences import differences
from torchdelta.plans.store import PlanStore


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("store", metavar="STORE", help="the store's directory or URL")
    add("--job", help="only this job's plans")
    add(
        "--compare", metavar="PLAN", nargs=2, help="two plans, by name or the start of name or hash"
    )
    add_storage_options(parser)
    add("--json", action="store_true", help="print one JSON object")


def run(options: argparse.Namespace) -> int:
    try:
        store = PlanStore(options.store, storage_options=options.storage_options)
        names = store.names(options.job)
    except (ValueError, ImportError) as error:  # A bad job name, or a scheme that fsspec lacks.
        raise TorchDeltaError(str(error)) from error
    if not names:
        whose = "" if options.job is None else f" of job {options.job!r}"
        raise TorchDeltaError(
            f"{options.store} has no plans{whose}. Name the directory that PlanStore was given."
        )
    if options.compare:
        _compare(store, [_find(names, text) for text in options.compare], options.json)
        return 0
    entries = [_entry(store, name) for name in names]
    if options.json:
        print_json({"plans": entries})
    else:
        _list(entries)
    return int(any("error" in entry for entry in entries))


def _find(names: list[str], text: str) -> str:
    found = [it for it in names if it.startswith(text) or it.rpartition("-")[2].startswith(text)]
    if len(found) != 1:
        raise TorchDeltaError(
            f"{text!r} matches {len(found)} plans. Name one of: {', '.join((found or names)[:8])}."
        )
    return found[0]


def _entry(store: PlanStore, name: str) -> dict[str, Any]:
    try:
        stored = store.read(name)
    except PlanFileError as error:
        return {"name": name, "error": str(error)}
    # A context that `torchdelta.torchrec.plan` did not write may have any shape.
    tables, topology = stored.context.get("tables"), stored.context.get("topology")
    figures = {
        "tables": len(tables) if isinstance(tables, dict | list) else None,
        "ranks": topology.get("world_size") if isinstance(topology, dict) else None,
        "batch_size": stored.context.get("batch_size"),
    }
    known = {key: value if type(value) is int else None for key, value in figures.items()}
    return {"name": name, "job": stored.job, **known}


def _list(entries: list[dict[str, Any]]) -> None:
    # Not a rich table, which would cut short the names that `--compare` needs.
    width = max(len(entry["name"]) for entry in entries)
    print(f"{'plan':{width}}{'tables':>8}{'ranks':>8}{'batch':>8}")
    for entry in entries:
        figures = (entry.get(key) for key in ("tables", "ranks", "batch_size"))
        cells = "".join(f"{'-' if figure is None else figure:>8}" for figure in figures)
        print(f"{entry['name']:{width}}{'  REFUSED' if 'error' in entry else cells}")
    for entry in entries:
        if "error" in entry:
            print(entry["error"])


def _compare(store: PlanStore, names: list[str], as_json: bool) -> None:
    old, new = map(store.read, names)
    changes = {
        "inputs": differences(old.context, new.context),
        "plan": differences(old.plan, new.plan),
    }
    if as_json:
        print_json({"old": old.name, "new": new.name, **changes})
        return
    print(f"{old.name} -> {new.name}")
    for title, lines in changes.items():
        print(f"{title}:" if lines else f"{title}: the same")
        for line in lines:
            print(f"  {line}")
