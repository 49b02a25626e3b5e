"""The jobs on a model that a script or function has attached: its trials, levels, exports and deployed files.

Only the script can build the model and score it, so each step is a run of the script. A *visit* is such a run that is
thrown away: it ends at `attach` once an errand is done, or at its first report, which then scores the given weights.
All of a slot's ranks take the same steps, and the leader alone touches files.
"""

import contextlib
import copy
import dataclasses
import itertools
import json
import math
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from sweeps.config import keys
from sweeps.programs.failures import ScriptFailed
from sweeps.programs.own_loop import errands
from sweeps.programs.own_loop.curve import Curve
from sweeps.programs.own_loop.program import ExportWeightsJob, OwnLoopJob, RehearsalJob
from sweeps.programs.own_loop.retraining import ScriptRetraining
from sweeps.programs.own_loop.runner import Exchange, OwnLoopRunner, RunState, run_record, validations_of
from sweeps.programs.task.exporting import MODEL, PROGRAM, SPARSE_MODEL
from sweeps.programs.task.jobs import (
    CandidatesJob,
    DeployCheckJob,
    ExportPrunedJob,
    LevelJob,
    ScoreFileJob,
    TimeFilesJob,
)
from sweeps.protocol import Job, Setup
from sweeps.redaction import Secrets
from trainables.attached.order import Answer, Errand, LevelStart, Order, Score, Train
from trainables.attached.recorded import TRAINING
from trainables.errors import SettingError
from trainables.export import candidates
from trainables.models.state import is_dense
from trainables.models.weights import Weights, fingerprint, read_weights
from trainables.pruning.levels import Level
from trainables.seeds import Purpose, derive
from trainables.storage import Location
from trainables.training.comparison import ON_A_CPU, Finding, compare_scores
from trainables.training.history import Report
from trainables.training.parallel import Ranks
from trainables.training.precision import restored_flags
from trainables.training.spec import Callbacks

KEPT_RECORDINGS = 3
UNSEEN = (
    "No report of the script follows a validation of the model that it has attached, or of a copy of that model. "
    "Call the model after model.eval() or under torch.no_grad(), outside any compiled function, before each report."
)
UNMATCHED = (
    "So the reported score does not follow from the attached model's state_dict() alone. Report each validation's "
    "own score as it is made, and keep what the model learns in parameters and buffers."
)
IN_TRAINING_MODE = (
    "the script validates its model in training mode, in which dropout or batch norm changes the outputs. An exported "
    "model runs in eval mode, so it would not have the reported score"
)
CALL_EVAL = "Call model.eval() before validating."


@dataclass(frozen=True)
class Recording:
    """The `files` of the model's calls up to so many `reports`, and what else `attach` has seen meanwhile."""

    files: dict[str, bytes]
    answer: Answer
    reports: int


@dataclass(frozen=True)
class Visit:
    answer: Answer
    reports: list[Report]


class HoldingRunner(OwnLoopRunner):
    """`recordings` are those of the last few recipes. They hold the user's rows, so the results never get them.

    `scorings` are the visits that have scored weights, so that another file with the same ones needs no visit.
    """

    def __init__(self, ranks: Ranks, host: str) -> None:
        super().__init__(ranks, host)
        self.recordings: dict[str, Recording] = {}
        self.scorings: dict[str, Visit] = {}

    def run(self, job: OwnLoopJob, callbacks: Callbacks) -> Any:
        script = AttachedScript(self, job, callbacks)
        result = STEPS[type(job.work)](script, job.work) if job.work else script.train(job, Train())
        return result if self.ranks.leads else None


