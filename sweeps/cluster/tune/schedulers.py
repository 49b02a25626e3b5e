"""Tune's scheduler, which turns a judge's decisions into jobs for the slots.

A `Judge` decides at each rung whether a trial goes on. `StageJudge` asks the stage, and so our own stopping rules.
`TuneJudge` asks the Tune scheduler that the user names.
"""

import copy
from typing import Any, Protocol

from ray.tune import schedulers
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler

from sweeps.cluster.tune.live import LiveTrial, LiveTrials, Stateless
from sweeps.config.checked import Config
from sweeps.config.settings import instantiate
from sweeps.protocol import Event
from sweeps.scheduling.stage import Decision, Stage, StageTrial
from trainables.errors import SettingError

UNSUPPORTED = {
    schedulers.PopulationBasedTraining: "copies checkpoints between trials and changes their settings",
    schedulers.PopulationBasedTrainingReplay: "changes a trial's settings while it runs",
    schedulers.ResourceChangingScheduler: "changes a trial's resources while it runs",
    schedulers.HyperBandForBOHB: "needs BOHB's own searcher",
}
TIME_ATTRIBUTES = ("training_iteration", "time_total_s", "epoch", "step", "examples")


class Judge(Protocol):
    """Decides which trials train on. `controller` is Tune's, which its own schedulers expect."""

    def on_add(self, controller: Any, live: LiveTrial) -> None:
        """Hear of a trial that is new to Tune."""

    def on_result(self, live: LiveTrial, result: dict[str, Any]) -> None:
        """Hear of a validation."""

    def at_rung(self, controller: Any, live: LiveTrial) -> Decision:
        """Decide on a trial that has saved itself and waits."""

    def on_end(self, controller: Any, live: LiveTrial, has_result: bool) -> None:
        """Hear that Tune is ending a trial: after a result, or while it was pending or paused."""

    def choose(self, controller: Any) -> LiveTrial | None:
        """Name a paused trial that should go on, when Tune has none to start."""

    def unfinished(self) -> list[StageTrial]:
        """List the paused trials that the stage would not offer again if this judge were lost."""


class StageJudge:
    """Leaves every decision to the stage, which keeps the records itself, and promotes through Tune's searcher."""

    def on_add(self, controller: Any, live: LiveTrial) -> None:
        pass

    def on_result(self, live: LiveTrial, result: dict[str, Any]) -> None:
        pass

    def at_rung(self, controller: Any, live: LiveTrial) -> Decision:
        return live.trial.on_event(Event("rung"))

    def on_end(self, controller: Any, live: LiveTrial, has_result: bool) -> None:
        pass

    def choose(self, controller: Any) -> LiveTrial | None:
        return None

    def unfinished(self) -> list[StageTrial]:
        return []


class TuneJudge:
    """Puts the scheduler of `stopping._target_` in charge of the stoppable trials."""

    def __init__(self, trials: LiveTrials, config: Config) -> None:
        self._trials = trials
        self._scheduler = named_scheduler(config)
        self._name = config.settings.stopping.scheduler_name
        self._latest: dict[str, dict[str, Any]] = {}  # each trial's last result, by its id
        self._configs: dict[str, dict[str, Any]] = {}  # each trial's config as it was added
        self._ended: list[LiveTrial] = []  # those whose end the scheduler has yet to hear of
        # One trial always waits in the queue, as in a stock Tuner. HyperBand would otherwise halve a bracket as soon as
        # its first trial had paused.
        trials.capacity += 1

    def on_add(self, controller: Any, live: LiveTrial) -> None:
        if live.trial.stoppable:
            self._configs[live.id] = copy.deepcopy(live.tune_trial.config)
            self._scheduler.on_trial_add(controller, live.tune_trial)

    def on_result(self, live: LiveTrial, result: dict[str, Any]) -> None:
        self._latest[live.id] = {key: value for key, value in result.items() if key != "event"} | live.counters

    def at_rung(self, controller: Any, live: LiveTrial) -> Decision:
        latest = self._latest[live.id]
        metric = self._scheduler.metric
        if metric and metric not in latest:
            raise SettingError(f"stopping.metric={metric} is not reported. Leave it out to use the objective.")
        decision: Any = self._scheduler.on_trial_result(controller, live.tune_trial, latest)
        if decision not in ("CONTINUE", "PAUSE", "STOP") or self._was_changed(live):
            raise _unsupported(self._name, "changes a trial's settings or state by itself")
        if decision != "CONTINUE":
            live.trial.on_halt(decision)
        return decision

    def on_end(self, controller: Any, live: LiveTrial, has_result: bool) -> None:
        if self._trials.is_open(live):  # the scheduler stopped it in passing, as HyperBand does with a round's losers
            self._trials.dismiss(live)
            self._trials.remove(live)
            self._trials.stage_is_idle = False
            live.trial.on_halt("STOP")
        if not live.trial.stoppable:
            return
        if not has_result:
            self._scheduler.on_trial_remove(controller, live.tune_trial)
            return
        self._ended.append(live)
        # HyperBand expects all of a bracket's trials to exist at once, and refills a bracket that one has left. Here
        # they are suggested one by one, so it hears of their ends only when there is nothing more to start.
        if not isinstance(self._scheduler, schedulers.HyperBandScheduler):
            self._tell_ends(controller)

    def choose(self, controller: Any) -> LiveTrial | None:
        if self._trials.stage_is_idle:
            self._tell_ends(controller)
        if not self._trials.has_free_slot:
            return None
        chosen = self._scheduler.choose_trial_to_run(controller)
        if chosen is None or chosen.status != Trial.PAUSED:
            return None
        live = self._trials.by_id[chosen.trial_id]
        if self._was_changed(live):
            raise _unsupported(self._name, "changes a trial's settings")
        return live

    def unfinished(self) -> list[StageTrial]:
        return [live.trial for live in self._trials.paused.values()]

    def _tell_ends(self, controller: Any) -> None:
        """Tell the scheduler of the trials that have completed or failed."""
        while self._ended:
            live = self._ended.pop(0)
            latest = self._latest.pop(live.id, None)
            if latest is None or live.trial.failed:
                self._scheduler.on_trial_error(controller, live.tune_trial)
            else:
                self._scheduler.on_trial_complete(controller, live.tune_trial, latest)

    def _was_changed(self, live: LiveTrial) -> bool:
        """Whether the scheduler has changed the trial's config."""
        return live.tune_trial.config != self._configs[live.id]


