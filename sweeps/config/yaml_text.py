"""Reading a space file as its author meant it.

YAML 1.1 reads `no` as false, `010` as 8, `1:30` as 90 and `1e-3` as text. Here scalars follow YAML 1.2, and each
setting's type does the rest.
"""

import re
from pathlib import Path
from typing import Any

import yaml

from trainables.data.files import Source, decode
from trainables.errors import SettingError

MAX_BYTES = 256 * 1024
MAX_DEPTH = 16
MAX_VALUES = 10_000
ADVICE = {"'\\t'": "Indent with spaces.", "got '{'": "Inside [...] or {...}, put an interpolation in quotes."}
"""What to do about the commonest mistakes, by a part of PyYAML's message."""


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers = {}  # noqa: RUF012

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                problem = f"{key.value} is given twice" if isinstance(key, yaml.ScalarNode) else "a key must be a name"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
            key.tag = key.tag if key.value == "<<" else "tag:yaml.org,2002:str"
        return super().construct_mapping(node, deep)


for _tag, _pattern in {
    "null": r"~|null|Null|NULL|None|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9_]*)",
    "float": r"[-+]?((0|[1-9][0-9_]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?|[-+]?\.(inf|nan)",
    "merge": r"<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_tag}", re.compile(f"(?:{_pattern})$"), None)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise SettingError(f"{path} is larger than {MAX_BYTES // 1024} KB, the limit for a space.")
        text = _plain_indents(decode(path.read_bytes(), Source(path)))
        _check_size(text, path)
        content = yaml.load(text, _Loader)
    except OSError as error:
        raise SettingError(f"{path} cannot be read: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = next((f" {text}" for sign, text in ADVICE.items() if sign in str(error.problem)), "")
        raise SettingError(f"{path}{line} is not valid YAML: {error.problem}.{advice}") from None
    except (yaml.YAMLError, ValueError) as error:
        if isinstance(error, SettingError):
            raise
        raise SettingError(f"{path} is not valid YAML: {str(error).splitlines()[0]}.") from None
    if not isinstance(content, dict):
        raise SettingError(f"{path} must hold settings, such as `task:` and `search:`.")
    return content


def _plain_indents(text: str) -> str:
    # Text pasted from a web page is indented with no-break spaces, which YAML would take for part of a name.
    return re.sub(r"(?m)^[ \xa0]+|(?<=[:,])\xa0+|\xa0+(?=#)", lambda found: " " * len(found[0]), text)


def _check_size(text: str, path: Path) -> None:
    """Count values as they will be once aliases are expanded, before anything is built."""
    count = 0
    anchors: dict[str | None, int] = {}
    open_collections: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.AliasEvent):
            recursive = any(anchor == event.anchor for anchor, _ in open_collections)
            count += MAX_VALUES if recursive else anchors.get(event.anchor, 1)
        elif isinstance(event, yaml.NodeEvent):
            count += 1
        if isinstance(event, yaml.CollectionStartEvent):
            open_collections.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_collections.pop()
            anchors[anchor] = count - before + 1
        if count > MAX_VALUES or len(open_collections) > MAX_DEPTH:
            raise SettingError(f"{path} is past the limits for a space: {MAX_VALUES} values, {MAX_DEPTH} levels deep.")
