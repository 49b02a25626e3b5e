"""`train.recompute`, and what `train.shard` refuses before any worker starts."""

import random

import pytest
import torch
from torch import nn

from tests.levels import each_level
from tests.trainables.small import Net, Small, assert_same, last_weights
from tests.trainables.training.shard_cases import Llama
from trainables import SettingError, fit
from trainables.fitting import read_arguments
from trainables.models.patterns import select_blocks
from trainables.training.parallel import Ranks
from trainables.training.setup import set_up


class Jitter(nn.Module):
    def forward(self, x):
        return (x * random.uniform(0.5, 1.5)).tanh() if self.training else x.tanh()


class Stateful(Small):
    """Its block draws from torch and from Python, keeps statistics, and computes with a buffer that it changes."""

    def model(self, state):
        model = Small(dropout=0.3, norm=True).model(state)
        nn.utils.parametrizations.spectral_norm(model.body[0])
        model.body.append(Jitter())
        return model


@pytest.mark.parametrize(("task", "blocks"), [(Stateful(), "body"), (Llama(), "layers")])
def test_recomputing_changes_no_weight_and_no_statistic(tmp_path, task, blocks):
    settings = {"epochs": 2, "batch_size": 8, "lr": 0.02}
    recomputed = last_weights(task, settings | {"recompute": blocks}, tmp_path / "a")[0]
    assert_same(recomputed, last_weights(task, settings, tmp_path / "b")[0])


def test_recomputing_keeps_far_fewer_activations():
    def kept_values(**settings):
        setup = set_up(*read_arguments(Llama(), settings, None, None, 0, 0), Ranks())
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda one: sizes.append(one.numel()), lambda _: None):
            Llama().loss(setup.model.train(), setup.feed[0].batches[0])
        return sum(sizes)

    assert kept_values(recompute="model.layers.*") < kept_values() / 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recompute": "bdy"}, "train.recompute pattern 'bdy' selects nothing"),
        ({"shard": "bdy"}, "train.shard pattern 'bdy' selects nothing"),
        ({"shard": "body", "rollback": 3}, "train.rollback cannot be used with train.shard"),
    ],
)
def test_what_cannot_work_is_refused_by_name(settings, message):
    with pytest.raises(SettingError, match=message):
        fit(Small(), settings)


@pytest.mark.parametrize("pruning", [{"distill": 1}, {"schedule": "gradual", "criterion": "lamp"}])
def test_pruning_that_needs_the_whole_model_in_mid_run_is_refused(pruning):
    with pytest.raises(SettingError, match="train.shard"):
        list(each_level(Small(), {"epochs": 1, "shard": "body"}, pruning))


def test_a_sequence_of_alike_blocks_stands_for_its_items():
    model = nn.ModuleDict({"blocks": nn.Sequential(Net(), Net()), "head": Net().body})
    assert list(select_blocks(model, ["blocks", "head"], "train.recompute")) == ["blocks.0", "blocks.1", "head"]