class StageScheduler(Stateless, FIFOScheduler):
    """Runs a stage's trials under a judge. `unfinished` ones were running when an actor died, and go first.

    It pauses and stops trials through Tune's controller, as Tune's own schedulers do.
    """

    def __init__(self, stage: Stage, live: LiveTrials, judge: Judge, unfinished: list[StageTrial]) -> None:
        super().__init__()
        self.live = live
        self._stage = stage
        self._judge = judge
        self._first = list(unfinished)
        self._to_start: list[Trial] = []

    def has_work(self) -> bool:
        """Whether the stage has any trial to run. One that is already finished needs no Tuner."""
        trial = self.next_trial()
        if trial:
            self._first.insert(0, trial)
        return trial is not None

    def next_trial(self) -> StageTrial | None:
        """Take the trial for a free slot: an unfinished one, a promoted one, or else a new one."""
        if self._first:
            return self._first.pop(0)
        return self._stage.promote() or self._stage.suggest()

    def unfinished(self) -> list[StageTrial]:
        """List the trials with which a new Tuner must begin."""
        running = [live.trial for live in self.live.running.values()]
        return self._first + running + self._judge.unfinished()

    def resume(self, trial: StageTrial) -> None:
        """Let a trial that Tune has paused go on."""
        live = self.live.paused[trial.name]
        live.trial = trial
        self.live.post_job(live)
        self._to_start.append(live.tune_trial)

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        live = self.live.by_id[trial.trial_id]
        live.tune_trial = trial
        self._to_start.append(trial)
        self._judge.on_add(tune_controller, live)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        """Pass a slot's event to its trial or to the judge, and carry out the decision."""
        live = self.live.by_id[trial.trial_id]
        event = result["event"]
        live.count(event)
        if live.trial.is_cancelled:
            self.live.cancel(live)
            self.live.stage_is_idle = False
            return self.STOP
        if event is None:
            return self.CONTINUE
        if live.is_news:
            self._judge.on_result(live, result)

        if event.kind == "rung":
            decision = self._judge.at_rung(tune_controller, live)
            if decision == "CONTINUE":
                self.live.go_on(live)
            else:
                self.live.dismiss(live)
        else:
            decision = live.trial.on_event(event)
            if event.kind == "end" and decision == "CONTINUE":
                self.live.post_job(live)
        if event.kind in ("rung", "end"):
            self.live.stage_is_idle = False

        if decision == "STOP":
            self.live.remove(live)
        elif decision == "PAUSE":
            # The run's checkpoint is already in the results folder, so Tune need not make one.
            self.live.pause(live)
            tune_controller.pause_trial(trial, should_checkpoint=False)
            return self.NOOP
        return decision

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> None:
        self._judge.on_end(tune_controller, self.live.by_id[trial.trial_id], has_result=True)

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        self._judge.on_end(tune_controller, self.live.by_id[trial.trial_id], has_result=False)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Pick the trial that gets an actor next. When no trial can ever run again, stop the paused ones."""
        # The newest gets a freed actor. Tune would give it to a trial whose own actor is still starting, discard that
        # actor and start another, again and again.
        while self._to_start:
            trial = self._to_start.pop()
            if trial.status in (Trial.PENDING, Trial.PAUSED) and trial.config["name"] in self.live.running:
                return trial
        chosen = self._judge.choose(tune_controller)
        if chosen:
            self.live.post_job(chosen)
            return chosen.tune_trial
        if self.live.stage_is_idle and not self.live.running:
            for live in list(self.live.paused.values()):
                self.live.remove(live)
                tune_controller.stop_trial(live.tune_trial)
        return None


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
