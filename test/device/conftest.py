import pytest
import torch

from test.device.machine import IS_REAL


def pytest_collection_modifyitems(config, items):
    unfit = "stand_in" if IS_REAL else "gpu"
    if left_out := [item for item in items if item.get_closest_marker(unfit)]:
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]


def pytest_sessionstart():
    if IS_REAL and not torch.cuda.is_available():
        pytest.exit("There is no GPU, or this torch was built without CUDA.", 1)
