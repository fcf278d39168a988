"""Private names of torch that we lean on. `test/test_compat.py` tests what each assumes."""

from __future__ import annotations

import ctypes
import sys
from typing import Any

import torch
from torch.amp import GradScaler
from torch.autograd.function import BackwardCFunction

_C: Any = torch._C

# Other backends write through pointers that leave the flag standing.
_FLAGGED_DEVICES = ("cpu", "cuda")

lazy_clone = torch._lazy_clone

is_write_flag_set = _C._is_cow_tensor
"""Whether nothing has asked for write access to a tensor's storage since `set_write_flag`."""


def set_write_flag(tensor: torch.Tensor) -> bool:
    """Marks the storage copy-on-write, with no second owner, so nothing is ever copied or moved.

    Returns False for memory that torch did not allocate, such as shared or mapped memory.
    """
    try:
        lazy_clone(tensor.data)
    except RuntimeError:
        return False
    return True


def drop_write_flag(tensor: torch.Tensor) -> None:
    """Call it before several threads write. If two of them drop the flag at once, torch aborts."""
    if tensor.layout is torch.strided and is_write_flag_set(tensor):
        tensor.untyped_storage().data_ptr()


def prepare_write_flag(tensor: torch.Tensor) -> bool:
    """Call it before a storage's first `set_write_flag`. Returns whether to trust its flag."""
    storage = tensor.untyped_storage()
    if tensor.is_cpu and storage.resizable():
        # Torch corrupts a flagged storage that it resizes. After numpy() it refuses to instead.
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    return tensor.device.type in _FLAGGED_DEVICES


def tensors_on(storage: torch.UntypedStorage) -> int:
    """How many tensors use the storage, counting those inside numpy arrays."""
    return int(_C._storage_Use_Count(storage._cdata)) - 1  # One is `storage` itself.


def native_holders(tensor: Any) -> int:
    """How many C++ objects hold this very tensor, such as a DLPack capsule, DDP or a graph."""
    if not (tensor.requires_grad and tensor.is_leaf) or tensor.is_inference():
        return tensor._use_count() - 1
    with torch.inference_mode(False):
        # It comes and goes with the graphs, so it is kept alive for the count.
        _accumulator = torch.autograd.graph.get_gradient_edge(tensor)
        return tensor._use_count() - 2


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor. Unlike `numpy()`, this leaves the write flag alone."""
    if not tensor.numel():
        return memoryview(bytearray())
    storage, address = tensor.untyped_storage(), _C._data_address(tensor)
    start = tensor.storage_offset() * tensor.itemsize
    is_there = address and start + tensor.nbytes <= storage.nbytes()
    if not (is_there and tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(f"a {type(tensor).__name__} has no values in memory, in row order")
    memory: Any = _ADDRESS_SPACE.from_address(address + start)
    memory.owner = storage
    return memoryview(memory).cast("B")[: tensor.nbytes]


# One type for all sizes, because ctypes never frees the array types that it makes.
_ADDRESS_SPACE = ctypes.c_ubyte * (1 << 48)


def backward_id() -> int | None:
    """Names the backward pass that this thread is running, if any."""
    task = int(_C._current_graph_task_id())
    return None if task < 0 else task


def after_backward(callback: Any) -> None:
    """Has autograd call `callback` at the end of the backward pass that this thread is running."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def enclosing_function() -> Any:
    """The graph's node for the outermost `autograd.Function` whose forward we are inside, if any.

    Gradients are off there, as in a reentrant activation checkpoint, though a backward will follow.
    """
    if _C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
        return None
    found, frame = None, sys._getframe().f_back
    while frame is not None:
        code = frame.f_code
        if code.co_name == "forward" and code.co_argcount:
            context = frame.f_locals.get(code.co_varnames[0])
            if isinstance(context, BackwardCFunction) and context.next_functions:
                found = context
        frame = frame.f_back
    return found


def report_to_scaler(scaler: GradScaler, key: int, *, overflowed: bool) -> None:
    """Tells its next `update()` of gradients that no optimizer has, so that it can back off."""
    if scaler.is_enabled():
        found = scaler._per_optimizer_states[key]["found_inf_per_device"]
        found["cpu"] = found.get("cpu", 0) + torch.tensor(float(overflowed), device="cpu")
