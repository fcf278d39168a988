"""What one rank works out before a version: its share, and its report to the planner."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass

from torchdelta.arrays import no_ints
from torchdelta.coordination.coordinator import Peers
from torchdelta.coordination.rendezvous import Group
from torchdelta.errors import CheckpointError
from torchdelta.snapshot.capture import Capture
from torchdelta.snapshot.comparing import Comparison
from torchdelta.snapshot.partition import SavePlan
from torchdelta.snapshot.planner import RankReport
from torchdelta.snapshot.quota import RowQuota
from torchdelta.snapshot.replicas import Replicas, Rows, rows_by_tensor
from torchdelta.snapshot.state import TensorEntry
from torchdelta.storage.chain import Chain
from torchdelta.storage.codecs import can_encode
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import Manifest, TensorMetadata
from torchdelta.tracking.versions import TensorVersion

logger = logging.getLogger("torchdelta")


@dataclass(frozen=True)
class Policy:
    """All that differs between a checkpoint and a publication.

    Attributes:
        purpose: What the manifests say. A log has only one.
        for_serving: Store the model alone, with the leader's buffers, and only if it is finite.
        joins_log: Build on versions that this run has not restored, in place of refusing them. Rows
            that have no hashes yet are then compared with the log's.
        codec: How the tables' rows are stored, if not as they are.
        share: The most of each table's rows that a delta may have.
        keep_every: The first version at or after each multiple of so many steps is a milestone.
    """

    purpose: str
    for_serving: bool = False
    joins_log: bool = False
    codec: str | None = None
    share: float | None = None
    keep_every: int | None = None

    def codec_of(self, entry: TensorEntry) -> str | None:
        return self.codec if self.codec and entry.tables and can_encode(entry.spec) else None

    def metadata_of(self, entry: TensorEntry, *, whole: bool) -> TensorMetadata:
        table, is_keyed = entry.tables[0] if entry.tables else None, entry.records is not None
        codec = self.codec_of(entry)
        return TensorMetadata.of(entry.spec, whole=whole, table=table, codec=codec, keyed=is_keyed)


CHECKPOINT = Policy("checkpoint")
PUBLICATION = Policy("publish", for_serving=True, joins_log=True)


class LocalPlanner:
    """Turns a rank's dirty rows into its SavePlan, for a delta on `head`.

    Attributes:
        inherited: The id of another run's version, of which the tracker knows nothing.
        outdates_copy: Whether the last call has made a copy for a new base unfit for use.
    """

    def __init__(self, log: VersionLog, policy: Policy, quota: RowQuota | None) -> None:
        self.inherited: str | None = None
        self.outdates_copy = False
        self._log, self._policy, self._quota = log, policy, quota
        self._limited: set[str] = set()  # The dirty sets that the quota has cut.
        self._replicas = Replicas(leader_only=policy.for_serving)
        self._comparison = Comparison(policy.codec_of)
        self._dirty: Rows = {}
        self._head_reads = 0
        self._last: tuple[str, dict[str, TensorVersion]] | None = None  # An id, and what it froze.

    def unchanged(self, head: Manifest | None) -> Mapping[str, TensorVersion]:
        """The versions that frozen parameters had at the head, as far as they are known."""
        return self._last[1] if head and self._last and self._last[0] == head.id else {}

    def plan(
        self, group: Group, live: Capture, head: Manifest | None
    ) -> tuple[SavePlan, RankReport]:
        """As things are if all ranks have the same replicas and dirty rows. It talks to none."""
        unequal, self.outdates_copy = len(self._replicas.unequal), False
        entries, reads = self._replicas.common(live, group), self._head_reads
        try:
            self._dirty = self._find_dirty(live, entries, head)
        except CheckpointError as error:
            logger.warning("%s Publishing starts again from a base.", error)
            self._dirty, head = {}, None
        self.outdates_copy |= len(self._replicas.unequal) > unequal
        if self._quota:
            # What a restart or a restore has left behind must not linger on replicas.
            is_lifted = not _is_version(head) or self._head_reads > reads
            self._limited = self._quota.limit(self._dirty, entries, head, is_lifted=is_lifted)
        busy = self._comparison.mostly_changed() - self._limited
        if group.size == 1:
            self._dirty = {name: ids for name, ids in self._dirty.items() if name not in busy}
        share, report = self._share(group, live, entries, head)
        if group.size > 1 and busy:  # Other ranks' shards may be quiet.
            return share, report._replace(must_reconcile=True)
        if group.size > 1:
            patches = self._rows_to_agree_on(live, head)
            report = report._replace(digest=self._replicas.digest(live, self._dirty, patches))
        return share, report

    def reconcile(
        self, peers: Peers, live: Capture, head: Manifest | None
    ) -> tuple[SavePlan, RankReport]:
        """The same where they have not, by a few more exchanges. Collective."""
        unequal, busy = len(self._replicas.unequal), self._comparison.mostly_changed(peers)
        busy -= self._limited
        dirty = {name: ids for name, ids in self._dirty.items() if name not in busy}
        self._dirty = self._replicas.unite(peers, live, dirty)
        self._replicas.find_unequal(peers, live, self._rows_to_agree_on(live, head))
        # Other ranks would write the patches of such a tensor than have copied it.
        self.outdates_copy = len(self._replicas.unequal) > unequal
        return self._share(peers.group, live, self._replicas.common(live, peers.group), head)

    def settle(self, id: str, live: Capture, share: SavePlan) -> None:
        """Learns that the version with that id is to be written, as far as it is a delta so."""
        self._comparison.settle(share, live.delta)
        self._last, self._dirty = (id, live.frozen_versions), {}

    def _find_dirty(
        self, live: Capture, common: Mapping[str, TensorEntry], head: Manifest | None
    ) -> Rows:
        last, self._last, known = self._last, None, dict.fromkeys(live.unchanged, no_ints())
        if not (head and last and last[0] == head.id):
            self._comparison.forget_hashes()
        if not (head and head.id == self.inherited):
            known |= {n: ids.cpu().numpy() for n, ids in live.delta.ids.items() if ids is not None}

        def read_head() -> Chain:
            assert head is not None
            # A copy of the tables may hold rows that changed and have changed back. If this
            # recurs, copies are merged from the log, or none would ever be finished.
            self._head_reads += 1
            self.outdates_copy = self._head_reads <= 2
            # All tensors are read through: a chain with damage is none to build on.
            chain = Chain(self._log, self._log.manifest(head.number), pinned=False, checked=False)
            chain.check({n: e.shards for n, e in common.items() if self._is_in(head, n, e)})
            return chain

        is_stored = self._policy.joins_log and _is_version(head)
        entries = {name: live.entries[name] for name in common}
        found = self._comparison.find(entries, known, live.delta, read_head if is_stored else None)
        return known | found

    def _share(
        self, group: Group, live: Capture, common: Mapping[str, TensorEntry], head: Manifest | None
    ) -> tuple[SavePlan, RankReport]:
        rows = rows_by_tensor(live, self._dirty)
        share = SavePlan(common, rows, set(self._patches(common, rows, head)), group)
        compared = live.delta.compared or self._comparison.hashed & live.tables.keys()
        return share, RankReport(
            has_head=head is not None,
            sizes=share.sizes,
            from_log=bool(compared or self._quota) or self._head_reads > 1,
            rules=live.rules,
        )

    def _rows_to_agree_on(self, live: Capture, head: Manifest | None) -> Rows:
        """For each tensor whose other rows the ranks have found equal. A first copy's are not."""
        rows = rows_by_tensor(live, self._dirty)
        return self._patches(live.entries, rows, head if _is_version(head) else None)

    def _patches(
        self, entries: Mapping[str, TensorEntry], rows: Rows, head: Manifest | None
    ) -> Rows:
        """For each tensor whose other rows are known to be stored: the rows that changed."""
        return {
            n: rows[n] for n in rows.keys() & entries.keys() if self._is_in(head, n, entries[n])
        }

    def _is_in(self, head: Manifest | None, name: str, entry: TensorEntry) -> bool:
        if head is None or head.specs.get(name) != entry.spec:
            return False
        return head.tensors[name].codec == self._policy.codec_of(entry)


def _is_version(head: Manifest | None) -> bool:
    """The manifest that stands for a first copy is of no run."""
    return bool(head and head.run)
