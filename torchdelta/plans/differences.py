"""What differs between two JSON values, for a person to read."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any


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
