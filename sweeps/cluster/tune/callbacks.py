"""The user's Tune callbacks, such as the TensorBoard and W&B loggers."""

from collections.abc import Callable
from typing import Any

from ray import tune
from ray.tune.experiment import Trial

from sweeps.cluster.tune.live import LiveTrials
from sweeps.cluster.tune.stateless import Stateless
from sweeps.config.checked import Config
from sweeps.config.targets import instantiate
from sweeps.redaction import redact
from trainables.errors import SettingError


class UserCallbacks(Stateless, tune.Callback):
    """Shows them all stages as one experiment, and only the results that hold something new.

    A callback that raises while trials run costs a note, and not the sweep. `live` is set for each stage.
    """

    live: LiveTrials

    def __init__(self, config: Config, note: Callable[[str], None]) -> None:
        self.callbacks = [instantiate("callbacks", one, config.code) for one in config.settings.callbacks]
        for described, callback in zip(config.settings.callbacks, self.callbacks, strict=True):
            if not isinstance(callback, tune.Callback):
                raise SettingError(f"callbacks: {described['_target_']} is not a ray.tune.Callback.")
        self._note = note
        self._trials: dict[str, Trial] = {}
        self._is_set_up = False
        self._failed: set[tuple[int, str]] = set()

    def setup(self, stop: Any = None, num_samples: Any = None, total_num_samples: Any = None, **info: Any) -> None:
        if self._is_set_up:
            return
        for callback in self.callbacks:
            try:
                callback.setup(stop=stop, num_samples=num_samples, total_num_samples=total_num_samples, **info)
            except Exception as error:
                raise SettingError(f"callbacks: {_failure(callback, 'setup', error)}") from error
        self._is_set_up = True

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._call("on_step_begin", iteration=iteration, trials=trials, **info)

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        self._call("on_step_end", iteration=iteration, trials=trials, **info)

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """Tune also calls this when a paused trial goes on."""
        if not self.live.by_id[trial.trial_id].trial.is_shown:
            return
        self._trials[trial.trial_id] = trial
        self._call("on_trial_start", iteration=iteration, trials=trials, trial=trial, **info)

    def on_trial_result(self, iteration: int, trials: list[Trial], trial: Trial, result: dict, **info: Any) -> None:
        live = self.live.by_id[trial.trial_id]
        del result["event"]
        result |= live.counters
        if live.is_news:
            self._call("on_trial_result", iteration=iteration, trials=trials, trial=trial, result=result, **info)

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        # A task's exception does not kill the trainable, so Tune itself takes a failed trial for complete.
        own = self.live.by_id[trial.trial_id].trial
        if own.is_shown:
            hook = "on_trial_error" if own.failed else "on_trial_complete"
            self._call(hook, iteration=iteration, trials=trials, trial=trial, **info)

    def close(self) -> None:
        if self._is_set_up:
            self._call("on_experiment_end", trials=list(self._trials.values()))

    def _call(self, hook: str, **arguments: Any) -> None:
        for index, callback in enumerate(self.callbacks):
            try:
                getattr(callback, hook)(**arguments)
            except Exception as error:
                if (index, hook) not in self._failed:
                    self._failed.add((index, hook))
                    self._note(f"The callback {_failure(callback, hook, error)} The sweep goes on.")


def _failure(callback: tune.Callback, hook: str, error: Exception) -> str:
    return f"{type(callback).__name__} failed in {hook} ({type(error).__name__}: {redact(str(error))})."
