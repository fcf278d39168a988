"""The count of a KV table's rows, which decides when a new base is due."""

import numpy as np
import pytest
import torch

import torchdelta as td
from torchdelta.embeddings.census import Census


@pytest.mark.parametrize("count", [0, 1, 4000, 5000, 300_000])
def test_repeats_are_not_counted(count):
    census = Census()
    for ids in np.array_split(np.arange(3 * count) % max(count, 1), 20):
        census.add(ids)
    assert len(census) == (count if count <= 4000 else pytest.approx(count, rel=0.05))


def test_a_table_counts_the_rows_that_it_was_opened_with_until_it_is_cleared(tmp_path):
    table = td.KVEmbedding(tmp_path, 2)
    table(torch.arange(100))
    table.close()
    table = td.KVEmbedding(tmp_path, 2)
    assert table.approximate_rows == 100
    table.clear()
    table(torch.arange(7))
    assert table.approximate_rows == 7
