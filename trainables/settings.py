"""The base of every group of settings, and how values are checked against one."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from trainables.directions import known_mode, respelled
from trainables.errors import SettingError, nearest_setting


def _no_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


def listed(value: Any) -> Any:
    return value if value is None or isinstance(value, list | tuple) else (value,)


T = TypeVar("T")
Int = Annotated[int, BeforeValidator(_no_bool)]
Float = Annotated[float, BeforeValidator(_no_bool)]
Several = Annotated[tuple[T, ...], BeforeValidator(listed)]
"""A list, for which a single value may stand."""


class Settings(BaseModel):
    """Frozen, typed and closed to unknown keys. Each field's description is its line in the manual."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True
    )

    def given(self, name: str) -> bool:
        """Whether the user set this field. `null` counts as not set."""
        return name in self.model_fields_set and getattr(self, name) not in (None, (), {})

    def idle_reasons(self) -> dict[str, str | bool]:
        """For each field that only works in some combinations: what it needs, or False if it has that."""
        return {}

    def idle(self) -> dict[str, str]:
        """The given fields that cannot take effect, each with what it needs."""
        return {name: str(need) for name, need in self.idle_reasons().items() if need and self.given(name)}


S = TypeVar("S", bound=Settings)


def parse(kind: type[S], values: Mapping[str, Any], prefix: str = "") -> S:
    """Check values against a group of settings. `null` restores a default."""
    try:
        return kind.model_validate(_without_nulls(values, kind))
    except ValidationError as error:
        raise refusal(error, dotted_fields(kind, prefix), prefix) from None


def _without_nulls(values: Mapping[str, Any], kind: type[BaseModel]) -> dict[str, Any]:
    kept = {}
    for key, value in values.items():
        inner = group_of(kind, key)
        if inner and isinstance(value, Mapping):
            kept[key] = _without_nulls(value, inner)
        elif value is not None or key not in kind.model_fields:
            kept[key] = value
    return kept


def group_of(kind: type[BaseModel], name: Any) -> type[BaseModel] | None:
    """The class of a field that is itself a group of settings."""
    inner = kind.model_fields[name].annotation if name in kind.model_fields else None
    return inner if isinstance(inner, type) and issubclass(inner, BaseModel) else None


def dotted_fields(kind: type[BaseModel], prefix: str = "") -> dict[str, Any]:
    """Every leaf field of a group, by dotted key."""
    found: dict[str, Any] = {}
    for name, field in kind.model_fields.items():
        inner = group_of(kind, name)
        found.update(dotted_fields(inner, f"{prefix}{name}.") if inner else {prefix + name: field})
    return found


def refusal(error: ValidationError, known: Collection[str], prefix: str) -> SettingError:
    """The error for the first thing that pydantic refused."""
    first = error.errors()[0]
    path = prefix + ".".join(str(part) for part in first["loc"])
    path = re.sub(r"^objective\.\d+", "objective", path)
    known = [*known, "objective.metric", "objective.mode", "objective.score"] if "objective" in known else known
    if first["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        value = first["input"]
        while isinstance(value, Mapping) and value:
            name, value = next(iter(value.items()))
            path += f".{name}"
        return SettingError(f"{path} is not a setting.", way_out=nearest_setting(path, known))
    if first["type"] == "missing":
        return SettingError(f"{path} has no default.", way_out=f"Give it a value: {path}=...")
    message = first["msg"].removeprefix("Value error, ")
    key = max((key for key in known if f"{path}.".startswith(f"{key}.")), key=len, default=None)
    if key is None and isinstance(first["input"], Mapping):
        return SettingError(message)
    cause = message[0].lower() + message[1:].rstrip(".")
    return SettingError(f"{key or path}={first['input']!r} is refused: {cause}.", key or path)


def refuse_idle(settings: Settings, prefix: str) -> None:
    """Refuse a setting that would be accepted and ignored."""
    for name, need in settings.idle().items():
        raise SettingError(idle_message(prefix + name, need))


def idle_message(key: str, need: str) -> str:
    return f"{key} would have no effect: it needs {need}. Change that, or drop the setting with {key}=null."


class Objective(Settings):
    """What ranks checkpoints and trials."""

    metric: str = Field("val/loss", description="The metric that ranks checkpoints and trials.")
    mode: Literal["min", "max"] = Field(
        "min",
        description="Whether lower or higher is better. Required unless the name leaves no doubt, as `val/f1` does.",
    )
    score: Literal["best", "last"] | None = Field(
        None, description="Which of a script's reports is its score; if unset, the one at which it saved its files."
    )
    pattern: str | None = Field(
        None, description="A regular expression for a script's lines that hold the score, which is its last group."
    )

    @field_validator("pattern")
    @classmethod
    def _has_group(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and not re.compile(pattern).groups:
                raise ValueError(r"Input should have a group around the number, as in 'Acc@1 ([\d.]+)'")
        except re.error as error:
            raise ValueError(f"Input should be a regular expression ({error})") from None
        return pattern

    @model_validator(mode="before")
    @classmethod
    def _fill_in_mode(cls, values: Any) -> Any:
        """Take a missing mode from the metric's name, or refuse."""
        if isinstance(values, str):
            values = {"metric": values}
        if not isinstance(values, Mapping) or values.get("mode") is not None:
            return values
        metric = str(values.get("metric", cls.model_fields["metric"].default))
        mode = known_mode(metric)
        if mode is None:
            meant = respelled(metric)
            raise ValueError(
                f"The name {metric} does not say whether higher or lower is better. "
                + (f"Did you mean {meant!r}? " if meant else "")
                + "Set objective.mode=max or objective.mode=min; in a list of objectives, give each its `mode`."
            )
        return {**values, "mode": mode}

    def cost(self, value: float) -> float:
        """The value with its sign set so that lower is better."""
        return value if self.mode == "min" else -value
