"""Cuts that look at training rows: `taylor`, batch norm's statistics, and whole blocks."""

import copy
import warnings
from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from tests.levels import each_level
from tests.trainables.export.quick import short_timings  # noqa: F401
from trainables import Rows, SettingError, Task, load_model

GENERATOR = torch.Generator().manual_seed(0)
X = torch.randn(24, 4, generator=GENERATOR)
Y = torch.randn(24, 2, generator=GENERATOR)
TRAINING = 16


@dataclass(frozen=True)
class Given(Task):
    net: nn.Module = field(repr=False)
    teacher: nn.Module | None = field(default=None, repr=False)

    def data(self):
        y = self.teacher(X).detach() if self.teacher else Y
        return Rows(TensorDataset(X[:TRAINING], y[:TRAINING]), val=TensorDataset(X[TRAINING:], y[TRAINING:]))

    def model(self, state):
        return copy.deepcopy(self.net)

    def loss(self, model, batch):
        return F.mse_loss(model(batch[0]), batch[1])


@pytest.fixture
def cut(tmp_path):
    torch.manual_seed(0)

    def last_level(net, teacher=None, kind=Given, dense={}, **pruning):  # noqa: B006
        torch.save(net.state_dict(), tmp_path / "dense.pt")
        once = {"schedule": "oneshot", "sparsity": 0.5, "after": "none", "checkpoint": str(tmp_path / "dense.pt")}
        *_, level = each_level(kind(net, teacher), {"batch_size": TRAINING, "epochs": 1, **dense}, once | pruning)
        return level

    return last_level


def batches_of_four():
    return zip(X[:TRAINING].split(4), Y[:TRAINING].split(4), strict=True)


def test_taylor_keeps_the_channels_whose_gates_move_the_loss_most(cut):
    net = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 2))
    net[0].weight.data[0] = 9
    net[0].bias.data[0] = -1000  # the largest weights, in a channel that is never active
    gates = torch.ones(16, requires_grad=True)
    losses = [F.mse_loss(net[2](net[:2](x) * gates), y) for x, y in batches_of_four()]
    kept = sum(torch.autograd.grad(loss, gates)[0].square() for loss in losses).topk(8).indices.sort().values
    net.requires_grad_(False)[2].bias.requires_grad_(True)
    assert torch.equal(cut(net, structure="channels", criterion="taylor").fitted.model[0].weight, net[0].weight[kept])
    assert 0 not in kept and cut(net, structure="channels").fitted.model[0].weight[0, 0] == 9


def test_taylor_keeps_the_weights_with_the_largest_products_with_their_gradients(cut):
    net = nn.Linear(4, 2)
    gradients = [torch.autograd.grad(F.mse_loss(net(x), y), net.weight)[0] for x, y in batches_of_four()]
    scores = sum((net.weight * gradient).square() for gradient in gradients)
    assert torch.equal(cut(net, criterion="taylor").fitted.model.weight != 0, scores > scores.median())


@pytest.mark.parametrize("structure", ["channels", "weights"])
def test_batch_norm_gets_the_statistics_of_the_cut_model_on_training_rows_without_dropout(cut, structure):
    net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    model = cut(net, structure=structure).fitted.model
    inputs = model[:3](X[:TRAINING])
    torch.testing.assert_close((model[3].running_mean, model[3].running_var), (inputs.mean(0), inputs.var(0)))
    assert not cut(net, structure=structure, measure_norms=False).fitted.model[3].running_mean.any()


@dataclass(frozen=True)
class Sorted(Given):
    """A rare class at 10 after a common one at 0, drawn equally often."""

    def data(self):
        rare = torch.arange(256) >= 192
        x = 10 * rare[:, None] + torch.zeros(4)
        return Rows(TensorDataset(x, x[:, :2]), val=TensorDataset(X, Y), weights=1 + 2 * rare)


def test_batch_norm_is_measured_on_rows_as_training_mixes_and_weighs_them(cut):
    norm = cut(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)), kind=Sorted).fitted.model[0]
    assert norm.running_mean.tolist() == pytest.approx([5] * 4)
    assert norm.running_var.tolist() == pytest.approx([25] * 4, rel=0.1)


