import re
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from torch import nn

import torchdelta as td
from test.support.logs import file_of, flip_bit, folder, kinds
from test.support.models import Towers, assert_same, digest, snapshot
from test.support.ranks import logged, run_ranks, wait_until
from test.support.runs import Publishing, Run
from torchdelta.config import CONFIG
from torchdelta.publish import rwlock
from torchdelta.storage.chain import Chain
from torchdelta.storage.chunks import Chunk
from torchdelta.storage.directory import Directory
from torchdelta.storage.local import LocalDirectory
from torchdelta.storage.log import VersionLog


@pytest.fixture
def run(tmp_path):
    return Publishing(tmp_path / "log").advance(2)


@pytest.fixture
def subscriber(run):
    with td.Subscriber(run.path, Towers()) as subscriber:
        assert subscriber.poll() == 2
        yield subscriber


def read_elsewhere(subscriber):
    def read():
        with subscriber.read() as model:
            return subscriber.step, digest(model.state_dict())

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(read).result(30)


@contextmanager
def open_read(subscriber):
    """A `read()` block on another thread."""
    entered, leave = threading.Event(), threading.Event()

    def read():
        with subscriber.read():
            entered.set()
            assert leave.wait(30)

    with ThreadPoolExecutor(1) as pool:
        reader = pool.submit(read)
        assert entered.wait(30)
        try:
            yield
        finally:
            leave.set()
        reader.result(30)


def followers():
    return [thread for thread in threading.enumerate() if thread.name == "torchdelta-follow"]


def test_follows_from_before_the_first_version_until_it_is_closed(tmp_path):
    subscriber = td.Subscriber(tmp_path / "log", Towers())
    assert (subscriber.poll(), subscriber.step, subscriber.lag) == (None, None, 0)
    assert subscriber.follow().follow() is subscriber and len(followers()) == 1
    run = Publishing(tmp_path / "log").advance(3)
    wait_until(lambda: subscriber.step == 3, "step 3")
    subscriber.close()
    subscriber.close()
    assert not followers()
    run.advance().assert_served(subscriber, 3)
    with subscriber.follow():
        wait_until(lambda: subscriber.step == 4, "step 4")
    assert not followers()


def follow_and_return(_, path):
    subscriber = td.Subscriber(path, Towers()).follow()
    wait_until(lambda: subscriber.step == 2, "step 2")
    return len(followers())


def test_a_process_that_never_closes_can_exit(run):
    assert run_ranks(1, follow_and_return, run.path) == [1]


def test_lag_counts_from_the_oldest_version_not_served(run, subscriber, monkeypatch):
    assert subscriber.lag == 0
    run.advance(3)
    created = {m.number: m.created for m in VersionLog(run.path).manifests()}
    now = created[5] + 100
    monkeypatch.setattr(time, "time", lambda: now)
    assert subscriber.lag == now - created[3]
    assert td.Subscriber(run.path, Towers()).lag == now - created[1]
    folder(run.path, 3).rename(run.path / "away")
    assert subscriber.lag == now - created[4]
    (run.path / "away").rename(folder(run.path, 3))
    assert (subscriber.poll(), subscriber.lag) == (5, 0)


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_readers_pass_while_the_store_is_read(tmp_path, monkeypatch, dtype):
    run, subscriber = Publishing(tmp_path, dtype=dtype), td.Subscriber(tmp_path, Towers())
    assert run.advance() and subscriber.poll() == 1
    before, met = read_elsewhere(subscriber), []
    run.advance(2)

    def with_a_reader(real):
        return lambda *args: (met.append(read_elsewhere(subscriber)), real(*args))[1]

    for name in ("names", "exists", "read", "size", "stamp", "load"):
        monkeypatch.setattr(LocalDirectory, name, with_a_reader(getattr(LocalDirectory, name)))
    fill = Chain.fill

    def fill_with_files_wiped(*args):  # So not even a page fault can reach the store.
        for file in tmp_path.glob("*/*.safetensors"):
            with file.open("r+b") as opened:
                opened.write(bytes(file.stat().st_size))
        fill(*args)

    expected = digest(td.load_state_dict(tmp_path))
    monkeypatch.setattr(Chain, "fill", fill_with_files_wiped)
    assert subscriber.poll() == 3
    assert len(met) > 10 and set(met) == {before}
    assert read_elsewhere(subscriber) == (3, expected)


def test_a_read_that_begins_during_the_copy_sees_its_end(run, subscriber, monkeypatch):
    run.advance()
    copy, readers = Chunk.copy_into, []

    def copy_and_read(*args):
        nbytes = copy(*args)
        readers.append(pool.submit(read_elsewhere, subscriber))
        return nbytes

    with ThreadPoolExecutor(8) as pool:
        monkeypatch.setattr(Chunk, "copy_into", copy_and_read)
        subscriber.poll()
    assert len(readers) == 4
    assert {reader.result() for reader in readers} == {(3, digest(run.published[3]))}


