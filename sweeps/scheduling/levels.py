"""Pruning levels: their records, and the one scheduler that trains chains of them.

A pruning experiment, a search over `pruning.*` and the deploy stage each say which chains they want, as a
`ChainOwner`. A level that several chains share trains once.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sweeps.config.checked import Config
from sweeps.config.recipes import Recipe
from sweeps.errors import SweepError
from sweeps.identity.settings import digest, model_settings
from sweeps.programs.task.jobs import LevelJob
from sweeps.protocol import Job, Outcome
from sweeps.results.records import LevelRecord, LevelRow, Manifest, RunRecord
from sweeps.results.retention import NO_LEVELS, LevelUse
from sweeps.results.trial import Run
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.disk import DiskBound
from sweeps.scheduling.dispatch import Dispatcher, has_passed
from sweeps.scheduling.runs import refit_plan
from sweeps.scheduling.stage import Decision, StageTrial
from sweeps.scheduling.status import Status
from trainables.file_fingerprints import content_of, weight_file
from trainables.intervals import Reading, bare
from trainables.pruning.levels import Chain, Level
from trainables.storage import Location
from trainables.training.history import Report


def dense_level(config: Config, manifest: Manifest, recipe: Recipe, source: str | None = None) -> Level:
    """The root of a recipe's levels. Its identity leaves out paths, which differ between machines.

    Levels are validated on the last fold, which under a split by time has the most rows to train on, and the latest.
    """
    checkpoint = config.settings.pruning.checkpoint
    start = checkpoint and content_of(weight_file(checkpoint)).sample
    settings = model_settings(config, recipe, manifest["levels_by_reference"])
    identity = digest([settings, start, manifest["changes"]])
    return Level(identity, config.settings.seed, recipe.train, source=source, fold=config.settings.folds.count - 1)


def keys_of(levels: Iterable[Level]) -> frozenset[str]:
    return frozenset(level.key for level in levels)


@dataclass(frozen=True)
class ChainOrder:
    """A chain that someone wants trained. `name` and `settings` are what Tune shows, and `subject` ends each label."""

    name: str
    subject: str
    settings: dict[str, Any]
    recipe: Recipe
    chain: Chain
    trial: int | None = None

    def label(self, level: Level) -> str:
        return f"level {level.number}{self.subject}"


class ChainOwner:
    """Wants its `orders` trained to their ends. A subclass may add orders, cut them short, and hear of each level."""

    deadline: float | None = None

    def __init__(self, orders: Sequence[ChainOrder] = (), use: LevelUse = NO_LEVELS) -> None:
        self.orders = list(orders)
        self._use = use

    def add_order(self) -> bool:
        """Called when a slot would otherwise idle. Returns whether it is worth looking at `orders` again."""
        return False

    def wanted(self, chain: Chain) -> list[Level]:
        """The chain's levels, up to the last one that is worth training as things stand."""
        return chain.levels

    def level_use(self) -> LevelUse:
        """The levels whose weights must not be freed."""
        return self._use

    def on_start(self, order: ChainOrder, level: Level) -> None:
        """A level has begun to train."""

    def on_end(self, order: ChainOrder, level: Level, outcome: Outcome) -> None:
        """A level's job has ended, and its record is written."""


