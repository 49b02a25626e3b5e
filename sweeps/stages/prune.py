"""The prune stage: one configuration's schedules, seeds and controls side by side, and the level that it hands out."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from sweeps.config.checked import Config
from sweeps.config.recipes import Recipe
from sweeps.errors import SweepError
from sweeps.identity import digest
from sweeps.programs.task.jobs import ExportPrunedJob
from sweeps.protocol import Outcome
from sweeps.redaction import redact
from sweeps.results.experiments import publish_experiment, write_experiment
from sweeps.results.exports import ExportFolder, ModelRecord, model_folder
from sweeps.results.records import ChosenLevel, ExperimentRecord, Manifest
from sweeps.results.retention import LevelUse
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.dispatch import Dispatcher
from sweeps.scheduling.levels import ChainOrder, ChainOwner, Levels, dense_level, keys_of
from sweeps.scheduling.stage import result_of
from sweeps.scheduling.status import Status
from sweeps.stages.export import note_checks, refuse_missed_checks
from sweeps.summary import objective_on_test
from trainables.csv_text import rows_csv
from trainables.intervals import Reading
from trainables.pruning.choice import Candidate, LevelChoice
from trainables.pruning.levels import Chain, Level
from trainables.pruning.settings import PruningSettings
from trainables.settings import parse
from trainables.storage import Location


def planned_chains(config: Config, manifest: Manifest, recipe: Recipe) -> list[Chain]:
    """The chains that a recipe's pruning would train from nothing."""
    return config.program.chains(dense_level(config, manifest, recipe), recipe)


class TrialChains(ChainOwner):
    """The chains of one configuration. `source` holds its dense weights. `trial` is None if those are the user's own.

    `stage` names the chains for Tune.
    """

    def __init__(
        self,
        config: Config,
        status: Status,
        levels: Levels,
        recipe: Recipe,
        trial: int | None,
        source: str | None,
        stage: str = "prune",
    ) -> None:
        self.levels = levels
        self.recipe = recipe
        self.trial = trial
        self.settings = parse(PruningSettings, recipe.pruning)
        self.chains = config.program.chains(levels.dense(recipe, source), recipe)
        self.first_failure: tuple[str, Outcome] | None = None
        self._config = config
        self._status = status
        self._on_change: Callable[[], None] = lambda: None
        self.choice = LevelChoice(self.chains, self.settings, config.settings.objective[0], self._reading_of)
        super().__init__([self._order(chain, stage) for chain in self.chains])

    def _order(self, chain: Chain, stage: str) -> ChainOrder:
        settings = {"stage": "prune", "trial": self.trial} | self.recipe.written()
        settings |= {"pruning.schedule": chain.schedule, "control": chain.control, "seed": chain.seed}
        is_control = chain.control != "none"
        name = f"{chain.schedule}-{chain.control}" if is_control else chain.schedule
        shown = f"{chain.schedule}, {chain.control} control" if is_control else chain.schedule
        subject = f" ({shown}, seed {chain.seed})"
        if stage != "prune":
            subject += "" if self.trial is None else f" of trial {self.trial}"
            stage += f"-{self.trial}"
        return ChainOrder(f"{stage}-{name}-seed-{chain.seed}", subject, settings, self.recipe, chain, self.trial)

    def train(self, on_change: Callable[[], None]) -> None:
        """Train these chains alone, and call `on_change` whenever a level starts or ends."""
        self._on_change = on_change
        self.levels.train([self])

    def wanted(self, chain: Chain) -> list[Level]:
        return self.choice.wanted(chain)

    def level_use(self) -> LevelUse:
        return LevelUse(keys_of(self.needed()))

    def on_start(self, order: ChainOrder, level: Level) -> None:
        self._on_change()

    def on_end(self, order: ChainOrder, level: Level, outcome: Outcome) -> None:
        self._on_change()
        self._status.advance(self.share_done())
        result = self.levels.run(level).result
        assert result is not None
        if result["state"] != "complete":
            self._status.note(f"Pruning ends at {order.label(level)}, which {result['state']}: {result['reason']}")
            self.first_failure = self.first_failure or (order.label(level), outcome)
            return
        dense = self.levels.run(level.dense).result or result
        left = result["metrics"]["nonzeros"] / max(1, dense["metrics"]["nonzeros"])
        self._status.say(
            f"{order.label(level)}: sparsity {result['metrics']['sparsity']:.1%}, {left:.1%} of the parameters left, "
            f"{self._config.settings.objective[0].metric} {result['score']:.5g}"
        )

    def inputs(self) -> list[Level]:
        """The levels that have yet to end, and those whose weights they read."""
        left = [level for _, level in self.wanted_levels() if self.levels.run(level).result is None]
        return [one for level in left for one in (level, level.parent, level.dense) if one]

    def needed(self) -> list[Level]:
        """The levels whose weights may still be read: to train another level, or because they may be chosen."""
        needed = self.inputs()
        for _, seeds in self.choice.by_level:
            if self._config.reads_every_level or not all(self.levels.run(level).result for level in seeds):
                needed += seeds
        if choice := self.choice.best():
            needed.append(choice.level)
        return needed + [level.dense for level in needed]

    def wanted_levels(self) -> list[tuple[Chain, Level]]:
        return [(chain, level) for chain in self.chains for level in self.wanted(chain)]

    def share_done(self) -> float:
        trained = {level.key: level for _, level in self.wanted_levels() if not level.source}
        return sum(self.levels.run(level).result is not None for level in trained.values()) / max(1, len(trained))

    def _reading_of(self, level: Level) -> Reading | None:
        return self.levels.reading(level) if self.levels.run(level).complete else None

    def claims(self, choice: Candidate) -> ChosenLevel:
        """Say how sure the choice is, and name the sparsest level that only the noise of the rows has kept out."""
        found = ChosenLevel(within_tolerance=choice.shortfall <= 0)
        if not self.levels.reading(choice.level)["effects"]:
            return found
        complete = [seeds for _, seeds in self.choice.complete()]
        found["worst_loss"] = self.choice.loss(next(seeds for seeds in complete if choice.level in seeds))
        near = [seeds for seeds in complete if self.choice.shortfall(seeds, with_noise=False) <= 0]
        sparsest = max(near, key=lambda seeds: seeds[0].sparsity, default=None)
        if sparsest and sparsest[0].sparsity > choice.level.sparsity:
            sparsity = self.levels.row(self.trial, choice.chain, sparsest[0])["sparsity"]
            found["sparser"] = {"sparsity": sparsity, "worst_loss": self.choice.loss(sparsest)}
        return found


