"""The API reference is current, and its examples hold."""

import inspect
import re
import runpy

import pytest

import torchdelta as td
from test.support.docs import ROOT, assert_example_holds, setting
from test.support.models import Towers, make_batches
from torchdelta import errors, nodes
from torchdelta.checkpoint.versions import Version
from torchdelta.publish.feed import Change, TableChange

CLASSES = [each for each in map(vars(td).get, td.__all__) if inspect.isclass(each)]


def test_the_page_is_current():
    page = runpy.run_path(ROOT / "docs/reference.py")["page"]()
    assert page == (ROOT / "docs/reference.md").read_text(), "Run `make reference`."


@pytest.mark.parametrize(
    "kind",
    [
        *(each for each in CLASSES if not issubclass(each, Exception)),
        *(td.TorchDeltaError, nodes.FullSync, Version, Change, TableChange),
    ],
)
def test_each_class_has_an_example_that_holds(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    names = setting(tmp_path) | {"loader": make_batches(4), "serving_model": Towers()}
    assert_example_holds(kind, names)


def test_each_error_that_the_manual_names_is_exported():
    manual = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    named = {name for name in re.findall(r"`(?:\w+\.)*(\w+)`", manual) if hasattr(errors, name)}
    kinds = {name for name in named if inspect.isclass(getattr(errors, name))} - {"Any"}
    assert len(kinds) > 10 and kinds <= set(td.__all__)
