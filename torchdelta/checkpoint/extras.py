"""The user's other objects that have a state: a scheduler, a scaler."""

from __future__ import annotations

import copy
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import nn
from torch.utils import _pytree

from torchdelta import devices
from torchdelta.errors import CheckpointError, describe
from torchdelta.snapshot.modules import live_state_dict
from torchdelta.storage import tagged

logger = logging.getLogger("torchdelta")


class Extras:
    def __init__(self, objects: Mapping[str, Any] | None) -> None:
        objects = {} if objects is None else objects
        if not isinstance(objects, Mapping) or not all(type(name) is str for name in objects):
            raise TypeError('`extra` must be a dict by name, such as `{"scheduler": scheduler}`.')
        objects = {name: _adapted(extra) for name, extra in objects.items()}
        for name, extra in objects.items():
            if not (hasattr(extra, "state_dict") and hasattr(extra, "load_state_dict")):
                raise TypeError(
                    f"extra[{name!r}] needs `state_dict` and `load_state_dict`, which "
                    f"{type(extra).__name__} lacks."
                )
        self.objects = dict(objects)
        tagged.encode(
            self.state()["extra"], lambda _: "", "extra"
        )  # Now, not an hour into the run.

    def state(self) -> dict[str, Any]:
        """Their states, and the device of each tensor that is not on the CPU."""
        states = {name: _state_of(extra) for name, extra in self.objects.items()}
        own = {n: states[n] for n, each in self.objects.items() if not isinstance(each, nn.Module)}
        found = _devices_in(own) if devices.in_use() else {}
        return {"extra": states, **({"extra_devices": found} if found else {})}

    @contextmanager
    def loading(
        self, states: Mapping[str, Any], were_on: Mapping[str, str] | None
    ) -> Iterator[None]:
        """Loads the states, and undoes that if one is refused or the block raises."""
        if unused := sorted(states.keys() - self.objects.keys()):
            logger.warning("The checkpoint has %s, which `extra` lacks. It is left out.", unused)
        earlier = {}
        try:
            for name, extra in self.objects.items():
                if name not in states:
                    continue
                now, state = extra.state_dict(), states[name]
                if isinstance(extra, nn.Module):  # It copies into its own tensors.
                    earlier[name] = copy.deepcopy(now, _host_copies(now))
                else:
                    earlier[name] = copy.deepcopy(now)
                    places = {**(were_on or {}), **_devices_in({name: now})}
                    state = _moved({name: state}, places)[name] if places else state
                try:
                    extra.load_state_dict(state)
                except Exception as error:
                    raise CheckpointError(
                        f"extra[{name!r}] refused its saved state ({describe(error)}). Nothing was "
                        "changed. Build it as it was, or leave it out of `extra`."
                    ) from error
            yield
        except BaseException:
            for name, state in earlier.items():
                self.objects[name].load_state_dict(state)
            raise


def _adapted(extra: Any) -> Any:
    if any(kind.__module__ == "accelerate.accelerator" for kind in type(extra).__mro__):
        return import_module("torchdelta.accelerate").AcceleratorState(extra)
    return extra


def _state_of(extra: Any) -> Any:
    # A module's very tensors can be copied behind training, and views of them cannot.
    return live_state_dict(extra) if isinstance(extra, nn.Module) else extra.state_dict()


def _is_on_device(value: object) -> bool:
    return type(value) in (torch.Tensor, nn.Parameter) and devices.is_on_device(value)  # type: ignore[arg-type]


def _host_copies(state: Any) -> dict[int, torch.Tensor]:
    """For `deepcopy`, since a device may have no room for a second model."""
    return {id(each): each.cpu() for each in filter(_is_on_device, _pytree.tree_leaves(state))}


def _devices_in(states: Any) -> dict[str, str]:
    leaves = _pytree.tree_leaves_with_path(states)
    return {_pytree.keystr(path): str(each.device) for path, each in leaves if _is_on_device(each)}


def _moved(states: Any, places: Mapping[str, str]) -> Any:
    moved: dict[int, torch.Tensor] = {}  # One tensor may be in several places.

    def move(path: Any, value: Any) -> Any:
        if not (torch.is_tensor(value) and (place := places.get(_pytree.keystr(path)))):
            return value
        if id(value) not in moved:
            moved[id(value)] = value.to(devices.nearest(place))
        return moved[id(value)]

    return _pytree.tree_map_with_path(move, states)
