"""Parsing JSON that nobody vouches for."""

from __future__ import annotations

import json
from typing import Any

import numpy as np

_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))


def parse(content: bytes, most_depth: int) -> Any:
    """Raises ValueError. The depth is found first, because the parser recurses."""
    structure = content.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    codes = np.frombuffer(structure, np.uint8)
    steps = _STEPS[codes[~np.logical_xor.accumulate(codes == ord('"'))]]
    if steps.cumsum(dtype=np.int32).max(initial=0) > most_depth:
        raise ValueError(f"it is nested more than {most_depth} deep")
    return json.loads(content.decode())
