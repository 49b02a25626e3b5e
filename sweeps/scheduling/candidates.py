"""The files among which the deploy stage chooses. Each is made, scored, timed and tested when first asked for."""

import math
import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from sweeps.config.checked import Config
from sweeps.config.recipes import Recipe
from sweeps.identity import digest
from sweeps.programs.task.jobs import CandidatesJob, DeployJob, ScoreFileJob, TimeFilesJob
from sweeps.results.exports import CandidateFile, CandidatesRecord, ExportFolder, candidates_folder, deploy_folder
from sweeps.results.records import Candidate
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.dispatch import Dispatcher
from sweeps.scheduling.status import Status
from trainables.export.settings import FULL
from trainables.pruning.levels import Level
from trainables.storage import Location

J = TypeVar("J", bound=DeployJob)


@dataclass(frozen=True, eq=False)
class Checkpoint:
    """Weights to export. `trial` is None for the user's own. The key of `level` stands for all that decides them.

    `score` and `nonzeros` are known if the level has run.
    """

    trial: int | None
    recipe: Recipe
    level: Level
    weights: str
    sparsity: float = 0.0
    score: float | None = None
    nonzeros: int | None = None

    def __str__(self) -> str:
        whose = "the checkpoint" if self.trial is None else f"trial {self.trial}"
        name = f"level {self.level.number} of {whose}" if self.level.number else whose
        return f"{name} on all rows" if self.level.fold is None else name

    def is_cut_from(self, other: "Checkpoint") -> bool:
        level = self.level.parent
        while level and level.key != other.level.key:
            level = level.parent
        return level is not None


@dataclass(frozen=True, eq=False)
class File:
    """One candidate: a checkpoint in one precision."""

    checkpoint: Checkpoint
    folder: ExportFolder[CandidatesRecord]
    record: CandidatesRecord
    precision: str

    @property
    def entry(self) -> CandidateFile:
        return self.record["precisions"][self.precision]

    @property
    def name(self) -> str:
        return self.entry["name"]

    @property
    def score(self) -> float:
        return self.entry["score"]

    @property
    def parts(self) -> list[str]:
        """Its name, and that of its external data if it has any."""
        return [name for name in (self.name, f"{self.name}.data") if name in self.record["files"]]

    @property
    def bytes(self) -> int:
        return sum(self.record["files"][name][0] for name in self.parts)

    @property
    def path(self) -> str:
        """Within `deploy/`."""
        return f"candidates/{self.folder.location.name}/{self.name}"


