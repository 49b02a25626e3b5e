"""Scoring a model on a set of rows, with the same result on any number of ranks, and making the task's report."""

import dataclasses
import io
import itertools
import math
import re
import warnings
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from trainables.calling import TARGET_KEYS, without_caches
from trainables.csv_text import table_csv
from trainables.data.batches import Placement, join_rows, own_copy, to_host
from trainables.data.parts import DrawnPart, Fold, Part, RowPart
from trainables.errors import SettingError, is_out_of_memory
from trainables.graphs import is_graph
from trainables.intervals import PARTS, Reading, bare, jackknife
from trainables.models.state import in_mode
from trainables.seeds import Purpose, derive, seed_all
from trainables.storage import Location
from trainables.task import Task, overrides
from trainables.training.parallel import Parallel, Ranks
from trainables.training.precision import autocast
from trainables.training.settings import TrainSettings
from trainables.training.terms import check_same_kinds, kinds, means, read_terms, without_gradients


def predict_pair(task: Task, model: nn.Module, batch: Any) -> tuple[Any, Any]:
    """Return a batch's predictions and targets. The targets are None where the batch does not show them."""
    predicted = task.predict(model, batch)
    if isinstance(predicted, tuple) and len(predicted) == 2 and overrides(task, "predict"):
        return without_caches(predicted[0]), predicted[1]
    predicted = without_caches(predicted)
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return predicted, batch[-1]
    if isinstance(batch, Mapping):
        return predicted, next((batch[key] for key in TARGET_KEYS if key in batch), None)
    return predicted, getattr(batch, "y", None) if is_graph(batch) else None


def _call_score(task: Task, predictions: Any, targets: Any) -> Any:
    try:
        return task.score(predictions, targets)
    except (AttributeError, TypeError, KeyError) as error:
        if isinstance(predictions, Mapping) and "logits" in predictions:
            # A score may read a model's named outputs by name, or take them for the logits.
            return _call_score(task, predictions["logits"], targets)
        if _is_ragged(predictions) or _is_ragged(targets):
            raise SettingError(
                f"The task's score failed ({type(error).__name__}: {error}). Its batches differ in length, so it gets "
                "lists with a tensor for each row. Go through them with zip(predictions, targets), or pad them with "
                "torch.nn.utils.rnn.pad_sequence(list(targets), batch_first=True, padding_value=-100)."
            ) from error
        raise


def _is_ragged(joined: Any) -> bool:
    if isinstance(joined, Mapping):
        return any(map(_is_ragged, joined.values()))
    return isinstance(joined, list) and any(isinstance(row, Tensor) for row in joined)


class _Measured(NamedTuple):
    """One batch: the kind of each term, its total and its weight, and the predictions with their targets."""

    kinds: dict[str, tuple[bool, bool]]
    sums: dict[str, tuple[float, float]]
    pair: Any


