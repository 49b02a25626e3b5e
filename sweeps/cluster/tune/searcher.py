"""Tune's searcher: the stage's sampler, or its list of confirmation runs or pruning chains."""

from typing import Any

from ray.tune.search import Searcher

from sweeps.cluster.tune.schedulers import StageScheduler
from sweeps.cluster.tune.stateless import Stateless


class StageSearcher(Stateless, Searcher):
    def __init__(self, scheduler: StageScheduler) -> None:
        super().__init__()
        self._scheduler, self._stage, self._live = scheduler, scheduler.stage, scheduler.live

    def suggest(self, trial_id: str) -> Any:
        """A new trial's config. Promotions come first, and a trial of an earlier command is new to Tune too."""
        scheduler, live = self._scheduler, self._live
        while live.has_free_slot and not scheduler.waits:
            trial = scheduler.promote() or self._stage.suggest()
            if trial is None:
                scheduler.waits = True
            elif trial.name in live.paused:
                scheduler.resume(trial)
            else:
                live.add(trial_id, trial)
                return trial.config
        return None if live.running or live.paused else Searcher.FINISHED

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The sampler learns from the trials' records, which the scheduler has already brought up to date."""

    def save(self, checkpoint_path: str) -> None:
        """There is no state to save."""
