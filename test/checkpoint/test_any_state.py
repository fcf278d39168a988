"""What torch can save and load, we can. What cannot be restored is refused at the first save."""

import copy
import warnings

import pytest
import torch
from torch import nn, optim
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer, ZeroRedundancyOptimizer

import torchdelta as td
from test.support.logs import file_of, flip_bit, steps
from test.support.models import Towers, assert_same, make_batch, make_batches, snapshot, train_step
from test.support.ranks import logged, run_ranks
from test.support.resume import Recipe, assert_resumes_exactly
from test.support.runs import Run

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:torch.ao.quantization")


def sgd(model):
    return [optim.SGD(model.parameters(), lr=0.1)]


def matrix(seed):
    values = torch.rand(4, 6, generator=torch.Generator().manual_seed(seed))
    return values * (values > 0.2 * seed)  # Each seed has another number of zeros.


def per_channel(values, zero_type):
    scales, zeros = values[:, 0].abs() + 0.1, torch.zeros(4, dtype=zero_type)
    return torch.quantize_per_channel(values, scales, zeros, 0, torch.quint8)


LAYOUTS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "csc": torch.Tensor.to_sparse_csc,
    "bsr": lambda values: values.to_sparse_bsr((2, 2)),
    "bsc": lambda values: values.to_sparse_bsc((2, 1)),
    "mkldnn": torch.Tensor.to_mkldnn,
    "quantized": lambda v: torch.quantize_per_tensor(v, float(v.max()) / 99, 3, torch.qint8),
    "per channel": lambda values: per_channel(values, torch.int64),
    "float zero points": lambda values: per_channel(values, torch.float32),
    "nested": lambda values: torch.nested.nested_tensor([row[row > 0] for row in values]),
    "jagged": lambda v: torch.nested.nested_tensor([r[r > 0] for r in v], layout=torch.jagged),
    "complex128": lambda values: (values.double() * 1j).conj(),
    "float8": lambda values: values.to(torch.float8_e4m3fnuz),
    "expanded": lambda values: values[0].expand(3, 6),
    "channels last": lambda v: v.view(1, 2, 2, 6).contiguous(memory_format=torch.channels_last),
    "made in inference mode": torch.inference_mode()(torch.clone),
}


def shown(tensor):
    if tensor.is_nested:
        return tensor.layout, [part.tolist() for part in tensor.unbind()]
    values = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
    return tensor.layout, tensor.dtype, values.to(torch.complex128).resolve_conj().tolist()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_buffer_of_any_layout(tmp_path, cli, layout):
    def build(seed):
        model = Towers()
        model.register_buffer("held", LAYOUTS[layout](matrix(seed)))
        return model

    model, restored, replica = build(1), build(2), build(3)
    tracker = td.DeltaTracker(model)
    td.DeltaCheckpointing(tmp_path / "saved", tracker, every=1).save()
    td.DeltaPublish(tmp_path / "served", tracker, every=1).publish()
    td.DeltaCheckpointing(tmp_path / "saved", td.DeltaTracker(restored), every=1).restore()
    td.Subscriber(tmp_path / "served", replica).poll()
    for found in (restored.held, replica.held, td.load_state_dict(tmp_path / "saved")["held"]):
        assert shown(found) == shown(model.held) != shown(build(2).held)
    assert cli("diff", tmp_path / "saved", 0, 0)[0] == 0
    assert cli("export", tmp_path / "saved", tmp_path / "model.safetensors")[0] == 0


@pytest.mark.parametrize("layout", ["coo", "csr", "complex128"])
def test_a_parameter_of_another_layout_with_its_pending_gradient(tmp_path, layout):
    def build(seed):
        model = nn.ParameterList([LAYOUTS[layout](matrix(seed)).resolve_conj()])
        return model[0], td.DeltaTracker(model, sgd(model))

    (saved, tracker), (restored, other) = build(1), build(2)
    saved.grad = saved.detach().clone()
    td.DeltaCheckpointing(tmp_path, tracker, every=1).save()
    td.DeltaCheckpointing(tmp_path, other, every=1).restore()
    assert shown(restored) == shown(restored.grad) == shown(saved)


