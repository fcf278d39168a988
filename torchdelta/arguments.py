"""Checks of the numbers and choices that users pass. Each returns the value in its plain form."""

from __future__ import annotations

import math
import os
import re
from datetime import date, timedelta
from numbers import Integral, Real
from typing import Any

import torch.distributed as dist

DataId = str | int | date | os.PathLike[str] | None

INT64_MAX = 2**63 - 1
# In lower case, since some file systems take "Best" for "best".
PIN_NAME = re.compile(r"(?![0-9]+\Z)[a-z0-9][a-z0-9._-]{0,63}")
_LONGEST_TIMEOUT = 1e8  # Three years. Sums of timeouts must fit a lock's clock, in nanoseconds.


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def whole_number(name: str, value: Any, low: int = 1, high: int | None = None) -> int:
    if not is_whole(value):
        raise TypeError(f"`{name}` must be a whole number, not {value!r}.")
    if value < low or (high is not None and value > high):
        allowed = f"{low:,} or more" if high is None else f"from {low:,} to {high:,}"
        raise ValueError(f"`{name}` must be {allowed}, not {value}.")
    return int(value)


def optional_step(step: Any, name: str = "step") -> int | str | None:
    """A number, or the name of a pin."""
    if isinstance(step, str):
        return pin_name(step)
    return None if step is None else whole_number(name, step, low=0)


def pin_name(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"A pin's name must be text, such as 'best', not {name!r}.")
    if not PIN_NAME.fullmatch(name):
        raise ValueError(
            f"{name!r:.80} is no step, and no name for a pin. A name has up to 64 of a to z, "
            "digits, '.', '_' and '-', begins with a letter or a digit, and is not all digits."
        )
    return name


def optional_data_id(name: Any) -> str | None:
    if name is not None and not (isinstance(name, str | date | os.PathLike) or is_whole(name)):
        raise TypeError(f"`data_id` must be text, a number, a date or a path, not {name!r}.")
    return None if name is None else str(name)


def optional_keep(keep: Any) -> int | None:
    if is_whole(keep) and keep < 1:
        raise ValueError(f"`keep` must be 1 or more, or None to keep all, not {keep}.")
    return None if keep is None else whole_number("keep", keep)


def optional_group(group: Any) -> dist.ProcessGroup | None:
    if group is None or isinstance(group, dist.ProcessGroup):
        return group
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("This rank is not in `group`. Build this on the group's ranks only.")
    raise TypeError(f"`group` must be a ProcessGroup, from `new_group`, not {group!r}.")


def magnitude(name: str, value: Any) -> float:
    if not is_number(value):
        raise TypeError(f"`{name}` must be a number, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"`{name}` must be finite and not negative, not {value}.")
    return float(value)


def timeout_seconds(name: str, value: Any) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else value
    if not is_number(seconds):
        raise TypeError(f"`{name}` must be a number of seconds or a timedelta, not {value!r}.")
    if not 0 < float(seconds) < math.inf:
        raise ValueError(f"`{name}` must be positive and finite, not {value!r}.")
    return min(float(seconds), _LONGEST_TIMEOUT)


def one_of(name: str, value: Any, *choices: Any) -> Any:
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value
