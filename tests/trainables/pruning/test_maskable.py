"""Which weights are zeroed, and whether the layers then really multiply by zero."""

from dataclasses import dataclass, field

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from tests.levels import each_level
from tests.trainables.export.quick import short_timings  # noqa: F401
from tests.trainables.small import Small, rows
from trainables import SettingError
from trainables.pruning.example import Example
from trainables.pruning.operands import input_norms

TRAIN = {"epochs": 1, "batch_size": 16, "lr": 0.02}
X, Y = rows(37)


@dataclass(frozen=True)
class Built(Small):
    build: object = field(default=None, repr=False)

    def model(self, state):
        return self.build()


def pruned(build, **pruning):
    return list(each_level(Built(build=build), TRAIN, {"schedule": "oneshot", "sparsity": 0.5, **pruning}))


def after(first):
    return nn.Sequential(first, nn.Tanh(), nn.Linear(12, 3))


def zeros(*weights):
    return sum(int((weight == 0).sum()) for weight in weights)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.order = nn.Parameter(torch.arange(6).view(2, 3), requires_grad=False)
        self.positions, self.gain = nn.Parameter(torch.rand(2, 3) / 100), nn.Parameter(torch.rand(2, 1) / 100)
        self.queries, self.table = nn.Parameter(torch.rand(2, 4) / 100), nn.Parameter(torch.rand(5, 4) / 100)
        self.mix, self.lift, self.head = nn.Parameter(torch.randn(3, 4)), nn.Linear(4, 4), nn.Linear(8, 3)

    def forward(self, x):
        tokens = torch.einsum("bti,io->bto", self.gain * (x[:, self.order] + self.positions), self.mix)
        return self.head((tokens + self.lift(self.queries) + self.table[[1, 3]]).flatten(1))


