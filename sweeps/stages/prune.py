"""A pruning experiment on one configuration: its schedules, seeds and controls side by side, and the level it picks."""

import statistics
import time
from collections.abc import Iterator, Sequence

from sweeps.config.identity import digest
from sweeps.config.recipes import Recipe
from sweeps.errors import SweepError
from sweeps.protocol import Job, Outcome
from sweeps.results.pruning_files import write_experiment
from sweeps.results.records import ExperimentRecord
from sweeps.stages.context import Context
from sweeps.stages.export_level import export_level
from sweeps.stages.levels import Levels, dense_level, reads_every_level
from sweeps.stages.stage import Decision, StageTrial, result_of
from trainables.pruning.levels import Chain, Level, plan_chains
from trainables.pruning.settings import PruningSettings
from trainables.settings import parse
from trainables.training.history import Report


class Experiment:
    """`source` holds the dense weights. `trial` is None when they are the user's own."""

    title = "prune"
    """Starts the names of its Tune trials."""

    def __init__(self, context: Context, recipe: Recipe, trial: int | None, source: str | None) -> None:
        self.context, self.recipe, self.trial = context, recipe, trial
        self.settings = parse(PruningSettings, recipe.pruning)
        self.levels = Levels(context)
        self.chains = plan_chains(dense_level(context, recipe, source), self.settings)
        described = self.settings.model_dump(mode="json", exclude_defaults=True, exclude={"checkpoint"})
        name = f"{self.settings.preset}-{digest([described, self.chains[0].levels[0].key], 8)}"
        earlier = context.folder.read_experiment(name)
        started = earlier["started"] if earlier else time.time()
        self.record = ExperimentRecord(
            name=name, trial=trial, settings=described, started=started, state="running", rows=[], chosen=None
        )
        self._runs = [ChainRun(self, chain) for chain in self.chains]
        self._first_failure: tuple[str, Outcome] | None = None
        context.needed_levels.append(self._needed)

    def run(self) -> None:
        exported = (self.context.folder / "pruning" / self.record["name"] / "pruned" / "export.json").read_json()
        self.recover(self._inputs() if exported else None)
        self.context.status.begin("pruning", self.save())
        self.context.pool.tune(self)
        chain, level, within = self._choose()
        while level.key != (exported or {}).get("key") and self._restore(level):
            self.save()
            chain, level, within = self._choose()  # on a GPU, a level that trains again may score differently
        self.record["chosen"] = {"trial": self.trial, "schedule": chain.schedule, "within_tolerance": within}
        siblings = next(one for one in self.chains if one.schedule == chain.schedule and level in one.levels).levels
        export_level(self.context, self.levels, self.record, self.recipe, level, siblings)

    def recover(self, levels: list[Level] | None = None) -> None:
        """If weights that are still needed are gone, their level trains again, from the nearest one that has some."""
        for needed in self._needed() if levels is None else levels:
            level: Level | None = needed
            while level and self.levels.recover(level):
                self.context.status.note(f"Level {level.number}'s weights are damaged or gone, so it trains again.")
                level = level.parent

    def _restore(self, level: Level) -> bool:
        restored = [self.levels.restore(one, self.recipe) for one in (level.dense, level)]
        return any(restored)

    def _inputs(self) -> list[Level]:
        """The levels that have yet to end, and those whose weights they read."""
        left = [level for chain in self.chains for level in self.levels_left(chain)]
        return [one for level in left for one in (level, level.parent, level.dense) if one]

    def _needed(self) -> list[Level]:
        """The levels whose weights may still be read: to train another level, or because they may be chosen."""
        needed = self._inputs()
        for _, seeds in self._by_level():
            if reads_every_level(self.context) or not all(self.levels.run(level).result for level in seeds):
                needed += seeds
        needed += [min(found, key=lambda one: one[0])[2]] if (found := self._candidates()) else []
        return needed + [level.dense for level in needed]

    def promote(self) -> StageTrial | None:
        """A chain is paused while another one trains a level that they share."""
        best = self._most_urgent()
        return best if best and best.started else None

    def suggest(self) -> StageTrial | None:
        return self._most_urgent()

    def _most_urgent(self) -> "ChainRun | None":
        """The longest remaining chain goes first, so that the slots finish together. Controls fill the gaps."""

        def urgency(run: ChainRun) -> tuple[bool, int]:
            return run.chain.control != "reinit", len(self.levels_left(run.chain))

        idle = [run for run in self._runs if run.level is None and self.ready_level(run.chain)]
        return max(idle, key=urgency, default=None)

    def levels_left(self, chain: Chain) -> list[Level]:
        return [level for level in self.wanted(chain) if self.levels.run(level).result is None]

    def ready_level(self, chain: Chain) -> Level | None:
        return next(filter(self.levels.ready, self.wanted(chain)), None)

    def wanted(self, chain: Chain) -> Iterator[Level]:
        """With `stop_early`, a chain ends after its first level outside the tolerance."""
        for level in chain.levels:
            yield level
            run = self.levels.run(level)
            outside = run.complete and self._shortfall([level]) > 0
            if self.settings.stop_early and chain.control != "reinit" and outside:
                return

    def _shortfall(self, seeds: list[Level]) -> float:
        """How far the mean score of one level over these seeds lies outside the tolerance; 0 or less is inside."""
        cost = self.context.objective.cost
        own = statistics.fmean(self.levels.run(level).score or 0.0 for level in seeds)
        dense = statistics.fmean(self.levels.run(level.dense).score or 0.0 for level in seeds)
        return cost(own) - cost(dense) - self.settings.allowance(dense) - 1e-12

    def announce(self, label: str, level: Level, outcome: Outcome) -> None:
        """Record and show how a level has ended."""
        status, result = self.context.status, self.levels.run(level).result
        assert result is not None
        status.done = self.save()
        if result["state"] == "complete":
            sparsity, metric = result["metrics"]["sparsity"], self.context.objective.metric
            dense = self.levels.run(level.dense).result or result
            left = result["metrics"]["nonzeros"] / max(1, dense["metrics"]["nonzeros"])
            status.lines.append(
                f"{label}: sparsity {sparsity:.1%}, {left:.1%} of the parameters left, {metric} {result['score']:.5g}"
            )
        else:
            status.note(f"Pruning ends at {label}, which {result['state']}: {result['reason']}")
            self._first_failure = self._first_failure or (label, outcome)

    def save(self) -> float:
        """Returns the share of the levels that have ended."""
        pairs = [(chain, level) for chain in self.chains for level in self.wanted(chain)]
        started = [pair for pair in pairs if self.levels.run(pair[1]).result or pair[1].key in self.levels.running]
        self.record["rows"] = [self.levels.row(self.trial, *pair) for pair in started]
        write_experiment(self.context.writer, self.record)
        return self.share_done()

    def share_done(self) -> float:
        pairs = [(chain, level) for chain in self.chains for level in self.wanted(chain)]
        ended = {level.key: self.levels.run(level).result is not None for _, level in pairs if not level.source}
        return sum(ended.values()) / len(ended)

    def _choose(self) -> tuple[Chain, Level, bool]:
        """The sparsest level whose mean validation score is within the tolerance; if there is none, the nearest.

        Its model is the first seed's, unless that one is outside the tolerance and another is not.
        """
        candidates = self._candidates()
        if not candidates:
            if self._first_failure:
                result_of(*self._first_failure)
            raise SweepError("No pruning level completed. pruning.csv shows how each one ended.")
        (shortfall, *_), chain, level = min(candidates, key=lambda candidate: candidate[0])
        return chain, level, shortfall == 0

    def _by_level(self) -> Iterator[tuple[Chain, list[Level]]]:
        """Each pruned level of each schedule, on all seeds, with the first seed's chain. Controls are left out."""
        for schedule in self.settings.schedule:
            chains = [chain for chain in self.chains if (chain.schedule, chain.control) == (schedule, "none")]
            for seeds in list(zip(*(chain.levels for chain in chains), strict=True))[1:]:
                yield chains[0], list(seeds)

    def _candidates(self) -> list[tuple[tuple[float, float, float], Chain, Level]]:
        """The levels that are complete on all seeds, each with a rank of which the lowest is best."""
        candidates = []
        for chain, seeds in self._by_level():
            if all(self.levels.run(level).complete for level in seeds):
                shortfall = self._shortfall(seeds)
                level = min(seeds, key=lambda level: max(0.0, self._shortfall([level])))
                candidates.append(((max(0.0, shortfall), -level.sparsity, shortfall), chain, level))
        return candidates


