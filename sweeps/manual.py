"""The list of spaces and settings, made from the code: `--help`, and docs/settings.md."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic_core import to_jsonable_python

from sweeps.config import keys
from sweeps.config.compose import built_in_spaces, compose, find_space
from sweeps.config.overrides import parse_overrides
from sweeps.config.settings import SweepSettings
from sweeps.config.words import as_word, with_space_named
from sweeps.config.yaml_text import read_yaml
from sweeps.programs.kinds import open_program
from sweeps.redaction import redact
from trainables.errors import SettingError, nearest_setting
from trainables.settings import dotted_fields


def _options(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [value for value in get_args(annotation) if isinstance(value, str)]
    return [option for inner in get_args(annotation) for option in _options(inner)]


def settings_rows() -> list[tuple[str, str, str]]:
    """Each platform setting's key, default and meaning."""
    rows = []
    for key, field in dotted_fields(SweepSettings).items():
        default = "val/loss" if key == "objective" else to_jsonable_python(field.default)
        options = ", ".join(f"`{option}`" for option in _options(field.annotation))
        text = "" if default in (None, [], {}, "") else as_word("", default)[1:]
        rows.append((key, text, f"{field.description}{f' One of {options}.' if options else ''}"))
    return rows


def settings_page() -> str:
    """docs/settings.md. `make docs` writes it, and a test compares the two."""
    lines = [
        "# Settings\n",
        "Each goes in a space or on the command line, and `null` restores its default. A setting that cannot take",
        "effect in its combination is refused. `train.*`, most `pruning.*` and `task.*` can be searched.",
        "`stopping=`, `pruning=`, `deploy=` and `objective=` are short for the rule, preset, goal and metric.",
    ]
    sections = {"The sweep": "", "Splits": "folds.", "Training": "train.", "Pruning": "pruning."}
    sections["Deploying"] = "deploy."
    for title, prefix in sections.items():
        lines += [f"\n## {title}\n", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, default, meaning in settings_rows():
            if max((start for start in sections.values() if key.startswith(start)), key=len) == prefix:
                lines.append(f"| `{key}` | {default and f'`{default}`'} | {meaning} |")
    return "\n".join(lines) + "\n"


def help_on(topic: str) -> str:
    """Explain `spaces`, `settings`, one setting, a section such as `train`, or the settings of a space."""
    if topic == "spaces":
        spaces = built_in_spaces().items()
        lines = [f"  {name:<20} {read_yaml(path).get('description', '')}" for name, path in spaces]
        return "\n".join(["Spaces:", *lines, "", f"Pruning presets: {', '.join(built_in_spaces('pruning'))}"])
    rows = settings_rows()
    if chosen := [row for row in rows if topic == "settings" or f"{row[0]}.".startswith(f"{topic}.")]:
        return "\n".join(f"  {f'{key}={default}':<32} {meaning.replace('`', '')}" for key, default, meaning in chosen)
    if not topic.startswith("space="):
        try:
            find_space(topic, Path.cwd())
        except SettingError:
            known = ["spaces", "settings", *built_in_spaces(), *(row[0] for row in rows)]
            raise SettingError(f"{topic} is no setting and no space.", way_out=nearest_setting(topic, known)) from None
    return _help_on_space(with_space_named([topic]))


def _help_on_space(words: Sequence[str]) -> str:
    """List what a space searches, and the settings of its program with their values."""
    program = open_program(compose(parse_overrides(words)))
    composed = program.composed
    fields = program.settings_help()
    lines = [f"Settings of {composed.path.name}:"]
    given = [key for key in program.given_keys() if key.startswith(program.searchable) and key != program.code_key]
    for key in dict.fromkeys([*fields, *given]):
        default = None
        options = ""
        if field := fields.get(key):
            default = "required" if field.is_required() else to_jsonable_python(field.default, fallback=repr)
            options = ", ".join(_options(field.annotation))
        value = redact(keys.get(composed.tree, key, default), key)
        searched = f"searched: {redact(composed.search[key], key)}" if key in composed.search else options
        lines.append(f"  {key if value is None else as_word(key, value):<32} {searched}".rstrip())
    return "\n".join(lines)
