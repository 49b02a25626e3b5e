"""Loading each exported file afresh, as its user would, and scoring it on the validation rows."""

import dataclasses
import textwrap
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from trainables.data.parts import Fold, Part, RowPart
from trainables.models.weights import Weights, read_weights
from trainables.storage import Location, StorageError
from trainables.training.comparison import LOSS, Finding, compare_model
from trainables.training.evaluation import Evaluator
from trainables.training.saved_model import rebuild_as_a_user

STAND_IN_ROWS = 256


class LeftOut(ValueError):
    """A converted file cannot be made, or would not be the model. The message is a clause that says why."""


def brief(error: BaseException) -> str:
    """Return an error as a clause for a note. Of a library's error that is its first paragraph, in whole words."""
    if isinstance(error, LeftOut):
        return str(error)
    paragraph = str(error).strip().partition("\n\n")[0]
    return textwrap.shorten(f"{type(error).__name__}: {paragraph}", 300, placeholder=" [...]").rstrip(".")


def checked_rows(fold: Fold) -> Part:
    """Return the validation rows or, in a run that has none, some training rows."""
    if "val" in fold.sets:
        return fold.sets["val"]
    part = fold.sample(STAND_IN_ROWS)
    return dataclasses.replace(part, indices=part.indices[:STAND_IN_ROWS]) if isinstance(part, RowPart) else part


class FileChecks:
    """Checks the files that are made from one checkpoint, and keeps a finding for each.

    `evaluator` holds the checkpoint's model. Its own scores stand in where the run `reported` none for these rows.
    `title` is what the user calls the folder.
    """

    def __init__(
        self, evaluator: Evaluator, rows: Part, reported: Mapping[str, float], metric: str, title: str
    ) -> None:
        self.evaluator = evaluator
        self.rows = rows
        self.metric = metric
        self.title = title
        self.reported = reported if LOSS in reported else evaluator.metrics("val", rows)
        self.findings: dict[str, Finding] = {}

    def record(self, name: str, finding: Finding, note: str | None = None) -> None:
        """Keep a file's finding, and tell the user its note."""
        self.findings[name] = dataclasses.replace(finding, note=note)
        if note:
            warnings.warn(note, stacklevel=1)

    def leave_out(self, name: str, shown_as: str, error: Exception) -> None:
        """Record that a converted file is not handed out, and why."""
        self.record(name, Finding("left_out"), f"There is no {self.title}/{shown_as}: {brief(error)}. Use sweeps.load.")

    def as_json(self) -> dict[str, Any]:
        return {
            name: {key: value for key, value in vars(finding).items() if value is not None}
            for name, finding in self.findings.items()
        }

    def compare(self, model: nn.Module, same_state: bool) -> Finding:
        """Score a model in the place of the checkpoint's. `compare_scores` says what `same_state` allows."""
        evaluator = dataclasses.replace(self.evaluator, model=model.to(self.evaluator.ranks.device))
        return compare_model(evaluator, self.rows, self.reported, self.metric, same_state)

    def check_weights(self, folder: Location, name: str) -> None:
        """Load a weight file into a model that was built with another seed than the run's, and record its finding."""
        title = f"{self.title}/{name}"
        try:
            weights = read_weights(folder / name)
            finding, cause = self._check_loaded(rebuild_as_a_user(self.evaluator.task, weights, title), weights)
        except StorageError:
            raise
        except Exception as error:
            self.record(name, Finding("failed"), f"{title} cannot be loaded and scored ({brief(error)}).")
        else:
            self.record(name, finding, cause and f"{title} {finding} as reported. {cause}")

    def _check_loaded(self, loaded: nn.Module, weights: Weights) -> tuple[Finding, str | None]:
        """Return the finding for a model that was loaded from these weights and, if it disagrees, the cause."""
        own = self.evaluator.model
        damaged = differing(own.state_dict(), loaded.state_dict())
        drawn = differing(_unsaved_tensors(own), _unsaved_tensors(loaded))
        finding = self.compare(loaded, same_state=not damaged and not drawn)
        if finding.agrees:
            return finding, None
        if self.compare(own, same_state=True).agrees:
            if damaged:
                return finding, f"It does not hold the checkpoint's {_some(damaged)}. Run the command again."
            return finding, (
                f"The model draws {_some(drawn) or 'something'} at random when it is built, and does not save it. "
                "Keep such values in register_buffer or return them from prepare, and train again."
            )
        if changed := differing(weights.tensors, loaded.state_dict()):
            return finding, (
                f"The model changes {_some(changed)} in eval() or while it is scored. Leave saved tensors as they are "
                "there, and train again."
            )
        suspects = _some(list(_unsaved_tensors(loaded))) or "a plain attribute"
        return finding, (
            f"The trained model had something that state_dict() does not hold, such as {suspects}. "
            "Keep it in a persistent buffer (register_buffer), and train again."
        )


def _unsaved_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Return the buffers that are not persistent, and the tensors in plain attributes."""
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
    """Return the names under which both hold a tensor, but not the same."""
    return [
        name
        for name, one in first.items()
        if isinstance(one, Tensor)
        and isinstance(other := second.get(name), Tensor)
        and not torch.equal(one.cpu().to_dense(), other.cpu().to_dense())
    ]


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (", ..." if len(names) > 3 else "")
