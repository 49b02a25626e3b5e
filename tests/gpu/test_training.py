"""The loop on a real GPU, against the CPU and against plain PyTorch."""

import copy
import dataclasses
import math

import pytest
import torch
from torch import nn

from tests.trainables.small import Disturbed, Small, Trailed, assert_same
from trainables import Rows, fit

PRECISIONS = ["fp32", "bf16", "fp16"]


def losses(best):
    return [report["metrics"]["val/loss"] for report in best.history]


def interrupt(report):
    raise KeyboardInterrupt


def assert_resumes_exactly(task, settings, folder):
    """Returns the undisturbed run and the resumed one."""
    straight = fit(task, settings)
    with pytest.raises(KeyboardInterrupt):
        fit(task, settings, folder=folder, on_report=interrupt)
    resumed = fit(task, settings, folder=folder)
    assert losses(resumed) == losses(straight)
    return straight, resumed


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (Small(), {}),
        (Small(kind="weighted"), {"accumulation": 3, "clip": 0.1, "optimizer": "adam", "amsgrad_epoch": 1}),
        (Small(kind="masked"), {"accumulation": 2, "l1": 0.01, "rollback": 3, "diagnostics": "histograms"}),
        (Trailed(kind="stream"), {"lora": "body", "optimizer": "sgd", "schedule": "plateau"}),
        (Small(kind="unused", norm=True), {"optimizer": "sgd", "freeze": "head", "weight_decay": 0.1}),
        (Small(), {"optimizer": {"_target_": "torch.optim.RMSprop"}, "precision": "fp64"}),
        (Small(), {"loader_workers": 2}),
    ],
)
def test_the_gpu_gives_the_model_of_the_cpu(task, settings):
    expected = fit(task, {"epochs": 3, **settings}, device="cpu")
    best = fit(task, {"epochs": 3, **settings})
    assert next(best.model.parameters()).is_cuda
    assert losses(best) == pytest.approx(losses(expected), rel=1e-5)
    assert_same(best.model.cpu().state_dict(), expected.model.state_dict(), tolerance=1e-5)  # other kernels


@dataclasses.dataclass(frozen=True)
class Recorded(Small):
    """Notes the first model and each training batch."""

    notes: list = dataclasses.field(default_factory=list, repr=False)

    def loss(self, model, batch):
        if model.training:
            self.notes.append((None if self.notes else copy.deepcopy(model), batch))
        return super().loss(model, batch)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_half_precision_trains_like_the_loop_in_torchs_manual(precision, dtype):
    task = Recorded(size=320)
    best = fit(task, {"epochs": 1, "lr": 0.01, "clip": 0.5, "precision": precision})
    model = task.notes[0][0]
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0)
    scaler = torch.amp.GradScaler(enabled=precision == "fp16")
    for _, batch in task.notes:
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype):
            loss = Small().loss(model, batch)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
    assert len(task.notes) == 10
    assert_same(best.model.state_dict(), model.state_dict(), tolerance=1e-5)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_resumed_run_equals_an_undisturbed_one(tmp_path, precision, compiled):
    task = Small(size=128, dropout=0.3, norm=True)
    settings = {"epochs": 3, "precision": precision, "compile": compiled, "deterministic": True}
    if compiled:
        fit(task, settings)  # the first compiled run of a process rounds differently from all later ones
    straight, resumed = assert_resumes_exactly(task, settings, tmp_path)
    assert_same(resumed.model.state_dict(), straight.model.state_dict())


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 1e-2), ("fp16", 1e-3)])
def test_a_compiled_loss_gives_the_curve_of_an_eager_one(precision, tolerance):
    task, settings = Small(kind="weighted"), {"epochs": 3, "lr": 0.03, "precision": precision}
    eager = losses(fit(task, settings))
    assert losses(fit(task, settings | {"compile": True})) == pytest.approx(eager, rel=tolerance)
    assert eager[-1] < 0.9 * eager[0]


class Overflowing(Disturbed):
    """The gradient of one update is infinite, while its loss is not."""

    def disturb(self, loss):
        loss.register_hook(lambda gradient: gradient * math.inf)
        return loss


@pytest.mark.parametrize("step", [0, 2])
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_an_infinite_gradient_is_skipped_as_on_the_cpu(optimizer, step):
    settings = {"epochs": 1, "batch_size": 4, "optimizer": optimizer, "lr": 0.01, "weight_decay": 0.1}
    expected = fit(Overflowing(step=step), settings, device="cpu")
    best = fit(Overflowing(step=step), settings)
    assert_same(best.model.cpu().state_dict(), expected.model.state_dict(), tolerance=1e-5)
    assert losses(best) != pytest.approx(losses(fit(Small(), settings)), rel=1e-5)


@dataclasses.dataclass(frozen=True)
class Watched(Small):
    """From the third update to the sixth, any wait for the GPU is an error."""

    def after_update(self, model, progress):
        torch.cuda.set_sync_debug_mode("error" if 2 <= progress.step < 6 else "default")


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_update_does_not_wait_for_the_gpu(precision):
    try:
        best = fit(Watched(), {"epochs": 1, "batch_size": 4, "clip": 1.0, "precision": precision})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert best.history[-1]["step"] == 10


@dataclasses.dataclass(frozen=True)
class Wide(Small):
    def model(self, state):
        return nn.Sequential(nn.Linear(6, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 3))


def test_tf32_changes_the_numbers_a_little_and_only_for_its_run():
    exact, rounded = (fit(Wide(), {"epochs": 1, "tf32": allowed}).score for allowed in (False, True))
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=1e-2)
    assert fit(Wide(), {"epochs": 1}).score == exact


def test_the_peak_memory_and_the_energy_are_the_gpus():
    pytest.importorskip("pynvml")
    best = fit(Wide(size=32_000), {"epochs": 1})
    weights_mb = 2048 * 2048 * 4 / 2**20
    # It holds the weights, their gradients and two moments.
    assert 4 * weights_mb < best.history[-1]["metrics"]["speed/peak_memory_mb"] < 20 * weights_mb
    assert best.metrics["joules"] > 1


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.rnn, self.head = nn.Linear(1, 8), nn.LSTM(8, 8, 2, dropout=0.2), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.rnn(self.first(x.T[..., None]))[0][-1])


@dataclasses.dataclass(frozen=True)
class Sequences(Small):
    def model(self, state):
        return Recurrent()


def test_gradients_pass_through_a_frozen_rnn_with_dropout():
    frozen = fit(Sequences(), {"epochs": 1, "freeze": "rnn", "frozen_eval": True}).model
    expected = fit(Sequences(), {"epochs": 1, "freeze": "rnn", "frozen_eval": True}, device="cpu").model
    assert_same(frozen.cpu().state_dict(), expected.state_dict(), tolerance=1e-4)


def test_an_rnn_with_dropout_resumes_exactly(tmp_path):
    """cuDNN keeps a random state of its own for that dropout."""
    assert_resumes_exactly(Sequences(), {"epochs": 3, "deterministic": True}, tmp_path)


@dataclasses.dataclass(frozen=True)
class BuiltThere(Small):
    """Its data and its first weights are drawn on the GPU."""

    def data(self):
        x = torch.randn(64, 6, device="cuda")
        return Rows(torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long()))

    def model(self, state):
        with torch.device("cuda"):
            return super().model(state)


def test_data_and_a_model_that_are_made_on_the_gpu_follow_the_seed():
    first, again, other = (fit(BuiltThere(), {"epochs": 2}, seed=seed).score for seed in (0, 0, 1))
    assert first == again != other