class AttachedScript:
    """The runs of the script that one job makes.

    `job` has the dense run's settings. `changed_args` are those of the level whose weights are scored.
    """

    def __init__(self, runner: HoldingRunner, job: OwnLoopJob, callbacks: Callbacks) -> None:
        self.job = job
        self.callbacks = callbacks
        self.metric = job.setup.objective.metric
        self.changed_args: dict[str, Any] = {}
        self._runner = runner

    def by_leader(self, step: Callable[[], Any]) -> Any:
        """Take a step on the leading rank, and give every rank its result."""
        ranks = self._runner.ranks
        return ranks.agree(step() if ranks.leads else None)

    def facts(self, weights: str) -> dict[str, Any]:
        return self.by_leader(lambda: read_weights(Location(weights)).facts)

    def as_trained(self, weights: str) -> dict[str, Any]:
        """Take the seed and arguments of the run that made these weights, which may decide its validation.

        Returns the weights' facts.
        """
        facts = self.facts(weights)
        self.job = replace(self.job, seed=facts.get("run_seed", self.job.seed))
        self.changed_args = facts.get("run_args", {})
        return facts

    def changed_job(self) -> OwnLoopJob:
        program = copy.deepcopy(self.job.setup.program)
        for name, value in self.changed_args.items():
            keys.put(program, f"args.{name}", value)
        return replace(self.job, setup=replace(self.job.setup, program=program))

    # Visits

    def visit(self, order: Order, reports: int = 1, seed: int | None = None) -> Visit:
        """Run the script with this order, up to so many reports."""
        ranks = self._runner.ranks
        needs_calls = isinstance(order, Errand) or (isinstance(order, Score) and bool(order.start or order.file))
        exchange = Exchange(order, self.calls() if needs_calls else {})
        callbacks = Callbacks(pauses=(reports,), go_on=lambda: False, pulse=self.callbacks.pulse)
        with tempfile.TemporaryDirectory(prefix="sweep-visit-") as temporary:
            job = self.changed_job() if isinstance(order, Score) and order.weights else self.job
            job = replace(job, folder=f"{temporary}/run", resumable=False, score="last", ruler=None, length=None)
            job = replace(job, seed=job.seed if seed is None else seed, setup=_offline(job.setup))
            with self._runner.ran(job, callbacks, exchange) as (_, curve):
                answer, heard = ranks.agree((exchange.answer, curve.reports[:reports]))
        visit = Visit(self._heard(answer), heard)
        if isinstance(order, Score) and order.records and visit.answer.rows:
            kept = list(self._runner.recordings.items())[1 - KEPT_RECORDINGS :]
            recording = Recording(ranks.agree(exchange.calls), visit.answer, reports)
            self._runner.recordings = dict(kept) | {self._recipe_key: recording}
        return visit

    def _heard(self, answer: Answer | None) -> Answer:
        """Pass on the notes of `attach`, and refuse code that has not called it."""
        if answer is None:
            raise SettingError(
                "pruning= and deploy= need the model, and this run did not attach one.",
                way_out="Add `model = trainables.attach(model)` before its optimiser is built, or attach its Trainer.",
            )
        for note in answer.notes:
            warnings.warn(note, stacklevel=1)
        return answer

    @property
    def _recipe_key(self) -> str:
        return json.dumps([self.job.sweep, self.job.setup.program, self.job.seed], sort_keys=True)

    def calls(self) -> dict[str, bytes]:
        """Return the first calls that the dense run makes of its model, in training and in validation."""
        key = self._recipe_key
        if key not in self._runner.recordings:
            self.score(Score(None))
        recording = self._runner.recordings[key]
        _refuse_changes(recording.answer)
        if recording.reports == 1 and not any(name.startswith(TRAINING) for name in recording.files):
            self.visit(Score(None, records=True), reports=2)  # it validates before it trains
        return self._runner.recordings[key].files

    def validates_in_training_mode(self) -> bool:
        """Whether the script's validation gives other outputs than the model does in eval mode."""
        self.calls()
        return self._runner.recordings[self._recipe_key].answer.needs_training_mode

    def score(self, order: Score) -> Visit:
        """Have the script's own validation score what the order names. The first such visit also records the calls."""
        is_plain = not (order.start or order.file or order.draw or (order.weights and self.changed_args))
        key = self._scoring_key(order)
        if key in self._runner.scorings:
            return self._runner.scorings[key]
        visit = self.visit(replace(order, records=is_plain and self._recipe_key not in self._runner.recordings))
        if not visit.answer.rows:
            raise SettingError(UNSEEN)
        if key:
            self._runner.scorings[key] = visit
        return visit

    def _scoring_key(self, order: Score) -> str | None:
        """Return all that decides a score of saved weights. Any other order has no key."""
        if not order.weights or order.start or order.file:
            return None
        content = self.by_leader(partial(_content_of, order.weights))
        return content and json.dumps([self._recipe_key, self.changed_args, order.draw, content], sort_keys=True)

    def score_of(self, visit: Visit) -> float:
        return visit.reports[0]["metrics"].get(self.metric, math.nan)

    def compare(self, order: Score, facts: dict[str, Any], first: Visit | None = None) -> Finding:
        """Compare what the script's validation gives for an order with the score that was reported for its weights."""
        first = first or self.score(order)
        visits = itertools.chain([first], (self.score(replace(order, draw=draw)) for draw in itertools.count(1)))
        # Unless other kernels have run, nothing is rounded otherwise, and no row can have been tipped.
        is_exact = first.answer.tolerance == ON_A_CPU and not (order.file or facts.get("compiled"))
        rows: Any = math.inf if is_exact else first.answer.rows
        expected = {self.metric: facts["score"]}
        return compare_scores(
            lambda: {self.metric: self.score_of(next(visits))}, expected, first.answer.tolerance, rows
        )

    def errand(self, work: Callable[..., Any], *args: Any) -> Any:
        """Call `work` inside the script, with these arguments and its model."""
        return self.visit(Errand(partial(work, *map(_without_setup, args)))).answer.result

    # Training

    def train(self, job: OwnLoopJob, order: Train) -> dict[str, Any]:
        """Run the script to its end or its halt, and keep the weights of its best report. Returns the run's record."""
        exchange = Exchange(order, self.calls() if order.start else {})
        with self._runner.ran(job, self.callbacks, exchange) as (folder, curve):
            answer, is_complete = self.by_leader(lambda: (exchange.answer, curve.result()["state"] == "complete"))
            if answer and self._heard(answer).problem:
                warnings.warn(f"The sweep saves no model of its own, since {answer.problem}.", stacklevel=1)
                self.by_leader(lambda: validations_of(job, folder).clear())
            elif is_complete:
                self._keep_weights(job, folder, curve)
            return self.by_leader(lambda: run_record(job, folder, curve))

    def _keep_weights(self, job: OwnLoopJob, folder: Path, curve: Curve) -> None:
        validations = validations_of(job, folder)
        match = self.by_leader(lambda: validations.chosen(curve.reports))
        if match is None:
            self.by_leader(validations.clear)
            return
        files = self.by_leader(lambda: [str(folder / name) for name in match.names])
        file = files[0] if match.is_certain else self._closest(files, match.score)

        def keep() -> None:
            state = RunState.read(Location(str(folder)))
            state.report = [report["time"] for report in curve.reports].index(match.time)
            state.weights = f"best-{state.report + 1}.safetensors"
            facts = {"score": match.score, "run_seed": job.seed, "run_args": self.changed_args}
            facts["updates"] = validations.updates
            _copy_weights(file, Location(str(folder)) / state.weights, facts)
            state.write(folder)
            validations.clear()

        self.by_leader(keep)

    def _closest(self, files: Sequence[str], score: float) -> str:
        """Of several weights that were validated for one report, as are a model and its average, find the report's."""
        gaps = {}
        for file in reversed(files):
            gap = abs(self.score_of(self.score(Score(file))) - score)
            gaps[file] = gap if math.isfinite(gap) else math.inf
            if gap == 0:
                break
        return min(gaps, key=gaps.__getitem__)