def test_a_slow_reader_holds_up_the_update_but_no_other_reader(run, subscriber, monkeypatch):
    run.advance()
    yielded, wait = threading.Event(), rwlock.RWLock._await_end_of
    monkeypatch.setattr(rwlock.RWLock, "_await_end_of", lambda *args: (yielded.set(), wait(*args)))
    with open_read(subscriber):
        subscriber.follow()
        assert yielded.wait(30)
        assert read_elsewhere(subscriber) == (2, digest(run.published[2]))
    wait_until(lambda: subscriber.step == 3, "step 3")


def test_a_read_that_never_ends_is_reported(run, subscriber, monkeypatch):
    run.advance(2)
    monkeypatch.setattr(CONFIG, "reader_seconds", 0.01)
    waits, writing = [], rwlock.RWLock.writing
    monkeypatch.setattr(rwlock.RWLock, "writing", lambda self: (waits.append(1), writing(self))[1])
    with open_read(subscriber):
        assert subscriber.poll() == 2 and "Keep them short" in str(subscriber.error)
    assert len(waits) == 1, "an older version would meet the same reader"
    assert (subscriber.poll(), subscriber.error) == (4, None)


def test_reads_nest_and_refuse_a_poll(run, subscriber):
    run.advance()
    with subscriber.read() as outer:
        subscriber.follow()
        wait_until(lambda: subscriber._lock._is_shut, "the update to wait")
        with subscriber.read() as inner, pytest.raises(td.TorchDeltaError, match="wait for itself"):
            assert inner is outer and subscriber.step == 2
            subscriber.poll()


def cut_short(file):
    file.write_bytes(file.read_bytes()[:-8])


@pytest.mark.parametrize("label", ["rows", "dense", "state", "manifest"])
@pytest.mark.parametrize("damage", [flip_bit, cut_short])
def test_a_damaged_version_is_never_applied(run, subscriber, label, damage):
    run.advance(2)
    file = file_of(run.path, 4, label)
    whole = file.read_bytes()
    damage(file)
    with logged() as messages:
        assert subscriber.poll() == subscriber.poll() == 3
    run.assert_served(subscriber, 3)
    (message,) = messages
    assert file.name in str(subscriber.error) and "Still serving step 3" in message
    assert subscriber.lag > 0
    assert td.Subscriber(run.path, Towers()).poll() == 3
    file.write_bytes(whole)
    assert (subscriber.poll(), subscriber.error) == (4, None)
    run.assert_served(subscriber)


def test_the_next_base_leads_round_a_lost_file(run, subscriber):
    run.advance()
    file_of(run.path, 3, "rows").unlink()
    run.advance()
    assert subscriber.poll() == 2 and "is missing" in str(subscriber.error)
    run.advance(size=20000)
    assert kinds(run.path)[-1] == "base" and subscriber.poll() == 5
    run.assert_served(subscriber)


def test_a_version_of_another_model_changes_nothing(run):
    model = Towers(rows=100, width=4)
    before, subscriber = snapshot(model), td.Subscriber(run.path, model)
    with pytest.raises(td.CheckpointError, match=r"users.weight is float32 \[2000, 8\]"):
        subscriber.poll()
    assert_same(snapshot(model), before)
    with td.Subscriber(run.path, model).follow() as subscriber:
        wait_until(lambda: subscriber.error, "the error")
        assert subscriber.step is None and followers()


def test_an_interrupted_copy_is_not_served_and_is_repaired(run, subscriber, monkeypatch):
    run.advance()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Chunk, "copy_into", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        subscriber.poll()
    with pytest.raises(td.CheckpointError, match="interrupted"):
        read_elsewhere(subscriber)
    assert subscriber.poll() == 3
    run.assert_served(subscriber)


def test_a_store_that_is_down_or_emptied_is_reported(run, subscriber, monkeypatch):
    def down(*_):
        raise RuntimeError("no route to the store")

    with monkeypatch.context() as patch:
        patch.setattr(Directory, "exists", down)
        assert subscriber.poll() == 2 and "no route to the store" in str(subscriber.error)
        with pytest.raises(td.CheckpointError, match="no route"):
            _ = subscriber.lag
    shutil.rmtree(run.path)
    assert subscriber.poll() == 2 and "no versions any more" in str(subscriber.error)
    again = Publishing(run.path).advance(2)  # The same numbers and steps, with other weights.
    assert (subscriber.poll(), subscriber.error) == (2, None)
    again.assert_served(subscriber)


def count_operations(monkeypatch):
    """The calls to the store from now on, by name."""
    calls = Counter()

    def count(name):
        real = getattr(LocalDirectory, name)
        monkeypatch.setattr(
            LocalDirectory, name, lambda *args: (calls.update([name]), real(*args))[1]
        )

    for name in ("names", "read", "size", "stamp", "load"):
        count(name)
    return calls