class CandidateFiles:
    """Has the slots make and measure files. What an earlier command has left in `deploy/` is not done again."""

    def __init__(self, config: Config, writer: ResultsWriter, status: Status, dispatcher: Dispatcher) -> None:
        self._settings = config.settings.deploy
        self._fold = config.settings.folds.count - 1
        self._writer = writer
        self._status = status
        self._dispatcher = dispatcher
        self._asked: dict[tuple[str, str], File | None] = {}
        self.processor = processor_name()
        self._timings = [self._earlier_latencies()]
        """For each set of files that was timed in turns, their milliseconds by path."""
        self.first_form = 0

    def job(self, kind: type[J], label: str, recipe: Recipe, **fields: Any) -> J:
        return kind(label=label, setup=self._dispatcher.setup(recipe), deploy=self._settings, fold=self._fold, **fields)

    def made(self) -> list[File]:
        """Return the files so far that were trained on the fold, and so have a score to choose by."""
        return [file for file in self._asked.values() if file and file.checkpoint.level.fold is not None]

    def was_asked(self, checkpoint: Checkpoint, precision: str) -> bool:
        return (checkpoint.level.key, precision) in self._asked

    def if_made(self, checkpoint: Checkpoint, precision: str) -> File | None:
        return self._asked.get((checkpoint.level.key, precision))

    def get(self, checkpoint: Checkpoint, precision: str = FULL) -> File | None:
        """Return a checkpoint's file, or None if it cannot have one in this precision."""
        if not self.was_asked(checkpoint, precision):
            self._asked[checkpoint.level.key, precision] = self._file(checkpoint, precision)
        return self._asked[checkpoint.level.key, precision]

    def _file(self, checkpoint: Checkpoint, precision: str) -> File | None:
        if precision == FULL:
            file = self._exported(checkpoint, FULL, None)
        elif (full := self.get(checkpoint)) is None or not full.name.endswith(".onnx"):
            return None
        elif precision in full.record["precisions"]:  # a folder may hold several
            file = File(checkpoint, full.folder, full.record, precision)
        else:
            file = self._exported(checkpoint, precision, full)
        if file and (file.score is None or not math.isfinite(file.score)):
            self._status.note(f"deploy leaves out {checkpoint} in {file.precision}, whose score is not finite.")
            return None
        return file

    def _exported(self, checkpoint: Checkpoint, precision: str, full: File | None) -> File | None:
        """Export and score a file, unless that is done. After a failure, the next command tries again."""
        status = self._status
        key = digest([checkpoint.level.key, self._settings.batch_size, self.first_form], 10)
        folder = candidates_folder(self._writer.folder, f"{key}-{precision}" if full else key)
        subject = f"{checkpoint} in {precision}" if full else str(checkpoint)

        def build(building: Location) -> dict[str, Any]:
            job = self.job(
                CandidatesJob,
                f"exporting {subject}",
                checkpoint.recipe,
                weights=checkpoint.weights,
                folder=building.uri,
                form=full.record["form"] if full else self.first_form,
                precision=precision,
                source=full.folder.location.uri if full else None,
            )
            outcome = self._dispatcher.attempt(job)
            if outcome.failure:
                raise _Failed(outcome.failure.message)
            return outcome.result

        if (record := folder.record()) is None or folder.damage():
            status.begin(f"exporting {subject}")
            try:
                record = folder.replace(build, status.note)
            except _Failed as reason:
                status.note(f"deploy leaves out {subject}: {reason}")
                return None
        note_no_onnx(status, str(checkpoint).capitalize(), record["no_onnx"])
        if not record["precisions"]:
            return None
        return File(checkpoint, folder, record, next(iter(record["precisions"])))

    def time(self, files: Sequence[File]) -> None:
        """Time the files in turns, unless they have been. It is one job, so that the other slots are idle."""
        by_path = {file.path: file for file in files}
        if any(by_path.keys() <= timing.keys() for timing in self._timings):
            return
        self._status.begin("timing the files")
        places = [(file.folder.location.uri, file.name) for file in by_path.values()]
        job = self.job(TimeFilesJob, "timing the files", files[0].checkpoint.recipe, files=places)
        self._timings.append(dict(zip(by_path, self._dispatcher.run(job), strict=True)))

    def latency_ms(self, file: File) -> float | None:
        """That of its quietest turn so far, or None if it has not been timed."""
        return min((timing[file.path] for timing in self._timings if file.path in timing), default=None)

    def _earlier_latencies(self) -> dict[str, float]:
        """Those in the last hand-out, unless it names another processor. The batch size is part of a file's path."""
        record = deploy_folder(self._writer.folder).record()
        if record is None or record["threads"] != self._settings.threads:
            return {}
        if record.get("processor", self.processor) != self.processor:
            return {}
        rows = [*record["candidates"], record["dense"], record["chosen"]]
        kept = [row for row in rows if (deploy_folder(self._writer.folder) / row["file"]).exists()]
        return {row["file"]: row["latency_ms"] for row in kept if row["latency_ms"] is not None}

    def test_score(self, file: File) -> float | None:
        if "test_score" not in file.entry:
            self._status.begin(f"checking {file.checkpoint} in {file.precision}")
            checkpoint = file.checkpoint
            place = (file.folder / file.name).uri
            fields = {"weights": checkpoint.weights, "file": place, "form": file.record["form"]}
            job = self.job(ScoreFileJob, "the test", checkpoint.recipe, **fields)
            file.entry["test_score"] = self._dispatcher.run(job)
            file.folder.amend(file.record)
        return file.entry["test_score"]

    def row(self, file: File) -> Candidate:
        row = Candidate(
            trial=file.checkpoint.trial,
            sparsity=file.checkpoint.sparsity,
            precision=file.precision,
            score=file.score,
            bytes=file.bytes,
            latency_ms=self.latency_ms(file),
            chosen=False,
            file=file.path,
        )
        if cut := file.checkpoint.level.cut:
            row["structure"] = cut.structure
        if "quantised" in file.entry:
            row["quantised"] = file.entry["quantised"]
        return row


def processor_name() -> str:
    """Return the model of this machine's CPU, as exactly as the system tells it."""
    listing = Path("/proc/cpuinfo")
    names = re.findall(r"^(?:model name|CPU part)\s*: (.*)", listing.read_text(), re.M) if listing.exists() else []
    return ", ".join(sorted(set(names))) or platform.processor() or platform.machine()


def note_no_onnx(status: Status, what: str, reason: str | None) -> None:
    if reason:
        status.note(f"{what} cannot be exported to ONNX ({reason}), so deploy uses torch.export, without int8.")


class _Failed(Exception):
    """A file could not be exported."""
