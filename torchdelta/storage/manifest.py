"""A version's `manifest.json`. docs/format.md describes its fields."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from typing import Any

import xxhash

from torchdelta.errors import CheckpointError, Misfit
from torchdelta.storage.tensors import DTYPES, Spec, dtype_name

FORMAT = 1

_SEAL = re.compile(rb'\{"checksum":"([0-9a-f]{16})",')
_INSIDE_LOG = re.compile(r"(\w[\w.-]*/)*\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Piece:
    """Part of a shared tensor: the block at `offset`, or the rows that the entry `ids` lists."""

    tensor: str
    offset: tuple[int, ...]
    shape: tuple[int, ...]
    ids: str | None = None


@dataclass(frozen=True)
class File:
    """A safetensors file: pieces of shared tensors, or else the state of the rank `state_of`."""

    path: str
    nbytes: int
    checksum: str
    pieces: tuple[Piece, ...] = ()
    state_of: int | None = None

    def to_json(self) -> dict[str, Any]:
        return _present({**vars(self), "pieces": [_present(vars(p)) for p in self.pieces]})

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> File:
        if not _INSIDE_LOG.fullmatch(data["path"]):
            raise ValueError(f"it names {data['path']!r}, which is outside the log")
        pieces = tuple(
            Piece(p["tensor"], _counts(p["offset"]), _counts(p["shape"]), p.get("ids"))
            for p in data["pieces"]
        )
        nbytes = _count(data["nbytes"])
        return cls(data["path"], nbytes, data["checksum"], pieces, data.get("state_of"))


@dataclass(frozen=True)
class Manifest:
    """One version. A delta patches the tensors of `parent`, except for those in `whole`."""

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
    files: tuple[File, ...]

    @property
    def kind(self) -> str:
        return "base" if self.parent is None else "delta"

    def to_bytes(self) -> bytes:
        tensors = {
            name: {"dtype": dtype_name(dtype), "shape": shape, "whole": name in self.whole}
            for name, (dtype, shape) in self.tensors.items()
        }
        fields = {"format": FORMAT, "kind": self.kind, **vars(self)}
        fields.update(tensors=tensors, files=[file.to_json() for file in self.files])
        del fields["whole"]
        rest = json.dumps(fields, separators=(",", ":")).encode()[1:]
        return b'{"checksum":"%s",%s' % (xxhash.xxh3_64_hexdigest(rest).encode(), rest)

    @classmethod
    def from_bytes(cls, content: bytes, where: str) -> Manifest:
        try:
            data = json.loads(content)
            if _count(data["format"]) > FORMAT:
                raise Misfit(
                    f"{where} has format {data['format']}, and this release reads up to {FORMAT}. "
                    "Upgrade torchdelta."
                )
            seal = _SEAL.match(content)
            if not seal or seal[1].decode() != xxhash.xxh3_64_hexdigest(content[seal.end() :]):
                raise ValueError("its checksum does not match")
            return cls._from_json(data)
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise CheckpointError(f"{where} is damaged: {error}.") from error

    @classmethod
    def _from_json(cls, data: dict[str, Any]) -> Manifest:
        number, parent, tensors = _count(data["number"]), data["parent"], data["tensors"]
        if parent is not None and _count(parent[0]) >= number:
            raise ValueError("its parent is not older than it is")
        return cls(
            purpose=data["purpose"],
            run=data["run"],
            number=number,
            id=data["id"],
            parent=None if parent is None else (parent[0], parent[1]),
            step=_count(data["step"]),
            world_size=_count(data["world_size"]),
            created=float(data["created"]),
            tensors={n: Spec(DTYPES[t["dtype"]], _counts(t["shape"])) for n, t in tensors.items()},
            whole=frozenset(name for name, tensor in tensors.items() if tensor["whole"]),
            files=tuple(map(File.from_json, data["files"])),
        )


def _present(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value is not None}


def _count(value: Any) -> int:
    if type(value) is not int or value < 0:
        raise ValueError(f"{value!r} is not a count")
    return value


def _counts(values: Any) -> tuple[int, ...]:
    return tuple(map(_count, values))
