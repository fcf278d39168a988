"""Writing a version behind training, and committing it once every rank's files are durable."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from torchdelta import interrupts
from torchdelta.coordination.coordinator import ChannelPeers, Peers
from torchdelta.coordination.transport import Channel
from torchdelta.devices import helper_thread
from torchdelta.errors import (
    CheckpointError,
    PeerFailedError,
    RankError,
    as_text,
    describe,
    name_ranks,
)
from torchdelta.snapshot.cleanup import Cleanup
from torchdelta.snapshot.rebase import Rebase
from torchdelta.snapshot.staging import Staged, WriteRequest
from torchdelta.storage import cover
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import File, Manifest, Part, TensorMetadata, count_rows
from torchdelta.storage.parallel import in_parallel, threads_to_copy


class RankResult(NamedTuple):
    """What a rank tells the leader of its write. The lists go by its own `tensors`."""

    trouble: str | None = None
    is_abandoned: bool = False  # Its trainer has had the cause, and has told the others.
    tensors: bytes = b""  # As MessagePack, so that the leader decodes those that are alike once.
    part: Part | None = None
    base_part: Part | None = None
    rows: Sequence[int] = ()
    measures: Sequence[int] = ()  # Of its blocks of each tensor, to check that they tile it.
    non_finite: Sequence[str] = ()


class Outcome(NamedTuple):
    """How a write ended, alike on all ranks."""

    trouble: str | None = None
    is_abandoned: bool = False
    is_orphan: bool = False  # The version that it built on is gone.
    may_exist: bool = False  # The commit itself failed, and may have landed all the same.
    is_rebased: bool = False
    non_finite: Sequence[str] = ()
    rows: int = 0
    nbytes: int = 0


Stage = Callable[[Peers], None]


@dataclass
class Write:
    """A version on its way to the writer. Its plan gives it a `manifest`, with no parts yet.

    `rebase` is the copy for a new base that is under way, or that this version `ends_rebase`.
    """

    step: int
    staged: Staged
    on_commit: Callable[[int, int, int], None]  # With the step, the rows and the bytes.
    manifest: Manifest | None = None
    rebase: Rebase | None = None
    ends_rebase: bool = False


class Writer:
    """Writes one version at a time, on a thread and a channel of its own.

    Each rank writes its files and then its manifest of them. In one exchange, the leader gets their
    names, commits the root, and tells all ranks the Outcome.
    """

    def __init__(self, log: VersionLog, token: str, keep: int | None, *, only_finite: bool) -> None:
        self.cleanup = Cleanup(log, token, keep)
        self._log, self._token, self._only_finite = log, token, only_finite
        self._thread: threading.Thread | None = None
        self._result: tuple[Outcome, BaseException | None] = Outcome(), None

    def submit(
        self, channel: Channel, write: Write, timeout: float, stage: Stage | None = None
    ) -> None:
        """Starts to write. With `stage`, its thread first calls that to plan and stage."""
        work = partial(
            self._run, ChannelPeers(channel, "a commit", write.step, timeout), write, stage
        )
        # Not a daemon: a program that ends without `wait()` still gets its last version.
        thread = helper_thread(work, "write")
        thread.start()
        self._thread = thread

    def wait(self, timeout: float) -> tuple[Outcome, BaseException | None] | None:
        """The outcome and any error to raise for it, or None if the write has not ended in time."""
        if self._thread and not interrupts.join(self._thread, timeout):
            return None
        result, self._result, self._thread = self._result, (Outcome(), None), None
        return result

    def _run(self, peers: ChannelPeers, write: Write, stage: Stage | None) -> None:
        group, files, cause, outcome = peers.group, list[File](), None, Outcome(may_exist=True)
        error: BaseException | None = None
        try:
            try:
                if stage:
                    stage(peers._replace(topic="a plan"))
                result = self._write(write, group.index, files)
            except RankError:
                raise
            except Exception as failure:
                cause, result = failure, RankResult(_sentence(failure), write.staged.is_abandoned)
            finally:
                write.staged.release()
            if write.manifest is None:  # The other ranks are still planning.
                with suppress(RankError):
                    peers.exchange(None, list, cause)
                raise CheckpointError(result.trouble) from cause
            commit = partial(self._commit, write.manifest, group.ranks)
            outcome = Outcome(*peers.exchange(result, commit))
            peers.channel.close(quietly=True)
            if outcome.trouble:
                raise CheckpointError(outcome.trouble) from cause
            write.on_commit(write.step, outcome.rows, outcome.nbytes)
        except BaseException as failure:
            error = CheckpointError(
                f"step {write.step:,} was not written to {self._log}: {failure} "
                "Its rows stay dirty, so the next version will have them."
            )
            error.__cause__ = failure.__cause__ or failure
            if isinstance(failure, PeerFailedError) and peers.channel.is_closed:  # A rank is lost.
                error = failure
        peers.channel.close()
        self._result, copying = (outcome, error), None if write.ends_rebase else write.rebase
        if write.manifest and copying:
            copying.after_write(write.manifest, None if error else files)
        if write.manifest and group.is_leader and not error:
            committed = replace(write.manifest, non_finite=frozenset(outcome.non_finite))
            self.cleanup.after(committed, copying.start if copying else None, peers.timeout / 2)

    def _write(self, write: Write, rank: int, files: list[File]) -> RankResult:
        manifest, staged = write.manifest, write.staged
        assert manifest is not None
        non_finite = set(manifest.non_finite or ())
        staged.gather.run()
        while (request := staged.next()) is not None:
            file, found = self._write_file(request, manifest, rank, staged)
            files.append(file)
            non_finite |= found
            del request  # It may be a view of a table that the next call releases.
        if staged.is_invalid:
            raise CheckpointError("training went on while the tables were still being written.")
        staged.release()
        part = self._log.write_part(manifest, manifest.id, rank, "manifest", files)
        based = write.rebase.write_base(manifest) if write.rebase and write.ends_rebase else None
        return result_of(manifest, (part, files), based, non_finite)

    def _write_file(
        self, request: WriteRequest, manifest: Manifest, rank: int, staged: Staged
    ) -> list[Any]:
        """The File, and the parameters of which it has a NaN or an infinity."""
        store = partial(request.write, self._log, manifest, rank, only_finite=self._only_finite)
        jobs = [store, set if self._only_finite else request.non_finite]
        # Unless training waits for this, it needs its core.
        threads = threads_to_copy(request.nbytes) if staged.is_streaming else 1
        return in_parallel(lambda job: job(), jobs, threads)

    def _commit(self, manifest: Manifest, ranks: Sequence[int], reports: list[Any]) -> Outcome:
        """Runs on the leader."""
        results = dict(zip(ranks, msgspec.convert(reports, list[RankResult]), strict=True))
        troubles = {rank: result.trouble for rank, result in results.items() if result.trouble}
        failure = Outcome(is_abandoned=any(result.is_abandoned for result in results.values()))
        try:
            if troubles:
                raise CheckpointError(f"on {name_ranks(troubles)}, {troubles[min(troubles)]}")
            self._check_shared(results)
            root = merge(manifest, list(results.values()))
            self._log.check_token(self._token)
            if root.parent and not self._log.has(root.parent[0]):
                failure = Outcome(is_orphan=True)
                raise CheckpointError("the version that it builds on was deleted.")
            if not (root.parent or root.base_parts) and len(root.whole) < len(root.tensors):
                raise CheckpointError("the copy of the tables that it builds on is incomplete.")
            failure = Outcome(may_exist=True)
            root = replace(root, root_bytes=self._log.commit(root))
        except Exception as error:
            # A request to a remote store may yet land. There, the next commit clears up.
            if self._log.directory.is_local:
                with suppress(Exception):  # The first error says more.
                    self._discard_unless_committed(*manifest.key)
            return failure._replace(trouble=_sentence(error))
        return Outcome(
            is_rebased=root.base_parts is not None,
            non_finite=list(root.non_finite or ()),
            rows=sum(root.rows_by_table().values()),
            nbytes=root.nbytes,
        )

    def _check_shared(self, results: dict[int, RankResult]) -> None:
        paths = {rank: result.part.path for rank, result in results.items() if result.part}
        there = self._log.has_files(paths.values()) if len(paths) > 1 else paths.values()
        if unseen := [rank for rank, path in paths.items() if path not in there]:
            raise CheckpointError(
                f"the files of {name_ranks(unseen)} are not there. Every rank must be given the "
                "same directory, on storage that they share."
            )

    def _discard_unless_committed(self, number: int, id: str) -> None:
        if not (self._log.has(number) and self._log.manifest(number).id == id):
            self._log.remove(number, [path for path in self._log.our_files(number) if id in path])


Listed = tuple[Part, Sequence[File]]
"""A rank's manifest, and the files that it lists."""


