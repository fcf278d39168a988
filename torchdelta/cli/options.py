"""The arguments that several commands take."""

from __future__ import annotations

import argparse
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from torchdelta.arguments import pin_name
from torchdelta.errors import CheckpointError
from torchdelta.storage.log import VersionLog


def whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number, not {text!r}")
    return int(text)


def step_or_pin(text: str) -> int | str:
    return int(text) if text.isdecimal() else name_of_pin(text)


def name_of_pin(text: str) -> str:
    try:
        return pin_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error).removesuffix(".")) from error


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of 1 or more, not {text!r}")
    return int(text)


def local_path(text: str) -> Path:
    if "://" in text:
        raise argparse.ArgumentTypeError(f"must be a local path, not the URL {text}")
    return Path(text)


def add_log_arguments(parser: argparse.ArgumentParser, *, step: bool = False) -> None:
    parser.add_argument("path", metavar="PATH", help="a directory of versions, or its URL")
    if step:
        parser.add_argument(
            "--step", type=step_or_pin, help="a step or a pin (default: the newest version)"
        )
    add_storage_options(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def add_storage_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--storage-options",
        metavar="JSON",
        type=_json_object,
        help="""for a URL, such as '{"profile": "training"}'""",
    )


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(found := json.loads(text), dict):
            return found
    raise argparse.ArgumentTypeError("must be a JSON object")  # Not shown, as it may hold a key.


def open_log(options: argparse.Namespace) -> VersionLog:
    try:
        log = VersionLog(options.path, options.storage_options)
    except (ValueError, TypeError, ImportError) as error:
        raise CheckpointError(f"cannot open {options.path!r}: {error}") from error
    if next(log.newest_first(), None) is None:
        raise CheckpointError(f"{log} has no versions. Check the path.")
    return log
