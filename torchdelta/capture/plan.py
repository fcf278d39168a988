"""What goes into the next version, and whether it is a delta or a base."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import torch

from torchdelta.capture.gather import Arena, Draft, gather
from torchdelta.capture.shares import FILE_BYTES, Unit, files_of_rank, total_bytes
from torchdelta.comm import Team
from torchdelta.storage.manifest import Manifest
from torchdelta.storage.tensors import Spec
from torchdelta.tracking.dirty import Ids

# A restore reads the model once and every patch since the base.
_PATCH_SHARE = 0.5
_LONGEST_CHAIN = 1000
# `keep` can delete nothing of a chain in use, not even the copies that a restore skips.
_KEPT_SHARE = 2.0


@dataclass(frozen=True)
class Tip:
    """The version that the next delta builds on, and the size of its chain since the base."""

    manifest: Manifest
    depth: int = 0
    patch_bytes: int = 0
    delta_bytes: int = 0


@dataclass
class Plan:
    """Each list goes to files of its own, so that a restore can skip what is superseded."""

    parent: Tip | None
    rows: list[Unit] = field(default_factory=list)
    tables: list[Unit] = field(default_factory=list)
    dense: list[Unit] = field(default_factory=list)

    @property
    def whole(self) -> frozenset[str]:
        return frozenset(name for unit in self.tables + self.dense for name in unit.tensors)

    def borrows(self, team: Team) -> bool:
        """Whether the whole tables are too large to copy, so that training must wait for them."""
        return total_bytes(self.tables) > FILE_BYTES * team.size

    def tip(self, manifest: Manifest) -> Tip:
        if self.parent is None:
            return Tip(manifest)
        patch, copies = total_bytes(self.rows), total_bytes(self.tables + self.dense)
        old = self.parent
        return Tip(
            manifest, old.depth + 1, old.patch_bytes + patch, old.delta_bytes + patch + copies
        )

    def gather(self, team: Team, arena: Arena) -> Iterator[Draft]:
        """This rank's share of the files."""
        kinds = {"rows": self.rows, "tables": self.tables, "dense": self.dense}
        files = [
            (f"{kind}{number}", units, kind == "tables" and self.borrows(team))
            for kind, all_units in kinds.items()
            for number, units in enumerate(files_of_rank(all_units, team.index, team.size))
        ]
        arena.reset([unit for _, units, borrowed in files if not borrowed for unit in units])
        for label, units, borrowed in files:
            yield gather(label, units, None if borrowed else arena)


def plan_version(
    tensors: Mapping[str, torch.Tensor],
    tables_of: Mapping[str, tuple[str, ...]],
    rows: Mapping[str, Ids],
    parent: Tip | None,
    *,
    pruned: bool,
) -> Plan:
    """`rows` has the dirty rows of each tensor for which they are known."""
    plan = Plan(parent)
    stored = parent.manifest.tensors if parent else {}
    patched: dict[tuple[str, ...], dict[str, torch.Tensor]] = {}
    for name, tensor in sorted(tensors.items()):
        if name in rows and stored.get(name) == Spec.of(tensor):
            patched.setdefault(tables_of[name], {})[name] = tensor
        else:
            (plan.tables if name in tables_of else plan.dense).append(Unit.of({name: tensor}))
    for group in patched.values():
        patch, whole = Unit.of(group, rows[next(iter(group))]), Unit.of(group)
        if patch.nbytes < whole.nbytes:
            plan.rows.append(patch)
        else:
            plan.tables.append(whole)
    if parent is None:
        return plan
    grown, size = plan.tip(parent.manifest), sum(tensor.nbytes for tensor in tensors.values())
    if (
        not plan.rows
        or grown.depth > _LONGEST_CHAIN
        or grown.patch_bytes > _PATCH_SHARE * size
        or (pruned and grown.delta_bytes > _KEPT_SHARE * size)
    ):
        return plan_version(tensors, tables_of, rows, None, pruned=pruned)
    return plan
