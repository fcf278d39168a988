"""A stock Lightning program ends on the same bits with the callbacks, however it is stopped."""

import ast
import logging
import os
import signal
import warnings
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import lightning.pytorch as pl
import pytest
import torch
import torch.distributed as dist
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import torchdelta as td
import torchdelta.lightning
from test.support.docs import assert_example_holds, blocks_of
from test.support.logs import steps
from test.support.loops import Boom
from test.support.models import Towers, assert_same, snapshot
from test.support.ranks import KILLED, die, run_ranks
from test.trainers.data import Negatives, Stream, act_as_launched
from torchdelta.lightning import DeltaCheckpoint, DeltaPublisher


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.seen = Towers(sparse=False, dropout=0.3, norm=True), []

    def training_step(self, batch, _):
        self.seen.append(batch["user"].tolist())
        self.log("loss", loss := self.net(batch), on_epoch=True, batch_size=4)
        return loss

    def validation_step(self, batch, _):
        self.log("val", self.net(batch), batch_size=4, sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adagrad(self.parameters(), lr=0.1)
        return [optimizer], [lr_scheduler.StepLR(optimizer, 1, gamma=0.5)]


class Stop(pl.Callback):
    """Stops the run at the first ("batch", count) or ("validation", count) of batches trained."""

    def __init__(self, at, how):
        self.at, self.how = at, how

    def on_train_batch_end(self, trainer, *_):
        self.reach(trainer, "batch")

    def on_validation_batch_end(self, trainer, *_):
        self.reach(trainer, "validation")

    def reach(self, trainer, kind):
        if self.at == (kind, trainer.fit_loop.total_batch_idx + 1):
            for each in trainer.callbacks:
                getattr(each, "_hook", None) and each._hook.wait()
            trainer.strategy.barrier()
            self.how()


def crash():
    raise Boom


@dataclass
class Program:
    module: type = Module
    options: dict = field(default_factory=dict)
    loading: dict = field(default_factory=dict)
    kind: type = DataLoader
    samples: int = 24  # For each rank.

    def __repr__(self):
        return f"{type(self).__name__}-{self.module.__name__}-{[*self.options, *self.loading]}"

    def data(self, size):
        validation = DataLoader(Negatives(8 * size), 4)
        loader = self.kind(Negatives(self.samples * size), 4, shuffle=True, **self.loading)
        return {"train_dataloaders": loader, "val_dataloaders": validation}

    def callbacks(self):
        return [EarlyStopping("val", patience=5)]

    def trainer(self, callbacks, **options):
        logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
        warnings.simplefilter("ignore")
        act_as_launched()
        size = dist.get_world_size() if dist.is_initialized() else 1
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        ranks = {"accelerator": "cpu", "devices": size, "strategy": "ddp" if size > 1 else "auto"}
        saves = any(isinstance(each, DeltaCheckpoint) for each in callbacks)
        options = {
            "max_epochs": 3,
            "enable_checkpointing": saves,
            **quiet,
            **self.options,
            **options,
        }
        return pl.Trainer(callbacks=callbacks, **ranks, **options)


def fit(_, program, path=None, stop=None, how=die, **options):
    torch.manual_seed(0)
    ours = [DeltaCheckpoint(path / "ckpt", every=2, **options)] if path else []
    ours += [DeltaPublisher(path / "serve", every=3)] if path else []
    trainer = program.trainer([*(own := program.callbacks()), Stop(stop, how), *ours])
    module = program.module()
    trainer.fit(module, **program.data(trainer.world_size))
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    state = snapshot(module, *trainer.optimizers, *schedulers, trainer.precision_plugin, *own)
    loops = {k: v for k, v in trainer.fit_loop.state_dict().items() if k != "state_dict"}
    counts = trainer.global_step, trainer.current_epoch, loops
    return [state, counts, dict(trainer.callback_metrics), torch.rand(1)], module.seen


def assert_ends_alike(resumed, plain):
    assert_same(resumed[0], plain[0])
    assert 0 < len(resumed[1]) < len(plain[1]) and resumed[1] == plain[1][-len(resumed[1]) :]


@pytest.mark.parametrize("ranks", [1, 2])
def test_killed_in_an_epoch_at_its_last_batch_and_in_validation(tmp_path, ranks):
    program = Program(options={"val_check_interval": 3, "max_epochs": 4})
    plain = run_ranks(ranks, fit, program)
    for stop in [
        ("batch", 5),
        ("batch", 12),
        ("validation", 15),
        ("validation", 18),
        ("batch", 19),
    ]:
        assert run_ranks(ranks, fit, program, tmp_path, stop) == [KILLED] * ranks
    for resumed, expected in zip(run_ranks(ranks, fit, program, tmp_path), plain, strict=True):
        assert_ends_alike(resumed, expected)
    base, *deltas = td.list_versions(tmp_path / "ckpt")
    assert [each.step for each in deltas] == list(range(4, 25, 2))
    assert max(each.nbytes for each in deltas) < base.nbytes / 4
    assert_same(td.load_state_dict(tmp_path / "serve"), dict(plain[0][0][0][0]))


class OneCycle(Module):
    def configure_optimizers(self):
        optimizer = td.LazyAdamW(self)
        cycle = lr_scheduler.OneCycleLR(optimizer, 0.1, self.trainer.estimated_stepping_batches)
        torch.rand(1)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Plateau(Module):
    """Its rate follows a total over the epoch, and it has a metric that is not persistent."""

    def __init__(self):
        super().__init__()
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, number):
        self.mean.update((loss := super().training_step(batch, number)).detach())
        self.log("mean", self.mean, on_epoch=True, on_step=False)
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.Adagrad(self.parameters(), lr=0.1)
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "loss_epoch"}]


