"""Ray Tune drives the dispatcher: its searcher gives out jobs, and its results bring their events back.

One Tune trial relays one job. Tune discards an idle actor at once, and a new one costs seconds, so a trial is also
started ahead of its job, to wait under the token that the job will get.
"""

import pickle
import time
from collections.abc import Callable
from typing import Any

from ray import tune
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from sweeps.cluster.tune.trainable import Proxy
from sweeps.stages.dispatch import Dispatcher


class Relay:
    """The driver's end of every proxy. Tune calls it from its loop, on the driver's thread."""

    def __init__(self, dispatcher: Dispatcher, mailbox: Any, name: str, watch: Callable[[], None]) -> None:
        self.dispatcher, self.mailbox, self.name, self._watch = dispatcher, mailbox, name, watch
        self.error: BaseException | None = None
        self._seen: dict[int, int] = {}  # by token, for every job that is out or expected
        self._unheard: list[int] = []
        self._ended: list[int] = []
        self._next = dispatcher.next_token
        self._ticked = 0.0

    def guarded(self, action: Callable[[], Any]) -> Any:
        """Tune would wrap an exception in its own, and print it. This keeps it until the loop has ended."""
        if self.error is None:
            try:
                return action()
            except Exception as error:
                self.error = error
        return None

    @property
    def over(self) -> bool:
        return self.error is not None or self.dispatcher.finished

    def post_jobs(self) -> None:
        for token, job in self.dispatcher.take():
            self.mailbox.post.remote(token, pickle.dumps(job), self._ended)
            self._ended = []
            if token >= self._next:
                self._expect_one()

    def _expect_one(self) -> None:
        self._seen[self._next] = 0
        self._unheard.append(self._next)
        self._next += 1

    def suggest(self) -> dict[str, Any] | None:
        if not self._unheard or self.over:
            return None
        token = self._unheard.pop(0)
        return {"mailbox": self.name, "token": token, "seen": self._seen[token]}

    def hear(self, token: int, events: list[bytes], ended: bool) -> None:
        self._seen[token] += len(events)
        for event in events:
            if (verdict := self.dispatcher.handle(token, pickle.loads(event))) is not None:
                self.mailbox.answer.remote(token, verdict)
        if ended:
            del self._seen[token]
            self._ended.append(token)
            self._expect_one()
        self.post_jobs()

    def listen_again(self, token: int) -> None:
        """The job trains on while its proxy is replaced."""
        if token in self._seen:
            self._unheard.append(token)

    def tick(self) -> None:
        if time.monotonic() - self._ticked > 0.1:
            self._ticked = time.monotonic()
            self._watch()
            self.dispatcher.tick()


class _Adapter:
    """Tune pickles its parts for a restore that is never used: the results folder is what resumes."""

    relay: Relay

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "relay"}


class _Searcher(_Adapter, Searcher):
    def __init__(self, relay: Relay) -> None:
        Searcher.__init__(self)
        self.relay = relay

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        return self.relay.suggest()

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        """The events have already been heard."""

    def save(self, checkpoint_path: str) -> None:
        """There is no state to save."""


class _NewestFirst(FIFOScheduler):
    """A freed actor goes to the trial just created. Otherwise Tune gives it to one whose own actor is still starting,
    discards that actor and starts another, again and again.
    """

    def __init__(self) -> None:
        super().__init__()
        self._waiting: list[Any] = []

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._waiting.append(trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        return self._waiting.pop() if self._waiting else None


class _Events(_Adapter, tune.Callback):
    def __init__(self, relay: Relay) -> None:
        self.relay = relay

    def on_trial_result(self, iteration: int, trials: Any, trial: Any, result: dict[str, Any], **info: Any) -> None:
        events = result.pop("events")  # Tune would keep them for the rest of the sweep
        self.relay.guarded(lambda: self.relay.hear(trial.config["token"], events, result["done"]))

    def on_trial_error(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        self.relay.listen_again(trial.config["token"])

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        self.relay.guarded(self.relay.tick)
        if self.relay.over:
            self.relay.mailbox.close.remote()  # so that the proxies return
            raise _Over


class _Over(Exception):
    """Leaves Tune's loop without its final snapshot and analysis, which take time in proportion to the trials."""


def run_tuner(relay: Relay, storage: str) -> None:
    """Returns when the dispatcher has finished, and raises what it raised."""
    relay.post_jobs()
    if relay.over:
        return
    tuner = tune.Tuner(
        Proxy,
        tune_config=tune.TuneConfig(
            search_alg=_Searcher(relay),
            scheduler=_NewestFirst(),
            num_samples=-1,
            max_concurrent_trials=relay.dispatcher.slots,
            reuse_actors=True,
            trial_dirname_creator=_one_folder,
        ),
        run_config=tune.RunConfig(
            name=relay.name,
            storage_path=storage,
            callbacks=[_Events(relay)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            verbose=0,
        ),
    )
    try:
        tuner.fit()
    except _Over:
        if relay.error:
            raise relay.error from relay.error.__cause__


def _one_folder(trial: Any) -> str:
    return "proxy"