def open_experiment(writer: ResultsWriter, name: str, trial: int | None, settings: dict[str, Any]) -> ExperimentRecord:
    """A record for an experiment that starts or carries on."""
    earlier = writer.folder.read_experiment(name)
    started = earlier["started"] if earlier else time.time()
    return ExperimentRecord(
        name=name, trial=trial, settings=settings, started=started, state="running", rows=[], chosen=None
    )


class Experiment:
    """A configuration's chains with a record of their own, in `pruning/NAME/`."""

    def __init__(self, chains: TrialChains, writer: ResultsWriter, status: Status, export: "LevelExport") -> None:
        self._chains = chains
        self._levels = chains.levels
        self._writer = writer
        self._status = status
        self._export = export
        described = chains.settings.described()
        name = f"{chains.settings.preset}-{digest([described, chains.chains[0].levels[0].key], 8)}"
        self._record = open_experiment(writer, name, chains.trial, described)

    def run(self) -> None:
        """Train the levels, choose one and export it."""
        chains = self._chains
        exported = self._export.folder(self._record).record()
        for level in chains.inputs() if exported else chains.needed():
            self._levels.forget_lost_lineage(level)
        self._save()
        self._status.begin("pruning", chains.share_done())
        chains.train(self._save)

        choice = self._choose()
        while choice.level.key != (exported and exported["key"]) and self._restore(choice.level):
            self._save()
            choice = self._choose()  # on a GPU, a level that trains again may score differently
        schedule = choice.chain.schedule
        self._record["chosen"] = ChosenLevel(trial=chains.trial, schedule=schedule) | chains.claims(choice)
        chain = next(one for one in chains.chains if one.schedule == schedule and choice.level in one.levels)
        self._export.export(self._record, chains.recipe, choice.level, chain.levels, chains.level_use())

    def _choose(self) -> Candidate:
        if choice := self._chains.choice.best():
            return choice
        if self._chains.first_failure:
            result_of(*self._chains.first_failure)
        raise SweepError("No pruning level completed. pruning.csv shows how each one ended.")

    def _restore(self, level: Level) -> bool:
        """Train a level and its dense one again if their weights are gone. Returns whether either was."""
        chains = self._chains
        restored = [self._levels.ensure(one, chains.recipe, chains.level_use()) for one in (level.dense, level)]
        return any(restored)

    def _save(self) -> None:
        levels = self._levels
        self._record["rows"] = [
            levels.row(self._chains.trial, chain, level)
            for chain, level in self._chains.wanted_levels()
            if levels.run(level).result or level.key in levels.running
        ]
        write_experiment(self._writer, self._record)


