"""Show which rows of the model differ between two steps, and by how much."""

from __future__ import annotations

import argparse
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from torchdelta.checkpoint.reading import open_version
from torchdelta.cli.options import add_log_arguments, open_log, step_or_pin, whole
from torchdelta.cli.terminal import print_json, print_table, progress_bars
from torchdelta.snapshot.stored import StoredModel
from torchdelta.storage.blocks import blocks_of, read_block, row_blocks
from torchdelta.storage.manifest import MODEL
from torchdelta.storage.tensors import Spec, is_storable
from torchdelta.tracking.bits import differing_rows

Block = tuple[torch.Tensor, torch.Tensor]
"""Ids, and a row for each."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_log_arguments(parser)
    parser.add_argument("first", metavar="STEP", type=step_or_pin)
    parser.add_argument("second", metavar="OTHER_STEP", type=step_or_pin)
    parser.add_argument(
        "--top",
        metavar="N",
        type=whole,
        default=5,
        help="rows to name for each tensor (5)",
    )


def run(options: argparse.Namespace) -> int:
    log = open_log(options)
    with progress_bars() as show:
        show("checking", 0, 0)
        first, second = (
            open_version(log, step, StoredModel) for step in (options.first, options.second)
        )
    specs, other_specs = _specs(first), _specs(second)
    keys = [key for key in specs if other_specs.get(key) == specs[key]]
    ranges = {key: list(_ranges(first, second, key)) for key in keys}
    done, total = itertools.count(1), sum(map(len, ranges.values()))

    def pairs(key: str) -> Iterator[tuple[Block, Block]]:
        for rows in ranges[key]:
            yield _read(first, key, *rows), _read(second, key, *rows)
            show("comparing", next(done), total)

    with progress_bars() as show:
        changes = {key: _summarise(pairs(key), options.top) for key in keys}
    incomparable = sorted((specs.keys() | other_specs.keys()).difference(keys))
    if options.json:
        print_json({"tensors": changes, "incomparable": incomparable})
        return 0
    print_table(
        "tensor|>changed rows|>of|>mean distance|furthest rows",
        (
            (
                *(key, change["changed_rows"], change["rows"], _figure(change["mean_distance"])),
                ", ".join(f"{row['id']} ({_figure(row['distance'])})" for row in change["top"]),
            )
            for key, change in changes.items()
        ),
    )
    if incomparable:
        print(f"At one step only, or with another shape or type: {', '.join(incomparable)}.")
    return 0


def _specs(model: StoredModel) -> dict[str, Spec]:
    specs = {
        key: Spec.of(value)
        for key, value in model.state.items()
        if isinstance(value, torch.Tensor) and (key in model.shared or is_storable(value))
    }
    return specs | {
        name.partition("/")[2]: model.chain.specs[name] for name in model.keyed.values()
    }


def _ranges(first: StoredModel, second: StoredModel, key: str) -> Iterator[tuple[int, int]]:
    if key in first.state:
        return row_blocks(Spec.of(first.state[key]))
    return blocks_of(first.chain, MODEL + key, second.chain)


def _read(model: StoredModel, key: str, start: int, stop: int) -> Block:
    if key in model.state and key not in model.shared:
        return torch.arange(start, stop), torch.atleast_1d(model.state[key])[start:stop]
    ids, values = read_block(model.chain, model.shared.get(key, MODEL + key), start, stop)
    return ids, torch.atleast_1d(values)


def _summarise(blocks: Iterator[tuple[Block, Block]], top: int) -> dict[str, Any]:
    """A distance is Euclidean. A raw id that one step lacks counts there as a row of zeros."""
    rows = changed = 0
    total, furthest_ids, furthest = 0.0, torch.empty(0, dtype=torch.int64), torch.empty(0).double()
    for pair in blocks:
        (ids, _), (other_ids, _) = pair
        if not torch.equal(ids, other_ids):
            ids = torch.from_numpy(np.union1d(ids.numpy(), other_ids.numpy()))
        before, after = (_spread(block, ids) for block in pair)
        places = torch.from_numpy(differing_rows(before, after))
        wide = torch.complex128 if before.is_complex() else torch.float64
        moved = (after[places].to(wide) - before[places].to(wide))[:, None].flatten(1).norm(dim=1)
        rows, changed, total = rows + len(ids), changed + len(places), total + float(moved.sum())
        furthest_ids = torch.cat([furthest_ids, ids[places]])
        furthest = torch.cat([furthest, moved])
        furthest, order = furthest.topk(min(top, len(furthest)))
        furthest_ids = furthest_ids[order]
    named = zip(furthest_ids.tolist(), furthest.tolist(), strict=True)
    return {
        "rows": rows,
        "changed_rows": changed,
        "mean_distance": _finite(total / max(changed, 1)),
        "top": [{"id": id, "distance": _finite(distance)} for id, distance in named],
    }


def _spread(block: Block, ids: torch.Tensor) -> torch.Tensor:
    own, values = block
    if len(own) == len(ids):
        return values
    zeros = values.new_zeros(len(ids), *values.shape[1:])
    return zeros.index_copy_(0, torch.searchsorted(ids, own), values)


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


def _figure(number: float | None) -> str:
    return "not finite" if number is None else f"{number:.3g}"
