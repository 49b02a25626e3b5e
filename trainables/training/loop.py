"""The training loop: updates, then a validation, which may pick a checkpoint, pause the run or end it.

`Training` makes the updates and holds all that a resume needs. The preflight drives one too. `_Loop` decides when to
validate, and what follows from each validation.
"""

import contextlib
import copy
import json
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch.optim import Optimizer

from trainables.data.parts import Fold
from trainables.errors import SettingError, is_out_of_memory, nearest
from trainables.models.state import differing, load_state, unsaved_state
from trainables.models.weights import snapshot
from trainables.seeds import Purpose, derive
from trainables.settings import Objective
from trainables.storage import Location
from trainables.task import Progress, overrides
from trainables.training import diagnostics
from trainables.training.adapting import Adapted
from trainables.training.checkpoints import Checkpoints
from trainables.training.diagnostics import EnergyMeter, find_counters
from trainables.training.evaluation import Evaluator, make_report, save_report
from trainables.training.feed import Share
from trainables.training.history import Report
from trainables.training.optimizers import load_optimizer, set_rates, switch_to_amsgrad
from trainables.training.parallel import Ranks
from trainables.training.precision import HALF, torch_flags
from trainables.training.saved_model import Claim, check_export
from trainables.training.settings import TrainSettings
from trainables.training.setup import Setup, set_up
from trainables.training.spec import Callbacks, Pruner, RunResult, RunSpec
from trainables.training.update import MetricTotals, Totals, Updater

WINDOW = 50
"""Updates between two looks at the device: for skipped updates, the clock and the energy counters."""
GOOD_FACTOR = 1.1
"""With `train.rollback`, a training loss below this many times the reference makes new good weights."""


def train(
    spec: RunSpec,
    fold: Fold,
    folder: Location,
    ranks: Ranks,
    callbacks: Callbacks,
    pruner: Pruner | None = None,
    checks_export: bool = False,
) -> RunResult:
    """Train from the folder's checkpoint, or from the start. A run that has ended just returns its result.

    With `checks_export`, the first validation is repeated on a model built from the weights. A sweep needs none of
    that, since it starts with `preflight`.
    """
    checkpoints = Checkpoints(folder)
    if result := ranks.agree(checkpoints.read_result() if ranks.leads else None):
        if ranks.leads:
            callbacks.report(result.history)
        return result
    with torch_flags(spec.train, ranks.device):
        latest = checkpoints.agree_on_latest(ranks)
        task_state = json.loads(latest["state"]) if latest else None
        training = Training(set_up(spec, fold, ranks, pruner, task_state), ranks, callbacks)
        if latest:
            training.restore(latest, folder)
        del latest  # it is as large as the model and its optimiser
        with training.explaining_errors():
            return _Loop(training, fold, checkpoints, checks_export).run()


class Ending(NamedTuple):
    """How a run ends, and why."""

    state: Literal["complete", "paused", "stopped", "diverged"]
    reason: str


TRAINED = Ending("complete", "trained to the end")


@dataclass
class Position:
    """How far a run has come. `weights` names the file of its best checkpoint."""

    step: int = 0
    validations: int = 0
    seconds: float = 0.0
    joules: float | None = None
    weights: str | None = None
    history: list[Report] = field(default_factory=list)


@dataclass
class Selection:
    """The best checkpoint so far. Smoothing only picks it: `score` is that checkpoint's raw value."""

    smoothed: float | None = None
    best_smoothed: float | None = None
    since_best: int = 0
    score: float | None = None
    step: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    def observe(self, step: int, metrics: dict[str, float], objective: Objective, smoothing: float) -> bool:
        """Take in a validation. Returns whether it is the best so far."""
        value = metrics[objective.metric]
        self.smoothed = value if self.smoothed is None else smoothing * self.smoothed + (1 - smoothing) * value
        if self.best_smoothed is not None and objective.cost(self.smoothed) >= objective.cost(self.best_smoothed):
            self.since_best += 1
            return False
        self.best_smoothed = self.smoothed
        self.since_best = 0
        self.score = value
        self.step = step
        self.metrics = metrics
        return True

    def ending(self, epoch: float, objective: Objective, settings: TrainSettings) -> Ending | None:
        """Tell whether the scores so far end the run early."""
        if self.smoothed is None:
            return None
        cost = objective.cost(self.smoothed)
        if settings.stop_at is not None and cost <= objective.cost(settings.stop_at):
            return Ending("complete", f"{objective.metric} reached train.stop_at={settings.stop_at}")
        hopeless = settings.give_up_at is not None and cost > objective.cost(settings.give_up_at)
        if hopeless and epoch >= settings.give_up_epoch:
            return Ending("stopped", f"{objective.metric} was worse than train.give_up_at={settings.give_up_at}")
        if settings.patience and self.since_best >= settings.patience:
            return Ending("complete", f"no new best in train.patience={settings.patience} validations")
        return None


