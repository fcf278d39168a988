"""Sharding plans as JSON files, each named by its job and the hash of the planner's inputs."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import xxhash

from torchdelta.errors import PlanFileError, PlanMismatchError, TorchDeltaError, describe
from torchdelta.storage import json_text
from torchdelta.storage.directory import PathLike, StorageOptions
from torchdelta.storage.stores import open_directory

FORMAT = 1
MAX_BYTES = 64 * 2**20
MAX_DEPTH = 32

_JOB = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
_NAME = re.compile(rf"({_JOB.pattern})-[0-9a-f]{{16}}\.json", re.ASCII)
_FIELDS = {"format": int, "checksum": str, "job": str, "context": dict, "plan": object}
_MOST_LISTED = 8


@dataclass(frozen=True)
class StoredPlan:
    name: str
    job: str
    context: dict[str, Any]
    plan: Any


class PlanStore:
    """A directory of plans on any fsspec file system. Plans and contexts are plain JSON.

    No call is collective, and any thread or process may make one.
    """

    def __init__(self, path: PathLike, *, storage_options: StorageOptions = None) -> None:
        self._directory = open_directory(path, storage_options)
        self.path = path

    def name(self, job: str, context: Mapping[str, Any]) -> str:
        """`<job>-<hash of context>.json`, whether or not it is stored."""
        return _name(_checked_job(job), _plain_context(context))

    def save(self, job: str, plan: Any, context: Mapping[str, Any]) -> str:
        """Stores the plan atomically, over any for the same inputs, and returns its name."""
        if plan is None:
            raise TypeError("`plan` is None, which `load` returns for no plan. Give a JSON value.")
        job, context, plan = _checked_job(job), _plain_context(context), _plain(plan, "plan")
        head = {"format": FORMAT, "checksum": _checksum(job, context, plan), "job": job}
        content = _encode({**head, "context": context, "plan": plan}) + b"\n"
        if len(content) > MAX_BYTES:
            raise ValueError(
                f"the plan and its context take {len(content):,} bytes, and the limit is "
                f"{MAX_BYTES:,}. Store a digest in place of any bulky input."
            )
        name = _name(job, context)
        with self._using(f"write {self._directory.path(name)}"):
            self._directory.commit(name, content, replace=True)
        return name

    def load(self, job: str, context: Mapping[str, Any]) -> Any:
        """The plan for these inputs, or None if the job has no plans at all.

        Raises PlanMismatchError if it has them only for other inputs, and PlanFileError if the
        file for these is not sound.
        """
        context = _plain_context(context)
        name, names = _name(_checked_job(job), context), self.names(job)
        if name in names:
            return self.read(name).plan
        if names:
            raise PlanMismatchError(self._explain(job, context, names))
        return None

    def names(self, job: str | None = None) -> list[str]:
        """The sorted names of one job's plans, or of all. Opens none of them."""
        if job is not None:
            _checked_job(job)
        with self._using(f"list {self._directory.root}"):
            matches = map(_NAME.fullmatch, self._directory.names())
        return sorted(match[0] for match in matches if match and job in (None, match[1]))

    def read(self, name: str) -> StoredPlan:
        """One file by its name, checked. Raises PlanFileError."""
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a plan's name, which is <job>-<hash>.json.")
        path = self._directory.path(name)
        with self._using(f"read {path}"):
            try:
                stored = _parse(self._directory.read(name, MAX_BYTES), path)
            except ValueError as error:
                raise PlanFileError(
                    f"{path} is damaged: {error}. Delete it to plan again."
                ) from error
        if stored.name != name:
            raise PlanFileError(
                f"{path} was renamed: it holds the plan {stored.name}. "
                "Give it that name back, or delete it to plan again."
            )
        return stored

    @contextmanager
    def _using(self, purpose: str) -> Iterator[None]:
        try:
            yield
        except TorchDeltaError:
            raise
        except Exception as error:  # Each file system has types of its own.
            raise PlanFileError(
                f"cannot {purpose}: {describe(error)}. Check the name, and your access to it."
            ) from error

    def _explain(self, job: str, context: dict[str, Any], names: list[str]) -> str:
        compared, faults = [], []
        for name in names:
            try:
                compared.append((name, differences(self.read(name).context, context)))
            except PlanFileError as error:
                faults.append(str(error))
        lines = [f"job {job!r} has plans in {self._directory.root}, but none for these inputs."]
        if compared:
            name, changes = min(compared, key=lambda pair: len(pair[1]))
            lines.append(f"The nearest is {name} (stored -> now):")
            lines += [f"  {change}" for change in changes[:_MOST_LISTED]]
            if len(changes) > _MOST_LISTED:
                lines.append(f"  and {len(changes) - _MOST_LISTED:,} more")
        cure = "Put the inputs back, use another job name, or plan again with `replan=True`."
        return "\n".join([*lines, *faults[:_MOST_LISTED], cure])