class ChainRun(StageTrial):
    """The levels of one schedule, control and seed. Each level is a job. `level` is the one that is training."""

    reports_levels = True

    def __init__(self, experiment: Experiment, chain: Chain) -> None:
        self.experiment, self.chain = experiment, chain
        self.level: Level | None = None
        self.started = False
        self._label = ""
        settings = {"stage": "prune", "trial": experiment.trial} | experiment.recipe.flat()
        settings |= {"pruning.schedule": chain.schedule, "control": chain.control, "seed": chain.seed}
        control = "" if chain.control == "none" else f"-{chain.control}"
        name = f"{experiment.title}-{chain.schedule}{control}-seed-{chain.seed}"
        super().__init__(experiment.context.status, name, settings)

    def next_job(self) -> Job:
        experiment, chain = self.experiment, self.chain
        self.started, self.level = True, self.level or experiment.ready_level(chain)
        assert self.level is not None
        control = "" if chain.control == "none" else f", {chain.control} control"
        self._label = f"level {self.level.number} ({chain.schedule}{control}, seed {chain.seed})"
        job = experiment.levels.start(self.level, experiment.recipe, self._label)
        experiment.save()
        return job

    def on_reports(self, reports: Sequence[Report]) -> None:
        assert self.level is not None
        self.experiment.levels.extend(self.level, reports)

    def on_end(self, outcome: Outcome) -> Decision:
        experiment, level, self.level = self.experiment, self.level, None
        assert level is not None
        experiment.levels.end(level, outcome)
        experiment.announce(self._label, level, outcome)
        if experiment.ready_level(self.chain):
            return "CONTINUE"
        return "PAUSE" if experiment.levels_left(self.chain) else "STOP"
