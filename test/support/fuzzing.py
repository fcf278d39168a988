"""Feeding the readers files that are wrong but rightly sealed, as a hostile writer would.

`python -m test.support.fuzzing manifest|state|pin|plan SECONDS` goes on for that long, in 4 GB.
"""

import copy
import itertools
import json
import logging
import random
import resource
import shutil
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import xxhash

import torchdelta as td
from test.support.models import Towers
from test.support.runs import Run
from torchdelta.cli import main
from torchdelta.plans import file as plan_file
from torchdelta.storage.tensors import raw_bytes

ODD_VALUES = [
    *(None, True, 0, 1, -1, 7, 2**24, 2**31, 2**40, 2**63 - 1, 2**64, 10**30, 0.5, 1e308),
    *(float("nan"), "", "x", "../../outside", "/etc/hostname", "\0", "\ud800", "int8", "float64"),
    *([], {}, [[]], [2**40, 0], [2**31] * 3, [1] * 100, {"$": "tensor", "v": "state"}),
    *({"$": tag, "v": [["a", 1]]} for tag in ("dict", "set", "deque", "Size", "sparse", "numpy")),
]


def places(value):
    """Each container in a JSON value, with each of its keys."""
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def mutated(document, draw):
    document = copy.deepcopy(document)
    for _ in range(draw.choice([1, 1, 1, 2, 4])):
        if not (spots := list(places(document))):
            break
        (holder, key), (other, other_key) = draw.choice(spots), draw.choice(spots)
        old, kind = holder[key], draw.randrange(6)
        if kind == 0:
            del holder[key]
        elif kind == 1:
            holder[key] = copy.deepcopy(other[other_key])
        elif kind == 2 and isinstance(holder, list):
            holder.append(copy.deepcopy(old))
        elif kind == 3 and type(old) is int:
            holder[key] = old + draw.choice([-1, 1, old, -old])
        else:
            holder[key] = copy.deepcopy(draw.choice(ODD_VALUES))
    return document


def as_text(document, draw):
    text = bytearray(json.dumps(document, separators=(",", ":")).encode())
    if draw.random() < 0.1:
        at = draw.randrange(1, len(text))
        text[at : at + draw.randrange(3)] = draw.choice([draw.randbytes(2), b"[" * 5000, b'"', b""])
    return bytes(text)


def read_manifest(file):
    return {key: value for key, value in json.loads(file.read_bytes()).items() if key != "checksum"}


def with_checksum(file, text):
    file.write_bytes(
        b'{"checksum":"%s",%s' % (xxhash.xxh3_64_hexdigest(text[1:]).encode(), text[1:])
    )


def rewrite_manifest(file, change):
    change(manifest := read_manifest(file))
    with_checksum(file, json.dumps(manifest).encode())


def rewrite_part(folder, change, as_text=lambda listed: json.dumps(listed).encode()):
    """Changes rank 0's manifest, and keeps the root in step."""
    (file,) = folder.glob("*-rank0-manifest.json")
    listed = json.loads(file.read_bytes())
    file.write_bytes(content := as_text(change(listed) or listed))
    rewrite_manifest(folder / "manifest.json", lambda root: root["parts"][0].update(facts(content)))


def rewrite_file(file, content):
    """Keeps its manifests in step."""
    file.write_bytes(content)

    def change(listed):
        (entry,) = (each for each in listed["files"] if each["path"].endswith(file.name))
        entry.update(facts(content))

    rewrite_part(file.parent, change)


def facts(content):
    return {"nbytes": len(content), "checksum": xxhash.xxh3_64_hexdigest(content)}


class Notes:
    def state_dict(self):
        sparse = torch.eye(2).to_sparse()
        return {
            1: (np.arange(3), np.float32(2), b"x", Counter("a")),
            "g": sparse,
            "f": float("inf"),
        }

    def load_state_dict(self, state):
        pass


class LogFuzzer:
    def __init__(self, folder):
        self.folder, self.whole, self.log = folder, folder / "whole", folder / "log"
        run = self.new_run(self.whole).train_and_save(3, size=2, rows=50)
        publisher = td.DeltaPublish(folder / "published", run.tracker, every=1, dtype="int8")
        for step in range(3):
            run.train(size=2, rows=50), publisher.publish(step), publisher.wait()
        assert main(["compact", str(self.whole), "--step", "2"]) == 0

    def new_run(self, path):
        return Run(path, Towers(rows=50, width=2, norm=True), extra={"notes": Notes()})

    def try_once(self, draw):
        """Yields for each reader whether it took the log. Another's error is the finding."""
        shutil.rmtree(self.log, ignore_errors=True)
        shutil.copytree(draw.choice([self.whole, self.whole, self.folder / "published"]), self.log)
        self.spoil(draw)
        subscriber = td.Subscriber(self.log, Towers(rows=50, width=2, norm=True))
        for read in (
            td.list_versions,
            td.load_state_dict,
            lambda _: subscriber.poll(),
            self.restore,
            lambda path: list(td.changes(path, since=draw.choice([None, 1]))),
            lambda path: td.pin(path, "serving", 1),
        ):
            try:
                read(self.log)
                yield True
            except td.TorchDeltaError:
                yield False
        export = ["export", str(self.folder / "out"), "--force"]
        name, *more = draw.choice(
            [["ls"], ["inspect"], ["verify"], ["diff", "1", "2"], export, ["compact"], ["gc"]]
        )
        yield main([name, str(self.log), *more]) == 0

    def restore(self, path):
        self.new_run(path).restore()


