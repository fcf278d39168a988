"""Matching optimizers' state by parameter, for a model that has gained or lost some."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import torch

from torchdelta.storage.tensors import padded

Record = dict[str, Any]
"""One optimizer, as a version stores it."""


def matches(
    stored: list[Record], live: list[Record], left_out: Container[str]
) -> list[dict[str, int]]:
    """For each live optimizer: the stored one, by its number, that has each parameter's state."""
    found = []
    for now in live:
        own: dict[str, int] = {}
        for number, then in reversed(list(enumerate(stored))):
            # Without torch's shape, or a name of the model's, state has a meaning only as a whole.
            is_same = then["names"] == now["names"] and not any(n in left_out for n in now["names"])
            is_plain = not any(
                part in each for each in (then, now) for part in ("opaque", "wrapped")
            )
            if then["kind"] == now["kind"] and (is_same or is_plain):
                names = set(then["names"]).intersection(now["names"])
                names -= set() if is_same else now["loose"].keys()
                own |= {name: number for name in names if name not in left_out}
        found.append(own)
    return found


def matched(
    stored: list[Record],
    live: Record,
    sources: Mapping[str, int],
    grown: Mapping[str, tuple[int, int]],
) -> Record:
    """What to load into one optimizer: the stored state of `sources`, and else its own."""
    if not sources:
        return live
    first = stored[min(sources.values())]
    record = dict(
        first if first["names"] == live["names"] and len(sources) == len(live["names"]) else live
    )
    if "opaque" in record:
        return record
    places = [{name: index for index, name in enumerate(each["names"])} for each in stored]
    groups_by_place = [
        [g for g in each["saved"].get("param_groups", ()) for _ in g["params"]] for each in stored
    ]
    state, groups, index = dict(live["saved"]["state"]), [], 0
    for group in live["saved"]["param_groups"]:
        settings: dict[str, Any] = {}
        for name in live["names"][index : index + len(group["params"])]:
            if (number := sources.get(name)) is not None:
                place = places[number][name]
                settings = settings or groups_by_place[number][place]
                own = state.pop(index, {})
                if moments := stored[number]["saved"]["state"].get(place):
                    state[index] = _grown(moments, own, *grown[name]) if name in grown else moments
            index += 1
        members = {key: group[key] for key in ("params", "param_names") if key in group}
        groups.append({**group, **settings, **members})
    return record | {"saved": {**record["saved"], "state": state, "param_groups": groups}}


def _grown(stored: Mapping[str, Any], built: Mapping[str, Any], then: int, now: int) -> Record:
    """Common tensors have their new rows by now. Sparse ones, and a rank's own, have not."""

    def grow(key: str, value: Any) -> Any:
        if not (torch.is_tensor(value) and value.shape[:1] == (then,)):
            return value
        shape = (now, *value.shape[1:])
        if value.is_sparse:
            return torch.sparse_coo_tensor(
                value._indices(), value._values(), shape, check_invariants=True
            )
        return padded(value, built[key] if key in built else value.new_zeros(shape))

    return {key: grow(key, value) for key, value in stored.items()}
