"""The training loop."""

import contextlib
import dataclasses
import json
import math
import time
from typing import Any

import torch

from trainables.data.parts import Fold
from trainables.seeds import Purpose, derive
from trainables.storage import Location
from trainables.task import Progress, overrides
from trainables.training import diagnostics
from trainables.training.checkpoints import Checkpoints
from trainables.training.energy import EnergyMeter, find_counters
from trainables.training.history import Report
from trainables.training.loop_state import LoopState
from trainables.training.metric_totals import MetricTotals
from trainables.training.optimizers import set_rates, switch_to_amsgrad
from trainables.training.precision import explained_errors, torch_flags
from trainables.training.ranks import Ranks
from trainables.training.rollback import Rollback
from trainables.training.setup import Setup, set_up
from trainables.training.spec import Callbacks, Pruner, RunResult, RunSpec
from trainables.training.update import Updater
from trainables.training.validation import Validator

WINDOW = 50
"""Updates between two looks at the device: for skipped updates, the clock and the energy counters."""

Ending = tuple[Any, str]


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
        if latest:
            spec = dataclasses.replace(spec, train=spec.train.model_copy(update=latest["rules"]))
        setup = set_up(spec, fold, ranks, pruner, json.loads(latest["state"]) if latest else None)
        loop = _Loop(setup, fold, checkpoints, ranks, callbacks, latest)
        del latest  # it is as large as the model and its optimiser
        loop.checks_export = checks_export
        with explained_errors(setup.model, spec.train):
            return loop.run()


