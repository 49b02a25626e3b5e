"""The error for bad input, and the pieces that its messages share."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

OFFERED_NAMES = 3


class SettingError(ValueError):
    """Bad input, which commands show without a traceback.

    The message is the `problem` and then the `way_out`. `key` is the setting whose value is wrong by itself, if one is.
    """

    def __init__(self, problem: str, key: str | None = None, way_out: str = "") -> None:
        super().__init__(f"{problem} {way_out}" if way_out else problem)
        self.problem = problem
        self.key = key
        self.way_out = way_out


def close_name(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` may be a misspelling of."""
    return next(iter(get_close_matches(name, sorted(known), n=1)), None)


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the name that was probably meant, or else the nearest three."""
    names = sorted(set(known))
    if close := close_name(name, names):
        return f"Did you mean {close!r}?"
    if len(names) <= OFFERED_NAMES:
        return f"Known: {', '.join(names) or 'none'}."
    return f"The nearest of {len(names)}: {', '.join(get_close_matches(name, names, n=OFFERED_NAMES, cutoff=0))}."


def nearest_setting(key: str, known: Iterable[str]) -> str:
    """Like `nearest`, but a setting of the same name in another form or section comes first."""
    keys = sorted(known)
    if same := [other for other in keys if is_same_name(key, other)]:
        return f"Did you mean {get_close_matches(key, same, n=1, cutoff=0)[0]!r}?"
    return nearest(key, keys)


def is_same_name(key: str, other: str) -> bool:
    """Whether two dotted keys end in the same name, or in a name and its initials, as `learning_rate` and `lr`."""
    short, long = sorted((one.rpartition(".")[2].lower().replace("-", "_") for one in (key, other)), key=len)
    initials = "".join(word[:1] for word in long.split("_"))
    return short == long or (len(initials) > 1 and short == initials)


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import an optional dependency, or say which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise SettingError(
            f"{purpose} needs the {extra!r} extra. In the sweep-and-prune checkout: pip install '.[{extra}]'"
        ) from None


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an allocation failed. torch raises a `RuntimeError`, which on a CPU says so only in its text."""
    text = str(error).lower()
    return (
        isinstance(error, MemoryError)
        or type(error).__name__ == "OutOfMemoryError"
        or (isinstance(error, RuntimeError) and ("out of memory" in text or "can't allocate memory" in text))
    )
