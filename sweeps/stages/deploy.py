"""The deploy stage: export the candidates, score and time each file, and hand out the fastest or the smallest."""

import math
from dataclasses import dataclass
from typing import Any

from sweeps.config.identity import digest
from sweeps.config.recipes import Recipe
from sweeps.errors import SweepError
from sweeps.protocol import Job
from sweeps.results.deploy_records import COLUMNS, Candidate, Deployed, DeployRecord
from sweeps.results.repair import checksums, damaged_file, readable_record
from sweeps.results.trial import Trial
from sweeps.stages.context import Context
from sweeps.stages.deploy_levels import Checkpoint, deploy_recipe, leaders, train_checkpoints, uses_own_schedule
from sweeps.stages.levels import dense_level
from trainables.csv_text import rows_csv
from trainables.pruning.levels import plan_chains
from trainables.pruning.settings import PruningSettings
from trainables.settings import parse
from trainables.storage import Location

HANDED_OUT = ("export.json", "model.onnx", "model.pt2", "candidates.csv")


@dataclass(frozen=True)
class _File:
    """One candidate. `record` is the `export.json` of the folder, which the checkpoint's precisions share."""

    checkpoint: Checkpoint
    folder: Location
    record: dict[str, Any]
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
        return f"candidates/{self.folder.name}/{self.name}"


def withdraw(context: Context) -> None:
    """Delete what was handed out for an earlier winner. The candidates stay."""
    for name in HANDED_OUT:
        (context.folder / "deploy" / name).delete()


