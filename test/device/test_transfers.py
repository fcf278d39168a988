"""The order of copies, on a device whose copies finish as late as they may."""

import threading
from unittest import mock

import numpy as np
import pytest
import torch

import torchdelta as td
from test.device import stand_in
from test.device.machine import device, in_a_process, moved, on_host
from test.support.models import Towers, assert_same, make_batch, train_step
from test.support.runs import Publishing, Run
from torchdelta.config import CONFIG
from torchdelta.devices import streams_of
from torchdelta.storage.transfers import Download, Upload

pytestmark = pytest.mark.stand_in


def round_trip():
    """Whether rows come to the host and go back whole, in many more blocks than are in flight."""
    CONFIG.transfer_bytes, values = 1024, torch.randn(1000, 8)
    source, ids, download = moved(values), torch.arange(0, 1000, 3), Download()
    target = streams_of(device()).pinned(len(ids) * 32).view(torch.float32).view(-1, 8)
    download.add(source, ids, target)
    download.release_sources()
    source.zero_()
    assert not torch.equal(target, values[ids])  # The last blocks are still on their way.
    download.wait()
    (upload := Upload()).add(target.clone(), ids.numpy(), source)
    upload.wait()
    return torch.equal(stand_in.twin(source)[ids], values[ids])


@in_a_process
def test_no_buffer_is_read_or_reused_too_early(path):
    assert round_trip()
    with mock.patch.object(Download, "wait"):  # The stand-in would show it.
        assert not round_trip()


@in_a_process
def test_a_pinned_buffer_is_refilled_only_after_its_copy(path):
    CONFIG.transfer_bytes, values = 1024, np.arange(4096, dtype=np.float32)
    sent, upload = [], Upload()
    with mock.patch.object(stand_in.LateStreams, "wait"):  # As if the kernels were far behind too.
        for block in torch.from_numpy(values).split(256):
            sent.append(upload._send(block, device()))
    streams_of(device()).synchronize(all_streams=True)
    assert np.array_equal(torch.cat(sent).cpu().numpy(), values) and len(stand_in.PINNED) == 2


@in_a_process
def test_training_goes_on_before_the_rows_are_on_the_host(path):
    run = Run(path, Towers().to(device())).save()
    for run.step in (1, 2, 3):
        train_step(run.model, run.optimizers, moved(make_batch(run.step)))
        pinned, before = set(stand_in.PINNED), len(stand_in.BLOCKED)
        run.save()
        waiting = {thread for thread, why in stand_in.BLOCKED[before:] if why == "event"}
        assert "torchdelta-write" in waiting
    assert pinned and pinned == set(stand_in.PINNED)
    run.assert_restores(run.saved)


@in_a_process
def test_device_memory_stays_within_its_bound(path):
    CONFIG.transfer_bytes, peaks = 16 << 10, []
    run = Run(path, Towers(rows=50_000).to(device()))
    copy, before = stand_in.LateStreams.copy, sum(stand_in.LIVE.values())

    def measured(*args):
        peaks.append(sum(stand_in.LIVE.values()) - before)
        return copy(*args)

    with mock.patch.object(stand_in.LateStreams, "copy", measured):
        run.checkpoints.save(0)
        run.restore()
    assert len(peaks) > 700 and max(peaks) <= 4 * CONFIG.transfer_bytes


@in_a_process
def test_an_update_waits_for_a_readers_kernels_and_the_next_reader_for_it(path):
    run, served, seen = Publishing(path).advance(), Towers().to(device()), []
    subscriber = td.Subscriber(path, served)
    with subscriber.read():
        weight = stand_in.twin(served.users.weight.detach())
        run.advance()
        stand_in.launch(lambda: seen.append(weight.clone()))
    assert not seen
    (updater := threading.Thread(target=subscriber.poll)).start()
    updater.join()
    assert_same(seen, [run.published[1]["users.weight"]])
    assert_same(weight, run.published[2]["users.weight"])
    assert not stand_in._QUEUE
    assert_same(on_host(served.state_dict()), run.published[2])


@in_a_process
def test_helper_threads_take_the_trainers_device(path):
    names, source = set(), (moved(make_batch(step)) for step in range(2))
    select = lambda: names.add(threading.current_thread().name)  # noqa: E731
    with mock.patch.object(stand_in.LateStreams, "selector", lambda _: select):
        run = Run(path, Towers().to(device()))
        with td.FullSync(source, hooks=[run.checkpoints]) as batches:
            for batch in batches:
                train_step(run.model, run.optimizers, batch)
    assert names >= {"torchdelta-fetch", "torchdelta-write"}
