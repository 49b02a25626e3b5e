import copy
import io
import math
import time
from dataclasses import dataclass

import pytest
import torch
from torch import nn

from tests.levels import each_level
from tests.trainables.small import Crash, Small, Trailed, assert_same, last_weights, rows
from trainables import SettingError, fit, load_model, load_sparse
from trainables.export.pt2 import exported_bytes
from trainables.pruning.levels import Level, plan_chains
from trainables.pruning.measure import compare_latency, speed_up, speed_up_beyond_noise
from trainables.pruning.pruner import distance
from trainables.pruning.settings import PruningSettings
from trainables.training.settings import TrainSettings

TRAIN = {"epochs": 2, "batch_size": 16, "lr": 0.02}
WEIGHTS = ("body.0.weight", "head.weight")
X, Y = rows(21, seed=1)


@dataclass(frozen=True)
class Starts(Trailed):
    """Notes the model before each update, and can crash at one of them."""

    seen = []  # noqa: RUF012
    crash_at = []  # noqa: RUF012

    def loss(self, model, batch):
        if model.training:
            if len(self.seen) in self.crash_at:
                self.crash_at.clear()
                raise Crash
            self.seen.append(copy.deepcopy(model).state_dict())
        return super().loss(model, batch)


@pytest.fixture(autouse=True)
def _forget():
    Starts.seen.clear()


def zeros(state):
    return sum(int((state[name] == 0).sum()) for name in WEIGHTS)


@pytest.mark.parametrize("after", ["rewind_weights", "rewind_lr", "finetune", "fresh"])
def test_the_start_of_level_two(after):
    extra = {"rewind_step": 2} if after == "rewind_weights" else {}
    _, first, second = each_level(Starts(), TRAIN, {"rate": 0.5, "sparsity": 0.75, "after": after, **extra})
    start, final = Starts.seen[12], second.fitted.model.state_dict()
    origin = Starts.seen[2] if after == "rewind_weights" else first.fitted.model.state_dict()
    assert zeros(start) == 81
    for name in WEIGHTS:
        assert torch.equal(start[name] != 0, final[name] != 0)
        assert torch.equal(start[name], origin[name] * (final[name] != 0)) == (after != "fresh")
    rates = [level.fitted.history[0]["metrics"]["train/lr"] for level in (first, second)]
    assert rates == [0.002 if after == "finetune" else 0.02] * 2


@pytest.mark.parametrize("schedule", ["oneshot", "gradual"])
def test_zeros_hold_under_momentum_decay_an_ema_copy_and_a_resume(tmp_path, schedule):
    training = TRAIN | {"epochs": 4, "optimizer": "sgd", "weight_decay": 0.1, "clip": 1.0}
    pruning = {"schedule": schedule, "sparsity": 0.75}
    straight = list(each_level(Starts(), training, pruning))[-1].fitted
    steps = Starts.seen[12:]
    counts = [zeros(state) for state in steps]
    assert counts == sorted(counts)
    assert counts[-1] == 81
    assert len(set(counts)) == 1 if schedule == "oneshot" else len(set(counts)) > 4
    assert all(torch.equal(state["target.0.weight"] == 0, state["body.0.weight"] == 0) for state in steps)
    assert zeros(straight.model.state_dict()) == 81  # never a checkpoint from before the last cut

    Starts.seen.clear()
    Starts.crash_at.append(19)
    with pytest.raises(Crash):
        list(each_level(Starts(), training, pruning, folder=tmp_path))
    resumed = list(each_level(Starts(), training, pruning, folder=tmp_path))[-1].fitted
    assert_same(resumed.model.state_dict(), straight.model.state_dict())
    assert len(Starts.seen) == 25  # one update was repeated


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.lift, self.head = nn.Linear(2, 16), nn.Linear(16, 3)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 4, 32, 0.0, batch_first=True), 2)

    def forward(self, x):
        return self.head(self.encoder(self.lift(x.view(-1, 3, 2))).mean(1))


@dataclass(frozen=True)
class Encoding(Small):
    def model(self, state):
        return Encoder()

    def after_update(self, model, progress):
        copy.deepcopy(model)  # raises under torch.nn.utils.prune


def test_masks_hold_in_a_stock_transformer_in_train_and_eval_mode():
    *_, level = each_level(Encoding(), TRAIN, {"schedule": "oneshot", "sparsity": 0.8, "criterion": "layer"})
    model = level.fitted.model
    assert len(level.figures["layers"]) == 10
    assert all(left == size - round(0.8 * size) for left, size in level.figures["layers"].values())
    with torch.no_grad():
        assert_same(model.eval()(X), model.train()(X), tolerance=1e-5)  # eval mode takes a fused kernel