def _refuse_changes(answer: Answer) -> None:
    """Refuse a model that is no longer the one that was attached, since that is the one that is cut and exported."""
    if answer.misfit:
        problem = f"The script changes the model's layers after trainables.attach: {answer.misfit} is not as it was."
    elif answer.is_of_changed_model:
        problem = "The script changes what the model computes after trainables.attach, as by an attribute or a hook."
    else:
        return
    raise SettingError(problem, way_out="Call trainables.attach after the last such change.")


def _content_of(file: str) -> str | None:
    """Return what tells these weights from any others, or None if they hold more than ordinary tensors."""
    weights = read_weights(Location(file))
    if not all(map(is_dense, weights.tensors.values())):
        return None
    return json.dumps([fingerprint(weights.tensors), weights.facts.get("cuts") or []], sort_keys=True)


def _offline(setup: Setup) -> Setup:
    """A visit is no experiment, so it makes no run in W&B."""
    variables = setup.program.get("env") or {}
    if variables.get("WANDB_MODE", os.environ.get("WANDB_MODE")) == "disabled":
        return setup
    return replace(setup, program=setup.program | {"env": variables | {"WANDB_MODE": "offline"}})


def _without_setup(value: Any) -> Any:
    """A job goes to the script without the sweep's settings and secrets."""
    if not isinstance(value, Job):
        return value
    return replace(value, setup=replace(value.setup, program={}, secrets=Secrets()))


