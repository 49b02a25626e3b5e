"""Loading each exported file afresh, as its user would, and scoring it on the validation rows."""

import dataclasses
import io
import math
import statistics
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainables.data.batches import Placement, tensors_in
from trainables.data.parts import Fold, Part, RowPart
from trainables.export.pt2 import program_call
from trainables.models.weights import Weights, read_weights
from trainables.seeds import Purpose, derive, seed_all
from trainables.storage import Location, StorageError
from trainables.training.evaluation import Evaluator
from trainables.training.precision import HALF
from trainables.training.rebuild import rebuild

LOSS = "val/loss"
REPEATS = 8
"""Validations that measure the spread of a score that turns out to be random."""
DEVIATIONS = 6
"""How far from their mean a reported score may lie. It was the best of many draws, and the spread is an estimate."""
STAND_IN_ROWS = 256


@dataclass(frozen=True)
class Finding:
    """What the check of one file found. results/README.md describes the fields."""

    outcome: Literal["same", "within_noise", "differs", "failed", "left_out"]
    metric: str | None = None
    expected: float | None = None
    score: float | None = None
    note: str | None = None

    @property
    def agrees(self) -> bool:
        return self.outcome in ("same", "within_noise")

    def __str__(self) -> str:
        if self.outcome == "failed":
            return f"fails ({self.note})"
        return f"gives {self.metric} {self.score:.6g}, not {self.expected:.6g}"


def brief(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]


def checked_rows(fold: Fold) -> Part:
    """The validation rows; in a run that has none, some training rows."""
    if "val" in fold.sets:
        return fold.sets["val"]
    part = fold.sample(STAND_IN_ROWS)
    return dataclasses.replace(part, indices=part.indices[:STAND_IN_ROWS]) if isinstance(part, RowPart) else part


