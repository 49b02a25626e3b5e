"""The `train/` metrics: the terms of each update, summed without waiting for the device."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from trainables.training.parallel import Ranks
from trainables.training.terms import Term, means

PENALTY = "pruning/distill"
"""The term that a pruning level adds to the training loss. It is logged, and left out of `train/loss`."""

Number = Tensor | float
"""On the CPU there is nothing to wait for, so numbers are read at once."""


@dataclass
class Totals:
    """What has been read so far. All but `skipped`, `streak` and `recent` start again at each validation.

    `recent` holds the terms since the last point of the training curve.
    """

    terms: dict[str, list[float]] = field(default_factory=dict)
    added: list[str] = field(default_factory=list)
    norm: float = 0.0
    updates: int = 0
    skipped: int = 0
    streak: int = 0
    recent: dict[str, list[float]] = field(default_factory=dict)


class MetricTotals:
    """Sums the terms of the updates that were applied, over all ranks, and counts those that were skipped."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.totals = Totals()
        self._names: list[str] = []
        self._terms: list[tuple[int, int, Mapping[str, tuple[Number, Number | None]]]] = []
        self._norms: list[Number] = []
        self._keep: Callable[[Tensor], Number] = Tensor.item if ranks.on_host else _copied

    def name_terms(self, names: list[str], added: list[str]) -> None:
        """Set the names of the loss's terms, and of those that are added up."""
        self._names = names
        self.totals.added = [name for name in added if name != PENALTY]

    def add_terms(self, terms: Mapping[str, Term], rows: int) -> None:
        """Keep a micro-batch's terms, without waiting for the device."""
        kept = {
            name: (self._keep(value), None if weight is None else self._keep(weight))
            for name, (value, weight, _) in terms.items()
        }
        self._terms.append((len(self._norms), rows, kept))

    def add_loss(self, loss: Tensor, rows: int) -> None:
        """Keep a batch's loss, where that is its only term."""
        self._terms.append((len(self._norms), rows, {"loss": (self._keep(loss), None)}))

    def end_update(self, gradient_norm: Number) -> None:
        """Close an update. It counts as skipped if its gradient's norm is not finite."""
        self._norms.append(gradient_norm)

    def read(self) -> None:
        """Fetch the pending updates from the device. Every rank must call this at the same steps."""
        if not self._norms:
            return
        norms = _floats(self._norms)
        applied = list(map(math.isfinite, norms))
        counted = [(rows, terms) for update, rows, terms in self._terms if applied[update]]
        sums = [_sums(name, counted) for name in self._names]
        if self.ranks.size > 1:
            sums = self.ranks.sum(torch.tensor(sums, dtype=torch.float64, device=self.ranks.device)).tolist()
        totals = self.totals
        for name, (value, weight) in zip(self._names, sums, strict=True):
            for summed in (totals.terms, totals.recent):
                before = summed.get(name, [0.0, 0.0])
                summed[name] = [before[0] + value, before[1] + weight]
        for norm, finite in zip(norms, applied, strict=True):
            totals.streak = 0 if finite else totals.streak + 1
            totals.skipped += not finite
            totals.updates += finite
            totals.norm += norm if finite else 0
        self._terms = []
        self._norms = []

    def metrics(self, loss_weights: Mapping[str, float]) -> dict[str, float]:
        """Return the `train/` metrics of the updates that were read since the last restart."""
        totals = self.totals
        if not totals.updates and not totals.skipped:
            return {}
        found = {f"train/{name}": value for name, value in means(totals.terms, totals.added, loss_weights).items()}
        found["train/skipped_updates"] = totals.skipped
        if totals.updates:
            found["train/grad_norm"] = totals.norm / totals.updates
        return found

    def take_recent_loss(self, loss_weights: Mapping[str, float]) -> float:
        """Return the mean loss of the updates that were read since the last call."""
        loss = means(self.totals.recent, self.totals.added, loss_weights)["loss"]
        self.totals.recent = {}
        return loss

    def restart(self) -> None:
        """Start the means again, as after a validation."""
        self.totals = replace(self.totals, terms={}, norm=0.0, updates=0)


def _copied(value: Tensor) -> Tensor:
    """Copy a term. It may be a parameter or a buffer, which the next update changes in place."""
    return value.detach().clone()


def _floats(numbers: Sequence[Any]) -> list[float]:
    """Read numbers, in one transfer if they are on a device."""
    return torch.stack(list(numbers)).tolist() if numbers and isinstance(numbers[0], Tensor) else list(numbers)


def _sums(name: str, batches: list[tuple[int, Mapping[str, Any]]]) -> list[float]:
    """Return a term's total and weight over these batches."""
    values = _floats([terms[name][0] for _, terms in batches])
    if batches and batches[0][1][name][1] is not None:
        return [sum(values), sum(_floats([terms[name][1] for _, terms in batches]))]
    rows = [rows for rows, _ in batches]
    return [sum(map(operator.mul, values, rows)), sum(rows)]
