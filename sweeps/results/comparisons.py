"""A comparison's folder: its records, and its outcome in plain sentences.

comparison.json   which sweeps are its arms
summary.json      the outcome
arms/NAME/        each arm's sweep, unless finished sweeps were compared
reruns/NAME/      the records of each arm's runs on fresh seeds, and `best/` if its sweep's is not the winner's
"""

import itertools
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypedDict

from sweeps.redaction import redact
from sweeps.results.exports import model_folder
from sweeps.results.folder import COMPARISON_MANIFEST, SweepFolder, read_record, readable_record
from sweeps.results.migrations import format_of
from sweeps.results.records import JudgedOn, ObjectiveRecord, RowKind
from sweeps.results.trial import Trial
from sweeps.results.verdict import judged_on_text, settings_text
from trainables.errors import SettingError, nearest
from trainables.settings import Objective
from trainables.storage import Location

Outcome = Literal["better", "worse", "same", "undecided"]
Role = Literal["winner", "runner-up", "own values", "other arm's values"]


class ComparisonManifest(TypedDict):
    """`comparison.json`. `arms` has each arm's folder, the control first. A relative one counts from this folder."""

    format: int
    id: str
    created: float
    name: str
    experiment: str
    state: Literal["running", "finished", "interrupted", "failed"]
    objective: list[ObjectiveRecord]
    arms: dict[str, str]
    tracking_uri: str | None


class Contestant(TypedDict):
    """A configuration that ran on the fresh seeds. `trial` is its number in the arm's search, if it was tried there.

    `scores` has one for each seed, and None for a run that broke or is missing.
    """

    role: Role
    trial: int | None
    searched: dict[str, Any]
    scores: list[float | None]


class ArmRecord(TypedDict):
    """An arm's winner, with its mean `score` on the fresh seeds, and what its search has spent.

    `changes` has what the arm sets or searches in another way than the control.
    """

    arm: str
    folder: str
    changes: dict[str, Any]
    trial: int | None
    searched: dict[str, Any]
    score: float | None
    search_score: float | None
    trials: int
    epochs: float
    seconds: float
    contestants: list[Contestant]


class AgainstControl(TypedDict):
    """An arm's score less the control's. There is none if every leader of either broke, and no interval if both
    ignore their seeds.

    `winners_low` and `winners_high` bound the difference between the two winners, over rows and seeds. `low` and `high`
    also allow for the luck of the searches, and for the configuration of the arm behind that it was `matched_by`.
    """

    arm: str
    outcome: Outcome
    difference: float | None
    low: float | None
    high: float | None
    judged_on: JudgedOn
    margin: float | None
    winners_low: float | None
    winners_high: float | None
    matched_by: Role | None


class ComparisonSummary(TypedDict):
    """A comparison's `summary.json`."""

    format: int
    name: str
    objective: list[ObjectiveRecord]
    control: str
    comparison: list[AgainstControl]
    judged_on: JudgedOn
    rows: RowKind
    seeds: list[int]
    arms: list[ArmRecord]
    notes: list[str]


