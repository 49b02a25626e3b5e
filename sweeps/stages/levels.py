"""Running pruning levels, each once, for whoever needs them."""

import time
from collections.abc import Sequence

from sweeps.config.identity import digest, file_fingerprint, portable
from sweeps.config.recipes import Recipe
from sweeps.errors import SweepError
from sweeps.protocol import Job, Outcome
from sweeps.results.records import LevelRecord, LevelRow, RunRecord
from sweeps.results.repair import is_whole
from sweeps.results.trial import Run
from sweeps.stages.context import Context
from trainables.pruning.levels import Chain, Level
from trainables.storage import Location
from trainables.task import Task
from trainables.training.history import Report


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


def reads_every_level(context: Context) -> bool:
    """Whether more than the chosen level and the dense one are read once an experiment is over."""
    task = context.config.template.task_class
    return context.config.settings.deploy.on or getattr(task, "report_levels", Task.report_levels) != Task.report_levels


class Levels:
    """The levels' records, `pruning/levels/KEY/level.json`. One that failed is tried again by the next command."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.running: dict[str, float] = {}  # when each started
        self._runs: dict[str, Run] = {}

    def run(self, level: Level) -> Run:
        if level.key not in self._runs:
            stored = self.context.folder.read_level(level.key)
            run = Run(stored["history"], stored["result"]) if stored else Run()
            if run.result and run.result["state"] == "failed":
                run.result = None
            self._runs[level.key] = run
        return self._runs[level.key]

    def weights(self, level: Level) -> Location:
        return self.context.folder.levels / level.key / self.run(level).weights

    def recover(self, level: Level) -> bool:
        """A level whose weights were cleaned away or damaged counts as not yet trained. Returns whether it is one."""
        lost = self.run(level).complete and not is_whole(self.weights(level))
        if lost:
            self.run(level).result = None
        return lost

    def restore(self, level: Level, recipe: Recipe) -> bool:
        """Train a level again if its weights are gone, and those that it starts from. Returns whether it had to."""
        if not self.recover(level):
            return False
        if level.parent:
            self.restore(level.dense, recipe)
            self.restore(level.parent, recipe)
        self.context.status.note(f"Level {level.number}'s weights are damaged or gone, so it trains again.")
        result = self.context.run(self.start(level, recipe, f"level {level.number}"))
        self.end(level, Outcome(result))
        if result["state"] != "complete":
            raise SweepError(f"Level {level.number} did not complete when it was trained again: {result['reason']}.")
        return True

    def ready(self, level: Level) -> bool:
        waits = level.parent is not None and not self.run(level.parent).complete
        return not waits and level.key not in self.running and self.run(level).result is None

    def start(self, level: Level, recipe: Recipe, label: str, deadline: float | None = None) -> Job:
        self.running[level.key] = time.time()
        self.context.make_room(len(self.running))
        arguments = {"level": level, "folder": self.context.folder.levels.uri}
        return self.context.job("level", label, recipe, arguments, deadline=deadline)

    def extend(self, level: Level, reports: Sequence[Report]) -> None:
        self.run(level).extend(reports)
        self._save(level, self.running[level.key], now=False)

    def end(self, level: Level, outcome: Outcome) -> None:
        if failure := outcome.failure:
            self.run(level).result = RunRecord(
                state="failed", reason=failure.message, score=None, metrics={}, weights=None, best_epoch=None
            )
        elif outcome.result["state"] != "paused":
            self.run(level).result = outcome.result
        self._save(level, self.running.pop(level.key), now=True)

    def _save(self, level: Level, started: float, now: bool) -> None:
        run, file = self.run(level), self.context.folder.levels / level.key / "level.json"
        record = LevelRecord(history=run.history, result=run.result, started=started)
        if now:
            self.context.writer.save(f"levels/{level.key}", lambda: file.write_json(record))
        else:
            self.context.writer.save_curve(f"levels/{level.key}", lambda: file.write_json(record), len(run.history))

    def row(self, trial: int | None, chain: Chain, level: Level) -> LevelRow:
        """A line of `pruning.csv`."""
        run = self.run(level)
        metrics = run.result["metrics"] if run.result else {}
        return LevelRow(
            trial=trial,
            schedule=chain.schedule,
            control=chain.control,
            seed=chain.seed,
            level=level.number,
            key=level.key,
            state=run.result["state"] if run.result else "running",
            score=run.score if run.complete else None,
            sparsity=metrics["sparsity"] if run.complete else level.sparsity,
            nonzeros=metrics.get("nonzeros"),
            bytes=metrics.get("bytes"),
            latency_ms=metrics.get("latency_ms"),
        )
