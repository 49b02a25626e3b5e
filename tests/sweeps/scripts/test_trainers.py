"""A Trainer that is paused and resumed must train as it does when it is left alone."""

import contextlib
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import trainables
from tests.scripted import own_space
from tests.support import curve, read_csv, sweep_inline
from trainables.own_loop import FOLDER_VARIABLE, RESUMABLE_VARIABLE, listening

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}


@pytest.fixture
def scores_of(tmp_path, monkeypatch):
    """Runs `fit` to its end, with a pause after each of the given reports. Returns its scores."""
    monkeypatch.setenv(RESUMABLE_VARIABLE, "1")
    monkeypatch.chdir(tmp_path)

    def run(fit, metric, pauses):
        scores = []

        def hear(numbers):
            scores.append(numbers[metric])
            return len(scores) not in pauses

        monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path / f"paused {len(pauses)} times"))
        for _ in range(len(pauses) + 1):
            with listening(hear), contextlib.suppress(SystemExit):
                fit()
        return scores

    return run


def test_lightning_keeps_its_plateau_schedule_its_order_of_rows_and_a_path_over_a_pause(scores_of):
    lightning = pytest.importorskip("lightning")

    class Line(lightning.LightningModule):
        def __init__(self, data):
            super().__init__()
            self.save_hyperparameters()
            self.net = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))

        def training_step(self, x):
            return (self.net(x) - x.sum(1, keepdim=True)).square().mean()

        def validation_step(self, x):
            self.log("val_loss", self.training_step(x))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.05)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=1, threshold=0.9)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "val_loss"}}

    def fit():
        torch.manual_seed(0)
        rows = torch.randn(32, 4)
        trainer = trainables.attach(lightning.Trainer(max_epochs=7, accelerator="cpu", **QUIET))
        trainer.fit(Line(Path("data")), DataLoader(rows, 8, shuffle=True), DataLoader(rows, 32))

    alone = scores_of(fit, "val_loss", ())
    assert len(alone) == 7 and scores_of(fit, "val_loss", (2, 3)) == alone


LIGHTNING = f"""import lightning, torch, trainables
class Line(lightning.LightningModule):
    def __init__(self, lr):
        super().__init__()
        self.lr = lr
        self.weight = torch.nn.Parameter(torch.zeros(1))
    def training_step(self, x):
        return (self.weight - x).square().mean()
    def validation_step(self, x):
        self.log("loss", self.training_step(x))
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)
def main(lr, **options):
    rows = torch.utils.data.DataLoader(torch.arange(8.0))
    trainables.attach(lightning.Trainer(accelerator="cpu", **options, **{QUIET})).fit(Line(lr), rows, rows)
"""


def test_lightning_is_never_paused_if_it_validates_in_mid_epoch(tmp_path):
    pytest.importorskip("lightning")
    space = {"args": {"lr": 0.01, "max_epochs": 1, "val_check_interval": 1}, "search": {"args.lr": [0.1, 0.02, 0.001]}}
    folder = sweep_inline(
        own_space(tmp_path, LIGHTNING, function="train.main", objective="loss", resumable=True, trials=4, **space)
    )
    assert curve(folder, 0, "epoch") == [step / 8 for step in range(1, 9)]
    assert {row["reason"] for row in read_csv(folder / "trials.csv")} == {"ran to its end", "stopped by asha"}


@pytest.mark.slow
def test_lightning_on_two_devices_has_one_voice(tmp_path):
    pytest.importorskip("lightning")
    source = LIGHTNING.replace("trainables.attach", "") + "main(0.1, max_epochs=2, devices=2, strategy='ddp')\n"
    folder = sweep_inline(own_space(tmp_path, source, objective="loss", env={"GLOO_SOCKET_IFNAME": "lo"}))
    assert curve(folder, 0, "step") == [4, 8]


def test_transformers_keeps_its_patience_and_its_optimiser_over_a_pause(scores_of):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")

    class Line(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (super().forward(x) - labels).square().mean()}

    def fit():
        torch.manual_seed(0)
        rows = [{"x": x, "labels": x.sum(0, keepdim=True)} for x in torch.randn(16, 4)]
        args = transformers.TrainingArguments(
            "out", learning_rate=0.01, num_train_epochs=9, warmup_steps=5, save_only_model=True, use_cpu=True,
            eval_strategy="epoch", save_strategy="epoch", metric_for_best_model="loss", disable_tqdm=True,
            report_to="none",
        )  # fmt: skip
        patience = transformers.EarlyStoppingCallback(4, early_stopping_threshold=100)
        trainer = transformers.Trainer(Line(4, 1), args, train_dataset=rows, eval_dataset=rows, callbacks=[patience])
        trainables.attach(trainer).train()

    alone = scores_of(fit, "eval_loss", ())
    assert len(alone) == 5 and scores_of(fit, "eval_loss", (3,)) == alone
