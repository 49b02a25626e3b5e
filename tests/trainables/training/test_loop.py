import math
import time
from dataclasses import dataclass

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from tests.levels import each_level
from tests.support import read_json
from tests.trainables.small import Crash, Net, Small, Trailed, assert_same, last_weights, rows, run, series
from trainables import Mean, Rows, SettingError, Stream, Task, check_task, fit, load_model
from trainables.data.batches import Placement
from trainables.fitting import read_arguments
from trainables.training import update
from trainables.training.feed import Feed


@dataclass(frozen=True)
class Recording(Small):
    batches = []  # noqa: RUF012

    def loss(self, model, batch):
        if model.training:
            self.batches.append(batch)
        return super().loss(model, batch)


def plain_loop(tmp_path, settings, make_optimizer, before_step=lambda model, optimizer, step: None):
    """Our weights, and those of a loop written by hand on the same start and the same batches."""
    model = Net()
    torch.save(model.state_dict(), tmp_path / "start.pt")
    Recording.batches.clear()
    common = {"epochs": 3, "batch_size": 16, "lr": 0.05, "init_from": str(tmp_path / "start.pt")}
    ours, _ = last_weights(Recording(), common | settings, tmp_path / "run")
    optimizer = make_optimizer(model)
    assert [len(y) for _, y in Recording.batches] == [16, 16, 5] * 3
    for step, (x, y) in enumerate(Recording.batches):
        optimizer.zero_grad()
        F.cross_entropy(model(x), y, reduction="none").mean().backward()
        before_step(model, optimizer, step)
        optimizer.step()
    return ours, model.state_dict()


@pytest.mark.parametrize(
    ("settings", "kind", "arguments"),
    [
        (
            {"weight_decay": 0.1, "beta2": 0.9},
            torch.optim.AdamW,
            {"weight_decay": 0.1, "betas": (0.9, 0.9), "fused": True},
        ),
        ({"optimizer": "adam", "weight_decay": 0.1}, torch.optim.Adam, {"weight_decay": 0.1, "fused": True}),
        ({"optimizer": "sgd", "momentum": 0.8}, torch.optim.SGD, {"momentum": 0.8, "fused": True}),
        ({"amsgrad_epoch": 0}, torch.optim.AdamW, {"amsgrad": True, "weight_decay": 0, "fused": True}),
        ({"optimizer": {"_target_": "torch.optim.RMSprop", "alpha": 0.5}}, torch.optim.RMSprop, {"alpha": 0.5}),
    ],
)
def test_the_loop_gives_the_weights_of_a_plain_loop(tmp_path, settings, kind, arguments):
    assert_same(*plain_loop(tmp_path, settings, lambda model: kind(model.parameters(), lr=0.05, **arguments)))


def test_clipping_l1_group_rates_and_the_decay_ramp_match_a_plain_loop(tmp_path):
    def optimizer(model):
        groups = [{"params": model.body.parameters()}, {"params": model.head.parameters(), "lr": 0.005}]
        return torch.optim.AdamW(groups, lr=0.05, fused=True)

    def before_step(model, optimizer, step):
        (0.01 * (model.body[0].weight.abs().sum() + model.head.weight.abs().sum())).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.2)
        for group in optimizer.param_groups:
            group["weight_decay"] = 0.1 + 0.4 * min(1, step / 6)

    settings = {"clip": 0.2, "l1": 0.01, "lr_scales": {"head": 0.1}}
    settings |= {"weight_decay": 0.1, "weight_decay_end": 0.5, "weight_decay_epochs": 2}
    assert_same(*plain_loop(tmp_path, settings, optimizer, before_step), tolerance=1e-7)  # 0.05 * 0.1 is not 0.005


def test_amsgrad_takes_over_at_its_epoch(tmp_path):
    settings = {"epochs": 4, "beta2": 0.5, "lr": 0.05}
    plain, switched = (
        series(run(Small(), settings | extra, tmp_path / str(len(extra))), "val/loss")
        for extra in ({}, {"amsgrad_epoch": 2})
    )
    assert plain[:2] == switched[:2]
    assert plain[3] != switched[3]


