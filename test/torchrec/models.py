"""A small TorchRec model under any plan, and its whole state, put together without torchdelta."""

import warnings
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.distributed.tensor import DTensor
from torchrec.distributed import DistributedModelParallel, ShardingEnv, sharding_plan
from torchrec.distributed.types import ShardingPlan
from torchrec.modules import mc_embedding_modules, mc_modules
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.optim.rowwise_adagrad import RowWiseAdagrad
from torchrec.streamable import Pipelineable

WIDTH, SIZE = 16, 4
FEATURES = {"users": ["user"], "goods": ["item", "last_item"]}
KEYS = ["user", "item", "last_item"]
RULES = {"sgd": torch.optim.SGD, "adagrad": torch.optim.Adagrad, "row_wise": RowWiseAdagrad}


@dataclass
class Batch(Pipelineable):
    ids: torchrec.KeyedJaggedTensor
    labels: torch.Tensor

    def to(self, device, non_blocking=False):
        return self

    def record_stream(self, stream):
        pass


class Ranker(nn.Module):
    def __init__(self, tables, is_bag, is_mapped):
        super().__init__()
        self.tables, self.is_bag, self.is_mapped = tables, is_bag, is_mapped
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(3 * WIDTH, 1))

    def forward(self, batch):
        found = self.tables(batch.ids)
        found = found[0] if self.is_mapped else found
        parts = [found[key] if self.is_bag else found[key].values() for key in KEYS]
        loss = (self.head(torch.cat(parts, dim=1)).squeeze(1) - batch.labels).square().mean()
        return loss, loss.detach()


@dataclass
class Setup:
    """`users` and `goods` name each table's sharding. Without them the model is not sharded."""

    users: str | None = None
    goods: str | None = None
    rule: str = "adagrad"
    fused: bool = True
    bags: bool = True
    dtensor: bool = False
    eviction: str | None = None
    rows: int = 1001
    options: dict = field(default_factory=dict)

    def __post_init__(self):
        self.goods = self.goods or self.users

    def unsharded(self):
        kind = torchrec.EmbeddingBagConfig if self.bags else torchrec.EmbeddingConfig
        configs = [
            kind(num_embeddings=self.rows, embedding_dim=WIDTH, name=name, feature_names=features)
            for name, features in FEATURES.items()
        ]
        kind = torchrec.EmbeddingBagCollection if self.bags else torchrec.EmbeddingCollection
        tables = kind(configs, device=torch.device("meta" if self.users else "cpu"))
        if self.fused:
            _apply_optimizer_in_backward(RULES[self.rule], tables.parameters(), {"lr": 0.1})
        if self.eviction:
            policy = getattr(mc_modules, f"{self.eviction}_EvictionPolicy")
            cpu = torch.device("cpu")
            # An `input_hash_size` this small deals the ids to the ranks in turn.
            maps = {
                name: mc_modules.MCHManagedCollisionModule(
                    self.rows, cpu, policy(), 3, input_hash_size=1
                )
                for name in FEATURES
            }
            name = f"ManagedCollisionEmbedding{'Bag' * self.bags}Collection"
            tables = getattr(mc_embedding_modules, name)(
                tables, mc_modules.ManagedCollisionCollection(maps, configs)
            )
        return Ranker(tables, self.bags, bool(self.eviction))

    def build(self, seed=0):
        """The model, and an optimizer for all of it."""
        warnings.simplefilter("ignore")
        torch.manual_seed(seed)
        model = self.unsharded()
        if self.users:
            model = self._sharded(model)
        rest = dict(in_backward_optimizer_filter(model.named_parameters()))
        head = {key: rest.pop(key) for key in list(rest) if key.startswith("head")}
        parts = [KeyedOptimizerWrapper(head, lambda p: torch.optim.Adam(p, lr=0.01))]
        if rest:
            parts.append(KeyedOptimizerWrapper(rest, lambda p: RULES[self.rule](p, lr=0.1)))
        return model, CombinedOptimizer([*parts, *([model.fused_optimizer] if self.users else [])])

    def batch(self, seed):
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(
            self.rows * (3 if self.eviction else 1), (3 * SIZE,), generator=generator
        )
        ids = ids * 1_000_003 if self.eviction else ids
        jagged = torchrec.KeyedJaggedTensor(
            KEYS, ids, lengths=torch.ones(3 * SIZE, dtype=torch.int32)
        )
        return Batch(jagged, torch.rand(SIZE, generator=generator))

    def batches(self, count, rank):
        return [self.batch(1000 * rank + index) for index in range(count)]

    def _sharded(self, model):
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        size, kernel = dist.get_world_size(), "fused" if self.fused else "dense"
        ways = {
            "table": sharding_plan.table_wise(rank=size - 1, compute_kernel=kernel),
            "first": sharding_plan.table_wise(rank=0, compute_kernel=kernel),
            "row": sharding_plan.row_wise(compute_kernel=kernel),
            "column": sharding_plan.column_wise([0, size - 1], compute_kernel=kernel),
            "columns": sharding_plan.column_wise([0, size - 1] * 2, compute_kernel=kernel),
            "table_row": sharding_plan.table_row_wise(host_index=0),
            "data": sharding_plan.data_parallel(),
        }
        plan = sharding_plan.construct_module_sharding_plan(
            model.tables,
            {"users": ways[self.users], "goods": ways[self.goods]},
            local_size=size,
            world_size=size,
            device_type="cpu",
        )
        env = ShardingEnv(size, dist.get_rank(), dist.group.WORLD, output_dtensor=self.dtensor)
        return DistributedModelParallel(model, env, plan=ShardingPlan({"tables": plan}))


