"""The training loop: updates, then a validation, which may pick a checkpoint, pause the run or end it."""

import contextlib
import gc
import json
import math
import time
from collections.abc import Iterator

from trainables.data.parts import Fold
from trainables.errors import SettingError, nearest
from trainables.models.state import differing, unsaved_state
from trainables.storage import Location
from trainables.training import diagnostics
from trainables.training.checkpoints import Checkpoints
from trainables.training.diagnostics import EnergyMeter, find_counters
from trainables.training.evaluation import make_report, save_report
from trainables.training.feed import Share
from trainables.training.history import Report, Updates
from trainables.training.parallel import Ranks
from trainables.training.precision import torch_flags
from trainables.training.rollback import Rollback
from trainables.training.run import Training
from trainables.training.saved_model import Claim, check_export, check_file_on_leader
from trainables.training.selection import TRAINED, Ending
from trainables.training.setup import is_sharded_run, set_up
from trainables.training.spec import Callbacks, Pruner, RunResult, RunSpec

WINDOW = 50
"""Updates between two looks at the device: for skipped updates, the clock and the energy counters."""
MOST_POINTS = 200
"""Of a run's training curve, unless `train.log_every` is set."""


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
    checkpoints = Checkpoints(folder, ranks if is_sharded_run(spec.train, ranks) else None)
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
            result = _Loop(training, fold, checkpoints, checks_export).run()
    if spec.train.shard or spec.train.recompute:
        del training
        gc.collect()  # their hooks make reference cycles, which would keep the model in memory for the next job
    return result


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
        self.writes = self.ranks.leads or self.setup.parallel.is_sharded  # weights and checkpoints need all shards
        self.callbacks = training.callbacks
        self.at = training.at
        self.selection = training.selection
        self.metric_totals = training.metric_totals
        self.per_epoch = self.setup.feed.steps_per_epoch
        self.interval = self.settings.val_steps or self.per_epoch
        self.last = self._last_step()
        self.log_every = self.settings.log_every or self._usual_log_interval()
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

    def _usual_log_interval(self) -> int | None:
        """Return the updates between two points of the training curve, or None if validations are about as close."""
        updates = WINDOW * math.ceil(self.setup.schedule.total / (WINDOW * MOST_POINTS))
        return updates if 2 * updates <= self.interval else None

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
        deadline = self.callbacks.deadline
        while True:
            step = self.at.step
            if pauses and pauses[0] <= step:
                pauses = [later for later in pauses if later > step]
                self._save()
                if not self.ranks.agree(self.ranks.leads and self.callbacks.go_on()):
                    return Ending("paused", "paused by the stopping rule")
                self.clock = time.perf_counter()
            multiples = [step - step % size + size for size in (WINDOW, self.interval, self.log_every) if size]
            until = min(self.last, *multiples, *pauses[:1])
            self._train_until(until, shares)
            if self.log_every and until % self.log_every == 0:
                self._log()
            ending = self._look()
            is_late = deadline is not None and self.ranks.agree(time.time() >= deadline)
            if ending or until == self.last or until % self.interval == 0:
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

    def _log(self) -> None:
        """Send a point of the training curve."""
        step = self.at.step
        loss = self.metric_totals.take_recent_loss(self.settings.loss_weights)
        if self.ranks.leads:
            self.callbacks.log(Updates(step=step, time=time.time(), loss=loss, lr=self.setup.schedule.rate(step - 1)))

    def _keep_snapshot(self) -> None:
        """Save the weights that a pruning level will rewind to, if this is their step."""
        if self.at.step == self.spec.snapshot_step and self.writes:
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
                metrics |= self._score(self.fold.extras)
            ending = ending or early
            if self.writes:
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
        names = ["val"] if "val" in self.fold.sets else []
        metrics |= self._score(names + self.fold.extras if with_extras else names)
        return with_val_alias(metrics, self.fold)

    def _score(self, names: list[str]) -> dict[str, float]:
        """Return the metrics of these held-out sets."""
        metrics: dict[str, float] = {}
        with self.training.averaged():
            for name in names:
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
        self.at.weights = f"best-{step}.safetensors"
        with self.training.averaged():
            if self.writes:
                self.checkpoints.write_weights(self.at.weights, setup.weights())
            if step and "val" in self.fold.sets:
                self._check_saved_model(metrics)

    def _check_saved_model(self, metrics: dict[str, float]) -> None:
        """Refuse a checkpoint that would miss its score. That is tried whenever a further unsaved value has changed."""
        unsaved = unsaved_state(self.setup.model)
        changed = set(differing(self.training.unsaved_as_built, unsaved))
        if not self.ranks.agree(self.export_is_unchecked or not changed <= self.harmless):
            return
        if not self.settings.diagnostics:
            self.training.updater.drop_gradients()  # to make room for the second model
        claim = Claim(self.fold.sets["val"], metrics, unsaved)
        if self.setup.parallel.is_sharded:
            file = self.checkpoints.folder / str(self.at.weights)
            check_file_on_leader(self.spec, file, claim, self.ranks, self.callbacks.pulse)
        else:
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
            with self.training.averaged():
                self.checkpoints.write_weights(f"{name}.safetensors", self.setup.weights())
        if settings.diagnostics == "histograms":
            (folder / "histograms" / f"{name}.json").write_json(diagnostics.histograms(self.setup.model))
        if settings.extra_val_figures and with_figures and not self.spec.refit:
            with self.training.averaged():
                report = make_report(self.training.evaluator, self.fold, with_test=False)
                save_report(report, folder / "figures" / name)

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
        if self.writes and ending is None and self.checkpoints.is_due(len(at.history)):
            self._save()
        elif self.ranks.leads and self.selection.step == at.step:
            self.checkpoints.tidy(at.weights)
        if self.ranks.leads:
            self.callbacks.report([report])

    def _save(self) -> None:
        """Write `latest.pt`, unless it already holds the last report."""
        if self.writes and self.saved_reports < len(self.at.history):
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
