"""What a version costs between the ranks: exchanges, threads, descriptors and manifests read."""

import signal
import threading
from collections import Counter
from contextlib import nullcontext
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import torchdelta as td
from benchmarks.large_version import LargeVersion
from test.support.loops import helper_threads, resources
from test.support.models import Towers, ddp, make_batches, train_step
from test.support.ranks import run_ranks, wait_until
from torchdelta.coordination.transport import Channel, Transport
from torchdelta.storage.local import LocalDirectory


def hooks_for(path, model, optimizer=None, every=2):
    tracker = td.DeltaTracker(model, optimizer)
    return (
        td.DeltaCheckpointing(
            path / "saved", tracker, every=every, keep=2, on_signal=signal.SIGTERM
        ),
        td.DeltaPublish(path / "served", tracker, every=every),
        td.DeltaPublish(path / "hourly", tracker, every=timedelta(hours=1)),
    )


def count_exchanges(rank, path, has_stage):
    """For steps 3 to 8: the training thread's exchanges and messages; the writers' exchanges."""
    counts, exchange, send = Counter(), Channel.exchange, Transport.send

    def counted(kind, real):
        def call(*args, **options):
            counts[kind, threading.current_thread().name] += 1
            return real(*args, **options)

        return call

    Channel.exchange, Transport.send = counted("exchange", exchange), counted("send", send)
    model = ddp(Towers())
    optimizer = torch.optim.Adagrad(model.parameters())
    hooks, batches, found = hooks_for(path, model, optimizer), make_batches(9, rank), []
    with td.FullSync(batches, hooks=hooks) if has_stage else nullcontext(batches) as source:
        for step, batch in enumerate(source, 1):
            hooks[0].wait(), hooks[1].wait()
            kinds = (
                ("exchange", "MainThread"),
                ("send", "MainThread"),
                ("exchange", "torchdelta-write"),
            )
            found.append(tuple(counts[kind] for kind in kinds))
            counts.clear()
            train_step(model, optimizer, batch)
            if not has_stage:
                (
                    hooks[0].maybe_save(step),
                    hooks[1].maybe_publish(step),
                    hooks[2].maybe_publish(step),
                )
    return found[3:]


@pytest.mark.parametrize("has_stage", [True, False])
def test_a_steady_version_takes_one_exchange_and_two_behind_training(tmp_path, has_stage):
    for found in run_ranks(3, count_exchanges, tmp_path, has_stage):
        assert found == [(0, 0, 0), (2, 2, 4)] * 3  # Two hooks are due at each even step.


def leaders_resources(rank, path):
    hooks, before = hooks_for(path, Towers(rows=10), every=1), resources()
    with td.FullSync(range(3), hooks=hooks) as batches:
        list(batches)
        for hook in hooks:
            hook.wait()
        wait_until(
            lambda: resources()[0] - before[0] <= len(helper_threads()), "the writers' exits"
        )
        threads, descriptors, _ = (
            now - then for now, then in zip(resources(), before, strict=True)
        )
        dist.barrier()
    return threads, descriptors


def test_a_peer_costs_the_leader_one_descriptor_and_no_thread(tmp_path):
    few, many = (run_ranks(size, leaders_resources, tmp_path / str(size))[0] for size in (2, 6))
    assert (many[0] - few[0], many[1] - few[1]) == (0, 4)


def test_of_a_thousand_ranks_each_reads_a_small_root_and_little_more(tmp_path, monkeypatch):
    job = LargeVersion(tmp_path, ranks=1000, tables=100, stored=[0, 500])
    roots = [job.commit(number) for number in (1, 2)]
    assert all(root.root_bytes < 1_000_000 for root in roots)
    read, real = [], LocalDirectory.read
    monkeypatch.setattr(
        LocalDirectory, "read", lambda d, name, n: read.append(name) or real(d, name, n)
    )
    job.assert_restores(500)
    manifests = {name.partition("-rank")[2] for name in read if "-rank" in name}
    assert manifests <= {f"{rank}-manifest.json" for rank in (0, 499, 500, 501)}
