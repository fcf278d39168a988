"""A version's manifests: a small root, and one for each rank. docs/format.md describes them."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Annotated, Any, TypeVar

import msgspec
import xxhash
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from torchdelta.errors import Damaged, Misfit
from torchdelta.storage.codecs import CODECS, LOSSLESS, Codec, can_encode
from torchdelta.storage.tensors import DTYPES, Shard, Spec, checked_spec, dtype_name

FORMAT = 2
MODEL = "model/"  # Begins the names of the model's tensors.
GRID = 1 << 20  # A band of a tensor's rows is measured in these parts of them all.

T = TypeVar("T")
Count = Annotated[int, Meta(ge=0, le=(1 << 63) - 1)]
Band = tuple[int, int]
Extent = tuple[Annotated[str, Meta(pattern=r"\A[0-9a-f]+\Z")], Count, Count]
"""Some tensors, as a mask in hex over the root's, and a band that has all of their rows meant."""

_CHECKSUM = re.compile(rb'\{"checksum":"([0-9a-f]{16})",')
_INSIDE_LOG = re.compile(r"[0-9]{10}/\w[\w.-]{0,199}", re.ASCII)


def is_of_model(name: str) -> bool:
    return name.startswith(MODEL)


class ChunkMetadata(Struct, frozen=True, omit_defaults=True):
    """Part of a shared tensor: the block at `offset`, or the rows that the entry `ids` lists.

    So that a rank can pass over what is not its own, a shard's patch gives a `span` that has its
    ids, and a keyed table's rows the `share` that wrote them: an index, of so many.
    """

    tensor: str
    offset: tuple[Count, ...]
    shape: tuple[Count, ...]
    ids: str | None = None
    entry: str | None = None
    span: tuple[Count, Count] | None = None
    share: tuple[Count, Count] | None = None

    @property
    def key(self) -> str:
        """Its name in the file. Only a tensor's second chunk there needs an `entry` of its own."""
        return self.entry or self.tensor

    @property
    def rows(self) -> tuple[int, int]:
        """The first row that it may have, and the one after the last."""
        if self.ids:
            return (self.span[0], self.span[1] + 1) if self.span else (0, 1 << 63)
        return (self.offset[0], self.offset[0] + self.shape[0]) if self.shape else (0, 1)

    def may_touch(self, shard: Shard) -> bool:
        """Whether it may have values for that block of its tensor."""
        columns = zip(self.offset[1:], self.shape[1:], strict=False)
        ranges = [self.rows, *((first, first + size) for first, size in columns)]
        block = zip(ranges, shard.corner, shard.tensor.shape, strict=False)
        return all(begin < start + size and start < end for (begin, end), start, size in block)


class _Stored(Struct, frozen=True, omit_defaults=True):
    path: str
    nbytes: Count
    checksum: str

    def __post_init__(self) -> None:
        if not _INSIDE_LOG.fullmatch(self.path):
            raise ValueError(f"it names {self.path!r:.200}, which is outside the log")


class File(_Stored, frozen=True):
    """A safetensors file: chunks of shared tensors, or else the state of the rank `state_of`.

    An `inherited` file was written for an earlier version.
    """

    chunks: tuple[ChunkMetadata, ...] = field(name="pieces", default=())
    state_of: Count | None = None
    inherited: bool = False


class Part(_Stored, frozen=True):
    """A rank's manifest, as the root names it, with enough to tell whether it is worth reading.

    `data_bytes` is the size of its files that are not inherited, and `patch_bytes` that of the rows
    and ids which it lays over whole copies, before any encoding. Format 1 has no such manifests,
    so its `files` are at hand, and are of all ranks.
    """

    rank: Count | None
    data_bytes: Count
    patch_bytes: Count
    extents: tuple[Extent, ...]
    files: tuple[File, ...] | None = None


class TensorMetadata(Struct, frozen=True, omit_defaults=True):
    """A tensor that the ranks have in common. The version's own files have `rows` of it."""

    dtype: str
    shape: tuple[Count, ...]
    whole: bool
    rows: Count = 0
    table: str | None = None
    codec: str | None = None
    keyed: bool = False  # Its rows go by raw id, and have no bound.

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise ValueError(f"{self.dtype!r:.60} is no type of a tensor")
        spec = checked_spec(DTYPES[self.dtype], self.shape)
        if self.codec is not None and not (self.codec in CODECS and can_encode(spec)):
            raise ValueError(f"{spec} cannot be stored as {self.codec!r:.60}")
        if self.keyed and not (self.shape[:1] == (0,) and can_encode(spec)):
            raise ValueError(f"{spec} cannot be keyed")

    @classmethod
    def of(cls, spec: Spec, **fields: Any) -> TensorMetadata:
        return cls(dtype_name(spec.dtype), spec.shape, **fields)

    def band(self, first: int, stop: int) -> Band:
        """The narrowest that has those rows."""
        return band(first, stop, self.shape[0]) if self.shape and self.shape[0] else (0, GRID)


