"""Which trial trains next, and for how long. Every answer follows from the entries, so a sweep can always resume."""

import math
from collections.abc import Sequence
from typing import Literal

from sweeps.search.curves import ROUNDING
from sweeps.search.cutoff import Cutoff
from sweeps.search.entry import Entry
from sweeps.search.halving import Halving
from sweeps.search.rungs import Field, choose_rungs
from sweeps.search.stopping_settings import StoppingSettings


class Race:
    """`marks` are the progress values at which a trial can be paused, and none is before `earliest`.

    `must_complete` unprotected trials complete, where `trials` and the budget allow. A `budget` is the total that the
    sweep may spend, in full trainings.
    """

    def __init__(
        self,
        settings: StoppingSettings,
        *,
        marks: Sequence[float],
        earliest: float,
        trials: int | None,
        must_complete: int,
        slots: int,
    ) -> None:
        self._settings, self._trials, self._must_complete, self._slots = settings, trials, must_complete, slots
        self.rungs = choose_rungs(settings, marks, earliest, trials)
        self._halves = settings.rule == "halving" and bool(self.rungs)

    def next(self, entries: Sequence[Entry], budget: float | None, can_start: bool) -> int | Literal["new"] | None:
        """For a free slot: the number of an entry to resume, "new", or None if there is nothing to do now."""
        field = Field(self.rungs, entries)
        if self._halves:
            choice = self._halving(field, budget, can_start).next()
        else:
            choice = self._cutoff(field, budget).next(self._room(field, can_start))
        return choice.number if isinstance(choice, Entry) else choice

    def pauses(self, entry: Entry, entries: Sequence[Entry], budget: float | None) -> list[float]:
        """The marks ahead at which a trial that starts or resumes must wait for a verdict."""
        ahead = [rung for rung in self.rungs if entry.progress + ROUNDING < rung < entry.length - ROUNDING]
        if entry.protected or not ahead:
            return []
        # One that is resumed although it is behind is needed to complete.
        if not self._halves and entry.curve and self._cutoff(self._asking(entry, entries), budget).behind(entry):
            return []
        return ahead

    def goes_on(self, entry: Entry, entries: Sequence[Entry], budget: float | None) -> bool:
        """The verdict at a pause. False pauses the trial, and `next` may resume it later."""
        if entry.protected:
            return True
        field = self._asking(entry, entries)
        if not self._halves:
            return self._cutoff(field, budget).passes(entry)
        plan = self._halving(field, budget, can_start=True)
        return (field.level(entry) > 0 and plan.sure_of(entry)) or plan.next() is entry

    def hopeless(self, entries: Sequence[Entry], budget: float | None) -> list[int]:
        """Paused entries that this plan will not resume, worst first. A few spares are held in case leaders break."""
        field = Field(self.rungs, entries)
        return (self._halving(field, budget, True) if self._halves else self._cutoff(field, budget)).hopeless()

    def _asking(self, entry: Entry, entries: Sequence[Entry]) -> Field:
        return Field(self.rungs, [*(other for other in entries if other.number != entry.number), entry], entry.number)

    def _room(self, field: Field, can_start: bool) -> float:
        if not can_start:
            return 0
        return math.inf if self._trials is None else max(self._trials - field.started, 0)

    def _halving(self, field: Field, budget: float | None, can_start: bool) -> Halving:
        plan = Halving(field, budget, self._trials, self._must_complete, self._slots)
        plan.plan(self._room(field, can_start))
        return plan

    def _cutoff(self, field: Field, budget: float | None) -> Cutoff:
        return Cutoff(field, self._settings, budget, self._must_complete)
