"""Tune's scheduler: the stage's own stopping rule, or a scheduler that the user names."""

import copy
from typing import Any

from ray.tune import schedulers
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler, TrialScheduler

from sweeps.cluster.tune.live import LiveTrial, LiveTrials
from sweeps.cluster.tune.stateless import Stateless
from sweeps.config.checked import Config
from sweeps.config.targets import instantiate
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


class StageScheduler(Stateless, FIFOScheduler):
    """`unfinished` trials were running when an actor died, and go first. `waits` holds until a trial pauses or ends."""

    def __init__(self, stage: Stage, live: LiveTrials, unfinished: list[StageTrial]) -> None:
        super().__init__()
        self.stage, self.live, self.waits = stage, live, False
        self._first = list(unfinished)
        self._tune_trials: dict[str, Trial] = {}
        self._to_start: list[Trial] = []

    def has_work(self) -> bool:
        """Asked before a Tuner is built, which a stage that is already finished does not need."""
        if not self._first and (trial := self.stage.promote() or self.stage.suggest()):
            self._first.append(trial)
        return bool(self._first)

    def unfinished(self) -> list[StageTrial]:
        return self._first + [live.trial for live in self.live.running.values()]

    def promote(self) -> StageTrial | None:
        return self._first.pop(0) if self._first else self.stage.promote()

    def resume(self, trial: StageTrial) -> None:
        live = self.live.paused[trial.name]
        live.trial = trial
        self.live.post_job(live)
        self._to_start.append(self._tune_trials[live.id])

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        self._tune_trials[trial.trial_id] = trial
        self._to_start.append(trial)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        live, event = self.live.by_id[trial.trial_id], result["event"]
        live.count(event)
        if live.trial.is_cancelled:
            self.live.cancel(live)
            self.waits = False
            return self.STOP
        if event is None:
            return self.CONTINUE
        decision = self._decide(tune_controller, live, event, result)
        if event.kind == "rung" and decision == "CONTINUE":
            self.live.go_on(live)
        elif event.kind == "rung":
            self.live.dismiss(live)
        elif event.kind == "end" and decision == "CONTINUE":
            self.live.post_job(live)
        if event.kind in ("rung", "end"):
            self.waits = False
        if decision == "STOP":
            self.live.remove(live)
        elif decision == "PAUSE":
            # The run's checkpoint is already in the results folder, so Tune need not make one.
            self.live.pause(live)
            tune_controller.pause_trial(trial, should_checkpoint=False)
            return self.NOOP
        return decision

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        # The newest gets a freed actor. Tune would give it to a trial whose own actor is still starting, discard that
        # actor and start another, again and again.
        while self._to_start:
            trial = self._to_start.pop()
            if trial.status in (Trial.PENDING, Trial.PAUSED) and trial.config["name"] in self.live.running:
                return trial
        return self._when_idle(tune_controller)

    def _decide(self, tune_controller: Any, live: LiveTrial, event: Event, result: dict[str, Any]) -> Decision:
        return live.trial.on_event(event)

    def _when_idle(self, tune_controller: Any) -> Trial | None:
        """If nothing runs and the stage has nothing to give, the paused trials will never go on."""
        if self.waits and not self.live.running:
            for live in list(self.live.paused.values()):
                self.live.remove(live)
                tune_controller.stop_trial(self._tune_trials[live.id])
        return None