def _copy_weights(source: str, target: Location, facts: dict[str, Any], with_masks: bool = True) -> None:
    weights = read_weights(Location(source))
    Weights(weights.tensors, {"state": {}} | weights.facts | facts, weights.masks if with_masks else {}).write(target)


# Pruning


def rehearse(script: AttachedScript, job: RehearsalJob) -> None:
    script.errand(errands.rehearse, job.level)


def run_level(script: AttachedScript, job: LevelJob) -> dict[str, Any]:
    """Train or only score a level, and measure its size and its speed."""
    level = job.level
    script.job = replace(script.job, seed=level.seed)
    folder = Location(job.folder) / level.key
    with _naming_the_cut(level):
        record = _train_level(script, job) if level.trains and not level.source else _score_level(script, job)
    if record["state"] != "complete":
        return record
    figures = script.errand(errands.measure, (folder / record["weights"]).uri)
    return record | {"layers": figures.pop("layers"), "metrics": record["metrics"] | figures}


@contextlib.contextmanager
def _naming_the_cut(level: Level) -> Iterator[None]:
    """Say what a script that has run on the dense model is likely to have done, if it fails on the smaller one."""
    try:
        yield
    except Exception as error:
        is_bug = error.failure.kind == "bug" if isinstance(error, ScriptFailed) else type(error) is RuntimeError
        if not (is_bug and level.cut and level.cut.structure in ("channels", "layers")):
            raise
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise SettingError(
            f"With pruning.structure={level.cut.structure} the model has other shapes, and {reason}.",
            way_out="Load weights before trainables.attach, and make other instances by copy.deepcopy after it. "
            "Load a checkpoint of the run into the attached model, as Lightning's test(ckpt_path='best') does.",
        ) from error


def _level_start(script: AttachedScript, job: LevelJob) -> LevelStart | None:
    level = job.level
    if level.parent is None:
        return None

    def file_of(one: Level) -> str:
        state = RunState.read(Location(job.folder) / one.key)
        assert state.weights is not None
        return (Location(job.folder) / one.key / state.weights).uri

    read = (level.parent, level.dense)
    files = script.by_leader(lambda: {one.key: file_of(one) for one in read})
    start = LevelStart(level, job.folder, files)
    if not level.gradual:
        return start
    if not (updates := script.facts(files[level.dense.key]).get("updates")):
        problem = "pruning.schedule=gradual counts the steps of a torch optimiser, and none are known of the dense run."
        raise SettingError(problem, "pruning.schedule", "Use another schedule.")
    defaults = {name: option.default for name, option in script.job.options.items()}
    retraining = ScriptRetraining("script", script.job.setup.program["args"], defaults, can_be_seeded=True)
    return replace(start, updates=max(1, round(updates * retraining.relative_length(level))))


