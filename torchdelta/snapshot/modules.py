"""State that a model's modules shape or load by themselves: lazy, resized, or with a loader."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from torchdelta.errors import CheckpointError
from torchdelta.storage.tensors import Spec, blank, is_dense
from torchdelta.tables.registry import plain_name
from torchdelta.tables.torch_nn import is_torch_table

EXTRA_STATE = "_extra_state"
_TABLE_LIBRARIES = ("torchdelta", "torchrec", "fbgemm_gpu")  # Their adapters know how they load.


class Modules:
    """A model's modules, by the keys of its plain state dict."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._paths: dict[str, list[nn.Module]] = {}  # A wrapper has the name of what it wraps.
        self._wrapped_names: dict[str, str] = {}
        for name, module in model.named_modules(remove_duplicate=False):
            self._paths.setdefault(plain := plain_name(model, name), []).append(module)
            self._wrapped_names[plain] = name

    def __iter__(self) -> Iterator[nn.Module]:
        return (module for modules in self._paths.values() for module in modules)

    def owner(self, key: str) -> tuple[nn.Module | None, str]:
        """The module that has that key, and its own name for it."""
        prefix, _, name = key.rpartition(".")
        return self._paths[prefix][-1] if prefix in self._paths else None, name

    def wrapped_key(self, key: str) -> str:
        """As the model's own state dict would have it."""
        prefix, _, name = key.rpartition(".")
        return f"{self._wrapped_names.get(prefix, prefix)}.{name}".lstrip(".")

    def loaders(self, key: str) -> list[nn.Module]:
        """The modules from the model down to that key that have loading code of their own."""
        parts = key.split(".")
        path = (self._paths.get(".".join(parts[:depth]), ()) for depth in range(len(parts)))
        return [module for modules in path for module in modules if _has_loader(module)]

    def users_loaders(self) -> list[nn.Module]:
        """Those whose loading code is not a library's, and so may refuse, or write anywhere."""
        return [
            module
            for module in self
            if _has_loader(module)
            and not _is_of(module, *_TABLE_LIBRARIES)
            and (_has_load_hooks(module) or not _is_of(module, "torch"))
        ]

    def refuse_unloadable(self, keys: Iterable[str]) -> None:
        """Raises CheckpointError if the model could not load one of its own keys back."""
        for key in keys:
            module, name = self.owner(key)
            parameter = None if module is None else module._parameters.get(name)
            if parameter is not None and _overlaps(parameter):
                cause, cure = "is an expanded view, which cannot be written", "Clone it"
            elif self.loaders(key) or _loads_by_default(module, name):
                continue
            elif name == EXTRA_STATE:
                cause, cure = "comes from `get_extra_state`", "Give its module `set_extra_state`"
            else:
                cause, cure = "is no parameter or buffer", "Give its module a hook that loads it"
            raise CheckpointError(f"{key} could not be restored, since it {cause}. {cure}.")


