"""How far a chain has grown, and whether a new base is due."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torchdelta.storage.manifest import Manifest
from torchdelta.storage.read_plan import ReadPlan

PATCH_SHARE = 0.5  # A restore reads the model once, and every patch since the base.
_LONGEST_CHAIN = 1000
_KEPT_SHARE = 2.0  # `keep` can delete nothing of a chain in use, not even superseded copies.


class Sizes(NamedTuple):
    """Of a version, in bytes before any encoding, summed over the ranks."""

    patches: int
    whole: int
    patched_tensors: int  # The whole size of those that get patches.

    @classmethod
    def total(cls, reports: Sequence[Sequence[int]]) -> Sizes:
        return cls(*map(sum, zip(*reports, strict=True)))

    @property
    def model(self) -> int:
        return self.whole + self.patched_tensors


class Growth(NamedTuple):
    """Of a chain since its base."""

    depth: int = 0
    patches: int = 0
    stored: int = 0

    @classmethod
    def of(cls, plan: ReadPlan) -> Growth:
        """For a chain that another run wrote."""
        return cls(plan.depth, plan.patch_bytes, plan.patch_bytes)

    def after(self, sizes: Sizes) -> Growth:
        patches, stored = self.patches + sizes.patches, self.stored + sizes.patches + sizes.whole
        return Growth(self.depth + 1, patches, stored)

    def since(self, earlier: Growth) -> Growth:
        return Growth(*(now - then for now, then in zip(self, earlier, strict=True)))

    def calls_for_a_base(self, model_bytes: int, *, has_keep: bool, lead: int = 0) -> bool:
        """`lead` is how many more patches are expected before a base that is begun now is done."""
        return (
            self.depth > _LONGEST_CHAIN
            or self.patches + lead > PATCH_SHARE * model_bytes
            or (has_keep and self.stored > _KEPT_SHARE * model_bytes)
        )


@dataclass(frozen=True)
class Tip:
    """The version that the next delta builds on."""

    manifest: Manifest
    growth: Growth