def train_step(model, optimizer, batch):
    optimizer.zero_grad()
    model(batch)[0].backward()
    optimizer.step()


def local_state(model, optimizer):
    """A copy of all that this rank has, as TorchRec shows it."""
    rates = [group["lr"] for group in optimizer.param_groups]
    return _copied([model.state_dict(), optimizer.state_dict(), rates])


def whole_state(model, optimizer):
    """The weights, and the tables' moments as columns, of all ranks. Collective."""
    own = dict(model.state_dict())
    for key, moments in optimizer.state_dict()["state"].items():
        for name, value in moments.items():
            if name == "sum" or name.endswith("momentum1"):
                own[f"{key}/sum"] = value
    for key, parameter in model.named_parameters():
        for inner in getattr(parameter, "_in_backward_optimizers", ()):
            if "sum" in inner.state.get(parameter, {}):
                own[f"{key}/sum"] = inner.state[parameter]["sum"]
    ranks = [{key: _placed(value, own[key.partition("/")[0]]) for key, value in own.items()}]
    if dist.is_initialized():
        dist.all_gather_object(everyone := [None] * dist.get_world_size(), ranks[0])
        ranks = everyone
    whole = {}
    for key, (shape, blocks) in (item for rank in reversed(ranks) for item in rank.items()):
        for corner, block in blocks:
            place = tuple(slice(at, at + n) for at, n in zip(corner, block.shape, strict=True))
            whole.setdefault(key, block.new_zeros(shape))[place] = block
    return {k: v[:, None] if k.endswith("/sum") and v.dim() == 1 else v for k, v in whole.items()}


def _placed(value, weight):
    if type(value) is not torch.Tensor or not isinstance(weight, ShardedTensor):
        return tuple(value.size()), _blocks(value)
    # A dense kernel's moment is local, with the shards one below another.
    corners = [corner for corner, _ in _blocks(weight)]
    shape = tuple(weight.size())
    if corners and value.shape[1] == 1:
        width = weight.local_shards()[0].tensor.shape[1]
        corners, shape = [[row, at // width] for row, at in corners], (shape[0], shape[1] // width)
    return shape, list(zip(corners, value.clone().chunk(len(corners) or 1), strict=False))


def _blocks(value):
    if isinstance(value, ShardedTensor):
        pairs = [(s.metadata.shard_offsets, s.tensor) for s in value.local_shards()]
    elif isinstance(value, DTensor):
        local = value.to_local()
        pairs = zip(local.local_offsets(), local.local_shards(), strict=False)
    else:
        pairs = [([0] * value.dim(), value)]
    return [(list(corner), block.detach().clone()) for corner, block in pairs if block.numel()]


def _copied(value):
    if isinstance(value, torch.Tensor):
        return _blocks(value)
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value