class NamedScheduler(StageScheduler):
    """Puts the user's scheduler in charge of the stoppable trials. It is asked where they wait, at their rungs."""

    def __init__(self, stage: Stage, live: LiveTrials, unfinished: list[StageTrial], config: Config) -> None:
        super().__init__(stage, live, unfinished)
        self._named, self._name = named_scheduler(config), config.settings.stopping.scheduler_name
        self._latest: dict[str, dict[str, Any]] = {}
        self._configs: dict[str, dict[str, Any]] = {}
        self._ended: list[Trial] = []
        # One trial always waits in the queue, as in a stock Tuner. HyperBand would otherwise halve a bracket as soon as
        # its first trial had paused.
        live.capacity += 1

    def unfinished(self) -> list[StageTrial]:
        return super().unfinished() + [live.trial for live in self.live.paused.values()]

    def on_trial_add(self, tune_controller: Any, trial: Trial) -> None:
        super().on_trial_add(tune_controller, trial)
        if self.live.by_id[trial.trial_id].trial.stoppable:
            self._configs[trial.trial_id] = copy.deepcopy(trial.config)
            self._named.on_trial_add(tune_controller, trial)

    def on_trial_complete(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> None:
        if not self._leave(trial):
            return
        self._ended.append(trial)
        # HyperBand expects all of a bracket's trials to exist at once, and refills a bracket that one has left. Here
        # they are suggested one by one, so it hears of their ends only when there is nothing more to start.
        if not isinstance(self._named, schedulers.HyperBandScheduler):
            self._tell_ends(tune_controller)

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        if self._leave(trial):
            self._named.on_trial_remove(tune_controller, trial)

    def _tell_ends(self, tune_controller: Any) -> None:
        while self._ended:
            trial = self._ended.pop(0)
            latest = self._latest.pop(trial.trial_id, None)
            if latest is None or self.live.by_id[trial.trial_id].trial.failed:
                self._named.on_trial_error(tune_controller, trial)
            else:
                self._named.on_trial_complete(tune_controller, trial, latest)

    def _leave(self, trial: Trial) -> bool:
        """Tune is ending a trial. Returns whether the user's scheduler knows it."""
        live = self.live.by_id[trial.trial_id]
        if live.trial.name in self.live.running or live.trial.name in self.live.paused:
            # The scheduler has stopped it in passing, as HyperBand does with the losers of a round.
            self.live.dismiss(live)
            self.live.remove(live)
            live.trial.on_halt("STOP")
            self.waits = False
        return live.trial.stoppable

    def _decide(self, tune_controller: Any, live: LiveTrial, event: Event, result: dict[str, Any]) -> Decision:
        if live.is_news:
            self._latest[live.id] = {key: value for key, value in result.items() if key != "event"} | live.counters
        if event.kind != "rung":
            return live.trial.on_event(event)
        trial, latest = self._tune_trials[live.id], self._latest[live.id]
        if (metric := self._named.metric) and metric not in latest:
            raise SettingError(f"stopping.metric={metric} is not reported. Leave it out to use the objective.")
        decision: Any = self._named.on_trial_result(tune_controller, trial, latest)
        if decision not in (self.CONTINUE, self.PAUSE, self.STOP) or trial.config != self._configs[live.id]:
            raise _unsupported(self._name, "changes a trial's settings or state by itself")
        if decision != self.CONTINUE:
            live.trial.on_halt(decision)
        return decision

    def _when_idle(self, tune_controller: Any) -> Trial | None:
        if self.waits:
            self._tell_ends(tune_controller)
        trial = self._named.choose_trial_to_run(tune_controller) if self.live.has_free_slot else None
        if trial is None or trial.status != Trial.PAUSED:
            return super()._when_idle(tune_controller)
        if trial.config != self._configs[trial.trial_id]:
            raise _unsupported(self._name, "changes a trial's settings")
        self.live.post_job(self.live.by_id[trial.trial_id])
        return trial


def named_scheduler(config: Config) -> TrialScheduler:
    """The scheduler of `stopping._target_`. Unless it is given a metric and a mode, it gets the objective's."""
    stopping, objective = config.settings.stopping, config.settings.objective[0]
    assert stopping.scheduler is not None
    kind = instantiate("stopping", {"_target_": stopping.scheduler["_target_"], "_partial_": True}, config.code).func
    for refused, reason in UNSUPPORTED.items():
        if isinstance(kind, type) and issubclass(kind, refused):
            raise _unsupported(stopping.scheduler_name, reason)
    scheduler = instantiate("stopping", stopping.scheduler, config.code)
    if not isinstance(scheduler, TrialScheduler):
        raise SettingError(f"stopping._target_={stopping.scheduler['_target_']} is not a Ray Tune TrialScheduler.")
    if (time_attr := stopping.scheduler.get("time_attr", "epoch")) not in TIME_ATTRIBUTES:
        raise SettingError(f"stopping.time_attr={time_attr} is not reported. Use one of {', '.join(TIME_ATTRIBUTES)}.")
    metric, mode = stopping.scheduler.get("metric"), stopping.scheduler.get("mode")
    if metric not in (None, objective.metric) and mode is None:
        raise SettingError(f"stopping.metric={metric} is not the objective, so it needs a stopping.mode: min or max.")
    if metric in (None, objective.metric) and mode not in (None, objective.mode):
        raise SettingError(
            f"stopping.mode={mode} would keep the worst trials: the objective's mode is {objective.mode}."
        )
    scheduler.set_search_properties(None if scheduler.metric else objective.metric, None if mode else objective.mode)
    return scheduler


def _unsupported(name: str, reason: str) -> SettingError:
    return SettingError(
        f"stopping: {name} {reason}, and a sweep's scheduler may only stop and pause trials. "
        "ASHAScheduler, HyperBandScheduler and MedianStoppingRule work."
    )