def test_a_tasks_groups_scale_its_rates(tmp_path):
    class Grouped(Small):
        def param_groups(self, model):
            return [{"params": model.head.weight, "lr_scale": 0.1}, {"params": [("bias", model.head.bias)], "lr": 1e-4}]

    by_task = last_weights(Grouped(), {"epochs": 2}, tmp_path / "a")[0]
    assert_same(
        by_task, last_weights(Small(), {"epochs": 2, "lr_scales": {"head": 0.1}}, tmp_path / "b")[0], tolerance=1e-9
    )


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.sampled_from(["plain", "weighted", "masked", "stream"]), st.integers(2, 7), st.integers(7, 40))
def test_accumulation_changes_only_rounding(tmp_path_factory, kind, accumulation, batch_size):
    common = {"epochs": 1, "batch_size": batch_size, "precision": "fp64", "clip": 0.3, "lr": 0.05}
    whole, split = (
        last_weights(Small(kind=kind), common | {"accumulation": n}, tmp_path_factory.mktemp("run"))
        for n in (1, accumulation)
    )
    assert_same(split[0], whole[0], tolerance=1e-9)
    assert split[1].history[0]["metrics"]["train/loss"] == pytest.approx(
        whole[1].history[0]["metrics"]["train/loss"], abs=1e-9
    )


def test_a_weighted_loss_is_torchs_own_over_all_validation_rows():
    best = fit(Small(kind="weighted"), {"epochs": 1, "val_batch_size": 4})
    x, y = rows(21, seed=1)
    assert best.score == pytest.approx(F.cross_entropy(best.model(x), y, weight=torch.tensor([1.0, 3.0, 10.0])).item())


def test_loss_weights_apply_to_terms_but_metrics_and_penalties_stay_out_of_the_loss():
    metrics = fit(Small(kind="masked", val_size=90), {"epochs": 1, "loss_weights": {"rare": 0.25}, "l1": 1.0}).metrics
    assert metrics["val/loss"] == pytest.approx(metrics["val/all"] + 0.25 * metrics["val/rare"])
    assert metrics["val/first"] == pytest.approx(rows(90, seed=1)[0][:, 0].mean().item())


RESUMED = {
    "dropout and batch norm": (Small(dropout=0.3, norm=True), {"schedule": "cosine", "warmup_steps": 2}, {}),
    "a stream": (Small(kind="stream", dropout=0.3), {"accumulation": 2, "val_steps": 2, "smoothing": 0.5}, {}),
    "a fold": (Small(kind="split", dropout=0.3), {"optimizer": "sgd"}, {"folds": {"count": 3}, "fold": 1}),
    "LoRA": (Small(dropout=0.3, norm=True), {"lora": "body", "unfreeze": "head", "lora_rank": 2}, {}),
    "an EMA copy and AMSGrad": (Trailed(), {"amsgrad_epoch": 2, "rollback": 1.2, "lr": 0.5}, {}),
    "loss scaling and a plateau": (
        Small(),
        {"precision": "fp16", "schedule": "plateau", "plateau_patience": 0, "lr": 0.5},
        {},
    ),
}


@pytest.mark.parametrize("case", RESUMED)
def test_a_run_interrupted_at_any_checkpoint_ends_bit_for_bit_like_a_straight_one(tmp_path, case):
    task, extra, options = RESUMED[case]
    settings = {"epochs": 4, "batch_size": 16, "lr": 0.02, **extra}
    expected, straight = last_weights(task, settings, tmp_path / "straight", **options)
    for crash in straight.history[:-1]:

        def report(reports, step=crash["step"]):
            if reports[-1]["step"] == step:
                raise Crash

        with pytest.raises(Crash):
            last_weights(task, settings, tmp_path / str(crash["step"]), report=report, **options)
        weights, resumed = last_weights(task, settings, tmp_path / str(crash["step"]), **options)
        assert_same(weights, expected)
        assert [series(resumed, name) for name in ("train/loss", "val/loss")] == [
            series(straight, name) for name in ("train/loss", "val/loss")
        ]
        assert (resumed.score, resumed.weights) == (straight.score, straight.weights)


def test_a_pause_between_validations_falls_on_the_examples_asked_for_and_changes_nothing(tmp_path):
    task, settings = (
        Small(dropout=0.3),
        {"epochs": 4, "batch_size": 8, "schedule": "plateau", "plateau_patience": 0, "lr": 0.5},
    )
    paused = run(task, settings | {"keep_every": 1}, tmp_path / "a", pauses=[53], go_on=lambda: False)
    assert (paused.state, paused.history[-1]["examples"]) == ("paused", 53)
    assert_same(last_weights(task, settings, tmp_path / "a")[0], last_weights(task, settings, tmp_path / "b")[0])