def test_a_model_that_is_quantized_for_serving(tmp_path):
    def build():
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 2)), {nn.Linear})

    model, other = build(), build()
    td.DeltaCheckpointing(tmp_path, td.DeltaTracker(model), every=1).save()
    td.DeltaCheckpointing(tmp_path, td.DeltaTracker(other), every=1).restore()
    assert_same(other(matrix(1)), model(matrix(1)))


class Lazy(Towers):
    def __init__(self):
        super().__init__()
        self.head = nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(1))
        self.unused = nn.LazyLinear(3)


class Observed(Towers):
    """The observer's own loader gives its buffers their size."""

    def __init__(self):
        super().__init__()
        self.head.insert(0, torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1))


class Remembering(Towers):
    """Torch itself could not load these buffers into a new model."""

    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.empty(0, dtype=torch.int64))
        self.register_buffer("first", None)

    def forward(self, batch):
        self.seen = torch.cat([self.seen, batch["user"]])
        self.first = batch["label"] if self.first is None else self.first
        self.head.register_buffer("last", batch["label"])
        return super().forward(batch)


class Resizing(Towers):
    def __init__(self):
        super().__init__()
        self.scales = nn.Parameter(torch.ones(0))

    def forward(self, batch):
        if not len(self.scales):
            self.scales.data = torch.rand(5)
        return super().forward(batch) * self.scales.sum()

    def _load_from_state_dict(self, state, prefix, *rest):
        self.scales.data = torch.empty_like(state[prefix + "scales"])
        super()._load_from_state_dict(state, prefix, *rest)


class SizedByExtraState(Towers):
    def __init__(self):
        super().__init__()
        self.inner = nn.ParameterList([torch.ones(0)])

    def forward(self, batch):
        self.inner[0].data = torch.rand(5) if not len(self.inner[0]) else self.inner[0].data
        return super().forward(batch) * self.inner[0].sum()

    def get_extra_state(self):
        return torch.tensor(len(self.inner[0]))

    def set_extra_state(self, size):
        self.inner[0].data = torch.zeros(int(size))


class Clearing(Towers):
    """As a loader does that takes the checkpoint of a smaller vocabulary."""

    def _load_from_state_dict(self, state, prefix, *rest):
        for key in ("users.weight", "head.2.bias"):
            own, saved = self.get_parameter(key).data, state[prefix + key]
            state[prefix + key] = own.zero_().index_copy_(0, torch.arange(len(saved)), saved)
        super()._load_from_state_dict(state, prefix, *rest)


class Reallocating(Towers):
    def _load_from_state_dict(self, *arguments):
        for parameter in self.parameters():
            parameter.data = torch.zeros_like(parameter)
        super()._load_from_state_dict(*arguments)


