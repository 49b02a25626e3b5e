"""One checkpoint as files to deploy. Each is loaded afresh, checked against the model, scored and timed."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from trainables.checks.files import LeftOut, brief
from trainables.data.batches import join_rows, to_host
from trainables.data.parts import Fold, Part, some_rows
from trainables.errors import SettingError
from trainables.export.calls import Covers, Inputs, ModelCall, NotCalled, Run, seeded
from trainables.export.onnx import OnnxFile
from trainables.export.precisions import quantise
from trainables.export.pt2 import ProgramFile, trace
from trainables.export.sizes import (
    TRIED_ROWS,
    Axis,
    Content,
    Graph,
    export_for_tried_sizes,
    free_axes,
    in_batches_of,
    row_axes,
)
from trainables.export.sparse import stored_sparsely
from trainables.export.timing import Call, batch_of, time_in_turns
from trainables.intervals import Reading, bare
from trainables.models.weights import Weights, read_weights
from trainables.seeds import Purpose, derive, seed_all
from trainables.storage import Location, StorageError
from trainables.task import overrides
from trainables.training.comparison import LOSS, compare_scores, output_gap, tolerance_of
from trainables.training.evaluation import Evaluator, predict_pair
from trainables.training.precision import HALF

INPUTS = "inputs.safetensors"
"""The inputs on which the files beside it are timed."""
DENSE = "dense"
"""The subfolder with all the zeros of a file that is stored sparsely. The quantisers need them."""
CHECKED_ROWS = 64
CALIBRATION_ROWS = 256
CALIBRATION_BATCH = 16
TIMING_SECONDS = 30
HELD_BYTES = 2**30
"""Files that are larger than this together are opened anew for each turn of the timing."""


class GraphFile(Protocol):
    """A format to deploy in. An instance is a loaded file, which takes the inputs of these `names`."""

    checks_sizes: ClassVar[bool]
    """Whether a file holds the conditions of its trace, and refuses inputs that break them."""
    shapes: dict[str, list[int | None]]
    """The shape that the file declares for each input, with None for a free axis."""

    def __init__(self, content: Content, names: Sequence[str], threads: int) -> None: ...

    @staticmethod
    def content_of(call: ModelCall, program: ExportedProgram) -> Content:
        """Convert the traced call to a file."""

    def bound(self, inputs: Inputs) -> Call:
        """Return the bare call on these inputs, which is what is timed."""

    def __call__(self, inputs: Inputs) -> list[Tensor]: ...


FORMATS: dict[str, type[GraphFile]] = {"onnx": OnnxFile, "pt2": ProgramFile}
"""By their files' suffix, in the order in which they are tried."""


class Form(NamedTuple):
    suffix: str
    covers: Covers


FORMS = tuple(Form(suffix, covers) for suffix in FORMATS for covers in ("forward", "predict"))
"""A sweep's folder stores indices into this, so a new format goes at the end."""


def open_file(file: Location, names: Sequence[str], threads: int) -> GraphFile:
    return FORMATS[file.name.rpartition(".")[2]](read_content(file), names, threads)


def read_content(file: Location) -> Content:
    weights = Location(f"{file.uri}.data")
    return Content(file.read(), weights.read() if weights.exists() else b"")


def write_content(content: Content, file: Location) -> None:
    file.write(content.graph)
    if content.weights:
        Location(f"{file.uri}.data").write(content.weights)


@torch.no_grad()
def time_files(
    files: Sequence[tuple[Location, str]], threads: int, pulse: Callable[[], None] = lambda: None
) -> list[float]:
    """Return the milliseconds of each file's median call in its quietest turn. `files` holds folders and names."""
    torch.set_num_threads(threads)

    def warm_call(folder: Location, name: str) -> Call:
        saved = read_weights(folder / INPUTS)
        call = open_file(folder / name, saved.facts["names"], threads).bound(saved.tensors)
        call()
        return call

    fit_together = sum(sum(folder.files().values()) for folder, _ in files) <= HELD_BYTES
    openers: list[Callable[[], Call]] = [partial(warm_call, folder, name) for folder, name in files]
    if fit_together:
        openers = [functools.cache(opener) for opener in openers]
    return [min(turns) for turns in time_in_turns(openers, TIMING_SECONDS, fewest_turns=5, pulse=pulse)]