def test_no_pause_falls_in_the_warm_up(tmp_path):
    paused = run(Small(), {"epochs": 6, "warmup_epochs": 3}, tmp_path, pauses=[37, 37 * 4], go_on=lambda: False)
    assert paused.history[-1]["epoch"] == 4


def test_a_finished_run_is_not_trained_again(tmp_path):
    first = run(Small(), {"epochs": 2}, tmp_path)
    assert run(Small(), {"epochs": 2}, tmp_path, pulse=lambda: pytest.fail("it trained")) == first


def test_a_folder_of_another_run_is_refused(tmp_path):
    fit(Small(), {"epochs": 1}, folder=tmp_path)
    with pytest.raises(SettingError, match="other settings"):
        fit(Small(), {"epochs": 2}, folder=tmp_path)


@dataclass(frozen=True)
class Scripted(Task):
    """One update an epoch. Its validation score follows a script, and its training loss can be made to misbehave."""

    script: tuple = (5, 4, 3, 2, 1)
    factors: tuple = ()

    def data(self):
        return Rows(TensorDataset(torch.ones(1, 1)), val=TensorDataset(torch.ones(1, 1)))

    def model(self, state):
        model = nn.Linear(1, 1)
        model.register_buffer("step", torch.zeros((), dtype=torch.long))
        return model

    def after_update(self, model, progress):
        model.step.fill_(progress.step)
        CLOCK["step"] = progress.step

    def loss(self, model, batch):
        if not model.training:
            return float(self.script[max(0, min(int(model.step), len(self.script)) - 1)])
        return (model(batch[0]) - 5).square().mean() * dict(self.factors).get(CLOCK["step"] + 1, 1.0)


CLOCK = {"step": 0}


@pytest.fixture(autouse=True)
def _reset_clock():
    CLOCK["step"] = 0


def test_the_saved_weights_are_those_of_the_best_validation():
    best = fit(Scripted((5, 4, 1, 3, 6)), {"epochs": 5})
    assert (best.score, int(best.model.step)) == (1, 3)


def test_smoothing_picks_the_checkpoint_but_the_score_is_raw():
    # Smoothed: 8, 4.5, 6.75, 4.375, 3.6875. The lucky 1 loses to the steady 3.
    best = fit(Scripted((8, 1, 9, 2, 3)), {"epochs": 5, "smoothing": 0.5})
    assert (best.score, int(best.model.step)) == (3, 5)


@pytest.mark.parametrize(
    ("settings", "state", "epochs"),
    [
        ({"patience": 2}, "complete", 4),
        ({"patience": 2, "warmup_epochs": 5}, "complete", 6),
        ({"stop_at": 3}, "complete", 2),
        ({"give_up_at": 3.5, "give_up_epoch": 2}, "stopped", 3),
        ({"steps": 3}, "complete", 3),
        ({"hours": 1e-9}, "complete", 1),
    ],
)
def test_limits_and_thresholds_end_a_run(tmp_path, settings, state, epochs):
    result = run(Scripted((5, 3, 4, 4, 4, 4, 4, 4)), {"epochs": 8, **settings}, tmp_path)
    assert (result.state, len(result.history), result.score) == (state, epochs, 5 if epochs == 1 else 3)


def test_a_deadline_pauses_with_a_checkpoint(tmp_path):
    assert run(Small(), {"epochs": 3}, tmp_path, deadline=time.time()).state == "paused"
    assert [report["epoch"] for report in run(Small(), {"epochs": 3}, tmp_path).history] == [1, 2, 3]


def test_the_untrained_model_can_be_the_best():
    best = fit(Small(), {"epochs": 2, "score_before": True, "optimizer": "sgd", "lr": 1000})
    assert best.score == best.history[0]["metrics"]["val/loss"] < best.history[-1]["metrics"]["val/loss"]
    assert best.history[0]["step"] == 0


def test_a_nan_validation_ends_the_run_at_once(tmp_path):
    result = run(Scripted((5, math.nan, 1)), {"epochs": 3}, tmp_path)
    assert (result.state, len(result.history), result.reason) == ("diverged", 2, "val/loss is nan")


