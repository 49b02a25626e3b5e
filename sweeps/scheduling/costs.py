"""Constraints on what a model costs. A slot measures the untrained model before its point may become a trial."""

from collections.abc import Iterable
from typing import Any

from sweeps.config.checked import Config
from sweeps.identity import digest
from sweeps.programs.task.jobs import CostsJob
from sweeps.protocol import Job, Outcome
from sweeps.redaction import redact
from sweeps.results.folder import SweepFolder, readable_record
from sweeps.results.records import Manifest
from sweeps.results.trial import Trial
from sweeps.results.verdict import settings_text
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.dispatch import Dispatcher
from sweeps.scheduling.levels import dense_level
from sweeps.scheduling.stage import Decision, StageTrial, result_of
from sweeps.scheduling.status import Status
from trainables.errors import SettingError

Values = dict[str, Any]

MOST_MISSES = 200
"""After this many measured points in a row have broken a constraint, the space counts as used up."""


class CostLimits:
    """Points that build the same model share its figures. `costs.json` keeps them, so that a resume judges alike."""

    def __init__(self, config: Config, writer: ResultsWriter, status: Status, dispatcher: Dispatcher) -> None:
        """This measures the points that the user gave, and the trials of earlier commands."""
        self.names = config.space.constrained_costs
        self.status = status
        self.is_measuring = False
        self.misses = 0
        self._config = config
        self._writer = writer
        self._dispatcher = dispatcher
        self._known: dict[str, dict[str, float]] = readable_record(writer.folder / "costs.json") or {}
        self._failed: set[str] = set()
        if self.names:
            self._check_known_points()

    def _check_known_points(self) -> None:
        config = self._config
        given = [config.baseline, *config.picks]
        is_start = config.arm and config.space.keys  # nobody chose that point, so it is passed over like any other
        chosen = config.picks if is_start else given
        earlier = [trial.values for trial in self._writer.trials.values() if config.admits(trial.values)]
        for values in filter(self.needs_measuring, (*given, *earlier)):
            job = self.job(values)
            outcome = self._dispatcher.attempt(job)
            if values in chosen:
                result_of(job.label, outcome)
            self.record(values, outcome)
        self.misses = 0
        if too_costly := [values for values in chosen if not self.allows(values)]:
            values = too_costly[0]
            whose = "The space's own values, which are trial 0," if values == config.baseline else "The values of also"
            problem = f"{whose} break {self._excess(values)}."
            raise SettingError(problem, "constraints", "Give them a model that fits.")

    def nothing_fits(self) -> SettingError:
        """The error for a search that has found no point within the limits, which the baseline then breaks too."""
        baseline = self._config.baseline
        why = f"breaks {self._excess(baseline)}" if self._key(baseline) in self._known else "cannot be measured"
        problem = f"No point was found that fits the constraints. The model at {settings_text(redact(baseline))} {why}."
        return SettingError(problem, "constraints", "Loosen them, or let the ranges hold a smaller model.")

    def _excess(self, values: Values) -> str:
        figures = ", ".join(f"{name} {figure:,.10g}" for name, figure in self._known[self._key(values)].items())
        return f"the constraint {self._broken(values)!r}, with {figures}"

    def needs_measuring(self, values: Values) -> bool:
        return (key := self._key(values)) not in self._known and key not in self._failed

    def allows(self, values: Values) -> bool:
        """True also for a point that has yet to be measured."""
        return not self.names or (self._key(values) not in self._failed and self._broken(values) is None)

    def job(self, values: Values) -> Job:
        settings = self._config.settings
        return CostsJob(
            label="measuring the model",
            setup=self._dispatcher.setup(self._config.recipe(values)),
            seed=settings.seed,
            costs=tuple(self.names),
            timed_rows=settings.deploy.batch_size,
        )

    def record(self, values: Values, outcome: Outcome) -> None:
        if outcome.failure:
            if not self._failed:
                self.status.note(
                    "Points whose model cannot be measured are passed over, the first being "
                    f"{settings_text(redact(values))}: {outcome.failure.message}"
                )
            self._failed.add(self._key(values))
        else:
            self._known[self._key(values)] = outcome.result["metrics"]
            (self._writer.folder / "costs.json").write_json(self._known)
        self.misses = 0 if self.allows(values) else self.misses + 1

    def _broken(self, values: Values) -> str | None:
        return self._config.space.violated(values, self._known.get(self._key(values)))

    def _key(self, values: Values) -> str:
        return _model_key(self._config, self._writer.manifest, values)


def _model_key(config: Config, manifest: Manifest, values: Values) -> str:
    """The key of a point's figures in `costs.json`."""
    names = config.space.constrained_costs
    recipe = config.recipe(values)
    model = dense_level(config, manifest, recipe).identity, recipe.train.get("precision")
    return digest([model, names, "latency_ms" in names and config.settings.deploy.batch_size])


def over_cost_limits(
    config: Config, folder: SweepFolder, manifest: Manifest, trials: Iterable[Trial]
) -> frozenset[int]:
    """The numbers of a sweep's trials whose measured models break a constraint, as after one was tightened."""
    if not config.space.constrained_costs:
        return frozenset()
    known = readable_record(folder / "costs.json") or {}
    return frozenset(
        trial.number
        for trial in trials
        if config.admits(trial.values)
        and config.space.violated(trial.values, known.get(_model_key(config, manifest, trial.values)))
    )


class Measurement(StageTrial):
    """Tune runs it like a trial, since it needs a slot. It leaves no record."""

    is_shown = False

    def __init__(self, limits: CostLimits, values: Values, is_picked: bool) -> None:
        super().__init__(limits.status, "measurement", {"stage": "measure"})
        self.limits = limits
        self.values = values
        self._is_picked = is_picked
        limits.is_measuring = True

    def next_job(self) -> Job:
        return self.limits.job(self.values)

    def on_end(self, outcome: Outcome) -> Decision:
        self.limits.is_measuring = False
        self.limits.record(self.values, outcome)
        if self._is_picked and not self.limits.allows(self.values):
            self.status.note(f"also is passed over at {settings_text(redact(self.values))}, which costs too much.")
        return "STOP"