@dataclass(frozen=True)
class Exporter:
    """Writes and scores a checkpoint's files on the CPU. Scoring a file spoils the model, so `build` makes new ones."""

    evaluator: Evaluator
    build: Callable[[], nn.Module]
    fold: Fold
    metric: str
    threads: int

    @property
    def rows(self) -> Part:
        """The set on which the objective is measured."""
        name = self.metric.partition("/")[0]
        return self.fold.sets["val" if name == self.fold.val_alias else name]

    def write(
        self, folder: Location, batch_size: int, first_form: int = 0, checked: Part | None = None
    ) -> tuple[int, str | None]:
        """Write the model in the first form that has its score on the `checked` rows, by default on a few.

        Returns that form's index and, if it is no ONNX, the reason.
        """
        faults: dict[str, str] = {}  # the first of each format
        for index, form in list(enumerate(FORMS))[first_form:]:
            try:
                self._write_checked(folder, form, batch_size, checked or some_rows(self.rows, CHECKED_ROWS))
                return index, None if form.suffix == "onnx" else faults.get("onnx")
            except StorageError:
                raise
            except NotCalled:
                continue
            except Exception as error:
                faults.setdefault(form.suffix, brief(error))
        raise SettingError(
            f"deploy cannot export this model: {faults['pt2']}.",
            "deploy",
            "A file holds the model's forward or the task's predict, so the objective must follow from that call "
            "alone. See docs/deploy.md, or set deploy=none.",
        )

    def write_quantised(self, source: Location, target: Location, form: Form, precision: str) -> dict[str, Any]:
        """Write the ONNX file of the folder `source` in another precision. Returns what was quantised and spared."""
        file = source / DENSE / "model.onnx"
        content = read_content(file if file.exists() else source / "model.onnx")
        calibration = partial(self._calibration, content, form)
        quantised = quantise(content, precision, calibration, self.threads, self.evaluator.pulse)
        write_content(quantised.content, target / "model.onnx")
        (source / INPUTS).copy_file_to(target / INPUTS)
        return {"quantised": quantised.share, "precise": quantised.precise}

    def _calibration(self, content: Content, form: Form) -> list[Inputs]:
        """Return what the file takes for some training rows."""
        call = self._call(form)
        fixed_rows = _fixed_rows(call, OnnxFile(content, list(call.example), self.threads))
        size = fixed_rows or min(CALIBRATION_BATCH, self.evaluator.settings.validation_rows)
        seed_all(derive(Purpose.EVALUATE))
        calibration: list[Inputs] = []

        def collect(inputs: Inputs) -> list[Tensor]:
            calibration.append(inputs)
            return []

        feed = in_batches_of(fixed_rows, row_axes(call.example), collect) if fixed_rows else collect
        for batch in some_rows(self.fold.sample(CALIBRATION_ROWS), CALIBRATION_ROWS).batches(size):
            feed(call.inputs(self.evaluator.place(batch)))
            self.evaluator.pulse()
        return calibration

    def score(self, file: Location, form: Form, rows: Part) -> float:
        """Return the objective on these rows, with the file in the model's place."""
        call, predict = self._through(file, form)
        return self._score(call, rows, predict)

    def reading(self, file: Location, form: Form) -> Reading:
        """Return the file's objective on the validation rows, with its noise over them."""
        call, predict = self._through(file, form)
        score = self._score(call, self.rows, predict)
        if not math.isfinite(score):
            return bare(score)
        evaluator = dataclasses.replace(self.evaluator, model=call.model)
        name = self.metric.partition("/")[0]
        # A file that covers only `forward` has taken its place in the model.
        readings = evaluator.readings(name, self.rows, [self.metric], predict if call.covers == "predict" else None)
        return readings[self.metric] | {"score": score}

    def _through(self, file: Location, form: Form) -> tuple[ModelCall, Callable[[Any], tuple[Any, Any]]]:
        """Return the call of a new model, and a function that gives a batch's predictions by way of the file."""
        call = self._call(form)
        run = _for_any_rows(call, open_file(file, list(call.example), self.threads))
        return call, call.predict_through(run)

    def _call(self, form: Form, rows: int = TRIED_ROWS) -> ModelCall:
        """Capture the call of a new model. With a single row, the tracer would fix the number of rows."""
        model = self.build()
        if any(weight.dtype in HALF.values() for weight in model.parameters()):
            model.float()
        return ModelCall(self.evaluator.task, model, self.evaluator.place(batch_of(self.fold, rows)), form.covers)

    def _write_checked(self, folder: Location, form: Form, batch_size: int, rows: Part) -> None:
        place = self.evaluator.place
        call = self._call(form)
        timed = call.inputs(place(batch_of(self.fold, batch_size)))
        batches = [timed, *(call.inputs(place(batch)) for batch in some_rows(rows, 16).batches(2))]
        wanted = _wanted_axes(call.example, batches)
        graph = self._export(call, form, wanted, batches)
        if not row_axes(call.example) <= free_axes(call, graph.program).keys():
            call = self._call(form, batch_size)
            graph = self._export(call, form, wanted - row_axes(call.example), batches)
        content = stored_sparsely(graph.content) if form.suffix == "onnx" else graph.content
        file = FORMATS[form.suffix](content, list(call.example), self.threads)
        self._require_the_score(call, _for_any_rows(call, file), rows)
        write_content(content, folder / f"model.{form.suffix}")
        if content is not graph.content:
            write_content(graph.content, folder / DENSE / "model.onnx")
        Weights(timed, {"names": list(timed)}).write(folder / INPUTS)
        _say_what_is_fixed(file, wanted)

    def _export(self, call: ModelCall, form: Form, wanted: set[Axis], batches: Sequence[Inputs]) -> Graph:
        kind = FORMATS[form.suffix]

        def export(free: set[Axis]) -> Graph:
            self.evaluator.pulse()
            program = trace(call, (tuple(call.example.values()), {}), call.example, free)
            content = kind.content_of(call, program)
            return Graph(program, content, kind(content, list(call.example), self.threads), kind.checks_sizes)

        return export_for_tried_sizes(call, wanted, lambda: batches, export)

    def _require_the_score(self, call: ModelCall, run: Run, rows: Part) -> None:
        """Raise `LeftOut` unless the task gets the model's predictions and score from the file. Spoils the model."""
        tolerance = tolerance_of(call.model)
        batch = self.evaluator.place(next(rows.batches(TRIED_ROWS)))
        through_model = partial(predict_pair, call.task, call.model)
        predictions = seeded(through_model, batch)[0]
        expected = self._score(call, rows, through_model)
        through_file = call.predict_through(run)
        if output_gap(predictions, seeded(through_file, batch)[0]) > tolerance.outputs:
            raise LeftOut("the task's predict uses the model's weights outside of its forward")
        metric = f"val/{self.metric.partition('/')[2]}"
        finding = compare_scores(
            lambda: {metric: self._score(call, rows, through_file)}, {metric: expected}, tolerance, len(rows)
        )
        if finding.agrees:
            return
        if finding.score is not None and math.isnan(finding.score):
            raise LeftOut(f"{self.metric} comes from the task's loss, which uses weights outside of the forward")
        raise LeftOut(f"the file gives {self.metric} {finding.score:.6g}, and the model {expected:.6g}")

    def _score(self, call: ModelCall, rows: Part, predict: Callable[[Any], tuple[Any, Any]]) -> float:
        """Return the objective, from the task's `score` if that gives it, and otherwise from its loss."""
        evaluator = dataclasses.replace(self.evaluator, model=call.model)
        name = self.metric.partition("/")[2]
        if overrides(call.task, "score") and name != "loss":
            pairs = []
            for start, stop in rows.spans(evaluator.settings.validation_rows):
                seed_all(derive(Purpose.EVALUATE, start))
                evaluator.pulse()
                with torch.no_grad():
                    pairs.append(to_host(predict(evaluator.place(rows.batch(start, stop)))))
            if name in (scores := evaluator.scores(*join_rows(pairs))):
                return scores[name]
        if call.covers == "predict":
            raise LeftOut(f"{self.metric} comes from the task's loss, which needs more than the model's forward")
        metrics = evaluator.metrics("val", rows)
        return metrics[f"val/{name}"] if math.isfinite(metrics[LOSS]) else math.nan  # a count would hide it


