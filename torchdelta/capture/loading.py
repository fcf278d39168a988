"""Putting a version into a live model: every check first, and only then any change."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from torchdelta.capture.inventory import MODEL
from torchdelta.errors import Misfit
from torchdelta.storage.chain import Chain
from torchdelta.storage.tensors import Spec
from torchdelta.tables import plain_name


def is_of_model(name: str) -> bool:
    return name.startswith(MODEL)


def blank(spec: Spec, device: torch.device | str = "cpu") -> torch.Tensor:
    return torch.empty(spec.shape, dtype=spec.dtype, device=device)


class ModelLoad:
    """Checks `model` against a version when it is built. `targets` are then to be filled."""

    def __init__(self, chain: Chain, model: nn.Module) -> None:
        self._chain, self._model = chain, model
        self._wrapped = model.state_dict(keep_vars=True)
        self._keys = {plain_name(model, key): key for key in self._wrapped}
        live = {key: self._wrapped[wrapped] for key, wrapped in self._keys.items()}
        shapes = {name: blank(spec, "meta") for name, spec in chain.specs.items()}
        self._check(chain.state(shapes, "model")["model"], live)
        self.targets: dict[str, torch.Tensor] = {
            name: live[name.removeprefix(MODEL)] for name in filter(is_of_model, chain.specs)
        }
        self._state = chain.state(self.targets, "model")["model"]

    def finish(self) -> None:
        """Loads the rest, such as buffers. For a filled target this is a copy to itself: free."""
        for key, wrapped in self._keys.items():
            self._wrapped[wrapped] = self._state[key]
        self._model.load_state_dict(self._wrapped)

    def _check(self, stored: Mapping[str, Any], live: Mapping[str, Any]) -> None:
        faults = list(name_faults("the model", stored, live))
        tied_to: dict[int, str] = {}
        for key in (key for key in live if key in stored):
            if not isinstance(live[key], torch.Tensor) or key.endswith("_extra_state"):
                continue
            if nn.parameter.is_lazy(live[key]) or live[key].is_meta:
                faults.append(f"{key} has no memory yet")
            elif not isinstance(stored[key], torch.Tensor):
                faults.append(f"{key} is a tensor only in the model")
            elif (then := Spec.of(stored[key])) != (now := Spec.of(live[key])):
                faults.append(f"{key} is {then} in the version and {now} in the model")
            elif MODEL + key in self._chain.specs and tied_to.setdefault(id(live[key]), key) != key:
                faults.append(f"{key} is tied to {tied_to[id(live[key])]} only in the model")
        refuse_misfit(self._chain, faults, "Build the model as it was when that step was written.")


def name_faults(owner: str, stored: Iterable[str], live: Iterable[str]) -> Iterable[str]:
    stored, live = set(stored), set(live)
    if stored - live:
        yield f"{owner} lacks {_some(stored - live)}"
    if live - stored:
        yield f"the version lacks {_some(live - stored)}"


def refuse_misfit(chain: Chain, faults: list[str], cure: str) -> None:
    if faults:
        more = f"; and {len(faults) - 5} more" if len(faults) > 5 else ""
        raise Misfit(
            f"step {chain.manifest.step:,} in {chain.log} does not fit: {'; '.join(faults[:5])}"
            f"{more}. Nothing was changed. {cure}"
        )


def _some(names: set[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(sorted(names)[:5]) + more
