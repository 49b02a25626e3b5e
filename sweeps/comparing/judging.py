"""Judging each arm against the control, on fresh seeds and rows that all arms share.

An interval is built in three steps, each of which can only widen it:

1. The two winners are compared seed by seed, which allows for the luck of rows and seeds.
2. The spread of each arm's leaders bounds how much better it could do with a luckier search.
3. If an arm is still behind, it trains with the other's winning values, and with the user's own. The interval is
   stretched to hold theirs. So of two equal arms neither loses for having missed what the other has found.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from sweeps.cluster.opening import OpenPool
from sweeps.comparing.searches import Search, Values
from sweeps.comparing.sessions import Results, export_winner, rerun
from sweeps.config.settings import SweepSettings
from sweeps.errors import SweepError
from sweeps.identity import digest
from sweeps.redaction import redact
from sweeps.results.comparisons import AgainstControl, ArmRecord, ComparisonFolder, ComparisonSummary, Outcome, Role
from sweeps.results.migrations import FORMAT
from sweeps.results.records import Rerun, RowKind
from sweeps.scheduling.reruns import comparison_seeds, starts_from_weights
from sweeps.search.differences import Difference, choose_rows, difference, judged_on, reading_of
from sweeps.search.luck import room_to_gain
from trainables.errors import SettingError

Train = Callable[[Search, Sequence[Values], Sequence[int]], list[Results]]
"""Trains these configurations of an arm on these seeds."""

SEEDS = 6
FEWEST_SEEDS = 2
ALPHA = 0.05
PLACES = ("name", "results", "code", "tracking.", "format", "finalist", "max_finalist", "keep.", "slots", "cluster.")
"""The settings that change no result, and so are not listed among an arm's changes."""


@dataclass(frozen=True)
class Entry:
    """A configuration of an arm, with its results on the fresh seeds. `role` is None for one of the leaders."""

    values: Values
    results: Results
    role: Role | None = None

    @property
    def is_sound(self) -> bool:
        return len(self.results) >= FEWEST_SEEDS and None not in self.results.values()

    def on(self, seeds: Sequence[int]) -> list[Rerun]:
        return [found for seed in seeds if (found := self.results.get(seed))]


@dataclass
class Side:
    """An arm's search, and all that it has run on the fresh seeds."""

    search: Search
    entries: list[Entry] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.search.arm.name

    @property
    def leaders(self) -> list[Entry]:
        """Those that broke on a fresh seed cannot win."""
        return [entry for entry in self.entries if entry.role is None and entry.is_sound]

    @property
    def winner(self) -> Entry | None:
        return next(iter(self.leaders), None)


def judge(
    folder: ComparisonFolder, searches: Sequence[Search], settings: SweepSettings, notes: list[str], open_pool: OpenPool
) -> None:
    """Train what is missing on the fresh seeds, and write `summary.json`. The first search is the control's.

    A winner that is not the one in its sweep's `best/` is saved beside its reruns.
    """
    keeps_validation = any(starts_from_weights(search.config) for search in searches)
    all_notes = list(notes)

    def train(search: Search, points: Sequence[Values], seeds: Sequence[int]) -> list[Results]:
        name = search.arm.name
        results, more_notes = rerun(search, points, seeds, folder.reruns(name), keeps_validation, open_pool)
        all_notes.extend(f"In {name}: {text}" for text in more_notes)
        return results

    judging = Judging(searches, settings, train)
    summary = judging.summary(folder)
    summary["notes"] = list(dict.fromkeys(all_notes))
    (folder / "summary.json").write_json(summary, indent=2)
    for search, winner, record in zip(searches, judging.winners(), summary["arms"], strict=True):
        can_export = search.can_train and search.config.program.holds_model
        if winner and can_export and folder.sweep_with_winner(record) is None:
            export_winner(search, winner.values, folder.reruns(search.arm.name), keeps_validation, open_pool)


