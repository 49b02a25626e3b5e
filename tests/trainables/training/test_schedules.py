import math

import pytest
import torch
from torch.optim import lr_scheduler

from tests.trainables.small import Small, run, series
from trainables import SettingError, fit, prune
from trainables.pruning.levels import level_training
from trainables.pruning.settings import PruningSettings
from trainables.settings import Objective
from trainables.training.schedules import Schedule
from trainables.training.settings import TrainSettings

STEPS_PER_EPOCH = 5


def ours(**settings):
    schedule = Schedule(TrainSettings(lr=0.1, epochs=20, **settings), Objective(), STEPS_PER_EPOCH)
    return [schedule.rate(step) for step in range(100)]


def torchs(make):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler, rates = make(optimizer), []
    for _ in range(100):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return pytest.approx(rates, rel=1e-9)


def test_cosine_after_a_warm_up_matches_torch():
    def make(optimizer):
        parts = [
            lr_scheduler.LinearLR(optimizer, 0.01, total_iters=10),
            lr_scheduler.CosineAnnealingLR(optimizer, 90, 0.002),
        ]
        return lr_scheduler.SequentialLR(optimizer, parts, [10])

    assert ours(schedule="cosine", warmup_epochs=2, min_lr=0.002) == torchs(make)


def test_constant_after_a_warm_up_matches_torch():
    assert ours(warmup_steps=7, warmup_start=0.5) == torchs(
        lambda optimizer: lr_scheduler.LinearLR(optimizer, 0.5, total_iters=7)
    )


def test_linear_and_onecycle_match_torch():
    assert ours(schedule="linear", min_lr=0.01) == torchs(
        lambda optimizer: lr_scheduler.LinearLR(optimizer, 1, 0.1, 100)
    )
    assert ours(schedule="onecycle") == torchs(lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, 100))


def halved(step, every):
    return 0.5 ** (step // every)


def test_any_scheduler_can_be_named_with_others_or_functions_inside_it():
    def target(name, **arguments):
        return {"_target_": f"torch.optim.lr_scheduler.{name}", **arguments}

    parts = [target("ConstantLR", factor=0.3, total_iters=7), target("CosineAnnealingLR")]
    assert ours(schedule=target("SequentialLR", schedulers=parts, milestones=[7])) == torchs(
        lambda optimizer: lr_scheduler.SequentialLR(
            optimizer, [lr_scheduler.ConstantLR(optimizer, 0.3, 7), lr_scheduler.CosineAnnealingLR(optimizer, 100)], [7]
        )
    )
    expected = pytest.approx([0.1 * halved(step, 15) for step in range(100)])
    assert ours(schedule=target("StepLR", step_size=3, gamma=0.5), schedule_interval="epoch") == expected
    function = {"_target_": f"{__name__}.halved", "_partial_": True, "every": 15}
    assert ours(schedule=target("LambdaLR", lr_lambda=function)) == expected
    with pytest.raises(SettingError, match="StepLR cannot be built.*step_size"):
        ours(schedule=target("StepLR"))
    with pytest.raises(SettingError, match="train.schedule=plateau"):
        ours(schedule=target("ReduceLROnPlateau"))


ONE_CYCLE = {"_target_": "torch.optim.lr_scheduler.OneCycleLR"}


def test_a_cycle_of_a_fixed_length_keeps_its_last_rate_in_a_longer_run():
    rates = ours(schedule=ONE_CYCLE | {"epochs": 8, "steps_per_epoch": 10})
    assert rates[78] > rates[79] == rates[99] == pytest.approx(0.1 / 25 / 1e4)


def test_fine_tuning_lowers_the_rates_that_a_scheduler_is_given():
    schedule = ONE_CYCLE | {"max_lr": 0.5, "pct_start": 0.2}
    level = level_training({"schedule": schedule}, PruningSettings(preset="imp", after="finetune"))
    assert ours(schedule=level["schedule"]) == pytest.approx([rate / 10 for rate in ours(schedule=schedule)])


@pytest.mark.parametrize(
    ("surprising", "plain", "message"),
    [
        ({"schedule": ONE_CYCLE | {"max_lr": 0.5}}, {"schedule": ONE_CYCLE}, "takes the place of train.lr"),
        ({"schedule": ONE_CYCLE | {"total_steps": 3}}, {"schedule": "onecycle"}, "made for 3 steps, and the run has 5"),
        ({"ema": 0.9}, {"ema": 0.5}, "still 59% of the average"),
    ],
)
def test_a_recipe_that_does_not_fit_its_run_is_pointed_out(surprising, plain, message, recwarn):
    fit(Small(), {"steps": 5, "lr": 0.1, **plain})
    assert not recwarn
    with pytest.warns(UserWarning, match=message):
        fit(Small(), {"steps": 5, "lr": 0.1, **surprising})


def test_exponential_matches_torch():
    assert ours(schedule="exponential", decay_rate=0.8, decay_steps=10) == torchs(
        lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.8**0.1)
    )


def test_restarts_match_torch():
    assert ours(schedule="restarts", restart_epochs=3, min_lr=0.01) == torchs(
        lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 15, eta_min=0.01)
    )


def test_decaying_restarts_match_their_formula():
    formula = [0.001 + (0.1 * 0.96 ** (e // 9) - 0.001) * (1 + math.cos(math.pi * (e % 9) / 9)) / 2 for e in range(20)]
    assert ours(schedule="restarts", restart_decay=0.96, min_lr=0.001)[::STEPS_PER_EPOCH] == pytest.approx(formula)


@pytest.mark.parametrize(("metric", "mode"), [("val/loss", "min"), ("val/accuracy", "max")])
def test_plateau_matches_torch_on_a_metric_of_its_own(tmp_path, metric, mode):
    settings = {
        "epochs": 25,
        "lr": 0.5,
        "schedule": "plateau",
        "plateau_patience": 1,
        "plateau_factor": 0.8,
        "min_lr": 0.2,
    }
    result = run(
        Small(),
        settings | {"plateau_metric": metric, "plateau_mode": mode},
        tmp_path,
        objective={"metric": "train/loss"},
    )
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.5)
    scheduler, rates = lr_scheduler.ReduceLROnPlateau(optimizer, mode, factor=0.8, patience=1, min_lr=0.2), []
    for value in series(result, metric):
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step(value)
    assert series(result, "train/lr") == rates
    assert rates[-1] == 0.2


def test_a_polynomial_decay_spans_the_run():
    assert ours(schedule={"_target_": "torch.optim.lr_scheduler.PolynomialLR", "power": 0.9}) == torchs(
        lambda optimizer: lr_scheduler.PolynomialLR(optimizer, 100, 0.9)
    )


def test_pruning_refuses_a_function_that_it_cannot_record():
    schedule = {"_target_": "torch.optim.lr_scheduler.LambdaLR", "lr_lambda": lambda step: 0.9**step}
    with pytest.raises(SettingError, match="hold a function.*_partial_"):
        prune(Small(), "oneshot", {"epochs": 1, "schedule": schedule})
