import pkgutil

import pytest

from test.support.api import ATTRIBUTE, assert_keeps_released_api, breaks


@pytest.mark.parametrize("module", ["torchdelta", "torchdelta.nodes"])
def test_what_was_released_can_still_be_called(module):
    assert_keeps_released_api(module)


@pytest.mark.parametrize(
    ("now", "is_a_break"),
    [
        ("path, step=None, *, keep=1", False),
        ("path, step=None, more=0, *, other=2, keep=1", False),
        ("step=None, path, *, keep=1", True),
        ("path, *, step=None, keep=1", True),
        ("path, step=None, *, keep=2", True),
        ("path, step=None, *, keep=1, needed", True),
        (None, True),
        (ATTRIBUTE, True),
    ],
)
def test_only_optional_additions_pass(now, is_a_break):
    assert bool(breaks({"f": "path, step=None, *, keep=1"}, {"f": now})) == is_a_break
    assert breaks({"f": None}, {"g": now}) == ["f"]


@pytest.mark.parametrize("name", ["errors.PlanFileError", "tracking.Delta"])
def test_the_other_names_that_the_manual_shows(name):
    assert pkgutil.resolve_name(f"torchdelta.{name}").__name__ == name.partition(".")[2]
