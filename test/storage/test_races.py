"""Two users of one log, with the second put in at the worst moment for the first."""

import pytest

import torchdelta as td
from test.support.logs import contents, folder, kinds
from test.support.models import assert_same
from test.support.runs import Publishing
from torchdelta.storage.chain import Chain
from torchdelta.storage.compaction import compact
from torchdelta.storage.local import LocalDirectory
from torchdelta.storage.log import VersionLog
from torchdelta.storage.retention import Retention
from torchdelta.storage.verification import Verification


@pytest.fixture
def run(tmp_path):
    return Publishing(tmp_path).advance(4)


@pytest.fixture
def log(run):
    return VersionLog(run.path)


@pytest.fixture
def interpose(monkeypatch):
    """Does `work` just before, or after, the next call of a method, which must come."""
    pending = []

    def arrange(owner, name, work, *, after=False):
        real = getattr(owner, name)

        def once(*args, **kwargs):
            monkeypatch.setattr(owner, name, real)
            pending.remove(name)
            result = real(*args, **kwargs) if after else None
            work()
            return result if after else real(*args, **kwargs)

        pending.append(name)
        monkeypatch.setattr(owner, name, once)

    yield arrange
    assert not pending


def compact_at(log, number):
    compact(log, log.manifest(number), lambda _: None)


def prune(log):
    """Leaves the newest version alone."""
    compact_at(log, log.newest())
    retention = Retention(log)
    retention.delete(retention.find(1))


def test_a_listing_that_retention_outran_is_made_again(run, log, interpose):
    interpose(VersionLog, "folders", lambda: (run.advance(), prune(log)), after=True)
    assert list(log.newest_first()) == [5]


def test_gc_goes_on_when_another_deletes_first(log, interpose):
    interpose(VersionLog, "manifest", lambda: prune(log))
    assert not any(Retention(log).find(None))


def test_gc_goes_on_when_a_draft_is_renamed(run, log, interpose):
    draft = folder(run.path, 4) / "manifest.json.0123456789abcdef.tmp"
    draft.touch()
    interpose(LocalDirectory, "modified", draft.unlink)
    assert not any(Retention(log).find(None))


@pytest.mark.parametrize(
    ("owner", "name"), [(VersionLog, "load"), (VersionLog, "write"), (LocalDirectory, "commit")]
)
def test_compacting_never_brings_a_deleted_version_back(run, log, interpose, owner, name):
    interpose(owner, name, lambda: prune(log))
    with pytest.raises(td.CheckpointError, match=r"version 3 was deleted .* Compact a newer one"):
        compact_at(log, 3)
    assert log.folders() == [4]
    assert_same(td.load_state_dict(run.path), run.published[4])


def test_nor_between_the_deletion_of_its_root_and_its_files(log, interpose):
    compact_at(log, 4)
    retention = Retention(log)
    garbage = retention.find(1)
    interpose(VersionLog, "record_compaction", lambda: retention.delete(garbage))
    with pytest.raises(td.CheckpointError, match="version 3 was deleted"):
        compact_at(log, 3)
    assert log.folders() == [4]


def test_compacting_leaves_every_file_as_it_was(run, log):
    before = contents(run.path)
    compact_at(log, 3)
    assert kinds(run.path)[2] == "base" and before.items() < contents(run.path).items()


def test_the_writer_leaves_a_compaction_of_its_newest_version_alone(run, log, interpose):
    interpose(VersionLog, "commit", lambda: compact_at(log, 5), after=True)
    run.advance()
    assert kinds(run.path)[-1] == "base"
    assert_same(td.load_state_dict(run.path), run.published[5])


def test_verification_does_not_take_deletion_for_damage(log, interpose):
    interpose(VersionLog, "load", lambda: prune(log))
    found = Verification(log, lambda *_: None)
    assert [(verdict.step, verdict.fault) for verdict in found.verdicts] == [(4, None)]


def test_a_restart_whose_base_vanishes_under_it_writes_the_tables_whole(run, interpose):
    def delete():
        next(folder(run.path, 1).glob("*tables*")).unlink()

    interpose(Chain, "chunks", delete)
    again = Publishing(run.path, run.model).publish()
    assert kinds(run.path)[-1] == "base"
    assert_same(td.load_state_dict(run.path), again.published[0])
