"""The Tune scheduler that `stopping._target_` names, as the search's `Stopping`."""

import copy
import math
from typing import Any

from ray.tune import schedulers
from ray.tune.experiment import Trial as TuneTrial
from ray.tune.schedulers import TrialScheduler

from sweeps.cluster.tune.live import LiveTrial, LiveTrials
from sweeps.config.checked import Config
from sweeps.config.settings import instantiate
from sweeps.results.trial import Trial
from sweeps.scheduling.progress import ProgressScale
from sweeps.scheduling.stopping import Decision
from sweeps.search.curves import ROUNDING, TrialSummary
from sweeps.search.stopping.rule import Choice, Summaries, was_cut_off_or_picked
from trainables.errors import SettingError

UNSUPPORTED = {
    schedulers.PopulationBasedTraining: "copies checkpoints between trials and changes their settings",
    schedulers.PopulationBasedTrainingReplay: "changes a trial's settings while it runs",
    schedulers.ResourceChangingScheduler: "changes a trial's resources while it runs",
    schedulers.HyperBandForBOHB: "needs BOHB's own searcher",
}
TIME_ATTRIBUTES = ("training_iteration", "time_total_s", "epoch", "step", "examples")


class NamedScheduler:
    """Answers the search's questions by asking the user's scheduler. New trials start while the budget allows.

    That scheduler keeps state, and expects to hear from Tune. The `on_` methods pass on what Tune says.
    """

    starts_given = True
    expected_share = 1.0

    def __init__(self, config: Config, scale: ProgressScale) -> None:
        self.trial_limit = config.settings.trial_limit
        self._config = config
        self._scale = scale
        self._name = config.settings.stopping.scheduler_name

    def begin(self, trials: LiveTrials) -> None:
        """Build a fresh scheduler for a new Tuner."""
        self._trials = trials
        self._scheduler = named_scheduler(self._config)
        self._controller: Any = None  # Tune's, which its schedulers expect
        self._added: dict[int, LiveTrial] = {}  # by the trial's number
        self._latest: dict[str, dict[str, Any]] = {}  # each trial's last result, by its id
        self._configs: dict[str, dict[str, Any]] = {}  # each trial's config as it was added
        self._ended: list[LiveTrial] = []  # those whose end the scheduler has yet to hear of
        # One trial always waits in the queue, as in a stock Tuner. HyperBand would otherwise halve a bracket as soon as
        # its first trial had paused.
        trials.capacity += 1

    def takes_up(self, trial: Trial, summary: TrialSummary) -> bool:
        """A new scheduler does not know whom the last one had paused, so those trials enter it again."""
        return was_cut_off_or_picked(trial, summary) or trial.state == "paused"

    def choose(self, summaries: Summaries, budget: float | None, can_start: bool) -> Choice:
        """Start a trial if one may start, and else resume the one that the scheduler names."""
        if not (can_start and self._has_room(summaries, budget)):
            self._tell_ends()  # the scheduler may stop others in turn, which frees their part of the budget
        if can_start and self._has_room(summaries, budget):
            return "new"
        chosen = self._scheduler.choose_trial_to_run(self._controller) if self._added else None
        if chosen is None or chosen.status != TuneTrial.PAUSED:
            return None
        live = self._trials.by_id[chosen.trial_id]
        if self._was_changed(live):
            raise _unsupported(self._name, "changes a trial's settings")
        return live.trial.config["trial"] if live.trial.name in self._trials.paused else None

    def pauses(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> list[float]:
        """The scheduler is asked at each of the baseline's validations, and at that spacing beyond its length.

        With folds, it judges the first alone.
        """
        if summary.protected:
            return []
        marks = (*self._scale.marks(), 1.0)
        repeated = [whole + mark for whole in range(math.ceil(summary.length)) for mark in marks]
        end = summary.length / self._scale.folds
        return [mark for mark in repeated if summary.progress + ROUNDING < mark < end - ROUNDING]

    def decide(self, summary: TrialSummary, summaries: Summaries, budget: float | None) -> Decision:
        live = self._added[summary.number]
        latest = self._latest[live.id]
        metric = self._scheduler.metric
        if metric and metric not in latest:
            raise SettingError(f"stopping.metric={metric} is not reported. Leave it out to use the objective.")
        decision: Any = self._scheduler.on_trial_result(self._controller, live.tune_trial, latest)
        if decision not in ("CONTINUE", "PAUSE", "STOP") or self._was_changed(live):
            raise _unsupported(self._name, "changes a trial's settings or state by itself")
        return decision

    def hopeless(self, summaries: Summaries, budget: float | None) -> list[int]:
        return [summary.number for summary in summaries if summary.state == "stopped"]

    def on_add(self, controller: Any, live: LiveTrial) -> None:
        """Hear of a trial that is new to Tune."""
        self._controller = controller
        if live.trial.stoppable:
            self._added[live.trial.config["trial"]] = live
            self._configs[live.id] = copy.deepcopy(live.tune_trial.config)
            self._scheduler.on_trial_add(controller, live.tune_trial)

    def on_result(self, live: LiveTrial, result: dict[str, Any]) -> None:
        """Hear of a validation."""
        self._latest[live.id] = {key: value for key, value in result.items() if key != "event"} | live.counters

    def on_end(self, live: LiveTrial, has_result: bool) -> None:
        """Hear that Tune is ending a trial: after a result, or while it was pending or paused."""
        if self._trials.is_open(live):  # the scheduler stopped it in passing, as HyperBand does with a round's losers
            self._trials.dismiss(live)
            self._trials.remove(live)
            self._trials.stage_is_idle = False
            live.trial.on_halt("STOP")
        if not live.trial.stoppable:
            return
        if not has_result:
            self._scheduler.on_trial_remove(self._controller, live.tune_trial)
            return
        self._ended.append(live)
        # HyperBand expects all of a bracket's trials to exist at once, and refills a bracket that one has left. Here
        # they are suggested one by one, so it hears of their ends only when there is nothing more to start.
        if not isinstance(self._scheduler, schedulers.HyperBandScheduler):
            self._tell_ends()

    def _has_room(self, summaries: Summaries, budget: float | None) -> bool:
        """Whether `trials` and the budget allow one more. Any running or paused trial may be taken to its end."""
        if self.trial_limit and len(summaries) >= self.trial_limit:
            return False
        held = sum(one.length if one.state in ("running", "paused") else one.progress for one in summaries)
        return budget is None or held + 1 <= budget + ROUNDING

    def _tell_ends(self) -> None:
        """Tell the scheduler of the trials that have completed or failed."""
        while self._ended:
            live = self._ended.pop(0)
            latest = self._latest.pop(live.id, None)
            if latest is None or live.trial.failed:
                self._scheduler.on_trial_error(self._controller, live.tune_trial)
            else:
                self._scheduler.on_trial_complete(self._controller, live.tune_trial, latest)

    def _was_changed(self, live: LiveTrial) -> bool:
        """Whether the scheduler has changed the trial's config."""
        return live.tune_trial.config != self._configs[live.id]


def named_scheduler(config: Config) -> TrialScheduler:
    """Build the scheduler of `stopping._target_`. Unless it is given a metric and a mode, it gets the objective's."""
    stopping = config.settings.stopping
    objective = config.settings.objective[0]
    assert stopping.scheduler is not None
    kind = instantiate("stopping", {"_target_": stopping.scheduler["_target_"], "_partial_": True}, config.code).func
    for refused, reason in UNSUPPORTED.items():
        if isinstance(kind, type) and issubclass(kind, refused):
            raise _unsupported(stopping.scheduler_name, reason)
    scheduler = instantiate("stopping", stopping.scheduler, config.code)
    if not isinstance(scheduler, TrialScheduler):
        raise SettingError(f"stopping._target_={stopping.scheduler['_target_']} is not a Ray Tune TrialScheduler.")
    time_attr = stopping.scheduler.get("time_attr", "epoch")
    if time_attr not in TIME_ATTRIBUTES:
        raise SettingError(f"stopping.time_attr={time_attr} is not reported. Use one of {', '.join(TIME_ATTRIBUTES)}.")
    metric = stopping.scheduler.get("metric")
    mode = stopping.scheduler.get("mode")
    if metric not in (None, objective.metric) and mode is None:
        raise SettingError(f"stopping.metric={metric} is not the objective, so it needs a stopping.mode: min or max.")
    if metric in (None, objective.metric) and mode not in (None, objective.mode):
        raise SettingError(
            f"stopping.mode={mode} would keep the worst trials: the objective's mode is {objective.mode}."
        )
    scheduler.set_search_properties(None if scheduler.metric else objective.metric, None if mode else objective.mode)
    return scheduler


def _unsupported(name: str, reason: str) -> SettingError:
    """Build the error for a scheduler that does more than stop and pause trials."""
    return SettingError(
        f"stopping: {name} {reason}, and a sweep's scheduler may only stop and pause trials. "
        "ASHAScheduler, HyperBandScheduler and MedianStoppingRule work."
    )
