"""Names that stay the same however a model is wrapped."""

from __future__ import annotations

from torch import nn

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)
_WRAPPED = ("_orig_mod", "_dmp_wrapped_module")


def plain_name(model: nn.Module, name: str) -> str:
    """A module's or tensor's qualified name, without the parts that wrappers add."""
    kept = []
    module: nn.Module | None = model
    for part in name.split("."):
        if part not in _WRAPPED and not (part == "module" and isinstance(module, _PARALLEL)):
            kept.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(kept)
