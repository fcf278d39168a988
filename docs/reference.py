"""Prints docs/reference.md, from the docstrings: `make reference`."""

import re

import griffe
import griffe2md

INTRODUCTION = """\
# API reference

`make reference` makes this page from the docstrings. The examples take `import torchdelta as td`
for granted, and a small job: a `model` with the tables `users` and `items`, its `optimizer` and
`tracker`, a `loader` of four batches, and `train_step(batch)`.
"""
MODULES = ("", ".lightning", ".torchrec", ".nodes", ".dataloader2")
RETURNED = ("checkpoint.versions.Version", "publish.feed.Change", "publish.feed.TableChange")
OPTIONS = {
    "show_object_full_path": False,
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "show_if_no_docstring": False,
    "show_bases": False,
    "summary": False,
    "separate_signature": True,
    "members_order": "source",
    "heading_level": 3,
}


def public_objects():
    """By the heading that they go under."""
    package = griffe.load("torchdelta", docstring_parser="google", allow_inspection=False)
    modules = {f"torchdelta{name}": package[name[1:]] if name else package for name in MODULES}
    found = {name: [each[key] for key in each.exports] for name, each in modules.items()}
    return found | {"What calls return": [package[path] for path in RETURNED]}


def rendered(member, options):
    if member.is_class and "__init__" in member.inherited_members:  # Or it would have no signature.
        kind = member.final_target if member.is_alias else member
        kind.members["__init__"] = kind.inherited_members["__init__"]
    return griffe2md.render_object_docs(member, options, format_md=True)


def page():
    parts = [INTRODUCTION]
    for heading, objects in public_objects().items():
        parts += [f"## {heading}\n"]
        # The other modules' classes say whose methods they have.
        options = OPTIONS | {"inherited_members": heading == "torchdelta"}
        parts += [rendered(each, options) for each in objects]
    # Its links are for a documentation site, and would lead nowhere here.
    return re.sub(r"(?<!\\)\[([^][]+)\]\(#[\w.]+\)", r"\1", "\n".join(parts))


if __name__ == "__main__":
    print(page(), end="")
