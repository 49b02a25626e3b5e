"""Training metrics, kept on the device and read once per window of updates."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from trainables.training.ranks import Ranks
from trainables.training.terms import Term, means

PENALTY = "pruning/distill"
"""The term that a pruning level adds to the training loss. It is logged, and left out of `train/loss`."""

Number = Tensor | float
"""On the CPU there is nothing to wait for, so numbers are read at once."""


@dataclass
class Totals:
    """What has been read so far. All but `skipped` and `streak` start again at each validation."""

    terms: dict[str, list[float]] = field(default_factory=dict)
    added: list[str] = field(default_factory=list)
    norm: float = 0.0
    updates: int = 0
    skipped: int = 0
    streak: int = 0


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
        self._names = names
        self.totals.added = [name for name in added if name != PENALTY]

    def add_terms(self, terms: Mapping[str, Term], rows: int) -> None:
        kept = {
            name: (self._keep(value), None if weight is None else self._keep(weight))
            for name, (value, weight, _) in terms.items()
        }
        self._terms.append((len(self._norms), rows, kept))

    def add_loss(self, loss: Tensor, rows: int) -> None:
        self._terms.append((len(self._norms), rows, {"loss": (self._keep(loss), None)}))

    def end_update(self, gradient_norm: Number) -> None:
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
            before = totals.terms.get(name, [0.0, 0.0])
            totals.terms[name] = [before[0] + value, before[1] + weight]
        for norm, finite in zip(norms, applied, strict=True):
            totals.streak = 0 if finite else totals.streak + 1
            totals.skipped += not finite
            totals.updates += finite
            totals.norm += norm if finite else 0
        self._terms, self._norms = [], []

    def metrics(self, loss_weights: Mapping[str, float]) -> dict[str, float]:
        totals = self.totals
        if not totals.updates and not totals.skipped:
            return {}
        found = {f"train/{name}": value for name, value in means(totals.terms, totals.added, loss_weights).items()}
        found["train/skipped_updates"] = totals.skipped
        if totals.updates:
            found["train/grad_norm"] = totals.norm / totals.updates
        return found

    def restart(self) -> None:
        self.totals = Totals(added=self.totals.added, skipped=self.totals.skipped, streak=self.totals.streak)


def _copied(value: Tensor) -> Tensor:
    """A term may be a parameter or a buffer, which the next update changes in place."""
    return value.detach().clone()


def _floats(numbers: Sequence[Any]) -> list[float]:
    """In one transfer, if they are on a device."""
    return torch.stack(list(numbers)).tolist() if numbers and isinstance(numbers[0], Tensor) else list(numbers)


def _sums(name: str, batches: list[tuple[int, Mapping[str, Any]]]) -> list[float]:
    """A term's total and weight."""
    values = _floats([terms[name][0] for _, terms in batches])
    if batches and batches[0][1][name][1] is not None:
        return [sum(values), sum(_floats([terms[name][1] for _, terms in batches]))]
    rows = [rows for rows, _ in batches]
    return [sum(map(operator.mul, values, rows)), sum(rows)]
