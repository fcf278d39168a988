"""How each planned table is updated. Only its own ranks know, and a restore may need it on any."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import torch

from torchdelta.pipeline.meeting import Meeting
from torchdelta.storage import tagged
from torchdelta.storage.tensors import DTYPES, dtype_name


def share_rules(meeting: Meeting, own: Mapping[str, Any]) -> dict[str, Any]:
    """The rules of all ranks, by parameter. Their only tensors are single numbers."""

    def inline(tensor: torch.Tensor) -> str:
        return json.dumps([dtype_name(tensor.dtype), tensor.tolist()])

    def rebuild(text: str) -> torch.Tensor:
        dtype, values = json.loads(text)
        return torch.tensor(values, dtype=DTYPES[dtype], device="cpu")

    report = {key: tagged.encode(rule, inline, key) for key, rule in own.items()}
    merged = meeting.agree(report, lambda all: {k: v for each in all for k, v in each.items()})
    return {key: tagged.decode(rule, rebuild) for key, rule in merged.items()}
