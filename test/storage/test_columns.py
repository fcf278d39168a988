"""Tables whose columns were written by different ranks, and under different plans."""

from itertools import pairwise

import pytest
import torch
from msgspec.structs import replace

from test.support.models import assert_same
from torchdelta.config import CONFIG
from torchdelta.snapshot.own_state import OwnState
from torchdelta.snapshot.staging import WriteRequest
from torchdelta.storage import blocks
from torchdelta.storage.chain import Chain
from torchdelta.storage.compaction import compact
from torchdelta.storage.log import VersionLog
from torchdelta.storage.manifest import FORMAT, ChunkMetadata, Manifest, TensorMetadata
from torchdelta.storage.tensors import Shard, Spec

NAME, ROWS, WIDTH = "model/weight", 20, 12


def commit(log, number, expected, ids, cuts, codec):
    """New values for those rows, or all, in strips of columns. `expected` gets them too."""
    spec = Spec(torch.float32, (ROWS, WIDTH))
    manifest = Manifest(
        *(FORMAT, "publish", "run", number, f"{number:016x}"),
        parent=log.manifest(number - 1).key if number > 1 else None,
        step=number,
        world_size=1,
        created=0.0,
        tensors={NAME: TensorMetadata.of(spec, whole=ids is None, codec=codec)},
    )
    state = WriteRequest("state", OwnState({}, {}).file_entries(), is_state=True)
    requests, form = [state], manifest.codec(NAME)
    for left, right in pairwise([0, *cuts, WIDTH]):
        rows = torch.randn(ROWS if ids is None else len(ids), right - left) + left
        piece = ChunkMetadata(NAME, (0, left), tuple(rows.shape), None if ids is None else "ids")
        entries = {NAME: rows} | ({} if ids is None else {"ids": torch.tensor(ids)})
        requests.append(WriteRequest(f"rows{left}", entries, (piece,)))
        expected[ids or slice(None), left:right] = form.decode(form.encode(rows), torch.float32)
    files = tuple(request.write(log, manifest, 0, only_finite=True) for request in requests)
    log.commit(
        replace(manifest, parts=(log.write_part(manifest, manifest.id, 0, "manifest", files),))
    )


@pytest.mark.parametrize("codec", [None, "float16", "int8"])
def test_each_strip_keeps_its_own_encoding(tmp_path, monkeypatch, codec):
    monkeypatch.setattr(CONFIG, "block_bytes", 300)
    log, expected = VersionLog(tmp_path), torch.empty(ROWS, WIDTH)
    commit(log, 1, expected, None, [6], codec)
    commit(log, 2, expected, [1, 7, 19], [4, 8], codec)
    commit(log, 3, expected, [0, 7], [], codec)
    for kind in ("delta", "base"):
        stored = Chain(log, log.manifest(3))
        read = [blocks.read_block(stored, NAME, *at)[1] for at in blocks.blocks_of(stored, NAME)]
        assert stored.manifest.kind == kind and len(read) > 2
        assert_same(torch.cat(read), expected)
        filled = torch.empty(ROWS, WIDTH)
        stored.fill({NAME: [Shard.whole(filled)]}, {})
        assert_same(filled, expected)
        if kind == "delta":
            compact(log, stored.manifest, lambda _: None)