class FileChecks:
    """Checks the files that are made from one checkpoint. Whatever is wrong is raised as a warning.

    `evaluator` holds the checkpoint's model. Its own scores stand in where the run `reported` none for these rows.
    `title` is what the user calls the folder.
    """

    def __init__(
        self, evaluator: Evaluator, rows: Part, reported: Mapping[str, float], metric: str, title: str
    ) -> None:
        self.evaluator, self.rows, self.title = evaluator, rows, title
        self.metrics = list(dict.fromkeys([metric, LOSS]))
        self.reported = reported if LOSS in reported else self._score(evaluator.model)
        self.expected = self.reported
        self.findings: dict[str, Finding] = {}

    def record(self, name: str, finding: Finding, note: str | None = None) -> None:
        self.findings[name] = dataclasses.replace(finding, note=note)
        if note:
            warnings.warn(note, stacklevel=1)

    def as_json(self) -> dict[str, Any]:
        return {
            name: {key: value for key, value in vars(finding).items() if value is not None}
            for name, finding in self.findings.items()
        }

    def _score(self, model: nn.Module) -> dict[str, float]:
        evaluator = dataclasses.replace(self.evaluator, model=model.to(self.evaluator.ranks.device))
        return evaluator.metrics("val", self.rows)

    def _tolerance(self, metric: str) -> float:
        """The relative difference that rounding explains."""
        evaluator = self.evaluator
        half = any(parameter.dtype in HALF.values() for parameter in evaluator.model.parameters())
        if half or evaluator.settings.precision in HALF:
            rounding = 2e-2
        else:
            rounding = 1e-4 if evaluator.ranks.device.type == "cpu" else 2e-3  # GPUs differ in their use of TF32
        # Rounding can also tip a row of a metric that counts, such as accuracy.
        return rounding if metric == LOSS else max(rounding, 2 / len(self.rows))

    def compare(self, model: nn.Module) -> Finding:
        """One validation. More follow only if it disagrees, and a second one shows that the score is random."""
        metrics = [metric for metric in self.metrics if metric in self.expected]
        scores = [self._score(model)]
        if self._disagreeing(metrics, scores):
            scores.append(self._score(model))
            if any(scores[0].get(metric) != scores[1].get(metric) for metric in metrics):
                scores += [self._score(model) for _ in range(REPEATS - 2)]
        wrong = self._disagreeing(metrics, scores)
        metric = (wrong or metrics)[0]
        outcome: Any = "differs" if wrong else "same" if len(scores) == 1 else "within_noise"
        return Finding(outcome, metric, self.expected[metric], scores[0].get(metric, math.nan))

    def _disagreeing(self, metrics: list[str], scores: list[dict[str, float]]) -> list[str]:
        def agrees(metric: str) -> bool:
            values, expected = [one.get(metric, math.nan) for one in scores], self.expected[metric]
            if not all(map(math.isfinite, values)):
                return not math.isfinite(expected)
            noise = max(DEVIATIONS * statistics.pstdev(values), 1e-8)
            return math.isclose(statistics.fmean(values), expected, rel_tol=self._tolerance(metric), abs_tol=noise)

        return [metric for metric in metrics if not agrees(metric)]

    def check_weights(self, folder: Location, name: str) -> None:
        """A weight file goes into a model that was built with another seed than the run's, as the user's will be."""
        task, title = self.evaluator.task, f"{self.title}/{name}"
        try:
            weights = read_weights(folder / name)
            facts = weights.facts | {"seed": weights.facts.get("seed", 0) + 1}
            model = rebuild(task, Weights(weights.tensors, facts), title)
            self.expected = self.reported
            finding = self.compare(model)
            cause = None if finding.agrees else self._cause(model, weights)
        except StorageError:
            raise
        except Exception as error:
            note = f"{title} is saved, but loading and scoring it failed ({brief(error)}). Mend that before you use it."
            self.record(name, Finding("failed"), note)
        else:
            self.record(name, finding, cause and f"{title} {finding} as reported. {cause}")

    def _cause(self, loaded: nn.Module, weights: Weights) -> str:
        own = self.evaluator.model
        if self.compare(own).agrees:
            if damaged := differing(own.state_dict(), loaded.state_dict()):
                return f"It does not hold the checkpoint's {_some(damaged)}. Delete export.json, and run again."
            drawn = _some(differing(_unsaved_tensors(own), _unsaved_tensors(loaded))) or "something"
            return (
                f"The model draws {drawn} at random when it is built, and does not save it. sweeps.load and "
                "sweeps.predict use the run's seed, and give the reported score. To load the file yourself, keep "
                "such values in register_buffer or return them from prepare, and train again."
            )
        # Files that are converted from these weights can do no better than they do.
        self.expected = self._score(own)
        kept = "The file is kept, and the test score and the other files are those of its weights."
        if changed := differing(weights.tensors, loaded.state_dict()):
            return (
                f"The model changes {_some(changed)} in eval() or while it is scored. Leave saved tensors as they are "
                f"there, and train again. {kept}"
            )
        suspects = _some(list(_unsaved_tensors(loaded))) or "a plain attribute"
        return (
            f"The trained model had something that state_dict() does not hold, such as {suspects}. "
            f"Keep it in a persistent buffer (register_buffer), and train again. {kept}"
        )

    def check_program(self, folder: Location, name: str) -> None:
        """A program has no loss to score. It must give the model's outputs, which `evaluator` holds on the CPU."""
        title, advice = f"{self.title}/{name}", "Use sweeps.load(...).pruned_model instead."
        try:
            gap = self._program_gap(torch.export.load(io.BytesIO((folder / name).read())).module())
        except StorageError:
            raise
        except Exception as error:
            self.record(
                name, Finding("failed"), f"{title} does not run on all validation batches ({brief(error)}). {advice}"
            )
            return
        if gap <= 10 * self._tolerance(LOSS):
            self.record(name, Finding("same"))
            return
        note = (
            f"{title} does not give the model's outputs: they differ by {gap:.2g} of their size. torch.export keeps "
            f"whatever the model computes outside of torch as it was for one batch. {advice}"
        )
        self.record(name, Finding("differs"), note)

    @torch.no_grad()
    def _program_gap(self, program: nn.Module) -> float:
        """The largest difference from the model that the model's own randomness does not explain."""
        evaluator, largest = self.evaluator, 0.0
        rows = dataclasses.replace(self.rows, place=Placement(double=evaluator.place.double))
        spans = rows.spans(evaluator.settings.validation_rows)
        if evaluator.ranks.device.type != "cpu":  # the CPU could take as long as a hundred validations
            spans = sorted({spans[0], spans[-1]})
        for start, stop in spans:
            evaluator.pulse()
            seed_all(derive(Purpose.EVALUATE, start))
            batch = rows.batch(start, stop)
            call = program_call(evaluator.task, evaluator.model, batch)
            gap = output_gap(call.output, program(*call.args, **call.kwargs))
            if gap > max(largest, self._tolerance(LOSS)):
                again = [program_call(evaluator.task, evaluator.model, batch).output for _ in range(REPEATS)]
                largest = gap if gap > 3 * max(output_gap(call.output, other) for other in again) else largest
        return largest


def output_gap(expected: Any, found: Any) -> float:
    """The largest difference between two outputs' tensors, relative to their size."""
    gaps = [0.0]
    for one, other in zip(tensors_in(expected), tensors_in(found), strict=True):
        if one.shape != other.shape:
            return math.inf
        kind = torch.promote_types(one.dtype, torch.float32)
        one, other = (tensor.to(kind).nan_to_num(0, 0, 0) for tensor in (one, other))
        gaps.append(float((one - other).norm() / one.norm().clamp(min=1e-6)))
    return max(gaps)


def _unsaved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Buffers that are not persistent, and tensors in plain attributes."""
    attributes = {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    }
    saved = model.state_dict()
    held = attributes | dict(model.named_buffers())
    return {name: tensor for name, tensor in held.items() if name not in saved}


def differing(first: Mapping[str, Any], second: Mapping[str, Any]) -> list[str]:
    """The names under which both hold a tensor, but not the same."""
    return [
        name
        for name, one in first.items()
        if isinstance(one, Tensor)
        and isinstance(other := second.get(name), Tensor)
        and not torch.equal(one.cpu().to_dense(), other.cpu().to_dense())
    ]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