class Manual(Module):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, number):
        self.manual_backward(super().training_step(batch, number))
        for optimizer in self.optimizers()[: 1 + number % 2]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return torch.optim.Adagrad(self.net.tables()), torch.optim.Adam(self.net.head.parameters())


class Hooked(Module):
    """Its hooks draw, change the data and the weights, and keep a state in the checkpoint."""

    def on_train_start(self):
        self.noise, self.epochs = torch.rand(()).item(), 0
        self.net.users.requires_grad_(False)

    def on_train_epoch_end(self):
        self.net.users.requires_grad_(True)

    def on_train_epoch_start(self):
        self.trainer.train_dataloader.dataset.labels = torch.rand(24)
        self.net.head[2].weight.data.mul_(0.9 + self.epochs / 100)
        self.epochs += 1

    def on_save_checkpoint(self, checkpoint):
        checkpoint["epochs"] = self.epochs
        assert checkpoint["optimizer_states"][0]["state"] and "hyper_parameters" in checkpoint

    def on_load_checkpoint(self, checkpoint):
        self.epochs = checkpoint["epochs"]


class Labelled(Negatives):
    labels = torch.zeros(24)

    def __getitem__(self, index):
        return super().__getitem__(index) | {"label": self.labels[index]}


class Relabelled(Program):
    def data(self, size):
        return super().data(size) | {
            "train_dataloaders": DataLoader(Labelled(24), 4, shuffle=True, **self.loading)
        }


class Streamed(Program):
    def data(self, size):
        rank = dist.get_rank() if dist.is_initialized() else 0
        return super().data(size) | {"train_dataloaders": DataLoader(Stream(24 + 9 * rank), 4)}


class OneGenerator(Program):
    def data(self, size):
        shared = {"shuffle": True, "generator": torch.Generator().manual_seed(1)}
        return {
            f"{k}_dataloaders": DataLoader(Negatives(24), 4, **shared) for k in ("train", "val")
        }


