"""Following the tables with no model."""

import json

import pytest
import torch

import torchdelta as td
from test.support.keyed import EVERY_ID, MixedRun, answers, fill
from test.support.logs import file_of, flip_bit
from test.support.models import ROWS, Towers, assert_same, grow, make_batch
from test.support.runs import Publishing
from torchdelta.config import CONFIG


class Mirror:
    """A consumer. One that `forgets` keeps only a plain step, and no cursor."""

    def __init__(self, path, forgets=False):
        self.path, self.forgets, self.since, self.tables = path, forgets, None, {}

    def catch_up(self):
        found = list(td.changes(self.path, since=self.since))
        for change in found:
            for name, (ids, rows, evicted, whole) in change.tables.items():
                table = self.tables[name] = {} if whole else self.tables[name]
                for id in evicted.tolist():
                    del table[id]
                table.update(zip(ids.tolist(), rows, strict=True))
            self.since = change.cursor and (change.step if self.forgets else change.cursor)
        return found

    def assert_has(self, state):
        for name in ("users", "items"):
            table = self.tables[name]
            rows = torch.stack([table[id] for id in range(len(table))])
            assert_same(rows, state[f"{name}.weight"], name)


def are_whole(found):
    return [change.tables["users"].whole for change in found]


both_kinds = pytest.mark.parametrize("forgets", [False, True])


@both_kinds
def test_whole_tables_and_then_each_versions_rows(tmp_path, forgets):
    mirror = Mirror(tmp_path / "log", forgets)
    assert mirror.catch_up() == []
    run = Publishing(mirror.path).advance(2)
    assert are_whole(mirror.catch_up()) == [True] and mirror.catch_up() == []
    run.advance(2)
    found = mirror.catch_up()
    assert [(change.step, bool(change.cursor)) for change in found] == [(3, True), (4, True)]
    assert_same(found[1].tables["users"].ids, make_batch(4)["user"].unique())
    mirror.assert_has(run.published[4])
    grow(run.model, run.optimizers, ROWS + 9)
    run.advance(), mirror.catch_up()
    mirror.assert_has(run.published[5])


def test_rows_are_decoded_and_come_in_bounded_parts(tmp_path, monkeypatch):
    monkeypatch.setattr(CONFIG, "block_bytes", 4000)
    run, mirror = Publishing(tmp_path, dtype="int8"), Mirror(tmp_path)
    for _ in range(2):
        run.advance(size=300)
        found = mirror.catch_up()
        assert [(c.step, not c.cursor) for c in found][-2:] == [(run.step, True), (run.step, False)]
        assert max(sum(t.rows.nbytes for t in c.tables.values()) for c in found) <= 8000
        mirror.assert_has(td.load_state_dict(tmp_path))


@both_kinds
def test_one_that_fell_behind_gets_whole_tables(tmp_path, forgets):
    run, mirror = Publishing(tmp_path, keep=1).advance(), Mirror(tmp_path, forgets)
    mirror.catch_up(), run.advance(12, size=600)
    assert are_whole(mirror.catch_up()) == [True]
    mirror.assert_has(run.published[13])


@both_kinds
@pytest.mark.parametrize("retrained", [1, 3, 5])
def test_a_restart_that_trains_the_same_steps_on_other_data(tmp_path, forgets, retrained):
    mirror = Mirror(tmp_path, forgets)
    Publishing(tmp_path).advance(3), mirror.catch_up()
    torch.manual_seed(0)
    run = Publishing(tmp_path, Towers()).advance(retrained, rank=1)
    assert are_whole(mirror.catch_up()) == [True]
    mirror.assert_has(run.published[retrained])
    run.advance(3, rank=1), mirror.catch_up(), run.advance(rank=1)
    assert are_whole(mirror.catch_up()) == [False]
    mirror.assert_has(run.published[run.step])


@both_kinds
def test_it_follows_a_rollback_as_replicas_do(tmp_path, forgets):
    run, mirror = Publishing(tmp_path).advance(4), Mirror(tmp_path, forgets)
    mirror.catch_up(), td.pin(tmp_path, "serving", 2), mirror.catch_up()
    mirror.assert_has(run.published[2])
    assert mirror.catch_up() == []
    td.pin(tmp_path, "good", 2), td.unpin(tmp_path, "serving")
    assert [change.step for change in td.changes(tmp_path, since="good")] == [3, 4]
    assert are_whole(mirror.catch_up()) == [False, False]
    mirror.assert_has(run.published[4])


@both_kinds
def test_a_rollback_to_a_later_step_of_the_run_before(tmp_path, forgets):
    first, mirror = Publishing(tmp_path).advance(5), Mirror(tmp_path, forgets)
    torch.manual_seed(0)
    Publishing(tmp_path).advance(3, rank=1), mirror.catch_up()
    td.pin(tmp_path, "serving", 5)
    assert are_whole(mirror.catch_up()) == [True] and mirror.catch_up() == []
    mirror.assert_has(first.published[5])


def test_a_stored_cursor_repeats_nothing_and_learns_of_a_table_that_is_gone(tmp_path):
    Publishing(tmp_path).advance(5)
    run = Publishing(tmp_path).advance()
    (change,) = td.changes(tmp_path)
    since = json.loads(json.dumps(change.cursor))
    assert list(td.changes(tmp_path, since)) == []
    del run.model.items
    (change,) = td.changes(run.publish().path, since)
    assert change.tables["items"].whole and not len(change.tables["items"].ids)


@both_kinds
@pytest.mark.parametrize("folder", ["published", "checkpoints"])
def test_keyed_tables_go_by_raw_id_with_their_evictions(tmp_path, forgets, folder):
    run, mirror, evicted = MixedRun(tmp_path), Mirror(tmp_path / folder, forgets), 0
    fill(run.bare)
    for versions in (1, 1, 3, 1):
        for _ in range(versions):
            run.train(2).publish().save()
        evicted += sum(len(t.evicted) for c in mirror.catch_up() for t in c.tables.values())
        for name, rows in answers(run.bare).items():
            table = mirror.tables[name if name == "items" else f"zch.{name}"]
            mirrored = torch.stack([table.get(id, torch.zeros(4)) for id in EVERY_ID.tolist()])
            assert_same(mirrored, rows, name)
    assert evicted > 50


def test_damage_and_mistakes(tmp_path):
    Publishing(tmp_path).advance(3), flip_bit(file_of(tmp_path, 3, "rows0"))
    found = td.changes(tmp_path, since=1)
    assert next(found).step == 2
    with pytest.raises(td.CheckpointError, match="is damaged"):
        next(found)
    with pytest.raises(ValueError, match="`since` must be"):
        td.changes(tmp_path, since=-1)
