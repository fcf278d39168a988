"""Tensors that a safetensors file cannot hold, as plain tensors and numbers, and back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from torchdelta.storage.tensors import is_dense

COMPRESSED = (torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)
_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_QUANTIZED = (torch.quint8, torch.qint8, torch.qint32)


def take_apart(tensor: Any) -> tuple[str, list[Any]] | None:
    """A tag of `BUILDERS` and its arguments, or None for a tensor that has no such form."""
    if nn.parameter.is_lazy(tensor):
        return "lazy", [isinstance(tensor, nn.Parameter), tensor.data.dtype]
    tensor = tensor.detach()
    if tensor.is_meta:
        return None
    if tensor.layout is torch.jagged:
        return "jagged", [tensor.values(), tensor.offsets(), tensor.lengths(), tensor._ragged_idx]
    if type(tensor) is not torch.Tensor:
        return None
    if tensor.is_nested:
        return "nested", [list(tensor.unbind()), tensor.dtype]
    if tensor.is_sparse:
        # Left uncoalesced: summing duplicates in another order would change the last bits.
        parts = tensor._indices(), tensor._values(), list(tensor.shape), tensor.is_coalesced()
        return "sparse", list(parts)
    if tensor.layout in COMPRESSED:
        by_row = tensor.layout in _BY_ROW
        ends = tensor.crow_indices() if by_row else tensor.ccol_indices()
        places = tensor.col_indices() if by_row else tensor.row_indices()
        return "compressed", [tensor.layout, ends, places, tensor.values(), list(tensor.shape)]
    if tensor.is_mkldnn:
        return "mkldnn", [tensor.to_dense()]
    if tensor.dtype in _QUANTIZED:
        return "quantized", [tensor.int_repr(), *_grid_of(tensor)]
    if is_dense(tensor):
        flat = tensor.resolve_conj().resolve_neg().reshape(-1)
        bits = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return "bits", [tensor.dtype, list(tensor.shape), bits]
    return None


def _grid_of(tensor: torch.Tensor) -> list[Any]:
    if tensor.qscheme() is torch.per_tensor_affine:
        return [tensor.q_scale(), tensor.q_zero_point(), None]
    scales, zeros = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return [scales, zeros, tensor.q_per_channel_axis()]


def _quantized(codes: torch.Tensor, scale: Any, zero: Any, axis: int | None) -> torch.Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(codes, scale, zero)
    if not (axis >= 0 and scale.shape == zero.shape == (codes.shape[axis],)):
        raise ValueError("a quantized tensor lacks a scale for each channel")
    return torch._make_per_channel_quantized_tensor(codes, scale, zero, axis)


def _jagged(values: torch.Tensor, offsets: Any, lengths: Any, dimension: int) -> torch.Tensor:
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths, jagged_dim=dimension)


def _lazy(is_parameter: bool, dtype: torch.dtype) -> torch.Tensor:
    kind: Any = nn.UninitializedParameter if is_parameter else nn.UninitializedBuffer
    return kind(requires_grad=False, dtype=dtype)


BUILDERS: dict[str, Callable[..., torch.Tensor]] = {
    "lazy": _lazy,
    "jagged": _jagged,
    "nested": lambda parts, dtype: torch.nested.nested_tensor(parts, dtype=dtype),
    "sparse": lambda ids, values, shape, is_coalesced: torch.sparse_coo_tensor(
        ids, values, shape, is_coalesced=is_coalesced, check_invariants=True
    ),
    "compressed": lambda layout, *parts: torch.sparse_compressed_tensor(
        *parts, layout=layout, check_invariants=True
    ),
    "mkldnn": lambda dense: dense.to_mkldnn(),
    "quantized": _quantized,
    "bits": lambda dtype, shape, bits: bits.view(dtype).view(shape),
}
