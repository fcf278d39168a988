"""A model with a table of every kind, and its rows by raw id, however they are sharded."""

import torch
import torch.distributed as dist
from torch import nn

import torchdelta as td
from test.support.models import ddp, snapshot
from torchdelta.tracking import Delta

KNOWN_IDS = 4000


def raw(numbers):
    """Distinct numbers as distinct ids, of both signs and all sizes."""
    return torch.as_tensor(numbers, dtype=torch.int64) * 0x1E3779B97F4A7C15


EVERY_ID = raw(range(KNOWN_IDS))


class Mixed(nn.Module):
    """No small number of ranks divides the ZCH sizes, and `tags` has too few buckets for three."""

    def __init__(self, database, users=211, tags=131, cache_rows=16, optimizer="adam"):
        super().__init__()
        self.days = nn.Embedding(500, 4, sparse=True)
        self.zch = td.ZchEmbeddingCollection(
            {
                "users": td.ZchEmbedding(users, 4, num_buckets=5),
                "tags": td.ZchEmbeddingBag(tags, 4, eviction="lfu", mode="sum", num_buckets=2),
            }
        )
        self.items = td.KVEmbedding(database, 4, cache_rows=cache_rows, optimizer=optimizer)
        self.head = nn.Linear(16, 1)

    def forward(self, batch):
        found = self.zch({"users": batch["user"], "tags": batch["tags"]})
        rows = torch.cat([self.days(batch["day"]), *found.values(), self.items(batch["item"])], 1)
        return (self.head(rows).squeeze(1) - batch["label"]).square().mean()


def mixed_ids(batch):
    names = {"days": "day", "zch.users": "user", "zch.tags": "tags", "items": "item"}
    return {table: batch[column] for table, column in names.items()}


def mixed_batch(seed, size=8):
    generator = torch.Generator().manual_seed(seed)

    def ids(*shape):  # Some are popular, and most are rare.
        return raw((KNOWN_IDS * torch.rand(shape, generator=generator) ** 2).long())

    return {
        "day": torch.randint(500, (size,), generator=generator),
        "user": ids(size),
        "tags": ids(size, 2),
        "item": ids(size),
        "label": torch.rand(size, generator=generator),
    }


def fill(model):
    """Fills the tables as a long run would have: new ids then evict, and deltas are small."""
    for ids in EVERY_ID[-400:].split(16):
        model.zch({"users": ids, "tags": ids[None]})
    model.items(EVERY_ID[-1000:])
    return model


def records_of(table):
    with table.create_checkpoint() as handle:
        ids = td.KVTensor(handle).ids()
    return ids, table.read_records(ids)


def answers(model):
    """What each keyed table of `Mixed` answers for every id. Collective if sharded."""
    was_training = model.training
    found = model.eval().zch({"users": EVERY_ID, "tags": EVERY_ID[:, None]})
    found["items"] = model.items(EVERY_ID)
    model.train(was_training)
    return found


def handles_in(database):
    return list(database.glob("*.handle-*"))


class OptimizerTracker(td.ModelDeltaTracker):
    """Shares no code with ours. It knows the rows of gradients, and leaves KV tables out."""

    def __init__(self, model, optimizers):
        self.model, self.optimizers, self.windows = model, optimizers, {}
        bare = getattr(model, "module", model)
        self.tables = {"days": bare.days, "zch.users": bare.zch.users, "zch.tags": bare.zch.tags}
        optimizers[0].register_step_pre_hook(self.before_step)
        bare.register_load_state_dict_post_hook(self.after_load)

    def before_step(self, *_):
        for name, table in self.tables.items():
            rows = table.weight.grad.to_sparse(1)._indices()[0] + getattr(table, "row_offset", 0)
            for window in self.windows.values():
                if name in window:
                    window[name].update(rows.tolist())

    def after_load(self, *_):
        for window in self.windows.values():
            window.clear()

    def observe(self, batch):
        pass

    def step(self):
        pass

    def register(self, consumer):
        self.windows.setdefault(consumer, {name: set() for name in self.tables})

    def get_unique(self, consumer="default"):
        window = self.windows[consumer]
        return {n: td.UniqueRows(torch.tensor(sorted(window[n])).long()) for n in window}

    def take(self, consumer):
        delta = Delta(consumer, self.get_unique_ids(consumer))
        self.windows[consumer] = {name: set() for name in self.tables}
        return delta

    def commit(self, delta):
        pass

    def abort(self, delta):
        self.windows[delta.consumer].clear()


class MixedRun:
    """One rank of a job with both hooks, in `folder`. It keeps a copy of each saved step."""

    def __init__(
        self, folder, tracker=td.DeltaTracker, dtype=None, *, database="db", keep=None, **options
    ):
        torch.manual_seed(0)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.bare = td.shard(Mixed(folder / database, **options))
        self.model = ddp(self.bare)
        self.optimizer = torch.optim.Adagrad(self.bare.parameters(), lr=0.1)
        self.tracker = tracker(self.model, [self.optimizer])
        self.checkpoints = td.DeltaCheckpointing(
            folder / "checkpoints", self.tracker, every=1, keep=keep
        )
        self.publisher = td.DeltaPublish(
            folder / "published", self.tracker, every=1, dtype=dtype, keep=keep
        )
        self.step, self.saved = 0, {}

    def state(self):
        return snapshot(self.bare, self.optimizer), records_of(self.bare.items)

    def train(self, steps=1, seed=0):
        for _ in range(steps):
            self.step += 1
            self.model(mixed_batch(seed + 1000 * self.rank + self.step)).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def save(self):
        self.checkpoints.save(self.step)
        self.checkpoints.wait()
        self.saved[self.step] = self.state()
        return self

    def publish(self):
        self.publisher.publish(self.step)
        self.publisher.wait()
        return self

    def restore(self, step=None):
        self.step = self.checkpoints.restore(step=step)
        return self
