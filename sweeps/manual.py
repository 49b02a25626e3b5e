"""The list of spaces and settings, made from the code: `--help`, and docs/settings.md."""

from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin

from pydantic_core import to_jsonable_python

from sweeps.config import keys
from sweeps.config.compose import built_in_spaces, compose
from sweeps.config.overrides import parse_overrides
from sweeps.config.settings import SweepSettings
from sweeps.config.words import as_word
from sweeps.config.yaml_text import read_yaml
from sweeps.programs import open_program
from trainables.settings import dotted_fields

USAGE = """usage: python -m sweeps.run space=NAME_OR_PATH [key=value ...]

Searches the space's ranges, confirms the winner and, with pruning=imp, prunes it. The same command resumes.
A plain value pins a searched key; 'key=choice(a,b)', 'key=interval(0,1)' or 'key=tag(log,interval(1e-5,1))'
sets its range.
Add space=NAME to --help for that task's own settings."""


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


def help_text(space: Sequence[str]) -> str:
    lines = [USAGE, "", "Spaces:"]
    lines += [f"  {name:<20} {read_yaml(path).get('description', '')}" for name, path in built_in_spaces().items()]
    lines += ["", f"Pruning presets: {', '.join(built_in_spaces('pruning'))}", "", "Settings:"]
    lines += [f"  {f'{key}={default}':<32} {meaning.replace('`', '')}" for key, default, meaning in settings_rows()]
    program = open_program(compose(parse_overrides(space))) if space else None
    if program and (fields := program.settings_help()):
        composed = program.composed
        lines += ["", f"Settings of {keys.get(composed.tree, program.code_key).replace(':', '.').split('.')[-1]}:"]
        for key, field in fields.items():
            default = "required" if field.is_required() else to_jsonable_python(field.default, fallback=repr)
            options = ", ".join(_options(field.annotation))
            searched = f"searched: {composed.search[key]}" if key in composed.search else options
            lines.append(f"  {as_word(key, keys.get(composed.tree, key, default)):<32} {searched}".rstrip())
    return "\n".join(lines)