def test_only_what_multiplies_activations_is_pruned():
    layers = pruned(Mixed, criterion="layer")[-1].figures["layers"]
    halved = [name for name, (left, size) in layers.items() if left == size // 2]
    assert halved == ["mix", "lift.weight", "head.weight"]
    assert all(left == size for name, (left, size) in layers.items() if name not in (*halved, "order"))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("dimension", [0, 1, None])
@pytest.mark.parametrize("norm", [parametrizations.weight_norm, nn.utils.weight_norm])
def test_weight_normalised_layers_reach_their_sparsity_and_stay_finite(norm, dimension):
    level = pruned(lambda: after(norm(nn.Linear(6, 12), dim=dimension)), sparsity=0.85)[-1]
    model = level.fitted.model
    assert model(X).isfinite().all()
    assert zeros(model[0].weight, model[2].weight) == round(0.85 * 108) == round(108 * level.figures["sparsity"])


class Standardised(nn.Linear):
    def forward(self, x):
        return x @ (self.weight - self.weight.mean(1, keepdim=True)).T


def parametrized(change):
    return lambda: parametrize.register_parametrization(nn.Linear(6, 12), "weight", change)


@pytest.mark.parametrize(
    "first",
    [parametrized(nn.Softplus()), lambda: parametrizations.orthogonal(nn.Linear(6, 12)), lambda: Standardised(6, 12)],
    ids=["positive", "orthogonal", "standardised"],
)
def test_a_layer_that_would_not_multiply_by_zero_stays_whole_and_is_named(first):
    with pytest.warns(UserWarning, match=r"stay whole: 0 \(.*does not keep zeros"):
        level = pruned(lambda: after(first()))[-1]
    assert (zeros(level.fitted.model[2].weight), level.figures["sparsity"]) == (18, 0.5)
    assert level.fitted.model[0].weight.all()
    with pytest.raises(SettingError, match="no weight matrix to prune. These layers stay whole: 0"):
        pruned(lambda: after(first()), include="0")


def test_a_frozen_part_that_runs_in_inference_mode_is_pruned():
    class Features(nn.Linear):
        def forward(self, x):
            with torch.inference_mode():
                features = super().forward(x)
            return features.clone()

    assert zeros(pruned(lambda: after(Features(6, 12)), criterion="layer")[-1].fitted.model[0].weight) == 36


def test_a_layer_that_also_reads_a_mask_off_its_weight_is_pruned():
    class Centred(nn.Linear):
        def forward(self, x):
            used = (self.weight != 0).any(dim=0).to(x.dtype)
            return super().forward(x - x @ (used / used.sum()).expand(6, 6).T) + x @ self.weight.sum(0)[:, None]

    assert zeros(pruned(lambda: after(Centred(6, 12)), criterion="layer")[-1].fitted.model[0].weight) == 36


def test_the_real_and_imaginary_parts_of_a_weight_are_pruned():
    class Spectral(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(6, 12, 2))

        def forward(self, x):
            return (torch.fft.fft(x) @ torch.view_as_complex(self.weight)).real

    level = pruned(lambda: after(Spectral()), criterion="layer")[-1]
    assert (zeros(level.fitted.model[0].weight), level.figures["sparsity"]) == (72, 0.5)


def test_zeros_that_training_fills_in_do_not_count():
    class Shifted(nn.Linear):
        def __init__(self):
            super().__init__(6, 12)
            self.shift = nn.Parameter(torch.zeros(()))

        def forward(self, x):
            return x @ (self.weight + self.shift).T

    with pytest.warns(UserWarning, match="zeros that are missing in 0"):
        level = list(
            each_level(
                Built(build=lambda: after(Shifted())),
                TRAIN | {"freeze": "shift"},
                {"schedule": "oneshot", "sparsity": 0.5, "criterion": "layer", "train": {"freeze": []}},
            )
        )[-1]
    assert level.figures["sparsity"] == pytest.approx(18 / 108)


def test_blocks_run_along_the_inputs_of_a_layer_that_keeps_them_first():
    from transformers.pytorch_utils import Conv1D

    *_, level = each_level(Built(build=lambda: after(Conv1D(12, 6))), TRAIN, {"structure": "blocks", "block": "1:3"})
    weight = level.fitted.model[0].weight
    assert (weight.T.reshape(-1, 3) != 0).sum(1).tolist() == [1] * 24


@pytest.mark.parametrize("structure", ["weights", "channels"])
def test_a_users_own_adapter_keeps_its_weights_and_its_rank(structure):
    import peft

    def build():
        return peft.get_peft_model(after(nn.Linear(6, 12)), peft.LoraConfig(r=4, target_modules=["0"]))

    layer = pruned(build, structure=structure, include="0")[-1].fitted.model.base_model.model[0]
    first, second = layer.lora_A["default"].weight, layer.lora_B["default"].weight
    assert (first.shape, zeros(first, second), int(layer.weight.count_nonzero())) == ((4, 6), 0, 36)


def test_wanda_keeps_the_largest_products_of_each_row_and_no_training_follows():
    dense, level = pruned(lambda: after(nn.Linear(6, 12)), criterion="wanda", after="none")
    model = dense.fitted.model
    for index, inputs in ((0, X), (2, model[:2](X))):
        scores = model[index].weight.abs() * inputs.norm(dim=0)
        expected = model[index].weight * (scores > scores.median(dim=1, keepdim=True).values)
        assert torch.equal(level.fitted.model[index].weight, expected)
    assert [report["step"] for report in level.fitted.history] == [0]


def test_input_norms_line_up_with_kernels_and_with_slices_of_a_weight():
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.attention = nn.Conv1d(6, 4, 1, groups=2), nn.MultiheadAttention(6, 2)

        def forward(self, x):
            return self.conv(x[..., None])[:, :3, 0] + self.attention(x, 2 * x, 3 * x)[0][:, :3]

    names = ["conv.weight", "attention.in_proj_weight"]
    examples = [Example(Small(), [X[part], Y[part]]) for part in (slice(20), slice(20, None))]
    found, norms = input_norms(Layers(), examples, names), X.norm(dim=0)
    torch.testing.assert_close(found[names[0]][..., 0], norms.view(2, 3)[[0, 0, 1, 1]])
    torch.testing.assert_close(found[names[1]], torch.arange(1, 4).repeat_interleave(6)[:, None] * norms)


@pytest.mark.parametrize(
    ("pruning", "message"),
    [
        ({"after": "none", "schedule": "gradual"}, "cuts while it trains"),
        ({"after": "none", "distill": 1.0}, "pruning.distill.*no effect"),
        ({"allocation": "global"}, "pruning.allocation.*no effect"),
        ({"round_to": 8}, "pruning.round_to.*no effect"),
        ({"calibration_rows": 5}, "pruning.calibration_rows.*no effect"),
    ],
)
def test_settings_that_could_do_nothing_are_refused(pruning, message):
    with pytest.raises(SettingError, match=message):
        pruned(None, **pruning)
