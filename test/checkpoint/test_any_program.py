"""Random programs that write, step, save, restore and are interrupted. `PROGRAMS=n` runs more."""

import os

import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import optim

import torchdelta as td
from test.support.interrupts import ctrl_c_at
from test.support.models import Towers, assert_same
from test.support.runs import Run
from test.support.writes import EDITS, VIEWS, late_gathers
from torchdelta.config import CONFIG

ROWS = 300

# Each with whether its gradients are sparse.
OPTIMIZERS = {
    "SGD": (lambda tables: optim.SGD(tables, 0.1), True),
    "Adagrad": (lambda tables: optim.Adagrad(tables, 0.1), True),
    "SparseAdam": (optim.SparseAdam, True),
    "fused Adagrad": (lambda tables: optim.Adagrad(tables, 0.1, fused=True), False),
    "Adam": (optim.Adam, False),
}
ACTIONS = [
    *("step", "save", "publish", "edit") * 2,
    *("mark", "keep_view", "use_views", "drop_views", "undo_edits", "hook", "share", "replace"),
    *("restore", "restart", "close", "strike", "strike", "boundary", "boundary"),
]
WRITES = ["edit", "mark", "keep_view", "use_views", "undo_edits", "share", "replace", "step"]
STRUCK = []
INTERRUPTED = {"step": 300, "save": 1500, "publish": 1500, "restore": 3000, "close": 300}


class Program:
    def __init__(self, path, optimizer, is_zch):
        self.path, self.is_zch = path, is_zch
        self.build, self.is_sparse = OPTIMIZERS[optimizer]
        self.subscriber = td.Subscriber(path / "served", self.new_model())
        self.live, self.count, self.run = {}, 0, None
        self.restart(0)

    def new_model(self):
        model = Towers(ROWS, sparse=self.is_sparse)
        if self.is_zch and self.is_sparse:
            model.users = td.ZchEmbedding(ROWS // 3, 8)
        return model

    def new_run(self):
        def optimizers(model):
            return [self.build(model.tables()), optim.Adam(model.head.parameters())]

        return Run(self.path / "saved", self.new_model(), optimizers, every=1000)

    def target(self, number):
        """A table's weight, or some of its optimizer state."""
        weight = self.run.model.tables()[number % 2]
        state = self.run.optimizers[0].state.get(weight, {}).values()
        tensors = [weight, *(each for each in state if torch.is_tensor(each) and each.dim())]
        return tensors[number // 2 % len(tensors)]

    def step(self, number):
        self.run.step = number
        self.run.train(rows=ROWS, size=24)

    def save(self, _):
        self.count += 1
        self.live[self.count] = self.run.state()
        self.run.checkpoints.save(self.count)

    def strike(self, number):
        """Any write, while the gather of a checkpoint is under way."""
        self.run.checkpoints.wait()
        self.step(number)
        with late_gathers(before_plan=number % 2) as held:
            self.save(number)
            for write in (WRITES[number // 2 % len(WRITES)], "step"):
                getattr(self, write)(number)
            self.run.checkpoints.wait()
        STRUCK.extend(held)

    def boundary(self, number):
        """Two with no version, at which a run with none yet begins its first base."""
        for step in (1, 2):
            self.step(number + step)
            assert (
                not self.run.checkpoints.due(td.Boundary(step, 0)) or self.run.checkpoints._overdue
            )

    def publish(self, _):
        self.publisher.publish()
        self.publisher.wait()

    def edit(self, number):
        EDITS[number % len(EDITS)](self.target(number), number % 100)

    def mark(self, number):
        self.run.tracker.get_unique_ids()  # A mark speaks for all edits since the tracker looked.
        self.edit(number)
        self.run.tracker.mark(["users", "items"][number % 2], [number % 100])

    def keep_view(self, number):
        self.views.append(list(VIEWS.values())[number % len(VIEWS)](self.target(number)))

    def use_views(self, number):
        for view in self.views:
            view[number % 100] += 1

    def drop_views(self, _):
        self.views = []

    def undo_edits(self, number):
        """Back to an earlier value, which an old hash would still match."""
        weight = self.run.model.items.weight
        if self.earlier is not None:
            weight.data.copy_(self.earlier)
        self.earlier = weight.detach().clone() if number % 2 else self.earlier

    def hook(self, number):
        optimizer = self.run.optimizers[0]
        register = [optimizer.register_step_pre_hook, optimizer.register_step_post_hook][number % 2]
        register(lambda *_: self.edit(number))

    def share(self, number):
        self.views = []  # The memory moves.
        self.target(number).share_memory_()

    def replace(self, number):
        self.target(number).data = self.target(number).detach() + 1

    def restore(self, number):
        self.run.checkpoints.wait()
        if versions := td.list_versions(self.run.path):
            step = versions[number % len(versions)].step
            self.run.assert_restores({step: self.live[step]})

    def close(self, _):
        self.run.checkpoints.close()
        self.publisher.close()

    def restart(self, number):
        if self.run:
            self.close(number)
        self.run, self.views, self.earlier = self.new_run(), [], None
        self.publisher = td.DeltaPublish(self.path / "served", self.run.tracker, every=1)
        self.restore(number)

    def assert_served(self):
        self.subscriber.poll()
        with self.subscriber.read() as model:
            assert_same(model.state_dict(), self.run.state()[0])


def test_every_version_equals_a_live_copy(tmp_path_factory):
    run_programs(tmp_path_factory)
    assert len(STRUCK) > 5


@settings(max_examples=int(os.environ.get("PROGRAMS", 25)))
@given(
    optimizer=st.sampled_from(list(OPTIMIZERS)),
    is_zch=st.booleans(),
    file_bytes=st.sampled_from([4 << 10, CONFIG.file_bytes]),  # With small files, bases stream.
    draws=st.randoms(use_true_random=True),
)
def run_programs(tmp_path_factory, optimizer, is_zch, file_bytes, draws):
    torch.manual_seed(0)
    usual, CONFIG.file_bytes = CONFIG.file_bytes, file_bytes
    program = Program(tmp_path_factory.mktemp("program"), optimizer, is_zch)
    try:
        for action in [*draws.choices(ACTIONS, k=30), "save", "publish"]:
            is_cut = action in INTERRUPTED and draws.random() < 0.25
            with ctrl_c_at(draws.randint(1, INTERRUPTED[action]) if is_cut else None) as outcome:
                getattr(program, action)(draws.randrange(1000))
            torch.set_grad_enabled(True)  # Torch's steps and copies may be cut off with it off.
            if action == "publish" and not outcome.caught:
                program.assert_served()
        program.save(0)
    finally:
        program.close(0)
        CONFIG.file_bytes = usual
    stored = [version.step for version in td.list_versions(program.run.path)]
    assert stored[-1] == program.count
    program.new_run().assert_restores({step: program.live[step] for step in stored})
