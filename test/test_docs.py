"""The manual's code runs, its links lead somewhere, and the messages that it quotes exist."""

import ast
import contextlib
import re
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import torchdelta as td
from test.support.docs import ROOT, RUN_ELSEWHERE, blocks_of, setting
from test.support.models import Towers, assert_same, make_batch, make_batches
from test.support.ranks import run_ranks
from torchdelta.cli import main

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("tutorials/*.md")])


def stage(names, block, _):  # `test/pipeline/test_streams.py` runs the other.
    exec(block, names | {"evaluate": (evaluated := []).append}, found := {})
    with td.FullSync(range(3), hooks=[found["Evaluate"]()]) as batches:
        list(batches)
    assert evaluated == [names["model"]]


def tracking(names, block):
    refreshed = {}
    names["refresh_index"] = lambda table, ids, before: refreshed.update({table: ids})
    names["batch"] = make_batch(0)
    exec(block.replace("...", "train_step(batch)"), names)
    assert_same(refreshed["users"], names["batch"]["user"].unique())


def checkpoints(names, no_stage, block):
    (first := Path.cwd() / "no-stage").mkdir()
    for expected in (range(1, 251), ()):
        found = setting(first) | {"batch_for": int}
        exec(no_stage, found | {"train_step": (trained := []).append})
        assert trained == list(expected)

    def run(folder, *crashes):
        reported, crashes = [], list(crashes)

        def train_step(batch):
            if crashes and found["batches"].step == crashes[0]:
                crashes.pop(0)
                raise InterruptedError
            return batch

        for _ in range(len(crashes) + 1):
            found = setting(folder)
            found.update(loader=range(150), train_step=train_step, report=reported.append)
            with contextlib.suppress(InterruptedError):
                exec(block, found)
        assert not crashes
        return reported

    folder = first.parent
    assert run(folder, 120, 160) == [74.5] * 4  # The second crash repeats an epoch's end.
    assert run(folder) == [74.5]


def optimizers(names, block):
    exec(block, names)
    assert [group["lr"] for group in names["by_group"].param_groups] == [1e-2, 1e-3]


def daily_jobs(names, block):
    for day, is_best in [("monday", True), ("tuesday", True), ("monday", False)]:
        names |= {"day": day, "loader": make_batches(3), "is_best": mock.Mock(return_value=is_best)}
        exec(block, names)
    versions = td.list_versions("runs/ckpt")
    assert [each.step for each in versions if each.pins] == [versions[-1].step] == [6]


def publishing(names, block, gated, feed):
    trainer, replica = block.split("# In the serving process:")
    exec(trainer, names := names | {"serving_model": Towers(), "request": make_batch(0)})
    names["publisher"].publish(7)
    exec(replica, names)
    with names["subscriber"] as subscriber:
        assert subscriber.step == 7
    exec(gated, names := names | {"held_out_loss": lambda _: 1.0})
    assert not names["publisher"].publish(8)
    exec(feed, names := names | {"since": None, "index": mock.Mock()})
    assert names["since"] and len(names["index"].upsert.call_args.args[0]) == 2000


def commands(names, block):
    names["checkpoints"].save()
    assert main(["export", "checkpoints", "model.safetensors"]) == 0
    exec(block, names | {"model": (loaded := Towers())})
    assert_same(loaded.state_dict(), names["model"].state_dict())


class Keyed(torch.nn.Module):
    made = 0

    def __init__(self):
        super().__init__()
        Keyed.made += 1
        self.head = torch.nn.Linear(2, 1)
        self.users, self.items = td.ZchEmbedding(100, 2), td.KVEmbedding(f"items{self.made}", 2)


def keyed_tables(names, *blocks):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    names |= {"Model": Keyed, "DistributedDataParallel": torch.nn.parallel.DistributedDataParallel}
    names["batches"] = td.FullSync(make_batches(1))
    for block in blocks:
        exec(re.sub(r"^\.\.\.", "model.users(torch.tensor([-5]))", block, flags=re.M), names)
    assert names["found"]["tags"].shape == (2, 32) and names["records"].shape == (2, 97)
    assert names["ids"].tolist() == [-5]


def run_page(_, page, folder):
    globals()[page.replace("-", "_")](setting(folder), *blocks_of(page))


@pytest.mark.parametrize(
    "page",
    [p.stem for p in ROOT.glob("docs/*.md") if blocks_of(p.stem) and p.stem not in RUN_ELSEWHERE],
)
def test_code_blocks_run(tmp_path, page):
    run_ranks(1, run_page, page, tmp_path)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page, file)
            assert not anchor or anchor in anchors(target), (page, file, anchor)
    readme = (ROOT / "README.md").read_text()
    assert [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []


def test_the_architecture_names_files_that_exist():
    named = set(re.findall(r"[\w/]+\.py", (ROOT / "docs/architecture.md").read_text()))
    assert len(named) > 20
    assert [name for name in named if not any(ROOT.glob(f"torchdelta/**/{name}"))] == []


def test_quoted_messages_are_in_the_source():
    trees = (ast.parse(file.read_text()) for file in ROOT.glob("torchdelta/**/*.py"))
    texts = "\n".join(
        str(n.value) for t in trees for n in ast.walk(t) if isinstance(n, ast.Constant)
    )
    tables = re.findall(
        r"\| it says .*?\n.*?\n(.*?)(?:\n\n|\Z)", (ROOT / "docs/errors.md").read_text(), re.S
    )
    quotes = [row.split("|")[1] for table in tables for row in table.splitlines()]
    assert len(quotes) > 10
    assert [part for q in quotes for part in re.split("[,…]", q) if part.strip() not in texts] == []
