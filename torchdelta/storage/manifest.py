"""A version's `manifest.json`. docs/format.md describes its fields."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import xxhash

from torchdelta.errors import Damaged, Misfit
from torchdelta.storage import json_text
from torchdelta.storage.codecs import CODECS, LOSSLESS, Codec, can_encode
from torchdelta.storage.tensors import DTYPES, Shard, Spec, checked_spec, dtype_name

FORMAT = 1
MAX_BYTES = 256 << 20
MAX_DEPTH = 16
MODEL = "model/"  # Begins the names of the model's tensors.

_SEAL = re.compile(rb'\{"checksum":"([0-9a-f]{16})",')
_INSIDE_LOG = re.compile(r"[0-9]{10}/\w[\w.-]{0,199}", re.ASCII)


def is_of_model(name: str) -> bool:
    return name.startswith(MODEL)


@dataclass(frozen=True)
class ChunkMetadata:
    """Part of a shared tensor: the block at `offset`, or the rows that the entry `ids` lists.

    So that a rank can pass over what is not its own, a shard's patch gives the `span` of its ids,
    and a keyed table's rows the `share` that wrote them: an index, of so many.
    """

    tensor: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    ids: str | None = None
    entry: str | None = None
    span: tuple[int, int] | None = None
    share: tuple[int, int] | None = None

    @property
    def key(self) -> str:
        """Its name in the file. Only a tensor's second piece there needs an `entry` of its own."""
        return self.entry or self.tensor

    def may_touch(self, shard: Shard) -> bool:
        """Whether it may have values for that block of its tensor."""
        ranges = [
            (first, first + size) for first, size in zip(self.offset, self.shape, strict=False)
        ]
        if self.ids:
            ranges[:1] = [(self.span[0], self.span[1] + 1) if self.span else (0, 1 << 63)]
        block = zip(ranges, shard.corner, shard.tensor.shape, strict=False)
        return all(begin < start + size and start < end for (begin, end), start, size in block)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> ChunkMetadata:
        place = _counts(data["offset"]), _counts(data["shape"])
        names = _maybe(data, "ids"), _maybe(data, "entry")
        return cls(_text(data["tensor"]), *place, *names, _pair(data, "span"), _pair(data, "share"))


@dataclass(frozen=True)
class File:
    """A safetensors file: pieces of shared tensors, or else the state of the rank `state_of`.

    An `inherited` file was written for an earlier version.
    """

    path: str
    nbytes: int
    checksum: str
    pieces: tuple[ChunkMetadata, ...] = ()
    state_of: int | None = None
    inherited: bool | None = None

    def to_json(self) -> dict[str, Any]:
        return _present({**vars(self), "pieces": [_present(vars(p)) for p in self.pieces]})

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> File:
        if not _INSIDE_LOG.fullmatch(data["path"]):
            raise ValueError(f"it names {data['path']!r:.200}, which is outside the log")
        pieces = tuple(map(ChunkMetadata.from_json, data["pieces"]))
        if len({piece.key for piece in pieces}) < len(pieces):
            raise ValueError(f"it has an entry of {data['path']} twice")
        nbytes, checksum = _count(data["nbytes"]), _text(data["checksum"])
        state_of = _count(data["state_of"]) if "state_of" in data else None
        inherited = True if data.get("inherited") else None
        return cls(data["path"], nbytes, checksum, pieces, state_of, inherited)


