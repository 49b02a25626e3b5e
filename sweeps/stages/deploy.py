"""The deploy stage: export the candidates, score and time each file, and hand out the fastest or the smallest."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

from sweeps.config.checked import Config
from sweeps.config.recipes import Recipe
from sweeps.errors import SweepError
from sweeps.identity import digest
from sweeps.programs.task.jobs import CandidatesJob, DeployCheckJob, ScoreFileJob, TimeFilesJob
from sweeps.results.exports import CandidatesRecord, ExportFolder, candidates_folder, deploy_folder, model_folder
from sweeps.results.folder import readable_record
from sweeps.results.records import CANDIDATE_COLUMNS, Candidate, Deployed
from sweeps.results.retention import NO_LEVELS
from sweeps.results.standings import Standings
from sweeps.results.trial import Trial
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.dispatch import Dispatcher
from sweeps.scheduling.levels import Levels
from sweeps.scheduling.runs import Runs
from sweeps.scheduling.status import Status
from sweeps.stages.prune import TrialChains, planned_chains
from trainables.csv_text import rows_csv
from trainables.errors import SettingError
from trainables.pruning.levels import Level
from trainables.storage import Location

OWN_SCHEDULE = {"structure": "channels", "schedule": "iterative", "rate": 0.3, "sparsity": 0.9, "stop_early": True}
"""For a command without `pruning=`."""
OWN_CUTS: dict[str, dict[str, Any]] = {"smallest": {"allocation": "global"}, "fastest": {"round_to": 8}}
"""Bytes lie in the wide layers, which a global allocation cuts first. Time is spent in narrow ones too, and a CPU
computes channels in blocks of 8 or 16, so that 5 take as long as 8."""


def uses_own_schedule(config: Config) -> bool:
    """Whether the user has left the pruning to this stage. `pruning=none` asks for none at all."""
    return not config.settings.pruning.given("preset")


def deploy_recipe(config: Config, values: dict[str, Any]) -> Recipe:
    """A trial's recipe, with the pruning that gives its candidates. Controls and further seeds give none."""
    recipe = config.recipe(values)
    deploy = config.settings.deploy
    if uses_own_schedule(config):
        tolerance = deploy.model_dump(include={"tolerance", "tolerance_abs"})
        pruning = OWN_SCHEDULE | OWN_CUTS[deploy.goal] | tolerance | {"preset": "channels"}
        return dataclasses.replace(recipe, pruning=pruning)
    return dataclasses.replace(recipe, pruning=recipe.pruning | {"controls": [], "seeds": 1})


@dataclass(frozen=True)
class Checkpoint:
    """Weights to export. `trial` is None for the user's own. The key of `level` stands for all that decides them."""

    trial: int | None
    recipe: Recipe
    level: Level
    sparsity: float
    weights: str

    def __str__(self) -> str:
        whose = "the checkpoint" if self.trial is None else f"trial {self.trial}"
        name = f"level {self.level.number} of {whose}" if self.level.number else whose
        return f"{name} on all rows" if self.level.fold is None else name


@dataclass(frozen=True)
class File:
    """One candidate. The checkpoint's precisions share a folder, and its record."""

    checkpoint: Checkpoint
    folder: ExportFolder[CandidatesRecord]
    record: CandidatesRecord
    precision: str

    @property
    def name(self) -> str:
        return self.record["precisions"][self.precision]["name"]

    @property
    def score(self) -> float:
        return self.record["precisions"][self.precision]["score"]

    @property
    def path(self) -> str:
        """Within `deploy/`."""
        return f"candidates/{self.folder.location.name}/{self.name}"

    def quantisation_change(self) -> float:
        """Its score less that of the checkpoint's file in full precision, which comes first."""
        return self.score - next(iter(self.record["precisions"].values()))["score"]


