"""A pruning experiment on one configuration: its schedules, seeds and controls side by side, and the level it picks."""

import statistics
import time
from collections.abc import Iterator
from typing import Any

from sweeps.config.identity import digest
from sweeps.config.recipes import Recipe
from sweeps.errors import SweepError
from sweeps.protocol import Outcome
from sweeps.redaction import redact
from sweeps.results.pruning_files import publish_experiment, write_experiment
from sweeps.stages.context import Context
from sweeps.stages.dispatch import PendingJob, Stage, each, result_of
from sweeps.stages.export import needed
from sweeps.stages.levels import Levels, dense_level
from trainables.pruning.levels import Chain, Level, plan_chains
from trainables.pruning.settings import PruningSettings
from trainables.settings import parse

FIGURES = ("sparsity", "nonzeros", "bytes", "latency_ms")


def level_row(levels: Levels, trial: int | None, chain: Chain, level: Level) -> dict[str, Any]:
    """A line of `pruning.csv`."""
    result = levels.run(level).result or {"state": "running", "metrics": {}}
    row = {
        "trial": trial,
        "schedule": chain.schedule,
        "control": chain.control,
        "seed": chain.seed,
        "level": level.number,
    }
    row |= {name: result["metrics"].get(name) for name in FIGURES} | {"state": result["state"], "key": level.key}
    complete = result["state"] == "complete"
    return row | {
        "score": result["score"] if complete else None,
        "sparsity": row["sparsity"] if complete else level.sparsity,
    }


def export_level(
    context: Context, levels: Levels, record: dict[str, Any], recipe: Recipe, level: Level
) -> Iterator[Stage]:
    """Fill the experiment's `pruned/`, unless it already holds this level: the test set is scored once."""
    folder = context.folder / "pruning" / record["name"] / "pruned"
    exported = (folder / "export.json").read_json() or {}
    if exported.get("key") != level.key:
        context.status.begin("saving the pruned model")
        (folder / "export.json").delete()
        folder.delete()
        files = {"pruned": levels.weights(level).uri, "dense": levels.weights(level.dense).uri, "folder": folder.uri}
        job = context.job("export_pruned", "saving the pruned model", recipe, {"train": recipe.train, **files})
        exported = {"key": level.key, "code": redact(context.config.code), "task": context.config.stored_task(recipe)}
        yield each([needed(job, exported)])
        (folder / "export.json").write_json(exported, indent=2)
    own, dense = (levels.run(one).result or {} for one in (level, level.dense))
    test = "test/" + context.objective.metric.partition("/")[2]
    record["chosen"] |= {
        **{name: own["metrics"][name] for name in FIGURES},
        **{f"dense_{name}": dense["metrics"][name] for name in ("nonzeros", "bytes")},
        **{name: exported[name] for name in ("latency_ms", "dense_latency_ms", "speed_up")},
        "key": level.key,
        "level": level.number,
        "seed": level.seed,
        "score": own["score"],
        "dense_score": dense["score"],
        "test_score": exported["test"].get(test),
        "dense_test_score": exported["dense_test"].get(test),
        # Against the dense sizes, since a layer that lost channels holds no zeros.
        "layers": {name: [left, dense["layers"][name][1]] for name, (left, _) in own["layers"].items()},
    }
    record["state"] = "finished"
    write_experiment(context.writer, record)
    publish_experiment(context.writer, record)


class Experiment:
    """`source` holds the dense weights. `trial` is None when they are the user's own."""

    def __init__(self, context: Context, recipe: Recipe, trial: int | None, source: str) -> None:
        self.context, self.recipe, self.trial = context, recipe, trial
        self.settings = parse(PruningSettings, recipe.pruning)
        self.levels = Levels(context)
        self.chains = plan_chains(dense_level(context, recipe, source), self.settings)
        described = self.settings.model_dump(mode="json", exclude_defaults=True, exclude={"checkpoint"})
        name = f"{self.settings.preset}-{digest([described, self.chains[0].levels[0].key], 8)}"
        earlier = context.folder.read_experiment(name) or {"started": time.time()}
        self.record = {"name": name, "trial": trial, "settings": described, "started": earlier["started"]}
        self.record |= {"state": "running", "rows": [], "chosen": None}
        self._failure: tuple[Any, Outcome] | None = None

    def stages(self) -> Iterator[Stage]:
        self.context.status.begin("pruning", self._save())
        yield self._next_order
        chain, level, within = self._choose()
        self.record["chosen"] = {"trial": self.trial, "schedule": chain.schedule, "within_tolerance": within}
        yield from export_level(self.context, self.levels, self.record, self.recipe, level)

    def _wanted(self, chain: Chain) -> Iterator[Level]:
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

    def _next_order(self) -> PendingJob | None:
        # The longest remaining chain goes first, so that the slots finish together. Controls fill the gaps.
        ready = [
            (chain.control != "reinit", len(chain.levels) - level.number, -index, level)
            for index, chain in enumerate(self.chains)
            for level in self._wanted(chain)
            if self.levels.ready(level)
        ]
        if not ready:
            return None
        *_, index, level = max(ready, key=lambda candidate: candidate[:3])
        chain = self.chains[-index]
        control = "" if chain.control == "none" else f", {chain.control} control"
        label = f"level {level.number} ({chain.schedule}{control}, seed {chain.seed})"
        order = self.levels.order(level, self.recipe, label, lambda outcome: self._ended(order, level, outcome))
        self._save()
        return order

    def _ended(self, order: PendingJob, level: Level, outcome: Outcome) -> None:
        result = self.levels.run(level).result or {}
        self.context.status.done = self._save()
        if result["state"] == "complete":
            sparsity, metric = result["metrics"]["sparsity"], self.context.objective.metric
            self.context.status.lines.append(
                f"{order.job.label}: sparsity {sparsity:.1%}, {metric} {result['score']:.5g}"
            )
            return
        self.context.status.note(f"Pruning ends at {order.job.label}, which {result['state']}: {result['reason']}")
        self._failure = self._failure or (order.job, outcome)

    def _save(self) -> float:
        """Returns the share of the levels that have ended."""
        pairs = [(chain, level) for chain in self.chains for level in self._wanted(chain)]
        started = [pair for pair in pairs if self.levels.run(pair[1]).result or pair[1].key in self.levels.running]
        self.record["rows"] = [level_row(self.levels, self.trial, *pair) for pair in started]
        write_experiment(self.context.writer, self.record)
        ended = {level.key: self.levels.run(level).result is not None for _, level in pairs if not level.source}
        return sum(ended.values()) / len(ended)

    def _choose(self) -> tuple[Chain, Level, bool]:
        """The sparsest level whose mean validation score is within the tolerance; if there is none, the nearest.

        Its model is the first seed's, unless that one is outside the tolerance and another is not.
        """
        candidates = []
        for schedule in self.settings.schedule:
            chains = [chain for chain in self.chains if (chain.schedule, chain.control) == (schedule, "none")]
            for seeds in list(zip(*(chain.levels for chain in chains), strict=True))[1:]:
                if all(self.levels.run(level).complete for level in seeds):
                    shortfall = self._shortfall(list(seeds))
                    level = min(seeds, key=lambda level: max(0.0, self._shortfall([level])))
                    candidates.append(((max(0.0, shortfall), -level.sparsity, shortfall), chains[0], level))
        if not candidates:
            if self._failure:
                result_of(*self._failure)
            raise SweepError("No pruning level completed. pruning.csv shows how each one ended.")
        (shortfall, *_), chain, level = min(candidates, key=lambda candidate: candidate[0])
        return chain, level, shortfall == 0
