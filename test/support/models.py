"""Small models, their batches, and comparison to the bit."""

import copy

import torch
import torch.distributed as dist
import xxhash
from torch import nn

from torchdelta.storage.tensors import raw_bytes

ROWS = 2000


class Towers(nn.Module):
    def __init__(self, rows=ROWS, width=8, *, sparse=True, dropout=0.0, norm=False, **options):
        super().__init__()
        self.users = nn.Embedding(rows, width, sparse=sparse, **options)
        self.items = nn.EmbeddingBag(rows, width, mode="sum", sparse=sparse, **options)
        self.head = nn.Sequential(
            nn.BatchNorm1d(2 * width) if norm else nn.Identity(),
            nn.Dropout(dropout),
            nn.Linear(2 * width, 1),
        )

    def forward(self, batch):
        both = torch.cat([self.users(batch["user"]), self.items(batch["item"])], dim=1)
        return (self.head(both).squeeze(1) - batch["label"].to(both.dtype)).square().mean()

    def tables(self):
        return [self.users.weight, self.items.weight]


def ddp(model, **options):
    """The model as a rank trains it: under DDP if there are several, and with dense gradients.

    Gloo's two threads can corrupt the heap when they reduce a sparse gradient beside another.
    """
    if not dist.is_initialized():
        return model
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = False
    return nn.parallel.DistributedDataParallel(model, **options)


def ids_of(batch):
    return {"users": batch["user"], "items": batch["item"]}


def make_batch(seed, size=8, rows=ROWS):
    generator = torch.Generator().manual_seed(seed)
    return {
        "user": torch.randint(rows, (size,), generator=generator),
        "item": torch.randint(rows, (size, 2), generator=generator),
        "label": torch.rand(size, generator=generator),
    }


def make_batches(count, rank=0, **options):
    return [make_batch(1000 * rank + index, **options) for index in range(count)]


def train_step(model, optimizers, batch):
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    for optimizer in optimizers:
        optimizer.zero_grad()
    model(batch).backward()
    for optimizer in optimizers:
        optimizer.step()


def grow(model, optimizers, rows, *, is_new_module=False):
    """Gives both towers so many rows, as a program would that meets new ids."""
    for name in ("users", "items"):
        table = getattr(model, name)
        old, added = table.weight, torch.randn(rows - len(table.weight), table.embedding_dim)
        if is_new_module:
            setattr(model, name, table := copy.deepcopy(table))
        table.weight, table.num_embeddings = nn.Parameter(torch.cat([old.detach(), added])), rows
        for optimizer in optimizers:
            group, state = optimizer.param_groups[0], optimizer.state.pop(old)
            group["params"] = [table.weight if each is old else each for each in group["params"]]
            state["sum"] = torch.cat([state["sum"], torch.zeros_like(added)])
            optimizer.state[table.weight] = state


def snapshot(*objects):
    return copy.deepcopy([each.state_dict() for each in objects])


def assert_same(actual, expected, where="state"):
    """Equal in structure, type and every bit."""
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert actual.layout == expected.layout, where
        assert raw_bytes(actual.to_dense()) == raw_bytes(expected.to_dense()), where
    elif isinstance(expected, dict):
        assert set(actual) == set(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert (type(actual), len(actual)) == (type(expected), len(expected)), where
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        assert (type(actual), actual) == (type(expected), expected), where


def assert_same_numbers(actual, expected):
    """As `assert_same`, but a NaN fails even where both have it."""
    assert_same(actual, expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def digest(state):
    found = xxhash.xxh3_64()
    for key in sorted(state):
        found.update(raw_bytes(state[key]))
    return found.hexdigest()