def result_of(
    manifest: Manifest, own: Listed, base: Listed | None, non_finite: set[str]
) -> RankResult:
    """The summary of what one rank has written, from which the leader builds the root."""
    rows, measures = count_rows(own[1]), cover.measures(own[1], manifest.whole)
    if base:
        measures |= cover.measures(base[1], manifest.tensors.keys() - manifest.whole)
    return RankResult(
        tensors=msgspec.msgpack.encode(manifest.tensors),
        part=own[0],
        base_part=base[0] if base else None,
        rows=[rows[name] for name in manifest.tensors],
        measures=[measures.get(name, 0) for name in manifest.tensors],
        non_finite=sorted(non_finite),
    )


def merge(manifest: Manifest, results: Sequence[RankResult]) -> Manifest:
    """The root of a version. Raises CheckpointError unless the ranks' blocks tile each tensor."""
    alike: dict[bytes, list[RankResult]] = {}
    for result in results:
        alike.setdefault(result.tensors, []).append(result)
    views = {text: msgspec.msgpack.decode(text, type=dict[str, TensorMetadata]) for text in alike}
    tensors: dict[str, TensorMetadata] = {}
    measures: dict[str, int] = {}
    for text, group in alike.items():
        rows = map(sum, zip(*(result.rows for result in group), strict=True))
        sums = map(sum, zip(*(result.measures for result in group), strict=True))
        for (name, tensor), count, measure in zip(views[text].items(), rows, sums, strict=True):
            earlier = tensors.get(name, tensor)
            tensors[name] = replace(
                earlier, whole=earlier.whole or tensor.whole, rows=earlier.rows + count
            )
            measures[name] = (measures.get(name, 0) + measure) % cover.PRIME
    non_finite = frozenset(name for result in results for name in result.non_finite)
    root = replace(manifest, tensors=tensors, non_finite=non_finite)
    untiled = {
        n for n in tensors.keys() - root.keyed if measures[n] != cover.measure_of(tensors[n].shape)
    }
    if odd := untiled & root.whole:
        raise CheckpointError(
            f"the ranks' shards of {min(odd)} overlap or leave a gap. Give FullSync the "
            "`group` that the model is sharded over."
        )
    others = {
        text: replace(root, tensors=view)
        for text, view in views.items()
        if list(view) != list(tensors)
    }

    def in_root(part: Part | None, result: RankResult) -> Part:
        assert part is not None
        if (own := others.get(result.tensors)) is None:
            return part
        bands = [(name, each[1:]) for each in part.extents for name in own.tensors_in([each])]
        return replace(part, extents=root.extents(bands))

    has_base = all(result.base_part for result in results) and not untiled
    return replace(
        root,
        parts=tuple(in_root(result.part, result) for result in results),
        base_parts=tuple(in_root(each.base_part, each) for each in results) if has_base else None,
    )


def _sentence(error: Exception) -> str:
    return as_text(error) if isinstance(error, CheckpointError) else f"{describe(error)}."
