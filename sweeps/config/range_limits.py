"""How far each searched range could be widened. The report cannot ask the task, so the manifest stores the answer."""

from decimal import Decimal
from typing import Any

from search_spaces.dimension import Bounds, read_dimension
from search_spaces.ranges import Choices, Interval
from sweeps.config.checked import Config


def range_limits(config: Config) -> dict[str, dict[str, Any]]:
    """By key: its `kind`, a legal value below (`low`) and above (`high`) its range, and whether a `when` names it.

    Keys whose range an override cannot simply replace are left out: paths, and ranges tied by a named bound.
    """
    space = config.space
    template = config.program
    dimensions = {key: read_dimension(key, template.composed.search[key], template.kind_of) for key in space.keys}
    bounds = {key: one.range for key, one in dimensions.items() if isinstance(one.range, Bounds)}
    tied = {*bounds, *(name for one in bounds.values() for name in one.names)}
    conditions = {name for one in dimensions.values() for name in one.when}
    points = [config.baseline, *space.examples()]
    found: dict[str, dict[str, Any]] = {}
    for key, dimension in dimensions.items():
        if key in tied or isinstance(dimension.range, Bounds) or template.holds_paths(key):
            continue
        found[key] = {"kind": template.kind_of(key), "condition": key in conditions}
        point = next((point for point in points if key in point), None)
        is_programs_own = key.startswith(f"{template.key}.")
        for side in ("low", "high"):
            beyond = _beyond(dimension.range, side == "high", is_programs_own) if point else []
            legal = (value for value in beyond if _legal(config, {**(point or {}), key: value}))
            found[key][side] = next(legal, None)
    return found


def _legal(config: Config, values: dict[str, Any]) -> bool:
    return config.feasible(values) and not config.space.violated(values)


def _beyond(written: Choices | Interval, upwards: bool, may_be_unchecked: bool) -> list[float]:
    """Candidates past one end of a range, the farthest first. They keep its sign.

    A program seldom checks its own dropout rate, so a bad one would only fail inside a trial. For such a key, which
    `may_be_unchecked`, a fraction stays below 1.
    """
    if isinstance(written, Choices):
        if not written.ordered:
            return []
        items = sorted(written.items)
        low = items[0]
        high = items[-1]
        is_whole = all(isinstance(item, int) for item in items)
        values = [_next_choice(items, upwards)]
    else:
        low = written.low
        high = written.high
        is_whole = written.integer
        values = _past_interval(written, upwards)

    if is_whole:
        values = [round(value) for value in values]
    elif isinstance(written, Choices) or written.step is None:
        values = [float(f"{value:.3g}") for value in values]
    if upwards:
        is_fraction = may_be_unchecked and not is_whole and low >= 0 and high <= 1
        above = [value for value in values if value > high and not high <= 0 < value]
        return [value for value in above if value < 1 or not is_fraction]
    floor = -float("inf")
    if low >= 0:
        floor = 1 if is_whole and low >= 1 else 0
    return [value for value in values if floor <= value < low]


def _next_choice(items: list[Any], upwards: bool) -> float:
    """Carry sorted choices on by one, by their last ratio if their gaps grow, and else by their last gap."""
    end = items[-1] if upwards else items[0]
    inner = items[-2] if upwards else items[1]
    is_geometric = items[0] > 0 and items[-1] - items[-2] > 1.5 * (items[1] - items[0])
    return end * end / inner if is_geometric else 2 * end - inner


def _past_interval(written: Interval, upwards: bool) -> list[float]:
    end = written.high if upwards else written.low
    sign = 1 if upwards else -1
    if written.log:
        return [end * factor**sign for factor in ((2,) if written.integer else (10, 3))]
    if written.step:
        counts = (max(1, (written.count or 0) // 2), 1)
        return [float(Decimal(str(end)) + sign * count * Decimal(str(written.step))) for count in counts]
    return [end + sign * (written.high - written.low) / 2, (end + 1) / 2 if upwards else 0.0]
