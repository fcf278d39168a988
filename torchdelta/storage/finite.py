"""Telling whether a model has diverged: whether a parameter has a NaN or an infinity."""

from __future__ import annotations

from contextlib import suppress

import torch

from torchdelta.errors import Unusable
from torchdelta.storage.blocks import blocks_of, read_block
from torchdelta.storage.chain import Chain
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import Manifest, is_of_model


def is_finite(values: torch.Tensor) -> bool:
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    if not values.is_floating_point() or not values.numel():
        return True
    # The extremes show any NaN or infinity, and take no temporary of the tensor's size.
    extremes = torch.aminmax(values if values.itemsize > 1 else values.float())
    return bool(extremes.min.isfinite() and extremes.max.isfinite())


def has_finite_parameters(log: VersionLog, manifest: Manifest) -> bool:
    """Where the manifest does not say, this reads the model. One that is damaged counts as not."""
    if manifest.non_finite is not None:
        return not manifest.non_finite
    try:
        chain = Chain(log, manifest, wanted=is_of_model, pinned=False)
        blocks = ((name, *block) for name in chain.specs for block in blocks_of(chain, name))
        return all(is_finite(read_block(chain, *block)[1]) for block in blocks)
    except Unusable:
        return False


def newest_finite(log: VersionLog) -> Manifest | None:
    for number in log.newest_first():
        with suppress(Unusable):
            if has_finite_parameters(log, manifest := log.manifest(number)):
                return manifest
    return None
