"""What the next version is to be, as a pure function of the ranks' reports."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torchdelta.config import CONFIG

FAILED, RUNNING, DONE = range(3)  # Of the copy for a new base. The least of all ranks' counts.

_PATCH_SHARE = 1.0  # A restore reads the model once, and every patch since the base.
_MOST_LEAD = 0.25  # Of the model. A slower copy would otherwise follow right on the last.
_LEAST_PATCHED = 0.01  # Of the model. For less, a chain is not worth keeping its old versions.
_LONGEST_CHAIN = 1000
_KEPT_SHARE = 2.0  # `keep` can delete nothing of a chain in use, not even superseded copies.


class Sizes(NamedTuple):
    """Of a delta, or of one rank's share of it, in bytes before any encoding."""

    patches: int = 0
    whole: int = 0
    patched_tensors: int = 0  # The whole size of those that get patches.

    @classmethod
    def total(cls, parts: Sequence[Sizes]) -> Sizes:
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def model(self) -> int:
        return self.whole + self.patched_tensors


class Growth(NamedTuple):
    """How far a chain has grown since its base: in deltas, bytes of patches, and all bytes."""

    depth: int = 0
    patches: int = 0
    stored: int = 0

    def after(self, sizes: Sizes) -> Growth:
        patches, stored = self.patches + sizes.patches, self.stored + sizes.patches + sizes.whole
        return Growth(self.depth + 1, patches, stored)

    def since(self, earlier: Growth) -> Growth:
        """What a new base has on top of a copy that began at `earlier`."""
        return Growth(0, self.patches - earlier.patches, self.stored - earlier.stored)

    def calls_for_a_base(self, model_bytes: int, *, has_keep: bool, lead: int = 0) -> bool:
        """`lead` is how many more patches are expected before a base that is begun now is done."""
        return (
            self.depth > _LONGEST_CHAIN
            or self.patches + lead > _PATCH_SHARE * model_bytes
            or (has_keep and self.stored > _KEPT_SHARE * model_bytes)
        )


class RankReport(NamedTuple):
    """What one rank says before a version. None of it grows with the rows or the ranks."""

    defers: bool = False  # It would rather wait for a later boundary, and has said nothing else.
    number: int | None = 0  # Of the next version. With None it must ask, and has said nothing else.
    head: str | None = None  # The id of the last version that it saw committed.
    is_frozen: bool = False  # It can say all that follows behind training, and has not yet.
    has_head: bool = True  # It knows what has changed since the last version, or `first_copy`.
    first_copy: str = ""  # With no version yet: a digest of the tables that it has copied.
    digest: str = ""  # Of the dirty ids and replicated values, which all ranks should have alike.
    must_reconcile: bool = False  # Most of its rows of some tensor have changed.
    sizes: Sizes = Sizes()  # Of its share, if the version is a delta.
    from_log: bool = False  # Some change may be in no delta, so its live tables give no base.
    rebase: int | None = None  # The state of its copy for a new base, if it has begun one.
    rules: dict[str, str] | None = None  # State that only it knows, and all must store.


class VersionPlan(NamedTuple):
    """What all ranks are to do. From it, each works out by itself which rows it writes."""

    action: Literal["save", "defer", "prepare", "behind", "again", "reconcile"]
    has_head: bool = True  # If not, no rank may build on its last version.
    growth: Growth = Growth()  # Of the chain with this version, which is a base if it has no depth.
    rebase: int | None = None  # With DONE, this version takes the copy as its base.
    starts_rebase: bool = False
    rebases_from_log: bool = False
    rules: dict[str, str] | None = None
    id: str = ""


def plan_version(
    reports: Sequence[RankReport], growth: Growth, id: str, *, has_keep: bool, lead: int | None
) -> VersionPlan:
    """Decides between a base and a delta, and when to start and end the copy for a new base.

    Args:
        growth: That of the chain so far.
        id: A fresh name for the version.
        has_keep: Whether old versions are deleted.
        lead: The bytes of patches that were written during the last copy, if there was one.
    """
    if any(report.defers for report in reports):
        return VersionPlan("defer")
    # A rank that gave up on a slow commit has not heard that it landed.
    if {report.number for report in reports} != {reports[0].number or 0}:
        return VersionPlan("prepare", len({report.head for report in reports}) == 1)
    if any(frozen := [report.is_frozen for report in reports]):
        return VersionPlan("behind" if all(frozen) else "again", id=id)
    first_copies = {report.first_copy for report in reports}
    has_head = all(report.has_head for report in reports) and len(first_copies) == 1
    alike = {(report.digest, report.has_head, report.first_copy) for report in reports}
    if len(alike) > 1 or any(report.must_reconcile for report in reports):
        return VersionPlan("reconcile", has_head)
    rules = {key: rule for report in reports for key, rule in (report.rules or {}).items()}
    base = VersionPlan("save", has_head, rules=rules or None, id=id)
    sizes = Sizes.total([report.sizes for report in reports])
    copies = [report.rebase for report in reports]
    rebase = None if copies.count(None) == len(copies) else min(each or FAILED for each in copies)
    saves_bytes = sizes.patched_tensors > _LEAST_PATCHED * sizes.model
    if not (has_head and saves_bytes) or (any(first_copies) and rebase != DONE):
        return base
    growth = growth.after(sizes)
    delta = base._replace(growth=growth, rebase=rebase)
    if sizes.patched_tensors <= CONFIG.file_bytes * len(reports):  # Small enough to gather at once.
        return base if growth.calls_for_a_base(sizes.model, has_keep=has_keep) else delta
    most = int(_MOST_LEAD * sizes.model)
    lead = most if lead is None else min(most, lead + sizes.patches)
    is_due = growth.calls_for_a_base(sizes.model, has_keep=has_keep, lead=lead)
    from_log = any(report.from_log for report in reports)
    return delta._replace(starts_rebase=is_due and rebase is None, rebases_from_log=from_log)
