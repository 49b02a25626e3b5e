"""What to try next, from the folder alone. Each piece of advice needs evidence, and comes with overrides."""

import math
import shlex
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from search_spaces.ranges import Choices, Interval, is_number
from sweeps.config.words import as_word
from sweeps.redaction import HIDDEN
from sweeps.reporting.importance import Importances, importances, ranks
from sweeps.reporting.snapshot import Snapshot
from sweeps.results.trial import Run
from sweeps.results.verdict import settings_text, value_text
from trainables.training.settings import DEFAULT_EPOCHS

BROKEN = ("failed", "diverged")
EDGE_TRIALS = 10
IDLE_TRIALS = 30
IDLE_SHARE = 0.02


@dataclass(frozen=True)
class Advice:
    """`words` are to be added to the sweep's own command."""

    kind: str
    key: str
    text: str
    words: tuple[str, ...]

    @property
    def overrides(self) -> str:
        return shlex.join(self.words)


def advise(snapshot: Snapshot, found: Importances | None = None) -> list[Advice]:
    """At most one piece of advice for each key. Pass the importances as `found` if they are already known."""
    found = found or importances(snapshot)
    by_key: dict[str, Advice] = {}
    faults = (*_no_effect(snapshot), *_failing(snapshot))
    for one in (*faults, *_edges(snapshot, found), *_unfinished(snapshot), *_idle(snapshot, found)):
        if HIDDEN not in one.overrides:
            by_key.setdefault(one.key, one)
    return list(by_key.values())


def _ranges(snapshot: Snapshot) -> Iterator[tuple[str, Choices | Interval, dict[str, Any]]]:
    """Each key that has varied, with its range and what `range_limits` found for it."""
    for key, limits in snapshot.manifest.get("room", {}).items():
        if key in snapshot.axes and isinstance(written := snapshot.written(key), Choices | Interval):
            yield key, written, limits


def _choice_word(key: str, items: list[Any]) -> str:
    return f"{key}=choice({as_word('', items)[2:-1]})"


def _interval_word(key: str, written: Interval, **ends: float) -> str:
    ends = {"low": written.low, "high": written.high} | ends
    if written.step is not None and not (written.integer and written.step == 1):
        return as_word(f"search.{key}", ends | {"step": written.step})
    interval = f"interval({ends['low']},{ends['high']})"
    return f"{key}=tag(log,{interval})" if written.log else f"{key}={interval}"


def _more(snapshot: Snapshot) -> list[str]:
    """Overrides that extend the sweep, since a new range only applies to new trials."""
    settings = snapshot.manifest["settings"]
    count = len(snapshot.trials)
    words = [f"{key}={1.5 * settings[key]:.4g}" for key in ("budget.epochs", "budget.hours") if settings.get(key)]
    if settings.get("trials") or not words:
        words.append(f"trials={max(count + max(10, count // 2), settings.get('trials') or 0)}")
    return words


def _afresh(snapshot: Snapshot) -> list[str]:
    """A new `name` if the user gave one, since a changed problem would be refused under it."""
    name = snapshot.manifest["settings"].get("name")
    return [as_word("name", f"{name}-2")] if name else []


def _no_effect(snapshot: Snapshot) -> Iterator[Advice]:
    """The sweep found that trials which differ in a key have identical curves."""
    for key in snapshot.summary.get("no_effect", ()):
        values = [trial.values[key] for trial in (snapshot.winner, *snapshot.trials) if trial and key in trial.values]
        if values:
            text = f"{key} has no effect on training, so check that the task reads it. To stop searching it:"
            yield Advice("no effect", key, text, (_choice_word(key, values[:1]),))


