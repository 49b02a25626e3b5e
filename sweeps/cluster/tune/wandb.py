"""Ray's callback for Weights & Biases, fitted to sweeps that pause most of their trials.

It keeps two processes for each trial until that ends, and at the experiment's end waits half an hour for them.
"""

import sys
from typing import Any

import ray
from ray.tune.experiment import Trial

MOST_CLOSING = 2
"""No further run is opened while more than these are still sending their last results."""
CLOSING_SECONDS = 120
INTERRUPTED_SECONDS = 10
"""How long the runs of a sweep that was cut short may take to close."""


def fitted(callback: Any) -> Any:
    """Wrap a callback if it is Ray's for W&B, whose module is slow to import and is loaded if so."""
    module = sys.modules.get("ray.air.integrations.wandb")
    return WandbLogger(callback) if module and isinstance(callback, module.WandbLoggerCallback) else callback


class WandbLogger:
    """Closes a trial's run when the trial is paused, and resumes that run if it goes on.

    The callback only tells in private fields which runs are still closing. Users gain a bound on its processes.
    """

    def __init__(self, callback: Any) -> None:
        self._callback = callback
        self._open: set[Trial] = set()
        callback.kwargs.setdefault("resume", "allow")

    def __getattr__(self, hook: str) -> Any:
        return getattr(self._callback, hook)

    def on_trial_start(self, trial: Trial, **info: Any) -> None:
        if trial not in self._open:
            self._wait_for_room(trial)
            self._open.add(trial)
        self._callback.on_trial_start(trial=trial, **info)

    def on_trial_result(self, trial: Trial, result: dict[str, Any], **info: Any) -> None:
        if trial not in self._open:
            self.on_trial_start(trial, **info)
        self._callback.on_trial_result(trial=trial, result=result, **info)

    def on_step_end(self, **info: Any) -> None:
        for trial in [trial for trial in self._open if trial.status == Trial.PAUSED]:
            self._open.remove(trial)
            self._callback.log_trial_end(trial)
        self._callback.on_step_end(**info)

    def on_trial_complete(self, trial: Trial, **info: Any) -> None:
        if trial in self._open:
            self._open.remove(trial)
            self._callback.on_trial_complete(trial=trial, **info)

    def on_trial_error(self, trial: Trial, **info: Any) -> None:
        if info.get("interrupted"):
            self._callback._upload_timeout = min(self._callback._upload_timeout, INTERRUPTED_SECONDS)
        if trial in self._open:
            self._open.remove(trial)
            self._callback.on_trial_error(trial=trial, **info)

    def _wait_for_room(self, trial: Trial) -> None:
        """Wait until few runs are closing, and the trial's own is not. One that takes too long is ended."""
        callback = self._callback
        callback._cleanup_logging_actors()
        closing = [other for other in callback._trial_logging_futures if other not in self._open]  # the oldest first
        for other in closing:
            if other is trial or other in closing[:-MOST_CLOSING]:
                future = callback._trial_logging_futures[other]
                ray.wait([future], timeout=CLOSING_SECONDS)
                del callback._logging_future_to_trial[future]
                callback._cleanup_logging_actor(other)