@dataclass(frozen=True)
class Manifest:
    """One version. Its `files` patch the tensors of `parent`, except for those in `whole`.

    A `foundation` can stand in for the parent, and makes the version a base. The parent is then
    only a short cut, for a reader that holds it already.
    """

    purpose: str
    run: str
    number: int
    id: str
    parent: tuple[int, str] | None
    step: int
    world_size: int
    created: float
    tensors: dict[str, Spec]
    whole: frozenset[str]
    files: tuple[File, ...] = ()
    foundation: tuple[File, ...] | None = None
    tables: dict[str, str] = field(default_factory=dict)  # By tensor, as `codecs` is.
    codecs: dict[str, str] = field(default_factory=dict)
    keyed: frozenset[str] = frozenset()  # Tensors whose rows go by raw id, and have no bound.
    non_finite: frozenset[str] | None = None  # Parameters with a NaN or infinity, if it is known.

    @property
    def key(self) -> tuple[int, str]:
        return self.number, self.id

    @property
    def kind(self) -> str:
        return "delta" if self.parent and self.foundation is None else "base"

    @property
    def all_files(self) -> tuple[File, ...]:
        """In the order in which they apply."""
        return (self.foundation or ()) + self.files

    @property
    def nbytes(self) -> int:
        own = sum(file.nbytes for file in self.all_files if not file.inherited)
        return own + len(self.to_bytes())

    def codec(self, tensor: str) -> Codec:
        return CODECS[self.codecs[tensor]] if tensor in self.codecs else LOSSLESS

    def stores_alike(self, other: Manifest, tensor: str) -> bool:
        ours, theirs = (
            (m.tensors.get(tensor), m.codecs.get(tensor), tensor in m.keyed) for m in (self, other)
        )
        return ours == theirs

    def rows_by_table(self) -> dict[str, int]:
        """How many rows this version changes, or has whole."""
        rows: Counter[str] = Counter()
        for piece in (piece for file in self.files for piece in file.pieces):
            rows[piece.tensor] += piece.shape[0] if piece.shape and not any(piece.offset[1:]) else 0
        counts = dict.fromkeys(self.tables.values(), 0)
        for tensor, table in self.tables.items():
            counts[table] = max(counts[table], rows[tensor])
        return counts

    def to_json(self) -> dict[str, Any]:
        fields = {"format": FORMAT, "kind": self.kind, **vars(self)}
        fields["tensors"] = {name: self._describe(name) for name in self.tensors}
        fields["files"] = [file.to_json() for file in self.files]
        if self.foundation is not None:
            fields["foundation"] = [file.to_json() for file in self.foundation]
        del fields["whole"], fields["tables"], fields["codecs"], fields["keyed"]
        if (non_finite := fields.pop("non_finite")) is not None:
            fields["non_finite"] = sorted(non_finite)
        return fields

    def to_bytes(self) -> bytes:
        rest = json.dumps(self.to_json(), separators=(",", ":")).encode()[1:]
        return b'{"checksum":"%s",%s' % (xxhash.xxh3_64_hexdigest(rest).encode(), rest)

    @classmethod
    def from_bytes(cls, content: bytes, where: str) -> Manifest:
        try:
            data, seal = json_text.parse(content, MAX_DEPTH), _SEAL.match(content)
            is_sealed = seal and seal[1].decode() == xxhash.xxh3_64_hexdigest(content[seal.end() :])
            if _count(data["format"]) > FORMAT:
                # Unsealed, the number itself may be the damage, and an older step may still do.
                raise (Misfit if is_sealed else Damaged)(
                    f"{where} has format {data['format']}, and this release reads up to {FORMAT}. "
                    f"Upgrade torchdelta{'' if is_sealed else ', or else that file is damaged'}."
                )
            if not is_sealed:
                raise ValueError("its checksum does not match")
            return cls.from_json(data)._checked()
        except (ValueError, TypeError, LookupError, AttributeError) as error:
            raise Damaged(f"{where} is damaged: {error}.") from error

    def _describe(self, name: str) -> dict[str, Any]:
        dtype, shape = self.tensors[name]
        always = {"dtype": dtype_name(dtype), "shape": shape, "whole": name in self.whole}
        always |= {"keyed": True} if name in self.keyed else {}
        return _present({**always, "table": self.tables.get(name), "codec": self.codecs.get(name)})

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Manifest:
        number, parent, tensors = _count(data["number"]), data["parent"], data["tensors"]
        if parent is not None and _count(parent[0]) >= number:
            raise ValueError("its parent is not older than it is")
        if type(data["created"]) is not float or not math.isfinite(data["created"]):
            raise ValueError("its time is not a number")
        foundation, non_finite = data["foundation"], data.get("non_finite")
        return cls(
            purpose=_text(data["purpose"]),
            run=_text(data["run"]),
            number=number,
            id=_text(data["id"]),
            parent=None if parent is None else (parent[0], _text(parent[1])),
            step=_count(data["step"]),
            world_size=_count(data["world_size"]),
            created=data["created"],
            tensors={
                _text(n): checked_spec(DTYPES[t["dtype"]], _counts(t["shape"]))
                for n, t in tensors.items()
            },
            whole=frozenset(name for name, tensor in tensors.items() if tensor["whole"]),
            keyed=frozenset(name for name, tensor in tensors.items() if tensor.get("keyed")),
            files=tuple(map(File.from_json, data["files"])),
            foundation=None if foundation is None else tuple(map(File.from_json, foundation)),
            tables={name: _text(t["table"]) for name, t in tensors.items() if "table" in t},
            codecs={name: _text(t["codec"]) for name, t in tensors.items() if "codec" in t},
            non_finite=None if non_finite is None else frozenset(map(_text, non_finite)),
        )

    def _checked(self) -> Manifest:
        for name, codec in self.codecs.items():
            if codec not in CODECS or not can_encode(self.tensors[name]):
                raise ValueError(f"{name} cannot be stored as {codec}")
        for name in self.keyed:
            if self.tensors[name].shape[:1] != (0,) or not can_encode(self.tensors[name]):
                raise ValueError(f"{name} cannot be keyed")
        if len({file.path for file in self.all_files}) < len(self.all_files):
            raise ValueError("it lists a file twice")
        for piece in (piece for file in self.all_files for piece in file.pieces):
            spec = self.tensors.get(piece.tensor)
            if spec is None or not len(piece.offset) == len(piece.shape) == len(spec.shape):
                raise ValueError(f"a piece of {piece.tensor!r} fits none of its tensors")
            checked_spec(spec.dtype, piece.shape)
        return self


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _text(value: Any) -> str:
    if type(value) is not str:
        raise ValueError(f"{value!r:.60} is not a name")
    value.encode()  # JSON can spell what is no text.
    return value


def _maybe(data: dict[str, Any], key: str) -> str | None:
    return _text(data[key]) if key in data else None


def _pair(data: dict[str, Any], key: str) -> tuple[int, int] | None:
    if key not in data:
        return None
    first, second = _counts(data[key])
    return first, second


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 63:
        raise ValueError(f"{value!r:.60} is not a count")
    return value


def _counts(values: Any) -> tuple[int, ...]:
    return tuple(map(_count, values))