class Block(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.inner = nn.Linear(4, 4)
        self.register_buffer("gain", torch.tensor(gain))

    def forward(self, x):
        return x + self.gain * self.inner(x).tanh()


class Counted(nn.Module):
    def __init__(self, *gains):
        super().__init__()
        self.depth = len(gains)
        self.blocks = nn.ModuleList(map(Block, gains))
        self.head = nn.Linear(4, 2)

    def forward(self, x):
        for index in range(self.depth):
            x = self.blocks[index](x)
        return self.head(x)


class SideBySide(Counted):
    def forward(self, x):
        return self.head(sum(block(x) for block in self.blocks))


def gains(level):
    return [block.gain.item() for block in level.fitted.model.modules() if isinstance(block, Block)]


def test_the_blocks_go_that_the_loss_misses_least_level_by_level(cut, tmp_path):
    net = Counted(2.0, 2**-8, 1.0, 2**-4)
    level = cut(net, net, structure="layers", schedule="linear", rate=0.25)
    assert gains(level) == [2, 1] and level.figures["sparsity"] == 0.5
    level.fitted.save(tmp_path / "cut.safetensors")
    expected = net.head(net.blocks[2](net.blocks[0](X)))
    assert torch.equal(load_model(Given(net), tmp_path / "cut.safetensors")(X), expected)
    assert gains(cut(net, structure="layers", criterion="taylor")) == [2, 1]


def test_patterns_name_blocks_as_the_uncut_model_does_and_a_list_keeps_one(cut):
    net = nn.Sequential(Block(2**-8), Block(2**-4), Block(2.0), Block(1.0), nn.Linear(4, 2))
    assert gains(cut(net, net, structure="layers", schedule="linear", rate=0.25, exclude="1")) == [2**-4, 2]
    assert len(gains(cut(net, net, structure="layers", sparsity=0.99))) == 1


@pytest.mark.parametrize(
    "patterns",
    [
        {"freeze": ["blocks.0", "blocks.1", "blocks.2"]},
        {"freeze": "blocks", "unfreeze": "blocks.3"},
        {"lora": ["blocks.0", "blocks.3.inner"], "recompute": "blocks.3"},
        {"lr_scales": {"blocks.[0-2]": 0}},
    ],
)
def test_what_trains_is_chosen_by_the_names_from_before_blocks_went(cut, patterns):
    net = Counted(2**-8, 2.0, 2**-4, 1.0)
    level = cut(net, net, dense=patterns, structure="layers", schedule="linear", rate=0.25, after="finetune")
    assert gains(level) == [2, 1]
    first, last = (block.inner.weight for block in level.fitted.model.blocks)
    assert torch.equal(first, net.blocks[1].inner.weight) and not torch.equal(last, net.blocks[3].inner.weight)


def test_a_pattern_that_the_uncut_model_lacks_too_is_refused(cut):
    with pytest.raises(SettingError, match="'blocks.2' selects nothing"):
        cut(Counted(1.0, 1.0), structure="layers", after="finetune", train={"freeze": "blocks.2"})


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: SideBySide(1.0, 1.0), r"blocks.0, blocks.1 \(the model does more with it"),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)), "no list of repeated blocks"),
    ],
)
def test_what_is_no_chain_of_repeated_blocks_is_refused(cut, build, reason):
    with pytest.raises(SettingError, match=reason):
        cut(build(), structure="layers")


def test_a_frozen_batch_norm_keeps_its_statistics_through_a_cut(cut):
    net = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    model = cut(net, dense={"freeze": "0"}, structure="channels").fitted.model
    assert not model[0].running_mean.any() and model[2].running_mean.all()


def test_a_short_last_batch_counts_by_its_rows_in_batch_norms_statistics(cut):
    norm = cut(nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 2)), dense={"batch_size": 14}).fitted.model[0]
    torch.testing.assert_close(norm.running_mean, X[:TRAINING].mean(0))


class Probed(Counted):
    def forward(self, x):
        with torch.no_grad():
            for block in self.blocks:
                x = block(x)
        return self.head(x)


def test_taylor_ranks_otherwise_what_no_gradient_reaches(cut):
    net = Probed(2.0, 2**-8, 1.0, 2**-4)
    assert gains(cut(net, net, structure="layers", criterion="taylor")) == [2, 1]
    with pytest.warns(UserWarning, match="by magnitude alone"):
        model = cut(net, criterion="taylor").fitted.model
    before, after = (torch.cat([block.inner.weight.abs() for block in one.blocks]) for one in (net, model))
    assert after.count_nonzero() == 32 and after[after > 0].min() > before[after == 0].max()


class TwoTerms(Given):
    def loss(self, model, batch):
        error = super().loss(model, batch)
        return {"error": error, "opposed": -2 * error}


def test_blocks_are_ranked_by_the_loss_with_its_weights(cut):
    net = Counted(2.0, 2**-8, 1.0, 2**-4)
    assert gains(cut(net, net, TwoTerms, {"loss_weights": {"opposed": 0}}, structure="layers")) == [2, 1]


class InPlace(Given):
    def loss(self, model, batch):
        return F.mse_loss(model(batch[0].mul_(2)), batch[1])


class OwnTrain(Counted):
    def train(self, mode=True):
        super().train(mode)


class WeightNormed(Given):
    def model(self, state):
        model = Counted(2.0, 1.0)
        model.head = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
        with warnings.catch_warnings(action="ignore"):
            nn.utils.weight_norm(model.blocks[0].inner)
        return model


@pytest.mark.filterwarnings("ignore:Some layers stay whole")
@pytest.mark.parametrize("structure", ["layers", "channels"])
@pytest.mark.parametrize("style", ["loss in place", "train returns nothing", "weight norm", "half under autocast"])
def test_recipes_in_other_styles_are_cut(cut, style, structure):
    net = (OwnTrain if style == "train returns nothing" else Counted)(2.0, 1.0)
    net.head = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2))
    kind = {"loss in place": InPlace, "weight norm": WeightNormed}.get(style, Given)
    dense = {"precision": "bf16", "lora": "inner"} if style == "half under autocast" else {}
    net = kind(net.bfloat16() if dense else net).model({})
    model = cut(net, kind=kind, dense=dense, structure=structure, criterion="taylor").fitted.model
    assert len(model.blocks) == 1 if structure == "layers" else model.head[0].out_features == 4


def test_a_layer_that_has_two_names_loses_its_channels_once(cut):
    net = Counted(1.0)
    net.hidden = nn.Linear(4, 8)
    net.head = nn.Sequential(net.hidden, nn.ReLU(), nn.Linear(8, 2))
    assert cut(net, structure="channels", exclude="blocks").fitted.model.hidden.weight.shape == (4, 4)


class OwnRate(Given):
    def param_groups(self, model):
        return [{"params": model.parameters(), "lr": 0.5}]


def test_fine_tuning_lowers_the_rate_that_a_group_has_of_its_own(cut):
    net = nn.Linear(4, 2)
    tuned = cut(net, kind=OwnRate, after="finetune", finetune_lr=0.1).fitted.model
    assert (tuned.bias - net.bias).abs().tolist() == pytest.approx([0.05] * 2, rel=1e-4)  # Adam's first step