class Judging:
    """Creating one trains the leaders of all arms, which decides on which seeds and rows they are judged."""

    def __init__(self, searches: Sequence[Search], settings: SweepSettings, train: Train) -> None:
        self._train = train
        self._margin = settings.finalist_margin
        self._objective = searches[0].config.settings.objective[0]
        self._sides = [Side(search) for search in searches]
        self._seeds = _fresh_seeds(searches, settings)
        for side in self._sides:
            self._add(side, [(None, trial.values) for trial in side.search.leaders])
        self._seeds = self._shared_seeds()
        winners = [side.winner.on(self._seeds) for side in self._sides if side.winner]
        self._rows: RowKind = choose_rows(winners, self._objective.metric)

    def winners(self) -> list[Entry | None]:
        return [side.winner for side in self._sides]

    def outcomes(self) -> list[AgainstControl]:
        control, *others = self._sides
        return [self._against_control(side, control) for side in others]

    def summary(self, folder: ComparisonFolder) -> ComparisonSummary:
        control = self._sides[0]
        comparison = self.outcomes()
        changes = _changes([side.search for side in self._sides])
        return ComparisonSummary(
            format=FORMAT,
            name=folder.root.name,
            objective=control.search.manifest["objective"],
            control=control.name,
            comparison=comparison,
            judged_on=judged_on(self._rows),
            rows=self._rows,
            seeds=self._seeds,
            arms=[self._record(side, folder, changes[side.name]) for side in self._sides],
            notes=[],
        )

    def _add(self, side: Side, wanted: Sequence[tuple[Role | None, Values]]) -> None:
        """Train these configurations of an arm, unless it has them already."""
        roles: dict[str, tuple[Role | None, Values]] = {}
        for role, values in wanted:
            if all(values != entry.values for entry in side.entries):
                roles.setdefault(digest(values), (role, values))
        if not roles:
            return
        results = self._train(side.search, [values for _, values in roles.values()], self._seeds)
        for (role, values), found in zip(roles.values(), results, strict=True):
            side.entries.append(Entry(values, found, role))

    def _shared_seeds(self) -> list[int]:
        """The seeds that the first leader of each arm has finished."""
        firsts = [side.winner or side.entries[0] for side in self._sides]
        seeds = [seed for seed in self._seeds if all(seed in entry.results for entry in firsts)]
        if len(seeds) < FEWEST_SEEDS:
            raise SweepError("Fewer than two fresh seeds gave a score in every arm. The same command tries again.")
        return seeds

    def _against_control(self, side: Side, control: Side) -> AgainstControl:
        found = AgainstControl(
            arm=side.name,
            outcome="undecided",
            difference=None,
            low=None,
            high=None,
            judged_on=judged_on(self._rows),
            margin=None,
            winners_low=None,
            winners_high=None,
            matched_by=None,
        )
        if side.winner is None or control.winner is None:
            return found
        winners = self._difference(side.winner, control.winner)
        if winners.difference and self._ignores_seeds(side) and self._ignores_seeds(control):
            return found | {"difference": winners.difference}
        low, high = self._with_luck(winners, side, control)
        for role, other in self._second_chances(side, control, self._outcome(low, high, winners.margin)):
            if (low > 0 and other.low <= 0) or (high < 0 and other.high >= 0):
                found["matched_by"] = role
            if winners.difference > 0:
                low = min(low, other.low)
            else:
                high = max(high, other.high)
        found |= {"outcome": self._outcome(low, high, winners.margin), "difference": winners.difference}
        found |= {"low": low, "high": high, "margin": winners.margin}
        found |= {"winners_low": winners.low, "winners_high": winners.high}
        return found

    def _ignores_seeds(self, side: Side) -> bool:
        """Whether a program that seeds itself gave one score on every seed. It may only repeat its search's luck."""
        is_constant = all(len(set(self._scores(entry))) == 1 for entry in side.leaders)
        return is_constant and side.search.config.program.seed_advice() is not None

    def _outcome(self, low: float, high: float, margin: float) -> Outcome:
        if low > 0 or high < 0:
            return "better" if self._objective.cost(low) < 0 else "worse"
        return "same" if -margin <= low and high <= margin else "undecided"

    def _difference(self, entry: Entry, control: Entry) -> Difference:
        seeds = [seed for seed in self._seeds if seed in entry.results and seed in control.results]
        comparisons = len(self._sides) - 1
        trials = 2 * max(len(side.search.trials) for side in self._sides)
        sides = (entry.on(seeds), control.on(seeds))
        return difference(*sides, self._objective, self._margin, comparisons, trials, self._rows)

    def _with_luck(self, winners: Difference, side: Side, control: Side) -> tuple[float, float]:
        """Widen each end of the interval by what the arm that it favours may have missed."""
        if [self._scores(one) for one in side.leaders] == [self._scores(one) for one in control.leaders]:
            return winners.low, winners.high  # one search, made twice
        falls, rises = (side, control) if self._objective.mode == "min" else (control, side)
        below = math.hypot(winners.difference - winners.low, self._room_to_gain(falls))
        above = math.hypot(winners.high - winners.difference, self._room_to_gain(rises))
        return winners.difference - below, winners.difference + above

    def _room_to_gain(self, side: Side) -> float:
        leaders = side.leaders
        seeds = [seed for seed in self._seeds if all(seed in entry.results for entry in leaders)]
        if side.search.is_exhaustive or len(seeds) < FEWEST_SEEDS:
            return 0.0
        scores = [[self._score(found) for found in entry.on(seeds)] for entry in leaders]
        return room_to_gain(scores, ALPHA / (len(self._sides) - 1))

    def _second_chances(self, side: Side, control: Side, outcome: Outcome) -> list[tuple[Role, Difference]]:
        """The differences if the arm that is behind takes the other's winning values, or the user's own."""
        if outcome not in ("better", "worse"):
            return []
        behind, ahead = (control, side) if outcome == "better" else (side, control)
        assert behind.winner is not None and ahead.winner is not None
        wanted: list[tuple[Role, Values]] = [("own values", values) for values in behind.search.own_values()]
        if borrowed := behind.search.borrowed(behind.winner.values, ahead.winner.values):
            wanted.insert(0, ("other arm's values", borrowed))
        self._add(behind, wanted)
        found = []
        for role, values in wanted:
            entry = next(entry for entry in behind.entries if entry.values == values)
            if entry.is_sound and len(entry.on(self._seeds)) >= FEWEST_SEEDS:
                pair = (ahead.winner, entry) if behind is control else (entry, ahead.winner)
                found.append((role, self._difference(*pair)))
        return found

    def _score(self, found: Rerun) -> float:
        return reading_of(found, self._objective.metric, self._rows)["score"]

    def _scores(self, entry: Entry) -> list[float | None]:
        results = (entry.results.get(seed) for seed in self._seeds)
        return [None if found is None else self._score(found) for found in results]

    def _record(self, side: Side, folder: ComparisonFolder, changes: dict[str, Any]) -> ArmRecord:
        search = side.search
        winner = side.winner
        trial = winner and search.trial_with(winner.values)
        return ArmRecord(
            arm=side.name,
            folder=folder.place_of(search.folder),
            changes=changes,
            trial=trial.number if trial else None,
            searched=redact(winner.values) if winner else {},
            score=fmean(map(self._score, winner.on(self._seeds))) if winner else None,
            search_score=trial.score if trial else None,
            trials=len(search.trials),
            epochs=sum(one.epochs for one in search.trials),
            seconds=sum(one.seconds for one in search.trials),
            contestants=[
                {
                    "role": entry.role or ("winner" if entry is winner else "runner-up"),
                    "trial": searched.number if (searched := search.trial_with(entry.values)) else None,
                    "searched": redact(entry.values),
                    "scores": self._scores(entry),
                }
                for entry in side.entries
            ],
        )