class Deploy:
    """It is made before the search, and then checks that the baseline can be exported."""

    def __init__(self, context: Context) -> None:
        self.context, self.settings = context, context.config.settings.deploy
        self.folder = context.folder / "deploy"
        found = self._check()
        self.first_form: int = found["form"]
        pruning = context.config.settings.pruning
        self.prunes = not found["no_cut"] if uses_own_schedule(context) else pruning.on
        self._note_no_onnx("The model", found)
        if found["no_cut"]:
            context.status.note(f"deploy prunes nothing. {found['no_cut']}")
        if pruning.on and pruning.structure != "channels":
            context.status.note("Zeros make an exported file neither smaller nor faster. pruning=channels does.")

    def run(self, winner: Trial | None) -> None:
        """`winner` is None if the user's own checkpoint is pruned."""
        checkpoints = train_checkpoints(self.context, leaders(self.context, winner) if winner else [], self.prunes)
        files = [file for checkpoint in checkpoints for file in self._files(checkpoint)]
        if not files or files[0].checkpoint is not checkpoints[0] or checkpoints[0].level:
            raise SweepError("There is nothing to deploy: the dense model could not be exported. The notes say why.")
        timing = digest([[file.path, file.record["files"]] for file in files] + [self.settings.threads])
        rows = [self._row(file, ms) for file, ms in zip(files, self._latencies(files, timing), strict=True)]
        best = min((row["score"] for row in rows), key=self.context.objective.cost)
        chosen = self._choose(rows, best)
        rows[chosen]["chosen"] = True
        for index in (0, chosen):
            rows[index]["test_score"] = self._test_score(files[index])
        deployed = Deployed(
            goal=self.settings.goal,
            winner=winner.number if winner else None,
            file="model." + files[chosen].name.rpartition(".")[2],
            batch_size=self.settings.batch_size,
            threads=self.settings.threads,
            best_score=best,
            allowance=self.settings.allowance(best),
            chosen=rows[chosen],
            dense=rows[0],
        )
        self._hand_out(files[chosen], deployed, rows)
        self.context.writer.summary["deploy"] = deployed

    def _job(self, step: str, label: str, recipe: Recipe, **arguments: Any) -> Job:
        arguments |= {"step": step, "train": recipe.train, "deploy": self.settings}
        return self.context.job("deploy", label, recipe, arguments)

    def _check(self) -> dict[str, Any]:
        context, level = self.context, None
        recipe = deploy_recipe(context, context.config.baseline)
        dense = dense_level(context, recipe, None)
        if uses_own_schedule(context):
            level = plan_chains(dense, parse(PruningSettings, recipe.pruning))[0].levels[-1]
        file, key = self.folder / "candidates" / "check.json", [dense.key, bool(level), self.settings.batch_size]
        # A model that needed a fallback is tried again, since a library may have been mended.
        if (found := readable_record(file)) is None or found["key"] != key or found["no_onnx"]:
            context.status.begin("checking that the model can be exported")
            found = context.run(self._job("check", "the export of the baseline", recipe, level=level)) | {"key": key}
            file.write_json(found)
        return found

    def _note_no_onnx(self, what: str, found: dict[str, Any]) -> None:
        if found["no_onnx"]:
            self.context.status.note(
                f"{what} cannot be exported to ONNX ({found['no_onnx']}), so deploy uses torch.export, without int8."
            )

    def _files(self, checkpoint: Checkpoint) -> list[_File]:
        """A checkpoint that fails is left out, and tried again by the next command."""
        status = self.context.status
        folder = self.folder / "candidates" / digest([checkpoint.key, self.settings.batch_size, self.first_form], 10)
        if (record := readable_record(folder / "export.json")) is None or damaged_file(folder):
            status.begin(f"exporting {checkpoint}")
            folder.delete()
            arguments = {"weights": checkpoint.weights, "folder": folder.uri, "form": self.first_form}
            job = self._job("export", f"exporting {checkpoint}", checkpoint.recipe, **arguments)
            outcome = self.context.attempt(job)
            if outcome.failure:
                status.note(f"deploy leaves out {checkpoint}: {outcome.failure.message}")
                return []
            record = outcome.result | {"files": checksums(folder)}
            (folder / "export.json").write_json(record)
        self._note_no_onnx(str(checkpoint).capitalize(), record)
        if record["no_int8"]:
            status.note(f"deploy has no int8 file for some models: {record['no_int8']}")
        files = [_File(checkpoint, folder, record, precision) for precision in record["precisions"]]
        for file in (file for file in files if not _is_finite(file.score)):
            status.note(f"deploy leaves out {checkpoint} in {file.precision}, whose score is not finite.")
        return [file for file in files if _is_finite(file.score)]

    def _latencies(self, files: list[_File], key: str) -> list[float]:
        """All files are timed in one job, so the other slots are idle. A later command finds the same figures."""
        record = self.folder / "candidates" / "latencies.json"
        if (stored := readable_record(record)) is None or stored["key"] != key:
            self.context.status.begin(f"timing {len(files)} files")
            places = [(file.folder.uri, file.name) for file in files]
            job = self._job("time", "timing the files", files[0].checkpoint.recipe, files=places)
            record.write_json(stored := {"key": key, "latency_ms": self.context.run(job)})
        return stored["latency_ms"]

    def _row(self, file: _File, latency_ms: float) -> Candidate:
        return Candidate(
            trial=file.checkpoint.trial,
            sparsity=file.checkpoint.sparsity,
            precision=file.precision,
            score=file.score,
            bytes=file.record["files"][file.name][0],
            latency_ms=latency_ms,
            chosen=False,
            file=file.path,
        )

    def _choose(self, rows: list[Candidate], best: float) -> int:
        cost = self.context.objective.cost

        def rank(index: int) -> tuple[bool, float, float]:
            row = rows[index]
            outside = cost(row["score"]) - cost(best) > self.settings.allowance(best) + 1e-12
            return outside, row["latency_ms"] if self.settings.goal == "fastest" else row["bytes"], cost(row["score"])

        return min(range(len(rows)), key=rank)

    def _test_score(self, file: _File) -> float | None:
        own = file.record["precisions"][file.precision]
        if "test_score" not in own:
            self.context.status.begin("scoring on the test set")
            arguments = {"weights": file.checkpoint.weights, "form": file.record["form"]}
            job = self._job("test", "the test", file.checkpoint.recipe, file=(file.folder / file.name).uri, **arguments)
            own["test_score"] = self.context.run(job)
            (file.folder / "export.json").write_json(file.record)
        return own["test_score"]

    def _hand_out(self, file: _File, deployed: Deployed, rows: list[Candidate]) -> None:
        withdraw(self.context)
        (self.folder / deployed["file"]).write((file.folder / file.name).read())
        table = rows_csv(COLUMNS, ([row.get(column) for column in COLUMNS] for row in rows))
        (self.folder / "candidates.csv").write(table)
        record = DeployRecord(**deployed, candidates=rows, data_fields=file.record["data_fields"])
        (self.folder / "export.json").write_json(record, indent=2)


def _is_finite(score: float | None) -> bool:
    return score is not None and math.isfinite(score)