@pytest.fixture(params=[False, True], ids=["decided on the host", "decided on the device"])
def either_path(request, monkeypatch):
    """The two paths of a GPU. There the fused kernel skips a bad update by itself, as the CPU's can too."""
    start = update.Updater.__init__

    def init(self, *arguments):
        start(self, *arguments)
        self.decides_on_device = request.param

    monkeypatch.setattr(update.Updater, "__init__", init)
    monkeypatch.setattr(update.Ranks, "on_host", False)
    return request.param


@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_non_finite_update_is_skipped_and_counted(tmp_path, either_path, optimizer):
    weights, result = last_weights(
        Scripted(factors=((1, math.inf),)), {"epochs": 4, "optimizer": optimizer}, tmp_path / "a"
    )
    clean = last_weights(Scripted(), {"epochs": 3, "optimizer": optimizer}, tmp_path / "b")[0]
    assert series(result, "train/skipped_updates") == [1, 1, 1, 1]
    assert_same(weights["weight"], clean["weight"])


def test_a_run_whose_updates_are_all_skipped_diverges(tmp_path):
    result = run(Scripted(factors=tuple((step, math.nan) for step in range(99))), {"epochs": 50}, tmp_path)
    assert (result.state, len(result.history)) == ("diverged", 3)


def test_the_device_is_read_once_a_window_and_never_at_a_step(tmp_path, either_path, monkeypatch):
    reads = []
    for name in ("item", "tolist", "__bool__", "__float__", "cpu"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda self, original=original: reads.append(1) or original(self))
    counts = []
    for steps in (10, 40):
        reads.clear()
        run(
            Small(kind="masked"),
            {"steps": steps, "val_steps": 99, "clip": 1.0, "accumulation": 2},
            tmp_path / str(steps),
        )
        counts.append(len(reads))
    assert counts[1] - counts[0] == (0 if either_path else 30)


@pytest.mark.parametrize("factor", [1000.0, math.nan])
def test_a_blow_up_returns_to_the_last_good_weights(tmp_path, factor):
    settings = {"optimizer": "sgd", "momentum": 0.0, "lr": 0.01, "rollback": 3}
    weights, result = last_weights(Scripted(factors=((3, factor),)), settings | {"epochs": 5}, tmp_path / "a")
    assert series(result, "train/rollbacks") == [0, 0, 1, 1, 1]
    assert_same(weights["weight"], last_weights(Scripted(), settings | {"epochs": 4}, tmp_path / "b")[0]["weight"])


def test_a_run_that_always_blows_up_still_ends_at_its_limit(tmp_path):
    result = run(
        Scripted(factors=tuple((step, math.nan) for step in range(99))), {"epochs": 7, "rollback": 3}, tmp_path
    )
    assert (result.state, series(result, "train/rollbacks")) == ("diverged", [1, 2, 3, 4, 5, 6, 7])


def test_extra_sets_are_scored_at_their_own_interval_with_their_figures(tmp_path):
    class Extra(Small):
        def data(self):
            return Rows(
                TensorDataset(*rows(37)), val={"near": TensorDataset(*rows(9, 1)), "far": TensorDataset(*rows(5, 2))}
            )

        def report(self, model, data):
            return {"sizes": {name: len(part) for name, part in data.items()}}

    history = run(Extra(), {"epochs": 5, "extra_val_every": 2, "extra_val_figures": True}, tmp_path).history
    assert [report["metrics"].get("far/rows") for report in history] == [None, 5, None, 5, 5]
    assert all(report["metrics"]["near/loss"] == report["metrics"]["val/loss"] for report in history)
    assert sorted(path.name for path in (tmp_path / "figures").iterdir()) == ["step-10", "step-4", "step-8"]


def test_a_run_needs_no_validation_set():
    best = fit(Small(kind="split"), {"epochs": 2}, folds={"val_fraction": 0})
    assert best.history[-1]["examples"] == 74
    assert best.score == best.metrics["train/loss"]


def test_a_loss_may_differentiate_at_validation():
    class Slope(Small):
        def loss(self, model, batch):
            x = batch[0].requires_grad_()
            return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().mean()

    losses = [report["metrics"]["val/loss"] for report in fit(Slope(), {"epochs": 3, "lr": 0.01}).history]
    assert losses[0] > losses[1] > losses[2] > 0