class Abridged(Towers):
    """Leaves a frozen part out of its state dict, and takes none of torch's options there."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(2, 2).requires_grad_(False)

    def state_dict(self):
        return {k: v for k, v in super().state_dict().items() if not k.startswith("frozen")}


def known(model):
    return {k: v.clone() for k, v in model.state_dict().items() if not nn.parameter.is_lazy(v)}


@pytest.mark.parametrize(
    "kind",
    [Lazy, Observed, Remembering, Resizing, SizedByExtraState, Clearing, Reallocating, Abridged],
)
def test_state_that_a_module_sizes_or_loads_by_itself(tmp_path, kind):
    def new_run():
        model = kind()
        (optimizer,) = sgd(model)
        tracker = td.DeltaTracker(model, optimizer)
        return model, optimizer, td.DeltaCheckpointing(tmp_path / "saved", tracker, every=1)

    model, optimizer, checkpoints = new_run()
    publisher = td.DeltaPublish(tmp_path / "served", td.DeltaTracker(model, optimizer), every=1)
    subscriber, saved = td.Subscriber(tmp_path / "served", replica := kind()), {}
    for step in range(3):
        checkpoints.save(step), checkpoints.wait(), publisher.publish(step), publisher.wait()
        assert subscriber.poll() == step
        saved[step] = known(model)
        assert_same(known(replica), saved[step])
        train_step(model, optimizer, make_batch(step))
    saved[3] = known(model)
    for step in (0, 2):
        model, optimizer, checkpoints = new_run()
        checkpoints.restore(step=step)
        assert_same(known(model), saved[step])
    train_step(model, optimizer, make_batch(2))
    assert_same(known(model), saved[3])


def test_going_back_to_before_a_buffer_grew(tmp_path):
    run = Run(tmp_path, Remembering()).save().train_and_save(2)
    run.assert_restores(run.saved)


def test_a_buffer_that_was_built_with_another_size_is_another_model(tmp_path):
    def build(size):
        model = Towers()
        model.register_buffer("mask", torch.ones(size))
        return Run(tmp_path, model)

    build(3).train_and_save(1)
    with pytest.raises(td.CheckpointError, match=r"mask is float32 \[3\]"):
        build(4).restore()


@pytest.mark.parametrize("kind", [Lazy, Observed, Remembering, Resizing])
@pytest.mark.parametrize("fault", ["another optimizer", "damage"])
def test_a_restore_that_is_refused_leaves_the_sizes_as_they_were(tmp_path, kind, fault):
    model = kind()
    model(make_batch(0))
    td.DeltaCheckpointing(tmp_path, td.DeltaTracker(model, sgd(model)), every=1).save()
    if fault == "damage":
        flip_bit(file_of(tmp_path, 1, "tables"))
    other = kind()
    before = known(other)
    tracker = td.DeltaTracker(other, sgd(other) if fault == "damage" else None)
    with pytest.raises(td.CheckpointError, match=r"is damaged|does not fit"):
        td.DeltaCheckpointing(tmp_path, tracker, every=1).restore()
    assert_same(known(other), before)
    other(make_batch(0)).backward()


def test_a_loader_that_refuses_changes_nothing(tmp_path):
    def refuse_others(module, state, prefix, *_):
        if state[prefix + "num_batches_tracked"] > 0:
            raise ValueError("not this one")

    Run(tmp_path, Towers(norm=True)).train_and_save(1)
    other = Run(tmp_path, Towers(norm=True))
    other.model.head[0].register_load_state_dict_pre_hook(refuse_others)
    before = other.state()
    with pytest.raises(td.CheckpointError, match="not this one"):
        other.restore()
    assert_same(other.state(), before)


class Picky(optim.Adagrad):
    def load_state_dict(self, state):
        super().load_state_dict(state)
        if state["state"][0]["step"] > 0:
            raise ValueError("not this one")


def test_an_optimizer_that_refuses_changes_nothing(tmp_path):
    def new_run():
        return Run(tmp_path, optimizers=lambda model: [Picky(model.parameters())])

    new_run().train_and_save(1)
    before = (other := new_run()).state()
    with pytest.raises(td.CheckpointError, match=r"optimizer 0 refused.*not this one"):
        other.restore()
    assert_same(other.state(), before)


class Forgetful(Towers):
    def get_extra_state(self):
        return 1


def with_a_key_that_nothing_loads():
    model = Towers()
    model.register_state_dict_post_hook(lambda _, state, *__: state.update(note=torch.ones(1)))
    return model


def with_an_expanded_parameter():
    model = Towers()
    model.wide = nn.Parameter(torch.ones(1).expand(3))
    return model


@pytest.mark.parametrize(
    ("build", "cure"),
    [
        (Forgetful, "set_extra_state"),
        (with_a_key_that_nothing_loads, "note .* a hook that loads it"),
        (with_an_expanded_parameter, "wide .* Clone it"),
    ],
)
def test_what_could_not_be_restored_is_refused_at_the_first_save(tmp_path, build, cure):
    with pytest.raises(td.CheckpointError, match=cure):
        Run(tmp_path, build(), sgd).save()
    assert steps(tmp_path) == []


class Several(optim.Optimizer):
    """Joins optimizers, with a state dict of its own shape and none of torch's machinery."""

    def __init__(self, *parts):
        self.parts = parts

    @property
    def param_groups(self):
        return [group for part in self.parts for group in part.param_groups]

    def step(self):
        for part in self.parts:
            part.step()

    def zero_grad(self):
        for part in self.parts:
            part.zero_grad()

    def state_dict(self):
        return [part.state_dict() for part in self.parts]

    def load_state_dict(self, states):
        for part, state in zip(self.parts, states, strict=True):
            part.load_state_dict(state)


