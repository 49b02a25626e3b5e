"""A user's own Optuna sampler, asked through a study in memory that mirrors the sweep's trials."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseGASampler, BruteForceSampler, GPSampler, GridSampler
from optuna.trial import TrialState

from search_spaces import Space, SpaceError
from search_spaces.ranges import Choices, Interval
from sweeps.search.samplers import optuna_trials
from sweeps.search.samplers.from_target import build_sampler
from sweeps.search.summary import TrialSummary

JOINT_DRAWS = 10
"""After this many refused draws in a row, keys are drawn one by one, since a model would offer the same point again."""
MAX_REFUSED = 1000
NOT_REPLAYED = (GridSampler, BruteForceSampler, GPSampler)
"""These learn all they need from the trials' values. A replay would use up points of a grid, or take minutes."""

Accepts = Callable[[dict[str, Any]], bool]


class _Storage(optuna.storages.InMemoryStorage):
    def check_trial_is_updatable(self, trial_id: int, trial_state: TrialState) -> None:
        """Allow every update: a paused trial is shown as PRUNED, and may still complete."""


class _Study(optuna.Study):
    exhausted = False

    def stop(self) -> None:
        """A sampler calls this once it has no point left."""
        self.exhausted = True


class OptunaStudy:
    """`signs` has 1 for each objective that is minimised, and -1 for each that is maximised."""

    def __init__(self, space: Space, written: Mapping[str, Any], seed: int, signs: Sequence[int]) -> None:
        self._space, self._signs, self._target = space, signs, written["_target_"]
        self._storage = _Storage()  # it holds one study, so a trial's id is its number in that study
        with optuna_trials.quiet_optuna():
            self._study_id = self._storage.create_new_study(optuna_trials.directions(signs), "sweep")
            self._study = _Study("sweep", self._storage, build_sampler(written, space, seed))
        self._ids: dict[int, int | None] = {}  # by the sweep's trial number; None if the sampler is not shown it
        self._shown: dict[int, tuple[str, int]] = {}  # the state and the curve's length, as last shown
        self._offered: tuple[int, dict[str, Any]] | None = None  # the latest suggestion, until it becomes a trial

    def rehearse(self) -> None:
        """Ask for a few points, with made-up scores, to meet what one of Optuna's samplers refuses only when in use.

        This spoils the study for real use. A user's own class is left out, as it may keep a record elsewhere.
        """
        if not type(self._study.sampler).__module__.startswith("optuna."):
            return
        trials: list[TrialSummary] = []
        while len(trials) < 3 and (values := self.suggest(trials, lambda values: True, lambda values, n: True)):
            trials.append(TrialSummary(len(trials), values, "complete", costs=(len(trials),) * len(self._signs)))

    def suggest(
        self, trials: Sequence[TrialSummary], accepts: Accepts, accepted_for: Callable[[dict[str, Any], int], bool]
    ) -> dict[str, Any] | None:
        """The sampler's next point that `accepts` lets through, or None if it finds none.

        `accepted_for(values, number)` says whether a point would have been let through for that earlier trial.
        """
        try:
            with optuna_trials.quiet_optuna():
                for trial in trials:
                    if trial.number not in self._ids:
                        self._ids[trial.number] = self._add(trial, accepted_for)
                    self._update(trial)
                if self._offered and not accepts(self._offered[1]):  # its model has turned out to cost too much
                    self._study.tell(self._offered[0], state=TrialState.PRUNED)
                    self._offered = None
                self._offered = self._offered or self._draw(accepts, MAX_REFUSED + len(trials))
        except SpaceError:
            raise
        except Exception as error:
            raise SpaceError(f"sampler._target_={self._target} failed: {type(error).__name__}: {error}") from error
        return self._offered[1] if self._offered else None

    def _add(self, trial: TrialSummary, accepted_for: Callable[[dict[str, Any], int], bool]) -> int | None:
        """Give a trial its place in the study.

        The draw of a trial from an earlier command is replayed. That brings the sampler's random state, its generation
        or its place in a sequence to where they were, whether or not the draw gives the same point again.
        """
        ranges = self._space.ranges_at(trial.values)
        if ranges is None:  # Optuna's samplers cannot take a value from outside its distribution
            return None
        values, notes = {key: trial.values[key] for key in ranges}, {}
        if trial.number >= 0 and not trial.protected:
            drawn, self._offered = self._offered, None
            if drawn is None and not isinstance(self._study.sampler, NOT_REPLAYED):
                drawn = self._draw(lambda point: accepted_for(point, trial.number), MAX_REFUSED)
            if drawn and drawn[1] == values:
                return drawn[0]
            if drawn:
                notes = self._storage.get_trial_system_attrs(drawn[0])
                self._study.tell(drawn[0], state=TrialState.FAIL)
        added = optuna.trial.create_trial(
            state=TrialState.RUNNING,
            params={key: optuna_trials.label(value) for key, value in values.items()},
            distributions={key: optuna_trials.distribution(found) for key, found in ranges.items()},
            system_attrs=notes,
        )
        return self._storage.create_new_trial(self._study_id, added)

    def _update(self, trial: TrialSummary) -> None:
        trial_id, now = self._ids[trial.number], (trial.state, len(trial.curve))
        if trial_id is None or self._shown.get(trial.number) == now:
            return
        self._shown[trial.number] = now
        for step, value in optuna_trials.intermediate_values(trial, self._signs).items():
            self._storage.set_trial_intermediate_value(trial_id, step, value)
        state, values = optuna_trials.state_and_values(trial, self._signs)
        # A genetic sampler never looks at a finished trial again, so it would miss a paused one that completes.
        if state == TrialState.RUNNING or (trial.state == "paused" and isinstance(self._study.sampler, BaseGASampler)):
            return
        self._study.sampler.after_trial(self._study, self._storage.get_trial(trial_id), state, values)
        self._storage.set_trial_state_values(trial_id, state, values)

    def _draw(self, accepts: Accepts, attempts: int) -> tuple[int, dict[str, Any]] | None:
        """A new trial's id and values. A refused point stays as PRUNED with no score, which TPE learns to avoid."""
        for attempt in range(attempts):
            if self._study.exhausted:
                break
            trial = self._study.ask()
            values = self._space.walk(partial(self._value, trial, attempt < JOINT_DRAWS))
            if values is not None and self._space.ranges_at(values) is not None and accepts(values):
                return trial.number, values
            self._study.tell(trial, state=TrialState.PRUNED)
        return None

    def _value(self, trial: optuna.Trial, jointly: bool, key: str, found: Choices | Interval) -> Any:
        offered = optuna_trials.distribution(found)
        if jointly or offered.single():
            value = _suggest(trial, key, offered)
        else:
            frozen = self._storage.get_trial(trial.number)
            value = self._study.sampler.sample_independent(self._study, frozen, key, offered)
            self._storage.set_trial_param(trial.number, key, offered.to_internal_repr(value), offered)
        if isinstance(found, Choices):
            return list(found)[int(offered.to_internal_repr(value))]
        position = found.position(float(value))
        if position is not None and 0 <= position <= 1:
            return float(value) if found.step is None else found.at(position)  # three steps of 0.1 are exactly 0.3
        if self._space.bounds(key) is None:
            return value  # a grid cannot know a bound that follows another setting, so only this point is refused
        raise SpaceError(f"sampler._target_={self._target} gave {key}={value!r}, which is outside its range.")


def _suggest(trial: optuna.Trial, key: str, offered: BaseDistribution) -> Any:
    if isinstance(offered, CategoricalDistribution):
        return trial.suggest_categorical(key, offered.choices)
    if isinstance(offered, IntDistribution):
        return trial.suggest_int(key, offered.low, offered.high, step=offered.step, log=offered.log)
    assert isinstance(offered, FloatDistribution)
    return trial.suggest_float(key, offered.low, offered.high, step=offered.step, log=offered.log)