@pytest.mark.parametrize(
    ("settings", "dtype"),
    [
        ({"precision": "bf16"}, torch.bfloat16),
        ({"precision": "fp16"}, torch.float16),
        ({"precision": "fp16", "loss_scaling": False}, torch.float16),
        ({"precision": "fp64", "deterministic": True}, torch.float64),
    ],
)
def test_each_precision_computes_in_its_type_learns_and_leaves_no_flag_behind(settings, dtype):
    seen = set()

    class Typed(Small):
        def loss(self, model, batch):
            seen.add((model(batch[0]).dtype, torch.are_deterministic_algorithms_enabled()))
            return super().loss(model, batch)

    assert fit(Typed(size=200), {"epochs": 8, "lr": 0.03, **settings}).score < 0.6
    assert seen == {(dtype, "deterministic" in settings)}
    assert (torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()) == (torch.float32, False)


@pytest.mark.slow
def test_compile_changes_only_rounding(tmp_path):
    compiled = set()

    class Noting(Small):
        def loss(self, model, batch):
            compiled.add(torch.compiler.is_compiling())
            return super().loss(model, batch)

    settings = {"epochs": 2, "batch_size": 16, "optimizer": "sgd", "lr": 0.1}
    # The loss is traced and differentiated as ever. Building its kernels, which takes most of a minute, is left out.
    with torch.compiler.set_stance(force_backend="aot_eager"):
        weights = last_weights(Noting(size=32, kind="weighted"), settings | {"compile": True}, tmp_path / "a")[0]
    assert True in compiled
    assert_same(weights, last_weights(Small(size=32, kind="weighted"), settings, tmp_path / "b")[0], tolerance=1e-5)


@dataclass
class Bundle:
    x: torch.Tensor
    y: torch.Tensor

    def to(self, device):
        return Bundle(self.x.to(device), self.y.to(device))


class Jittered(torch.utils.data.Dataset):
    def __len__(self):
        return 37

    def __getitem__(self, index):
        x, y = rows(37)
        return {"x": x[index] + 0.1 * torch.randn(6), "y": y[index]}


@dataclass(frozen=True)
class Parcels(Task):
    def data(self):
        return Rows(Jittered(), collate=lambda items: Bundle(**torch.utils.data.default_collate(items)), noisy=True)

    def model(self, state):
        return Net(dropout=0.2)

    def loss(self, model, batch):
        return F.cross_entropy(model(batch.x), batch.y)


def test_loader_workers_give_the_same_run_also_with_random_rows_and_own_batches(tmp_path):
    alone, helped = (
        last_weights(Parcels(), {"epochs": 2, "batch_size": 8, "loader_workers": n}, tmp_path / str(n))[0]
        for n in (0, 2)
    )
    assert_same(helped, alone)


def test_batch_norm_never_gets_a_last_batch_of_one_row(tmp_path):
    result = run(Small(size=33, norm=True), {"epochs": 2, "batch_size": 16}, tmp_path)
    assert [(report["step"], report["examples"]) for report in result.history] == [(2, 33), (4, 66)]


def test_a_streams_validation_rows_are_the_same_for_every_trial():
    losses = set()

    class Blind(Small):
        def loss(self, model, batch):
            return super().loss(model, batch) if model.training else batch[0].double().mean()

    for seed, batch_size in ((0, 8), (1, 50)):
        losses.add(
            round(fit(Blind(kind="stream", val_size=100), {"epochs": 1, "batch_size": batch_size}, seed=seed).score, 12)
        )
    assert len(losses) == 1


def test_diagnostics_describe_each_parameter(tmp_path):
    weights, result = last_weights(Small(), {"epochs": 1, "diagnostics": "histograms"}, tmp_path)
    metrics = result.history[0]["metrics"]
    assert metrics["weights/head.weight/max"] == weights["head.weight"].abs().max()
    assert all(
        metrics[name] > 0
        for name in (
            "gradients/head.bias/std",
            "train/grad_norm",
            "speed/step_ms",
            "speed/data_ms",
            "speed/examples_per_s",
            "speed/peak_memory_mb",
        )
    )
    assert sum(read_json(tmp_path / "histograms" / "step-2.json")["weights/head.weight"]["counts"]) == 36


def test_the_state_is_fitted_on_the_training_fold_and_rebuilds_the_model_without_data(tmp_path):
    class Scaled(Small):
        def prepare(self, train):
            return {"mean": train.tensors[0].mean(0), "rows": len(train), "names": {1: ("a", 2)}}

        def model(self, state):
            model = Net()
            model.state = state
            return model

    for fold in range(3):
        best = fit(Scaled(size=30, kind="split"), {"epochs": 1}, folds={"count": 3}, fold=fold)
        assert_same(best.state["mean"], rows(30)[0][best.data["train"].indices].mean(0))
    best.save(tmp_path / "model.safetensors")
    state = load_model(Scaled(size=0), tmp_path / "model.safetensors").state
    assert (state["rows"], state["names"]) == (20, {1: ("a", 2)})