def _score_level(script: AttachedScript, job: LevelJob) -> dict[str, Any]:
    """Score the dense weights that the level adopts, or its parent's once they are cut."""
    level = job.level
    folder = Location(job.folder) / level.key
    name = "best-0.safetensors"
    source = level.source or (folder / name).uri
    script.by_leader(folder.delete)
    visit = script.score(Score(source, _level_start(script, job)))
    report = visit.reports[0]
    script.by_leader(lambda: script.callbacks.report([report]))
    score = script.score_of(visit)
    metrics = {"seconds": report["seconds"]} | report["metrics"]
    record = {"score": score, "metrics": metrics, "weights": name, "best_epoch": 0.0}
    if not math.isfinite(score):
        return record | {"state": "diverged", "reason": f"{script.metric} was not finite", "score": None}

    def keep() -> None:
        facts = {"score": score, "run_seed": level.seed, "run_args": {}, "compiled": False}
        _copy_weights(source, folder / name, facts)
        (folder / "reports.jsonl").write(json.dumps(report) + "\n")
        (folder / "run.json").write_json(dataclasses.asdict(RunState(weights=name)))

    script.by_leader(keep)
    return record | {"state": "complete", "reason": "was scored"}


def _train_level(script: AttachedScript, job: LevelJob) -> dict[str, Any]:
    level = job.level
    folder = Location(job.folder) / level.key
    script.changed_args = level.args or {}
    own = replace(script.changed_job(), folder=folder.uri)
    with _with_fresh_weights(script, _level_start(script, job)) as start:
        record = script.train(own, Train(start=start, snapshot_step=level.snapshot_step))
    if record["state"] != "complete":
        return record
    if record["weights"] is None and level.gradual:
        problem = "The script made no report of the attached model after the gradual schedule's last cut."
        raise SettingError(problem, way_out="Lower pruning.gradual_end, or let it train as long as its dense run.")
    if record["weights"] is None:
        raise SettingError(UNSEEN)
    if level.number <= 1:  # later levels do as the first does, and the chosen one is checked again
        file = (folder / record["weights"]).uri
        facts = script.facts(file)
        if level.lr_scale != 1 and not facts["updates"]:
            problem = "pruning.after=finetune scales the rates of a torch optimiser, and none has updated the model."
            raise SettingError(problem, "pruning.after", "Use rewind_lr, with the script's own rate in pruning.train.")
        if not (finding := script.compare(Score(file), facts)).agrees:
            raise SettingError(f"With the weights that it validated, the script {finding}. {UNMATCHED}")
    return record


@contextlib.contextmanager
def _with_fresh_weights(script: AttachedScript, start: LevelStart | None) -> Iterator[LevelStart | None]:
    """Get new first weights from the script under another seed. The level keeps its own, which may split the data."""
    if start is None or start.level.start != "fresh":
        yield start
        return
    level = start.level
    file = Location(start.levels) / level.dense.key / f"fresh-{level.key}.safetensors"
    try:
        seed = derive(level.seed, Purpose.PRUNE, level.number) % 2**31
        script.visit(Train(snapshot_step=0, snapshot=file.uri), reports=2, seed=seed)
        if script.facts(file.uri)["first"] == script.facts(start.weights[level.dense.key]).get("first"):
            raise SettingError(
                "A level is to start from new weights, but the script draws the same ones under another seed.",
                way_out="Let its seed decide them, or leave out pruning.after=fresh and the reinit control.",
            )
        yield replace(start, fresh=file.uri)
    finally:
        script.by_leader(file.delete)


# Exports


def _as_json(finding: Finding) -> dict[str, Any]:
    return {name: value for name, value in vars(finding).items() if value is not None}


def _without_false_program(script: AttachedScript, folder: str, title: str, found: dict[str, Any]) -> dict[str, Any]:
    """Take `model.pt2` out of an export and its record, if the script's score is not that of eval mode."""
    if not script.validates_in_training_mode():
        return found
    script.by_leader((Location(folder) / PROGRAM).delete)
    missing = Finding("left_out", note=f"There is no {title}/{PROGRAM}: {IN_TRAINING_MODE}. {CALL_EVAL}")
    return found | {"checks": found["checks"] | {PROGRAM: _as_json(missing)}}