class ManifestFuzzer(LogFuzzer):
    def spoil(self, draw):
        folder = self.log / f"{draw.choice([1, 2, 3, 3]):010d}"
        if draw.random() < 0.5:
            return rewrite_part(
                folder, lambda each: mutated(each, draw), partial(as_text, draw=draw)
            )
        file = draw.choice([folder / "manifest.json", *folder.glob("compaction.json")])
        return with_checksum(file, as_text(mutated(read_manifest(file), draw), draw))


class StateFuzzer(LogFuzzer):
    def spoil(self, draw):
        label = draw.choice(["state"] * 4 + ["rows0"])
        (file,) = self.log.glob(f"0000000003/*{label}.safetensors")
        content, kind = file.read_bytes(), draw.randrange(8)
        tensors, end = safetensors.torch.load(content), 8 + int.from_bytes(content[:8], "little")
        if kind == 0:
            header = as_text(mutated(json.loads(content[8:end]), draw), draw)
            return rewrite_file(file, len(header).to_bytes(8, "little") + header + content[end:])
        if kind == 1 or label != "state":
            old = tensors[name := draw.choice(sorted(tensors))]
            tensors[name] = draw.choice(
                [-old, old * 1000, old.flatten()[1:], old.double(), old[None]]
            ).clone()
        else:
            state = mutated(json.loads(bytes(raw_bytes(tensors["state"]))), draw)
            tensors["state"] = torch.frombuffer(bytearray(as_text(state, draw)), dtype=torch.uint8)
        return rewrite_file(file, safetensors.torch.save(tensors))


class PinFuzzer(LogFuzzer):
    def try_once(self, draw):
        shutil.rmtree(self.log, ignore_errors=True)
        shutil.copytree(self.folder / "published", self.log)
        subscriber = td.Subscriber(self.log, Towers(rows=50, width=2, norm=True))
        subscriber.poll(), td.pin(self.log, "serving", draw.randrange(2))
        self.spoil(draw)
        for read in (
            lambda _: subscriber.poll() is not None and not (subscriber.error or subscriber.lag),
            lambda path: td.load_state_dict(path, "serving"),
            lambda path: td.pin(path, "other", "serving") + 1,
            lambda path: list(td.changes(path, since=draw.choice([None, "serving"]))) or True,
            td.list_versions,
        ):
            try:
                yield bool(read(self.log))
            except td.TorchDeltaError:
                yield False
        yield main(["gc", str(self.log), "--keep", "1"]) == 0

    def spoil(self, draw):
        pin = read_manifest(file := self.log / "pins/serving.json")
        if (kind := draw.randrange(6)) == 0:  # The manifest of its rollback.
            part = self.log / pin["rollback"]["part"]["path"]
            part.write_bytes(content := as_text(mutated(json.loads(part.read_bytes()), draw), draw))
            pin["rollback"]["part"].update(facts(content))
            return with_checksum(file, json.dumps(pin).encode())
        if kind == 1:
            file, pin = (
                self.log / f"deleting-{'0' * 16}.json",
                {"format": 2, "numbers": [1, 2, 3, 4]},
            )
        elif kind == 2:
            file = self.log / f"pins/{'0' * 16}.hold"
        return with_checksum(file, as_text(mutated(pin, draw), draw))


class PlanFuzzer:
    def __init__(self, folder):
        self.store, self.context = td.PlanStore(folder), {"ranks": 2, "tables": {"a": [4, 8]}}
        self.file = folder / self.store.save("job", {"a": {"ranks": [0, 1]}}, self.context)
        self.whole = json.loads(self.file.read_bytes())

    def try_once(self, draw):
        plan = mutated(self.whole, draw)
        with suppress(KeyError, ValueError):
            plan["checksum"] = plan_file._checksum(plan["job"], plan["context"], plan["plan"])
        self.file.write_bytes(as_text(plan, draw))
        for context in (self.context, {}):
            try:
                yield bool(self.store.load("job", context))
            except td.TorchDeltaError:
                yield False
        yield main(["plans", str(self.store.path)]) == 0


FUZZERS = {"manifest": ManifestFuzzer, "state": StateFuzzer, "pin": PinFuzzer, "plan": PlanFuzzer}


def fuzz_for(name, seconds, first_seed=1_000_000):
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    logging.disable()
    warnings.simplefilter("ignore")
    report, outcomes, findings, slowest = sys.stdout, Counter(), Counter(), 0
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/output", "w") as sys.stdout:
        sys.stderr = sys.stdout
        (Path(folder) / "work").mkdir()
        fuzzer, end = FUZZERS[name](Path(folder) / "work"), time.monotonic() + seconds
        for seed in itertools.count(first_seed):
            if (began := time.monotonic()) > end:
                break
            try:
                outcomes.update(fuzzer.try_once(random.Random(seed)))
            except Exception as error:
                where = traceback.extract_tb(error.__traceback__)[-2:]
                where = [f"{Path(f.filename).name}:{f.lineno}" for f in where]
                findings[key := (type(error).__name__, *where)] += 1
                if findings[key] == 1:
                    print(f"seed {seed}: {where} {error!r:.200}", file=report, flush=True)
            slowest = max(slowest, time.monotonic() - began)
    sys.stdout, sys.stderr = report, sys.__stderr__
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{seed - first_seed:,} inputs, {outcomes[False]:,} refusals, {outcomes[True]:,} reads, "
        f"{findings.total():,} other errors. Slowest {slowest:.2f} s, peak {peak:.0f} MB."
    )
    return bool(findings)


if __name__ == "__main__":
    sys.exit(fuzz_for(sys.argv[1], *map(int, sys.argv[2:])))
