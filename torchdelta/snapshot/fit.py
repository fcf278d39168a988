"""Whether a version fits the live model, and the words for where it does not."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from torchdelta.errors import Misfit
from torchdelta.snapshot.modules import (
    EXTRA_STATE,
    Modules,
    spec_of,
)
from torchdelta.snapshot.state import FlatState, TensorEntry
from torchdelta.storage.chain import Chain
from torchdelta.storage.tensors import blank, is_dense
from torchdelta.tables.torch_nn import is_torch_table


class Rules(NamedTuple):
    """How far a model may differ from a version.

    Attributes:
        strict: Whether both must have the same names, and the same rows.
        follows_growth: Resize a table that grew during the version's run.
        may_grow: Resize one whenever the version has more rows, as a replica does.
        may_shrink: Or fewer.
    """

    strict: bool = True
    follows_growth: bool = False
    may_grow: bool = False
    may_shrink: bool = False


def placeholders(chain: Chain) -> dict[str, torch.Tensor]:
    return {name: blank(spec, "meta") for name, spec in chain.manifest.specs.items()}


def stored_shapes(chain: Chain) -> tuple[dict[str, Any], dict[str, str]]:
    """Its state with meta tensors for the common ones, and their names by the model's keys."""
    shapes = placeholders(chain)
    names = {id(shape): name for name, shape in shapes.items()}
    stored = chain.state(shapes, "model", "tables", "resized")
    return stored, {key: names[id(v)] for key, v in stored["model"].items() if id(v) in names}


def row_counts(stored: Any, live: Any) -> tuple[int, int] | None:
    """How many each has, if they differ in nothing else."""
    specs = [spec_of(each) if torch.is_tensor(each) else None for each in (stored, live)]
    then, now = specs
    if not (then and now and then.shape and now.shape and stored.layout is torch.strided):
        return None
    is_alike = (then.dtype, then.shape[1:]) == (now.dtype, now.shape[1:])
    return (then.shape[0], now.shape[0]) if is_alike else None


def rows_to_follow(
    stored: Mapping[str, Any],
    live: Mapping[str, Any],
    modules: Modules,
    resized: set[str],
    rules: Rules,
) -> set[str]:
    """The tables to resize, and the other tensors that have a row for each of theirs."""
    changed = {key: rows for key in stored if (rows := row_counts(stored[key], live.get(key)))}
    followed = set()
    for key, (then, now) in changed.items():
        may_grow = rules.may_grow or (rules.follows_growth and key in resized)
        module, _ = modules.owner(key)
        is_table = module is not None and is_torch_table(module)
        if is_table and (may_grow if then > now else rules.may_shrink):
            followed.add((then, now))
    return {key for key, rows in changed.items() if rows in followed}


def entries_by_key(flat: FlatState) -> dict[str, TensorEntry]:
    by_handle = {id(entry.handle): entry for entry in flat.entries.values()}
    return {
        key: by_handle.get(id(value)) or TensorEntry.of(value, {})
        for key, value in flat.state["model"].items()
        if id(value) in by_handle or (torch.is_tensor(value) and is_dense(value))
    }


def tensor_faults(
    stored: Mapping[str, Any], live: Mapping[str, Any], entries: Mapping[str, TensorEntry]
) -> dict[str, str]:
    """What does not fit, by key."""
    faults = {}
    for key, value in live.items():
        if key not in stored or key.endswith(EXTRA_STATE) or not torch.is_tensor(value):
            continue
        shards = [shard.tensor for shard in entries[key].shards] if key in entries else [value]
        if any(shard.is_meta for shard in shards):
            faults[key] = f"{key} has no memory yet (call `to_empty`)"
        elif not torch.is_tensor(stored[key]):
            faults[key] = f"{key} is a tensor only in the model"
        else:
            then, now = _form(stored[key]), entries[key].spec if key in entries else _form(value)
            if str(then) != str(now):
                faults[key] = f"{key} is {then} in the version and {now} in the model"
    return faults


def _form(tensor: torch.Tensor) -> str:
    if nn.parameter.is_lazy(tensor):
        return "uninitialised"
    layout = "" if tensor.layout is torch.strided else f" in {tensor.layout}"
    return f"{spec_of(tensor) or 'nested'}{layout}"


def table_faults(stored: Mapping[str, Any], live: FlatState) -> Iterator[str]:
    for name in sorted(stored.keys() & live.tables.keys()):
        for fault in live.tables[name].misfits(stored[name], for_serving=live.for_serving):
            yield f"table {name!r} {fault}"


def name_faults(owner: str, stored: Iterable[str], live: Iterable[str]) -> Iterable[str]:
    stored, live = set(stored), set(live)
    if stored - live:
        yield f"{owner} lacks {some_names(stored - live)}"
    if live - stored:
        yield f"the version lacks {some_names(live - stored)}"


def refuse_misfit(chain: Chain, faults: list[str], cure: str) -> None:
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise Misfit(
            f"step {chain.manifest.step:,} in {chain.log} does not fit: {'; '.join(faults[:5])}"
            f"{more}. Nothing was changed. {cure}"
        )


def some_names(names: set[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(sorted(names)[:5]) + more
