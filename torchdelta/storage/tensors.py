"""Tensors as the bytes of a safetensors file."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import torch

from torchdelta._compat import address_of, memory_of

PAGE_BYTES = 4096
DIRECT_BYTES = 1 << 20  # From here on, a write of its own costs less than a copy.

_MOST_DIMENSIONS, _MOST_ELEMENTS, _MOST_EMPTY_EXTENT = 32, 1 << 56, 1 << 24

DTYPE_CODES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.uint16: "U16",
    torch.uint32: "U32",
    torch.uint64: "U64",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
    torch.complex64: "C64",
}


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


DTYPES = {dtype_name(dtype): dtype for dtype in DTYPE_CODES}


class Spec(NamedTuple):
    """A tensor's type and shape."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Spec:
        return cls(tensor.dtype, tuple(tensor.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{dtype_name(self.dtype)} {list(self.shape)}"


def checked_spec(dtype: torch.dtype, shape: tuple[int, ...]) -> Spec:
    """For a stored shape. A file's size bounds that of a tensor, but not of an empty one."""
    most = _MOST_ELEMENTS if all(shape) else _MOST_EMPTY_EXTENT
    if len(shape) > _MOST_DIMENSIONS or math.prod(filter(None, shape)) > most:
        raise ValueError(f"no tensor may have the shape {list(shape)!s:.80}")
    return Spec(dtype, shape)


class Shard(NamedTuple):
    """The block of a larger tensor that starts at `corner`."""

    tensor: torch.Tensor
    corner: tuple[int, ...]

    @classmethod
    def whole(cls, tensor: torch.Tensor) -> Shard:
        return cls(tensor, (0,) * tensor.dim())


def intersect(
    corner: Sequence[int], shape: Sequence[int], other: Sequence[int], other_shape: Sequence[int]
) -> tuple[list[slice], list[slice]]:
    """Where what two blocks have in common lies in the first, and in the other."""
    ours, theirs = [], []
    for first, size, start, extent in zip(corner, shape, other, other_shape, strict=True):
        begin = max(first, start)
        end = max(begin, min(first + size, start + extent))
        ours.append(slice(begin - first, end - first))
        theirs.append(slice(begin - start, end - start))
    return ours, theirs


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether it is an ordinary tensor or parameter, with its values in strided memory."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if (not is_plain and torch.nn.parameter.is_lazy(tensor)) or tensor.layout is not torch.strided:
        return False
    is_special = tensor.is_meta or tensor.is_nested or tensor.is_quantized
    return not is_special and (is_plain or type(tensor.detach()) is torch.Tensor)


def is_storable(tensor: torch.Tensor) -> bool:
    """Whether a safetensors file can hold it as it is."""
    return is_dense(tensor) and tensor.dtype in DTYPE_CODES


def blank(spec: Spec, device: torch.device | str = "cpu") -> torch.Tensor:
    return torch.empty(spec.shape, dtype=spec.dtype, device=device)


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    """The tensor's bytes in row order: its own memory if it is contiguous and on the CPU."""
    return memory_of(tensor.cpu().resolve_conj().resolve_neg().contiguous())


def serialize(tensors: Mapping[str, torch.Tensor]) -> Iterator[bytes | memoryview]:
    """A safetensors file in parts. The library writes only to a local path or into a full copy.

    Its longest part begins at the same place in a page as it does in memory, so that a disk can
    take it from there with no copy.
    """
    specs = _widest_first({name: Spec.of(tensor) for name, tensor in tensors.items()})
    text, runs = _header(specs), list(_adjacent(tensors[name] for name in specs))
    if runs:
        longest = max(range(len(runs)), key=lambda index: runs[index][1])
        first, nbytes = runs[longest]
        before = 8 + len(text) + sum(size for _, size in runs[:longest])
        if nbytes >= DIRECT_BYTES and _is_in_row_order(first):
            text += b" " * ((address_of(first) - before) % PAGE_BYTES // 8 * 8)
    yield len(text).to_bytes(8, "little") + text
    for first, nbytes in runs:
        yield memory_of(first, nbytes) if _is_in_row_order(first) else raw_bytes(first)


def serialize_blocks(
    specs: Mapping[str, Spec], blocks: Callable[[str], Iterable[torch.Tensor]]
) -> Iterator[bytes | memoryview]:
    """The same for tensors that `blocks` gives a few rows at a time."""
    text = _header(specs := _widest_first(specs))
    yield len(text).to_bytes(8, "little") + text
    for name in specs:
        yield from map(raw_bytes, blocks(name))


def _widest_first(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """So that every tensor is aligned in a mapped file."""
    return dict(sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize))


def _header(specs: Mapping[str, Spec]) -> bytes:
    header, end = {}, 0
    for name, spec in specs.items():
        start, end = end, end + spec.nbytes
        code = DTYPE_CODES[spec.dtype]
        header[name] = {"dtype": code, "shape": spec.shape, "data_offsets": (start, end)}
    text = msgspec.json.encode(header)
    return text + b" " * (-len(text) % 8)


def _adjacent(tensors: Iterable[torch.Tensor]) -> Iterator[tuple[torch.Tensor, int]]:
    """Each run of tensors that follow each other in one storage, as its first and its size."""
    first, nbytes, end = None, 0, None
    for tensor in tensors:
        start = (tensor.untyped_storage(), address_of(tensor)) if _is_in_row_order(tensor) else None
        if start is None or start != end:
            if first is not None:
                yield first, nbytes
            first, nbytes = tensor, 0
        nbytes += tensor.nbytes
        end = start and (start[0], start[1] + tensor.nbytes)
    if first is not None:
        yield first, nbytes


def _is_in_row_order(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def laid_out_as(parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Files hold tensors in row order, and fused kernels take their parameter's for granted."""
    if not (is_dense(value) and is_dense(parameter)):
        return value
    if value.shape != parameter.shape or parameter.is_contiguous():
        return value
    return torch.empty_like(parameter, dtype=value.dtype, device=value.device).copy_(value)


def padded(stored: torch.Tensor, grown: torch.Tensor) -> torch.Tensor:
    """The stored rows, and after them the others of `grown`."""
    return torch.cat([stored.to(grown.device), grown.detach()[len(stored) :].to(stored.dtype)])
