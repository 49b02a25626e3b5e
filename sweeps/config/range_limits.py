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
    space, template = config.space, config.program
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
        for side in ("low", "high"):
            beyond = _beyond(key, dimension.range, side == "high") if point else []
            legal = (value for value in beyond if _legal(config, {**(point or {}), key: value}))
            found[key][side] = next(legal, None)
    return found


def _legal(config: Config, values: dict[str, Any]) -> bool:
    return config.feasible(values) and not config.space.violated(values)


def _beyond(key: str, written: Choices | Interval, upwards: bool) -> list[float]:
    """Candidates past one end of a range, the farthest first. They keep its sign, and a fraction stays below 1."""
    if isinstance(written, Choices):
        if not written.ordered:
            return []
        items = sorted(written.items)
        low, high, whole = items[0], items[-1], all(isinstance(item, int) for item in items)
        end, inner = (high, items[-2]) if upwards else (low, items[1])
        geometric = low > 0 and items[-1] - items[-2] > 1.5 * (items[1] - items[0])
        values = [end * end / inner if geometric else 2 * end - inner]
    else:
        low, high, whole = written.low, written.high, written.integer
        end, sign = (high, 1) if upwards else (low, -1)
        if written.log:
            values = [end * factor**sign for factor in ((2,) if whole else (10, 3))]
        elif written.step:
            counts = (max(1, (written.count or 0) // 2), 1)
            values = [float(Decimal(str(end)) + sign * count * Decimal(str(written.step))) for count in counts]
        else:
            values = [end + sign * (high - low) / 2, (end + 1) / 2 if upwards else 0.0]
    exact = isinstance(written, Interval) and written.step is not None
    values = [round(value) if whole else value if exact else float(f"{value:.3g}") for value in values]
    # Tasks seldom check a dropout rate or a layer count, so a bad one would only fail inside a trial.
    fraction = not whole and low >= 0 and high <= 1 and key.startswith("task.")
    floor = 1 if whole and low >= 1 else 0 if low >= 0 else -float("inf")
    if upwards:
        return [value for value in values if value > high and not (fraction and value >= 1) and not high <= 0 < value]
    return [value for value in values if floor <= value < low]
