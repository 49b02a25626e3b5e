"""What a validation measures, checks and keeps. The loop decides when one happens, and what follows from it."""

import math
from dataclasses import dataclass

from trainables.data.parts import Fold
from trainables.errors import SettingError, nearest
from trainables.models.state import unsaved_state
from trainables.task import Progress
from trainables.training import diagnostics
from trainables.training.checkpoints import Checkpoints
from trainables.training.evaluation import Evaluator
from trainables.training.loop_state import Position
from trainables.training.metric_totals import MetricTotals
from trainables.training.ranks import Ranks
from trainables.training.reports import make_report, save_report
from trainables.training.saved_model import Claim, check_export
from trainables.training.setup import Setup
from trainables.training.spec import Callbacks


@dataclass
class Validator:
    setup: Setup
    fold: Fold
    at: Position
    metric_totals: MetricTotals
    ranks: Ranks
    callbacks: Callbacks

    def __post_init__(self) -> None:
        self.spec, self.settings = self.setup.spec, self.setup.spec.train
        self.evaluator = Evaluator(self.spec.task, self.setup.model, self.settings, self.ranks, self.callbacks.pulse)

    def measure(self, extras: bool) -> dict[str, float]:
        """The training metrics since the last validation, those of `val` and, if asked, those of the extra sets."""
        self.ranks.share_buffers(self.setup.model)
        schedule, last_update = self.setup.schedule, max(0, self.at.step - 1)
        metrics = self.metric_totals.metrics(self.settings.loss_weights) | {"train/lr": schedule.rate(last_update)}
        if self.settings.weight_decay_end is not None:
            metrics["train/weight_decay"] = schedule.weight_decay(last_update)
        if "val" in self.fold.sets:
            metrics |= self.evaluator.metrics("val", self.fold.sets["val"])
        if extras:
            metrics |= self.measure_extra_sets()
        if alias := self.fold.val_alias:
            metrics |= {alias + key[3:]: value for key, value in metrics.items() if key.startswith("val/")}
        return metrics

    def measure_extra_sets(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name in self.fold.extras:
            metrics |= self.evaluator.metrics(name, self.fold.sets[name])
        return metrics

    def diverged(self, metrics: dict[str, float]) -> tuple[str, str] | None:
        """The run's last state and the reason, if these metrics end it."""
        name = self.spec.objective.metric
        # Before training, a correlation with constant predictions is undefined, and no sign of divergence.
        for key in ("val/loss", name) if self.at.step else ("val/loss",):
            if not math.isfinite(metrics.get(key, 0)):
                return "diverged", f"{key} is {metrics[key]}"
        if name not in metrics and not self.spec.refit and self.at.step:
            raise SettingError(f"objective.metric={name} is not reported. {nearest(name, metrics)}")
        return None

    def check_export(self, metrics: dict[str, float]) -> None:
        setup, step = self.setup, self.at.step
        progress = Progress(step, setup.schedule.total, step / setup.feed.steps_per_epoch)
        claim = Claim(self.fold.sets["val"], metrics, unsaved_state(setup.model), progress)
        check_export(self.spec, setup.weights(), claim, self.ranks, self.callbacks.pulse)

    def keep_extras(self, checkpoints: Checkpoints, figures: bool) -> None:
        """The weights, histograms and figures that the settings ask for."""
        settings, step, folder = self.settings, self.at.step, checkpoints.folder
        if settings.keep_every and self.at.validations % settings.keep_every == 0:
            checkpoints.write_weights(f"step-{step}.safetensors", self.setup.weights())
        if settings.diagnostics == "histograms":
            (folder / "histograms" / f"step-{step}.json").write_json(diagnostics.histograms(self.setup.model))
        if settings.extra_val_figures and figures and not self.spec.refit:
            save_report(make_report(self.evaluator, self.fold, with_test=False), folder / "figures" / f"step-{step}")
