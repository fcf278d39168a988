"""An accelerator for machines that have none. `install` changes the process for good.

Its tensors are plain ones of torch's spare backend, each over a twin in host memory on which the
operators run. It keeps those of CUDA's rules that matter here:

- Devices do not mix, `numpy()` raises, backward has its own thread, and there is its own RNG.
- `BLOCKED` lists each time that the host would have had to wait.
- A copy on the side stream, and whatever is given to `launch`, runs only once it is waited for.
- Division by a number is a product with its reciprocal.
- A `Graph` replays its operators unseen, and no thread may wait during its capture.
- The write flag falls when an operator writes, but not in a replay.
"""

import threading
import weakref
from collections import deque
from functools import partial

import torch
from torch.utils import _pytree, backend_registration

from torchdelta import _compat, devices, graphs

NAME = "standin"
BLOCKED = []
PINNED = weakref.WeakSet()  # Storages.
LIVE = weakref.WeakKeyDictionary()  # The bytes of each storage on the device.

aten = torch.ops.aten
_KEYS = {
    is_sparse: torch._C.DispatchKeySet(key)
    for is_sparse, key in [
        (False, torch._C.DispatchKey.CPU),
        (True, torch._C.DispatchKey.SparseCPU),
    ]
}
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "set_", "is_set_to"}
_SPARSE_PARTS = {"_indices", "_values", "indices", "values", "_nnz", "sparse_dim", "dense_dim"}
_SPARSE_PARTS |= {"is_coalesced", "_coalesced_", "_sparse_coo_tensor_with_dims_and_tensors"}
_SPARSE_PARTS |= {"_sparse_coo_tensor_with_dims"}
_SIZED_BY_VALUES = {"_local_scalar_dense", "nonzero", "_unique2", "equal", "masked_select"}

_GENERATOR = torch.Generator()
_LIBRARIES, _QUEUE, _QUEUE_LOCK = [], deque(), threading.RLock()
_capture = None


def install():
    """Returns the device."""
    if not _LIBRARIES:
        backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
        _LIBRARIES.extend(torch.library.Library(name, "IMPL") for name in ("_", "aten"))
        for key in ("PrivateUse1", "SparsePrivateUse1"):
            _LIBRARIES[0].fallback(_dispatch, key)
        # Torch has kernels of its own for these, which take any tensor for a strided one.
        for name in _WITH_SPARSE_KERNELS.split():
            packet, _, overload = name.partition(".")
            op = getattr(getattr(aten, packet), overload or "default")
            _LIBRARIES[1].impl(op, partial(_dispatch, op), "SparsePrivateUse1")
        _patch_torch()
        _patch_write_flag()
        devices.KINDS[NAME] = LateStreams
        graphs.follow(Graph)
    return torch.device(NAME, 0)


_WITH_SPARSE_KERNELS = """
    add.Tensor add_.Tensor sub.Tensor mul.Tensor mul_.Tensor div.Tensor div_.Tensor neg sqrt_ zero_
    pow.Tensor_Scalar clone copy_ indices values is_coalesced _coalesced_ sparse_dim dense_dim
"""


def launch(work):
    """Queues it as a kernel on a stream of the program's. Returns its event."""
    with _QUEUE_LOCK:
        _QUEUE.append(event := _Event(work))
    return event


def twin(tensor):
    """The tensor's memory, seen from the host with no wait."""
    if tensor.is_cpu:
        return tensor
    if tensor.is_sparse:
        return _rebuilt(tensor, twin)
    place = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().twin, *place)


class LateStreams(devices.Streams):
    def pinned(self, nbytes):
        PINNED.add((memory := super().pinned(nbytes)).untyped_storage())
        return memory

    def copy(self, target, source):
        """Until it has run, the target has garbage. So it has after, if its source was freed."""
        into, values = (_compat.memory_of(twin(each)) for each in (target, source))
        into[:], kept = b"\xff" * len(into), weakref.ref(source.untyped_storage())

        def run():
            if kept() is not None:
                into[:] = values

        host, event = target if target.is_cpu else source, launch(run)
        if host.untyped_storage() not in PINNED:
            event.synchronize()
        return event

    def wait(self, event):
        _CURRENT_STREAM.append(event)

    def synchronize(self, *, all_streams):
        _block("synchronize")
        _catch_up()
        for event in list(_QUEUE) if all_streams else ():
            event.run()


class _Event:
    def __init__(self, work):
        self._work = work

    def synchronize(self):
        _block("event")
        self.run()

    def run(self):
        with _QUEUE_LOCK:
            while self._work:
                first = _QUEUE.popleft()
                work, first._work = first._work, None
                work()


_CURRENT_STREAM = deque()


def _catch_up():
    with _QUEUE_LOCK:
        while _CURRENT_STREAM:
            _CURRENT_STREAM.popleft().run()


class Graph:
    """Its capture runs the operators, to learn their shapes, and then takes their writes back."""

    def capture_begin(self):
        global _capture
        _capture, self.calls, self.overwritten, self.error = self, [], [], None

    def capture_end(self):
        global _capture
        _capture = None
        with torch.no_grad():
            for tensor, earlier in reversed(self.overwritten):
                tensor.copy_(earlier)
        if self.error:
            raise self.error

    def replay(self):
        for op, args, options, results in self.calls:
            fresh = _pytree.tree_leaves(op(*args, **options))
            for result, new in zip(_pytree.tree_leaves(results), fresh, strict=True):
                if torch.is_tensor(result):
                    result.copy_(new)