def test_a_wrapper_with_a_state_dict_of_its_own(tmp_path):
    def several(model):
        return [Several(optim.Adagrad(model.tables()), optim.Adam(model.head.parameters()))]

    run = Run(tmp_path, optimizers=several).train_and_save(2)
    other = Run(tmp_path, optimizers=several).restore()
    assert_same(other.train().state(), run.train().state())


class Forgetting(optim.Optimizer):
    """Like the usual SAM, it leaves the state of the optimizer within out of its state dict."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.base_optimizer = optim.Adagrad(self.param_groups)

    def step(self):
        self.base_optimizer.step()


def test_a_wrapper_that_does_not_save_what_it_wraps(tmp_path):
    def new_run():
        return Run(tmp_path, optimizers=lambda model: [Forgetting(model.parameters())])

    run = new_run().train_and_save(2)
    assert_same(new_run().restore().train().state(), run.train().state())


def accelerated(_, path, stop):
    from accelerate import Accelerator

    model = Towers(rows=20_000, sparse=False)
    model, optimizer = Accelerator(cpu=True).prepare(model, optim.Adagrad(model.parameters()))
    checkpoints = td.DeltaCheckpointing(path, td.DeltaTracker(model, optimizer), every=2)
    with logged() as messages, td.FullSync(make_batches(8), hooks=[checkpoints]) as batches:
        checkpoints.restore(batches)
        for batch in batches:
            train_step(model, optimizer, batch)
            if batches.step == stop:
                break
    assert not messages
    return snapshot(model, optimizer)


def accelerated_twice(rank, path):
    states = []
    for name, stop in [("whole", None), ("cut", 5), ("cut", None)]:
        torch.manual_seed(0)
        states.append(accelerated(rank, path / name, stop))
    assert_same(states[2], states[0])


def test_an_optimizer_that_accelerate_prepared(tmp_path):
    run_ranks(1, accelerated_twice, tmp_path)
    base, *deltas = td.list_versions(tmp_path / "whole")
    assert [delta.step for delta in deltas] == [4, 6, 8]
    assert all(delta.nbytes < base.nbytes / 10 for delta in deltas)


class LocalSteps(Recipe):
    def optimizers(self, model):
        averager = PeriodicModelAverager(period=4)
        inner = optim.Adagrad(model.parameters(), lr=0.1)
        return [PostLocalSGDOptimizer(inner, averager), optim.SGD([nn.Parameter(torch.ones(1))])]

    def model(self):
        return Towers(sparse=False)

    def wrap(self, model):
        return model


def test_an_optimizer_that_averages_the_ranks_now_and_then(tmp_path):
    assert_resumes_exactly(LocalSteps(), tmp_path, ranks=2, kills=(7,))


def partitioned(rank, path, is_first):
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    model = Towers(sparse=False)
    optimizer = ZeroRedundancyOptimizer(model.parameters(), optim.Adam, lr=0.1)
    checkpoints = td.DeltaCheckpointing(path, td.DeltaTracker(model, optimizer), every=1)
    for step in range((checkpoints.restore(step=None if is_first else 2) or 0) + 1, 5):
        train_step(model, optimizer, make_batch(step))
        optimizer.param_groups[0]["lr"] /= 2
        if is_first:
            checkpoints.save(step)
    checkpoints.wait()
    optimizer.consolidate_state_dict()
    return copy.deepcopy((model.state_dict(), optimizer.state_dict() if rank == 0 else None))


def test_zero_redundancy_on_as_many_ranks_and_on_more(tmp_path):
    expected, _ = run_ranks(2, partitioned, tmp_path, True)
    for size in (2, 3):
        assert_same(run_ranks(size, partitioned, tmp_path, False)[0], expected)