class BuiltBuffers:
    """The shapes that a model's buffers and tables had at first, as one that is built anew has.

    So one that training has resized can be told from one of another model.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._built = self._specs()

    def resized(self) -> list[str]:
        """The keys of those that have another shape or type by now, or have come or gone."""
        now = self._specs()
        return sorted({key for key, _ in now.items() ^ self._built.items()})

    def _specs(self) -> dict[str, Spec | None]:
        return {
            plain_name(self._model, f"{prefix}.{name}".lstrip(".")): spec_of(buffer)
            for prefix, module in self._model.named_modules(remove_duplicate=False)
            for name, buffer in _resizable(module).items()
            if buffer is not None and name not in module._non_persistent_buffers_set
        }


def _resizable(module: nn.Module) -> Mapping[str, torch.Tensor | None]:
    weight = {"weight": module._parameters["weight"]} if is_torch_table(module) else {}
    return {**module._buffers, **weight}


def spec_of(tensor: torch.Tensor) -> Spec | None:
    """None for a tensor that has no one shape."""
    return None if is_lazy(tensor) or tensor.is_nested else Spec.of(tensor)


@torch.no_grad()
def reshape(
    modules: Modules,
    unlike: Mapping[str, Any],
    resized: set[str],
    by_rows: set[str],
    load: Callable[[Mapping[str, Any]], None],
    undo: ExitStack,
) -> None:
    """Gives the model's tensors their stored shapes, where a load of torch's would or training did.

    Args:
        unlike: The stored value for each key that does not fit, or None if there is none. A
            parameter's is a meta tensor, and its values are left for later.
        resized: The keys of the buffers that training has resized.
        by_rows: Those of the tensors that are to get the stored number of rows.
        load: Calls `load_state_dict` with the live state, and those values in place of its own.
        undo: Gets what puts the model back as it was.
    """
    for module in modules:
        undo.callback(_roll_back, module, _attributes(module))
    for_loaders: dict[str, Any] = {}
    for key, stored in unlike.items():
        module, name = modules.owner(key)  # type: ignore[assignment]
        live: Any = getattr(module, name, None)
        if key in by_rows and isinstance(live, nn.Parameter):
            undo.callback(_become, live, type(live), live.data)
            live.grad, live.data = None, live.data.new_empty(stored.shape)
            if is_torch_table(module):
                module.num_embeddings = len(stored)  # type: ignore[assignment]
            elif isinstance(module, nn.Linear):
                module.out_features = len(stored)
            continue
        if torch.is_tensor(stored) and not is_lazy(stored) and stored.is_meta:
            stored = blank(Spec.of(stored))
        if is_lazy(live) and torch.is_tensor(stored) and not is_lazy(stored):
            undo.callback(_become, live, type(live), live.data)
            live.materialize(stored.shape, dtype=stored.dtype)
        elif (
            (key in resized or key in by_rows)
            and module is not None
            and not isinstance(live, nn.Parameter)
        ):
            replace_buffer(modules, key, stored)
        elif any(not _is_of(loader, *_TABLE_LIBRARIES) for loader in modules.loaders(key)):
            if isinstance(live, torch.Tensor) and is_dense(live):
                undo.callback(_become, live, type(live), live.data)
                live.data = live.data.clone()  # For the loader to resize or overwrite.
            for_loaders |= {} if stored is None else {key: stored}
    if for_loaders:
        with suppress(Exception):  # What still does not fit is named by the caller.
            load(for_loaders)


def replace_buffer(modules: Modules, key: str, value: torch.Tensor | None) -> None:
    module, name = modules.owner(key)
    assert module is not None
    if value is not None:
        nearby = (module._buffers.get(name), *module.parameters(), *modules.model.parameters())
        value = value.to(next((each.device for each in nearby if each is not None), "cpu"))
    module._buffers[name] = value


def can_copy_into(tensor: torch.Tensor) -> bool:
    is_frozen = tensor.is_inference() and not torch.is_inference_mode_enabled()
    return not (is_frozen or tensor.is_nested or tensor.is_quantized or _overlaps(tensor))


def _overlaps(tensor: torch.Tensor) -> bool:
    if not is_dense(tensor):
        return False
    return any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _loads_by_default(module: nn.Module | None, name: str) -> bool:
    if module is None or name == EXTRA_STATE:
        return module is not None and _overrides(module, "set_extra_state")
    return name in module._parameters or name in module._buffers


def _has_loader(module: nn.Module) -> bool:
    methods = ["load_state_dict", "set_extra_state"]
    # BatchNorm's only fills in for old state dicts.
    if type(module)._load_from_state_dict is not nn.BatchNorm1d._load_from_state_dict:
        methods.append("_load_from_state_dict")
    return _has_load_hooks(module) or any(_overrides(module, method) for method in methods)


def _has_load_hooks(module: nn.Module) -> bool:
    return bool(module._load_state_dict_pre_hooks or module._load_state_dict_post_hooks)


def _overrides(module: nn.Module, method: str) -> bool:
    return getattr(type(module), method) is not getattr(nn.Module, method)


def _is_of(module: nn.Module, *libraries: str) -> bool:
    return type(module).__module__.partition(".")[0] in libraries


def _attributes(module: nn.Module) -> dict[str, Any]:
    own = vars(module)
    return own | {name: own[name].copy() for name in ("_parameters", "_buffers", "_modules")}


def _roll_back(module: nn.Module, attributes: dict[str, Any]) -> None:
    vars(module).clear()
    vars(module).update(attributes)


def _become(tensor: torch.Tensor, kind: type, data: torch.Tensor) -> None:
    tensor.data, tensor.__class__ = data, kind


def takes(method: Callable[..., Any], keyword: str) -> bool:
    """Whether a method that the user may have overridden still has that argument of torch's."""
    return _takes(getattr(method, "__func__", method), keyword)


@functools.lru_cache(maxsize=64)
def _takes(function: Callable[..., Any], keyword: str) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.name == keyword or each.kind is each.VAR_KEYWORD for each in parameters)


def live_state_dict(model: nn.Module) -> dict[str, Any]:
    """The model's state dict, with its very parameters and buffers for values."""
    if takes(model.state_dict, "keep_vars"):
        return model.state_dict(keep_vars=True)
    state = model.state_dict()
    for key, own in nn.Module.state_dict(model, keep_vars=True).items():
        if torch.is_tensor(value := state.get(key)) and is_dense(value) and value.is_set_to(own):
            state[key] = own
    return state
