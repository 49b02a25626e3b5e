"""The checkpoints that the deploy stage chooses from: the leading trials, and their pruning levels."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from sweeps.config.recipes import Recipe
from sweeps.protocol import Outcome
from sweeps.results.trial import Trial
from sweeps.stages.context import Context
from sweeps.stages.export import fold_weights
from sweeps.stages.levels import dense_level
from sweeps.stages.pareto import pareto_front
from sweeps.stages.prune import Experiment
from sweeps.stages.stage import StageTrial
from trainables.errors import SettingError
from trainables.pruning.levels import Level

OWN_SCHEDULE = {"structure": "channels", "schedule": "iterative", "rate": 0.3, "sparsity": 0.9, "stop_early": True}
"""For a command without `pruning=`."""
OWN_CUTS: dict[str, dict[str, Any]] = {"smallest": {"allocation": "global"}, "fastest": {"round_to": 8}}
"""Bytes lie in the wide layers, which a global allocation cuts first. Time is spent in narrow ones too, and a CPU
computes channels in blocks of 8 or 16, so that 5 take as long as 8."""


@dataclass(frozen=True)
class Checkpoint:
    """`trial` is None for the user's own weights. `key` stands for all that decides the weights."""

    trial: int | None
    recipe: Recipe
    level: int
    sparsity: float
    weights: str
    key: str

    def __str__(self) -> str:
        whose = "the checkpoint" if self.trial is None else f"trial {self.trial}"
        return f"level {self.level} of {whose}" if self.level else whose


def uses_own_schedule(context: Context) -> bool:
    """`pruning=none` asks for no pruning at all."""
    return not context.config.settings.pruning.given("preset")


def deploy_recipe(context: Context, values: dict[str, Any]) -> Recipe:
    """The trial's recipe, with the pruning that gives its candidates. Controls and further seeds give none."""
    recipe, deploy = context.config.recipe(values), context.config.settings.deploy
    if uses_own_schedule(context):
        tolerance = deploy.model_dump(include={"tolerance", "tolerance_abs"})
        pruning = OWN_SCHEDULE | OWN_CUTS[deploy.goal] | tolerance | {"preset": "channels"}
        return dataclasses.replace(recipe, pruning=pruning)
    return dataclasses.replace(recipe, pruning=recipe.pruning | {"controls": [], "seeds": 1})


def leaders(context: Context, winner: Trial) -> list[Trial]:
    """The winner first. With several objectives, the whole Pareto front leads unless `deploy.leaders` is given."""
    settings, ranking = context.config.settings, context.ranking()
    if (number := settings.deploy.trial) is not None:
        if not (named := [trial for trial in ranking if trial.number == number]):
            complete = ", ".join(str(trial.number) for trial in ranking[:20])
            raise SettingError(f"deploy.trial={number} is not a complete trial. These are, best first: {complete}.")
        return named
    count = settings.deploy.leaders
    if len(settings.objective) > 1:
        ranking = [context.writer.trials[number] for number in pareto_front(context)]
        count = count if settings.deploy.given("leaders") else len(ranking)
    broken = (context.writer.summary.get("confirmation") or {"broken": []})["broken"]
    return [winner, *(trial for trial in ranking if trial is not winner and trial.number not in broken)][:count]


class _Chains(Experiment):
    """One trial's levels. They are shared with pruning experiments, but make no experiment of their own."""

    def __init__(self, context: Context, recipe: Recipe, trial: int | None, source: str | None) -> None:
        self.title = f"deploy-{trial}"
        super().__init__(context, recipe, trial, source)

    def save(self) -> float:
        return self.share_done()

    def announce(self, label: str, level: Level, outcome: Outcome) -> None:
        super().announce(label if self.trial is None else f"{label} of trial {self.trial}", level, outcome)

    def checkpoints(self) -> list[Checkpoint]:
        found = {}
        for level in (level for chain in self.chains for level in self.wanted(chain)):
            if (run := self.levels.run(level)).complete and run.result:
                sparsity, weights = run.result["metrics"]["sparsity"], self.levels.weights(level).uri
                found[level.key] = Checkpoint(self.trial, self.recipe, level.number, sparsity, weights, level.key)
        return list(found.values())


@dataclass
class _SideBySide:
    """A stage that runs several trials' chains at once."""

    experiments: list[_Chains]

    def promote(self) -> StageTrial | None:
        return next(filter(None, (one.promote() for one in self.experiments)), None)

    def suggest(self) -> StageTrial | None:
        return next(filter(None, (one.suggest() for one in self.experiments)), None)


def train_checkpoints(context: Context, trials: list[Trial], prunes: bool) -> list[Checkpoint]:
    """The first is the first trial's dense model. Without `trials`, they come from `pruning.checkpoint`.

    With folds they are the first fold's, since the refit has trained on the validation rows.
    """
    config = context.config
    starts: list[tuple[Recipe, int | None, str | None]] = []
    for trial in trials:
        source = None if config.searches_pruning else fold_weights(context, trial, 0).uri
        starts.append((deploy_recipe(context, trial.values), trial.number, source))
    if not trials:
        starts.append((deploy_recipe(context, config.baseline), None, config.settings.pruning.checkpoint))
    if not prunes:
        return [
            Checkpoint(trial, recipe, 0, 0.0, str(source), dense_level(context, recipe, source).key)
            for recipe, trial, source in starts
        ]
    experiments = [_Chains(context, *start) for start in starts]
    for experiment in experiments:
        experiment.levels = experiments[0].levels  # trials that differ only in their pruning share levels
        experiment.recover()
    context.status.begin("pruning the candidates")
    context.pool.tune(_SideBySide(experiments))
    found: dict[str, Checkpoint] = {}
    for checkpoint in (checkpoint for experiment in experiments for checkpoint in experiment.checkpoints()):
        found.setdefault(checkpoint.key, checkpoint)
    return list(found.values())