def _wanted_axes(example: Inputs, batches: Sequence[Inputs]) -> set[Axis]:
    """Return the axes worth leaving free: the rows, those of tokens and masks, and those that differ among batches."""
    return {
        (name, index)
        for name, tensor in example.items()
        for index, size in enumerate(tensor.shape)
        if index == 0 or not tensor.is_floating_point() or any(one[name].size(index) != size for one in batches)
    }


def _fixed_rows(call: ModelCall, file: GraphFile) -> int | None:
    """Return the number of rows that the file takes, or None if it takes any."""
    return next((file.shapes[name][0] for name, _ in sorted(row_axes(call.example)) if name in file.shapes), None)


def _for_any_rows(call: ModelCall, file: GraphFile) -> Run:
    rows = _fixed_rows(call, file)
    return in_batches_of(rows, row_axes(call.example), file) if rows else file


def _say_what_is_fixed(file: GraphFile, wanted: set[Axis]) -> None:
    shapes = file.shapes
    fixed = [
        f"length {shapes[name][index]} on axis {index} of {name}"
        for name, index in sorted(wanted)
        if name in shapes and shapes[name][index] is not None
    ]
    if fixed:
        warnings.warn(
            f"The deployed file takes only {', '.join(fixed)}, since the model depends on that size.", stacklevel=1
        )