class Levels:
    """The levels' records, `pruning/levels/KEY/level.json`. One that failed is tried again by the next command."""

    def __init__(
        self, config: Config, writer: ResultsWriter, status: Status, dispatcher: Dispatcher, disk: DiskBound
    ) -> None:
        self._config = config
        self._writer = writer
        self._status = status
        self._dispatcher = dispatcher
        self._disk = disk
        self._runs: dict[str, Run] = {}
        self.running: dict[str, float] = {}  # when each started

    def dense(self, recipe: Recipe, source: str | None = None) -> Level:
        return dense_level(self._config, self._writer.manifest, recipe, source)

    def run(self, level: Level) -> Run:
        if level.key not in self._runs:
            stored = self._writer.folder.read_level(level.key)
            run = Run(stored["history"], stored["result"]) if stored else Run()
            if run.result and run.result["state"] == "failed":
                run.result = None
            self._runs[level.key] = run
        return self._runs[level.key]

    def reading(self, level: Level) -> Reading:
        """A complete level's score with its noise over rows, if that is known and the sweep's rules count it."""
        result = self.run(level).result
        assert result is not None
        reading = result.get("reading") if self._writer.manifest["judges_rows"] else None
        return reading or bare(result["score"] or 0.0)

    def weights(self, level: Level) -> Location:
        return self._writer.folder.levels / level.key / self.run(level).weights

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

    def train(self, owners: Sequence[ChainOwner]) -> None:
        """Train what these owners want, side by side, as one Tune experiment."""
        self._dispatcher.pool.tune(ChainScheduler(self, owners, self._status))

    def forget_if_lost(self, level: Level) -> bool:
        """Count a level as not yet trained if its weights were freed or damaged. Returns whether they were."""
        run = self.run(level)
        if not run.complete or self._config.program.output(self._writer.folder.levels / level.key, run.weights):
            return False
        run.result = None
        return True

    def forget_lost_lineage(self, level: Level | None) -> None:
        """Forget a lost level and its lost parents, so that they train again from the nearest one with weights."""
        while level and self.forget_if_lost(level):
            self._status.note(f"Level {level.number}'s weights are damaged or gone, so it trains again.")
            level = level.parent

    def ensure(self, level: Level, recipe: Recipe, use: LevelUse) -> bool:
        """Train a level unless it has its weights, with any levels that it starts from. Returns whether it had to."""
        self.forget_lost_lineage(level)
        if self.run(level).complete:
            return False
        lineage = [level]
        while (parent := lineage[0].parent) and not self.run(lineage[0]).complete:
            self.forget_lost_lineage(parent)
            lineage.insert(0, parent)
        self.forget_lost_lineage(level.dense)
        levels = list({one.key: one for one in (level.dense, *lineage)}.values())

        settings = {"stage": "prune"} | recipe.written()
        subject = " on all rows" if level.fold is None else ""
        order = ChainOrder(f"level-{level.key}", subject, settings, recipe, Chain("", "none", level.seed, levels))
        self.train([ChainOwner([order], use | LevelUse(keys_of(levels)))])
        for one in levels:
            if (result := self.run(one).result) is None or result["state"] != "complete":
                raise SweepError(f"{order.label(one).capitalize()} did not complete: {result and result['reason']}.")
        return True

    def on_all_rows(self, level: Level, source: str) -> Level:
        """The twin of a complete level that trains on all rows, for as long as the level took to reach its best.

        `source` holds the dense weights that were trained on all rows.
        """
        return replace(
            level,
            parent=level.parent and self.on_all_rows(level.parent, source),
            source=level.source and source,
            fold=None,
            refit=tuple(refit_plan([self.run(level)])),  # type: ignore[arg-type]
        )

    def is_ready(self, level: Level) -> bool:
        """Whether a level can start now."""
        waits = level.parent is not None and not self.run(level.parent).complete
        return not waits and level.key not in self.running and self.run(level).result is None

    def start(self, order: ChainOrder, level: Level, use: LevelUse, deadline: float | None) -> Job:
        self.running[level.key] = time.time()
        self._disk.make_room_for_level(len(self.running), use)
        setup = self._dispatcher.setup(order.recipe)
        folder = self._writer.folder.levels.uri
        job = LevelJob(label=order.label(level), setup=setup, deadline=deadline, level=level, folder=folder)
        return self._dispatcher.own_job(job)

    def extend(self, level: Level, reports: Sequence[Report]) -> None:
        run = self.run(level)
        run.extend(reports)
        self._writer.save_curve(f"levels/{level.key}", self._writing(level), len(run.history))

    def end(self, level: Level, outcome: Outcome) -> None:
        if failure := outcome.failure:
            self.run(level).result = RunRecord(
                state="failed", reason=failure.message, score=None, metrics={}, weights=None, best_epoch=None
            )
        elif outcome.result["state"] != "paused":
            self.run(level).result = outcome.result
        self._writer.save(f"levels/{level.key}", self._writing(level))
        del self.running[level.key]

    def _writing(self, level: Level) -> Any:
        """A function that writes the level's record as it is now."""
        run = self.run(level)
        record = LevelRecord(history=run.history, result=run.result, started=self.running[level.key])
        file = self._writer.folder.levels / level.key / "level.json"
        return lambda: file.write_json(record)


class ChainScheduler:
    """A stage in which each chain is a Tune trial. A chain is paused while another trains a level that they share."""

    def __init__(self, levels: Levels, owners: Sequence[ChainOwner], status: Status) -> None:
        self.levels = levels
        self._owners = owners
        self._status = status
        self._runs: dict[str, ChainRun] = {}

    def promote(self) -> StageTrial | None:
        run = self._most_urgent()
        return run if run and run.has_started else None

    def suggest(self) -> StageTrial | None:
        while (run := self._most_urgent()) is None and any(owner.add_order() for owner in self._owners):
            pass
        return run

    def level_use(self) -> LevelUse:
        use = NO_LEVELS
        for owner in self._owners:
            use |= owner.level_use()
        return use

    def _most_urgent(self) -> "ChainRun | None":
        """The longest remaining chain goes first, so that the slots finish together. Controls fill the gaps."""
        runs = [self._run_of(owner, order) for owner in self._owners for order in owner.orders]
        ready = [run for run in runs if run.level is None and run.ready_level()]
        return max(ready, key=lambda run: (run.order.chain.control != "reinit", len(run.levels_left())), default=None)

    def _run_of(self, owner: ChainOwner, order: ChainOrder) -> "ChainRun":
        if order.name not in self._runs:
            self._runs[order.name] = ChainRun(self, owner, order, self._status)
        return self._runs[order.name]


class ChainRun(StageTrial):
    """One chain, whose levels are its jobs. `level` is the one that is training."""

    reports_levels = True

    def __init__(self, scheduler: ChainScheduler, owner: ChainOwner, order: ChainOrder, status: Status) -> None:
        super().__init__(status, order.name, order.settings)
        self.order = order
        self.level: Level | None = None
        self.has_started = False
        self._scheduler = scheduler
        self._levels = scheduler.levels
        self._owner = owner

    def levels_left(self) -> list[Level]:
        return [level for level in self._owner.wanted(self.order.chain) if self._levels.run(level).result is None]

    def ready_level(self) -> Level | None:
        if has_passed(self._owner.deadline):
            return None
        return self._first_ready()

    def _first_ready(self) -> Level | None:
        return next(filter(self._levels.is_ready, self.levels_left()), None)

    def next_job(self) -> Job:
        self.has_started = True
        self.level = self.level or self._first_ready()
        assert self.level is not None
        job = self._levels.start(self.order, self.level, self._scheduler.level_use(), self._owner.deadline)
        self._owner.on_start(self.order, self.level)
        return job

    def on_reports(self, reports: Sequence[Report]) -> None:
        assert self.level is not None
        self._levels.extend(self.level, reports)

    def on_end(self, outcome: Outcome) -> Decision:
        level = self.level
        assert level is not None
        self.level = None
        self._levels.end(level, outcome)
        self._owner.on_end(self.order, level, outcome)
        if self.ready_level():
            return "CONTINUE"
        return "PAUSE" if self.levels_left() else "STOP"
