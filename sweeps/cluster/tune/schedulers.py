"""Tune's scheduler, which turns a stage's decisions into jobs for the slots."""

from typing import Any

from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler

from sweeps.cluster.tune.live import LiveTrials, Stateless
from sweeps.cluster.tune.named import NamedScheduler
from sweeps.scheduling.stage import Stage, StageTrial


class StageScheduler(Stateless, FIFOScheduler):
    """Runs a stage's trials. `unfinished` ones were running when an actor died, and go first.

    It pauses and stops trials through Tune's controller, as Tune's own schedulers do. If the stage's decisions
    come from a scheduler that the user has `named`, that one hears of Tune's events.
    """

    def __init__(
        self, stage: Stage, live: LiveTrials, named: NamedScheduler | None, unfinished: list[StageTrial]
    ) -> None:
        super().__init__()
        self.live = live
        self._stage = stage
        self.named = named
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
        # A new scheduler of the user's would not know whom the last one had paused.
        paused = [live.trial for live in self.live.paused.values()] if self.named else []
        return self._first + running + paused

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
        if self.named:
            self.named.on_add(tune_controller, live)

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        """Pass a slot's event to its trial, and carry out the decision."""
        live = self.live.by_id[trial.trial_id]
        event = result["event"]
        live.count(event)
        if live.trial.is_cancelled:
            self.live.cancel(live)
            self.live.stage_is_idle = False
            return self.STOP
        if event is None:
            return self.CONTINUE
        if self.named and live.is_news:
            self.named.on_result(live, result)

        decision = live.trial.on_event(event)
        if event.kind == "rung" and decision == "CONTINUE":
            self.live.go_on(live)
        elif event.kind == "rung":
            self.live.dismiss(live)
        elif event.kind == "end" and decision == "CONTINUE":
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
        if self.named:
            self.named.on_end(self.live.by_id[trial.trial_id], has_result=True)

    def on_trial_remove(self, tune_controller: Any, trial: Trial) -> None:
        if self.named:
            self.named.on_end(self.live.by_id[trial.trial_id], has_result=False)

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Pick the trial that gets an actor next. When no trial can ever run again, stop the paused ones."""
        # The newest gets a freed actor. Tune would give it to a trial whose own actor is still starting, discard that
        # actor and start another, again and again.
        while self._to_start:
            trial = self._to_start.pop()
            if trial.status in (Trial.PENDING, Trial.PAUSED) and trial.config["name"] in self.live.running:
                return trial
        if self.named and self.live.running:
            self.live.stage_is_idle = False  # its choice also follows Tune's own states, which change without an event
        if self.live.stage_is_idle and not self.live.running:
            for live in list(self.live.paused.values()):
                self.live.remove(live)
                tune_controller.stop_trial(live.tune_trial)
        return None
