"""What a run checks about its own claims, and what it only warns of."""

import collections
import warnings
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset, default_collate

from tests.support import InlinePool, read_json, sweep_inline, write_space
from tests.trainables.small import Centred, Net, Small, Trailed, assert_same, last_weights, rows, run
from trainables import Mean, Rows, SettingError, fit
from trainables.checks.preflight import preflight
from trainables.fitting import read_arguments
from trainables.training.parallel import Ranks


@pytest.fixture(autouse=True)
def _no_unexpected_warning():
    warnings.filterwarnings("error", category=UserWarning, module="trainables")


def check(task, **settings):
    return preflight(*read_arguments(task, {"lr": 0.05, **settings}, None, None, 0, 0), Ranks())


@pytest.mark.parametrize("start", [check, fit])
@pytest.mark.parametrize("buffer", [False, True])
def test_a_model_whose_export_would_score_otherwise_is_refused_with_the_cause(start, buffer):
    with pytest.raises(SettingError, match=r"not saved: centre\.mean\. Keep .* in a buffer"):
        start(Centred(buffer=buffer))


def test_a_sweep_refuses_such_a_model_before_its_first_trial(tmp_path):
    space = write_space(
        tmp_path, task={"_target_": "tests.trainables.small.Centred"}, search={"train.lr": [0.003, 0.01]}
    )
    with pytest.raises(SettingError, match=r"centre\.mean"):
        sweep_inline(space, pool=(pool := InlinePool()))
    assert [job.kind for job in pool.jobs] == ["check"]


class WarmingUp(Small):
    def model(self, state):
        model = Net()
        model.gain = 1.0
        return model

    def after_update(self, model, progress):
        model.gain = min(1.0, progress.step / 6)

    def loss(self, model, batch):
        return super().loss(model, (batch[0] * model.gain, batch[1]))


def test_a_warm_up_in_a_plain_attribute_runs_unpaused_if_it_is_over_by_the_first_validation():
    assert not check(WarmingUp(), batch_size=4).resumes_exactly
    best = fit(WarmingUp(), {"epochs": 2, "batch_size": 4})
    assert WarmingUp().loss(best.model, rows(21, seed=1)).item() == pytest.approx(best.score)


@pytest.mark.parametrize("start", [check, fit])
def test_a_warm_up_that_a_checkpoint_would_lose_is_refused(start):
    with pytest.raises(SettingError, match="not saved: gain"):
        start(WarmingUp())


def test_a_score_that_is_lost_only_late_in_a_run_is_refused_at_the_first_validation_that_shows_it(tmp_path):
    class Late(WarmingUp):
        def after_update(self, model, progress):
            model.gain = 1.0 if progress.epoch < 3 else 3.0

    seen = []
    with pytest.raises(SettingError, match="when it is built from its saved weights.*not saved: gain"):
        run(Late(), {"epochs": 6, "lr": 0.02}, tmp_path, report=seen.extend)
    assert [report["epoch"] for report in seen] == [1, 2]


def test_an_attribute_that_changes_and_decides_no_score_is_left_alone(tmp_path):
    class Counting(Small):
        def after_update(self, model, progress):
            model.updates = progress.step

    settings = {"epochs": 3, "lr": 0.02}
    assert check(Counting()).resumes_exactly
    assert run(Counting(), settings, tmp_path / "a").score == run(Small(), settings, tmp_path / "b").score


class Noisy(Small):
    def loss(self, model, batch):
        noise = torch.from_numpy(np.random.default_rng().normal(size=6)).float()
        return super().loss(model, (batch[0] + noise, batch[1]))


def test_randomness_that_no_seed_reaches_is_never_refused():
    with warnings.catch_warnings(action="ignore"):
        assert check(Noisy()).steps_per_epoch == 2


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (Small(dropout=0.5, norm=True), {"schedule": "plateau", "precision": "fp16"}),
        (Small(kind="masked"), {"lora": "body", "accumulation": 2, "val_batch_size": 4}),
        (Trailed(kind="stream"), {"precision": "bf16", "freeze": "head"}),
        (Small(), {"amsgrad_epoch": 1, "rollback": 3}),
        (Small(), {"steps": 1, "val_batch_size": 1}),
    ],
)
def test_a_sound_run_passes_in_silence(task, settings):
    found = check(task, **settings)
    assert found.notes == []
    assert found.resumes_exactly


class Forgetting(torch.optim.SGD):
    count = 0

    def step(self):
        self.count += 1
        self.param_groups[0]["lr"] /= self.count
        super().step()


class Queueing(torch.optim.SGD):
    def step(self):
        self.param_groups[0].setdefault("recent", collections.deque()).append(1)
        super().step()


class Closing(torch.optim.SGD):
    def step(self):
        self.param_groups[0]["decay"] = lambda step: step
        super().step()


def own(name):
    return {"_target_": f"{__name__}:{name}"}


