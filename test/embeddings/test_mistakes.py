"""Mistakes that would otherwise change or lose rows without a word."""

import pytest
import torch

import torchdelta as td

IDS = torch.tensor([1, 2])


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