@dataclass(frozen=True)
class ComparisonFolder:
    root: Location

    def __truediv__(self, name: str) -> Location:
        return self.root / name

    def read_manifest(self) -> ComparisonManifest | None:
        if manifest := read_record(self.root / COMPARISON_MANIFEST):
            format_of(manifest, self.root)
        return manifest

    def require_manifest(self) -> ComparisonManifest:
        if (manifest := self.read_manifest()) is None:
            raise SettingError(f"{self.root} is not a comparison's folder: it has no {COMPARISON_MANIFEST}.")
        return manifest

    def read_summary(self) -> ComparisonSummary | None:
        return read_record(self.root / "summary.json")

    def reruns(self, arm: str) -> SweepFolder:
        return SweepFolder(self.root / "reruns" / arm)

    def arms(self) -> dict[str, SweepFolder]:
        """Each arm's sweep, the control first. One that has not started has no folder yet."""
        return {name: SweepFolder(self._located(place)) for name, place in self.require_manifest()["arms"].items()}

    def own_sweeps(self) -> list[SweepFolder]:
        """The sweeps within this folder. Finished sweeps that were only compared are not among them."""
        folders = [SweepFolder(self.root / "arms" / name) for name in (self.root / "arms").names()]
        return [folder for folder in folders if (folder / "sweep.json").exists()]

    def arm(self, name: str | None = None, part: str = "best") -> tuple[str, SweepFolder]:
        """The arm of this name, or else the best on the fresh seeds, and the folder with this `part` of its winner."""
        arms = self.arms()
        summary = self.read_summary()
        if name is None and (summary is None or (name := best_arm(summary)) is None):
            raise SettingError(f"{self.root} has no outcome yet. Run its command to the end, or name an arm.")
        if name not in arms:
            raise SettingError(f"{self.root} has no arm {name}.", "arm", nearest(name, arms))
        record = next((one for one in summary["arms"] if one["arm"] == name), None) if summary else None
        if record is None or record["score"] is None:
            return name, arms[name]
        sweep = self.sweep_with_winner(record)
        if sweep is None or (part != "best" and sweep.root != arms[name].root):
            winner = settings_text(record["searched"])
            raise SettingError(
                f"The {part} model in the sweep of {name} is not that of the winner that was compared ({winner}).",
                way_out=f"To take it all the same, use that sweep's own folder: {redact(arms[name].root.uri)}",
            )
        return name, sweep

    def sweep_with_winner(self, record: ArmRecord) -> SweepFolder | None:
        """The folder whose `best/` holds the configuration that stood for an arm: its sweep, or else its reruns."""
        for sweep in (SweepFolder(self._located(record["folder"])), self.reruns(record["arm"])):
            if (best := model_folder(sweep, "best").record()) is None:
                continue
            trial = readable_record(sweep.trial(best["trial"]) / "trial.json")
            if trial and redact(trial["values"]) == record["searched"]:
                return sweep
        return None

    def place_of(self, sweep: SweepFolder) -> str:
        """How the manifest names a sweep's folder: by a relative path if it can, so that both may move together."""
        if self.root.local and sweep.root.local:
            return os.path.relpath(sweep.root.uri, self.root.uri)
        own = self.root / "arms" / sweep.root.name
        return f"arms/{sweep.root.name}" if own == sweep.root else redact(sweep.root.uri)

    def _located(self, place: str) -> Location:
        if os.path.isabs(place) or not Location(place).local:
            return Location(place)
        return Location(os.path.normpath((self.root / place).uri)) if self.root.local else self.root / place


def comparison_at(place: str) -> ComparisonFolder | None:
    """The comparison at a path or URI that the user gave, or None if something else is there."""
    root = Location(place)
    root = Location(os.path.abspath(os.path.expanduser(root.uri))) if root.local else root
    return ComparisonFolder(root) if (root / COMPARISON_MANIFEST).exists() else None


def best_arm(summary: ComparisonSummary) -> str | None:
    """The arm whose winner has the best mean on the fresh seeds. In a tie, the earlier one."""
    cost = Objective(**summary["objective"][0]).cost
    costs = {one["arm"]: cost(one["score"]) for one in summary["arms"] if one["score"] is not None}
    return min(costs, key=costs.__getitem__, default=None)


class Spent(NamedTuple):
    """What all trials of a search had spent when one of them completed, at this Unix time, and the best score."""

    epochs: float
    seconds: float
    time: float
    best: float


