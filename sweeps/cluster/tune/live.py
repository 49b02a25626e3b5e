"""The trials that Tune is running or has paused, and their jobs in the slots' queue."""

from dataclasses import dataclass, field
from typing import Any

from ray.tune.experiment import Trial

from sweeps.cluster.slots.slots import Slots
from sweeps.protocol import Event, Job
from sweeps.scheduling.stage import StageTrial


class Stateless:
    """Keeps an object out of Tune's snapshots. They serve `Tuner.restore`, and a sweep resumes from its folder."""

    def __getstate__(self) -> dict[str, Any]:
        return {}


@dataclass
class LiveTrial:
    """A stage's trial while Tune knows it, with its present job and that job's token in the queue.

    `counters` are Tune's measures of progress. The trainable cannot keep them, as a paused trial loses its actor.
    """

    id: str
    trial: StageTrial
    tune_trial: Trial = field(init=False)  # set once Tune has made it
    job: Job | None = None
    token: int = -1
    last_steps: dict[str, int] = field(default_factory=dict)  # by the position of each run
    counters: dict[str, Any] = field(default_factory=lambda: {"training_iteration": 0, "time_total_s": 0.0})
    is_news: bool = False

    def count(self, event: Event | None) -> None:
        """Set `is_news`: whether the event is a validation, or a finished level, that Tune has not yet heard."""
        assert self.job is not None
        self.is_news = False
        if event and self.trial.reports_levels:
            if event.kind == "end" and event.content.result and event.content.result["state"] == "complete":
                self.counters |= self.job.position
                self._advance(self.counters["time_total_s"] + event.content.result["metrics"]["seconds"])
        elif event and event.kind == "reports":
            report = event.content[0]
            run = str(self.job.position)
            if report["step"] > self.last_steps.get(run, -1):
                self.last_steps[run] = report["step"]
                self.counters |= self.job.position
                self._advance(report["seconds"])

    def _advance(self, seconds: float) -> None:
        self.is_news = True
        self.counters["training_iteration"] += 1
        self.counters["time_total_s"] = seconds


class LiveTrials:
    """The trials of one Tuner. `running` and `paused` go by their names, and at most `capacity` run at once."""

    def __init__(self, slots: Slots, capacity: int) -> None:
        self.slots = slots
        self.capacity = capacity
        self.by_id: dict[str, LiveTrial] = {}
        self.running: dict[str, LiveTrial] = {}
        self.paused: dict[str, LiveTrial] = {}
        self.stage_is_idle = False  # it had no trial to give, and none has reached a rung or its end since

    @property
    def has_free_slot(self) -> bool:
        return len(self.running) < self.capacity + min(self.slots.set_aside, self.capacity)

    def is_open(self, live: LiveTrial) -> bool:
        """Whether the trial is running or paused."""
        return live.trial.name in self.running or live.trial.name in self.paused

    def add(self, trial_id: str, trial: StageTrial) -> None:
        """Start a trial under this id of Tune's."""
        self.by_id[trial_id] = LiveTrial(trial_id, trial)
        self.post_job(self.by_id[trial_id])

    def post_job(self, live: LiveTrial) -> None:
        """Post the trial's next job at once, so that the slot trains while Tune is still readying an actor."""
        self.paused.pop(live.trial.name, None)
        self.running[live.trial.name] = live
        live.job = live.trial.next_job()
        live.token = self.slots.post(live.id, live.job)

    def go_on(self, live: LiveTrial) -> None:
        """Let the job that waits at a rung continue."""
        self.slots.queue.go_on.remote(live.token)

    def dismiss(self, live: LiveTrial) -> None:
        """End the job at its rung."""
        self.slots.queue.dismiss.remote(live.token)

    def cancel(self, live: LiveTrial) -> None:
        """End the job wherever it is, and the trial with it."""
        self.slots.queue.cancel.remote(live.token)
        self.remove(live)

    def pause(self, live: LiveTrial) -> None:
        """Free the trial's slot, and keep the trial for later."""
        self.paused[live.trial.name] = self.running.pop(live.trial.name)

    def remove(self, live: LiveTrial) -> None:
        """Forget a trial that has ended."""
        self.running.pop(live.trial.name, None)
        self.paused.pop(live.trial.name, None)
