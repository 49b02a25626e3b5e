"""The `key=value` words of the commands that take a few plain texts, and so need no Hydra."""

from collections.abc import Sequence

from trainables.errors import SettingError, nearest


def read_words(words: Sequence[str], keys: Sequence[str]) -> dict[str, str]:
    given = {}
    for word in words:
        key, equals, value = word.partition("=")
        if not equals:
            raise SettingError(f"A word is not of the form key=value, with one of: {', '.join(keys)}. See --help.")
        if key not in keys:
            raise SettingError(f"{key} is not a setting of this command. {nearest(key, keys)}")
        if not value:
            raise SettingError(f"{key}= has no value. Give one, or leave it out.")
        given[key] = value[1:-1] if len(value) > 2 and value[0] == value[-1] in "'\"" else value
    return given
