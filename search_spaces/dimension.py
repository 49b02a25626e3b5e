"""One entry of a `search:` section, read and checked."""

import json
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from search_spaces.errors import SpaceError
from search_spaces.ranges import Choices, Interval, is_number, plain

KindOf = Callable[[str], Literal["int", "float", "other"] | None]

MAX_CHOICES = 2000
_NAME = re.compile(r"[A-Za-z_]\w*(\.[\w/-]+)*")


@dataclass(frozen=True)
class Bounds:
    """An interval whose ends may still be the names of settings."""

    low: float | str
    high: float | str
    log: bool
    step: float | None
    integer: bool

    @property
    def names(self) -> list[str]:
        return [end for end in (self.low, self.high) if isinstance(end, str)]

    def between(self, low: Any, high: Any) -> Interval | None:
        """The interval once both ends are known, or None if it holds no value."""
        if not (is_number(low) and is_number(high)):
            return None
        if self.integer:
            low = math.ceil(low)
            high = math.floor(high)
        if low > high or (self.log and low <= 0):
            return None
        return Interval(low, high, self.log, self.step, self.integer)


@dataclass(frozen=True)
class Dimension:
    """A searched key's range, and the values that other settings must have for it to be active."""

    range: Choices | Interval | Bounds
    when: dict[str, list[Any]] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The settings that must be known before this one is drawn."""
        return [*self.when, *(self.range.names if isinstance(self.range, Bounds) else ())]


def read_dimension(key: str, written: Any, kind_of: KindOf) -> Dimension:
    kind = kind_of(key)
    if isinstance(written, list | tuple):
        return Dimension(_choices(key, written))
    if not isinstance(written, Mapping):
        raise SpaceError(
            f"search.{key}={written!r} is not a range. Give a list of choices or {{low: ..., high: ...}}, "
            "or set the value outside `search` to fix it."
        )
    allowed = ("choices", "when") if "choices" in written else ("low", "high", "log", "step", "when")
    if unknown := [name for name in written if name not in allowed]:
        raise SpaceError(
            f"search.{key} has the field {unknown[0]!r}, which does not belong there. "
            "A range is {choices, when} or {low, high, log, step, when}."
        )
    when = _condition(key, written.get("when"), kind_of)
    if "choices" in written:
        return Dimension(_choices(key, written["choices"]), when)
    if kind == "other":
        raise SpaceError(f"search.{key} has a low and a high end, but {key} is not a number. List its choices.")
    return Dimension(_interval(key, written, kind_of), when)


def _choices(key: str, written: Any) -> Choices:
    if not isinstance(written, list | tuple) or not written:
        raise SpaceError(f"search.{key} has the choices {written!r}. Give a list of at least one value.")
    if len(written) > MAX_CHOICES:
        raise SpaceError(
            f"search.{key} has {len(written):,} choices, and the limit is {MAX_CHOICES:,}. "
            "For numbers, give {low: ..., high: ..., step: ...}."
        )
    items = plain(written)
    for index, item in enumerate(items):
        try:
            json.dumps(item, allow_nan=False)
        except (TypeError, ValueError):
            raise SpaceError(
                f"search.{key} has the choice {item!r}. Use finite numbers, text, true, false, null, lists or mappings."
            ) from None
        if items.index(item) < index:
            raise SpaceError(f"search.{key} lists {item!r} twice. Remove one.")
    return Choices(tuple(items))


def _condition(key: str, written: Any, kind_of: KindOf) -> dict[str, list[Any]]:
    if written is None:
        return {}
    if not isinstance(written, Mapping) or not written:
        raise SpaceError(f"search.{key} has when={written!r}. Write it as when: {{setting: value or [values]}}.")
    when = {}
    for name, wanted in plain(written).items():
        if isinstance(wanted, dict):  # an override spells a dotted key as nested mappings
            when.update(_condition(key, {f"{name}.{inner}": value for inner, value in wanted.items()}, kind_of))
            continue
        kind_of(str(name))
        when[str(name)] = wanted if isinstance(wanted, list) else [wanted]
        if wanted == []:
            raise SpaceError(f"search.{key} is never active: its condition lists no value for {name}. Add one.")
    return when


def _interval(key: str, written: Mapping[str, Any], kind_of: KindOf) -> Interval | Bounds:
    low, high = (_end(key, side, written.get(side), kind_of) for side in ("low", "high"))
    log = written.get("log")
    step = written.get("step")
    if not isinstance(log, bool | None):
        raise SpaceError(f"search.{key} has log={log!r}. Use true or false.")
    if step is not None and not (is_number(step) and step > 0):
        raise SpaceError(f"search.{key} has step={step!r}. Use a number above 0.")
    if log and step is not None:
        raise SpaceError(f"search.{key} has both log and step. Drop one, or list the values as choices.")
    given = {name: value for name, value in (("low", low), ("high", high), ("step", step)) if value is not None}
    whole = all(kind_of(value) == "int" if isinstance(value, str) else type(value) is int for value in given.values())
    integer = kind_of(key) == "int" or (kind_of(key) is None and whole)
    for name, value in given.items():
        if integer and is_number(value) and value != int(value):
            raise SpaceError(f"search.{key} has {name}={value}, but {key} is an integer. Use a whole number.")
        if log and is_number(value) and float(value) <= 0:
            raise SpaceError(f"search.{key} has {name}={value} on a log scale. Use a number above 0, or drop log.")
    bounds = Bounds(low, high, bool(log), int(step or 1) if integer else step, integer)
    if bounds.names:
        return bounds
    interval = bounds.between(low, high)
    if interval is None:
        raise SpaceError(f"search.{key} is empty: low={low} is above high={high}. Swap them.")
    if step is not None and not math.isclose(last := interval.at(1), interval.high, abs_tol=step * 1e-9):
        raise SpaceError(f"search.{key} never reaches high={high} from {low} in steps of {step}. Use high={last}.")
    return interval


def _end(key: str, side: str, written: Any, kind_of: KindOf) -> float | str:
    if is_number(written):
        return written
    if isinstance(written, str):
        name = written[2:-1].strip() if written.startswith("${") and written.endswith("}") else written
        if _NAME.fullmatch(name):
            if kind_of(name) == "other":
                raise SpaceError(f"search.{key} has {side}={name}, which is not a number. Name a numeric setting.")
            return name
        # Some YAML readers take 1e-3 for text.
        if re.fullmatch(r"[-+]?\d+\.?\d*[eE][-+]?\d\d?", written):
            return float(written)
    found = f"no {side}" if written is None else f"{side}={written!r}"
    raise SpaceError(f"search.{key} has {found}. Give a finite number or the name of a setting.")