class Vector(Small):
    def loss(self, model, batch):
        return model(batch[0])[:, 0]


class Unsplittable(Small):
    def data(self):
        return Stream(lambda count, generator: torch.ones(3, 6), val=1)


@pytest.mark.parametrize(
    ("task", "arguments", "message"),
    [
        (Small(), {"train": {"momentum": 0.5}}, "train.momentum would have no effect: it needs train.optimizer=sgd"),
        (Small(), {"train": {"plateau_factor": 0.1}}, "needs train.schedule=plateau"),
        (Small(), {"train": {"loss_scaling": False}}, "needs train.precision=fp16"),
        (Small(), {"train": {"lora_rank": 4}}, "needs train.lora"),
        (Small(), {"train": {"tf32": True}, "device": "cpu"}, "needs a GPU"),
        (Small(), {"train": {"extra_val_every": 2}}, "needs extra validation sets"),
        (Small(), {"train": {"amsgrad_epoch": 10}}, "amsgrad_epoch would have no effect"),
        (Small(), {"train": {"schedule": "cosine", "warmup_epochs": 10}}, "the warm-up takes 20 updates"),
        (Small(), {"train": {"batch_groups": "distinct"}}, "groups="),
        (Small(), {"train": {"lerning_rate": 1}}, "train.lerning_rate is not a setting"),
        (Small(), {"train": {"lr": True}}, "train.lr=True is refused"),
        (Small(), {"train": {"lr_scales": {"haed": 2}}}, "'haed' selects nothing"),
        (Small(), {"train": {"schedule": "plateau", "plateau_metric": "val/rows"}}, "needs train.plateau_mode"),
        (Small(kind="masked"), {"train": {"loss_weights": {"rar": 2}}}, "Did you mean 'rare'"),
        (Small(), {"objective": {"metric": "val/acuracy"}}, "Did you mean 'val/accuracy'"),
        (Small(), {"folds": {"count": 3}}, "the task brings its own val set"),
        (Small(kind="stream"), {"folds": {"count": 3}}, "is a stream"),
        (Small, {}, r"Give an instance: Small\(\)"),
        (Net(), {}, "The task is a Net"),
        (Small(), {"folds": 5}, "folds=5 is refused"),
        (Small(), {"train": "epochs=1"}, "Give a mapping"),
        (Small(), {"seed": None}, "seed=None is refused"),
        (Small(), {"device": "gpu"}, "device='gpu' cannot be used"),
        (Small(), {"device": "cuda:99"}, "device='cuda:99' cannot be used"),
        (Vector(), {}, r"a tensor of shape \(32,\)"),
        (Unsplittable(), {"train": {"accumulation": 2}}, "nothing in it has 32 rows"),
    ],
)
def test_what_cannot_take_effect_is_refused(task, arguments, message):
    with pytest.raises(SettingError, match=message):
        fit(task, **arguments)


@pytest.mark.parametrize("objective", ["val/accuracy", ["val/accuracy", "parameters"], [{"metric": "val/accuracy"}]])
def test_fit_takes_an_objective_in_the_forms_that_a_space_does(objective):
    best = fit(Small(), {"epochs": 3, "lr": 0.05}, objective=objective)
    assert best.score == max(series(best, "val/accuracy"))


def test_a_resume_and_a_pruning_level_use_the_state_that_was_first_fitted(tmp_path):
    states = []

    class Fickle(Small):
        def prepare(self, train):
            return {"order": len(states)}  # like a vocabulary in the order of a set

        def model(self, state):
            states.append(state["order"])
            return Net()

    run(Fickle(), {"epochs": 2}, tmp_path, pauses=[37], go_on=lambda: False)
    run(Fickle(), {"epochs": 2}, tmp_path)
    assert states == [0, 0]
    list(each_level(Fickle(), {"epochs": 1}, {"schedule": "oneshot"}))
    assert set(states[2:]) == {2}


