"""What one rank works out before a version: its share, and its report to the planner."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from torchdelta.coordination.coordinator import Peers
from torchdelta.coordination.rendezvous import Group
from torchdelta.snapshot.capture import Capture
from torchdelta.snapshot.comparing import rows_unlike
from torchdelta.snapshot.partition import SavePlan
from torchdelta.snapshot.planner import RankReport
from torchdelta.snapshot.replicas import Replicas, Rows, rows_by_tensor
from torchdelta.snapshot.state import TensorEntry
from torchdelta.storage.codecs import can_encode
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import Manifest, TensorMetadata
from torchdelta.tracking.base import Delta


@dataclass(frozen=True)
class Policy:
    """All that differs between a checkpoint and a publication.

    Attributes:
        purpose: What the manifests say. A log has only one.
        for_serving: Store the model alone, with the leader's buffers, and only if it is finite.
        joins_log: Build on versions that this run has not restored, in place of refusing them. Rows
            that the tracker cannot name are then found by comparison with the log.
        codec: How the tables' rows are stored, if not as they are.
    """

    purpose: str
    for_serving: bool = False
    joins_log: bool = False
    codec: str | None = None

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

    def __init__(self, log: VersionLog, policy: Policy) -> None:
        self.inherited: str | None = None
        self.outdates_copy = False
        self._log, self._policy = log, policy
        self._replicas = Replicas(leader_only=policy.for_serving)
        self._mostly_changing: set[str] = set()  # Tensors that are not worth comparing again.
        self._compared = self._compared_before = False  # For this version, and for the last.

    def plan(
        self, group: Group, live: Capture, head: Manifest | None
    ) -> tuple[SavePlan, RankReport]:
        """As things are if all ranks have the same replicas and dirty rows. It talks to none."""
        known, dirty = len(self._replicas.unequal), self._dirty(live.delta, head)
        entries, rows = self._replicas.common(live, group), rows_by_tensor(live, dirty)
        self.outdates_copy = len(self._replicas.unequal) > known
        self._compared_before, self._compared = self._compared, False
        self._mostly_changing -= rows.keys()
        share = SavePlan(entries, rows, set(self._patches(entries, rows, head)), group)
        report = _report(share, live, head)
        if group.size > 1:
            digest = self._replicas.digest(live, dirty, self._patches(live.entries, rows, head))
            report = report._replace(digest=digest)
        return share, report._replace(must_compare=bool(self._uncompared(entries, rows, head)))

    def reconcile(
        self,
        peers: Peers,
        live: Capture,
        head: Manifest | None,
        *,
        is_copying: bool,
    ) -> tuple[SavePlan, RankReport]:
        """The same where they have not, by a few more exchanges. Collective."""
        group, known = peers.group, len(self._replicas.unequal)
        dirty = self._dirty(live.delta, head)
        if group.size > 1:
            dirty = self._replicas.unite(peers, live, dirty)
        rows = rows_by_tensor(live, dirty)
        if group.size > 1:
            self._replicas.find_unequal(peers, live, self._patches(live.entries, rows, head))
        # Other ranks would write the patches of such a tensor than have copied it.
        self.outdates_copy = len(self._replicas.unequal) > known
        entries = self._replicas.common(live, group)
        if self._policy.joins_log and head:
            unknown = self._uncompared(entries, rows, head)
            self._compared = peers.exchange(bool(unknown), any)
            # Were every version to outdate the copy, the chain would never end.
            if self._compared and not (self._compared_before and is_copying):
                self.outdates_copy = True  # It may hold rows that changed and have changed back.
                found = rows_unlike(peers, self._log, head.number, unknown)
                rows = {} if found is None else rows | found
                self._mostly_changing |= {
                    name
                    for name in found or ()
                    if 2 * len(rows[name]) > entries[name].spec.shape[0]
                }
        share = SavePlan(entries, rows, set(self._patches(entries, rows, head)), group)
        return share, _report(share, live, head)

    def _dirty(self, delta: Delta, head: Manifest | None) -> Rows:
        if head and head.id == self.inherited:
            return {}
        return {table: ids.cpu().numpy() for table, ids in delta.ids.items() if ids is not None}

    def _patches(
        self, entries: Mapping[str, TensorEntry], rows: Rows, head: Manifest | None
    ) -> Rows:
        """For each tensor whose other rows are known to be stored: the rows that changed."""
        return {
            n: rows[n] for n in rows.keys() & entries.keys() if self._is_in(head, n, entries[n])
        }

    def _uncompared(
        self, entries: Mapping[str, TensorEntry], rows: Rows, head: Manifest | None
    ) -> dict[str, TensorEntry]:
        """The tables that would be written whole, and may differ from the head in few rows."""
        names = (
            entries.keys() - rows.keys() - self._mostly_changing if self._policy.joins_log else ()
        )
        tables = (name for name in names if entries[name].tables and not entries[name].records)
        return {name: entries[name] for name in tables if self._is_in(head, name, entries[name])}

    def _is_in(self, head: Manifest | None, name: str, entry: TensorEntry) -> bool:
        if head is None or head.specs.get(name) != entry.spec:
            return False
        return head.tensors[name].codec == self._policy.codec_of(entry)


def _report(share: SavePlan, live: Capture, head: Manifest | None) -> RankReport:
    return RankReport(
        has_head=head is not None,
        sizes=share.sizes,
        keeps_hashes=bool(live.delta.compared),
        rules=live.rules,
    )
