"""The Optuna sampler that `sampler: {_target_: ...}` names, asked through a study that mirrors the sweep's trials."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import hydra.utils
import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.samplers import BaseGASampler, BaseSampler, BruteForceSampler, GPSampler, GridSampler
from optuna.trial import TrialState

from search_spaces import Space, SpaceError
from search_spaces.ranges import Choices, Interval
from sweeps.config.keys import flatten
from sweeps.search.curves import TrialSummary
from sweeps.search.samplers import optuna_trials
from trainables.errors import nearest

JOINT_DRAWS = 10
"""After this many refused draws in a row, keys are drawn one by one, since a model would offer the same point again."""
MAX_REFUSED = 1000
NOT_REPLAYED = (GridSampler, BruteForceSampler, GPSampler)
"""These learn all they need from the trials' values. A replay would use up points of a grid, or take minutes."""

Accepts = Callable[[dict[str, Any]], bool]


class _Storage(optuna.storages.InMemoryStorage):
    """A study's storage in which a finished trial can still change."""

    def check_trial_is_updatable(self, trial_id: int, trial_state: TrialState) -> None:
        """Allow every update: a paused trial is shown as PRUNED, and may still complete."""


class _Study(optuna.Study):
    """A study that notes when its sampler has run out of points."""

    exhausted = False

    def stop(self) -> None:
        """A sampler calls this once it has no point left."""
        self.exhausted = True


class OptunaStudy:
    """A user's Optuna sampler, and the study in memory that it learns from.

    `signs` has 1 for each objective that is minimised, and -1 for each that is maximised.
    """

    def __init__(self, space: Space, written: Mapping[str, Any], seed: int, signs: Sequence[int]) -> None:
        self._space = space
        self._signs = signs
        self._target = written["_target_"]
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
        for number in range(3):
            values = self.suggest(trials, lambda values: True, lambda values, number: True)
            if not values:
                return
            trials.append(TrialSummary(number, values, "complete", costs=(number,) * len(self._signs)))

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
        values = {key: trial.values[key] for key in ranges}
        notes = {}
        if trial.number >= 0 and not trial.protected:
            drawn = self._offered
            self._offered = None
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
        """Show the sampler a trial's latest state and curve, if they have changed."""
        trial_id = self._ids[trial.number]
        now = (trial.state, len(trial.curve))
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
        """Draw one key's value: as part of the sampler's whole point if `jointly`, and otherwise by itself."""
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
    """Call the trial's `suggest_*` method that fits the distribution."""
    if isinstance(offered, CategoricalDistribution):
        return trial.suggest_categorical(key, offered.choices)
    if isinstance(offered, IntDistribution):
        return trial.suggest_int(key, offered.low, offered.high, step=offered.step, log=offered.log)
    assert isinstance(offered, FloatDistribution)
    return trial.suggest_float(key, offered.low, offered.high, step=offered.step, log=offered.log)


def build_sampler(written: Mapping[str, Any], space: Space, seed: int) -> BaseSampler:
    """Build the sampler that the setting describes, or say what is wrong with it."""
    sampler = _build(written, space, seed % 2**32, "sampler")
    if not isinstance(sampler, BaseSampler):
        raise SpaceError(
            f"sampler._target_={written['_target_']} is not an Optuna sampler. "
            "Name a subclass of optuna.samplers.BaseSampler, such as optuna.samplers.TPESampler."
        )
    return sampler


def _build(written: Any, space: Space, seed: int, path: str) -> Any:
    """Build every `_target_`, the inner ones first. One that takes a `seed` and was given none gets the sweep's."""
    if not isinstance(written, Mapping) or "_target_" not in written:
        return written
    target = written["_target_"]
    arguments = {name: _build(value, space, seed, f"{path}.{name}") for name, value in written.items()}
    # Optuna's samplers take these two by searched key, and would pass over a misspelt one in silence.
    if isinstance(fixed := arguments.get("fixed_params"), Mapping):
        arguments["fixed_params"] = {
            key: optuna_trials.label(value) for key, value in _by_key(fixed, space, path).items()
        }
    if isinstance(grid := arguments.get("search_space"), Mapping):
        arguments["search_space"] = {
            key: [optuna_trials.label(value) for value in values]
            for key, values in _by_key(grid, space, path, lists=True).items()
        }
    try:
        make = hydra.utils.instantiate({"_target_": target, "_partial_": True})
        if arguments.get("seed") is None and "seed" in inspect.signature(make).parameters:
            arguments["seed"] = seed
        return make(**{name: value for name, value in arguments.items() if name != "_target_"})
    except Exception as error:
        reason = str(error.__cause__ or error).splitlines() or [type(error).__name__]
        raise SpaceError(f"{path}._target_={target} cannot be built: {reason[0]}") from error


def _by_key(given: Mapping[str, Any], space: Space, path: str, lists: bool = False) -> dict[str, Any]:
    """Values by dotted key, also if they were written nested. Each must lie in its key's range."""
    found = {key: value for key, value in given.items() if key in space.keys}
    found |= flatten({key: value for key, value in given.items() if key not in found})
    for key, value in found.items():
        if key not in space.keys:
            raise SpaceError(f"{path} names {key}, which is not searched. {nearest(key, space.keys)}")
        if lists and not (isinstance(value, list) and value):
            raise SpaceError(f"{path}.search_space has {key}={value!r}. Give a list of at least one value.")
        values = value if lists else [value]
        for one in values:
            if not space.holds(key, one):
                raise SpaceError(f"{path} has {key}={one!r}, which search.{key} does not hold. Change one of them.")
    return found
