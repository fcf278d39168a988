"""The ids that keyed tables get from a log, and the demo's tables for them."""

import pytest

from torchdelta.demo.logs import read_log, synthetic_log


def raw_users(tmp_path, users):
    """The raw id of each row, in the file's order, which is the reverse of the order in time."""
    rows = "".join(f"{user},{n},{n % 5},{1000 - n}\n" for n, user in enumerate(users))
    (tmp_path / "log.csv").write_text("user,item,rating,time\n" + rows)
    log = read_log(tmp_path / "log.csv")
    assert log.raw_items[log.items].tolist() == list(range(len(users)))[::-1]
    return log.raw_users[log.users].tolist()[::-1]


def test_whole_numbers_are_their_own_ids(tmp_path):
    users = [5, -(2**63), 2**63 - 1, 0, 5, 2**53 + 1]
    assert raw_users(tmp_path, [*users, "0110912", "\uff11\uff12"]) == [*users, 110912, 12]


@pytest.mark.parametrize("pair", [("7", "007"), ("ann", "bob"), (2**63, 2**64), ("1.0", "1")])
def test_other_ids_are_hashed_and_stay_distinct(tmp_path, pair):
    first, second, again = raw_users(tmp_path, [*pair, pair[0]])
    assert first == again != second
    assert raw_users(tmp_path, ["zed", *pair[::-1]])[1:] == [second, first]


def test_the_synthetic_log_has_distinct_ids_with_gaps():
    log = synthetic_log()
    for ids in log.raw_users, log.raw_items:
        assert len(set(ids.tolist())) == len(ids) < ids.max()