def differences(old: Any, new: Any) -> list[str]:
    """A line such as `topology.world_size: 2 -> 4` for each difference of two JSON values."""
    return list(_differences(old, new, ""))


def _differences(old: Any, new: Any, path: str) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in sorted(old.keys() | new.keys()):
            # A key comes from a file, and must not send control codes to a terminal.
            label = key if key.isprintable() and key else json.dumps(key)
            below = f"{path}.{label}" if path else label
            yield from _differences(old.get(key, ...), new.get(key, ...), below)
        return
    # As text, because the hash tells 1 from 1.0 and from true, and `==` does not.
    texts = ["absent" if side is ... else json.dumps(side, sort_keys=True) for side in (old, new)]
    if texts[0] == texts[1]:
        return
    lists = isinstance(old, list) and isinstance(new, list)
    if lists and len(old) == len(new) and max(map(len, texts)) > 60:
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _differences(pair[0], pair[1], f"{path}[{index}]")
    else:
        shown = [text if len(text) <= 60 else f"{text[:28]} ... {text[-27:]}" for text in texts]
        yield f"{path or 'the whole'}: {shown[0]} -> {shown[1]}"


def _checked_job(job: str) -> str:
    if not isinstance(job, str):
        raise TypeError(f"`job` must be a string, not {job!r}.")
    if not _JOB.fullmatch(job):
        raise ValueError(
            f"{job!r} cannot be a job's name, which is part of a file's. Use 1 to 128 ASCII "
            "letters, digits, '_', '.' and '-', with no '.' or '-' first."
        )
    return job


def _plain_context(context: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(context, Mapping):
        raise TypeError(f"`context` must be a dict of inputs, not a {type(context).__name__}.")
    return dict(_plain(context, "context"))


def _plain(value: Any, path: str, depth: int = 1) -> Any:
    """The value as it will be read back. What JSON would silently alter is refused."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{path} is {value}, which JSON cannot hold. Give it as a string.")
    if value is None or isinstance(value, str | int | float):
        return value
    if depth >= MAX_DEPTH:
        raise ValueError(f"{path} is nested {MAX_DEPTH} deep, or holds itself. Flatten it.")
    if isinstance(value, list | tuple):
        return [_plain(item, f"{path}[{index}]", depth + 1) for index, item in enumerate(value)]
    if not isinstance(value, Mapping):
        raise TypeError(
            f"{path} is a {type(value).__name__}, which is not JSON. Use dicts, lists, strings "
            "and numbers; `torchdelta.torchrec.plan_to_json` converts a ShardingPlan."
        )
    if odd := [key for key in value if not isinstance(key, str)]:
        raise TypeError(f"{path} has the key {odd[0]!r}. JSON needs strings as keys.")
    return {key: _plain(item, f"{path}.{key}", depth + 1) for key, item in value.items()}


def _encode(value: Any, *, sort: bool = False) -> bytes:
    return json.dumps(value, sort_keys=sort, separators=(",", ":"), allow_nan=False).encode()


def _name(job: str, context: Mapping[str, Any]) -> str:
    return f"{job}-{hashlib.sha256(_encode(context, sort=True)).hexdigest()[:16]}.json"


def _checksum(job: str, context: Mapping[str, Any], plan: Any) -> str:
    # Unsorted, because the order of a plan's tables is part of the plan.
    return xxhash.xxh3_64_hexdigest(_encode([job, context, plan]))


def _parse(content: bytes, path: str) -> StoredPlan:
    """Raises ValueError on damage."""
    fields = json_text.parse(content, MAX_DEPTH)
    if not isinstance(fields, dict) or type(fields.get("format")) is not int:
        raise ValueError("it has no format version")
    if fields["format"] > FORMAT:
        raise PlanFileError(
            f"{path} has format {fields['format']}, and this release reads {FORMAT}. "
            "Upgrade torchdelta."
        )
    if (
        fields["format"] != FORMAT
        or fields.keys() != _FIELDS.keys()
        or not all(isinstance(fields[key], kind) for key, kind in _FIELDS.items())
        or not _JOB.fullmatch(fields["job"])
        or fields["plan"] is None
    ):
        raise ValueError("its fields are not those of a plan")
    job, context, plan = fields["job"], fields["context"], fields["plan"]
    if fields["checksum"] != _checksum(job, context, plan):
        raise ValueError("its checksum does not match")
    return StoredPlan(_name(job, context), job, context, plan)