class _Module(backend_registration._DummyBackendModule):
    def manual_seed_all(self, seed):
        _GENERATOR.manual_seed(seed + 1)

    def get_rng_state(self, device=None):
        return _GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        _GENERATOR.set_state(state)


def _block(why):
    BLOCKED.append((threading.current_thread().name, why))
    if _capture:
        _capture.error = RuntimeError(f"the host waited during a capture: {BLOCKED[-1]}")
        raise _capture.error


def _rebuilt(sparse, move):
    parts = move(sparse._indices()), move(sparse._values()), sparse.shape
    return torch.sparse_coo_tensor(
        *parts, is_coalesced=sparse.is_coalesced(), check_invariants=False
    )


def _adopt(host, tensor=None):
    """A tensor on the device over that memory, or `tensor` moved there."""
    if host.is_sparse:
        return _rebuilt(host, _adopt)
    memory = host.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    storage.twin, LIVE[storage] = memory, memory.nbytes()
    tensor = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    place = host.storage_offset(), host.shape, host.stride()
    return aten.set_.source_Storage_storage_offset.redispatch(_KEYS[False], tensor, storage, *place)


def _dispatch(op, *args, **options):
    name = op._opname
    if name in _VIEWS or name in _SPARSE_PARTS:
        return op.redispatch(_KEYS[name in _SPARSE_PARTS], *args, **options)
    _catch_up()
    if name.startswith("_copy_from"):
        op, name, args = aten.copy_.default, "copy_", (args[1], args[0])
    given = {id(t): t for t in _pytree.tree_leaves((args, options)) if torch.is_tensor(t)}
    _check_devices(name, args, list(given.values()))
    twins = {key: twin(tensor) for key, tensor in given.items()}

    def on_host(value):
        return (
            torch.device("cpu") if isinstance(value, torch.device) else twins.get(id(value), value)
        )

    written = _written(op, args, options)
    if _capture:
        _capture.overwritten += [(twins[id(t)], twins[id(t)].clone()) for t in written]
    args, options = _pytree.tree_map(on_host, (args, options))
    if name in ("div", "div_") and not options and _is_number(args[1], given.values()):
        op, args = getattr(aten, name.replace("div", "mul")).Tensor, (args[0], 1 / float(args[1]))
    results = _call(op, args, options)
    if _capture:
        _capture.calls.append((op, args, options, results))
    for tensor in written:
        _take_over(tensor, twins[id(tensor)])
    originals = {id(twins[key]): tensor for key, tensor in given.items()}

    def on_device(host):
        return originals[id(host)] if id(host) in originals else _adopt(host)

    return _pytree.tree_map_only(torch.Tensor, on_device, results)


def _is_number(divisor, tensors):
    return not torch.is_tensor(divisor) or any(divisor is t and not t.dim() for t in tensors)


def _check_devices(name, args, tensors):
    on_host = [tensor for tensor in tensors if tensor.is_cpu]
    if name in _SIZED_BY_VALUES or (name.startswith("copy") and on_host):
        _block("to device" if on_host and not args[0].is_cpu else "to host")
    elif any(t.dim() for t in on_host) and name not in ("index", "index_put_", "_index_put_impl_"):
        raise RuntimeError(f"{name} expected all tensors to be on the same device")


def _written(op, args, options):
    named = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | options
    mutable = (
        each for each in op._schema.arguments if each.alias_info and each.alias_info.is_write
    )
    found = _pytree.tree_leaves([named.get(each.name) for each in mutable])
    return [each for each in found if torch.is_tensor(each) and not each.is_cpu]


def _call(op, args, options):
    if op._opname.startswith("bitwise") and isinstance(args[-1], int):  # Torch has unwrapped it.
        args = (*args[:-1], torch.tensor(args[-1]))
    if torch.Tag.nondeterministic_seeded not in op.tags or options.get("generator"):
        return op(*args, **options)
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(_GENERATOR.get_state())
        results = op(*args, **options)
        _GENERATOR.set_state(torch.get_rng_state())
    return results


def _take_over(tensor, host):
    """After an operator has written to its twin, and may have given that other memory."""
    if tensor.is_sparse:
        with torch.autograd._unsafe_preserve_version_counter(tensor):
            tensor.data = _adopt(host)
    elif (tensor.shape, tensor.data_ptr()) != (host.shape, host.data_ptr()):
        _adopt(host, tensor)
    else:
        tensor.untyped_storage().is_flagged = False


def _patch_torch():
    deepcopy = torch.Tensor.__deepcopy__

    def clone(tensor, memo):  # Torch's own would ask for an allocator.
        if tensor.device.type != NAME:
            return deepcopy(tensor, memo)
        if id(tensor) not in memo:
            memo[id(tensor)] = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return memo[id(tensor)]

    torch.Tensor.__deepcopy__ = clone


def _patch_write_flag():
    is_set, set_flag = _compat.is_write_flag_set, _compat.set_write_flag

    def set_ours(tensor):
        tensor.untyped_storage().is_flagged = True
        return True

    _compat._FLAGGED_DEVICES += (NAME,)
    _compat.set_write_flag = lambda t: set_flag(t) if t.is_cpu else set_ours(t)
    _compat.is_write_flag_set = lambda t: (
        is_set(t) if t.is_cpu else getattr(t.untyped_storage(), "is_flagged", False)
    )
