"""Running one stage as a Tune experiment."""

import time
import uuid
import warnings
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.tune.experiment import Trial

from sweeps.cluster.runtime.start import environment
from sweeps.cluster.tune.callbacks import UserCallbacks
from sweeps.cluster.tune.schedulers import StageScheduler
from sweeps.cluster.tune.searcher import StageSearcher
from sweeps.cluster.tune.stateless import Stateless
from sweeps.cluster.tune.trainable import SlotTrainable

TICK_SECONDS = 0.1


class _Ticker(Stateless, tune.Callback):
    """Gives the driver its turn within Tune's loop, for signals, the terminal and pending writes."""

    def __init__(self, tick: Callable[[], None]) -> None:
        self._tick, self._last = tick, 0.0

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        if time.monotonic() - self._last > TICK_SECONDS:
            self._tick()
            self._last = time.monotonic()


def run_tuner(scheduler: StageScheduler, callbacks: UserCallbacks, tick: Callable[[], None], storage: str) -> None:
    """Returns when the stage is over. Raises what the stage raised, or `RayActorError` if a trainable died."""
    if not scheduler.has_work():
        return
    stage = scheduler.unfinished()[0].config["stage"]
    callbacks.live = scheduler.live
    settings = {
        "TUNE_MAX_PENDING_TRIALS_PG": str(2 * scheduler.live.capacity),
        "TUNE_RESULT_BUFFER_LENGTH": "1000",
        # A snapshot is also when Tune copies what its loggers have written to `storage`.
        "TUNE_GLOBAL_CHECKPOINT_S": "auto" if callbacks.callbacks else "1000000000",
    }
    with environment(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fail_fast='raise' detected")
        tune.Tuner(
            tune.with_parameters(SlotTrainable, queue=scheduler.live.slots.queue),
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
                callbacks=[callbacks, _Ticker(tick)],
                failure_config=tune.FailureConfig(fail_fast="raise"),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
                verbose=0,
            ),
        ).fit()


def _trial_name(trial: Trial) -> str:
    return trial.config["name"]