def test_a_random_tensor_outside_the_state_dict_is_rebuilt_from_the_runs_seed_and_refused_by_the_checks(tmp_path):
    @dataclass(frozen=True)
    class Features(Small):
        def model(self, state):
            model = Net()
            model.mix = torch.randn(6, 6)
            return model

        def loss(self, model, batch):
            return super().loss(model, (batch[0] @ model.mix, batch[1]))

    result = run(Features(), {"epochs": 1}, tmp_path, seed=3)
    model = load_model(Features(), tmp_path / result.weights)
    assert Features().loss(model, rows(21, seed=1)).item() == pytest.approx(result.score)
    for start in (fit, check_task):
        with pytest.raises(SettingError, match="not saved: mix.*register_buffer"):
            start(Features())


def test_a_term_that_changes_its_kind_is_refused():
    class Shifty(Small):
        def loss(self, model, batch):
            loss = super().loss(model, batch)
            return Mean(loss * 16, 16) if len(batch[1]) == 16 else loss

    with pytest.raises(SettingError, match="a Mean stays a Mean"):
        fit(Shifty(), {"batch_size": 16})


def test_a_streams_lists_are_cut_by_row_and_what_the_rows_share_stays_whole():
    seen = set()

    class Ragged(Small):
        def data(self):
            def sample(count, generator):
                return {"x": [torch.ones(6)] * count, "y": torch.zeros(count).long(), "grid": torch.ones(64)}

            return Stream(sample, steps_per_epoch=1, val=64)

        def loss(self, model, batch):
            seen.add((len(batch["x"]), len(batch["y"]), len(batch["grid"])))
            return super().loss(model, (torch.stack(batch["x"]), batch["y"]))

        score = Task.score

    fit(Ragged(), {"epochs": 1, "batch_size": 64, "accumulation": 2})
    assert seen == {(32, 32, 64)}


def test_a_packed_sequence_moves_as_a_whole():
    packed = Placement(torch.device("meta"))({"x": nn.utils.rnn.pack_sequence([torch.ones(2)])})["x"]
    assert (packed.data.device.type, packed.batch_sizes.device.type) == ("meta", "cpu")


def test_a_sparse_embedding_trains_with_clipping():
    class Lookup(Small):
        def model(self, state):
            return nn.Embedding(3, 3, sparse=True)

        def loss(self, model, batch):
            return F.cross_entropy(model(batch[1]), batch[1])

        score = Task.score

    assert fit(Lookup(), {"optimizer": {"_target_": "torch.optim.SparseAdam"}, "lr": 0.3, "clip": 0.1}).score < 0.1


def test_an_undefined_score_before_training_is_not_a_divergence():
    class Correlated(Scripted):
        def predict(self, model, batch):
            return model.step.reshape(1)

        def score(self, predictions, targets):
            return {"pearson": float(predictions) or math.nan}

    assert fit(Correlated(), {"epochs": 2, "score_before": True}, objective={"metric": "val/pearson"}).score == 2


def test_the_short_paths_of_a_cpu_report_what_the_general_one_does(tmp_path, monkeypatch):
    task, settings = Scripted(factors=((1, math.inf),)), {"epochs": 4}
    weights, result = last_weights(task, settings, tmp_path / "short")
    CLOCK["step"] = 0
    monkeypatch.setattr(update.Ranks, "on_host", False)
    general_weights, general = last_weights(task, settings | {"loss_weights": {"loss": 1.0}}, tmp_path / "general")
    assert_same(weights["weight"], general_weights["weight"])
    for reports in zip(result.history, general.history, strict=True):
        own, other = ({k: v for k, v in one["metrics"].items() if k.startswith("train/")} for one in reports)
        assert own == pytest.approx(other, rel=1e-6, nan_ok=True)
    assert own["train/grad_norm"] > 0


def test_with_split_draws_each_worker_draws_only_its_own_rows_and_no_row_twice():
    asked = []

    class Shared(Small):
        def data(self):
            return Stream(
                lambda count, generator: asked.append(count) or self.sample(count, generator), split_draws=True
            )

    spec, fold = read_arguments(Shared(), {"batch_size": 12, "accumulation": 2}, None, None, 0, 0)
    feeds = [Feed(fold, spec.train, 0, rank, 3, 1) for rank in range(3)]
    asked.clear()
    drawn = torch.cat([batch[0] for step in (0, 1) for feed in feeds for batch in feed[step].batches])
    assert asked == [2] * 12
    assert len(drawn.unique(dim=0)) == 24
    assert_same(feeds[0][0].batches[0][0], drawn[:2])
