import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from trainables.tasks.forecast.devices import SplitLinear, delivered, link_groups, traffic


def device_by_device(layer, features, sent, arrives):
    """What each device would compute by itself, from the features that it has."""
    result = torch.empty(*features.shape[:2], layer.linear.out_features, dtype=features.dtype)
    for example, tokens in enumerate(features):
        for device in range(layer.devices):
            has = (layer.senders == device) | (sent & arrives[example, device, layer.senders])
            inputs, rows = tokens[:, has], layer.receivers == device
            if layer.norm is not None:
                inputs = functional.layer_norm(inputs, inputs.shape[1:], layer.norm.weight[has], layer.norm.bias[has])
            result[example][:, rows] = inputs @ layer.linear.weight[rows][:, has].T + layer.linear.bias[rows]
    return result


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    devices=st.integers(1, 4),
    outputs=st.integers(2, 9),
    norm=st.booleans(),
    stacked=st.sampled_from([1, 3]),
    pruned=st.sampled_from([0, 0.5, 1]),
    loss=st.sampled_from([0, 0.3]),
)
@torch.no_grad()
def test_a_layer_equals_its_devices_computing_alone(devices, outputs, norm, stacked, pruned, loss):
    torch.manual_seed(0)
    layer = SplitLinear(3 * devices, outputs, devices, norm=norm, stacked=stacked).double()
    for parameter in layer.parameters():
        parameter.normal_()
    sent, features = torch.rand(3 * devices) >= pruned, torch.randn(3, 2, 3 * devices).double()
    layer.linear.weight *= sent | ~layer.remote()
    torch.manual_seed(1)
    expected = device_by_device(layer, features, sent, delivered(3, devices, loss, features.device))
    torch.manual_seed(1)
    torch.testing.assert_close(layer(features, loss), expected)


def test_a_message_needs_its_link_its_receiver_and_its_sender():
    torch.manual_seed(0)
    arrives = delivered(40_000, 3, 0.2, torch.device("cpu")).float()
    assert float(arrives.mean()) == pytest.approx(0.8**3, abs=0.01)
    for other, parts in (((0, 2), 5), ((2, 1), 5), ((1, 2), 6)):  # the same receiver, the same sender, neither
        assert float((arrives[:, 0, 1] * arrives[:, *other]).mean()) == pytest.approx(0.8**parts, abs=0.01)


def test_a_unit_is_one_input_in_the_other_devices_rows_of_q_k_and_v():
    first, second = link_groups(nn.Sequential(SplitLinear(4, 2, 2, stacked=3)))
    assert first.units["0.linear.weight"].tolist() == [[-1, -1, -1, -1], [0, 1, -1, -1]] * 3
    assert second.units["0.linear.weight"].tolist() == [[-1, -1, 0, 1], [-1, -1, -1, -1]] * 3


@torch.no_grad()
def test_a_feature_is_sent_while_any_other_device_uses_it():
    layer = SplitLinear(4, 2, 2)
    layer.linear.weight.copy_(torch.tensor([[1, 1, 0, -1], [0, 0, 1, 1]]))
    assert layer.broadcast().tolist() == [False, False, False, True]
    assert traffic(layer) == 1
