import copy
import shutil
from pathlib import Path

import peft
import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from transformers.pytorch_utils import Conv1D

from tests.trainables.small import Small, rows, run
from tests.versions import adapts_attention
from trainables import load_model
from trainables.export.adapters import as_peft_model, detach_adapters
from trainables.models.lora import adapters, add_adapters, merged_state

STORED = Path(__file__).parent / "stored" / "lora-format-1"
"""A run with these settings that the first release paused halfway."""
STORED_SETTINGS = {"epochs": 4, "batch_size": 8, "lr": 0.05, "lora": "body", "lora_rank": 2, "unfreeze": "head"}


def adapted(model, patterns=("*",)):
    add_adapters(model.double().requires_grad_(False), patterns, rank=2, alpha=6, copies=())
    for adapter in adapters(model).values():
        nn.init.normal_(adapter.lora_b)
    return model


def layers():
    return nn.Sequential(nn.Embedding(50, 64, padding_idx=0), nn.Linear(64, 96), Conv1D(80, 96))


@pytest.mark.parametrize("masked", [False, True])
def test_training_gives_the_outputs_and_gradients_of_the_merged_weights(masked):
    model, indices = adapted(layers()), torch.tensor([[0, 3, 7], [3, 49, 0]])
    model[0].parametrizations.weight[0].lora_b.data[0] = 0  # the padding's row never trains
    if masked:
        adapters(model)["2.weight"].mask = (torch.rand(96, 80) < 0.5).double()
    embedded = nn.functional.embedding(indices, model[0].weight, padding_idx=0)
    by_hand = (embedded @ model[1].weight.T + model[1].bias) @ model[2].weight + model[2].bias
    factors = [parameter for parameter in model.parameters() if parameter.requires_grad]
    found, expected = (
        (output, torch.autograd.grad(output.square().sum(), factors)) for output in (model(indices), by_hand)
    )
    torch.testing.assert_close(found, expected)


def test_an_update_costs_no_more_arithmetic_than_pefts():
    ours = adapted(layers())
    theirs = peft.get_peft_model(layers(), peft.LoraConfig(r=2, target_modules=["0", "1", "2"]))
    operations = []
    for model in (ours, theirs):
        with FlopCounterMode(display=False) as counter:
            model(torch.tensor([[1, 2, 3]])).sum().backward()
        operations.append(counter.get_total_flops())
    assert operations[0] <= operations[1]


def test_a_layer_with_its_own_forward_keeps_it_and_other_layers_are_untouched():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model, x = adapted(nn.Sequential(Doubling(4, 4), nn.Linear(4, 4))), torch.randn(3, 4).double()
    plain = nn.Sequential(Doubling(4, 4), nn.Linear(4, 4)).double()
    plain.load_state_dict(merged_state(model))
    torch.testing.assert_close(copy.deepcopy(model)(x), plain(x))


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.conv, self.attention = layers(), nn.Conv1d(80, 8, 3), nn.MultiheadAttention(8, 2)

    def forward(self, indices):
        states = self.conv(self.body(indices).transpose(1, 2)).transpose(1, 2)
        return self.attention(states, states, states)[0]


@pytest.mark.parametrize(
    "patterns", [["body", "conv"], *(pytest.param([one], marks=adapts_attention) for one in ("attention", "out_proj"))]
)
def test_each_kind_of_adapter_gives_the_same_outputs_in_peft(patterns):
    model, indices = adapted(Attending(), patterns), torch.randint(1, 50, (2, 5))
    expected = model(indices)
    torch.testing.assert_close(as_peft_model(model, detach_adapters(model), set())(indices), expected)


def test_a_checkpoint_of_the_first_release_loads_and_resumes(tmp_path):
    x, y = rows(21, 1)
    loss = nn.functional.cross_entropy(load_model(Small(), STORED / "best-10.safetensors")(x), y)
    assert loss.item() == pytest.approx(0.5317424, rel=1e-6)
    seen = []
    result = run(Small(), STORED_SETTINGS, shutil.copytree(STORED, tmp_path / "run"), report=seen.append)
    assert [reports[0]["epoch"] for reports in seen] == [1, 3, 4]  # the stored history, then two new epochs
    # That release ended here. It multiplied in another order.
    assert result.history[-1]["metrics"]["val/loss"] == pytest.approx(0.5197920, rel=1e-5)


def test_a_checkpoint_from_when_patterns_passed_over_conv1d_still_loads(tmp_path, monkeypatch):
    class Mixed(Small):
        def model(self, state):
            return nn.Sequential(Conv1D(8, 6), nn.Linear(8, 3))

    with monkeypatch.context() as earlier:
        earlier.setattr("trainables.models.lora.conv1d_kinds", tuple)
        result = run(Mixed(), {"epochs": 2, "lr": 0.05, "lora": "*"}, tmp_path)
    x, y = rows(21, 1)
    loss = nn.functional.cross_entropy(load_model(Mixed(), tmp_path / result.weights)(x), y)
    assert loss.item() == pytest.approx(result.score, rel=1e-6)