def _fresh_seeds(searches: Sequence[Search], settings: SweepSettings) -> list[int]:
    """Seeds that no search has used. If an arm cannot train, they are those of its own confirmation."""
    count = settings.finalist_seeds or (settings.max_finalist_seeds if settings.given("max_finalist_seeds") else SEEDS)
    stored = [search for search in searches if not search.can_train]
    if not stored:
        return comparison_seeds(max(search.config.settings.seed for search in searches), count)
    seeds = set.intersection(*(set(map(int, search.leaders[0].reruns)) for search in stored))
    seeds -= {search.config.settings.seed for search in searches}
    if len(seeds) < FEWEST_SEEDS:
        raise SettingError(
            f"The code of {stored[0].arm.name} has changed since it ran, and it has too few runs on fresh seeds.",
            way_out="Keep each version in a folder of its own, and give each arm of `compare:` its `code`.",
        )
    return sorted(seeds)


def _changes(searches: Sequence[Search]) -> dict[str, dict[str, Any]]:
    """By arm: its value of each setting, range or module that is not the same in all arms."""
    described = {search.arm.name: _described(search.manifest) for search in searches}
    control, *others = described.values()
    keys = dict.fromkeys(key for one in described.values() for key in one)
    differing = [key for key in keys if any(other.get(key) != control.get(key) for other in others)]
    return {name: {key: one.get(key) for key in differing} for name, one in described.items()}


def _described(manifest: Mapping[str, Any]) -> dict[str, Any]:
    settings = {key: value for key, value in manifest["settings"].items() if not key.startswith(PLACES)}
    code = {f"code of {module}": mark[:8] for module, mark in manifest["fingerprints"]["code"].items()}
    return settings | manifest["search"] | code