def test_a_pruned_model_stays_sparse_through_lora_and_two_merges(tmp_path):
    *_, level = each_level(Small(), TRAIN, {"schedule": "oneshot", "sparsity": 0.8})
    best, mask = level.fitted, level.fitted.model.head.weight != 0
    for turn in range(2):
        best.save(tmp_path / f"{turn}.safetensors")
        before = best.model.head.weight
        best = fit(Small(), TRAIN | {"init_from": str(tmp_path / f"{turn}.safetensors"), "lora": "*"})
        assert zeros(best.model.state_dict()) == round(0.8 * 108)
        assert torch.equal(best.model.head.weight != 0, mask)
        assert not torch.equal(best.model.head.weight, before)
        assert nn.functional.cross_entropy(best.model(X), Y).item() == pytest.approx(best.score, rel=1e-6)


def test_controls_get_a_random_mask_or_fresh_weights_at_the_same_budget():
    found = {
        level.chain.control: level.fitted
        for level in each_level(
            Small(), TRAIN, {"schedule": "oneshot", "sparsity": 0.5, "controls": ["random", "reinit"]}
        )
    }
    mask = {control: best.model.body[0].weight != 0 for control, best in found.items()}
    assert torch.equal(mask["reinit"], mask["none"])
    assert not torch.equal(mask["random"], mask["none"])
    assert {zeros(best.model.state_dict()) for best in found.values()} == {54}
    # The pruned model has had the dense run's two epochs as well as its own.
    assert {control: len(best.history) for control, best in found.items()} == {"none": 2, "random": 2, "reinit": 4}


def test_schedules_share_the_dense_run_and_their_common_levels():
    settings = PruningSettings(preset="imp", schedule=("iterative", "linear"), rate=0.25, sparsity=0.5, seeds=2)
    chains = plan_chains(Level("task", 0, TRAIN), settings)
    assert [len(chain.levels) for chain in chains] == [4, 3, 4, 3]
    assert len({level.key for chain in chains for level in chain.levels}) == 2 * 5


@pytest.mark.parametrize("temperature", [None, 2.0])
def test_distillation_pulls_predictions_to_the_dense_models_and_stays_out_of_the_score(temperature):
    def gap(**distill):
        pruning = {"schedule": "oneshot", "sparsity": 0.3, "train": {"epochs": 20}, **distill}
        dense, pruned = (level.fitted for level in each_level(Small(), TRAIN, pruning))
        assert nn.functional.cross_entropy(pruned.model(X), Y).item() == pytest.approx(pruned.score, rel=1e-6)
        return (pruned.model(X).softmax(1) - dense.model(X).softmax(1)).abs().mean()

    assert gap(distill=20, distill_temperature=temperature) < gap() / 3


def test_a_users_checkpoint_is_scored_as_it_is_and_then_pruned(tmp_path):
    weights, result = last_weights(Small(), TRAIN, tmp_path / "run")
    torch.save(weights, tmp_path / "mine.pt")
    dense, _ = each_level(Small(), TRAIN, {"schedule": "oneshot", "checkpoint": str(tmp_path / "mine.pt")})
    assert_same(dense.fitted.model.state_dict(), weights)
    assert dense.fitted.score == result.history[-1]["metrics"]["val/loss"]


@dataclass(frozen=True)
class Large(Small):
    def model(self, state):
        return nn.Sequential(nn.Linear(6, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 3))


def test_the_compact_file_is_over_four_times_smaller_at_ninety_percent_and_loads_exactly(tmp_path):
    dense, level = each_level(Large(), TRAIN, {"schedule": "oneshot"})
    (tmp_path / "compact").write_bytes(level.fitted._weights.to_bytes(compact=True))
    assert level.figures["bytes"] * 4 < dense.figures["bytes"]
    assert level.figures["nonzeros"] == 4180 + 403
    assert_same(load_sparse(tmp_path / "compact"), level.fitted.model.state_dict())


def test_a_difference_within_the_noise_is_no_speed_up():
    assert [speed_up(1.0, pruned) for pruned in (0.93, 1.05, 0.5)] == [1.0, 1.0, 2.0]


def test_a_speed_up_needs_the_pruned_model_to_win_nearly_every_turn():
    busy = [3.0, 1.2, 5.0, 1.3, 2.0, 4.0] * 4
    assert speed_up_beyond_noise(busy, [1.0, 4.0, 1.4, 3.0, 2.5, 1.5] * 4) == 1.0
    assert speed_up_beyond_noise(busy, [one / 2 for one in busy]) == 2.0
    assert speed_up_beyond_noise(busy, [one * 2 for one in busy]) == 0.5


def test_zeros_alone_are_never_a_speed_up_whatever_the_clock_says():
    dense, level = each_level(Small(), TRAIN, {"schedule": "oneshot"})
    dense.fitted.model.register_forward_hook(lambda *_: time.sleep(0.005))
    found = compare_latency(level.fitted._evaluator, dense.fitted.model, [X, Y], seconds=0)
    assert (found["dense_latency_ms"] >= 5, found["speed_up"]) == (True, 1.0)


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads = 4
        self.qkv, self.out = nn.Linear(2, 3 * 16), nn.Linear(16, 3)

    def forward(self, x):
        q, k, v = self.qkv(x.view(-1, 3, 2)).reshape(-1, 3, 3, self.num_heads, 4).permute(2, 0, 3, 1, 4).unbind(0)
        return self.out(nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)).mean(1)