def _edges(snapshot: Snapshot, found: Importances | None) -> Iterator[Advice]:
    """Widen a range if the winner is at one end, the other leaders are near it, and scores improve towards it."""
    winner = snapshot.winner
    for key, written, limits in _ranges(snapshot):
        if winner is None or not is_number(value := winner.values.get(key)) or (found and found.shares[key] < 0.05):
            continue
        rows = [
            (at, cost)
            for trial, cost in zip(snapshot.ranked, snapshot.costs, strict=True)
            if (at := snapshot.position(trial, key)) is not None
        ]
        places = [at for at, _ in rows]
        costs = [cost for _, cost in rows]
        if len(rows) < EDGE_TRIALS or len(set(places)) < 2 or len(set(costs)) < 2:
            continue
        if (side := _side(written, value)) is None or limits[side] is None:
            continue
        towards = np.array(places) if side == "high" else 1 - np.array(places)
        trend = -np.corrcoef(ranks(list(towards)), ranks(costs))[0, 1] * math.sqrt(len(rows) - 1)  # a z-score
        if trend < 2 or np.median(towards[: max(3, len(rows) // 10)]) < 2 / 3:
            continue
        if isinstance(written, Choices):
            word = _choice_word(key, sorted([*written, limits[side]]))
        else:
            word = _interval_word(key, written, **{side: limits[side]})
        text = f"The winner's {settings_text({key: value})} is at the {side} end of its range, and trials improve "
        yield Advice("edge", key, text + "towards it. To search beyond:", (word, *_more(snapshot)))


def _side(written: Choices | Interval, value: Any) -> str | None:
    if isinstance(written, Choices):
        return {min(written): "low", max(written): "high"}.get(value) if written.ordered else None
    at = written.position(value) or 0.0
    if not written.low <= value <= written.high:
        return None
    return "high" if at > 0.9 or value == written.high else "low" if at < 0.1 or value == written.low else None


def _idle(snapshot: Snapshot, found: Importances | None) -> Iterator[Advice]:
    """Fix a key if the others predict the ranks well without it, and the leaders come from all over its range."""
    winner = snapshot.winner
    ranked = snapshot.ranked
    enough = len(ranked) >= max(IDLE_TRIALS, 6 * len(snapshot.axes))
    if winner is None or found is None or not enough or found.explained < 0.6 or len(snapshot.objectives) > 1:
        return
    for key, written, limits in _ranges(snapshot):
        places = [snapshot.position(trial, key) for trial in ranked]
        single = len(written.items) == 1 if isinstance(written, Choices) else written.count == 1
        fixable = key in winner.values and not limits["condition"] and not single
        if found.shares[key] > IDLE_SHARE or None in places or not fixable:
            continue
        axis = snapshot.axes[key]
        parts = len(axis.items) if isinstance(axis, Choices) else 3
        if len({min(int((at or 0) * parts), parts - 1) for at in places[: len(ranked) // 4]}) < parts:
            continue
        text = f"{key} made no measurable difference in {len(ranked)} trials"
        if early := sum(trial.state in ("stopped", "paused") for trial in ranked):
            text += f" ({early} of them stopped early, so an effect that comes late could be missed)"
        words = _choice_word(key, [winner.values[key]]), *_more(snapshot)
        yield Advice("idle", key, f"{text}. To hold it at the winner's value and spend trials on the rest:", words)


def _unfinished(snapshot: Snapshot) -> Iterator[Advice]:
    """Train for longer if the winner was still improving at its end, in every fold."""
    winner = snapshot.winner
    searched = snapshot.manifest["search"]
    best = snapshot.summary.get("best")
    lengths_vary = any(key in ("train.epochs", "train.steps") or key.startswith("pruning.") for key in searched)
    if winner is None or best is None or lengths_vary:
        return
    gains = [_late_gain(run, snapshot) for run in winner.runs]
    if not gains or not all(gains):
        return
    settings = best["settings"]
    limits = {key: settings[key] for key in ("train.epochs", "train.steps") if settings.get(key)}
    if not all(map(is_number, limits.values())):  # the environment gives the length
        return
    words = [f"{key}={2 * limit}" for key, limit in (limits or {"train.epochs": DEFAULT_EPOCHS}).items()]
    text = (
        f"The winner was still improving at its last epoch: its last quarter gained {statistics.fmean(gains):.2g} in "
        f"{snapshot.objectives[0].metric}. To sweep afresh with runs twice as long:"
    )
    yield Advice("unfinished", "train.epochs", text, (*words, *_afresh(snapshot)))


def _late_gain(run: Run, snapshot: Snapshot) -> float:
    """What the last quarter of a run gained, or 0 if that is little beside its score, its whole gain or its jitter."""
    objective = snapshot.objectives[0]
    costs = [objective.cost(r["metrics"][objective.metric]) for r in run.history if objective.metric in r["metrics"]]
    if len(costs) < 4 or not run.result or run.result["reason"] != "trained to the end" or costs[-1] > min(costs):
        return 0.0
    gain = min(costs[: -max(1, len(costs) // 4)]) - costs[-1]
    jitter = float(np.median(np.abs(np.diff(costs, 2))))
    return gain if gain > max(0.01 * abs(costs[-1]), 0.03 * (costs[0] - costs[-1]), jitter) else 0.0


def _failing(snapshot: Snapshot) -> Iterator[Advice]:
    """Leave out the part of one range that best explains the failures, unless they could lie there by chance."""
    ended = [trial for trial in snapshot.trials if trial.state != "running" and not trial.interrupted]
    if sum(trial.state in BROKEN for trial in ended) < 3:
        return
    candidates = []
    tests = 0
    for key, written, limits in _ranges(snapshot):
        rows = [(trial.values[key], trial.state in BROKEN) for trial in ended if key in trial.values]
        if limits["condition"] and isinstance(written, Interval):
            continue
        # For the Bonferroni correction, each end of an interval counts twice, as its threshold is fitted.
        tests += len(written.items) if isinstance(written, Choices) else 4
        regions = _bad_choices(key, written, rows) if isinstance(written, Choices) else _bad_ends(key, written, rows)
        for inside, where, word in regions:
            broken = [failed for value, failed in rows if inside(value)]
            if sum(broken) < max(3, 0.75 * len(broken)) or (
                snapshot.winner and key in snapshot.winner.values and inside(snapshot.winner.values[key])
            ):
                continue
            total = sum(failed for _, failed in rows)
            text = (
                f"{sum(broken)} of the {len(broken)} trials with {where} failed or diverged, against "
                f"{total - sum(broken)} of the other {len(rows) - len(broken)}. To keep out of there:"
            )
            words = word, *_more(snapshot), *(_afresh(snapshot) if limits["condition"] else ())
            candidates.append(
                (_chance(len(rows), total, len(broken), sum(broken)), Advice("failing", key, text, words))
            )
    if candidates and (best := min(candidates, key=lambda pair: pair[0]))[0] * tests < 0.05:
        yield best[1]


def _bad_choices(key: str, written: Choices, rows: list[tuple[Any, bool]]) -> Iterator[tuple[Any, str, str]]:
    outcomes = [(item, [failed for value, failed in rows if value == item]) for item in written]
    bad = [item for item, failed in outcomes if failed and sum(failed) >= 0.75 * len(failed)]
    if 0 < len(bad) < len(written.items):
        where = f"{key} at {' or '.join(map(value_text, bad))}"
        yield bad.__contains__, where, _choice_word(key, [item for item in written if item not in bad])


def _bad_ends(key: str, written: Interval, rows: list[tuple[Any, bool]]) -> Iterator[tuple[Any, str, str]]:
    for side, sign in (("high", 1), ("low", -1)):
        inwards = sorted(
            ((value, failed) for value, failed in rows if is_number(value)), key=lambda row: -sign * row[0]
        )
        surplus = np.cumsum([1 if failed else -1 for _, failed in inwards])
        cuts = [index for index in range(len(inwards) - 1) if inwards[index][0] != inwards[index + 1][0]]
        if not cuts:
            continue
        cut = max(cuts, key=lambda index: surplus[index])
        first = inwards[cut][0]
        safe = inwards[cut + 1][0]
        if written.step is None:
            short = float(f"{safe:.3g}")
            safe = short if sign * short < sign * first else safe
        on_grid = written.step is None or written.at(written.position(safe) or 0.0) == safe
        if on_grid and written.low < safe < written.high and written.low <= first <= written.high:
            where = f"{key} at {value_text(first)} or {'above' if sign > 0 else 'below'}"
            yield (
                lambda value, sign=sign, first=first: is_number(value) and sign * value >= sign * first,
                where,
                _interval_word(key, written, **{side: safe}),
            )


def _chance(trials: int, failures: int, inside: int, found: int) -> float:
    """Fisher's exact test: how often failures that fall at random put this many into the region."""
    from scipy.stats import hypergeom

    return float(hypergeom.sf(found - 1, trials, failures, inside))
