"""Private names of torch that we lean on. `test/test_compat.py` tests what each assumes."""

from __future__ import annotations

import ctypes
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.amp import GradScaler
from torch.autograd.function import BackwardCFunction
from torch.utils.data import _DatasetKind
from torch.utils.data._utils.worker import _ResumeIteration

_C: Any = torch._C
_DIST: Any = torch.distributed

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
        lazy_clone(tensor.data if torch.is_grad_enabled() else tensor)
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


def lock_moves(storage: Any, lock: Any) -> None:
    """Has a move to shared memory, which frees the old, wait for those who hold `lock` to read."""
    owner = weakref.ref(storage)

    def locked(method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        with lock:
            return method(owner(), *args, **options)

    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        setattr(storage, name, functools.partial(locked, getattr(type(storage), name)))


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


def address_of(tensor: torch.Tensor) -> int:
    """As `data_ptr()`, but it leaves the write flag alone."""
    return int(_C._data_address(tensor) + tensor.storage_offset() * tensor.itemsize)


def memory_of(tensor: torch.Tensor, nbytes: int | None = None) -> memoryview:
    """The bytes of a contiguous CPU tensor, or so many of its storage from there on.

    Unlike `numpy()`, this leaves the write flag alone.
    """
    nbytes = tensor.nbytes if nbytes is None else nbytes
    if not nbytes:
        return memoryview(bytearray())
    storage, address = tensor.untyped_storage(), _C._data_address(tensor)
    start = tensor.storage_offset() * tensor.itemsize
    is_there = address and start + nbytes <= storage.nbytes()
    if not (is_there and tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(f"a {type(tensor).__name__} has no values in memory, in row order")
    memory: Any = _ADDRESS_SPACE.from_address(address + start)
    memory.owner = storage
    return memoryview(memory).cast("B")[:nbytes]


# One type for all sizes, because ctypes never frees the array types that it makes.
_ADDRESS_SPACE = ctypes.c_ubyte * (1 << 48)


def has_values(tensor: torch.Tensor) -> bool:
    """False for what stands in for a tensor under vmap, or while a model is traced."""
    return type(tensor) is torch.Tensor and not _C._functorch.is_functorch_wrapped_tensor(tensor)


def has_context(kind: str, index: int, current: int) -> bool:
    """Whether this process has opened that device. Only CUDA can tell of more than the current."""
    return bool(_C._cuda_hasPrimaryContext(index)) if kind == "cuda" else index == current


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


ResumeIteration = _ResumeIteration
"""What a DataLoader sends a persistent worker before a new pass, and gets back from it."""


def load_batch(loader: Any, indices: Any) -> Any:
    """What a map-style DataLoader makes of one item of its sampler, or of its batch sampler."""
    how = loader._auto_collation, loader.collate_fn, loader.drop_last
    return _DatasetKind.create_fetcher(loader._dataset_kind, loader.dataset, *how).fetch(indices)


def wrap_fetchers(dataset: Any, around: Callable[[Any, Callable[[], Any]], Any]) -> None:
    """In a loader's worker: has `around(fetcher, fetch)` make each batch, from the next pass on."""
    create = _DatasetKind.create_fetcher

    def create_wrapped(*arguments: Any) -> Any:
        fetcher = create(*arguments)
        if fetcher.dataset is dataset:
            fetch = fetcher.fetch
            fetcher.fetch = lambda indices: around(fetcher, functools.partial(fetch, indices))
        return fetcher

    _DatasetKind.create_fetcher = staticmethod(create_wrapped)  # type: ignore[method-assign]


def reduced_parameters(ddp: Any) -> tuple[list[torch.Tensor], list[bool]]:
    """Those that DDP reduces, as it numbers them, and whether each has a sparse gradient."""
    build = getattr(ddp, "_build_params_for_reducer", None) or ddp._build_parameters_for_reducer
    return build()


def next_buckets(ddp: Any) -> list[list[int]]:
    """Those that DDP has regrouped its parameters into, or is about to. Empty at first."""
    ddp.logger.set_runtime_stats_and_log()  # As its next forward would.
    logged = ddp._get_ddp_logging_data()
    if rebuilt := logged.get("rebuilt_per_bucket_param_indices"):
        return [list(map(int, bucket.split())) for bucket in rebuilt.split(",")]
    ready = logged.get("prev_iteration_grad_ready_order_indices", "").replace(",", " ").split()
    if not ready:
        return []
    parameters, is_sparse = reduced_parameters(ddp)
    order = list(dict.fromkeys([*map(int, ready), *range(len(parameters))]))
    config = getattr(ddp, "_bucket_config", None)
    first = config.first_bucket_bytes_cap if config else _DIST._DEFAULT_FIRST_BUCKET_BYTES
    arguments = [parameters[n] for n in order], [first, ddp.bucket_bytes_cap], is_sparse, order
    return _DIST._compute_bucket_assignment_by_size(*arguments)[0]


def can_renew_reducer(ddp: Any) -> bool:
    """Whether it has seen no step, and has nothing attached that a new reducer would lack."""
    logged = ddp._get_ddp_logging_data()
    has_native_hook = logged.get("comm_hook") and not ddp._comm_hooks
    is_special = ddp._use_python_reducer or ddp._delay_all_reduce_params or ddp.mixed_precision
    steps_itself = any(hasattr(each, "_in_backward_optimizers") for each in ddp._module_parameters)
    has_begun = vars(ddp).get("_static_graph_delay_allreduce_enqueued") or next_buckets(ddp)
    return not (has_native_hook or is_special or has_begun or (steps_itself and ddp._lazy_init_ran))


def renew_reducer(ddp: Any, buckets: list[list[int]]) -> None:
    """Builds its reducer again, with those buckets if any. It talks to no other rank."""
    parameters, is_sparse = reduced_parameters(ddp)
    names = ddp._build_debug_param_to_name_mapping(parameters)
    compute = _DIST._compute_bucket_assignment_by_size
    ddp.reducer._remove_autograd_hooks()
    try:
        if buckets:  # It takes no argument for them, and reverses what it computes.
            limits = [ddp.bucket_bytes_cap] * len(buckets)
            _DIST._compute_bucket_assignment_by_size = lambda *_: (buckets[::-1], limits)
        ddp._ddp_init_helper(parameters, is_sparse, names, ddp.static_graph)
    finally:
        _DIST._compute_bucket_assignment_by_size = compute
    if ddp.static_graph:
        ddp.reducer._set_static_graph()
        ddp.logger._set_static_graph()
    hooks, ddp._comm_hooks = ddp._comm_hooks, []
    for hook, state in hooks:
        ddp.register_comm_hook(state, hook)


def count_gradients_as_used(ddp: Any) -> None:
    """Has `find_unused_parameters` reduce the gradients that are there, as after `no_sync`."""
    for number in range(len(reduced_parameters(ddp)[0])):
        ddp.reducer._autograd_hook(number)
