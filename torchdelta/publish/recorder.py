"""How published versions differ from checkpoints: they may be lossy, and may join any log."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from torchdelta.arrays import Ints
from torchdelta.errors import CheckpointError, Damaged
from torchdelta.pipeline.meeting import Meeting
from torchdelta.snapshot.comparing import rows_unlike
from torchdelta.snapshot.engine import PUBLISH, Recorder
from torchdelta.snapshot.growth import Growth, Tip
from torchdelta.snapshot.state import FlatState, TensorEntry
from torchdelta.storage.chain import Chain
from torchdelta.storage.codecs import can_encode
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import Manifest
from torchdelta.tracking import ModelDeltaTracker

logger = logging.getLogger("torchdelta")


class PublishRecorder(Recorder):
    """After a restart or a restore, it compares the tables with what was last published.

    Replicas then need one delta, whatever became of the steps in between.
    """

    purpose = PUBLISH

    def __init__(
        self, log: VersionLog, tracker: ModelDeltaTracker, keep: int | None, codec: str | None
    ) -> None:
        super().__init__(log, tracker, keep)
        log.is_followed = True
        self._table_codec = codec
        self._inherited: int | None = None  # Another run's version, until we have built on it.
        self._compared: set[str] = set()
        self._was_in_doubt = False  # Whether the last version, too, had rows that nobody knew.

    def _codec(self, name: str, entry: TensorEntry) -> str | None:
        return self._table_codec if entry.tables and can_encode(entry.spec) else None

    def _join(self, newest: int) -> int | None:
        try:
            manifest = self.log.manifest(newest)
        except Damaged as error:
            logger.warning("%s Publishing starts again from a base.", error)
            return None
        self._check_purpose(manifest)
        return newest

    def _claim(self, meeting: Meeting) -> int | None:
        if (number := super()._claim(meeting)) is not None:
            stored = meeting.try_on_hub(lambda: self.log.manifest(number).to_json())
            self.tip, self._inherited = Tip(Manifest.from_json(stored), Growth()), number
        return number

    def _patches(self, live: FlatState, rows: Mapping[str, Ints]) -> dict[str, Ints]:
        is_inherited = self.tip is not None and self.tip.manifest.number == self._inherited
        return {} if is_inherited else super()._patches(live, rows)

    def _complete(
        self, meeting: Meeting, entries: Mapping[str, TensorEntry], rows: dict[str, Ints]
    ) -> dict[str, Ints]:
        if self.tip is None:
            return rows
        if is_inherited := self.tip.manifest.number == self._inherited:
            rows, self._compared = {}, set()  # The tracker counts from when it was built.
        # A table that is dirty all over every time, as under Adam, is compared only once.
        self._compared -= rows.keys()
        tables = {name: e for name, e in entries.items() if e.tables and not e.records}
        unknown = self._patchable(tables, tables) - rows.keys() - self._compared
        was_in_doubt, self._was_in_doubt = self._was_in_doubt, meeting.agree(bool(unknown), any)
        # Were every version to cancel the copy, the chain would never end.
        if not self._was_in_doubt or (was_in_doubt and self._rebase):
            return rows
        self.cancel_rebase()  # It may hold rows that changed and have now changed back.
        chain = self._read_tip(self.tip.manifest.number)
        if not meeting.agree(chain is not None, all):
            return {}
        assert chain is not None
        if is_inherited:
            growth = meeting.on_hub(lambda: Growth.of(chain.plan))
            self.tip = Tip(self.tip.manifest, Growth(*growth))
        found = rows_unlike(meeting, chain, {name: entries[name] for name in unknown})
        self._compared |= {n for n in found if 2 * len(found[n]) > entries[n].spec.shape[0]}
        return {**rows, **found}

    def _read_tip(self, number: int) -> Chain | None:
        try:
            return Chain(self.log, self.log.manifest(number), pinned=False)
        except CheckpointError as error:
            logger.warning("%s Publishing starts again from a base.", error)
            return None
