"""Names that stay the same however a model is wrapped."""

from __future__ import annotations

from torch import nn

_PARALLEL = (nn.parallel.DistributedDataParallel, nn.DataParallel)


def plain_name(model: nn.Module, name: str) -> str:
    """A module's or tensor's qualified name, without the parts that DDP and torch.compile add."""
    kept = []
    module: nn.Module | None = model
    for part in name.split("."):
        if part != "_orig_mod" and not (part == "module" and isinstance(module, _PARALLEL)):
            kept.append(part)
        module = None if module is None else module._modules.get(part)
    return ".".join(kept)