class Rollback:
    """Keeps the last good weights and moments, starting with the untrained ones, for when the loss blows up.

    The step count does not go back. So the batches that follow are new, and every limit still ends the run.
    """

    def __init__(self, factor: float, adapted: Adapted, optimizer: Optimizer) -> None:
        self.factor = factor
        self.adapted = adapted
        self.optimizer = optimizer
        self.state: dict[str, Any] = {"reference": None, "count": 0}
        self._keep()

    def check(self, loss: float, broken: bool) -> bool:
        """Judge the training loss since the last validation. Returns whether the run was rolled back."""
        if broken or not math.isfinite(loss) or self._is_above(loss, self.factor):
            load_state(self.adapted.as_built(), self.state["model"])
            load_optimizer(self.optimizer, copy.deepcopy(self.state["optimizer"]))
            self.state["count"] += 1
            return True
        if not self._is_above(loss, GOOD_FACTOR):
            self.state["reference"] = loss
            self._keep()
        return False

    def _keep(self) -> None:
        self.state["model"] = snapshot(self.adapted.trained_state())
        self.state["optimizer"] = copy.deepcopy(self.optimizer.state_dict())

    def _is_above(self, loss: float, factor: float) -> bool:
        reference = self.state["reference"]
        return reference is not None and loss - reference >= (factor - 1) * abs(reference)


