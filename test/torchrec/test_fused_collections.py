"""A FusedEmbeddingBagCollection, whose kernel is not among its submodules until it is sharded."""

import pytest
import torch
import torchrec
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

import torchdelta as td
from test.support.models import assert_same
from test.support.ranks import run_ranks
from test.torchrec.models import FEATURES, RULES, SIZE, WIDTH, Ranker, Setup, local_state


def build(rule, seed):
    torch.manual_seed(seed)
    configs = [
        torchrec.EmbeddingBagConfig(Setup.rows, WIDTH, name, feature_names=features)
        for name, features in FEATURES.items()
    ]
    tables = FusedEmbeddingBagCollection(configs, RULES[rule], {"lr": 0.1})
    return Ranker(tables, is_bag=True, is_mapped=False), tables.fused_optimizer()


def train(model, optimizer, steps):
    for step in steps:
        model(Setup().batch(step))[0].backward()
        for group in optimizer.param_groups:
            group["lr"] /= 2
        optimizer.step()


@pytest.mark.parametrize("rule", RULES)
def test_its_moments_and_rate_resume_from_small_deltas(tmp_path, rule):
    model, optimizer = build(rule, seed=0)
    tracker = td.DeltaTracker(model, optimizer, audit=True)
    checkpoints = td.DeltaCheckpointing(tmp_path, tracker, every=1)
    for step in (1, 2):
        tracker.clear()
        train(model, optimizer, [step])
        checkpoints.save(step)
    checkpoints.wait()
    ids, found = Setup().batch(2).ids.values(), tracker.get_unique_ids()
    assert_same(list(found.values()), [ids[:SIZE].unique(), ids[SIZE:].unique()])
    base, delta = td.list_versions(tmp_path)
    assert delta.nbytes < base.nbytes / 4

    resumed = build(rule, seed=1)
    assert td.DeltaCheckpointing(tmp_path, td.DeltaTracker(*resumed), every=1).restore() == 2
    for pair in ((model, optimizer), resumed):
        torch.manual_seed(2)
        train(*pair, [1, 2])
    assert_same(local_state(*resumed), local_state(model, optimizer))


def tracked(rank):
    with pytest.raises(ValueError, match="'users' is fused and not sharded"):
        td.DeltaTracker(*build("adagrad", seed=0))


def test_copies_on_several_ranks_are_refused():
    run_ranks(2, tracked)
