"""A stock Accelerate program ends on the same bits behind the stage, however it is stopped."""

import contextlib
import itertools
import os
from dataclasses import dataclass, field

import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from torch.utils.data import DataLoader

import torchdelta as td
from test.support.docs import blocks_of
from test.support.logs import steps
from test.support.loops import Boom
from test.support.models import Towers, assert_same, snapshot
from test.support.ranks import KILLED, die, run_ranks
from test.trainers.data import Negatives, Stream, act_as_launched


@dataclass
class Program:
    config: dict = field(default_factory=dict)
    loading: dict = field(default_factory=dict)
    is_stream: bool = False
    samples: int | None = None
    every: int = 1
    epochs: int = 3
    more_passes: bool = False  # Over a shuffled loader, and over the training data.

    def __repr__(self):
        return "-".join(
            [*self.config, *self.loading, "stream" * self.is_stream, "+" * self.more_passes]
        )


def train(_, program, path=None, stop=None, how=die):
    """It stops at a ("batch", count), or in the ("validation", count) after so many."""
    act_as_launched()
    torch.manual_seed(0)
    config = DataLoaderConfiguration(**program.config)
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2, dataloader_config=config)
    accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
    samples = program.samples or 27 * accelerator.num_processes
    data = Stream(samples) if program.is_stream else Negatives(samples)
    loader = DataLoader(data, 4, shuffle=not program.is_stream, **program.loading)
    model = Towers(sparse=False, dropout=0.3, norm=True)
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    validation = DataLoader(Negatives(8), 2, shuffle=program.more_passes)
    prepared = accelerator.prepare(model, optimizer, scheduler, loader, validation)
    model, optimizer, scheduler, batches, validation = prepared
    others = [validation, batches] if program.more_passes else []
    torch.manual_seed(1 + accelerator.process_index)
    seen, stack = [], contextlib.ExitStack()
    for each in (batches, validation):  # The collector would take seconds to end their workers.
        stack.callback(setattr, each.base_dataloader, "_iterator", None)

    def reach(kind):
        if path and stop == (kind, batches.step):
            checkpoints.wait()
            accelerator.wait_for_everyone()
            how()

    with stack:
        if path:
            tracker, extra = td.DeltaTracker(model, optimizer), {"accelerator": accelerator}
            checkpoints = td.DeltaCheckpointing(path, tracker, every=program.every, extra=extra)
            batches = stack.enter_context(
                td.FullSync(batches, tracker=tracker, hooks=[checkpoints])
            )
            checkpoints.restore(batches)
        for _ in range(batches.epoch if path else 0, program.epochs):
            for batch in batches:
                with accelerator.accumulate(model.train()):
                    accelerator.backward(model(batch))
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                seen.append((batch["user"].tolist(), accelerator.sync_gradients))
                reach("batch")
            for batch in validation:
                with torch.no_grad():
                    model.eval()(batch)
                reach("validation")
            for batch in itertools.chain(*others):
                with torch.no_grad():
                    model.train()(batch)  # It moves the running mean.
    state = snapshot(accelerator.unwrap_model(model), optimizer, scheduler, accelerator.scaler)
    accelerator.gradient_state._reset_state()
    return [state, accelerator.step, torch.rand(1)], seen


def assert_ends_alike(resumed, plain):
    assert 0 < len(resumed[1]) < len(plain[1]) and resumed[1] == plain[1][-len(resumed[1]) :]
    assert_same(resumed[0], plain[0])


STATEFUL = {"use_stateful_dataloader": True}


@pytest.mark.parametrize(
    ("program", "ranks"),
    [
        (Program(), 1),
        (Program(more_passes=True), 2),
        (Program(STATEFUL), 2),
        (Program(is_stream=True), 2),
    ],
    ids=repr,
)
def test_killed_in_an_epoch_at_its_last_batch_and_in_validation(tmp_path, program, ranks):
    for stop in [("batch", 4), ("batch", 7), ("validation", 14), ("batch", 18)]:
        assert run_ranks(ranks, train, program, tmp_path, stop) == [KILLED] * ranks
    resumed = run_ranks(ranks, train, program, tmp_path)
    for pair in zip(resumed, run_ranks(ranks, train, program), strict=True):
        assert_ends_alike(*pair)
    base, *deltas = td.list_versions(tmp_path)
    assert max(each.nbytes for each in deltas) < base.nbytes / 2


def crash():
    Accelerator().gradient_state._reset_state()
    raise Boom


def crash_and_resume(rank, program, path):
    for stop in (4, 8, 12, 17):
        with pytest.raises(Boom):
            train(rank, program, path, ("batch", stop), crash)
    assert_ends_alike(train(rank, program, path), train(rank, program))


@pytest.mark.parametrize(
    "program",
    [
        Program(STATEFUL),
        Program(STATEFUL, {"num_workers": 1}),
        Program(STATEFUL, is_stream=True),
        Program({"use_seedable_sampler": True}, more_passes=True),
        Program({"dispatch_batches": False}, is_stream=True),
        Program(loading={"num_workers": 2}),
        Program(loading={"num_workers": 1, "persistent_workers": True}),
    ],
    ids=repr,
)
def test_other_loaders(tmp_path, program):
    run_ranks(1, crash_and_resume, program, tmp_path)


@pytest.mark.parametrize(("config", "sizes"), [({}, (2, 1, 3)), (STATEFUL, (1, 2, 2))])
def test_the_epoch_goes_on_with_its_other_samples_on_other_processes(tmp_path, config, sizes):
    program = Program(config, samples=96, epochs=1)
    plain = run_ranks(sizes[0], train, program)
    by_step = zip(*(seen for _, seen in plain), strict=True)
    order = [user for step in by_step for users, _ in step for user in users]
    for size, stop in zip(sizes, (3, 7), strict=False):
        assert run_ranks(size, train, program, tmp_path, ("batch", stop)) == [KILLED] * size
    by_step = zip(*(seen for _, seen in run_ranks(sizes[2], train, program, tmp_path)), strict=True)
    rest = [user for step in by_step for users, _ in step for user in users]
    done = 4 * (2 * sizes[0] + 4 * sizes[1])
    assert rest[: 96 - done] == order[done:] and len(rest) < 96 - done + 4 * sizes[2]


def mistakes(_, path):
    accelerator, model = Accelerator(cpu=True), Towers()
    loader = DataLoader(Negatives(8), 2)
    with pytest.raises(ValueError, match="Remove `skip_first_batches`"):
        td.FullSync(skip_first_batches(accelerator.prepare(DataLoader(Stream(8))), 1))
    hook = td.DeltaCheckpointing(path, td.DeltaTracker(model), every=1)
    with td.FullSync(loader, hooks=[hook]) as batches:
        outer = accelerator.prepare(DataLoader(batches, batch_size=1))
        with pytest.raises(td.TorchDeltaError, match="Prepare the loader first"):
            list(outer)


def test_mistakes_name_their_cure(tmp_path):
    run_ranks(1, mistakes, tmp_path)


def manual_example(_, folder):
    os.chdir(folder)
    model = Towers()
    names = {"model": model, "optimizer": torch.optim.Adagrad(model.parameters())}
    exec(blocks_of("accelerate")[0], names | {"loader": DataLoader(Negatives(24), 4)})
    assert steps("runs/ckpt") == [6, 12, 18]


def test_the_manuals_example(tmp_path):
    run_ranks(1, manual_example, tmp_path)
