"""Which runs keep their checkpoints. The search, the bound on the disk and `sweeps clean` all ask `plan_retention`.

Nothing is lost for good: a run whose checkpoint is gone trains again from its seed if it is ever needed.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from sweeps.config.checked import Config
from sweeps.results.standings import Standings
from sweeps.results.trial import Trial
from trainables.storage import Location

RUN_FILE = re.compile(r"(?P<run>trials/\d+/(?:seed-\d+/)?(?:fold-\d+|refit)|pruning/levels/[^/]+)/(?P<name>.+)")
"""A path within the sweep's folder that belongs to a run."""
USER_FILES = ("reports.jsonl", "files")
"""What a script or function saves is the user's. Its reports go first, since they say that the files are whole."""


@dataclass(frozen=True)
class Policy:
    """How many trials keep their checkpoints. None stands for all.

    The `contenders` are the leaders that a later stage may read, and `front` of the Pareto front join them. So do the
    trial that is `named` for deploying and, `with_baseline`, the one that the winner is compared with.
    """

    complete: int | None = None
    stopped: int | None = None
    contenders: int | None = 0
    front: int | None = 0
    named: int | None = None
    with_baseline: bool = False

    @classmethod
    def of(cls, config: Config, is_exported: bool = False) -> "Policy":
        """The policy of a running sweep, before or after its winner is exported."""
        settings = config.settings
        deploy = settings.deploy
        is_joint = config.searches_pruning
        finalists = 0 if is_joint else settings.finalists
        complete = max(settings.keep.best, finalists)
        if is_exported and not (deploy.on or is_joint):
            return cls(complete, settings.keep.stopped)
        contenders = max(1, finalists, deploy.leaders if deploy.on else 0)
        front = 0 if len(settings.objective) == 1 else None if deploy.on else 1
        return cls(complete, settings.keep.stopped, contenders, front, deploy.trial, with_baseline=not is_joint)

    def most_complete(self, trials: int) -> int:
        """How many of so many complete trials are not surplus, at most."""
        return trials if self.complete is None else min(trials, self.complete + self.with_baseline)

    def most_needed(self, trials: int) -> int:
        """How many of so many trials a later stage may read, at most."""
        return trials if self.contenders is None else min(trials, self.contenders + self.with_baseline)


@dataclass(frozen=True)
class LevelUse:
    """The keys of the levels that unfinished work `reads`, and of each trial's chain in a search over `pruning.*`."""

    reads: frozenset[str] = frozenset()
    by_trial: Mapping[int, frozenset[str]] = field(default_factory=dict)

    def __or__(self, other: "LevelUse") -> "LevelUse":
        return LevelUse(self.reads | other.reads, {**self.by_trial, **other.by_trial})


NO_LEVELS = LevelUse()


@dataclass(frozen=True)
class Retention:
    """Runs, as paths within the sweep's folder.

    The `surplus` ones are past `keep.best` and `keep.stopped`. The `spare` ones are all that can go if disk is wanted,
    the least useful first. Any other run is needed.
    """

    surplus: list[str]
    spare: list[str]


def plan_retention(
    standings: Standings,
    policy: Policy,
    hopeless: Sequence[int] = (),
    levels: Collection[str] = (),
    use: LevelUse = NO_LEVELS,
) -> Retention:
    """Decide for the trials and for the `levels` in the folder. `hopeless` lists halted trials, worst first."""
    trials = standings.trials
    needed = _needed_trials(standings, policy)
    surplus = _surplus_trials(standings, policy, hopeless) - needed

    idle = sorted((one for one in trials.values() if one.number not in needed), key=standings.rank, reverse=True)
    idle.sort(key=lambda trial: math.inf if trial.state == "complete" else trial.epochs)

    def keys_of(numbers: Collection[int]) -> set[str]:
        return {key for number, keys in use.by_trial.items() if number in numbers for key in keys}

    needed_keys = use.reads | keys_of(needed | {one.number for one in trials.values() if not one.final})
    surplus_keys = keys_of(surplus) - keys_of(trials.keys() - surplus) - needed_keys
    return Retention(
        surplus=_folds([trials[number] for number in sorted(surplus)]) + _levels(sorted(surplus_keys)),
        spare=_folds(idle) + _levels([key for key in levels if key not in needed_keys]),
    )


def _needed_trials(standings: Standings, policy: Policy) -> set[int]:
    """The trials that are under way, and those that a later stage may read."""
    needed = {one.number for one in standings.trials.values() if one.state == "running" or one.interrupted}
    needed -= standings.outdated
    needed |= {trial.number for trial in standings.ranking()[: policy.contenders]}
    if policy.front != 0:
        needed |= set(standings.front()[: policy.front])
    if policy.with_baseline and (baseline := standings.baseline):
        needed.add(baseline.number)
    if policy.named is not None:
        needed.add(policy.named)
    return needed


def _surplus_trials(standings: Standings, policy: Policy, hopeless: Sequence[int]) -> set[int]:
    """The trials past the policy's counts, and those that can never go on. Finalists and the Pareto front stay."""
    trials = standings.trials.values()
    surplus = {trial.number for trial in trials if trial.final and trial.state != "complete"}
    if policy.complete is not None:
        surplus |= {trial.number for trial in standings.ranking()[policy.complete :]}
    if policy.stopped is not None:
        surplus |= set(hopeless[: max(0, len(hopeless) - policy.stopped)])
    if len(standings.objectives) > 1:
        surplus -= set(standings.front())
    return surplus - {trial.number for trial in trials if trial.reruns}


def _folds(trials: Sequence[Trial]) -> list[str]:
    return [fold_path(trial.number, fold) for trial in trials for fold in range(len(trial.runs))]


def _levels(keys: Sequence[str]) -> list[str]:
    return [f"pruning/levels/{key}" for key in keys]


def fold_path(number: int, fold: int) -> str:
    return f"trials/{number:04d}/fold-{fold}"


def is_checkpoint(name: str) -> bool:
    """Whether a run's file can be freed. What `train.keep_every` asked for is the user's to delete."""
    is_weights = re.fullmatch(r"(best-\d+|validated-\w+|rewind)\.safetensors", name)
    return name == "latest.pt" or name.startswith("shards-") or bool(is_weights)


def deletion_order(path: str) -> tuple[bool, str]:
    """A key that puts `latest.pt` first, since it names the best weights, and must not outlast them."""
    return not path.endswith("latest.pt"), path


def clear_run(folder: Location, with_user_files: bool = False) -> None:
    """Delete a run's checkpoints."""
    for name in sorted(filter(is_checkpoint, folder.names()), key=deletion_order):
        (folder / name).delete()
    if with_user_files:
        for name in USER_FILES:
            (folder / name).delete()


def size_text(size_bytes: float) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if size_bytes >= pair[1]), ("kB", 1e3))
    return f"{size_bytes / scale:,.1f} {unit}"
