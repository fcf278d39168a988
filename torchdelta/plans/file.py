"""One stored plan: its name, its bytes and their checks. docs/format.md describes them."""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Mapping
from typing import Annotated, Any

import msgspec
import numpy as np
import xxhash

from torchdelta.config import CONFIG
from torchdelta.errors import PlanFileError
from torchdelta.storage import json_text

FORMAT = 1
MAX_DEPTH = 32

_JOB = re.compile(r"\w[\w.-]{0,127}", re.ASCII)
NAME = re.compile(rf"({_JOB.pattern})-[0-9a-f]{{16}}\.json", re.ASCII)


class StoredPlan(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The fields of a plan's file. `context` has the planner's inputs, and `plan` is any JSON."""

    format: Annotated[int, msgspec.Meta(ge=FORMAT, le=FORMAT)]
    checksum: str
    job: Annotated[str, msgspec.Meta(pattern=rf"(?a)\A{_JOB.pattern}\Z")]
    context: dict[str, Any]
    plan: dict[str, Any] | list[Any] | str | int | float | bool

    @property
    def name(self) -> str:
        return name_for(self.job, self.context)


def encode(job: str, plan: Any, context: Mapping[str, Any]) -> tuple[str, bytes]:
    """The file's name and content."""
    if plan is None:
        raise TypeError("`plan` is None, which `load` returns for no plan. Give a JSON value.")
    job, context, plan = checked_job(job), plain_context(context), _plain(plan, "plan")
    stored = StoredPlan(FORMAT, _checksum(job, context, plan), job, context, plan)
    content = _as_json(msgspec.structs.asdict(stored)) + b"\n"
    if len(content) > CONFIG.plan_bytes:
        raise ValueError(
            f"the plan and its context take {len(content):,} bytes, and the limit is "
            f"{CONFIG.plan_bytes:,}. Store a digest in place of any bulky input."
        )
    return name_for(job, context), content


def parse(content: bytes, path: str) -> StoredPlan:
    """Raises ValueError on damage."""
    fields = json_text.parse(content, MAX_DEPTH)
    number = fields.get("format") if isinstance(fields, dict) else None
    if type(number) is int and number > FORMAT:
        raise PlanFileError(
            f"{path} has format {number}, and this release reads {FORMAT}. Upgrade torchdelta."
        )
    stored = msgspec.convert(fields, StoredPlan)
    if stored.checksum != _checksum(stored.job, stored.context, stored.plan):
        raise ValueError("its checksum does not match")
    return stored


def checked_job(job: str) -> str:
    if not isinstance(job, str):
        raise TypeError(f"`job` must be a string, not {job!r}.")
    if not _JOB.fullmatch(job):
        raise ValueError(
            f"{job!r} cannot be a job's name, which is part of a file's. Use 1 to 128 ASCII "
            "letters, digits, '_', '.' and '-', with no '.' or '-' first."
        )
    return job


def plain_context(context: Mapping[str, Any]) -> dict[str, Any]:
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
            "and numbers; `torchdelta.torchrec.plan` stores a ShardingPlan."
        )
    if odd := [key for key in value if not isinstance(key, str)]:
        raise TypeError(f"{path} has the key {odd[0]!r}. JSON needs strings as keys.")
    return {key: _plain(item, f"{path}.{key}", depth + 1) for key, item in value.items()}


def _as_json(value: Any, *, sort: bool = False) -> bytes:
    return json.dumps(value, sort_keys=sort, separators=(",", ":"), allow_nan=False).encode()


def name_for(job: str, context: Mapping[str, Any]) -> str:
    return f"{job}-{hashlib.sha256(_as_json(context, sort=True)).hexdigest()[:16]}.json"


def _checksum(job: str, context: Mapping[str, Any], plan: Any) -> str:
    # Unsorted, because the order of a plan's tables is part of the plan.
    return xxhash.xxh3_64_hexdigest(_as_json([job, context, plan]))
