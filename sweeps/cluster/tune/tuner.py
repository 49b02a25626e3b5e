"""Running one stage as a Tune experiment: the Tuner, its searcher, and the user's callbacks."""

import time
import uuid
import warnings
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.tune.experiment import Trial
from ray.tune.search import Searcher

from sweeps.cluster.connection import environment
from sweeps.cluster.tune.live import LiveTrials, Stateless
from sweeps.cluster.tune.schedulers import StageScheduler
from sweeps.cluster.tune.trainable import SlotTrainable
from sweeps.cluster.tune.wandb import fitted
from sweeps.config.checked import Config
from sweeps.config.settings import instantiate
from sweeps.redaction import redact
from trainables.errors import SettingError

TICK_SECONDS = 0.1


class _Ticker(Stateless, tune.Stopper):
    """Gives the driver its turn within Tune's loop, for signals, the terminal and pending writes. It stops nothing.

    It is no callback, since Tune imports MLflow and W&B as soon as it is given one, which takes seconds.
    """

    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick = tick
        self._last = 0.0

    def __call__(self, trial_id: str, result: dict[str, Any]) -> bool:
        return False

    def stop_all(self) -> bool:
        if time.monotonic() - self._last > TICK_SECONDS:
            self._tick()
            self._last = time.monotonic()
        return False


def run_tuner(scheduler: StageScheduler, callbacks: "UserCallbacks", tick: Callable[[], None], storage: str) -> None:
    """Run the stage until it is over. Raise what the stage raised, or `RayActorError` if a trainable died."""
    if not scheduler.has_work():
        return
    stage = scheduler.unfinished()[0].config["stage"]
    callbacks.live = scheduler.live
    is_followed = bool(callbacks.callbacks or scheduler.named)
    settings = {
        "TUNE_MAX_PENDING_TRIALS_PG": str(2 * scheduler.live.capacity),
        "TUNE_RESULT_BUFFER_LENGTH": "1000",
        # A snapshot is also when Tune copies what its loggers have written to `storage`.
        "TUNE_GLOBAL_CHECKPOINT_S": "auto" if callbacks.callbacks else "1000000000",
    }
    with environment(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fail_fast='raise' detected")
        tune.Tuner(
            tune.with_parameters(SlotTrainable, queue=scheduler.live.slots.queue, is_followed=is_followed),
            tune_config=tune.TuneConfig(
                search_alg=StageSearcher(scheduler),
                scheduler=scheduler,
                num_samples=-1,
                reuse_actors=True,
                trial_name_creator=_trial_name,
                trial_dirname_creator=_trial_name,
            ),
            run_config=tune.RunConfig(
                name=f"{stage}-{time.strftime('%Y-%m-%d_%H-%M-%S')}-{uuid.uuid4().hex[:6]}",
                storage_path=storage,
                callbacks=[callbacks] if callbacks.callbacks else None,
                stop=_Ticker(tick),
                failure_config=tune.FailureConfig(fail_fast="raise"),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()


def _trial_name(trial: Trial) -> str:
    return trial.config["name"]


class StageSearcher(Stateless, Searcher):
    """Tune's searcher: the stage's sampler, or its list of confirmation runs or pruning chains."""

    def __init__(self, scheduler: StageScheduler) -> None:
        super().__init__()
        self._scheduler = scheduler

    def suggest(self, trial_id: str) -> Any:
        """Return a new trial's config. Promotions come first, and a trial of an earlier command is new to Tune too."""
        live = self._scheduler.live
        while live.has_free_slot and not live.stage_is_idle:
            trial = self._scheduler.next_trial()
            if trial is None:
                live.stage_is_idle = True
            elif trial.name in live.paused:
                self._scheduler.resume(trial)
            else:
                live.add(trial_id, trial)
                return trial.config
        return None if live.running or live.paused else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The sampler learns from the trials' records, which the scheduler has already brought up to date."""

    def save(self, checkpoint_path: str) -> None:
        """There is no state to save."""


class UserCallbacks(Stateless, tune.Callback):
    """The user's Tune callbacks, such as the TensorBoard and W&B loggers.

    They are shown all stages as one experiment, and only the results that hold something new. One that raises while
    trials run costs a note, and not the sweep. `live` is set for each stage.
    """

    live: LiveTrials

    def __init__(self, config: Config, note: Callable[[str], None]) -> None:
        self.callbacks = [instantiate("callbacks", one, config.code) for one in config.settings.callbacks]
        for described, callback in zip(config.settings.callbacks, self.callbacks, strict=True):
            if not isinstance(callback, tune.Callback):
                raise SettingError(f"callbacks: {described['_target_']} is not a ray.tune.Callback.")
        self.callbacks = list(map(fitted, self.callbacks))
        self._note = note
        self._trials: dict[str, Trial] = {}
        self._ended: set[str] = set()
        self._is_set_up = False
        self._failed: set[tuple[int, str]] = set()

    def setup(self, stop: Any = None, num_samples: Any = None, total_num_samples: Any = None, **info: Any) -> None:
        """Set the callbacks up, once for all stages."""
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
            self._ended.add(trial.trial_id)
            hook = "on_trial_error" if own.failed else "on_trial_complete"
            self._call(hook, iteration=iteration, trials=trials, trial=trial, **info)

    def close(self) -> None:
        """End the experiment for the callbacks, and first each trial that was cut off. A logger would wait for it."""
        trials = list(self._trials.values())
        for trial in trials:
            if trial.trial_id not in self._ended:
                self._call("on_trial_error", iteration=0, trials=trials, trial=trial, interrupted=True)
        if self._is_set_up:
            self._call("on_experiment_end", trials=trials)

    def _call(self, hook: str, **arguments: Any) -> None:
        """Call a hook of every callback. Its first failure gets a note."""
        for index, callback in enumerate(self.callbacks):
            try:
                getattr(callback, hook)(**arguments)
            except Exception as error:
                if (index, hook) not in self._failed:
                    self._failed.add((index, hook))
                    self._note(f"The callback {_failure(callback, hook, error)} The sweep goes on.")


def _failure(callback: tune.Callback, hook: str, error: Exception) -> str:
    """Describe a callback's exception."""
    return f"{type(callback).__name__} failed in {hook} ({type(error).__name__}: {redact(str(error))})."