def test_removing_heads_that_do_nothing_leaves_the_outputs_as_they_were(tmp_path):
    class Heads(Small):
        def model(self, state):
            return Fused()

    model = Fused()
    with torch.no_grad():
        model.qkv.weight.view(3, 4, 4, 2)[:, [0, 2]] *= 1e-3
        model.out.weight.view(3, 4, 4)[:, [0, 2]] = 0
    torch.save(model.state_dict(), tmp_path / "dense.pt")
    pruning = {
        "structure": "channels",
        "schedule": "oneshot",
        "sparsity": 0.5,
        "checkpoint": str(tmp_path / "dense.pt"),
    }
    *_, level = each_level(Heads(), TRAIN | {"lr": 1e-12}, pruning)
    assert (level.fitted.model.num_heads, level.fitted.model.qkv.out_features) == (2, 24)
    assert_same(level.fitted.model(X), model(X), tolerance=1e-6)


def test_a_stock_transformer_loses_heads_and_hidden_channels():
    *_, level = each_level(Encoding(), TRAIN, {"structure": "channels", "schedule": "oneshot", "sparsity": 0.5})
    layer = level.fitted.model.encoder.layers[1]
    assert (layer.self_attn.num_heads, layer.self_attn.embed_dim, layer.linear1.out_features) == (2, 8, 16)


@pytest.mark.parametrize("after", ["rewind_lr", "rewind_weights"])
def test_channels_leave_the_ema_copy_too_and_the_model_reloads_and_exports(tmp_path, after):
    task = Trailed(norm=True)
    levels = list(
        each_level(
            task, TRAIN, {"structure": "channels", "schedule": "linear", "rate": 0.25, "sparsity": 0.5, "after": after}
        )
    )
    assert [level.fitted.model.target[1].num_features for level in levels] == [12, 9, 6]
    best = levels[-1].fitted
    best.save(tmp_path / "small.safetensors")
    assert_same(load_model(task, tmp_path / "small.safetensors")(X), best.model(X))
    program = torch.export.load(io.BytesIO(exported_bytes(task, best.model, (X[:4], Y[:4])))).module()
    assert_same(program(X), best.model(X), tolerance=1e-6)


def test_frozen_layers_stay_frozen_when_they_lose_channels():
    dense, level = each_level(
        Small(), TRAIN | {"freeze": "body"}, {"structure": "channels", "schedule": "oneshot", "sparsity": 0.5}
    )
    assert all(row in dense.fitted.model.body[0].weight.tolist() for row in level.fitted.model.body[0].weight.tolist())
    assert level.fitted.metrics["trainable_parameters"] == 6 * 3 + 3


def test_channel_pruning_that_would_remove_nothing_is_an_error():
    class Flat(Small):
        def model(self, state):
            return nn.Linear(6, 3)

    with pytest.raises(SettingError, match="No channel can be removed"):
        list(each_level(Flat(), TRAIN, {"structure": "channels"}))


def test_the_sparsity_of_a_channel_level_is_what_was_reached():
    *_, level = each_level(Small(), TRAIN, {"structure": "channels", "schedule": "oneshot", "sparsity": 0.99})
    assert level.figures["sparsity"] == pytest.approx(11 / 12)


def test_a_layer_that_is_reshaped_by_fixed_numbers_stays_whole_and_the_others_shrink():
    class Unpacked(Fused):
        def forward(self, x):
            q, k, v = self.qkv(x.view(-1, 3, 2)).unflatten(-1, (3, self.num_heads, -1)).permute(2, 0, 3, 1, 4)
            return self.out(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2)).mean(1)

    class Heads(Small):
        def model(self, state):
            return nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 6), Unpacked())

    with pytest.warns(UserWarning, match=r"stay whole: 1 \(cutting it failed"):
        *_, level = each_level(Heads(), TRAIN, {"structure": "channels", "schedule": "oneshot", "sparsity": 0.5})
    assert level.fitted.model[0].out_features == 4


def test_a_single_logit_is_distilled_as_two_classes():
    own, taught = torch.tensor([[0.0]], requires_grad=True), torch.tensor([[2.0]])
    p = torch.sigmoid(taught).item()
    assert distance(own, taught, 1.0).item() == pytest.approx(p * math.log(2 * p) + (1 - p) * math.log(2 - 2 * p))


def test_a_model_with_its_own_parametrization_is_pruned():
    class Normed(Small):
        def model(self, state):
            return nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3))

    *_, level = each_level(Normed(), TRAIN, {"schedule": "oneshot", "sparsity": 0.5})
    assert int(level.fitted.model.weight.count_nonzero()) == 9


def test_levels_validate_in_the_batches_of_the_dense_run_whatever_they_train_in():
    settings = PruningSettings(preset="oneshot", schedule="oneshot", train={"batch_size": 4})
    dense, level = plan_chains(Level("task", 0, {"batch_size": 48}), settings)[0].levels
    own, usual = (TrainSettings(**one.train) for one in (level, dense))
    assert (own.batch_size, own.validation_rows) == (4, usual.validation_rows) != (4, 4)
