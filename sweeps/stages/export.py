"""The export stage: the winner in `best/` with its test score, and its refit on all rows in `refit/`."""

from collections.abc import Callable
from typing import Any

from sweeps.config.checked import Config
from sweeps.config.program import ExportPlan
from sweeps.errors import SweepError
from sweeps.identity import digest
from sweeps.programs.task.jobs import ScoreOnTestJob
from sweeps.redaction import redact
from sweeps.results.exports import ModelRecord, missed_checks, model_folder
from sweeps.results.spaces import trial_space
from sweeps.results.trial import Trial
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.dispatch import Dispatcher
from sweeps.scheduling.runs import Runs, refit_plan
from sweeps.scheduling.status import Status
from sweeps.summary import objective_on_test
from trainables.storage import Location

OF_THE_FOLDS = ("fold-", "report/", "out_of_fold.csv", "test_predictions.csv", "space.yaml")
"""The files in `best/` that do not belong to the model that was trained on all rows."""


def note_checks(status: Status, record: ModelRecord) -> None:
    """Say, in this and every later command, which converted files an export had to leave out."""
    missed = dict(missed_checks(record))
    for name, check in record.get("checks", {}).items():
        if check.get("note") and name not in missed:
            status.note(check["note"])


def refuse_missed_checks(path: str, record: ModelRecord) -> None:
    """End the command if a file does not give the score that was reported for it."""
    if notes := [check.get("note") or f"{path}/{name} misses its score." for name, check in missed_checks(record)]:
        raise SweepError("\n".join([*notes, f"So {path}/ must not be used, and is not in MLflow's registry."]))


class WinnerExport:
    def __init__(
        self, config: Config, writer: ResultsWriter, status: Status, dispatcher: Dispatcher, runs: Runs
    ) -> None:
        self._config = config
        self._writer = writer
        self._status = status
        self._dispatcher = dispatcher
        self._runs = runs
        self._best = model_folder(writer.folder, "best")

    def export(self, winner: Trial, weights: Callable[[], Location] | None = None) -> ModelRecord:
        """Fill `best/`, unless it already holds this winner. `weights` gives a file in place of the trial's folds."""
        record = self._best.record()
        if not self._describes(record, winner):
            record = self._replace_best(winner, weights)
        assert record is not None
        note_checks(self._status, record)
        return record

    def validated_weights(self) -> Location:
        """The winner's weights that have not trained on the rows which pruning validates on."""
        folds = self._config.settings.folds.count
        return self._best / (f"fold-{folds - 1}/model.safetensors" if folds > 1 else "model.safetensors")

    def score_baseline(self, baseline: Trial | None, winner: Trial, best: ModelRecord) -> dict[str, float]:
        """The baseline's metrics on the test set. With folds it is first trained on all rows, as the winner was."""
        if baseline is winner:
            return best["test"]
        if not best["test"] or baseline is None or baseline.state != "complete":
            return {}
        file = self._writer.folder.trial(baseline.number) / "test.json"
        if (stored := file.read_json()) and stored["problem"] == self._problem:
            return stored["test"]
        try:
            fold = None if len(baseline.runs) > 1 else 0
            weights = self._runs.on_all_rows(baseline) if fold is None else self._runs.output(baseline, fold)
            setup = self._dispatcher.setup(self._config.recipe(baseline.values))
            job = ScoreOnTestJob(label="scoring the baseline", setup=setup, weights=weights.uri, fold=fold)
            metrics = self._dispatcher.run(job)
        except SweepError as error:  # the winner is saved, and must still get its summary
            self._status.note(f"The baseline has no test score. {error.reason}")
            return {}
        file.write_json({"problem": self._problem, "test": metrics})
        self._runs.discard_refit(baseline)
        return metrics

    def refit(self, winner: Trial, best: ModelRecord) -> None:
        """Fill `refit/` if that is asked for. One of this winner is kept, and one of an earlier winner is withdrawn."""
        folder = model_folder(self._writer.folder, "refit")
        record = folder.record()
        if not self._describes(record, winner):
            if not self._config.settings.refit:
                folder.withdraw(self._status.note)
                return
            self._status.begin("training the winner on all rows")
            record = folder.replace(lambda building: self._build_refit(winner, best, building), self._status.note)
            self._runs.discard_refit(winner)
        assert record is not None
        note_checks(self._status, record)
        refuse_missed_checks("refit", record)
        self._writer.summary["refit"] = {
            "trial": winner.number,
            "epochs": refit_plan(winner.runs).epochs,
            "test_score": objective_on_test(self._config, record["test"]),
        }

    @property
    def _problem(self) -> str:
        """Changes whenever the user accepts a change of the data, the code or the settings."""
        return digest(self._writer.manifest["changes"])

    def _describes(self, record: ModelRecord | None, trial: Trial) -> bool:
        return record is not None and (record["trial"], record["problem"]) == (trial.number, self._problem)

    def _replace_best(self, winner: Trial, weights: Callable[[], Location] | None) -> ModelRecord:
        self._status.begin("saving the winner")
        outputs = [weights()] if weights else [self._runs.output(winner, fold) for fold in range(len(winner.runs))]
        refit = self._runs.on_all_rows(winner) if len(outputs) > 1 else None

        def build(building: Location) -> dict[str, Any]:
            record = self._build("best", "saving the winner", winner, outputs, refit, building)
            (building / "space.yaml").write(trial_space(self._config, winner.values))
            manifest = self._writer.manifest
            if record["test"]:
                manifest["test_scorings"] += 1
                self._writer.save_manifest()
            (self._writer.folder / "summary.json").delete()  # it must not outlast the model that it describes
            return record

        record = self._best.replace(build, self._status.note)
        self._runs.discard_refit(winner)
        return record

    def _build_refit(self, winner: Trial, best: ModelRecord, building: Location) -> dict[str, Any]:
        if len(winner.runs) == 1:
            refit = self._runs.on_all_rows(winner)
            return self._build("refit", "saving the refit", winner, [], refit, building) | {"report": {}}
        # With folds, `best/` already holds such a model.
        self._best.copy_files(building, [name for name in best["files"] if not name.startswith(OF_THE_FOLDS)])
        shared = ("trial", "problem", "code", "task", "test", "interface")
        return {name: value for name, value in best.items() if name in shared} | {"report": {}}

    def _build(
        self, path: str, label: str, trial: Trial, outputs: list[Location], refit: Location | None, building: Location
    ) -> dict[str, Any]:
        """Let the program write its export into `building`, and return the whole record."""
        config = self._config
        recipe = config.recipe(trial.values)
        plan = ExportPlan(label, recipe, outputs, refit, building, self._writer.folder / path)
        exported = config.program.export(self._dispatcher.setup(recipe), plan, self._dispatcher.run)
        return {"trial": trial.number, "problem": self._problem, "code": redact(config.code)} | exported
