"""What we assume of torch's private names. A failure here says that one of them has changed."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.dlpack import to_dlpack

from test.support.writes import EDITS
from torchdelta import _compat


def flagged():
    tensor = torch.rand(50, 4)
    assert _compat.prepare_write_flag(tensor) and _compat.set_write_flag(tensor)
    return tensor


@pytest.mark.parametrize("edit", EDITS)
def test_a_write_drops_the_flag_and_moves_nothing(edit):
    tensor = flagged()
    memory = np.frombuffer(_compat.memory_of(tensor[3:]), np.float32)
    assert _compat.is_write_flag_set(tensor)
    edit(tensor, 3)
    assert not _compat.is_write_flag_set(tensor)
    assert memory.tolist() == tensor[3:].flatten().tolist() and memory[0] >= 1


def test_reading_leaves_the_flag():
    tensor, ids = flagged(), torch.tensor([1, 2])
    nn.functional.embedding(ids, tensor), nn.functional.embedding_bag(ids[None], tensor)
    tensor.clone(), tensor.half(), tensor.index_select(0, ids), torch.aminmax(tensor)
    assert _compat.is_write_flag_set(tensor)


def test_memory_that_torch_did_not_allocate_takes_no_flag():
    assert not _compat.set_write_flag(torch.zeros(4).share_memory_())
    assert not _compat.set_write_flag(torch.from_numpy(np.zeros(4)))


def test_a_flagged_storage_refuses_to_grow_and_stays_usable():
    tensor = flagged()
    with pytest.raises(RuntimeError, match="not resizable"):
        tensor.untyped_storage().resize_(10_000)
    assert tensor.zero_().sum() == 0


def test_views_are_counted():
    weight = nn.Parameter(torch.zeros(4))
    graph = (weight + 1).sum()

    def counts():
        return _compat.tensors_on(weight.untyped_storage()), _compat.native_holders(weight)

    assert graph.requires_grad and counts() == (1, 0)
    views = [weight.detach().numpy()]
    assert counts() == (2, 0)
    views.append(to_dlpack(weight))
    assert counts() in [(2, 1), (3, 1)]  # Older releases export a view.


def test_a_tensor_without_memory_is_refused():
    with pytest.raises(ValueError, match="no values"):
        _compat.memory_of(torch.zeros(4, device="meta"))


def test_a_reentrant_checkpoint_is_told_from_no_grad():
    seen = []

    def look(x):
        seen.append((_compat.enclosing_function() is not None, _compat.backward_id() is not None))
        return x * 2

    x = torch.ones(1, requires_grad=True)
    checkpoint(look, x, use_reentrant=True).backward()
    with torch.no_grad():
        look(x), checkpoint(look, x, use_reentrant=True)
    assert seen == [(True, False), (False, True), (False, False), (False, False)]


def test_a_scaler_backs_off_when_it_is_told_of_an_overflow():
    scaler, weight = torch.amp.GradScaler("cpu", init_scale=8), nn.Parameter(torch.ones(1))
    scaler.scale(weight).backward()
    _compat.report_to_scaler(scaler, 1, overflowed=True)
    scaler.step(torch.optim.SGD([weight])), scaler.update()
    assert scaler.get_scale() == 4


def test_a_lazy_clone_keeps_its_values_and_outlasts_a_copy_to_itself():
    tensor = flagged()
    clone, before = _compat.lazy_clone(tensor), tensor.clone()
    assert _compat.is_write_flag_set(tensor.copy_(tensor.detach()))
    assert not _compat.is_write_flag_set(tensor.zero_()) and torch.equal(clone, before)


def test_a_kept_clone_has_the_old_values_and_lets_go_of_them_when_emptied():
    tensor = torch.zeros(4, 2)
    address, clone = _compat.address_of(tensor), _compat.lazy_clone(tensor)
    torch.index_select(clone, 0, torch.tensor([1]))
    assert _compat.address_of(clone[1:]) == address + 8
    clone.set_()
    assert _compat.address_of(tensor.add_(1)) == address
    clone = _compat.lazy_clone(tensor)
    assert _compat.address_of(tensor.add_(1)) != address and clone.eq(1).all()
