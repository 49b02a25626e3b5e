"""Channel removal on ways of wiring that are easy to get wrong."""

import copy
import warnings
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from trainables import SettingError, Task
from trainables.pruning.channels.cutter import ChannelCutter
from trainables.pruning.channels.groups import squared_contributions
from trainables.pruning.example import Example
from trainables.pruning.levels import Cut
from trainables.pruning.operands import input_norms


@dataclass(frozen=True)
class Squares(Task):
    def loss(self, model, batch):
        return model(batch[0]).square().mean()


class Wired(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.run(self, x)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def shrunken(model, x, sparsity=0.5, uncut=None, **cut):
    """A cut copy of the model, the share that it lost, and the notes."""
    small, example = copy.deepcopy(model), Example(Squares(), [x[:2]])
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always", UserWarning)
        cutter = ChannelCutter(small, uncut or model, example, Cut("channels", **cut))
        measured = None
        if cut.get("criterion"):
            norms = input_norms(small, [example], dict(small.named_parameters()))
            measured = squared_contributions(small, cutter.wiring, norms)
        cutter.remove(sparsity, torch.Generator().manual_seed(0), measured)
    return small, cutter.share_removed(), " ".join(str(note.message) for note in notes)


def conv(inputs, outputs, **options):
    return nn.Conv1d(inputs, outputs, 3, padding=1, **options)


IDLE = torch.tensor([0, 3, 5, 6])
"""Of eight channels: two in each half, at different places."""
PAIRS = (2 * IDLE[:, None] + torch.arange(2)).flatten()


def idle_grouped():
    middle = conv(8, 8, groups=2)
    middle.weight.data[:4, [0, 3]] = middle.weight.data[4:, [1, 2]] = middle.weight.data[IDLE] = 0
    return Wired(lambda m, x: m.last(m.middle(m.first(x).relu()).relu()), middle=middle), 8, IDLE, conv(8, 2), IDLE


def idle_grouped_transposed():
    middle = nn.ConvTranspose1d(8, 8, 2, groups=2)
    middle.weight.data[:4, [0, 3]] = middle.weight.data[4:, [1, 2]] = middle.weight.data[IDLE] = 0
    return Wired(lambda m, x: m.last(m.middle(m.first(x).relu()).relu()), middle=middle), 8, IDLE, conv(8, 2), IDLE


def idle_depthwise():
    middle = conv(8, 16, groups=8)
    middle.weight.data[PAIRS] = 0
    return Wired(lambda m, x: m.last(m.middle(m.first(x))), middle=middle), 8, IDLE, conv(16, 2), PAIRS


def idle_gated():
    return Wired(lambda m, x: m.last(F.glu(m.first(x), 1))), 16, torch.cat([IDLE, IDLE + 8]), conv(8, 2), IDLE


def idle_interleaved_gates():
    return Wired(lambda m, x: m.last(m.first(x)[:, ::2] * m.first(x)[:, 1::2])), 16, PAIRS, conv(8, 2), IDLE


def idle_flattened_last():
    columns = (8 * torch.arange(5)[:, None] + IDLE).flatten()
    return Wired(lambda m, x: m.last(m.first(x).mT.flatten(1))), 8, IDLE, nn.Linear(40, 2), columns


def idle_after_the_input():
    return Wired(lambda m, x: m.last(torch.cat([x, m.first(x).flip(1)], 1))), 8, IDLE, conv(11, 2), 10 - IDLE


def idle_with_a_table():
    table = nn.Parameter(torch.randn(1, 8, 5))
    return Wired(lambda m, x: m.last((m.first(x) + m.table).tanh()), table=table), 8, IDLE, conv(8, 2), IDLE


@pytest.mark.parametrize(
    "build",
    [
        *(idle_grouped, idle_grouped_transposed, idle_depthwise, idle_gated, idle_interleaved_gates),
        *(idle_flattened_last, idle_after_the_input, idle_with_a_table),
    ],
)
def test_removing_idle_channels_leaves_the_outputs_as_they_were(build):
    model, width, rows, model.last, columns = build()
    model.first = conv(3, width)
    model.first.weight.data[rows] = model.last.weight.data[:, columns] = 0
    x = torch.randn(7, 3, 5)
    small, share, notes = shrunken(model, x)
    assert (small.first.out_channels, share, notes) == (width // 2, 0.5, "")
    torch.testing.assert_close(small(x), model(x))


def two_hidden_layers(between, gain=1.0):
    def run(m, x):
        return x[:, :2] + gain * m.last(m.second(between(m.first(x))).relu())

    return Wired(run, first=nn.Linear(3, 8), second=nn.Linear(8, 8), last=nn.Linear(8, 2))


@pytest.mark.parametrize(
    "between",
    [
        lambda h: h.sigmoid().cumsum(1),
        lambda h: h.sort(1).values,
        lambda h: h / h.shape[1],
        lambda h: h.softmax(1),
        lambda h: h * torch.linspace(1, 2, h.shape[1]),
    ],
    ids=["cumulative", "sorted", "scaled by width", "softmax", "scaled by position"],
)
@pytest.mark.parametrize("gain", [1.0, 1e-7])
def test_a_layer_whose_cut_would_change_other_channels_stays_whole_and_is_named(between, gain):
    small, share, notes = shrunken(two_hidden_layers(between, gain), torch.randn(4, 3))
    assert (small.first.out_features, small.second.out_features, share) == (8, 4, 0.25)
    assert "stay whole: first (" in notes


def test_a_branch_that_only_trains_loses_its_inputs_too():
    def run(m, x):
        hidden = m.first(x)
        return m.last(hidden) + m.extra(hidden) if m.training else m.last(hidden)

    model = Wired(run, first=nn.Linear(3, 8), last=nn.Linear(8, 2), extra=nn.Linear(8, 2))
    assert shrunken(model, torch.randn(4, 3))[0].extra.weight.shape == (2, 4)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_a_recurrent_layer_shrinks_with_the_size_of_its_own_first_state(kind):
    def run(m, x):
        state = torch.zeros(4, len(x), m.hidden)
        return m.last(m.rnn(x, (state, state) if kind is nn.LSTM else state)[0][:, -1])

    model = Wired(run, rnn=kind(3, 8, 2, batch_first=True, bidirectional=True), last=nn.Linear(16, 2), hidden=8, most=8)
    small, share, notes = shrunken(model, torch.randn(4, 5, 3))
    assert (small.rnn.hidden_size, small.hidden, small.last.in_features, share, notes) == (4, 4, 8, 0.5, "")
    assert small.most == 8  # equal to the width by chance


def test_a_weight_normalised_layer_is_named_when_nothing_can_be_removed():
    model = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Linear(3, 8)), nn.ReLU(), nn.Linear(8, 2))
    with pytest.raises(SettingError, match=r"No channel can be removed at sparsity 0.5: 0 \(its weight is computed"):
        shrunken(model, torch.randn(4, 3))


