"""Mistakes that would otherwise change or lose rows without a word."""

import pytest
import torch

import torchdelta as td
from test.support.ranks import logged

IDS = torch.tensor([1, 2])


def test_a_lookup_without_gradients_in_train_mode_warns_once():
    table = td.ZchEmbedding(4, 2)
    with logged() as messages:
        table(IDS)
        with torch.no_grad():
            table.eval()(IDS)
            assert not messages
            table.train()(IDS)
            table(IDS)
    assert len(messages) == 1 and "call eval()" in messages[0]


def test_a_tracked_table_warns_of_rows_that_no_checkpoint_gave_it(tmp_path):
    def warnings_of_a_run(*, clear=False, save=False):
        model = torch.nn.Sequential(td.KVEmbedding(tmp_path / "db", 2))
        checkpoints = td.DeltaCheckpointing(tmp_path / "log", td.DeltaTracker(model), every=1)
        with logged() as messages:
            if checkpoints.restore() is None and clear:
                model[0].clear()
            for _ in range(2):
                model(IDS).sum().backward()
        if save:
            checkpoints.save()
        checkpoints.close()
        model[0].close()
        return messages

    assert not warnings_of_a_run()
    (message,) = warnings_of_a_run()
    assert "an earlier run left" in message
    assert not warnings_of_a_run(clear=True, save=True)
    assert not warnings_of_a_run()


@pytest.mark.parametrize(
    "rows",
    [
        {"ids": torch.tensor([5, 5]), "records": torch.ones(2, 2)},
        {"ids": torch.tensor([5, 6]), "records": torch.ones(1, 2)},
        {"ids": torch.tensor([5, 6])},
    ],
)
def test_a_state_dict_with_bad_rows_leaves_the_table_as_it_was(tmp_path, rows):
    table = td.KVEmbedding(tmp_path, 2)
    before = table(IDS).detach()
    with pytest.raises(ValueError, match="must"):
        table.load_state_dict({**table.state_dict(), **rows})
    assert torch.equal(table.eval()(IDS), before)
