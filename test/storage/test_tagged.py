import enum
import json
from collections import Counter, OrderedDict, deque

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from test.support.models import assert_same
from torchdelta.storage import tagged
from torchdelta.storage.tensors import DTYPE_CODES, serialize


def round_trip(value):
    tensors = []
    text = json.dumps(
        tagged.encode(value, lambda t: tensors.append(t) or str(len(tensors) - 1), "state"),
        allow_nan=False,
    )
    return tagged.decode(json.loads(text), lambda name: tensors[int(name)])


keys = st.none() | st.integers() | st.text() | st.just("$") | st.tuples(st.integers())
values = st.recursive(
    keys | st.booleans() | st.floats() | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner),
    max_leaves=10,
)


@given(values)
def test_plain_values_come_back_the_same(value):
    assert repr(round_trip(value)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        Counter({30: 1, 80: 2}),
        OrderedDict(b=1, a=2),
        deque([1, 2], maxlen=5),
        {1, 2},
        np.float32(0.1),
        np.float64(0.1),
        np.arange(6, dtype=np.uint16).reshape(2, 3),
        torch.Size([2, 3]),
        torch.bfloat16,
        torch.tensor([[1.5, 0]]).to_sparse(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_library_values_come_back_the_same(value):
    restored = round_trip(value)
    assert (type(restored), repr(restored)) == (type(value), repr(value))


@pytest.mark.parametrize(
    "value", [object(), len, enum.IntEnum("Colour", "red").red, np.array([len])]
)
def test_an_unknown_type_is_named_with_its_place(value):
    with pytest.raises(TypeError, match=r"state\['a'\]\[0\] is a .* without pickle"):
        round_trip({"a": [value]})


def test_the_safetensors_library_reads_what_is_serialized():
    tensors = {str(dtype): torch.arange(6.0).reshape(2, 3).T.to(dtype) for dtype in DTYPE_CODES}
    tensors.update(scalar=torch.tensor(1.0), empty=torch.ones(0, 3))
    assert_same(safetensors.torch.load(b"".join(serialize(tensors))), tensors)
