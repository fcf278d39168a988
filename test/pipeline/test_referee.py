"""Rulings on reports that real ranks give only by a rare timing."""

from torchdelta.pipeline.referee import Referee, Report


def second_pass(origin, ready):
    quiet = dict.fromkeys(Report._fields, 0) | {"error": None, "topic": None, "farewell": None}
    return Report(**quiet | {"number": 2, "origin": origin, "step": origin[0], "ready": ready})


def test_a_pass_that_ranks_began_at_different_steps_clears_nothing():
    ruling = Referee([0, 1], 10, 10).rule([second_pass((4, 1), 5), second_pass((3, 0), 4)], 0.0)
    assert ruling.fault.ranks == [1] and ruling.number != 2