class Deploy:
    """It is made before the search, and then checks that the baseline can be exported."""

    def __init__(
        self,
        config: Config,
        writer: ResultsWriter,
        status: Status,
        dispatcher: Dispatcher,
        standings: Standings,
        runs: Runs,
        levels: Levels,
    ) -> None:
        self._config = config
        self._settings = config.settings.deploy
        self._cost = config.settings.objective[0].cost
        self._writer = writer
        self._status = status
        self._dispatcher = dispatcher
        self._standings = standings
        self._runs = runs
        self._levels = levels
        self._folder = deploy_folder(writer.folder)
        self._fold = config.settings.folds.count - 1

        found = self._check()
        pruning = config.settings.pruning
        self._first_form: int = found["form"]
        self._prunes = not found["no_cut"] if uses_own_schedule(config) else pruning.on
        self._note_no_onnx("The model", found["no_onnx"])
        if found["no_cut"]:
            status.note(f"deploy prunes nothing. {found['no_cut']}")
        if pruning.on and pruning.structure != "channels":
            status.note("Zeros make an exported file neither smaller nor faster. pruning=channels does.")

    def run(self, winner: Trial | None) -> None:
        """Choose among the files of the leading trials. `winner` is None if the user's own checkpoint is pruned."""
        checkpoints = self._checkpoints(self._leaders(winner) if winner else [])
        files = [file for checkpoint in checkpoints for file in self._files(checkpoint)]
        if not files or files[0].checkpoint is not checkpoints[0] or checkpoints[0].level.number:
            raise SweepError("There is nothing to deploy: the dense model could not be exported. The notes say why.")
        rows = self._rows(files, "latencies.json")
        best = min((row["score"] for row in rows), key=self._cost)
        allowance = self._settings.allowance(best)

        def is_within(index: int) -> bool:
            return self._cost(rows[index]["score"]) - self._cost(best) <= allowance + 1e-12

        goal = "latency_ms" if self._settings.goal == "fastest" else "bytes"
        within = list(filter(is_within, range(len(rows))))
        within.sort(key=lambda index: (rows[index][goal], self._cost(rows[index]["score"])))  # type: ignore[literal-required]
        if self._fold:
            index, shipped, shown = self._choose_on_all_rows(files, within, allowance, winner)
        else:
            index = within[0]
            shipped = [files[0], files[index]]
            shown = [rows[0], rows[index]]
        rows[index]["chosen"] = shown[1]["chosen"] = True
        for file, row in zip(shipped, shown, strict=True):
            row["test_score"] = self._test_score(file)

        deployed = Deployed(
            goal=self._settings.goal,
            winner=winner.number if winner else None,
            file="model." + shipped[1].name.rpartition(".")[2],
            batch_size=self._settings.batch_size,
            threads=self._settings.threads,
            best_score=best,
            allowance=allowance,
            on_all_rows=self._fold > 0,
            chosen=shown[1],
            dense=shown[0],
        )
        self._hand_out(shipped[1], deployed, rows)
        self._writer.summary["deploy"] = deployed

    def _job_fields(self, label: str, recipe: Recipe) -> dict[str, Any]:
        return {"label": label, "setup": self._dispatcher.setup(recipe), "deploy": self._settings, "fold": self._fold}

    def _check(self) -> dict[str, Any]:
        """Export the untrained baseline, unless an earlier command has."""
        config = self._config
        recipe = deploy_recipe(config, config.baseline)
        level = None
        if uses_own_schedule(config):
            level = planned_chains(config, self._writer.manifest, recipe)[0].levels[-1]
        file = self._folder / "candidates" / "check.json"
        key = [self._levels.dense(recipe).key, bool(level), self._settings.batch_size]
        found = readable_record(file)
        # A model that needed a fallback is tried again, since a library may have been mended.
        if found is None or found["key"] != key or found["no_onnx"]:
            self._status.begin("checking that the model can be exported")
            job = DeployCheckJob(**self._job_fields("the export of the baseline", recipe), level=level)
            found = self._dispatcher.run(job) | {"key": key}
            file.write_json(found)
        return found

    def _note_no_onnx(self, what: str, reason: str | None) -> None:
        if reason:
            self._status.note(
                f"{what} cannot be exported to ONNX ({reason}), so deploy uses torch.export, without int8."
            )

    def _leaders(self, winner: Trial) -> list[Trial]:
        """The winner first. With several objectives, the whole Pareto front leads unless `deploy.leaders` is given."""
        standings = self._standings
        ranking = standings.ranking()
        if (number := self._settings.trial) is not None:
            if named := [trial for trial in ranking if trial.number == number]:
                return named
            complete = ", ".join(str(trial.number) for trial in ranking[:20])
            problem = f"deploy.trial={number} is not a complete trial."
            raise SettingError(problem, "deploy.trial", f"These are, best first: {complete}.")
        count = self._settings.leaders
        if len(standings.objectives) > 1:
            ranking = [standings.trials[number] for number in standings.front()]
            count = count if self._settings.given("leaders") else len(ranking)
        confirmation = self._writer.summary.get("confirmation")
        broken = confirmation["broken"] if confirmation else []
        return [winner, *(trial for trial in ranking if trial is not winner and trial.number not in broken)][:count]

    def _checkpoints(self, trials: list[Trial]) -> list[Checkpoint]:
        """Each trial's dense model and its levels, trained if need be. Without `trials`, `pruning.checkpoint`'s."""
        config = self._config
        starts: list[tuple[Recipe, int | None, str | None]] = []
        for trial in trials:
            source = None if config.searches_pruning else self._runs.output(trial, self._fold).uri
            starts.append((deploy_recipe(config, trial.values), trial.number, source))
        if not trials:
            starts.append((deploy_recipe(config, config.baseline), None, config.settings.pruning.checkpoint))
        levels = self._levels
        if not self._prunes:
            return [
                Checkpoint(number, recipe, levels.dense(recipe, source), 0.0, str(source))
                for recipe, number, source in starts
            ]

        owners = [TrialChains(config, self._status, levels, *start, stage="deploy") for start in starts]
        for owner in owners:
            for level in owner.needed():
                levels.forget_lost_lineage(level)
        self._status.begin("pruning the candidates")
        levels.train(owners)
        found: dict[str, Checkpoint] = {}
        for owner in owners:
            for _, level in owner.wanted_levels():
                if levels.run(level).complete:
                    found.setdefault(level.key, self._checkpoint(owner.trial, owner.recipe, level))
        return list(found.values())

    def _checkpoint(self, trial: int | None, recipe: Recipe, level: Level) -> Checkpoint:
        result = self._levels.run(level).result
        assert result is not None
        return Checkpoint(trial, recipe, level, result["metrics"]["sparsity"], self._levels.weights(level).uri)

    def _files(self, checkpoint: Checkpoint) -> list[File]:
        """Export a checkpoint, unless that is done. One that fails is left out, and tried again by the next command."""
        status = self._status
        key = digest([checkpoint.level.key, self._settings.batch_size, self._first_form], 10)
        folder = candidates_folder(self._writer.folder, key)

        def build(building: Location) -> dict[str, Any]:
            fields = self._job_fields(f"exporting {checkpoint}", checkpoint.recipe)
            job = CandidatesJob(**fields, weights=checkpoint.weights, folder=building.uri, form=self._first_form)
            outcome = self._dispatcher.attempt(job)
            if outcome.failure:
                raise _LeftOut(outcome.failure.message)
            return outcome.result

        if (record := folder.record()) is None or folder.damage():
            status.begin(f"exporting {checkpoint}")
            try:
                record = folder.replace(build, status.note)
            except _LeftOut as reason:
                status.note(f"deploy leaves out {checkpoint}: {reason}")
                return []
        self._note_no_onnx(str(checkpoint).capitalize(), record["no_onnx"])
        if record["no_int8"]:
            status.note(f"deploy has no int8 file for some models: {record['no_int8']}")
        files = []
        for precision, own in record["precisions"].items():
            if own["score"] is not None and math.isfinite(own["score"]):
                files.append(File(checkpoint, folder, record, precision))
            else:
                status.note(f"deploy leaves out {checkpoint} in {precision}, whose score is not finite.")
        return files

    def _rows(self, files: list[File], name: str) -> list[Candidate]:
        """Time the files in one job, so that the other slots are idle. A later command finds the figures in `name`."""
        key = digest([[file.path, file.record["files"]] for file in files] + [self._settings.threads])
        stored = readable_record(self._folder / "candidates" / name)
        if stored is None or stored["key"] != key:
            self._status.begin(f"timing {len(files)} files")
            places = [(file.folder.location.uri, file.name) for file in files]
            job = TimeFilesJob(**self._job_fields("timing the files", files[0].checkpoint.recipe), files=places)
            stored = {"key": key, "latency_ms": self._dispatcher.run(job)}
            (self._folder / "candidates" / name).write_json(stored)
        return [
            Candidate(
                trial=file.checkpoint.trial,
                sparsity=file.checkpoint.sparsity,
                precision=file.precision,
                score=file.score,
                bytes=file.record["files"][file.name][0],
                latency_ms=latency_ms,
                chosen=False,
                file=file.path,
            )
            for file, latency_ms in zip(files, stored["latency_ms"], strict=True)
        ]

    def _choose_on_all_rows(
        self, files: list[File], within: list[int], allowance: float, winner: Trial | None
    ) -> tuple[int, list[File], list[Candidate]]:
        """The first of the candidates `within` the tolerance whose twin on all rows can be handed out.

        Also returns the twins of the dense file and of that one, and their rows, which have the fold's scores.
        """
        dense = self._twin(files[0], winner)
        for index in within:
            twin = self._twin(files[index], winner)
            if dense is None or twin is None:
                continue
            # The twin has trained on the validation rows, but they still show what quantising costs it.
            if self._cost(twin.quantisation_change() - files[index].quantisation_change()) > allowance + 1e-12:
                continue
            rows = self._rows([dense, twin], "latencies-on-all-rows.json")
            rows[0]["score"] = files[0].score
            rows[1]["score"] = files[index].score
            return index, [dense, twin], rows
        raise SweepError("There is nothing to deploy: no model that trained on all rows could be exported.")

    def _twin(self, file: File, winner: Trial | None) -> File | None:
        """The same candidate, trained on all rows as `best/` was."""
        checkpoint = file.checkpoint
        assert checkpoint.trial is not None
        trial = self._writer.trials[checkpoint.trial]
        best = model_folder(self._writer.folder, "best")
        source = (best / "model.safetensors" if trial is winner else self._runs.on_all_rows(trial)).uri
        if self._prunes:
            level = self._levels.on_all_rows(checkpoint.level, source)
            self._levels.ensure(level, checkpoint.recipe, NO_LEVELS)
            twin = self._checkpoint(checkpoint.trial, checkpoint.recipe, level)
        else:
            twin = dataclasses.replace(
                checkpoint, level=dataclasses.replace(checkpoint.level, fold=None), weights=source
            )
        return next((one for one in self._files(twin) if one.precision == file.precision), None)

    def _test_score(self, file: File) -> float | None:
        own = file.record["precisions"][file.precision]
        if "test_score" not in own:
            self._status.begin("scoring on the test set")
            checkpoint = file.checkpoint
            fields = self._job_fields("the test", checkpoint.recipe)
            place = (file.folder / file.name).uri
            job = ScoreFileJob(**fields, weights=checkpoint.weights, file=place, form=file.record["form"])
            own["test_score"] = self._dispatcher.run(job)
            file.folder.amend(file.record)
        return own["test_score"]

    def _hand_out(self, file: File, deployed: Deployed, rows: list[Candidate]) -> None:
        def build(building: Location) -> dict[str, Any]:
            (file.folder / file.name).copy_file_to(building / deployed["file"])
            cells = ([row.get(column) for column in CANDIDATE_COLUMNS] for row in rows)
            (building / "candidates.csv").write(rows_csv(CANDIDATE_COLUMNS, cells))
            return {**deployed, "candidates": rows, "data_fields": file.record["data_fields"]}

        self._folder.replace(build, self._status.note)


class _LeftOut(Exception):
    """A checkpoint could not be exported."""