class Manifest(Struct, frozen=True, omit_defaults=True, dict=True):
    """The root of one version. Its `parts` patch the tensors of `parent`, but for the whole ones.

    `base_parts` can stand in for the parent, and make the version a base. The parent is then only
    a short cut, for a reader that holds it already. `non_finite` has the parameters with a NaN or
    an infinity, if that is known. A `milestone` is kept whatever `keep` says. `highest_step` is
    that of all earlier versions. `root_bytes` is not stored: a reader fills it in.
    """

    format: Count
    purpose: str
    run: str
    number: Count
    id: str
    parent: tuple[Count, str] | None
    step: Count
    world_size: Count
    created: float
    tensors: dict[str, TensorMetadata]
    parts: tuple[Part, ...] = ()
    base_parts: tuple[Part, ...] | None = None
    non_finite: frozenset[str] | None = None
    milestone: bool = False
    highest_step: Count | None = None
    root_bytes: Count = 0

    def __post_init__(self) -> None:
        if self.parent and self.parent[0] >= self.number:
            raise ValueError("its parent is not older than it is")

    @property
    def key(self) -> tuple[int, str]:
        return self.number, self.id

    @property
    def kind(self) -> str:
        return "delta" if self.parent and self.base_parts is None else "base"

    @property
    def all_parts(self) -> tuple[Part, ...]:
        return (self.base_parts or ()) + self.parts

    @property
    def nbytes(self) -> int:
        return self.root_bytes + sum(part.nbytes + part.data_bytes for part in self.all_parts)

    @cached_property
    def specs(self) -> dict[str, Spec]:
        return {name: Spec(DTYPES[each.dtype], each.shape) for name, each in self.tensors.items()}

    @cached_property
    def whole(self) -> frozenset[str]:
        return frozenset(name for name, each in self.tensors.items() if each.whole)

    @cached_property
    def keyed(self) -> frozenset[str]:
        return frozenset(name for name, each in self.tensors.items() if each.keyed)

    def codec(self, tensor: str) -> Codec:
        name = self.tensors[tensor].codec
        return CODECS[name] if name else LOSSLESS

    def stores_alike(self, other: Manifest, tensor: str) -> bool:
        ours, theirs = self.tensors[tensor], other.tensors.get(tensor)
        if theirs is None or (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return False
        return (ours.codec, ours.keyed) == (theirs.codec, theirs.keyed)

    def rows_by_table(self) -> dict[str, int]:
        """How many rows this version changes, or has whole."""
        counts: dict[str, int] = {}
        for tensor in self.tensors.values():
            if tensor.table is not None:
                counts[tensor.table] = max(counts.get(tensor.table, 0), tensor.rows)
        return counts

    def extents(self, bands: Iterable[tuple[str, Band]]) -> tuple[Extent, ...]:
        """A short summary of bands of its tensors, which may claim too much but never too little.

        Tables that are sharded alike give a rank like bands of each, and those share an extent.
        """
        places = {name: place for place, name in enumerate(self.tensors)}
        by_width: dict[int, tuple[int, int, int]] = {}
        for name, (first, stop) in bands:
            width = (stop - first).bit_length()
            mask, least, most = by_width.get(width, (0, first, stop))
            by_width[width] = mask | 1 << places[name], min(least, first), max(most, stop)
        return tuple((f"{mask:x}", first, stop) for mask, first, stop in by_width.values())

    def tensors_in(self, extents: Iterable[Extent]) -> list[str]:
        masks = [int(mask, 16) for mask, *_ in extents]
        return [name for at, name in enumerate(self.tensors) if any(m >> at & 1 for m in masks)]

    def part_for(
        self,
        stored: tuple[str, int, str],
        rank: int | None,
        files: Sequence[File],
        *,
        is_base: bool,
    ) -> Part:
        """How the root names the manifest of those files, which is `stored` as a File would be."""
        bands, patch_bytes = [], 0
        for file in files:
            rows_by_ids = {}
            for chunk in file.chunks:
                tensor = self.tensors[chunk.tensor]
                bands.append((chunk.tensor, _band_of(chunk, tensor)))
                if chunk.ids and (file.inherited or not (is_base or tensor.whole)):
                    patch_bytes += math.prod(chunk.shape) * DTYPES[tensor.dtype].itemsize
                    rows_by_ids[chunk.ids] = sum(chunk.shape[:1])
            patch_bytes += 8 * sum(rows_by_ids.values())
        data_bytes = sum(file.nbytes for file in files if not file.inherited)
        return Part(*stored, rank, data_bytes, patch_bytes, self.extents(bands))

    def check_files(self, files: Sequence[File]) -> None:
        """Raises ValueError unless they can be files of this version."""
        if len({file.path for file in files}) < len(files):
            raise ValueError("it lists a file twice")
        for file in files:
            if len({chunk.key for chunk in file.chunks}) < len(file.chunks):
                raise ValueError(f"it has an entry of {file.path} twice")
            for chunk in file.chunks:
                spec = self.specs.get(chunk.tensor)
                if spec is None or not len(chunk.offset) == len(chunk.shape) == len(spec.shape):
                    raise ValueError(f"a chunk of {chunk.tensor!r} fits none of its tensors")
                checked_spec(spec.dtype, chunk.shape)


class FileList(Struct, frozen=True):
    """The content of a rank's manifest. A root of format 1 has the same, and any `foundation`."""

    files: tuple[File, ...]
    foundation: tuple[File, ...] | msgspec.UnsetType | None = msgspec.UNSET


class Compaction(Struct, frozen=True):
    """The record that makes the delta with this `id` a base, and leaves its root as it is."""

    format: Count
    id: str
    base_parts: tuple[Part, ...]


class Rollback(Struct, frozen=True):
    """Patches of those `tensors` that take any of the later `versions`, by id, back to one."""

    part: Part
    tensors: frozenset[str]
    versions: frozenset[str]


def band(first: int, stop: int, count: int) -> Band:
    """The narrowest that has those of so many rows, or shares."""
    return min(GRID, first * GRID // count), min(GRID, -(-stop * GRID // count))


def overlap(ours: Iterable[Extent], theirs: Iterable[Extent]) -> bool:
    return any(
        first < their_stop and their_first < stop and int(mask, 16) & int(their_mask, 16)
        for mask, first, stop in ours
        for their_mask, their_first, their_stop in theirs
    )


def count_rows(files: Iterable[File]) -> Counter[str]:
    """By tensor. Of a row that is in several shards, the first column's counts."""
    rows: Counter[str] = Counter()
    for chunk in (chunk for file in files for chunk in file.chunks):
        rows[chunk.tensor] += chunk.shape[0] if chunk.shape and not any(chunk.offset[1:]) else 0
    return rows


def encode(record: Struct) -> bytes:
    """As JSON that begins with the checksum of the rest."""
    rest = msgspec.json.encode(record)[1:]
    return b'{"checksum":"%s",%s' % (xxhash.xxh3_64_hexdigest(rest).encode(), rest)


def decode(content: bytes, kind: type[T], where: str) -> T:
    """The reverse. Raises Damaged, or Misfit for what a newer release wrote."""
    try:
        found = _CHECKSUM.match(content)
        is_intact = found and found[1].decode() == xxhash.xxh3_64_hexdigest(content[found.end() :])
        fields = msgspec.json.decode(content, type=dict[str, msgspec.Raw])
        if (number := msgspec.json.decode(fields["format"], type=Count)) > FORMAT:
            # With a wrong checksum, the number itself may be the damage, and an older step may do.
            raise (Misfit if is_intact else Damaged)(
                f"{where} has format {number}, and this release reads up to {FORMAT}. "
                f"Upgrade torchdelta{'' if is_intact else ', or else that file is damaged'}."
            )
        if not is_intact:
            raise ValueError("its checksum does not match")
        return msgspec.json.decode(content, type=kind)
    except (ValueError, KeyError, RecursionError) as error:
        raise Damaged(f"{where} is damaged: {error}.") from error


def read_root(content: bytes, path: str, where: str) -> Manifest:
    """A root of any format, as one of today's."""
    root = replace(decode(content, Manifest, where), root_bytes=len(content))
    if root.format == FORMAT:
        return root
    listed = decode(content, FileList, where)

    def inline(files: tuple[File, ...], *, is_base: bool) -> tuple[Part, ...]:
        return (replace(root.part_for((path, 0, ""), None, files, is_base=is_base), files=files),)

    try:
        root.check_files(listed.files + (listed.foundation or ()))
        has_base = isinstance(listed.foundation, tuple)
        base = inline(listed.foundation or (), is_base=True) if has_base else None
        rows = count_rows(listed.files)
        tensors = {name: replace(each, rows=rows[name]) for name, each in root.tensors.items()}
    except ValueError as error:
        raise Damaged(f"{where} is damaged: {error}.") from error
    parts = inline(listed.files, is_base=False)
    return replace(root, tensors=tensors, parts=parts, base_parts=base)


def _band_of(chunk: ChunkMetadata, tensor: TensorMetadata) -> Band:
    if tensor.keyed and chunk.share and chunk.share[1]:
        index, count = chunk.share
        return band(index, index + 1, count)
    return tensor.band(*chunk.rows)
