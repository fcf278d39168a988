"""A writer's short life, and what a crash would leave of it at each change of the store."""

import itertools
import json
import os
import re
import secrets
import tempfile
import threading
from contextlib import suppress
from pathlib import Path

import fsspec
import pytest
import torch

from test.support.models import Towers, assert_same, ddp, make_batch, train_step
from test.support.ranks import KILLED, die, run_ranks, wait_until
from test.support.runs import Run
from test.support.streaming import copy_threads
from torchdelta.cli import main
from torchdelta.config import CONFIG
from torchdelta.storage.log import COMPACT, VersionLog, compaction_name, has_label, manifest_name
from torchdelta.storage.remote import RemoteDirectory

ROWS, FILE_BYTES, LAST_STEP = 200, 12_000, 5

# Step 1 is a base and 2 a delta. The copy for a new base follows step 3, and step 4 commits it
# and deletes the old chain. Step 5 is compacted.
SIGNS = {
    "a base": "0000000001/.*(tables|moving)",
    "a delta": "0000000002/.*rows",
    "a rebase": "0000000003/.*copy",
    "a clean-up": "remove .*0000000001/.*(tables|moving)",
    "a compaction": "0000000005/.*compact",
}


def watch(path, at_each, patch):
    """Calls `at_each` before each change under `path`, or for a write, halfway through it."""
    turn = threading.RLock()

    def watched(name, real):
        def call(target, *args, **kwargs):
            file = os.readlink(f"/proc/self/fd/{target}") if type(target) is int else str(target)
            if not file.startswith(str(path)) or (name == "open" and not args[0] & os.O_CREAT):
                return real(target, *args, **kwargs)
            with turn:
                done = real(target, args[0][: len(args[0]) // 2]) if name == "write" else 0
                at_each(f"{name} {file}")
                if name == "write":
                    return done + real(target, args[0][done:])
                return real(target, *args, **kwargs)

        return call

    for name in ("open", "write", "mkdir", "link", "replace", "remove", "rmdir"):
        patch.setattr(os, name, watched(name, getattr(os, name)))


def watch_requests(at_each):
    """The same on an object store, where a change is whole or nothing."""
    call, turn = RemoteDirectory._call, threading.Lock()

    def watched(directory, verb, method, name, *args, **options):
        if verb not in ("write", "delete"):
            return call(directory, verb, method, name, *args, **options)
        with turn:
            at_each(f"{'remove' if verb == 'delete' else verb} {name}")
            return call(directory, verb, method, name, *args, **options)

    RemoteDirectory._call = watched


def new_run(path, options=None):
    torch.manual_seed(0)
    return Run(path, Towers(rows=ROWS), keep=1, storage_options=options)


def flags(options):
    return ["--storage-options", json.dumps(options or {})]


def train(run, model):
    """The same batch on all ranks, so that one process can work out what any number reach."""
    run.step += 1
    train_step(model, run.optimizers, make_batch(run.step, size=56, rows=ROWS))


def live_a_life(rank, path, options, notes, culprit=0, kill_at=None):
    """Returns the operations, unless a rank is killed. `notes` gets each step confirmed.

    With each operation of the culprit on a disk goes what the log held, and the step confirmed.
    """
    CONFIG.file_bytes, operations, run = FILE_BYTES, [], new_run(path, options)
    model = ddp(run.model)

    def count(operation):
        if (rank, len(operations)) == (culprit, kill_at):
            die()
        is_kept = rank == culprit and kill_at is None and not options
        operations.append((operation, confirmed_in(notes), files_in(Path(path)) if is_kept else {}))

    watch_requests(count) if options else watch(path, count, pytest.MonkeyPatch())
    with suppress(*([] if kill_at is None else [RuntimeError])):  # Ours, or DDP's, for a lost peer.
        while run.step < LAST_STEP:
            train(run, model)
            run.save()
            (notes / str(run.step)).touch()
            wait_until(lambda: not copy_threads(), "the copy")
        if rank == 0:
            assert main(["compact", str(path), *flags(options)]) == 0
    return operations, run.saved


def confirmed_in(notes):
    return max((int(file.name) for file in notes.iterdir()), default=0)


def files_in(path):
    found = {}
    for folder, _, names in os.walk(path):
        for file in (Path(folder, name) for name in names):
            with suppress(FileNotFoundError):  # Another rank may be at work.
                found[str(file.relative_to(path))] = file.read_bytes()
    return found


def live(path, options, scratch, size, culprit, kill_at=None):
    notes = Path(tempfile.mkdtemp(dir=scratch))
    outcome = run_ranks(size, live_a_life, path, options, notes, culprit, kill_at)[culprit]
    if kill_at is None:
        for work, sign in list(SIGNS.items())[: 3 if culprit else None]:  # The rest are rank 0's.
            assert any(re.search(sign, operation) for operation, *_ in outcome[0]), work
    return outcome, confirmed_in(notes)


def assert_recovers_from_every_moment(root, cli, size, culprit):
    """From a copy in memory of what the disk held, which is what a SIGKILL would leave."""
    (operations, saved), _ = live(f"{root}/whole", None, root, size, culprit)
    store, moments = fsspec.filesystem("memory"), [each[1:] for each in operations]
    for (confirmed, files), _ in itertools.groupby(moments):
        url = f"memory://{secrets.token_hex(8)}"
        store.pipe({f"{url}/{name}": content for name, content in files.items()})
        assert_recovers(url, None, saved, confirmed, cli)
        store.rm(url, recursive=True)


def assert_survives_kills(root, options, scratch, cli, size=1, culprit=0, stride=1):
    """SIGKILL at one in `stride` of the operations. The variable STRIDE overrides that."""
    stride = int(os.environ.get("STRIDE", stride))
    (operations, saved), _ = live(f"{root}/whole", options, scratch, size, culprit)
    for kill_at in itertools.count(stride // 2, stride):
        outcome, confirmed = live(f"{root}/{kill_at}", options, scratch, size, culprit, kill_at)
        if outcome != KILLED:
            break
        assert_recovers(f"{root}/{kill_at}", options, saved, confirmed, cli)
    # Whichever rank comes first makes a folder.
    assert kill_at >= sum(not operation.startswith("mkdir") for operation, *_ in operations)


def assert_recovers(path, options, saved, confirmed, cli):
    run = new_run(path, options)
    run.step = step = run.checkpoints.restore() or 0
    assert step >= confirmed
    if step:
        assert_same(run.state(), saved[step])
    train(run, run.model)
    run.save().checkpoints.close()
    cli.json("gc", path, "--keep", 1, *flags(options))
    assert cli.json("verify", path, *flags(options))["restorable"][-1] == step + 1
    new_run(path, options).assert_restores(run.saved)
    assert_no_litter(path, options)


def assert_no_litter(path, options=None):
    log, named = VersionLog(path, options), {"writer.json", "latest.json"}
    for manifest in log.manifests():
        files = *manifest.all_parts, *log.files(manifest, manifest.all_parts)
        named |= {manifest_name(manifest.number), *(file.path for file in files)}
        if any(has_label(part.path, COMPACT) for part in manifest.all_parts):
            named.add(compaction_name(manifest.number))
    names = log.directory.names
    found = {f"{top}/{name}" for top in names() if top.isdigit() for name in names(top)}
    assert found | {top for top in names() if not top.isdigit()} == named