def _in_parts(part: Part) -> tuple[Part, list[int]]:
    """Order the rows so that the parts of a jackknife follow each other. Also returns the places where they meet.

    Each holds whole units: groups, moments, or a row with its copies. Where those are unknown, neighbours stay
    together, since they are the likeliest to depend on each other.
    """
    starts = np.arange(len(part))
    if isinstance(part, RowPart) and part.units is not None:
        units = part.units[part.indices]
        order = np.argsort(units, kind="stable")
        starts = np.unique(units[order], return_index=True)[1]
        part = dataclasses.replace(part, indices=part.indices[order])
    count = min(PARTS, len(starts), max(1, len(part) // 2))
    return part, [*starts[np.arange(count) * len(starts) // count].tolist(), len(part)]


def _rows_name(part: Part) -> str:
    if isinstance(part, DrawnPart):
        return f"{part.origin} {len(part)}"
    return f"{zlib.crc32(part.indices.astype(np.int64).tobytes()):08x}"


@dataclass(frozen=True)
class Evaluator:
    """Scores a model. Whole batches are dealt to the ranks and summed in order, so ranks cannot change a result."""

    task: Task
    model: nn.Module
    settings: TrainSettings
    ranks: Ranks
    pulse: Callable[[], None] = lambda: None
    parallel: Parallel | None = None
    """That of a model in training, which may be sharded."""

    @property
    def place(self) -> Placement:
        return Placement(self.ranks.device, self.settings.precision == "fp64")

    def metrics(self, name: str, part: Part) -> dict[str, float]:
        """Score a set of rows: `<name>/loss`, each term, and each of the task's scores."""
        found = self._combine(self._over_batches(part, self._measure))
        return {f"{name}/{key}": value for key, value in found.items()}

    def readings(
        self, name: str, part: Part, metrics: Sequence[str], predict: Callable[[Any], tuple[Any, Any]] | None = None
    ) -> dict[str, Reading]:
        """Take these metrics of a set of rows, each with its noise over the rows.

        The batches end where the parts do. So a loss that depends on the rows in a batch differs from that of
        `metrics`, and one that cannot take such batches gets a reading without noise. `predict` may give a batch's
        predictions and targets in the model's place. Then there is no loss.
        """
        ordered, edges = _in_parts(part)
        rows = _rows_name(ordered)
        usual = ordered.spans(self.settings.validation_rows)
        cuts = sorted({*edges, *(start for start, _ in usual)})
        spans = list(itertools.pairwise(cuts))
        keys = {metric: metric.removeprefix(f"{name}/") for metric in metrics}

        def measure(batch: Any, size: int) -> _Measured:
            return _Measured({}, {}, to_host(predict(batch))) if predict else self._measure(batch, size)

        try:
            batches = self._over_batches(ordered, measure, spans)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            found = self._combine(self._over_batches(part, measure))
            return {metric: jackknife(found[key], [], rows, len(part)) for metric, key in keys.items()}
        with_scores = not set(keys.values()) <= {"loss", *batches[0].kinds}
        whole = self._combine(batches, with_scores)
        left_out = []
        for first, last in itertools.pairwise(edges if len(edges) > 2 else ()):
            self.pulse()
            others = [one for one, (start, _) in zip(batches, spans, strict=True) if not first <= start < last]
            try:
                with warnings.catch_warnings(action="ignore"):
                    left_out.append(self._combine(others, with_scores))
            except Exception:  # a score may need a class that only this part holds
                left_out.append({})
        return {
            metric: jackknife(whole.get(key, math.nan), [one.get(key, math.nan) for one in left_out], rows, len(part))
            for metric, key in keys.items()
        }

    def _measure(self, batch: Any, rows: int) -> "_Measured":
        is_scored = overrides(self.task, "score")
        # The loss or the model may change its batch, which `predict` then needs as it was.
        terms = read_terms(self.task.loss(self.model, own_copy(batch) if is_scored else batch), self.ranks.device)
        sums = {
            key: (value.item() * rows, rows) if weight is None else (value.item(), weight.item())
            for key, (value, weight, _) in terms.items()
        }
        return _Measured(kinds(terms), sums, to_host(predict_pair(self.task, self.model, batch)) if is_scored else None)

    def _combine(self, batches: Sequence["_Measured"], with_scores: bool = True) -> dict[str, float]:
        """Return the metrics of these batches together."""
        first = batches[0].kinds
        for batch in batches:
            check_same_kinds(first, batch.kinds)
        sums = {key: [sum(batch.sums[key][side] for batch in batches) for side in (0, 1)] for key in first}
        found = means(sums, [key for key, (_, added) in first.items() if added], self.settings.loss_weights)
        # Metric libraries raise on NaN, which would make a diverged run look like a bug.
        if with_scores and batches[0].pair is not None and (not first or math.isfinite(found["loss"])):
            found |= self.scores(*join_rows([batch.pair for batch in batches]))
        return found

    def scores(self, predictions: Any, targets: Any) -> dict[str, float]:
        """Return the task's scores of these predictions, by name."""
        scores = _call_score(self.task, predictions, targets)
        named = scores if isinstance(scores, Mapping) else {"score": scores}
        if "loss" in named:
            raise SettingError("The task's score returned a metric named 'loss', which is taken. Rename it.")
        return {key: float(value) for key, value in named.items()}

    def predictions(self, part: Part) -> tuple[Any, Any]:
        """Return the predictions and targets of all rows, in order."""
        return join_rows(self._over_batches(part, lambda batch, _: to_host(predict_pair(self.task, self.model, batch))))

    def _over_batches(
        self, part: Part, measure: Callable[[Any, int], Any], spans: Sequence[tuple[int, int]] = ()
    ) -> list[Any]:
        """Call `measure` on each batch and its size, in eval mode. Every rank gets all the results, in order."""
        settings = self.settings
        ranks = self.ranks
        part = dataclasses.replace(part, place=self.place)
        spans = spans or part.spans(settings.validation_rows)
        self.model.eval()

        def one(start: int, stop: int) -> Any:
            # Whatever is random at evaluation is the same for every checkpoint and every trial.
            seed_all(derive(Purpose.EVALUATE, start), ranks.device)
            self.pulse()
            with autocast(settings, ranks.device):
                return measure(part.batch(start, stop), stop - start)

        return without_gradients(lambda: (self.parallel or ranks).deal(lambda span: one(*span), spans))


def objective_reading(evaluator: Evaluator, fold: Fold, metric: str, score: float) -> Reading:
    """Add its noise over rows to the `score` that the evaluator's model has. A metric of no held-out set has none."""
    if (rows := fold.rows_of(metric)) is None:
        return bare(score)
    return evaluator.readings(metric.partition("/")[0], rows, [metric])[metric] | {"score": score}


def make_report(evaluator: Evaluator, fold: Fold, with_test: bool = True) -> Mapping[str, Any]:
    """Call the task's `report` on the evaluator's model."""
    data = {name: part for name, part in fold.for_report(evaluator.place).items() if with_test or name != "test"}
    seed_all(derive(Purpose.EVALUATE), evaluator.ranks.device)
    with torch.no_grad():
        return evaluator.task.report(in_mode(evaluator.model), data) or {}


def make_level_report(evaluator: Evaluator, fold: Fold, levels: Iterable[tuple[float, Any]]) -> Mapping[str, Any]:
    """Call the task's `report_levels` on each level's sparsity and model."""

    def place(batch: Any) -> Any:
        evaluator.pulse()  # scoring many models can take longer than a slot may stay silent
        return evaluator.place(batch)

    seed_all(derive(Purpose.EVALUATE), evaluator.ranks.device)
    with torch.no_grad():
        return evaluator.task.report_levels(levels, fold.for_report(place)) or {}


def save_report(items: Mapping[str, Any], folder: Location) -> dict[str, str]:
    """Write each figure as PNG and each table as CSV. Returns the titles by file name."""
    titles: dict[str, str] = {}
    for title, item in items.items():
        stem = re.sub(r"[^\w-]+", "_", title).strip("_")[:80] or "item"
        stem += f"_{len(titles)}" * any(name.startswith(f"{stem}.") for name in titles)
        if hasattr(item, "savefig"):
            picture = io.BytesIO()
            item.savefig(picture, format="png", dpi=110, bbox_inches="tight")
            name = f"{stem}.png"
            content = picture.getvalue()
        elif hasattr(item, "to_csv") or isinstance(item, Mapping | list):
            name = f"{stem}.csv"
            content = table_csv(item).encode()
        else:
            raise SettingError(
                f"The task's report holds a {type(item).__name__} as {title!r}. Give a table or a figure."
            )
        (folder / name).write(content)
        titles[name] = title
    return titles
