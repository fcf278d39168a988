"""Taking pending gradients to another number of ranks, or to another sharding plan."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from torchdelta.storage.tensors import Shard, intersect
from torchdelta.tables.base import RowTable
from torchdelta.tables.layout import Layout, is_dtensor, local_part, placement_of
from torchdelta.tables.registry import find_tables, plain_name

logger = logging.getLogger("torchdelta")

Place = tuple[str, list[tuple[int, ...]] | None]
"""A parameter's name, and unless this rank has the whole, the corner of each of its blocks."""


def places_of(model: nn.Module, parameters: Sequence[torch.Tensor]) -> list[Place]:
    names = {id(each): plain_name(model, name) for name, each in model.named_parameters()}
    layouts: dict[int, Layout] = {}
    for name, table in find_tables(model).items():
        if isinstance(table, RowTable):
            names[id(table.weight)], layouts[id(table.weight)] = name, table.layout
    places: list[Place] = []
    loose = (f"#{number}" for number in range(len(parameters)))
    for each in parameters:
        is_table = id(each) in layouts and not is_dtensor(each)
        found = layouts[id(each)].place(each) if is_table else placement_of(each)
        corners = None if found.replicated else [tuple(map(int, s.corner)) for s in found.shards]
        places.append((names.get(id(each)) or next(loose), corners))
    return places


def merge(
    parameters: Sequence[torch.Tensor],
    places: Sequence[Place],
    ranks: Iterable[Mapping[str, Any]],
    size: int,
) -> list[torch.Tensor | None]:
    """This rank's gradients, from the stored states of all `size` ranks.

    Of a parameter that each had whole, every rank gets their mean. That is what DDP would have come
    to, whether or not it had averaged them yet.
    """
    merged: list[torch.Tensor | None] = [None] * len(parameters)
    numbers, seen = {name: number for number, (name, _) in enumerate(places)}, set()
    for state in ranks:
        for name, block, is_whole in _pending(state, parameters, places):
            if name in numbers and (is_whole or (name, block.corner) not in seen):
                seen.add((name, block.corner))
                number, values = numbers[name], block.tensor / size if is_whole else block.tensor
                own = local_part(parameters[number]), places[number][1]
                merged[number] = _added(merged[number], *own, Shard(values, block.corner))
    return merged


def _pending(
    state: Mapping[str, Any], parameters: Sequence[torch.Tensor], places: Sequence[Place]
) -> Iterator[tuple[str, Shard, bool]]:
    gradients, stored = state["gradients"] or [], state["gradient_places"]
    for number, gradient in enumerate(gradients):
        if not torch.is_tensor(gradient):
            continue
        if stored:
            name, corners = stored[number]
        elif len(gradients) == len(places) and _fits(gradient, parameters[number], places[number]):
            name, corners = places[number][0], None  # Format 1 does not say where they lie.
        else:
            logger.warning("A pending gradient of 0.1.0 is sharded in another way, and is dropped.")
            continue
        for block in _blocks(gradient, corners):
            yield name, block, corners is None


def _fits(gradient: torch.Tensor, parameter: torch.Tensor, place: Place) -> bool:
    """Whether it is of the whole parameter. A shard's may have the shape of another rank's rows."""
    return place[1] is None and gradient.shape == parameter.shape


def _blocks(tensor: torch.Tensor, corners: Sequence[Sequence[int]] | None) -> list[Shard]:
    if corners is None:
        return [Shard.whole(tensor)]
    parts = tensor.chunk(len(corners)) if len(corners) > 1 else [tensor]
    return [Shard(part, tuple(corner)) for part, corner in zip(parts, corners, strict=False)]


def _added(
    total: torch.Tensor | None, like: torch.Tensor, corners: Any, block: Shard
) -> torch.Tensor:
    """`total`, a gradient for this rank's part `like`, with what it has of the block."""
    values, corner = block
    if values.is_sparse and len(corners or [0]) == 1:
        rows = values._indices()[0] + corner[0] - (corners[0][0] if corners else 0)
        own = (rows >= 0) & (rows < len(like))
        part = torch.sparse_coo_tensor(
            rows[own][None], values._values()[own], like.shape, check_invariants=True
        )
        return part if total is None else total + part
    values = values.to_dense()
    total = torch.zeros(like.shape, dtype=values.dtype) if total is None else total.to_dense()
    for target, start in _blocks(total, corners):
        ours, theirs = intersect(start, target.shape, corner, values.shape)
        target[tuple(ours)] += values[tuple(theirs)]
    return total