class _Loop:
    def __init__(
        self, setup: Setup, fold: Fold, checkpoints: Checkpoints, ranks: Ranks, callbacks: Callbacks, latest: Any
    ) -> None:
        self.setup, self.fold, self.checkpoints, self.ranks, self.callbacks = setup, fold, checkpoints, ranks, callbacks
        self.spec = spec = setup.spec
        self.settings = settings = spec.train
        self.metric_totals = MetricTotals(ranks)
        penalty = setup.pruner.penalty if setup.pruner else None
        self.updater = Updater(
            spec.task, setup.model, setup.optimizer, settings, ranks, setup.masks, self.metric_totals, penalty
        )
        self.rollback = Rollback(settings.rollback, setup.adapted, setup.optimizer) if settings.rollback else None
        self.loop_state = LoopState(setup, self.metric_totals, self.updater.scaler, self.rollback)
        if latest:
            self.loop_state.restore(latest, checkpoints.folder)
        self.at, self.selection = self.loop_state.at, self.loop_state.selection
        self.validator = Validator(setup, fold, self.at, self.metric_totals, ranks, callbacks)
        self.per_epoch = setup.feed.steps_per_epoch
        self.last = setup.schedule.total if spec.last_step is None else min(spec.last_step, setup.schedule.total)
        if spec.refit:
            self.last = min(self.last, round(spec.refit.epochs * self.per_epoch))
        self.energy = EnergyMeter(ranks, find_counters(ranks.device))
        self.gauge = diagnostics.MemoryGauge(ranks.device)
        self.clock = time.perf_counter()
        self.timing = diagnostics.Timing()
        self.checks_export = False
        self.saved_reports = len(self.at.history)

    def run(self) -> RunResult:
        ending = None
        if self.at.history and self.ranks.leads:
            self.callbacks.report(self.at.history)
        if not self.at.history:
            self._keep_snapshot()
            if self.settings.score_before or self.last == 0:
                ending = self._validate(None)
        feed, warmup = self.setup.feed, self.setup.schedule.warmup
        pauses = sorted(step for step in map(feed.step_at, self.callbacks.pauses) if warmup <= step < self.last)
        interval = self.settings.val_steps or self.per_epoch
        with contextlib.closing(feed.shares(self.at.step, self.last, self.ranks)) as shares:  # type: ignore[type-var]
            while ending is None:
                if pauses and pauses[0] <= self.at.step:
                    pauses = [step for step in pauses if step > self.at.step]
                    self._save()
                    if not self.ranks.agree(self.ranks.leads and self.callbacks.go_on()):
                        return self._result("paused", "paused by the stopping rule")
                    self.clock = time.perf_counter()
                step = self.at.step
                until = min(self.last, *(step - step % size + size for size in (WINDOW, interval)), *pauses[:1])
                self._train_until(until, shares)
                ending = self._look()
                late = self.callbacks.deadline is not None and self.ranks.agree(time.time() >= self.callbacks.deadline)
                if ending or until == self.last or until % interval == 0:
                    ending = self._validate(ending)
                elif until in pauses or late:
                    self._probe()
                if late and not ending:
                    self._save()
                    return self._result("paused", "the time was up")
        result = self._result(*ending)
        if self.ranks.leads:
            self.checkpoints.write_result(result)
        self.ranks.agree(None)  # no rank may look for the result before it is written
        return result

    def _train_until(self, until: int, shares: Any) -> None:
        setup, spec, settings, at = self.setup, self.spec, self.settings, self.at
        schedule, optimizer = setup.schedule, setup.optimizer
        after_update = overrides(spec.task, "after_update")
        setup.adapted.train()
        started, first, waited = time.perf_counter(), at.step, 0.0
        for step in range(first, until):
            asked = time.perf_counter()
            share = next(shares)
            waited += time.perf_counter() - asked
            if setup.pruner:
                setup.pruner.before_update(step, schedule.total, setup.model, setup.masks)
            if spec.refit and schedule.plateau:
                self._repeat_plateau_cuts(step)
            if settings.amsgrad_epoch is not None and step >= settings.amsgrad_epoch * self.per_epoch:
                switch_to_amsgrad(optimizer)
            set_rates(optimizer, schedule.rate(step), schedule.weight_decay(step))
            self.updater.update(share, derive(spec.seed, Purpose.UPDATE, step, self.ranks.rank))
            setup.masks.apply()
            at.step = step + 1
            if after_update:
                with torch.no_grad():
                    spec.task.after_update(setup.model, Progress(at.step, schedule.total, at.step / self.per_epoch))
                setup.masks.apply()
            self._keep_snapshot()
            self.callbacks.pulse()
        self.metric_totals.read()
        examples = setup.feed.examples(until) - setup.feed.examples(first)
        self.timing.add(until - first, examples, time.perf_counter() - started, waited)

    def _repeat_plateau_cuts(self, step: int) -> None:
        assert self.spec.refit is not None
        for epoch, rate in self.spec.refit.rates:
            if step >= round(epoch * self.per_epoch):
                self.setup.schedule.set_plateau_rate(rate)

    def _keep_snapshot(self) -> None:
        if self.at.step == self.spec.snapshot_step and self.ranks.leads:
            self.checkpoints.write_weights("rewind.safetensors", self.setup.weights())
            self.setup.adapted.train()

    def _count_cost(self) -> None:
        now = time.perf_counter()
        self.at.seconds += now - self.clock
        self.clock = now
        if (joules := self.energy.spent()) is not None:
            self.at.joules = (self.at.joules or 0.0) + joules

    def _look(self) -> Ending | None:
        """Whether the run must end before its next validation."""
        self._count_cost()
        totals = self.metric_totals.totals
        # Loss scaling skips updates by design while it looks for its scale.
        tolerated = WINDOW if self.updater.scaler else min(WINDOW, max(3, self.per_epoch))
        if totals.streak >= tolerated or (self.at.step == self.last == totals.skipped):
            return "diverged", f"the gradient was not finite in {totals.streak} updates in a row"
        if self.settings.hours and self.ranks.agree(self.at.seconds >= self.settings.hours * 3600):
            return "complete", f"reached train.hours={self.settings.hours}"
        return None

    def _validate(self, ending: Ending | None) -> Ending | None:
        """A regular validation: it may pick a checkpoint, move the schedule and end the run."""
        at, settings, objective, validator = self.at, self.settings, self.spec.objective, self.validator
        at.validations += at.step > 0
        if at.step == self.last:
            ending = ending or ("complete", "trained to the end")
        watched = (objective.metric, self.setup.schedule.watched)
        extras = at.validations % settings.extra_val_every == 0 or ending is not None
        metrics = validator.measure(extras or any(key.partition("/")[0] in self.fold.extras for key in watched))
        broken = ending if ending and ending[0] == "diverged" else validator.diverged(metrics)
        if self.rollback and at.step:
            if self.rollback.check(metrics["train/loss"], broken is not None):
                self.setup.masks.apply()
                self.metric_totals.totals.streak = 0
                self.metric_totals.restart()
                metrics = validator.measure(extras) | {k: v for k, v in metrics.items() if k.startswith("train/")}
                hopeless = at.step == self.last and self.rollback.state["reference"] is None
                broken = ("diverged", "no update survived a rollback") if hopeless else validator.diverged(metrics)
                if ending and ending[0] == "diverged":
                    ending = ("complete", "trained to the end") if at.step == self.last else None
            metrics["train/rollbacks"] = self.rollback.state["count"]
        if broken is None:
            self._check_claims(metrics)
            early = self._select(metrics, ending is not None)
            if early and not extras:
                metrics |= validator.measure_extra_sets()
            ending, extras = ending or early, extras or early is not None
            if self.ranks.leads:
                validator.keep_extras(self.checkpoints, extras)
        self.metric_totals.restart()
        self._publish(metrics, self.selection.score, broken or ending)
        return broken or ending

    def _check_claims(self, metrics: dict[str, float]) -> None:
        if self.checks_export and self.at.step and self.at.validations == 1 and "val" in self.fold.sets:
            if not self.settings.diagnostics:
                self.updater.drop_gradients()  # to make room for the second model
            self.validator.check_export(metrics)

    def _select(self, metrics: dict[str, float], final: bool) -> Ending | None:
        at, setup, objective = self.at, self.setup, self.spec.objective
        if self.spec.refit:
            self.selection.step, self.selection.metrics = at.step, metrics
            best = final
        else:
            if at.step:
                setup.schedule.observe(at.step, metrics)
            settled = not setup.pruner or setup.pruner.settled(at.step, setup.schedule.total)
            best = settled and math.isfinite(metrics.get(objective.metric, math.nan))
            best = best and self.selection.observe(at.step, metrics, objective, self.settings.smoothing)
        if best:
            at.weights = f"best-{at.step}.safetensors"
            if self.ranks.leads:
                self.checkpoints.write_weights(at.weights, setup.weights())
        if at.step < setup.schedule.warmup:
            self.selection.since_best = 0
            return None
        return self.selection.ending(at.step / self.per_epoch, objective, self.settings)

    def _probe(self) -> None:
        """A validation for the stopping rule alone, between regular ones. It changes nothing in the run."""
        objective, score = self.spec.objective, self.selection.score
        metrics = self.validator.measure(objective.metric.partition("/")[0] in self.fold.extras)
        if math.isfinite(value := metrics.get(objective.metric, math.nan)):
            score = value if score is None else min(score, value, key=objective.cost)
        self._publish(metrics, score, None)

    def _publish(self, metrics: dict[str, float], score: float | None, ending: Ending | None) -> None:
        at, schedule = self.at, self.setup.schedule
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
            warm=at.step >= schedule.warmup,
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
        if self.ranks.leads and self.saved_reports < len(self.at.history):
            self.checkpoints.write_latest(self.loop_state.dump(), self.at.weights)
            self.saved_reports = len(self.at.history)

    def _result(self, state: Any, reason: str) -> RunResult:
        at, best = self.at, self.selection
        if state == "complete" and at.weights is None:
            state, reason = "stopped", f"{reason} before the masks were final"
        costs = {"seconds": at.seconds} | ({} if at.joules is None else {"joules": at.joules})
        metrics = best.metrics | diagnostics.parameter_counts(self.setup.model) | costs
        best_epoch = None if best.step is None else best.step / self.per_epoch
        return RunResult(state, reason, best.score, metrics, at.weights, best_epoch, at.history)
