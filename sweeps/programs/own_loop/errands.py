"""What is done to an attached model inside the script's own process, where its class is.

Each errand gets the model as a `RecordedTask`, and does on it what a task's job does. The checks here show that a file
gives the model's outputs on recorded inputs. Its score is then taken by the script's own validation.
"""

import dataclasses
from typing import Any, cast

from sweeps.programs.task.deploying import deploy_step
from sweeps.programs.task.exporting import PROGRAM, export_program, open_checkpoint, write_pruned_weights
from sweeps.programs.task.inputs import JobInputs
from sweeps.programs.task.jobs import DeployJob, ExportPrunedJob
from sweeps.results.verdict import holds_part
from trainables.attached.loading import STAND_IN
from trainables.attached.recorded import Call, RecordedTask, ScoredTask
from trainables.checks.files import FileChecks, LeftOut, brief
from trainables.data.parts import Data
from trainables.errors import SettingError
from trainables.export.calls import seeded
from trainables.export.hf import export_pretrained
from trainables.models.state import in_mode
from trainables.models.weights import fingerprint, read_weights
from trainables.pruning.levels import Level
from trainables.pruning.measure import compare_latency, example_batch, measure_level
from trainables.pruning.pruner import Rehearsal, level_spec
from trainables.settings import Objective
from trainables.storage import Location
from trainables.training.comparison import Finding, output_gap
from trainables.training.evaluation import Evaluator
from trainables.training.parallel import Ranks
from trainables.training.spec import Callbacks


class OutputChecks(FileChecks):
    """Its scores only stand for the outputs, so they are not recorded."""

    def __init__(self, evaluator: Evaluator, task: RecordedTask, title: str) -> None:
        super().__init__(evaluator, task.fold().sets["val"], {}, STAND_IN.metric, title)

    def leave_out(self, name: str, shown_as: str, error: Exception) -> None:
        self.record(name, Finding("left_out"), f"There is no {self.title}/{shown_as}: {brief(error)}.")

    def record(self, name: str, finding: Finding, note: str | None = None) -> None:
        super().record(name, Finding(finding.outcome), note)


def _inputs(task: RecordedTask) -> JobInputs:
    objective = Objective(metric="val/size", mode="min") if isinstance(task, ScoredTask) else STAND_IN
    # The jobs ask their data for nothing but a fold, which this task gives itself.
    return JobInputs(task, cast(Data, task), objective, Ranks(), Callbacks(pulse=task.pulse))


def rehearse(level: Level, task: RecordedTask) -> None:
    """Make a level's cut on the untrained model."""
    spec = level_spec(task, STAND_IN, dataclasses.replace(level, train=task.train_settings))
    Rehearsal(spec, level, task.fold(), Ranks()).start({})


def measure(file: str, task: RecordedTask) -> dict[str, Any]:
    """Count and time the model with a level's weights."""
    evaluator = open_checkpoint(_inputs(task), task.train_settings, file)[1]
    return measure_level(evaluator, task.fold(), read_weights(Location(file)))


def export_best(file: str, folder: str, task: RecordedTask) -> dict[str, Any]:
    """Write the converted forms of a trial's weights."""
    weights, evaluator = open_checkpoint(_inputs(task), task.train_settings, file)
    checks = OutputChecks(evaluator, task, "best")
    export_pretrained(checks, weights, Location(folder))
    return _with_program(checks, task, Location(folder))


def export_pruned(job: ExportPrunedJob, task: RecordedTask) -> dict[str, Any]:
    """Write a pruned model's files, and time it against the dense one."""
    inputs = _inputs(task)
    weights, evaluator = open_checkpoint(inputs, task.train_settings, job.pruned)
    checks = OutputChecks(evaluator, task, "pruned")
    write_pruned_weights(checks, weights, Location(job.folder))
    dense = open_checkpoint(inputs, task.train_settings, job.dense)[1].model
    latency = compare_latency(evaluator, dense, example_batch(evaluator, task.fold()), seconds=1.0)
    return _with_program(checks, task, Location(job.folder)) | latency


def _with_program(checks: OutputChecks, task: RecordedTask, folder: Location) -> dict[str, Any]:
    """Write `model.pt2`, and return the record's part. `scoring` stands for the rows that the script validates on."""
    try:
        called = _as_one_call(task)
    except LeftOut as error:
        checks.leave_out(PROGRAM, PROGRAM, error)
    else:
        own = OutputChecks(dataclasses.replace(checks.evaluator, task=called), called, checks.title)
        export_program(own, example_batch(own.evaluator, called.fold()), folder)
        checks.findings |= own.findings
        if (part := _held_part(called)) and (folder / PROGRAM).exists():
            checks.record(PROGRAM, Finding("same"), holds_part(f"{checks.title}/{PROGRAM}", part))
    return {"checks": checks.as_json(), "scoring": fingerprint(task.pattern[0].tensors(task.template))}


def deploy(job: DeployJob, task: RecordedTask) -> tuple[Any, bool]:
    """Do a step of the deploy stage. Also returns whether its files can take the model's place in the script."""
    try:
        called = _as_one_call(task)
    except LeftOut as error:
        raise SettingError(f"deploy cannot export this model: {error}.", "deploy", "Set deploy=none.") from None

    own = dataclasses.replace(job, setup=dataclasses.replace(job.setup, train=called.train_settings))
    found = deploy_step(_inputs(called), own)
    return found | ({"part": part} if (part := _held_part(called)) else {}), called is task


def _held_part(task: RecordedTask) -> str:
    """Name the part of the model that the script validates, and that a file holds, unless `forward` does the same."""
    call = task.pattern[0]
    if not call.path:
        return ""
    model = in_mode(task.model({}))
    own = seeded(model.get_submodule(call.path), *call.args, **call.kwargs)
    try:
        return call.path if output_gap(own, seeded(model, *call.args, **call.kwargs)) else ""
    except Exception:  # there may be no forward, or it may take other inputs
        return call.path


def _as_one_call(task: RecordedTask) -> RecordedTask:
    """Return the task of the one call that a graph file can hold.

    If the script calls parts of the model in turn, that is the model's `forward` on the first part's inputs.
    """
    first = task.pattern[0]
    if objects := [one for one in first.constants if not isinstance(one, bool | int | float | str | None)]:
        raise LeftOut(f"it is called with a {type(objects[0]).__name__}, and a file takes only tensors")
    if len(task.pattern) == 1:
        return task

    def of_whole(calls: Any) -> list[Call]:
        return [call._replace(path="") for call in calls if call.path == first.path]

    whole = RecordedTask(task.template, of_whole(task.validation), of_whole(task.training), task.tokenizer, task.pulse)
    try:
        seeded(in_mode(whole.model({})), *first.args, **first.kwargs)
    except Exception as error:
        parts = " and ".join(call.path or "the model" for call in task.pattern[:2])
        reason = (
            f"the script calls {parts} in turn, and the model's forward does not take those inputs ({brief(error)})"
        )
        raise LeftOut(reason) from error
    return whole
