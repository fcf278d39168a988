"""Versions of a job that is too large to run here, in which every rank has a shard of each table.

All ranks' manifests are really written, and the root is really merged and committed. Only the
`stored` ranks have rows, which they stage and write as a trainer does.
"""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from torchdelta.coordination.rendezvous import Group
from torchdelta.snapshot.gather import Gather
from torchdelta.snapshot.own_state import OwnState
from torchdelta.snapshot.partition import SavePlan
from torchdelta.snapshot.staging import stage
from torchdelta.snapshot.state import TensorEntry
from torchdelta.snapshot.writer import RankResult, merge, result_of
from torchdelta.storage.buffers import StagingBuffer
from torchdelta.storage.chain import Chain
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import FORMAT, ChunkMetadata, File, Manifest, TensorMetadata
from torchdelta.storage.tensors import Shard, Spec

WIDTH, DIRTY_ROWS = 32, 10


class LargeVersion:
    """Version 1 is a base, and each later one a delta. `seconds` has the last time of each part."""

    def __init__(self, path: Path, ranks: int, tables: int, stored: Sequence[int]) -> None:
        self.log, self.ranks = VersionLog(path), ranks
        self.seconds: dict[str, float] = {}
        self.report_bytes = 0
        self._specs = {
            name: Spec(torch.float32, (ranks * (200 + 3 * table) + table, WIDTH))
            for table in range(tables)
            for name in (f"model/table{table}.weight", f"optimizer/table{table}.weight/sum")
        }
        self._live = {rank: self._shards(rank) for rank in stored}
        self._files: dict[int, list[File]] = defaultdict(list)

    def commit(self, number: int, *, as_base: bool = False) -> Manifest:
        """`as_base` also lists all earlier files, as a new base lists its copy and the deltas."""
        tensors = {
            name: TensorMetadata.of(spec, whole=number == 1, table=_table(name))
            for name, spec in self._specs.items()
        }
        parent = self.log.manifest(number - 1).key if number > 1 else None
        head = FORMAT, "checkpoint", "run", number, f"{number:016x}", parent, number, self.ranks
        manifest = Manifest(*head, time.time(), tensors)
        sent = [
            msgspec.msgpack.encode(self._write(manifest, n, as_base)) for n in range(self.ranks)
        ]
        self.report_bytes = sum(map(len, sent))
        with self._timed("commit"):
            results = msgspec.convert(list(map(msgspec.msgpack.decode, sent)), list[RankResult])
            self.log.commit(merge(manifest, results))
        return self.log.manifest(number)

    def assert_restores(self, rank: int) -> None:
        expected, shards = self._live[rank], {n: [s] for n, s in self._shards(rank).items()}
        with self._timed("restore"):
            chain = Chain(self.log, self.log.manifest(self.log.newest()), rank=rank, checked=False)
            chain.check(shards)
            chain.fill(shards, {})
        assert all(torch.equal(shards[name][0].tensor, expected[name].tensor) for name in shards)

    def _rows(self, name: str, rank: int) -> tuple[int, int]:
        rows = self._specs[name].shape[0]
        return rows * rank // self.ranks, rows * (rank + 1) // self.ranks

    def _shards(self, rank: int) -> dict[str, Shard]:
        ranges = {name: self._rows(name, rank) for name in self._specs}
        return {n: Shard(torch.rand(b - a, WIDTH), (a, 0)) for n, (a, b) in ranges.items()}

    def _write(self, manifest: Manifest, rank: int, as_base: bool) -> RankResult:
        files = self._staged(manifest, rank) if rank in self._live else self._listed(manifest, rank)
        with self._timed("a rank's manifest"):
            own = self.log.write_part(manifest, manifest.id, rank, "manifest", files), files
            base = None
            if as_base:
                earlier = [
                    replace(file, inherited=True) for file in self._files[rank] if file.chunks
                ]
                part = self.log.write_part(
                    manifest, manifest.id, rank, "base", earlier, is_base=True
                )
                base = part, earlier
            result = result_of(manifest, own, base, set())
        self._files[rank] += files
        return result

    def _staged(self, manifest: Manifest, rank: int) -> list[File]:
        entries, rows = {}, {}
        for name, shard in self._live[rank].items():
            spec, tables = self._specs[name], (_table(name),)
            entries[name] = TensorEntry(spec, (shard,), False, False, shard.tensor, tables)
            rows[name] = shard.corner[0] + manifest.number + np.arange(DIRTY_ROWS)
            shard.tensor[rows[name] - shard.corner[0]] += 1
        with self._timed("a rank's plan and staging"):
            group = Group(tuple(range(self.ranks)), rank)
            share = SavePlan(entries, rows, set(rows) - manifest.whole, group)
            staged = stage(share, OwnState({}, {}), Gather(StagingBuffer()), 0)
        return [
            r.write(self.log, manifest, rank, only_finite=False) for r in iter(staged.next, None)
        ]

    def _listed(self, manifest: Manifest, rank: int) -> list[File]:
        chunks = []
        for index, name in enumerate(self._specs):
            first, stop = self._rows(name, rank)
            patch = (0, 0), (DIRTY_ROWS, WIDTH), f"ids/{index // 2}", None, (first, stop - 1)
            block = (first, 0), (stop - first, WIDTH)
            chunks.append(ChunkMetadata(name, *(patch if manifest.parent else block)))
        stem = f"{manifest.number:010d}/{manifest.id}-rank{rank}"
        return [
            File(f"{stem}-rows0.safetensors", 10**7, "0" * 16, tuple(chunks)),
            File(f"{stem}-state.safetensors", 10**4, "0" * 16, state_of=rank),
        ]

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[name] = time.perf_counter() - began


def _table(name: str) -> str:
    return name.split("/")[1].removesuffix(".weight")