def test_polling_costs_the_same_however_long_the_log(tmp_path, monkeypatch):
    run, subscriber = Publishing(tmp_path), td.Subscriber(tmp_path, Towers())
    calls, costs = count_operations(monkeypatch), []
    for versions in (10, 90):
        assert run.advance(versions, size=1) and subscriber.poll()
        run.advance(size=1)
        for poll in (subscriber.poll, subscriber.poll, lambda: subscriber.lag):
            calls.clear()
            poll()
            costs.append(dict(calls))
    assert costs[:3] == costs[3:] and not any("names" in cost for cost in costs)
    assert sum(costs[1].values()) == 5 and costs[0]["load"] == 3
    run.assert_served(subscriber)


def test_falling_behind_retention_reloads_in_place(tmp_path):
    run, model = Publishing(tmp_path, keep=1).advance(), Towers()
    subscriber, places = td.Subscriber(tmp_path, model), [t.data_ptr() for t in model.tables()]
    assert subscriber.poll() == 1
    run.advance(12, size=400)
    assert td.list_versions(tmp_path)[0].number > 2 and subscriber.poll() == 13
    run.assert_served(subscriber)
    assert [table.data_ptr() for table in model.tables()] == places


def large():
    return nn.Embedding.from_pretrained(torch.ones(1 << 19, 32))


def own_memory():
    """Without mapped files, whose pages are the system's cache."""
    return 1024 * int(re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def growth_of_a_late_start(_, small, path):
    assert td.Subscriber(small, Towers()).poll()  # Loads the code.
    model, copy_into, samples = large(), Chunk.copy_into, []
    Chunk.copy_into = lambda *args: samples.append(own_memory()) or copy_into(*args)
    before = own_memory()
    assert td.Subscriber(path, model).poll() == 0 and model.weight.max() == model.weight.min() == 2
    return max(samples) - before


def test_a_late_start_takes_no_second_copy_of_the_model(run, tmp_path, monkeypatch):
    monkeypatch.setattr(CONFIG, "file_bytes", 2 << 20)
    model = large()
    model.weight.add_(1)
    td.DeltaPublish(tmp_path / "large", td.DeltaTracker(model), every=1).publish()
    (growth,) = run_ranks(1, growth_of_a_late_start, run.path, tmp_path / "large")
    assert growth < model.weight.nbytes / 4


def test_serves_a_model_that_was_built_in_inference_mode(run):
    with torch.inference_mode():
        subscriber = td.Subscriber(run.path, Towers())
        assert subscriber.poll() == 2
    assert run.advance() and subscriber.poll() == 3
    run.assert_served(subscriber)


def test_follows_checkpoints_and_an_object_store(tmp_path):
    saving = Run(tmp_path, Towers(norm=True)).train_and_save(2)
    model = Towers(norm=True)
    assert td.Subscriber(tmp_path, model).poll() == 2
    assert_same(model.state_dict(), saving.saved[2][0])
    url = f"memory://{tmp_path.name}"
    run, subscriber = Publishing(url, keep=2), td.Subscriber(url, Towers())
    for step in range(1, 7):
        assert run.advance(size=600) and subscriber.poll() == step
        run.assert_served(subscriber)
    assert td.list_versions(url)[0].number > 1


def test_bad_arguments_are_refused(tmp_path):
    with pytest.raises(TypeError, match="`model` must be"):
        td.Subscriber(tmp_path, {})
    for interval in (0, -1, float("nan"), "1", True):
        with pytest.raises(ValueError, match="`interval` must be"):
            td.Subscriber(tmp_path, Towers()).follow(interval)


@pytest.mark.parametrize("follows", [False, True])
def test_a_read_waits_for_the_first_version(tmp_path, follows):
    run = Publishing(tmp_path)
    with td.Subscriber(tmp_path, Towers()) as subscriber:
        if follows:
            subscriber.follow()
        with pytest.raises(td.CheckpointError, match=re.escape(f"no version of {tmp_path}")):
            subscriber.read(timeout=0.05).__enter__()
        (trainer := threading.Timer(0.05, run.advance)).start()
        with subscriber.read():
            assert subscriber.step == 1
        trainer.join()
        run.assert_served(subscriber)


@pytest.mark.parametrize("follows", [False, True])
def test_a_read_does_not_wait_for_a_version_of_another_model(tmp_path, follows):
    Publishing(tmp_path).advance()
    with td.Subscriber(tmp_path, Towers(rows=5000)) as subscriber:
        if follows:
            subscriber.follow()
        with pytest.raises(td.CheckpointError, match="does not fit"):
            subscriber.read(timeout=3600).__enter__()
