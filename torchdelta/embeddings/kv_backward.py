"""The gradients of KV tables during one backward pass, and their update at its end."""

from __future__ import annotations

import gc
import threading
import weakref
from typing import Any

import numpy as np
import torch
from torch.amp import GradScaler

from torchdelta import _compat, interrupts
from torchdelta.arrays import Ints
from torchdelta.embeddings.routing import Route
from torchdelta.errors import TorchDeltaError
from torchdelta.storage import finite

KVTable = Any  # Its module imports this one.

Gradient = tuple[Ints, torch.Tensor]
"""Distinct ids, and a row for each."""


class BackwardPass:
    """An optimizer must see each row's whole gradient once, however many lookups had the row.

    Gradients go to their owners at its end, in one order on all ranks. Before that, the threads of
    several devices may run side by side. Only autograd holds a pass, so one that fails leaves
    nothing behind.
    """

    def __init__(self) -> None:
        self.is_over = False
        self._lookups: list[tuple[KVTable, Ints, Route, torch.Tensor]] = []

    @staticmethod
    def current() -> BackwardPass:
        number = _compat.backward_id()
        with _STARTING:
            if (current := _PASSES.get(number)) is None:
                current = _PASSES[number] = BackwardPass()
                _compat.after_backward(current._update)
        return current

    def add(self, table: KVTable, ids: Ints, route: Route, gradient: torch.Tensor) -> None:
        self._lookups.append((table, ids, route, gradient))

    def _update(self) -> None:
        """Updates all the tables, or none if any has a gradient that is not finite, on any rank."""
        self.is_over, gradients = True, dict[KVTable, list[Gradient]]()
        for table, ids, route, gradient in sorted(self._lookups, key=lambda each: -each[2].number):
            gradients.setdefault(table, []).append((ids, route.to_owners(gradient.cpu())))
        _check_scalers([table for table in gradients if not table._knows_scaler])
        totals = {table: _unscaled(table, parts) for table, parts in gradients.items()}
        is_finite = all(finite.is_finite(total) for _, total in totals.values())
        for router in dict.fromkeys(table._router for table in totals if table._router):
            is_finite = bool(router.swap_numbers([is_finite] * router.size).all())
        for table in totals:
            if table.scaler:
                _compat.report_to_scaler(table.scaler, id(table), overflowed=not is_finite)
        if is_finite:
            with interrupts.deferred():
                for table, (ids, total) in totals.items():
                    table._update(ids, total)


_STARTING = threading.Lock()
_PASSES: weakref.WeakValueDictionary[int | None, BackwardPass] = weakref.WeakValueDictionary()


def _unscaled(table: KVTable, parts: list[Gradient]) -> Gradient:
    ids, total = parts[0]
    if len(parts) > 1:
        ids, places = np.unique(np.concatenate([ids for ids, _ in parts]), return_inverse=True)
        total = total.new_zeros(len(ids), table.embedding_dim).index_add_(
            0, torch.from_numpy(places), torch.cat([rows for _, rows in parts])
        )
    scale = table.scaler.get_scale() if table.scaler else 1.0
    total = total.detach().contiguous()
    return ids, total if scale == 1 else total * (torch.tensor(scale).double().reciprocal().float())


def _check_scalers(untold: list[KVTable]) -> None:
    """A scaler unscales only its optimizers' gradients, and a scaled loss does not show it."""
    if untold and _has_enabled_scaler():
        gc.collect()  # It may be garbage.
        if _has_enabled_scaler():
            raise TorchDeltaError(
                f"The table at {untold[0].path} updates its rows in backward(), where a GradScaler "
                "of this process may have scaled their gradients. No row was changed. Set "
                "`table.scaler = scaler`, or `table.scaler = None` if its loss is not scaled."
            )
    for table in untold:
        table._knows_scaler = True


def _has_enabled_scaler() -> bool:
    objects = gc.get_objects()
    if not any(each is GradScaler for each in objects):  # The user's `gc.freeze()` hides them.
        gc.unfreeze()
        gc.collect()
        objects = gc.get_objects()
        gc.freeze()
    return any(issubclass(type(each), GradScaler) and each.is_enabled() for each in objects)
