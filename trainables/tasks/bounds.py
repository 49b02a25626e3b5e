"""Bounds that the built-in tasks declare on their fields, and the check of them."""

import dataclasses
import functools
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import Field, TypeAdapter, ValidationError

from trainables.errors import SettingError
from trainables.identity import platform_fields

Count = Annotated[int, Field(ge=1)]
CountOrZero = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, lt=1)]
PositiveShare = Annotated[float, Field(gt=0, lt=1)]


def check_bounds(task: Any) -> None:
    """Refuse a field that is outside its declared bounds or choices. A task calls this in `__post_init__`."""
    kind: type = type(task)
    for name, adapter in _adapters(kind).items():
        value = getattr(task, name)
        try:
            adapter.validate_python(value)
        except ValidationError as error:
            reason = error.errors()[0]["msg"]
            problem = f"task.{name}={value!r} is refused: {reason[0].lower()}{reason[1:]}."
            raise SettingError(problem, f"task.{name}") from None


@functools.lru_cache(maxsize=32)
def _adapters(kind: Any) -> dict[str, TypeAdapter[Any]]:
    """A validator for each bounded field. One that a user's subclass declares anew is the user's to check."""
    own = platform_fields(kind)
    fields: list[Any] = [field for field in dataclasses.fields(kind) if field.name in own and _is_bounded(field.type)]
    return {field.name: TypeAdapter(field.type) for field in fields}


def _is_bounded(annotation: Any) -> bool:
    return get_origin(annotation) in (Annotated, Literal) or any(map(_is_bounded, get_args(annotation)))
