"""The geometry of a chart. It holds numbers and plain text only: parts.html makes the SVG, and escapes."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

Point = tuple[float, float]


@dataclass(frozen=True)
class Scale:
    """Values from `start` to `end` as shares from 0 to 1. `names` replaces the numbers at the ticks."""

    start: float
    end: float
    label: str = ""
    log: bool = False
    unit: str = ""
    names: dict[float, str] | None = None

    @classmethod
    def over(cls, values: Iterable[float], label: str, log: bool | None = None) -> "Scale":
        """A scale just wider than the values. If `log` is None, it is logarithmic where they span a factor of 30."""
        finite = [value for value in values if math.isfinite(value)] or [0.0]
        low = min(finite)
        high = max(finite)
        if low > 0 and (high > 30 * low if log is None else log):
            margin = (high / low) ** 0.05 if high > low else 1.1
            return cls(low / margin, high * margin, label, log=True)
        margin = 0.05 * (high - low if high - low > 1e-9 * abs(high) else abs(high) or 1)
        return cls(low - margin, high + margin, label)

    def share(self, value: float) -> float:
        if not self.log:
            return (value - self.start) / (self.end - self.start)
        return math.log(max(value, 1e-300) / self.start) / math.log(self.end / self.start)

    def ticks(self) -> list[tuple[float, str]]:
        """(share, text) pairs."""
        names = self.names or {value: f"{value:.8g}{self.unit}" for value in self._round_values()}
        return [(self.share(value), text) for value, text in names.items()]

    def _round_values(self) -> list[float]:
        low, high = sorted((self.start, self.end))
        if self.log and high > 6 * low:
            decades = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
            firsts = (1, 2, 5) if high < 300 * low else (1,)
            values = [float(f"{first}e{power}") for power in decades[:: len(decades) // 9 + 1] for first in firsts]
            return [value for value in values if low <= value <= high]
        power = 10.0 ** math.floor(math.log10((high - low) / 6))
        step = next(first * power for first in (1, 2, 5, 10) if (high - low) / (first * power) <= 6.5)
        return [index * step for index in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


@dataclass(frozen=True)
class Mark:
    """`style` holds CSS classes, and `title` is shown under the pointer."""

    shape: str
    points: list[Point]
    style: str
    title: str

    @property
    def path(self) -> str:
        return " ".join(f"{x:.1f},{y:.1f}" for x, y in self.points)


@dataclass
class Chart:
    """`legend` maps a label to its style. `columns` are the vertical axes of parallel coordinates, by x."""

    x: Scale
    y: Scale
    width: int = 520
    height: int = 310
    left: int = 68
    top: int = 10
    bottom: int = 42
    right: int = 14
    marks: list[Mark] = field(default_factory=list)
    legend: dict[str, str] = field(default_factory=dict)
    columns: dict[float, Scale] = field(default_factory=dict)

    def across(self, share: float) -> float:
        return round(self.left + share * (self.width - self.left - self.right), 1)

    def up(self, share: float) -> float:
        return round(self.height - self.bottom - share * (self.height - self.top - self.bottom), 1)

    def add(self, shape: str, points: Sequence[Point], style: str, title: str = "", legend: str = "") -> None:
        """A "line", an "area" or "dots". What lies outside the scales is drawn at their edge."""
        shares = [(self.x.share(x), self.y.share(y)) for x, y in points if math.isfinite(x) and math.isfinite(y)]
        if shares:
            placed = [(self.across(min(max(x, 0), 1)), self.up(min(max(y, 0), 1))) for x, y in shares]
            self.marks.append(Mark("dots" if len(placed) == 1 else shape, placed, style, title))
            self.legend |= {legend: style} if legend else {}
