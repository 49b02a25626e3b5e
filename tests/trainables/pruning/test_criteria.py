import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import prune as torch_prune

from trainables import PruneGroup, SettingError
from trainables.pruning.criteria import block_masks, group_masks, magnitude_masks
from trainables.pruning.levels import Cut, sparsities
from trainables.pruning.maskable import maskable
from trainables.pruning.settings import PruningSettings


def masks(weights, sparsity, kept=None, **cut):
    return magnitude_masks(weights, kept or {}, sparsity, Cut(**cut), torch.Generator().manual_seed(0))


def left(found):
    return [int(mask.sum()) for mask in found.values()]


def test_equal_weights_lose_exactly_their_share_in_nested_repeatable_masks():
    weights, kept, counts = {"a": torch.ones(20, 30), "b": torch.ones(20, 20)}, {}, []
    for sparsity in sparsities(PruningSettings(rate=0.2, sparsity=0.488), "iterative"):
        now = masks(weights, sparsity, kept)
        assert all(torch.equal(now[name], mask) for name, mask in masks(weights, sparsity, kept).items())
        assert not any((now[name] & ~mask).any() for name, mask in kept.items())
        kept = now
        counts.append(sum(left(now)))
    assert counts == [800, 640, 512]


@pytest.mark.parametrize("sparsity", [0.1, 0.5, 0.777, 0.9])
def test_global_and_layer_masks_equal_torchs(sparsity):
    torch.manual_seed(0)
    for criterion in ("global", "layer"):
        layers = {"a": nn.Linear(30, 20), "b": nn.Conv2d(3, 8, 3), "c": nn.Linear(25, 7)}
        ours = masks({name: layer.weight for name, layer in layers.items()}, sparsity, criterion=criterion)
        for group in [layers.values()] if criterion == "global" else [[layer] for layer in layers.values()]:
            torch_prune.global_unstructured(
                [(layer, "weight") for layer in group], torch_prune.L1Unstructured, amount=sparsity
            )
        assert all(torch.equal(ours[name], layer.weight_mask.bool()) for name, layer in layers.items())


@pytest.mark.parametrize(("floor", "small_layer"), [(0.0, 1), (0.02, 20)])
def test_a_layer_of_tiny_weights_is_never_emptied_and_the_total_stays_exact(floor, small_layer):
    weights = {"big": torch.rand(40, 25) + 1, "tiny": (torch.rand(40, 25) + 1) / 1000}
    assert left(masks(weights, 0.95, floor=floor)) == [100 - small_layer, small_layer]


def test_lamp_ignores_the_scale_of_a_layer():
    # Scores in `a`: 1, 4/13, 1/14. In `b`: 1, 81/181, 1/182.
    found = masks({"a": torch.tensor([[300.0, 200, 100]]), "b": torch.tensor([[1.0, -9, 10]])}, 0.5, criterion="lamp")
    assert [mask.tolist() for mask in found.values()] == [[[True, False, False]], [[False, True, True]]]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(st.integers(10, 40), min_size=1, max_size=4),
    st.lists(st.floats(0, 0.85), min_size=1, max_size=3),
    st.sampled_from([{"criterion": "global"}, {"criterion": "lamp"}, {"random": True}]),
)
def test_masks_are_exact_and_nested_whatever_happens_to_the_weights(sizes, steps, cut):
    kept, generator = {}, torch.Generator().manual_seed(0)
    for sparsity in sorted(steps):
        weights = {str(n): torch.randint(-2, 3, (size, 1), generator=generator).float() for n, size in enumerate(sizes)}
        now = masks(weights, sparsity, kept, **cut)
        assert sum(left(now)) == sum(sizes) - round(sum(sizes) * sparsity)
        assert min(left(now)) >= 1
        assert not any((now[name] & ~mask).any() for name, mask in kept.items())
        kept = now


def test_blocks_keep_the_largest_of_each_run_of_inputs():
    weight = torch.tensor([[1.0, -4, 3, 2, 8, 7, 6, 5]])
    found = block_masks(
        {"w": weight, "conv": weight[..., None].expand(1, 8, 2)}, {}, 0.5, Cut("blocks"), torch.Generator()
    )
    assert found["w"].int().tolist() == found["conv"][..., 1].int().tolist() == [[0, 1, 1, 0, 1, 1, 0, 0]]


def test_a_tasks_units_go_whole_by_their_summed_norms():
    units = torch.tensor([[0, 1, 2], [-1, -1, -1]])
    weights = {"q": torch.tensor([[5.0, 1, 3], [0, 0, 0]]), "k": torch.tensor([[0.0, 3, 0], [0, 0, 0]])}
    for sparsity, stays in ((0.33, [1, 1, 0]), (1.0, [1, 0, 0])):
        found = group_masks(
            weights, {}, sparsity, [PruneGroup({"q": units, "k": units})], Cut("groups"), torch.Generator()
        )
        assert found["q"].int().tolist() == found["k"].int().tolist() == [stays, [1, 1, 1]]


def test_all_matrices_but_embeddings_are_pruned_unless_patterns_say_otherwise():
    model = nn.ModuleDict({"embed": nn.Embedding(4, 4), "rnn": nn.RNN(4, 4), "head": nn.Linear(4, 1)})
    model.token = nn.Parameter(torch.ones(1, 1, 4))
    assert maskable(model, Cut(), ()) == ["rnn.weight_ih_l0", "rnn.weight_hh_l0", "head.weight"]
    assert maskable(model, Cut(include=("embed", "rnn"), exclude=("*hh*",)), ()) == ["embed.weight", "rnn.weight_ih_l0"]
    with pytest.raises(SettingError, match="pruning.exclude pattern 'tail' selects nothing"):
        maskable(model, Cut(exclude=("tail",)), ())


def test_schedules_end_exactly_at_the_sparsity_asked_for():
    assert sparsities(PruningSettings(rate=0.5, sparsity=0.9), "iterative") == [0.5, 0.75, 0.875, 0.9]
    assert sparsities(PruningSettings(rate=0.1, sparsity=0.3), "linear") == [0.1, 0.2, 0.3]
    assert sparsities(PruningSettings(structure="blocks", block="1:4"), "iterative") == [0.25, 0.5, 0.75]