class Daily(pl.LightningDataModule):
    def train_dataloader(self):
        data = Labelled(24)
        data.labels = torch.rand(24) + self.trainer.current_epoch
        return DataLoader(data, 4, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Negatives(8), 4, num_workers=1, persistent_workers=True)


class Reloaded(Program):
    def data(self, size):
        return {"datamodule": Daily()}


class Paired(Module):
    def training_step(self, batch, number):
        return super().training_step(batch["long"], number) + self.net(batch["short"])


class TwoLoaders(Program):
    def data(self, size):
        loaders = {
            n: DataLoader(Negatives(k), 4, shuffle=True) for n, k in [("long", 24), ("short", 8)]
        }
        return super().data(size) | {"train_dataloaders": loaders}


class Scaled(Program):
    def trainer(self, callbacks):
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**18, growth_interval=3)
        return super().trainer(callbacks, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])


class Impatient(Program):
    def callbacks(self):
        return [EarlyStopping("val", patience=4, min_delta=100)]


@pytest.mark.parametrize(
    "program",
    [
        Program(OneCycle, {"accumulate_grad_batches": 2}, samples=26),
        Program(Plateau, {"limit_train_batches": 6}, samples=40),
        Program(Manual),
        Program(options={"max_steps": 16, "max_epochs": -1}, kind=StatefulDataLoader),
        Program(loading={"num_workers": 1, "persistent_workers": True}),
        Relabelled(Hooked),
        Relabelled(Hooked, loading={"num_workers": 1}),
        Streamed(options={"accumulate_grad_batches": 2}),
        OneGenerator(),
        Reloaded(options={"reload_dataloaders_every_n_epochs": 1, "num_sanity_val_steps": 0}),
        TwoLoaders(Paired),
        Scaled(),
        Impatient(options={"val_check_interval": 3}),
    ],
    ids=repr,
)
def test_other_programs(tmp_path, program):
    run_ranks(1, crash_and_resume, program, tmp_path)


def crash_and_resume(rank, program, path):
    plain = fit(rank, program)
    for stop in (5, 7, 11, 14):
        with pytest.raises(Boom):
            fit(rank, program, path, ("batch", stop), crash)
    assert_ends_alike(fit(rank, program, path), plain)
    again, seen = fit(rank, program, path)
    assert not seen
    assert_same([again[0][0], again[1][:2]], [plain[0][0][0], plain[0][1][:2]])


def test_uneven_streams_end_their_epochs_together(tmp_path):
    whole = run_ranks(2, fit, Streamed(), tmp_path / "whole")
    assert [len(seen) for _, seen in whole] == [18, 18] and "val" in whole[1][0][2]
    assert run_ranks(2, fit, Streamed(), tmp_path, ("batch", 9)) == [KILLED] * 2
    for pair in zip(run_ranks(2, fit, Streamed(), tmp_path), whole, strict=True):
        assert_ends_alike(*pair)


class Uneven(Program):
    def data(self, size):
        loader = DataLoader(Negatives(24 + 8 * dist.get_rank()), 4)
        return super().data(size) | {"train_dataloaders": loader}


def test_uneven_shards_end_their_epochs_together(tmp_path):
    outcomes = run_ranks(2, fit, Uneven(options={"use_distributed_sampler": False}), tmp_path)
    assert [(len(seen), "val" in end[2]) for end, seen in outcomes] == [(18, True)] * 2


def terminate():
    if dist.get_rank():
        os.kill(os.getpid(), signal.SIGTERM)


def terminated(rank, program, path):
    with pytest.raises(SIGTERMException):
        fit(rank, program, path, ("batch", 7), terminate)


def test_sigterm_on_one_rank_saves_on_all(tmp_path):
    program = Program(options={"accumulate_grad_batches": 6})
    run_ranks(2, terminated, program, tmp_path)
    assert steps(tmp_path / "ckpt") == [1, 1]
    resumed = run_ranks(2, fit, program, tmp_path)
    for pair in zip(resumed, run_ranks(2, fit, program), strict=True):
        assert_ends_alike(*pair)
    assert len(resumed[0][1]) < 12


