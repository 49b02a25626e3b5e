"""Running pruning levels, each once, for whoever needs them."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from sweeps.config.identity import digest, file_fingerprint, portable
from sweeps.config.recipes import Recipe
from sweeps.protocol import Outcome
from sweeps.results.trial import Run
from sweeps.stages.context import Context
from sweeps.stages.dispatch import PendingJob
from trainables.pruning.levels import Level
from trainables.storage import Location


def dense_level(context: Context, recipe: Recipe, source: str | None) -> Level:
    """The root of a recipe's levels. Its identity leaves out paths, which differ between machines."""
    config = context.config
    home, holds_paths = config.template.composed.path.parent, config.template.holds_paths
    named = {key: value for key, value in recipe.flat().items() if key.startswith(("task.", "train.init_from"))}
    named = {key: portable(value, home) if holds_paths(key) else value for key, value in named.items()}
    checkpoint = config.settings.pruning.checkpoint
    start = checkpoint and file_fingerprint(checkpoint, weights=True)
    identity = digest([named, start, context.writer.manifest["changes"]])
    return Level(identity, config.settings.seed, recipe.train, source=source)


class Levels:
    """The levels' records, `pruning/levels/KEY/level.json`. One that failed is tried again by the next command."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.running: set[str] = set()
        self._runs: dict[str, Run] = {}

    def run(self, level: Level) -> Run:
        if level.key not in self._runs:
            stored = self.context.folder.read_level(level.key) or {"history": [], "result": None}
            failed = stored["result"] and stored["result"]["state"] == "failed"
            self._runs[level.key] = Run(stored["history"], None if failed else stored["result"])
        return self._runs[level.key]

    def weights(self, level: Level) -> Location:
        return self.context.folder.levels / level.key / (self.run(level).result or {})["weights"]

    def recover(self, level: Level) -> None:
        """A level whose weights were cleaned away counts as not yet trained."""
        if self.run(level).complete and not self.weights(level).exists():
            self.run(level).result = None

    def ready(self, level: Level) -> bool:
        waits = level.parent is not None and not self.run(level.parent).complete
        return not waits and level.key not in self.running and self.run(level).result is None

    def order(
        self, level: Level, recipe: Recipe, label: str, ended: Callable[[Outcome], None], **options: Any
    ) -> PendingJob:
        run, context = self.run(level), self.context
        self.running.add(level.key)
        started = time.time()

        def save(now: bool) -> None:
            file = context.folder.levels / level.key / "level.json"
            context.writer.save(f"levels/{level.key}", lambda: file.write_json(vars(run) | {"started": started}), now)

        def reported(reports: Sequence[dict[str, Any]]) -> None:
            run.extend(reports)
            save(now=False)

        def record(outcome: Outcome) -> None:
            self.running.discard(level.key)
            if failure := outcome.failure:
                run.result = {"state": "failed", "reason": failure.message, "score": None, "metrics": {}}
            elif outcome.result["state"] != "paused":
                run.result = outcome.result
            save(now=True)
            ended(outcome)

        job = context.job("level", label, recipe, {"level": level, "folder": context.folder.levels.uri}, **options)
        return PendingJob(job, record, reported)