def test_a_norm_of_the_users_own_is_cut_with_a_note():
    model = two_hidden_layers(lambda h: (h - h.mean(1, keepdim=True)) / h.std(1, keepdim=True))
    small, _, notes = shrunken(model, torch.randn(4, 3))
    assert small.first.out_features == 4
    assert notes.startswith("Norms now average over fewer channels after first (")


def test_two_layers_that_a_loss_compares_lose_the_same_channels():
    def run(m, x):
        own, other = m.first(x), m.other(x)
        return m.last(own) + F.mse_loss(own, other)

    model = Wired(run, first=nn.Linear(3, 8), other=nn.Linear(3, 8), last=nn.Linear(8, 2))
    small, share, notes = shrunken(model, torch.randn(4, 3))
    assert (small.first.out_features, small.other.out_features, share, notes) == (4, 4, 0.5, "")


def test_successive_cuts_count_from_the_uncut_model():
    model, x = two_hidden_layers(torch.relu), torch.randn(4, 3)
    small, widths = model, []
    for sparsity in (0.25, 0.5, 0.9, 0.95):
        small, share, notes = shrunken(small, x, sparsity, uncut=model)
        widths.append((small.first.out_features, share, notes))
    assert widths == [(6, 0.25, ""), (4, 0.5, ""), (1, 0.875, ""), (1, 0.875, "")]


@pytest.mark.parametrize(("floor", "widths"), [(0.0, (2, 8)), (0.5, (4, 6))])
def test_a_global_allocation_takes_channels_from_the_layer_that_does_not_use_them(floor, widths):
    model = two_hidden_layers(torch.relu)
    model.first.weight.data[2:] = model.second.weight.data[:, 2:] = 0
    model.second.weight.data *= 1e-3  # the scale of a layer does not count
    model.last.weight.data *= 1e-3
    small, share, _ = shrunken(model, torch.randn(4, 3), 0.375, allocation="global", floor=floor)
    assert ((small.first.out_features, small.second.out_features), share) == (widths, 0.375)


@pytest.mark.parametrize(("sparsity", "widths"), [(0.3, [6, 16, 72]), (0.66, [3, 8, 40]), (0.95, [1, 8, 8])])
def test_layers_that_are_wider_than_round_to_keep_a_multiple_of_it(sparsity, widths):
    model = nn.Sequential(*(nn.Linear(*sizes) for sizes in [(3, 8), (8, 20), (20, 100), (100, 2)]))
    small, share, _ = shrunken(model, torch.randn(4, 3), sparsity, round_to=8)
    assert [layer.out_features for layer in small[:3]] == widths
    assert share == pytest.approx(1 - sum(widths) / 128)


def test_a_level_that_rounding_leaves_whole_says_so():
    model = nn.Sequential(nn.Linear(3, 16), nn.Linear(16, 2))
    small, share, notes = shrunken(model, torch.randn(4, 3), 0.3, round_to=8)
    assert (small[0].out_features, share) == (16, 0)
    assert "round_to leaves every layer as it was" in notes


def test_round_to_counts_the_channels_of_all_groups_of_a_convolution():
    model = nn.Sequential(conv(3, 32), conv(32, 32, groups=4), conv(32, 2))
    small, _, _ = shrunken(model, torch.randn(4, 3, 5), 0.3, round_to=8)
    assert (small[1].in_channels, small[1].out_channels, small[1].groups) == (24, 24, 4)


def test_by_activations_channels_that_never_fire_go_however_large_their_weights():
    model, x = nn.Sequential(nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 2)), torch.randn(4, 3)
    model[0].bias.data[:], model[0].bias.data[IDLE] = 5, -1000
    model[0].weight.data[IDLE] *= 10
    torch.testing.assert_close(shrunken(model, x, criterion="wanda")[0](x), model(x))
    assert not torch.allclose(shrunken(model, x)[0](x), model(x))
