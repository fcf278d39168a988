"""Finding the rows that changed by a hash of each, for writes that nobody announced."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from torchdelta.arrays import Ints, no_ints
from torchdelta.devices import devices_of

_BLOCK_BYTES = 512 << 10  # With its temporaries, a block stays in the CPU's cache.
_DEVICE_BLOCK_WORDS = 4 << 20  # Each takes three temporaries of 8 bytes.
_SCANNED_AT_ONCE = 1 << 18  # Rows, so that a scan needs no second set of hashes.
_WIDEST = 1 << 13  # Words of a row at a time, since each has a multiplier that is kept.
_ODD = 0x5851F42D4C957F2D
_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.int8}

Tensors = Mapping[Any, torch.Tensor]
"""A table's weight and optimizer state, each with one entry for each row."""

Convert = Callable[[Any, torch.Tensor], torch.Tensor]
"""From a tensor's key and some of its rows to the values that count, such as those after a cast."""


class RowHashes:
    """64 bits for each row of a table, over all of its tensors. They lie on the table's device.

    Args:
        blocks: The values to begin with, some rows at a time, in place of the tensors' own.
    """

    def __init__(
        self,
        tensors: Tensors,
        convert: Convert | None = None,
        blocks: Iterable[Tensors] | None = None,
    ) -> None:
        self._specs, self._convert = _specs(tensors), convert
        if blocks is None:
            self._hashes = _hash_rows(tensors, None, convert)
        else:
            hashes = [torch.from_numpy(no_ints()), *(_hash_rows(block, None) for block in blocks)]
            self._hashes = torch.cat(hashes).to(_device_of(tensors))

    def fits(self, tensors: Tensors) -> bool:
        """Whether these are the tensors that it has hashed, by name, type, shape and device."""
        return self._specs == _specs(tensors)

    @torch.inference_mode()
    def update(self, tensors: Tensors, ids: Ints) -> None:
        """Hashes those rows again."""
        for some in torch.from_numpy(ids).split(_SCANNED_AT_ONCE):
            rows = some.to(self._hashes.device)
            self._hashes.index_copy_(0, rows, _hash_rows(tensors, rows, self._convert))

    @torch.inference_mode()
    def scan(self, tensors: Tensors) -> Ints:
        """Hashes all rows again. Returns the ones that differ from what they were."""
        differing = [no_ints()]
        for start in range(0, len(self._hashes), _SCANNED_AT_ONCE):
            some = slice(start, start + _SCANNED_AT_ONCE)
            now = _hash_rows(
                {key: each[some] for key, each in tensors.items()}, None, self._convert
            )
            differing.append((now != self._hashes[some]).nonzero()[:, 0].cpu().numpy() + start)
            self._hashes[some] = now
        return np.concatenate(differing)


def hashes_in_parts(tensor: torch.Tensor, ids: Ints | None) -> Iterator[torch.Tensor]:
    """Of those rows, or of all."""
    if ids is None:
        return (_hash_rows({"": rows}, None) for rows in tensor.split(_SCANNED_AT_ONCE))
    parts = torch.from_numpy(ids).split(_SCANNED_AT_ONCE)
    return (_hash_rows({"": tensor}, some) for some in parts)


def _specs(tensors: Tensors) -> list[Any]:
    return [(key, tensor.dtype, tensor.shape, tensor.device) for key, tensor in tensors.items()]


def _device_of(tensors: Tensors) -> torch.device:
    """A ZCH table has its weight on a device, and its buffers on the host."""
    return next(iter(devices_of(tensors.values())), torch.device("cpu"))


@torch.no_grad()
def _hash_rows(
    tensors: Tensors, ids: torch.Tensor | None, convert: Convert | None = None
) -> torch.Tensor:
    count = len(next(iter(tensors.values())) if ids is None else ids)
    total = torch.zeros(count, dtype=torch.int64, device=_device_of(tensors))
    for seed, (key, tensor) in enumerate(tensors.items()):
        if not tensor.numel():
            continue
        word = next(size for size in _WORDS if tensor.nbytes // len(tensor) % size == 0)
        block_bytes = _BLOCK_BYTES if tensor.is_cpu else _DEVICE_BLOCK_WORDS * min(word, 4)
        step = max(1, block_bytes * len(tensor) // tensor.nbytes)
        rows = None if ids is None else ids.to(tensor.device)
        for start in range(0, count, step):
            some = slice(start, start + step)
            block = tensor[some] if rows is None else tensor.index_select(0, rows[some])
            block = convert(key, block) if convert else block
            total[some].add_(_hash_words(_as_words(block), seed).to(total.device))
    return total


def _as_words(block: torch.Tensor) -> torch.Tensor:
    """Each row's bits as integers, whatever its type, width and alignment."""
    flat = block.resolve_conj().contiguous().view(-1)
    raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8).view(len(block), -1)
    size = next(size for size in _WORDS if raw.shape[1] % size == 0)
    if raw.storage_offset() % size:
        raw = raw.clone()
    return raw.view(_WORDS[size])


def _hash_words(words: torch.Tensor, seed: int) -> torch.Tensor:
    first, *others = words.split(_WIDEST, dim=1) if words.shape[1] > _WIDEST else [words]
    hashes = _hash_block(first.long(), seed)
    for columns in others:
        hashes.mul_(_ODD).add_(_hash_block(columns.long(), seed))
    return hashes


def _hash_block(words: torch.Tensor, seed: int) -> torch.Tensor:
    # A product carries a change only upwards, so two flipped signs would cancel in a plain sum of
    # products. The shifts bring the high bits down, before and after it.
    mixed = (words >> 32).add_(words).mul_(_multipliers(words.shape[1], seed, words.device))
    return mixed.bitwise_xor_(mixed >> 32).sum(dim=1)


@functools.lru_cache(maxsize=256)
def _multipliers(width: int, seed: int, device: torch.device) -> torch.Tensor:
    draws = np.random.default_rng(seed).integers(-(2**63), 2**63, width, np.int64)
    return torch.from_numpy(draws | 1).to(device)