class Training:
    """A model in training, with all that changes as it trains. `dump` and `restore` are the content of `latest.pt`."""

    def __init__(self, setup: Setup, ranks: Ranks, callbacks: Callbacks) -> None:
        task = setup.spec.task
        settings = setup.spec.train
        self.setup = setup
        self.ranks = ranks
        self.callbacks = callbacks
        self.at = Position()
        self.selection = Selection()
        self.metric_totals = MetricTotals(ranks)
        penalty = setup.pruner.penalty if setup.pruner else None
        self.updater = Updater(
            task, setup.model, setup.optimizer, settings, ranks, setup.masks, self.metric_totals, penalty
        )
        self.evaluator = Evaluator(task, setup.model, settings, ranks, callbacks.pulse)
        self.rollback = Rollback(settings.rollback, setup.adapted, setup.optimizer) if settings.rollback else None
        self.after_update = task.after_update if overrides(task, "after_update") else None
        self.unsaved_as_built = unsaved_state(setup.model)

    def progress(self, step: int) -> Progress:
        """Return where the run stands after this many updates."""
        return Progress(step, self.setup.schedule.total, step / self.setup.feed.steps_per_epoch)

    def update(self, share: Share) -> None:
        """Make the next update. The model must be in its training modes."""
        setup = self.setup
        spec = setup.spec
        step = self.at.step
        if setup.pruner:
            setup.pruner.before_update(step, setup.schedule.total, setup.model, setup.masks)
        if spec.refit and setup.schedule.plateau:
            setup.schedule.repeat_plateau_cuts(spec.refit.rates, step)
        if spec.train.amsgrad_epoch is not None and step >= spec.train.amsgrad_epoch * setup.feed.steps_per_epoch:
            switch_to_amsgrad(setup.optimizer)
        set_rates(setup.optimizer, setup.schedule.rate(step), setup.schedule.weight_decay(step))
        self.updater.update(share, derive(spec.seed, Purpose.UPDATE, step, self.ranks.rank))
        setup.masks.apply()
        self.at.step += 1
        if self.after_update:
            with torch.no_grad():
                self.after_update(setup.model, self.progress(self.at.step))
            setup.masks.apply()
        self.callbacks.pulse()

    def dump(self) -> dict[str, Any]:
        """Return all that the run needs to go on exactly where it is."""
        setup = self.setup
        scaler = self.updater.scaler
        return {
            "loop": json.dumps([vars(self.at), vars(self.selection), vars(self.metric_totals.totals)]),
            "state": json.dumps(setup.state),
            "base": setup.adapted.base,
            "model": setup.adapted.trained_state(),
            "masks": setup.masks.kept,
            "optimizer": setup.optimizer.state_dict(),
            "schedule": setup.schedule.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
            "rollback": self.rollback.state if self.rollback else None,
        }

    def restore(self, latest: dict[str, Any], origin: object) -> None:
        """Go on from what `dump` returned."""
        setup = self.setup
        position, selection, totals = json.loads(latest["loop"])
        self.at = Position(**position)
        self.selection = Selection(**selection)
        self.metric_totals.totals = Totals(**totals)
        setup.adapted.load_trained(latest["model"], latest["base"], origin)
        setup.masks.set(latest["masks"])
        load_optimizer(setup.optimizer, latest["optimizer"])
        setup.schedule.load_state_dict(latest["schedule"])
        if self.updater.scaler:
            self.updater.scaler.load_state_dict(latest["scaler"])
        if self.rollback:
            self.rollback.state = latest["rollback"]

    @contextlib.contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Refuse by name a first batch whose types do not fit the model's at this `train.precision`."""
        try:
            yield
        except RuntimeError as error:
            if self.at.step == 0 and not is_out_of_memory(error):
                self._refuse_single_complex_tensors(error)
                self._refuse_half_inputs(error)
            raise

    def _refuse_single_complex_tensors(self, error: RuntimeError) -> None:
        """Name a tensor that `model.double()` left as it was. It is not converted here: a model may rely on that."""
        if self.setup.spec.train.precision != "fp64":
            return
        for name, value in self.setup.model.state_dict().items():
            if getattr(value, "dtype", None) == torch.complex64:
                raise SettingError(
                    f"With train.precision=fp64, {name} is still complex64: {error}.",
                    way_out="Build it with dtype=torch.get_default_dtype().to_complex(), or use fp32.",
                ) from error

    def _refuse_half_inputs(self, error: RuntimeError) -> None:
        """Point to autocast if the first batch fails without it, and passes with it."""
        if self.setup.spec.train.precision != "fp32" or self._first_batch_passes(None):
            return
        for precision, dtype in HALF.items():
            if self._first_batch_passes(dtype):
                raise SettingError(
                    f"The task mixes tensors in half precision with weights that are kept in fp32 to train: {error}.",
                    way_out=f"Leave them in fp32. To compute in half precision, set train.precision={precision}.",
                ) from error

    def _first_batch_passes(self, autocast_dtype: torch.dtype | None) -> bool:
        try:
            batch = self.updater.place(self.setup.feed[0].batches[0])
            with torch.autocast(self.ranks.device.type, autocast_dtype, enabled=autocast_dtype is not None):
                self.setup.spec.task.loss(self.setup.model, batch)
        except Exception:
            return False
        return True


