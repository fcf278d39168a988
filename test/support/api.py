"""The first promise: what a release let programs call, they can still call.

`python -m test.support.api MODULE` prints the lines of `test/samples/api/MODULE.txt`. Add the new
ones at a release, and remove none.
"""

import importlib
import inspect
import sys
from pathlib import Path

RELEASED = Path(__file__).parents[1] / "samples/api"


def surface(module):
    """Each public name and member, with its parameters as text, or None if it is no function."""
    module, found = importlib.import_module(module), {}
    for name in module.__all__:
        value = getattr(module, name)
        is_class = inspect.isclass(value)
        found[name] = _parameters(value.__init__ if is_class else value)
        for kind in value.__mro__ if is_class else ():
            for member in vars(kind) if _is_ours(kind) else ():
                if not member.startswith("_"):
                    found[f"{name}.{member}"] = _parameters(getattr(value, member))
    return found


def breaks(released, now):
    """The names in `released` whose callers `now` would fail."""
    return [
        name
        for name, then in released.items()
        if name not in now or not (then is None or _takes_the_same_calls(then, now[name]))
    ]


def assert_keeps_released_api(module):
    lines = (RELEASED / f"{module}.txt").read_text().splitlines()
    parts = (line.partition("(") for line in lines)
    assert (
        breaks({name: rest[:-1] if rest else None for name, _, rest in parts}, surface(module))
        == []
    )


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("torchdelta")


def _parameters(function):
    if not (inspect.isfunction(function) and _is_ours(function)):
        return None
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))[1:-1]


def _takes_the_same_calls(then, now):
    if now is None:
        return False
    by_position, _, _ = then.partition("*")
    old, new = (set(filter(None, text.split(", "))) for text in (then, now))
    are_optional = all("=" in added or added.startswith("*") for added in new - old)
    return now.startswith(by_position.rstrip(", ")) and old <= new and are_optional


if __name__ == "__main__":
    for name, parameters in sorted(surface(sys.argv[1]).items()):
        print(name if parameters is None else f"{name}({parameters})")
