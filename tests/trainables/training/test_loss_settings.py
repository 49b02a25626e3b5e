"""A searched setting that changes the ranking loss is refused, and one that changes the model or data is not."""

import dataclasses
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from tests.support import InlinePool, read_json, sweep_inline, write_space
from tests.trainables.small import rows
from trainables import Rows, SettingError, Task
from trainables.checks.loss_settings import check_loss_settings
from trainables.fitting import read_arguments


@dataclass(frozen=True)
class Knobs(Task):
    penalty: float = 0.0
    smoothing: float = 0.0
    balanced: bool = False
    noise: float = 0.0
    consistency: float = 0.0
    training_penalty: float = 0.0
    ramped: float = 0.0
    gated: float = 0.0
    decay: float = 0.0
    width: int = 8
    dropout: float = 0.0
    activation: str = "ReLU"
    squashed: bool = False
    standardised: bool = False
    input_gain: float = 1.0
    unit: float = 1.0
    threshold: float = 0.5

    def data(self):
        x, y = rows(100)
        return Rows(TensorDataset(x * self.unit, y))

    def prepare(self, train):
        x, y = train.tensors
        counts = y.bincount().float()
        return {"shift": x.mean(0) * self.standardised, "weights": 1 / counts if self.balanced else torch.ones(3)}

    def model(self, state):
        model = nn.Sequential(
            nn.Linear(6, self.width),
            getattr(nn, self.activation)(),
            nn.Dropout(self.dropout),
            nn.Linear(self.width, 3),
            nn.Tanh() if self.squashed else nn.Identity(),
        )
        nn.init.zeros_(model[3].weight)  # so that a fresh model finds every class as likely
        nn.init.zeros_(model[3].bias)
        model[0].bias.data -= model[0].weight.data @ state["shift"]
        model.register_buffer("class_weights", state["weights"])
        model.register_buffer("ramp", torch.zeros(()))
        model.register_buffer("gate", torch.zeros(()))
        return model

    def after_update(self, model, progress):
        model.ramp.fill_(self.ramped * max(0, progress.epoch - 2))
        model.gate.fill_(progress.epoch > 1)
        model[0].weight *= 1 - self.decay

    def loss(self, model, batch):
        x = batch[0] * self.input_gain
        logits = model(x + self.noise * torch.randn_like(x) if self.noise else x)
        fit = F.cross_entropy(logits, batch[1], model.class_weights, label_smoothing=self.smoothing)
        weight = self.penalty + self.training_penalty * model.training + model.ramp + self.gated * model.gate
        extra = weight * model[3].weight.abs().sum()
        if self.consistency:
            extra = extra + self.consistency * (model(x.flip(1)) - logits).square().mean()
        return {"fit": fit / self.unit, "extra": extra}

    def score(self, predictions, targets):
        return {"recall": (predictions.softmax(1)[targets == 1, 1] > self.threshold).float().mean()}


def check(change, metric="val/loss", task=Knobs()):
    def load(task):
        return read_arguments(task, None, None, None, 0, 0)

    spec, fold = load(task)
    alternatives = {f"task.{name}": dataclasses.replace(task, **{name: value}) for name, value in change.items()}
    return check_loss_settings(spec, fold, [metric], alternatives, lambda task: load(task)[1], torch.device("cpu"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("penalty", 1e-4),
        ("smoothing", 0.1),
        ("balanced", True),
        ("noise", 0.3),
        ("consistency", 1.0),
        ("ramped", 0.1),
        ("gated", 0.1),
    ],
)
def test_a_setting_of_the_loss_is_refused_by_name(name, value):
    with pytest.raises(SettingError, match=f"task.{name} is searched, but it changes val/loss"):
        check({"width": 4, name: value})


def test_settings_of_the_model_the_data_or_the_training_alone_raise_no_alarm():
    model = {"width": 4, "dropout": 0.5, "activation": "GELU", "squashed": True, "input_gain": 2.0}
    assert check(model | {"standardised": True, "unit": 10.0, "training_penalty": 1.0, "decay": 0.1}) is None


def test_only_the_metric_that_ranks_counts():
    assert check({"penalty": 1.0}, "val/fit") is None
    assert check({"penalty": 1.0, "threshold": 0.1}, "val/recall") is None
    with pytest.raises(SettingError, match="changes val/fit"):
        check({"smoothing": 0.1}, "val/fit")
    with pytest.raises(SettingError, match="changes train/loss"):
        check({"dropout": 0.5, "training_penalty": 1.0}, "train/loss")


def test_a_sweep_refuses_it_before_its_first_trial_and_runs_on_a_term_without_it(tmp_path):
    task = {"_target_": f"{__name__}.Knobs"}
    space = write_space(tmp_path, task=task, train={"epochs": 2}, search={"task.penalty": [0.0, 0.1]})
    pool = InlinePool()
    with pytest.raises(SettingError, match="task.penalty is searched"):
        sweep_inline(space, pool=pool)
    assert [job.kind for job in pool.jobs] == ["check"]
    folder = sweep_inline(space, "objective.metric=val/fit", "objective.mode=min")
    assert read_json(folder / "summary.json")["best"]["score"] > 0


def test_a_loss_that_is_the_second_objective_is_checked_too(tmp_path):
    task = {"_target_": f"{__name__}.Knobs"}
    space = write_space(
        tmp_path, task=task, objective=["val/recall", "val/loss"], search={"task.smoothing": [0.0, 0.1]}
    )
    with pytest.raises(SettingError, match="task.smoothing is searched, but it changes val/loss"):
        sweep_inline(space)


class Denoiser(nn.Module):
    def __init__(self, skip):
        super().__init__()
        self.layer = nn.Linear(6, 6)
        self.skip = skip

    def forward(self, x, time):
        return self.layer(x * time) + self.skip * x


@dataclass(frozen=True)
class Diffusion(Task):
    skip: float = 0.0
    input_unit: float = 1.0
    target_unit: float = 1.0

    def data(self):
        x = rows(100)[0]
        return Rows(TensorDataset(x * self.input_unit, x * self.target_unit))

    def model(self, state):
        return Denoiser(self.skip)

    def loss(self, model, batch):
        time = torch.rand(len(batch[0]), 1)
        return F.mse_loss(model(batch[0] + time * torch.randn_like(batch[0]), time), batch[1])


def test_a_setting_that_acts_after_the_models_last_layer_raises_no_alarm():
    assert check({"skip": 1.0}, task=Diffusion()) is None


def test_a_setting_that_changes_the_targets_alone_is_refused():
    with pytest.raises(SettingError, match="task.target_unit is searched"):
        check({"input_unit": 0.1, "target_unit": 0.1}, task=Diffusion())
