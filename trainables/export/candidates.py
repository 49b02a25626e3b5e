"""One checkpoint as files to deploy. Each is loaded afresh, checked against the model, and scored."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from trainables.data.batches import join_rows, to_host
from trainables.data.parts import Fold, Part, RowPart, some_rows
from trainables.errors import SettingError
from trainables.export.calls import Covers, ModelCall, NotCalled, copied
from trainables.export.checking import brief, output_gap
from trainables.export.onnx import export_program, int8_bytes, onnx_bytes, program_bytes
from trainables.export.running import open_file
from trainables.models.weights import Weights
from trainables.seeds import Purpose, derive, generator, seed_all
from trainables.storage import Location, StorageError
from trainables.task import Stream, overrides
from trainables.training.evaluation import Evaluator, predict_pair
from trainables.training.precision import HALF

INPUTS = "inputs.safetensors"
CHECKED_ROWS = 64
CALIBRATION_ROWS, CALIBRATION_BATCH = 256, 16
ROUNDING = 1e-3


class Form(NamedTuple):
    suffix: str
    covers: Covers


FORMS = (Form("onnx", "forward"), Form("onnx", "predict"), Form("pt2", "forward"), Form("pt2", "predict"))
"""In the order in which they are tried."""


def timed_batch(fold: Fold, rows: int) -> Any:
    """Exactly this many rows. Those of a small set are repeated."""
    seed_all(derive(Purpose.EVALUATE))
    if isinstance(fold.train, Stream):
        return fold.train.sample(rows, generator(Purpose.EVALUATE))
    part = fold.sets.get("val", fold.train)
    assert isinstance(part, RowPart)
    return dataclasses.replace(part, indices=np.resize(part.indices, rows)).batch(0, rows)


@dataclass(frozen=True)
class Exporter:
    """`evaluator` is on the CPU. Scoring a file spoils the model, so `build` makes a new one for each use."""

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

    def write(self, folder: Location, batch_size: int, first_form: int = 0) -> tuple[int, str | None]:
        """Write the model in the first form that works. Returns its index and, if it is no ONNX, the reason."""
        faults: dict[str, str] = {}  # the first of each format
        for index, form in list(enumerate(FORMS))[first_form:]:
            try:
                self._write_checked(folder, form, batch_size)
                return index, None if form.suffix == "onnx" else faults.get("onnx")
            except StorageError:
                raise
            except NotCalled:
                continue
            except Exception as error:
                (folder / f"model.{form.suffix}").delete()
                faults.setdefault(form.suffix, _cause(error))
        raise SettingError(
            f"deploy cannot export this model: {faults['pt2']}. A file holds the model's forward or the task's "
            "predict, so the objective must follow from that call alone. See docs/deploy.md, or set deploy=none."
        )

    def write_int8(self, folder: Location, form: Form) -> None:
        """The ranges of the activations come from training rows."""
        call = self._call(form)
        seed_all(derive(Purpose.EVALUATE))
        rows = some_rows(self.fold.sample(CALIBRATION_ROWS), CALIBRATION_ROWS)
        calibration = []
        for batch in rows.batches(min(CALIBRATION_BATCH, self.evaluator.settings.validation_rows)):
            calibration.append(call.inputs(self.evaluator.place(batch)))
            self.evaluator.pulse()
        (folder / "int8.onnx").write(int8_bytes((folder / "model.onnx").read(), calibration))

    def score(self, file: Location, form: Form, rows: Part) -> float:
        call = self._call(form)
        return self._score(call, rows, call.predict_through(open_file(file, list(call.example), self.threads)))

    def _call(self, form: Form) -> ModelCall:
        model = self.build()
        if any(weight.dtype in HALF.values() for weight in model.parameters()):
            model.float()
        # With a single row, the exporter would fix the number of rows.
        example = self.evaluator.place(next(self.rows.batches(3)))
        return ModelCall(self.evaluator.task, model, example, form.covers)

    def _write_checked(self, folder: Location, form: Form, batch_size: int) -> None:
        file = folder / f"model.{form.suffix}"
        call, place, rows = self._call(form), self.evaluator.place, some_rows(self.rows, CHECKED_ROWS)
        timed = call.inputs(place(timed_batch(self.fold, batch_size)))
        others = [timed, *(call.inputs(place(batch)) for batch in list(rows.batches(2))[:8])]
        program = export_program(call, others)
        self.evaluator.pulse()
        file.write(onnx_bytes(call, program) if form.suffix == "onnx" else program_bytes(program))
        run = open_file(file, list(timed), self.threads)
        for inputs in others:
            if (gap := output_gap(_seeded(call, *copied(inputs).values()), _seeded(run, copied(inputs)))) > ROUNDING:
                raise ValueError(f"the file's outputs differ from the model's by {gap:.2g} of their size")
        batch, own = place(next(rows.batches(3))), partial(predict_pair, call.task, call.model)
        predictions, expected = _seeded(own, copied(batch))[0], self._score(call, rows, own)
        predict = call.predict_through(run)
        if output_gap(predictions, _seeded(predict, batch)[0]) > 10 * ROUNDING:
            raise ValueError("the task's predict uses the model's weights outside of its forward")
        found = self._score(call, rows, predict)
        if math.isnan(found) and not math.isnan(expected):
            raise ValueError(f"{self.metric} comes from the task's loss, which uses weights outside of the forward")
        # Rounding can tip a row of a metric that counts, such as accuracy.
        slack = 1e-6 if self.metric.endswith("loss") else 2 / len(rows)
        if abs(found - expected) > max(slack, 10 * ROUNDING * abs(expected)):
            raise ValueError(f"the file gives {self.metric} {found:.6g}, and the model {expected:.6g}")
        Weights(timed, {"names": list(timed)}).write(folder / INPUTS)

    def _score(self, call: ModelCall, rows: Part, predict: Callable[[Any], tuple[Any, Any]]) -> float:
        """The objective, from the task's `score` if that gives it, and otherwise from its loss."""
        evaluator, name = dataclasses.replace(self.evaluator, model=call.model), self.metric.partition("/")[2]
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
            raise ValueError(f"{self.metric} comes from the task's loss, which needs more than the model's forward")
        metrics = evaluator.metrics("val", rows)
        return metrics[f"val/{name}"] if math.isfinite(metrics["val/loss"]) else math.nan  # a count would hide it


@torch.no_grad()
def _seeded(function: Callable[..., Any], *arguments: Any) -> Any:
    seed_all(derive(Purpose.EVALUATE))
    return function(*arguments)


def _cause(error: BaseException) -> str:
    """The exporters wrap the error that names the operator in several of their own."""
    while error.__cause__ and type(error).__module__.startswith("torch.onnx"):
        error = error.__cause__
    assert isinstance(error, Exception)
    return (str(error).splitlines()[0][:200] if type(error) is ValueError else brief(error)).rstrip(".")