def test_an_optimiser_that_would_forget_its_count_does_not_resume_exactly():
    assert not check(Small(), optimizer=own("Forgetting")).resumes_exactly


def test_a_checkpoint_that_cannot_be_loaded_safely_is_no_pause_and_its_run_starts_again(tmp_path):
    settings = {"epochs": 3, "optimizer": own("Queueing")}
    assert not check(Small(), **settings).resumes_exactly
    run(Small(), settings, tmp_path / "a", pauses=[37], go_on=lambda: False)
    with pytest.warns(UserWarning, match="collections.deque.*trained again"):
        resumed = last_weights(Small(), settings, tmp_path / "a")[0]
    assert_same(resumed, last_weights(Small(), settings, tmp_path / "b")[0])


def test_an_optimiser_that_cannot_be_saved_is_refused_unless_the_run_needs_no_checkpoint():
    with pytest.raises(SettingError, match="train.optimizer.*cannot be saved"):
        check(Small(), optimizer=own("Closing"))
    assert not check(Small(), optimizer=own("Closing"), epochs=1, batch_size=8).resumes_exactly


@dataclass(frozen=True)
class Tokens(Small):
    """Rows of one to six tokens, with padding that the loss ignores."""

    counted: bool = False

    def data(self):
        tokens = torch.randint(3, (140, 6))
        labels = tokens.masked_fill(torch.arange(6) > torch.randint(6, (140, 1)), -100)
        return Rows(TensorDataset(tokens, labels), val=0.5)

    def model(self, state):
        return nn.Embedding(3, 3)

    def loss(self, model, batch):
        total = F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten(), reduction="sum")
        count = (batch[1] >= 0).sum()
        return Mean(total, count) if self.counted else total / count

    def score(self, predictions, targets):
        return {}


class Unreadable(Small):
    def data(self):
        items = [None if index % 5 == 0 else row for index, row in enumerate(zip(*rows(140), strict=True))]
        return Rows(items, val=0.5, collate=lambda found: default_collate([row for row in found if row]))


@pytest.mark.parametrize("start", [check, fit])
@pytest.mark.parametrize("task", [Tokens(), Unreadable()])
def test_a_loss_that_is_no_mean_over_rows_is_pointed_to_mean(start, task):
    with pytest.warns(UserWarning, match=r"val/loss depends on .*train.val_batch_size.*Mean\(total, count\)"):
        start(task)


def test_a_counted_loss_and_a_random_one_get_no_such_warning():
    class Masking(Small):
        def loss(self, model, batch):
            return super().loss(model, (F.dropout(batch[0]), batch[1]))

    assert check(Tokens(counted=True)).notes == check(Masking(), val_batch_size=4).notes == []


def jittered(draw):
    class Jittered(TensorDataset):
        def __getitem__(self, row):
            x, y = super().__getitem__(row)
            return x + torch.from_numpy(draw()).float(), y

    class Augmented(Small):
        def data(self):
            return Rows(Jittered(*rows(40)), val=super().data().val)

    return Augmented()


def test_a_datasets_own_generator_is_refused_where_processes_would_repeat_its_draws(tmp_path):
    generator = np.random.default_rng(0)
    task = jittered(lambda: generator.normal(size=6))
    run(task, {"epochs": 1}, tmp_path / "alone")
    with pytest.raises(SettingError, match="train.loader_workers=2 every process repeats"):
        run(task, {"epochs": 1, "loader_workers": 2}, tmp_path / "helped")


@pytest.mark.parametrize("draw", [lambda: np.random.normal(size=6), lambda: np.random.default_rng().normal(size=6)])
def test_draws_that_differ_between_processes_are_not_refused(tmp_path, draw):
    assert run(jittered(draw), {"epochs": 1, "loader_workers": 2}, tmp_path).state == "complete"


def test_methods_of_other_frameworks_point_to_script():
    class Hooked(Small):
        def configure_optimizers(self): ...

    class Delegating(Small):
        def training_step(self, model, batch):
            return super().loss(model, batch)

        def loss(self, model, batch):
            return self.training_step(model, batch)

    class Lossless(Delegating):
        loss = Small.__base__.loss

    with pytest.warns(UserWarning, match="Nothing calls Hooked.configure_optimizers.*`script:`"):
        check(Hooked())
    with pytest.raises(SettingError, match="training_step is never called.*`script:`"):
        check(Lossless())
    check(Delegating())


def test_a_quick_try_of_settings_for_a_long_run_gets_notes(tmp_path):
    warnings.simplefilter("default")
    space = write_space(tmp_path, train={"schedule": "cosine", "warmup_epochs": 3, "amsgrad_epoch": 5})
    summary = read_json(sweep_inline(space, "train.epochs=1", "trials=1", "pruning=oneshot") / "summary.json")
    assert summary["best"]["score"] > 0
    notes = " ".join(summary["notes"])
    assert "the warm-up takes 12 updates" in notes
    assert "train.amsgrad_epoch would have no effect" in notes
