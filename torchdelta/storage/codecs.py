"""Smaller forms of table rows. Each row is encoded from its live value, so errors never add up."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch

from torchdelta.storage.tensors import Spec

Parts = Mapping[str, torch.Tensor]
"""Tensors with one row for each row encoded, by the suffix of their entry in a file."""

_TEN_BITS = -1 << 14  # Of a float32's significand.
_LEAST_STEP = torch.finfo(torch.float32).tiny


class Codec(ABC):
    @abstractmethod
    def layout(self, spec: Spec) -> dict[str, Spec]:
        """The parts that rows of this type and shape become."""

    @abstractmethod
    def encode(self, rows: torch.Tensor) -> Parts:
        """A value that the form cannot hold must give a part that is not finite."""

    @abstractmethod
    def decode(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor: ...


class Cast(Codec):
    """Another floating type, or with None, the rows as they are."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self._dtype = dtype

    def layout(self, spec: Spec) -> dict[str, Spec]:
        return {"": Spec(self._dtype or spec.dtype, spec.shape)}

    def encode(self, rows: torch.Tensor) -> Parts:
        return {"": rows.to(self._dtype or rows.dtype)}

    def decode(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        return parts[""].to(dtype)


class RowwiseInt8(Codec):
    """256 even levels over each row, with no value further from one than a 510th of its range.

    The levels are rounded as far as that allows. So a row that barely moves, as under weight
    decay, mostly keeps its bytes.
    """

    def layout(self, spec: Spec) -> dict[str, Spec]:
        return {
            "": Spec(torch.uint8, spec.shape),
            "#grid": Spec(torch.float32, (*spec.shape[:1], 2)),
        }

    def encode(self, rows: torch.Tensor) -> Parts:
        rows = rows.float()
        # Devices differ in whether -0.0 is below 0.0, and CUDA would multiply by 1 / 255.
        least, most = (end(dim=1, keepdim=True) + 0.0 for end in (rows.amin, rows.amax))
        step = (most - least) / rows.new_full((1,), 255)
        step = (step.view(torch.int32) & _TEN_BITS).view(torch.float32)
        is_flat, half = step < _LEAST_STEP, step / 2
        least = least.where(is_flat, (least / half).floor_().add_(1).mul_(half))
        codes = (rows - least).div_(step.where(step > 0, 1)).round_().clamp_(0, 255)
        return {"": codes.to(torch.uint8), "#grid": torch.cat([least, step], dim=1)}

    def decode(self, parts: Parts, dtype: torch.dtype) -> torch.Tensor:
        least, step = parts["#grid"].unbind(dim=1)
        return parts[""].float().mul_(step[:, None]).add_(least[:, None]).to(dtype)


LOSSLESS = Cast(None)

CODECS: dict[str, Codec] = {
    "float16": Cast(torch.float16),
    "bfloat16": Cast(torch.bfloat16),
    "int8": RowwiseInt8(),
}


def can_encode(spec: Spec) -> bool:
    return spec.dtype.is_floating_point and len(spec.shape) == 2 and spec.shape[1] > 0