def test_an_epoch_goes_on_with_its_other_samples_on_three_ranks(tmp_path):
    two, three = (Program(options={"max_epochs": 2}, samples=n) for n in (36, 24))
    plain = run_ranks(2, fit, two)
    assert run_ranks(2, fit, two, tmp_path, ("batch", 3)) == [KILLED] * 2
    resumed = run_ranks(3, fit, three, tmp_path)
    before = {user for _, seen in plain for batch in seen[:2] for user in batch}
    after = {user for _, seen in resumed for batch in seen[:-6] for user in batch}
    assert before | after == set(range(72)) and len(before & after) <= 1
    assert resumed[0][0][0][2]["last_epoch"] == 2 and "val" in resumed[0][0][2]


def test_other_data_is_refused_until_the_epoch_is_restarted(tmp_path):
    with pytest.raises(Boom):
        fit(0, Program(), tmp_path, ("batch", 9), crash)
    with pytest.raises(td.PositionError, match="restart_epoch=True"):
        fit(0, Program(samples=32), tmp_path)
    (_, (step, epoch, _), *_), seen = fit(0, Program(samples=32), tmp_path, restart_epoch=True)
    assert (step, epoch, len(seen)) == (8 + 16, 3, 16)


def test_a_higher_max_steps_goes_on_inside_the_epoch(tmp_path):
    fit(0, Program(options={"max_steps": 9}), tmp_path)
    assert_ends_alike(fit(0, Program(), tmp_path), fit(0, Program()))


class Outputs(Module):
    """It needs a batch in each epoch, and stores only a part of its state dict."""

    def on_train_epoch_end(self):
        assert self.seen

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {k: v for k, v in self.state_dict().items() if "head" not in k}


def test_a_script_that_stopped_inside_an_epoch_can_be_run_again(tmp_path):
    first, again = (fit(0, Program(Outputs, {"max_steps": 9}), tmp_path) for _ in range(2))
    assert not again[1] and again[0][1][:2] == first[0][1][:2] == (9, 2)
    base, *deltas = td.list_versions(tmp_path / "ckpt")
    assert max(each.nbytes for each in deltas) < base.nbytes / 4


class Grown(Module):
    def __init__(self):
        super().__init__()
        self.net = Towers(2100, sparse=False, norm=True)


def test_each_days_data_is_trained_once(tmp_path):
    program = Program(options={"max_epochs": 2})
    for day, step in [("monday", 12), ("tuesday", 24)]:
        calm = fit(0, program, tmp_path / "calm", data_id=day)
        assert len(calm[1]) == 12 and calm[0][1][:2] == (step, 2)
    fit(0, program, tmp_path, data_id="monday")
    for stop in (13, 17):
        with pytest.raises(Boom):
            fit(0, program, tmp_path, ("batch", stop), crash, data_id="tuesday")
    with pytest.raises(td.PositionError, match=r"`data_id='tuesday'`.*restart_epoch=True"):
        fit(0, program, tmp_path, data_id="wednesday")
    assert fit(0, program, tmp_path, data_id="monday")[1] == []
    assert_ends_alike(fit(0, program, tmp_path, data_id="tuesday"), calm)
    (state, counts, *_), seen = fit(0, Program(Grown), tmp_path, data_id="friday", strict=False)
    assert (len(state[0]["net.users.weight"]), counts[0], len(seen)) == (2100, 42, 18)


def test_a_pin_a_best_model_beside_ours_and_a_second_fit(tmp_path):
    class Best(pl.Callback):
        def on_validation_end(self, trainer, module):
            if trainer.global_step in (3, 6):
                ours.pin(f"at{trainer.global_step}")

    ours, theirs = DeltaCheckpoint(tmp_path / "ckpt", every=100), ModelCheckpoint(tmp_path)
    program, module = Program(options={"val_check_interval": 3}), Module()
    (trainer := program.trainer([ours, theirs, Best()])).fit(module, **program.data(1))
    found = [(each.step, each.pins) for each in td.list_versions(tmp_path / "ckpt")]
    assert found == [(3, ("at3",)), (6, ()), (6, ("at6",)), (12, ()), (18, ())]
    assert trainer.checkpoint_callback is theirs
    with pytest.raises(ValueError, match="would undo any change since"):
        trainer.fit(module, **program.data(1))