class _Loop:
    """Takes a `Training` from where it stands to its end, or to a pause."""

    def __init__(self, training: Training, fold: Fold, checkpoints: Checkpoints, checks_export: bool) -> None:
        self.training = training
        self.fold = fold
        self.checkpoints = checkpoints
        self.setup = training.setup
        self.spec = training.setup.spec
        self.settings = training.setup.spec.train
        self.ranks = training.ranks
        self.callbacks = training.callbacks
        self.at = training.at
        self.selection = training.selection
        self.metric_totals = training.metric_totals
        self.per_epoch = self.setup.feed.steps_per_epoch
        self.last = self._last_step()
        self.energy = EnergyMeter(self.ranks, find_counters(self.ranks.device))
        self.gauge = diagnostics.MemoryGauge(self.ranks.device)
        self.timing = diagnostics.Timing()
        self.clock = time.perf_counter()
        self.saved_reports = len(self.at.history)
        self.export_is_unchecked = checks_export and not self.at.validations
        self.harmless: set[str] = set()  # attributes that training changes, and that a saved model can do without

    def _last_step(self) -> int:
        limits = [self.setup.schedule.total]
        if self.spec.last_step is not None:
            limits.append(self.spec.last_step)
        if self.spec.refit:
            # The levels that rewind need their weights, even if the fold was at its best before that step.
            limits.append(max(round(self.spec.refit.epochs * self.per_epoch), self.spec.snapshot_step or 0))
        return min(limits)

    def run(self) -> RunResult:
        """Train until the run ends or is paused."""
        ending = self._start()
        if ending is None:
            shares = self.setup.feed.shares(self.at.step, self.last, self.ranks)
            with contextlib.closing(shares):
                ending = self._train_and_validate(shares)
        result = self._result(ending)
        if ending.state != "paused":
            if self.ranks.leads:
                self.checkpoints.write_result(result)
            self.ranks.agree(None)  # no rank may look for the result before it is written
        return result

    def _start(self) -> Ending | None:
        """Report the history of a resumed run, or score the untrained model of a new one if that is asked for."""
        if self.at.history:
            if self.ranks.leads:
                self.callbacks.report(self.at.history)
            return None
        self._keep_snapshot()
        if self.settings.score_before or self.last == 0:
            return self._validate(None)
        return None

    def _train_and_validate(self, shares: Iterator[Share]) -> Ending:
        """Train from stop to stop. A stop is the end of a window, a validation or a pause point."""
        warmup = self.setup.schedule.warmup
        asked = map(self.setup.feed.step_at, self.callbacks.pauses)
        pauses = sorted(step for step in asked if warmup <= step < self.last)
        interval = self.settings.val_steps or self.per_epoch
        deadline = self.callbacks.deadline
        while True:
            step = self.at.step
            if pauses and pauses[0] <= step:
                pauses = [later for later in pauses if later > step]
                self._save()
                if not self.ranks.agree(self.ranks.leads and self.callbacks.go_on()):
                    return Ending("paused", "paused by the stopping rule")
                self.clock = time.perf_counter()
            multiples = [step - step % size + size for size in (WINDOW, interval)]
            until = min(self.last, *multiples, *pauses[:1])
            self._train_until(until, shares)
            ending = self._look()
            is_late = deadline is not None and self.ranks.agree(time.time() >= deadline)
            if ending or until == self.last or until % interval == 0:
                ending = self._validate(ending)
            elif until in pauses or is_late:
                self._probe()
            if ending:
                return ending
            if is_late:
                self._save()
                return Ending("paused", "the time was up")

    def _train_until(self, until: int, shares: Iterator[Share]) -> None:
        """Make the updates up to this step, and time them."""
        self.setup.adapted.train()
        first = self.at.step
        started = time.perf_counter()
        waited = 0.0
        for _ in range(first, until):
            asked = time.perf_counter()
            share = next(shares)
            waited += time.perf_counter() - asked
            self.training.update(share)
            self._keep_snapshot()
        self.metric_totals.read()
        examples = self.setup.feed.examples(until) - self.setup.feed.examples(first)
        self.timing.add(until - first, examples, time.perf_counter() - started, waited)

    def _keep_snapshot(self) -> None:
        """Save the weights that a pruning level will rewind to, if this is their step."""
        if self.at.step == self.spec.snapshot_step and self.ranks.leads:
            self.checkpoints.write_weights("rewind.safetensors", self.setup.weights())
            self.setup.adapted.train()

    def _count_cost(self) -> None:
        """Add the time and energy since the last call to the run's."""
        now = time.perf_counter()
        self.at.seconds += now - self.clock
        self.clock = now
        if (joules := self.energy.spent()) is not None:
            self.at.joules = (self.at.joules or 0.0) + joules

    def _look(self) -> Ending | None:
        """Tell whether the run must end before its next validation."""
        self._count_cost()
        totals = self.metric_totals.totals
        # Loss scaling skips updates by design while it looks for its scale.
        tolerated = WINDOW if self.training.updater.scaler else min(WINDOW, max(3, self.per_epoch))
        if totals.streak >= tolerated or (self.at.step == self.last == totals.skipped):
            return Ending("diverged", f"the gradient was not finite in {totals.streak} updates in a row")
        if self.settings.hours and self.ranks.agree(self.at.seconds >= self.settings.hours * 3600):
            return Ending("complete", f"reached train.hours={self.settings.hours}")
        return None

    def _validate(self, ending: Ending | None) -> Ending | None:
        """Make a regular validation, which may pick a checkpoint, move the schedule and end the run."""
        at = self.at
        at.validations += at.step > 0
        if at.step == self.last:
            ending = ending or TRAINED
        extras_are_due = at.validations % self.settings.extra_val_every == 0 or ending is not None
        watches_extras = any(map(self._is_extra, (self.spec.objective.metric, self.setup.schedule.watched)))
        metrics = self._measure(extras_are_due or watches_extras)
        if not _has_diverged(ending):
            ending = self._divergence(metrics) or ending
        if self.training.rollback and at.step:
            metrics, ending = self._roll_back_if_needed(self.training.rollback, metrics, ending, extras_are_due)
        if not _has_diverged(ending):
            self._select(metrics, final=ending is not None)
            early = self._early_ending()
            if early and not extras_are_due:
                metrics |= self._measure_extra_sets()
            ending = ending or early
            if self.ranks.leads:
                self._keep_asked_files(with_figures=extras_are_due or early is not None)
        self.metric_totals.restart()
        self._publish(metrics, self.selection.score, ending)
        return ending

    def _is_extra(self, metric: str) -> bool:
        return metric.partition("/")[0] in self.fold.extras

    def _measure(self, with_extras: bool) -> dict[str, float]:
        """Return the training metrics since the last validation, those of `val` and, if asked, of the extra sets."""
        self.ranks.share_buffers(self.setup.model)
        last_update = max(0, self.at.step - 1)
        metrics = self.metric_totals.metrics(self.settings.loss_weights)
        metrics["train/lr"] = self.setup.schedule.rate(last_update)
        if self.settings.weight_decay_end is not None:
            metrics["train/weight_decay"] = self.setup.schedule.weight_decay(last_update)
        if "val" in self.fold.sets:
            metrics |= self.training.evaluator.metrics("val", self.fold.sets["val"])
        if with_extras:
            metrics |= self._measure_extra_sets()
        return with_val_alias(metrics, self.fold)

    def _measure_extra_sets(self) -> dict[str, float]:
        metrics: dict[str, float] = {}
        for name in self.fold.extras:
            metrics |= self.training.evaluator.metrics(name, self.fold.sets[name])
        return metrics

    def _divergence(self, metrics: dict[str, float]) -> Ending | None:
        """Tell whether these metrics show that the run has diverged."""
        objective = self.spec.objective.metric
        # Before training, a correlation with constant predictions is undefined, and no sign of divergence.
        watched = ("val/loss", objective) if self.at.step else ("val/loss",)
        for name in watched:
            if not math.isfinite(metrics.get(name, 0)):
                return Ending("diverged", f"{name} is {metrics[name]}")
        if objective not in metrics and not self.spec.refit and self.at.step:
            raise SettingError(f"objective.metric={objective} is not reported. {nearest(objective, metrics)}")
        return None

    def _roll_back_if_needed(
        self, rollback: Rollback, metrics: dict[str, float], ending: Ending | None, with_extras: bool
    ) -> tuple[dict[str, float], Ending | None]:
        """Return to the last good weights if the loss has blown up. Returns the metrics and ending that then hold."""
        if rollback.check(metrics["train/loss"], _has_diverged(ending)):
            self.setup.masks.apply()
            self.metric_totals.totals.streak = 0
            self.metric_totals.restart()
            of_updates = {name: value for name, value in metrics.items() if name.startswith("train/")}
            metrics = self._measure(with_extras) | of_updates
            is_last = self.at.step == self.last
            if _has_diverged(ending):
                ending = TRAINED if is_last else None
            if is_last and rollback.state["reference"] is None:
                ending = Ending("diverged", "no update survived a rollback")
            else:
                ending = self._divergence(metrics) or ending
        return metrics | {"train/rollbacks": rollback.state["count"]}, ending

    def _select(self, metrics: dict[str, float], final: bool) -> None:
        """Show a validation to the schedule and the selection, and save the weights if they are the best."""
        step = self.at.step
        setup = self.setup
        objective = self.spec.objective
        if self.spec.refit:
            self.selection.step = step
            self.selection.metrics = metrics
            is_best = final
        else:
            if step:
                setup.schedule.observe(step, metrics)
            is_settled = not setup.pruner or setup.pruner.settled(step, setup.schedule.total)
            is_candidate = is_settled and math.isfinite(metrics.get(objective.metric, math.nan))
            is_best = is_candidate and self.selection.observe(step, metrics, objective, self.settings.smoothing)
        if step < setup.schedule.warmup:
            self.selection.since_best = 0
        if not is_best:
            return
        if step and "val" in self.fold.sets:
            self._check_saved_model(metrics)
        self.at.weights = f"best-{step}.safetensors"
        if self.ranks.leads:
            self.checkpoints.write_weights(self.at.weights, setup.weights())

    def _check_saved_model(self, metrics: dict[str, float]) -> None:
        """Refuse a checkpoint that would miss its score. That is tried whenever a further unsaved value has changed."""
        unsaved = unsaved_state(self.setup.model)
        changed = set(differing(self.training.unsaved_as_built, unsaved))
        if not self.ranks.agree(self.export_is_unchecked or not changed <= self.harmless):
            return
        if not self.settings.diagnostics:
            self.training.updater.drop_gradients()  # to make room for the second model
        claim = Claim(self.fold.sets["val"], metrics, unsaved)
        check_export(self.spec, self.setup.weights(), claim, self.ranks, self.callbacks.pulse)
        self.export_is_unchecked = False
        self.harmless |= changed

    def _early_ending(self) -> Ending | None:
        if self.at.step < self.setup.schedule.warmup:
            return None
        return self.selection.ending(self.at.step / self.per_epoch, self.spec.objective, self.settings)

    def _keep_asked_files(self, with_figures: bool) -> None:
        """Write the weights, histograms and figures that the settings ask for."""
        settings = self.settings
        folder = self.checkpoints.folder
        name = f"step-{self.at.step}"
        if settings.keep_every and self.at.validations % settings.keep_every == 0:
            self.checkpoints.write_weights(f"{name}.safetensors", self.setup.weights())
        if settings.diagnostics == "histograms":
            (folder / "histograms" / f"{name}.json").write_json(diagnostics.histograms(self.setup.model))
        if settings.extra_val_figures and with_figures and not self.spec.refit:
            save_report(make_report(self.training.evaluator, self.fold, with_test=False), folder / "figures" / name)

    def _probe(self) -> None:
        """Validate for the stopping rule alone, between regular validations. This changes nothing in the run."""
        objective = self.spec.objective
        score = self.selection.score
        metrics = self._measure(self._is_extra(objective.metric))
        if math.isfinite(value := metrics.get(objective.metric, math.nan)):
            score = value if score is None else min(score, value, key=objective.cost)
        self._publish(metrics, score, None)

    def _publish(self, metrics: dict[str, float], score: float | None, ending: Ending | None) -> None:
        """Add a validation to the history, save the run if that is due, and report."""
        at = self.at
        self._count_cost()
        metrics = metrics | self.timing.take() | {"speed/peak_memory_mb": self.gauge.peak_mb()}
        if self.settings.diagnostics:
            metrics |= diagnostics.statistics(self.setup.model)
        report = Report(
            step=at.step,
            epoch=at.step / self.per_epoch,
            examples=self.setup.feed.examples(at.step),
            seconds=at.seconds,
            time=time.time(),
            warm=at.step >= self.setup.schedule.warmup,
            score=score,
            metrics=metrics,
        )
        at.history.append(report)
        if self.ranks.leads:
            if ending is None and self.checkpoints.is_due(len(at.history)):
                self._save()
            elif self.selection.step == at.step:
                self.checkpoints.tidy(at.weights)
            self.callbacks.report([report])

    def _save(self) -> None:
        """Write `latest.pt`, unless it already holds the last report."""
        if self.ranks.leads and self.saved_reports < len(self.at.history):
            self.checkpoints.write_latest(self.training.dump(), self.at.weights)
            self.saved_reports = len(self.at.history)

    def _result(self, ending: Ending) -> RunResult:
        at = self.at
        best = self.selection
        if ending.state == "complete" and at.weights is None:
            ending = Ending("stopped", f"{ending.reason} before the masks were final")
        metrics = best.metrics | diagnostics.parameter_counts(self.setup.model) | {"seconds": at.seconds}
        if at.joules is not None:
            metrics["joules"] = at.joules
        best_epoch = None if best.step is None else best.step / self.per_epoch
        return RunResult(ending.state, ending.reason, best.score, metrics, at.weights, best_epoch, at.history)


def with_val_alias(metrics: dict[str, float], fold: Fold) -> dict[str, float]:
    """Repeat the validation metrics under the name that the task gave that set, if it gave one."""
    if not fold.val_alias:
        return metrics
    validated = [name for name in metrics if name.startswith("val/")]
    return metrics | {fold.val_alias + name.removeprefix("val"): metrics[name] for name in validated}


def _has_diverged(ending: Ending | None) -> bool:
    return ending is not None and ending.state == "diverged"
