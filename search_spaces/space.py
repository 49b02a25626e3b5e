"""A whole `search:` section with its constraints: which points exist, and where each lies in the unit cube."""

import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

from search_spaces.constraints import Constraint
from search_spaces.dimension import Bounds, Dimension, KindOf, read_dimension
from search_spaces.errors import SpaceError
from search_spaces.ranges import Choices, Interval, is_number, plain

Values = Mapping[str, Any]

COSTS = ("parameters", "bytes", "latency_ms")
"""What a constraint may name beside the settings. They are measured on a point's model."""


class Space:
    """`kind_of(key)` gives a setting's type and raises for an unknown key. `value_of(key, values)` gives any
    setting's value when the searched keys take `values`, which may lack inactive keys and those not yet drawn.
    """

    def __init__(
        self, search: Values, constraints: Sequence[str], kind_of: KindOf, value_of: Callable[[str, Values], Any]
    ) -> None:
        if isinstance(constraints, str):
            raise SpaceError(f"constraints={constraints!r} must be a list. Put it in brackets.")
        self._value_of = value_of
        self._dimensions = {key: read_dimension(key, written, kind_of) for key, written in search.items()}
        self._constraints = [Constraint(text) for text in constraints]
        named = [name for constraint in self._constraints for name in constraint.names]
        self.constrained_costs = [name for name in COSTS if name in named]
        for name in named:
            if name not in COSTS:
                kind_of(name)
        self._sources = {name: self._followed(name) for each in self._dimensions.values() for name in each.names}
        self.keys: tuple[str, ...] = self._in_order()
        self._live: list[str] = []  # pinning a setting may switch others off for the whole sweep
        for key in self.keys:
            if not self._switched_off(key):
                self._live.append(key)
        for key in self._live:
            self._check_condition(key)
        for example in self.examples():
            for costs in ({}, dict.fromkeys(COSTS, 1)):
                self.violated(example, costs)  # raises now for a constraint that cannot be worked out

    def active(self, values: Values) -> dict[str, Any]:
        """The values without those whose condition fails."""
        kept: dict[str, Any] = {}
        for key in self.keys:
            if key in values and self._is_active(key, kept):
                kept[key] = values[key]
        return kept

    def violated(self, values: Values, costs: Values | None = None) -> str | None:
        """The first constraint that the values break. One that names an inactive key, or an unknown cost, holds."""
        values = {**self.active(values), **(costs or {})}
        for constraint in self._constraints:
            if any((name in self._dimensions or name in COSTS) and name not in values for name in constraint.names):
                continue
            if not constraint.holds({name: self._value(name, values) for name in constraint.names}):
                return constraint.text
        return None

    def choices(self, key: str) -> list[Any] | None:
        found = self._dimensions[key].range
        return list(found) if isinstance(found, Choices) else None

    def bounds(self, key: str) -> tuple[float, float, bool] | None:
        """(low, high, log), or None for choices and for a bound that names a setting."""
        found = self._dimensions[key].range
        return (found.low, found.high, found.log) if isinstance(found, Interval) else None

    def written(self, key: str) -> Choices | Interval | Bounds:
        """The key's range before any named bound is filled in."""
        return self._dimensions[key].range

    def continuous(self) -> list[str]:
        """The keys whose values cannot be listed. A space without any is finite."""
        ranges = {key: self.written(key) for key in self._live}
        return [k for k, r in ranges.items() if not isinstance(r, Choices) and r.step is None and r.low != r.high]

    def middle(self, key: str) -> Any:
        """The centre of an interval, or the first choice."""
        found = self.written(key)
        if isinstance(found, Bounds):
            if key not in self._live:
                return self._value_of(key, {})
            centre = self.point([0.0 if self.choices(other) else 0.5 for other in self.keys]) or {}
            return next(point[key] for point in (centre, *self.examples()) if key in point)
        return found.at(0.0 if isinstance(found, Choices) else 0.5)

    def point(self, positions: Sequence[float]) -> dict[str, Any] | None:
        """The active values at one position from 0 to 1 per key, or None where a named bound leaves a range empty."""
        by_key = dict(zip(self.keys, positions, strict=True))
        return self.walk(lambda key, found: found.at(by_key[key]))

    def walk(self, choose: Callable[[str, Choices | Interval], Any]) -> dict[str, Any] | None:
        """The values that `choose(key, range)` gives for each active key in turn, or None if a range is empty."""
        values: dict[str, Any] = {}
        for key in self.keys:
            if self._is_active(key, values):
                if (found := self._range(key, values)) is None:
                    return None
                values[key] = choose(key, found)
        return values

    def ranges_at(self, values: Values) -> dict[str, Choices | Interval] | None:
        """The range of each key that is active at a point, or None if the point is not in the space."""
        active = self.active(values)
        ranges = {}
        for key in self.keys:
            if self._is_active(key, active):
                if key not in active or (found := self._range(key, active)) is None or not _holds(found, active[key]):
                    return None
                ranges[key] = found
        return ranges

    def holds(self, key: str, value: Any) -> bool:
        """Whether a key can take a value. Any number may lie between bounds that name other settings."""
        found = self.written(key)
        return is_number(value) if isinstance(found, Bounds) else _holds(found, value)

    def positions(self, values: Values) -> list[float | None]:
        """The inverse of `point`, with None for a key that is inactive or has no place in its range."""
        values = self.active(values)
        ranges = {key: self._range(key, values) for key in values}
        return [found.position(values[key]) if (found := ranges.get(key)) else None for key in self.keys]

    def grid(self) -> Iterator[dict[str, Any]]:
        """Every point of a finite space, once each, constraints ignored."""

        def walk(values: dict[str, Any], keys: tuple[str, ...]) -> Iterator[dict[str, Any]]:
            if not keys:
                yield values
            elif not self._is_active(keys[0], values):
                yield from walk(values, keys[1:])
            else:
                for value in self._range(keys[0], values) or ():
                    yield from walk({**values, keys[0]: value}, keys[1:])

        return walk({}, self.keys)

    def examples(self) -> list[dict[str, Any]]:
        """Points that between them hold every choice and both ends of every range, constraints ignored."""
        chance = random.Random(0)
        found = [self.point([position] * len(self.keys)) for position in (0.5, 0.0, 1.0)]
        for key in self._live:
            count = len(self.choices(key) or ())
            for position in [(index + 0.5) / count for index in range(count)] or (0.0, 1.0):
                found.append(self._example(key, position, chance))
        points = [point for point in found if point is not None]
        return [point for index, point in enumerate(points) if points.index(point) == index]

    def _example(self, key: str, position: float, chance: random.Random) -> dict[str, Any]:
        """A point at which `key` is active and at `position`."""
        wanted = {key: position}
        for attempt in range(300):
            for other in reversed(self.keys):  # conditions of conditions too
                if other in wanted:
                    for name, allowed in self._dimensions[other].when.items():
                        if places := self._places(name, allowed):
                            wanted[name] = chance.choice(places)
            others = [chance.choice((0.0, 1.0, chance.random())) if attempt else 0.5 for _ in self.keys]
            point = self.point([wanted.get(name, other) for name, other in zip(self.keys, others, strict=True)])
            if point is not None and key in point:
                return point
        raise SpaceError(self._why_no_example(key, wanted))

    def _why_no_example(self, key: str, wanted: Mapping[str, float]) -> str:
        values: dict[str, Any] = {}
        for other in self.keys:
            if not self._is_active(other, values):
                continue
            if (found := self._range(other, values)) is None:
                names = self._dimensions[other].names
                ends = ", ".join(f"{name}={self._value(name, values)!r}" for name in names)
                return f"search.{other} is empty with {ends}. Change its bounds or that setting."
            values[other] = found.at(wanted.get(other, 0.5))
        return f"search.{key} is never active: nothing meets when={self._dimensions[key].when}. Change the condition."

    def _switched_off(self, key: str) -> bool:
        return any(
            name not in self._live
            if name in self._dimensions
            else not self._sources[name] and plain(self._value_of(name, {})) not in allowed
            for name, allowed in self._dimensions[key].when.items()
        )

    def _check_condition(self, key: str) -> None:
        for name, allowed in self._dimensions[key].when.items():
            if name in self.continuous():
                raise SpaceError(
                    f"search.{key} waits for an exact value of {name}, which is continuous. Give it a step."
                )
            if name in self._dimensions and not isinstance(self.written(name), Bounds):
                for value in allowed:
                    if not self._places(name, [value]):
                        raise SpaceError(
                            f"search.{key} is active when {name}={value!r}, which the range of {name} does not hold. "
                            "Correct the condition or widen that range."
                        )

    def _places(self, name: str, values: list[Any]) -> list[float]:
        """The positions at which a searched key takes one of these values."""
        found = self.written(name) if name in self._dimensions else None
        if not isinstance(found, Choices | Interval):
            return []
        places = [(value, found.position(value)) for value in values]
        return [at for value, at in places if at is not None and 0 <= at <= 1 and found.at(at) == value]

    def _in_order(self) -> tuple[str, ...]:
        needs = {k: [s for name in each.names for s in self._sources[name]] for k, each in self._dimensions.items()}
        try:
            return tuple(TopologicalSorter({key: [] for key in needs} | needs).static_order())
        except CycleError as error:
            raise SpaceError(
                f"these ranges depend on each other: {' -> '.join(error.args[1])}. Remove one bound or condition."
            ) from None

    def _followed(self, name: str) -> list[str]:
        """The searched keys that decide a setting. An interpolation is found by changing one key at a time."""
        if name in self._dimensions:
            return [name]
        samples = {key: _samples(each) for key, each in self._dimensions.items()}
        base = {key: values[0] for key, values in samples.items()}
        usual = self._value_of(name, base)
        return [k for k in samples if any(self._value_of(name, {**base, k: v}) != usual for v in samples[k][1:])]

    def _value(self, name: str, values: Values) -> Any:
        return values[name] if name in values else self._value_of(name, values)

    def _is_active(self, key: str, values: Values) -> bool:
        return all(
            (name in values or name not in self._dimensions) and plain(self._value(name, values)) in allowed
            for name, allowed in self._dimensions[key].when.items()
        )

    def _range(self, key: str, values: Values) -> Choices | Interval | None:
        found = self._dimensions[key].range
        if not isinstance(found, Bounds):
            return found
        return found.between(*(self._value(e, values) if isinstance(e, str) else e for e in (found.low, found.high)))


def _holds(found: Choices | Interval, value: Any) -> bool:
    if isinstance(found, Choices):
        return plain(value) in found.items
    if not is_number(value) or not found.low <= value <= found.high:
        return False
    return found.step is None or found.at(found.position(value) or 0.0) == value


def _samples(dimension: Dimension) -> list[Any]:
    found = dimension.range
    if isinstance(found, Bounds):
        return [1, 2]
    return list(found) if isinstance(found, Choices) else [found.at(0), found.at(1)]
