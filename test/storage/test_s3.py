"""Everything on an object store, also one that fails."""

import itertools
import json
import multiprocessing
import random
import re
import threading
from functools import partial
from pathlib import Path

import pytest
import torch.distributed as dist
from torch import nn

import torchdelta as td
from test.support.crashes import assert_survives_kills
from test.support.docs import blocks_of, setting
from test.support.keyed import Mixed, MixedRun, answers, fill
from test.support.logs import steps
from test.support.models import Towers, assert_same, ddp, make_batches, train_step
from test.support.ranks import KILLED, die, run_ranks, wait_until
from test.support.runs import Publishing, Run, train_through_failed_writes
from test.support.s3 import Relay, Server, options_for
from test.support.streaming import FILE_BYTES
from torchdelta.config import CONFIG
from torchdelta.storage import remote
from torchdelta.storage.log import VersionLog
from torchdelta.storage.stores import RETRY_SECONDS, open_directory

pytestmark = pytest.mark.xdist_group("s3")  # So that one server does for all.


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("s3"))
    try:
        server.start()
        yield server
    finally:
        server.kill()


@pytest.fixture
def url(server):
    return server.new_url()


@pytest.fixture
def relay(server):
    yield (relay := Relay(server.port))
    relay.close()


def train(rank, url, options, kill_at=None):
    CONFIG.file_bytes = FILE_BYTES
    run = Run(url, keep=2, storage_options=options)
    model = ddp(run.model)
    with td.FullSync(make_batches(12, rank, size=100), hooks=[run.checkpoints]) as batches:
        restored = run.checkpoints.restore(batches)
        for batch in batches:
            train_step(model, run.optimizers, batch)
            if batches.step == kill_at:
                run.checkpoints.wait()
                dist.barrier()
                die()
    return restored, run.state()


def test_two_ranks_are_killed_and_resume_exactly(server, url, tmp_path):
    (_, expected), _ = run_ranks(2, train, tmp_path, None)
    assert run_ranks(2, train, url, server.options, 6) == [KILLED] * 2
    for restored, state in run_ranks(2, train, url, server.options):
        assert restored == 5
        assert_same(state, expected)
    assert_same(td.load_state_dict(url, storage_options=server.options), expected[0])