def export_best(script: AttachedScript, job: ExportWeightsJob) -> dict[str, Any]:
    """Write a trial's weights if the script's validation gives their score, and then their converted forms."""
    facts = script.as_trained(job.weights)
    file = Location(job.folder) / MODEL
    script.by_leader(lambda: _copy_weights(job.weights, file, {}, with_masks=False))
    try:
        finding = script.compare(Score(file.uri), facts)
        fault = None if finding.agrees else f"with it, the script {finding}. {UNMATCHED}"
    except (SettingError, ScriptFailed) as error:
        fault = str(error)
    if fault:
        script.by_leader(file.delete)
        missed = Finding("failed" if job.needed else "left_out", note=f"There is no best/{MODEL}: {fault}")
        return {"checks": {MODEL: _as_json(missed)}}
    try:
        found = script.errand(errands.export_best, file.uri, job.folder)
        found = _without_false_program(script, job.folder, "best", found)
    except (SettingError, ScriptFailed) as error:
        found = {"checks": {PROGRAM: _as_json(Finding("left_out", note=f"best/{MODEL} is not converted: {error}"))}}
    return found | {"checks": found["checks"] | {MODEL: _as_json(finding)}}


def export_pruned(script: AttachedScript, job: ExportPrunedJob) -> dict[str, Any]:
    facts = script.as_trained(job.pruned)
    found = script.errand(errands.export_pruned, job)
    found = _without_false_program(script, job.folder, "pruned", found)
    finding = script.compare(Score((Location(job.folder) / SPARSE_MODEL).uri), facts)
    if not finding.agrees:
        finding = replace(finding, note=f"With pruned/{SPARSE_MODEL}, the script {finding}. {UNMATCHED}")
    found["checks"][SPARSE_MODEL] = _as_json(finding)
    return found | {"test": {}, "dense_test": {}, "report": {}}


# Deploying


def check_deploying(script: AttachedScript, job: DeployCheckJob) -> Any:
    if script.validates_in_training_mode():
        raise SettingError(f"deploy cannot export this model: {IN_TRAINING_MODE}.", "deploy", CALL_EVAL)
    return script.errand(errands.deploy, job)[0]


def export_candidates(script: AttachedScript, job: CandidatesJob) -> Any:
    """Write one of a checkpoint's files, and score it by the script's own validation.

    If a file cannot take the model's place there, only the one that gives the model's outputs is a candidate.
    """
    facts = script.as_trained(job.weights)
    found, stands_in = script.errand(errands.deploy, job)
    if not found["precisions"]:
        return found
    [entry] = found["precisions"].values()
    order = Score(job.weights, file=(Location(job.folder) / entry["name"]).uri, threads=job.deploy.threads)
    visit = script.score(order) if stands_in else None
    is_quantised = job.source is not None
    if visit and not visit.answer.model_calls:
        if not is_quantised and not (finding := script.compare(order, facts, visit)).agrees:
            raise SettingError(f"with its file, the script {finding}.")
        entry["score"] = script.score_of(visit)
    elif is_quantised:
        warnings.warn(
            "The script's validation calls several parts of the model, so no file can take its place there. Only "
            "files that give the model's own outputs are candidates.",
            stacklevel=1,
        )
        for name in script.by_leader(Location(job.folder).names):
            script.by_leader((Location(job.folder) / name).delete)
        return found | {"precisions": {}}
    else:
        entry["score"] = facts["score"]
    entry.pop("reading", None)  # it is of the stand-in for the score
    return found


def time_files(script: AttachedScript, job: TimeFilesJob) -> Any:
    files = [(Location(folder), name) for folder, name in job.files]
    with restored_flags():
        return script.by_leader(lambda: candidates.time_files(files, job.deploy.threads, script.callbacks.pulse))


STEPS: dict[type[Job], Callable[[AttachedScript, Any], Any]] = {
    RehearsalJob: rehearse,
    LevelJob: run_level,
    ExportWeightsJob: export_best,
    ExportPrunedJob: export_pruned,
    DeployCheckJob: check_deploying,
    CandidatesJob: export_candidates,
    TimeFilesJob: time_files,
    ScoreFileJob: lambda script, job: None,  # there is no test set
}