def best_by_budget(trials: Iterable[Trial], objective: Objective) -> list[Spent]:
    """Follow a search through time. There is a point for each complete trial, and one for the end."""
    steps = []
    for trial in trials:
        for run in trial.runs:
            totals = [(0.0, 0.0), *((report["epoch"], report["seconds"]) for report in run.history)]
            for report, (before, after) in zip(run.history, itertools.pairwise(totals), strict=True):
                is_last = trial.state == "complete" and run is trial.runs[-1] and report is run.history[-1]
                steps.append((report["time"], after[0] - before[0], after[1] - before[1], trial.score, is_last))
    steps.sort(key=lambda step: step[0])
    points = []
    epochs = seconds = 0.0
    best = None
    for index, (time, more_epochs, more_seconds, score, is_last) in enumerate(steps):
        epochs += more_epochs
        seconds += more_seconds
        if is_last and score is not None:
            best = score if best is None else min(best, score, key=objective.cost)
        if best is not None and (is_last or index == len(steps) - 1):
            points.append(Spent(epochs, seconds, time, best))
    return points


# The outcome in words


def comparison_verdict(summary: ComparisonSummary) -> list[str]:
    """A line for each arm against the control, and then what those lines claim."""
    arms = {one["arm"]: one for one in summary["arms"]}
    lines = [_against_control(summary, one, arms) for one in summary["comparison"]]
    together = "" if len(lines) == 1 else f", for all {len(lines)} comparisons together"
    claim = (
        f"This holds at 95%{together}, for these ranges and this budget, and allows for the luck of each search. "
        f"Each arm's leaders trained again on {len(summary['seeds'])} shared seeds."
    )
    return [*lines, f"{claim} {judged_on_text(summary['judged_on'], summary['rows'])}"]


def arm_lines(summary: ComparisonSummary) -> list[str]:
    """A line for each arm: its winner, and what its search has spent."""
    lines = []
    for one in summary["arms"]:
        winner = "no winner" if one["score"] is None else settings_text(one["searched"]) or "nothing was searched"
        lines.append(f"{one['arm']}: {winner} (trials: {one['trials']}, epochs: {one['epochs']:,.0f})")
    return lines


def _against_control(summary: ComparisonSummary, found: AgainstControl, arms: dict[str, ArmRecord]) -> str:
    name = found["arm"]
    control = summary["control"]
    if found["difference"] is None:
        broken = [one for one in (name, control) if arms[one]["score"] is None]
        return f"Undecided between {name} and {control}: every leader of {' and of '.join(broken)} broke on a seed."
    scores = f"{summary['objective'][0]['metric']} {arms[name]['score']:.5g} against {arms[control]['score']:.5g}"
    if found["low"] is None:
        why = "every seed gave the same score, so one seed's luck may be all of that. Let both take `seed` and use it."
        return f"Undecided between {name} and {control}: {scores}, but {why}"
    claim = {
        "better": f"{name} is better than {control}, beyond chance",
        "worse": f"{name} is worse than {control}, beyond chance",
        "same": f"{name} is the same as {control} to within {found['margin']:.3g}",
        "undecided": f"Undecided between {name} and {control}",
    }[found["outcome"]]
    interval = f"{found['difference']:+.3g} (interval {found['low']:+.3g} to {found['high']:+.3g})"
    text = f"{claim}: {scores}, a difference of {interval}."
    return f"{text} {_why_undecided(found, summary['seeds'])}" if found["outcome"] == "undecided" else text


def _why_undecided(found: AgainstControl, seeds: Sequence[int]) -> str:
    low = found["winners_low"] or 0.0
    high = found["winners_high"] or 0.0
    if found["matched_by"]:
        values = "its own values" if found["matched_by"] == "own values" else "the other arm's winning values"
        return f"The arm that is behind catches up with {values}, which its search missed. Raise the budget."
    if low > 0 or high < 0:
        return "The winners differ, but a luckier search could reverse that. Raise the budget."
    if (found["high"] or 0.0) - (found["low"] or 0.0) > 1.5 * (high - low):
        return "Most of that interval is the luck of the searches. A larger budget would narrow it."
    return f"More seeds may narrow it: finalist_seeds={2 * len(seeds)}"