def test_stats_are_logged_and_lightning_writes_no_checkpoint(tmp_path):
    ours = [
        DeltaCheckpoint(tmp_path / "ckpt", every=2),
        DeltaPublisher(tmp_path / "serve", every=2),
    ]
    trainer = Program().trainer(ours, logger=CSVLogger(tmp_path), enable_progress_bar=True)
    Tuner(trainer).lr_find(
        module := Module(), **Program().data(1), num_training=5, update_attr=False
    )
    assert steps(tmp_path / "ckpt") == []
    trainer.fit(module, **Program().data(1))
    header = (Path(trainer.log_dir) / "metrics.csv").read_text().partition("\n")[0]
    assert {"delta_checkpoint/bytes", "delta_publisher/rows"} < set(header.split(","))
    assert ours[0].stats()["step"] == 18 and ours[0]._hook._tracker is ours[1]._hook._tracker
    assert not list(tmp_path.rglob("*.ckpt")) and type(trainer.fit_loop).__name__ == "_FitLoop"


def test_a_bare_stage_is_refused(tmp_path):
    module = Module()
    hook = td.DeltaCheckpointing(tmp_path, td.DeltaTracker(module), every=1)
    with td.FullSync(DataLoader(Stream(24), 4), hooks=[hook]) as batches:
        with pytest.raises(td.TorchDeltaError, match="the loader itself, and the callbacks"):
            Program().trainer([]).fit(module, batches)
        with pytest.raises(TypeError, match="Leave FullSync out"):
            Program().trainer([DeltaCheckpoint(tmp_path, every=1)]).fit(module, batches)
    assert steps(tmp_path) == []
    with pytest.raises(TypeError, match="kep"):
        DeltaCheckpoint(tmp_path, every=1, kep=2)


def manual_example(_, folder):
    os.chdir(folder)
    names = {"module": Module(), "loader": DataLoader(Negatives(24), 4)}
    exec(blocks_of("lightning")[0], names)
    assert steps("runs/ckpt")[-1] == steps("runs/serve")[-1] == 18


def docstring_examples(_, folder):
    os.chdir(folder)
    for kind in (DeltaCheckpoint, DeltaPublisher):
        trainer = partial(pl.Trainer, accelerator="cpu", enable_progress_bar=False)
        quiet = SimpleNamespace(Trainer=partial(trainer, enable_model_summary=False))
        names = {"L": quiet, "module": Module(), "loader": DataLoader(Negatives(24), 4)}
        assert_example_holds(kind, names)
    assert steps("runs/ckpt")[-1] == steps("runs/serve")[-1] == 12


def test_the_references_examples(tmp_path):
    run_ranks(1, docstring_examples, tmp_path)


def test_the_manuals_example(tmp_path):
    run_ranks(1, manual_example, tmp_path)


def test_the_private_names_that_we_use_are_still_lightnings():
    folder = Path(torchdelta.lightning.__file__).parent
    trees = [ast.parse((folder / name).read_text()) for name in ("loop.py", "state.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} - {"_data_fetcher"}
    own |= {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and getattr(node.value, "id", None) == "self"
    } - {"_combined_loader"}
    packages = [Path(each.__file__).parent for each in (pl, torchmetrics)]
    source = "".join(file.read_text() for package in packages for file in package.rglob("*.py"))
    private = {name for name in used - own if name.startswith("_") and not name.endswith("__")}
    assert len(private) > 10 and [name for name in private if f".{name}" not in source] == []
