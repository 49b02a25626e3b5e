"""Models that arrive in bf16 or fp16: whatever trains is kept in fp32."""

from dataclasses import dataclass

import peft
import pytest
import torch
from torch.nn import functional as F

from tests.levels import each_level
from tests.trainables.small import Net, Small, Trailed, assert_same, rows, run
from trainables import SettingError, fit, load_model
from trainables.fitting import read_arguments
from trainables.models.weights import read_weights
from trainables.storage import Location
from trainables.training.parallel import Ranks
from trainables.training.setup import set_up

GENTLE = {"epochs": 10, "batch_size": 4, "lr": 2e-5}
"""Each update is below the rounding of most of these weights in half precision."""


@dataclass(frozen=True)
class Rounded(Small):
    """The same starting values, held in half precision or in fp32."""

    rounding: torch.dtype = torch.bfloat16
    held: torch.dtype = torch.bfloat16

    def model(self, state):
        return Net().to(self.rounding).to(self.held)

    def predict(self, model, batch):
        return model(batch[0].to(model.body[0].bias.dtype)).float()

    def loss(self, model, batch):
        return F.cross_entropy(self.predict(model, batch), batch[1])


def validation_loss(task, file):
    return task.loss(load_model(task, file), rows(21, seed=1)).item()


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("settings", [{}, {"freeze": "body"}])
def test_half_weights_train_exactly_like_their_fp32_copy_and_load_again(tmp_path, half, settings):
    task = Rounded(rounding=half, held=half)
    best = fit(task, GENTLE | settings, folder=tmp_path)
    reference = fit(Rounded(rounding=half, held=torch.float32), GENTLE | settings)
    assert_same(best.model.state_dict(), reference.model.state_dict())
    best.save(tmp_path / "whole.safetensors")
    for file in (tmp_path / "whole.safetensors", next(tmp_path.glob("best-*"))):
        assert validation_loss(task, file) == pytest.approx(best.score, rel=1e-6)


def test_adapters_on_a_half_base_are_fp32_and_the_base_stays_half(tmp_path):
    settings = {"epochs": 30, "batch_size": 4, "lr": 1e-4, "lora": "*"}
    start = fit(Rounded(), settings | {"epochs": 1, "lr": 1e-12}).score
    reference = fit(Rounded(held=torch.float32), settings).score
    best = fit(Rounded(), settings, folder=tmp_path)
    # The base computes in bf16, and the merged weights are rounded to it.
    assert start - best.score == pytest.approx(start - reference, rel=0.1)
    file = next(tmp_path.glob("best-*"))
    assert {one.dtype for one in read_weights(Location(str(file))).tensors.values()} == {torch.float32}
    assert {one.dtype for one in best.model.parameters()} == {torch.bfloat16}
    assert validation_loss(Rounded(), file) == pytest.approx(best.score, rel=1e-6)


@pytest.mark.parametrize("unfreeze", ["head", "body"])
def test_what_trains_beside_adapters_has_master_weights_and_the_base_stays_half(tmp_path, unfreeze):
    settings = {"epochs": 30, "batch_size": 4, "lr": 1e-4, "lora": "body", "unfreeze": unfreeze}
    start = fit(Rounded(), settings | {"epochs": 1, "lr": 1e-12}).score
    reference = fit(Rounded(held=torch.float32), settings).score
    best = fit(Rounded(), settings, folder=tmp_path)
    assert start - best.score == pytest.approx(start - reference, rel=0.1)  # both compute and save in bf16
    in_training = set_up(*read_arguments(Rounded(), settings, None, None, 0, 0), Ranks()).model
    kinds = {(one.requires_grad, one.dtype) for one in in_training.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    assert {one.dtype for one in best.model.parameters()} == {torch.bfloat16}
    assert validation_loss(Rounded(), next(tmp_path.glob("best-*"))) == pytest.approx(best.score, rel=1e-6)


def test_the_bf16_base_of_a_peft_model_stays_in_bf16_while_its_head_trains():
    class Tuned(Rounded):
        def model(self, state):
            config = peft.LoraConfig(r=2, target_modules=["body.0"], modules_to_save=["head"])
            return peft.get_peft_model(super().model(state), config)

        def predict(self, model, batch):
            return model(batch[0].bfloat16()).float()

    def moved(**settings):
        model = fit(Tuned(), {"epochs": 30, "batch_size": 4, "lr": 1e-5} | settings).model
        assert model.body[0].base_layer.weight.dtype == torch.bfloat16
        return (model.head.modules_to_save["default"].weight != model.head.original_module.weight).sum()

    assert moved() > 5 * moved(fp32_weights=False)  # each update alone is below the rounding of nearly all


def test_fp32_starting_weights_are_not_rounded_on_their_way_into_a_half_model(tmp_path):
    start = Net().state_dict()
    torch.save(start, tmp_path / "start.pt")
    best = fit(Rounded(), {"steps": 1, "init_from": str(tmp_path / "start.pt"), "freeze": "body"})
    assert_same(best.model.body[0].weight, start["body.0.weight"])


def test_a_trailing_copy_is_kept_in_fp32_too():
    class Following(Trailed, Rounded):
        def model(self, state):
            return super().model(state).bfloat16()

    assert fit(Following(), {"steps": 2, "lora": "body"}).model.target[0].weight.dtype == torch.float32


@pytest.mark.parametrize("structure", ["weights", "channels"])
def test_pruning_levels_of_a_half_model_equal_those_of_its_fp32_copy(structure):
    pruning = {"schedule": "oneshot", "sparsity": 0.5, "structure": structure}
    half, full = (
        list(each_level(Rounded(held=held), {"epochs": 1}, pruning)) for held in (torch.bfloat16, torch.float32)
    )
    assert_same(half[-1].fitted.model.state_dict(), full[-1].fitted.model.state_dict())


class Casting(Rounded):
    def predict(self, model, batch):
        return model(batch[0].bfloat16()).float()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_task_that_casts_its_inputs_to_bf16_trains_in_fp32_and_loads(tmp_path, precision):
    best = fit(Casting(), GENTLE | {"precision": precision})
    assert best.score < fit(Casting(), GENTLE | {"precision": precision, "fp32_weights": False}).score
    best.save(tmp_path / "model.safetensors")
    assert load_model(Casting(), tmp_path / "model.safetensors").head.weight.dtype == torch.float32
    tolerance = 1e-6 if precision == "fp32" else 1e-2  # here the model runs without autocast
    assert validation_loss(Casting(), tmp_path / "model.safetensors") == pytest.approx(best.score, rel=tolerance)


def test_half_tensors_that_meet_a_weight_outside_its_layer_are_refused_by_name():
    class Direct(Rounded):
        def predict(self, model, batch):
            return F.linear(model.body(batch[0]).bfloat16(), model.head.weight).float()

    with pytest.raises(SettingError, match="mixes tensors in half precision.*train.precision=bf16"):
        fit(Direct(), {"epochs": 1})


def test_a_checkpoint_from_before_fp32_weights_loads_in_the_half_precision_that_it_trained_in(tmp_path):
    result = run(
        Rounded(), {"epochs": 2, "lr": 0.01, "lora": "body", "unfreeze": "head", "fp32_weights": False}, tmp_path
    )
    file = Location(str(tmp_path / result.weights))
    weights = read_weights(file)
    del weights.facts["adapting"]["fp32_weights"]
    weights.write(file)
    assert load_model(Rounded(), file.uri).head.weight.dtype == torch.bfloat16
    assert validation_loss(Rounded(), file.uri) == pytest.approx(result.score, rel=1e-6)