class LevelExport:
    """Hands out the level that an experiment has chosen."""

    def __init__(
        self, config: Config, writer: ResultsWriter, status: Status, dispatcher: Dispatcher, levels: Levels
    ) -> None:
        self._config = config
        self._writer = writer
        self._status = status
        self._dispatcher = dispatcher
        self._levels = levels

    def folder(self, experiment: ExperimentRecord) -> ExportFolder[ModelRecord]:
        return model_folder(self._writer.folder, f"pruning/{experiment['name']}/pruned")

    def export(
        self, experiment: ExperimentRecord, recipe: Recipe, level: Level, chain: Sequence[Level], use: LevelUse
    ) -> None:
        """Fill the experiment's `pruned/`, unless it already holds this level, and finish its record.

        With folds, `best/` has trained on all rows, so the level that one fold chose is trained on all rows too.
        """
        levels = self._levels
        shipped = level
        if self._config.settings.folds.count > 1:
            shipped = levels.on_all_rows(level, (model_folder(self._writer.folder, "best") / "model.safetensors").uri)

        folder = self.folder(experiment)
        record = folder.record()
        if record is None or record["key"] != level.key or not levels.run(shipped).complete:
            read = [level.dense, level, shipped.dense, shipped]
            if self._config.reads_every_level:
                read = [*(one for one in chain if levels.run(one).complete), *read]
            for one in read:
                levels.ensure(one, recipe, use | LevelUse(keys_of(read)))
            self._status.begin("saving the pruned model")

            def build(building: Location) -> dict[str, Any]:
                return self._build(recipe, level, shipped, chain, building, folder.location)

            record = folder.replace(build, self._status.note)
        note_checks(self._status, record)
        refuse_missed_checks(folder.path, record)

        assert experiment["chosen"] is not None
        experiment["chosen"] |= self._figures(level, shipped, record)
        experiment["state"] = "finished"
        write_experiment(self._writer, experiment)
        model_folder(self._writer.folder, "pruned").copy_of(folder, self._status.note)
        publish_experiment(self._writer, experiment)

    def _build(
        self,
        recipe: Recipe,
        level: Level,
        shipped: Level,
        chain: Sequence[Level],
        building: Location,
        destination: Location,
    ) -> dict[str, Any]:
        levels = self._levels
        assert level.fold is not None
        job = ExportPrunedJob(
            label="saving the pruned model",
            setup=self._dispatcher.setup(recipe),
            pruned=levels.weights(shipped).uri,
            dense=levels.weights(shipped.dense).uri,
            validated=levels.weights(level).uri,
            fold=level.fold,
            levels=[(one.sparsity, levels.weights(one).uri) for one in chain if levels.run(one).complete],
            folder=building.uri,
            destination=destination.uri,
        )
        exported = self._dispatcher.run(job)
        layers = [[name, left, size, 1 - left / size] for name, (left, size) in self._layers(shipped).items()]
        (building / "layers.csv").write(rows_csv(["layer", "nonzeros", "weights", "sparsity"], layers))
        model = self._config.program.model_record(recipe)
        return {"key": level.key, "code": redact(self._config.code)} | model | exported

    def _layers(self, level: Level) -> dict[str, list[int]]:
        """Each layer's non-zeros, and its size in the dense model, since a layer that lost channels holds no zeros."""
        own = self._levels.run(level).result
        dense = self._levels.run(level.dense).result
        assert own is not None and dense is not None
        if level.cut and level.cut.structure == "layers":  # those that stay are whole, and have new numbers
            return own["layers"]
        return {name: [left, dense["layers"][name][1]] for name, (left, _) in own["layers"].items()}

    def _figures(self, level: Level, shipped: Level, record: ModelRecord) -> ChosenLevel:
        """The validation scores are those of `level`. All else is measured on the model that is handed out."""
        own = self._levels.run(shipped).result
        dense = self._levels.run(shipped.dense).result
        assert own is not None and dense is not None
        return ChosenLevel(
            key=level.key,
            level=level.number,
            seed=level.seed,
            on_all_rows=shipped is not level,
            sparsity=own["metrics"]["sparsity"],
            nonzeros=own["metrics"]["nonzeros"],
            dense_nonzeros=dense["metrics"]["nonzeros"],
            bytes=own["metrics"]["bytes"],
            dense_bytes=dense["metrics"]["bytes"],
            latency_ms=record["latency_ms"],
            dense_latency_ms=record["dense_latency_ms"],
            speed_up=record["speed_up"],
            score=self._levels.run(level).score,
            dense_score=self._levels.run(level.dense).score,
            test_score=objective_on_test(self._config, record["test"]),
            dense_test_score=objective_on_test(self._config, record["dense_test"]),
            layers=self._layers(shipped),
        )