@pytest.mark.timeout(900)
def test_a_crash_at_any_request_leaves_a_whole_step(server, url, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(CONFIG, "abandoned_seconds", -60)  # The server's clock may be coarse.
    assert_survives_kills(url, server.options, tmp_path, cli, stride=13)


def test_a_replica_follows_through_new_bases_and_deletions(server, url, monkeypatch):
    monkeypatch.setattr(CONFIG, "file_bytes", FILE_BYTES)
    run = Publishing(url, keep=1, storage_options=server.options)
    server.fs.pipe_file(f"{url}/0000000001/notes.txt", b"mine")
    with td.Subscriber(url, Towers(), storage_options=server.options).follow(0.05) as subscriber:
        while steps(url, server.options)[:1] in ([], [1]):
            assert run.advance(size=100).step < 60
        wait_until(lambda: subscriber.step == run.step, "the replica")
        run.assert_served(subscriber)
        assert subscriber.lag == 0
    run.publisher.close()
    assert server.fs.find(f"{url}/0000000001") == [f"{url[5:]}/0000000001/notes.txt"]


def test_keyed_tables(server, url, tmp_path):
    run = MixedRun(tmp_path)
    run.checkpoints = td.DeltaCheckpointing(
        url, run.tracker, every=1, storage_options=server.options
    )
    fill(run.bare)
    run.train().save().train().save().train(2).restore(2)
    assert_same(run.state(), run.saved[2])
    replica = Mixed(tmp_path / "replica")
    assert td.Subscriber(url, replica, storage_options=server.options).poll() == 2
    assert_same(answers(replica), answers(run.bare))


def test_plans_and_every_command(server, url, tmp_path, cli):
    run = Run(url, storage_options=server.options).train_and_save(3)
    store = td.PlanStore(f"{url}/plans", storage_options=server.options)
    name = store.save("job", {"table": 1}, {"ranks": 2})
    assert store.load("job", {"ranks": 2}) == {"table": 1}

    def report(name, *arguments, path=url):
        options = "--storage-options", json.dumps(server.options)
        return cli.json(name, path, *arguments, *options)

    assert report("plans", path=store.path)["plans"][0]["name"] == name
    assert [version["step"] for version in report("ls")] == [1, 2, 3]
    assert report("inspect")["step"] == 3
    assert report("diff", 1, 3)["tensors"]["users.weight"]["changed_rows"] > 8
    assert report("export", tmp_path / "model.safetensors")["step"] == 3
    server.fs.pipe_file(young := f"{url}/0000000003/{'0' * 16}-rank0-compact0.safetensors", b"-")
    assert report("pin", "best")["step"] == 3 and report("compact")["needed"]
    assert report("gc", "--keep", 1)["versions"] == [1, 2] and server.fs.exists(young)
    assert report("verify")["restorable"] == [3] and report("unpin", "best")
    Run(url, storage_options=server.options).assert_restores({3: run.saved[3]})


def test_large_files_go_in_bounded_parts_and_are_read_by_range(relay, url):
    table, options = nn.Embedding(160_000, 32), options_for(relay.port)
    td.DeltaPublish(url, td.DeltaTracker(table), every=1, storage_options=options).publish()
    assert_same(td.load_state_dict(url, storage_options=options), dict(table.state_dict()))
    large = [head.lower() for head in relay.requests if "-tables" in head.partition("\r")[0]]
    sent = [int(re.search(r"content-length: (\d+)", h)[1]) for h in large if h.startswith("put")]
    read = [re.search(r"range: bytes=(\d+)-(\d+)", h) for h in large if h.startswith("get")]
    for sizes in (sent, [int(found[2]) + 1 - int(found[1]) for found in read]):
        assert len(sizes) == 3 and max(sizes) == remote.PART_BYTES
    assert not any("x-amz-copy-source" in head.lower() for head in relay.requests)


def test_listings_are_whole_and_fresh(server, url):
    log = VersionLog(url, server.options)
    assert log.folders() == []
    server.fs.pipe({f"{url}/{number:010d}/file": b"" for number in range(1, 1051)}, batch_size=16)
    assert log.folders() == list(range(1, 1051)) and not log.has(7)
    server.fs.pipe_file(f"{url}/0000000007/manifest.json", b"{}")
    server.fs.rm_file(f"{url}/0000000008/file")
    assert log.has(7) and log.directory.names("0000000008") == []


def test_of_writers_that_race_for_a_name_one_wins(server, url, monkeypatch):
    directory, real = open_directory(url, server.options), remote.RemoteDirectory.exists

    def overtaken(self, name):
        monkeypatch.setattr(remote.RemoteDirectory, "exists", real)
        directory.commit(name, b"first")
        return False

    monkeypatch.setattr(remote.RemoteDirectory, "exists", overtaken)
    with pytest.raises(FileExistsError):
        directory.commit("manifest.json", b"second")
    assert directory.read("manifest.json", 100) == b"first"


def test_a_writer_that_was_displaced_fails_at_its_next_commit(server, url):
    old = Run(url, storage_options=server.options).train_and_save(2)
    new = Run(url, storage_options=server.options).restore()
    with pytest.raises(td.CheckpointError, match="another writer has taken over"):
        old.train(5).save()
    new.train().save().assert_restores(new.saved)
    assert steps(url, server.options) == [1, 2, 3]


def test_passing_faults_cost_nothing(server, relay, url):
    draw, options = random.Random(0), options_for(relay.port)
    relay.fault = lambda _: draw.choice(["refuse", "busy", "lose the answer", *[None] * 12])
    run = Run(url, storage_options=options).train_and_save(4)
    Run(url, storage_options=options).assert_restores(run.saved)
    assert set(relay.fired) == {"refuse", "busy", "lose the answer"}
    assert steps(url, server.options) == [1, 2, 3, 4]


def test_a_commit_whose_answer_is_lost_counts_once(server, relay, url):
    run, tries = Run(url, storage_options=options_for(relay.port)), itertools.count()
    relay.fault = lambda head: (
        re.match(r"PUT \S+manifest", head) and not next(tries) and "lose the answer"
    )
    run.train_and_save(2)
    assert len(relay.fired) == 1 and steps(url, server.options) == [1, 2]


def test_a_large_file_whose_completion_is_not_answered(relay, url):
    def fault(head):
        if re.match(r"POST \S+uploadId", head) and not relay.fired:
            return "lose the answer"
        return re.match(r"DELETE \S+uploadId", head) and "no upload"

    table, options, relay.fault = nn.Embedding(140_000, 32), options_for(relay.port), fault
    td.DeltaPublish(url, td.DeltaTracker(table), every=1, storage_options=options).publish()
    assert relay.fired == ["lose the answer", "no upload"]
    assert_same(td.load_state_dict(url, storage_options=options), dict(table.state_dict()))


def test_a_store_that_hangs_meets_the_deadline(relay, url, monkeypatch):
    log = VersionLog(url, options_for(relay.port, retry_seconds=0.5))
    assert log.folders() == []
    monkeypatch.setattr(CONFIG, "request_seconds", 0.2)
    relay.fault = lambda _: "hang"
    with pytest.raises(td.CheckpointError, match=r"after trying for 0\.5 s.*retry_seconds"):
        log.folders()
    wait_until(lambda: relay.fired, "the fault")


@pytest.mark.parametrize("fault", ["busy", "unheard of"])
def test_an_outage_is_not_taken_for_damage(server, relay, url, cli, fault):
    Run(url, storage_options=server.options).train_and_save(3)
    options = options_for(relay.port, retry_seconds=0)
    relay.fault = lambda head: re.match(r"GET \S+0000000003/\S+rows", head) and fault
    with pytest.raises(td.CheckpointError, match=r"cannot (be )?read"):
        Run(url, storage_options=options).restore(fallback=True)
    line = cli.error("verify", url, "--storage-options", json.dumps(options))
    assert "Check the store" in line and len(relay.fired) == 2


def through_an_outage(rank, url, options, pipe):
    run = Run(url, storage_options=options)
    directory = run.checkpoints._engine.log.directory

    def have_the_store(what):
        # Impatient only in the outage: a server that has just started can stall for 15 s.
        directory._retry_seconds = 0.3 if what == "stop" else RETRY_SECONDS
        if rank == 0:
            pipe.send(what)
            assert pipe.poll(120) and pipe.recv()
        dist.barrier()

    def stop(step):
        if step == 2:
            run.checkpoints.wait()
            have_the_store("stop")

    errors = train_through_failed_writes(run, rank, stop, partial(have_the_store, "start"))
    assert (found := steps(url, options)) == [1, 4, 5, 6], (found, errors)
    Run(url, storage_options=options).assert_restores({n: run.saved[n] for n in (1, 4, 5, 6)})
    return [text for _, text in errors]


def test_a_server_that_stops_and_comes_back(server, relay, url):
    """Moto would forget its files, so there the relay plays the outage."""
    port = server.port if server.is_durable else relay.port
    acts = {"stop": server.kill, "start": server.start}
    if not server.is_durable:
        set_fault = partial(setattr, relay, "fault")
        acts = {
            "stop": lambda: set_fault(lambda _: "refuse"),
            "start": lambda: set_fault(lambda _: None),
        }
    ours, theirs = multiprocessing.Pipe()
    subscriber = td.Subscriber(url, Towers(), storage_options=options_for(port, retry_seconds=0))
    served = []

    def operate():
        for _ in acts:
            assert ours.poll(60)
            served.append((subscriber.poll(), bool(subscriber.error)))
            acts[ours.recv()]()
            ours.send(True)

    (operator := threading.Thread(target=operate)).start()
    first, second = run_ranks(2, through_an_outage, url, options_for(port), theirs, deadline=300)
    operator.join()
    assert first == second and len(first) == 1
    assert "step 2 was not written" in first[0] and "Check the store" in first[0]
    assert served == [(1, False), (1, True)] and (subscriber.poll(), subscriber.error) == (6, None)


def test_a_bucket_that_does_not_exist(server):
    for url, call in itertools.product(["s3://absent", "s3://absent/log"], [Run.save, Run.restore]):
        with pytest.raises(td.CheckpointError, match="bucket 'absent' does not exist"):
            call(Run(url, storage_options={**server.options, "retry_seconds": 0}))
    assert Run(server.new_url(), storage_options=server.options).restore().step is None


@pytest.mark.parametrize("place", ["memory://{name}", "dir://log::file://{path}"])
def test_other_file_systems(tmp_path, place):
    url = place.format(name=tmp_path.name, path=tmp_path)
    run = Run(url, keep=1).train_and_save(8, size=600)
    assert steps(url, None)[0] > 1
    Run(url).assert_restores({8: run.saved[8]})


def test_bad_places_and_options():
    options = options_for(1)
    for path, given, error, text in [
        (Path("s3://tests/log"), options, ValueError, "lost a slash"),
        ("simplecache::memory://log", None, ValueError, "hide new versions"),
        ("log", "profile", TypeError, "must be a dict"),
        ("log", {"retry_seconds": -1}, ValueError, "number of seconds"),
    ]:
        with pytest.raises(error, match=text):
            td.list_versions(path, storage_options=given)


def run_the_page(_, url, options, folder):
    (block,) = blocks_of("storage")
    exec(block.replace("s3://my-bucket", url), setting(folder) | {"options": options})
    assert steps(f"{url}/ranker/ckpt", options) == [0]


def test_the_manuals_code(server, url, tmp_path):
    run_ranks(1, run_the_page, url, server.options, tmp_path)
