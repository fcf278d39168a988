"""The first promise: what a release's manual let programs call, they can still call.

`python -m test.support.api MODULE` prints the lines of `test/samples/api/MODULE.txt`. At a release,
add those that the manual shows.
"""

import importlib
import inspect
import sys
from pathlib import Path

import torchdelta

RELEASED = Path(__file__).parents[1] / "samples/api"
ATTRIBUTE = "<attribute>"  # In place of parameters, for a member that is read and not called.


def surface(module):
    """Each public name, member and base, with its parameters as text if it is our function."""
    module, found = importlib.import_module(module), {}
    for name in module.__all__:
        value = getattr(module, name)
        if not inspect.isclass(value):
            found[name] = _parameters(value)
            continue
        found[name] = ", ".join(getattr(value, "_fields", ())) or _parameters(value.__init__)
        for kind in value.__mro__:
            is_builtin_error = kind.__module__ == "builtins" and issubclass(kind, Exception)
            if kind is not value and (is_builtin_error or kind.__name__ in torchdelta.__all__):
                found[f"{name} is a {kind.__name__}"] = None
            for member in filter(_is_public, vars(kind) if _is_ours(kind) else ()):
                item = getattr(value, member)
                found[f"{name}.{member}"] = _parameters(item) if callable(item) else ATTRIBUTE
    return found


def breaks(released, now):
    """The names in `released` whose callers `now` would fail."""
    return [
        name
        for name, then in released.items()
        if name not in now or not (then is None or _takes_the_same_calls(then, now[name]))
    ]


def assert_keeps_released_api(module):
    parts = (line.partition("(") for line in released_lines(module))
    released = {name: rest[:-1] if rest else None for name, _, rest in parts}
    assert breaks(released, surface(module)) == []


def released_lines(name):
    return (RELEASED / f"{name}.txt").read_text().splitlines()


def _is_public(member):
    protocols = ("call", "enter", "exit", "iter", "next", "len", "getitem", "contains")
    return not member.startswith("_") or member in [f"__{each}__" for each in protocols]


def _is_ours(value):
    return getattr(value, "__module__", "").startswith("torchdelta")


def _parameters(function):
    if not (inspect.isfunction(function) and _is_ours(function)):
        return None
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return str(inspect.Signature(bare))[1:-1]


def _takes_the_same_calls(then, now):
    if now is None or ATTRIBUTE in (then, now):
        return now == then
    by_position, _, _ = then.partition("*")
    old, new = (set(filter(None, text.split(", "))) for text in (then, now))
    are_optional = all("=" in added or added.startswith("*") for added in new - old)
    return now.startswith(by_position.rstrip(", ")) and old <= new and are_optional


if __name__ == "__main__":
    for name, parameters in sorted(surface(sys.argv[1]).items()):
        print(name if parameters is None else f"{name}({parameters})")
