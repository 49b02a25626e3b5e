"""Training metrics, kept on the device and read once per window of updates."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from trainables.training.ranks import Ranks
from trainables.training.terms import Term, means

PENALTY = "pruning/distill"
"""The term that a pruning level adds to the training loss. It is logged, and left out of `train/loss`."""


@dataclass
class Totals:
    """What has been read so far. All but `skipped` and `streak` start again at each validation."""

    terms: dict[str, list[float]] = field(default_factory=dict)
    added: list[str] = field(default_factory=list)
    norm: float = 0.0
    updates: int = 0
    skipped: int = 0
    streak: int = 0


class Tally:
    """Sums the terms of the updates that were applied, over all ranks, and counts those that were skipped."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.totals = Totals()
        self._names: list[str] = []
        self._terms: list[tuple[int, int, Mapping[str, tuple[Tensor, Tensor | None]]]] = []
        self._norms: list[Tensor] = []

    def name_terms(self, names: list[str], added: list[str]) -> None:
        self._names = names
        self.totals.added = [name for name in added if name != PENALTY]

    def add_terms(self, terms: Mapping[str, Term], rows: int) -> None:
        kept = {name: (term.value.detach(), term.weight) for name, term in terms.items()}
        self._terms.append((len(self._norms), rows, kept))

    def end_update(self, gradient_norm: Tensor) -> None:
        self._norms.append(gradient_norm)

    def read(self) -> None:
        """Fetch the pending updates from the device. Every rank must call this at the same steps."""
        if not self._norms:
            return
        norms = torch.stack(self._norms).double()
        applied = norms.isfinite()
        sums = norms.new_zeros(len(self._names), 2)
        if self._terms:
            counted = applied[[update for update, _, _ in self._terms]]
            rows = norms.new_tensor([rows for _, rows, _ in self._terms])
            for index, name in enumerate(self._names):
                values, weights = zip(*(terms[name] for _, _, terms in self._terms), strict=True)
                total = torch.stack(values).double()
                pairs = (total * rows, rows) if weights[0] is None else (total, torch.stack(weights).double())
                sums[index] = torch.stack(pairs).where(counted, 0).sum(dim=1)
        totals = self.totals
        for name, (value, weight) in zip(self._names, self.ranks.sum(sums).tolist(), strict=True):
            before = totals.terms.get(name, [0.0, 0.0])
            totals.terms[name] = [before[0] + value, before[1] + weight]
        for norm, finite in zip(norms.tolist(), applied.tolist(), strict=True):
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
