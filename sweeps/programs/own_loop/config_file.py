"""The YAML or JSON file that `config` names: reading its values, and writing a trial's copy of it."""

import copy
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from sweeps.config import keys
from trainables.errors import SettingError

SUFFIXES = (".yaml", ".yml", ".json")
FILE = "_file_"
"""`config: base.yaml` is short for `config: {_file_: base.yaml}`. The section's other keys change the file's values."""


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, and whatever has a tag of the program's own as plain data."""


def _untagged(loader: yaml.SafeLoader, node: Any) -> Any:
    if isinstance(node, yaml.MappingNode):
        return loader.construct_mapping(node, deep=True)
    return loader.construct_sequence(node, deep=True) if isinstance(node, yaml.SequenceNode) else node.value


_Loader.add_constructor(None, _untagged)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _untagged)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), list("-+0123456789."))


def read_values(file: Path) -> dict[str, Any]:
    """Every value in the file by dotted key, sections too. The items of a list go by their index."""
    if file.suffix not in SUFFIXES:
        raise SettingError(f"config={file} is refused: it must be a .yaml, .yml or .json file.", "config")
    try:
        text = file.read_text(encoding="utf-8")
        content = json.loads(text) if file.suffix == ".json" else yaml.load(text, _Loader)
        values = _by_key(content, "")
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise SettingError(f"config={file} cannot be read: {' '.join(str(error).split())}.", "config") from None
    if not isinstance(content, dict):
        raise SettingError(f"config={file} is refused: it must map names to values.", "config")
    return values


def _by_key(content: Any, prefix: str) -> dict[str, Any]:
    found: dict[str, Any] = {}
    items = content.items() if isinstance(content, dict) else enumerate(content) if isinstance(content, list) else ()
    for name, value in items:
        found[f"{prefix}{name}"] = value
        found |= _by_key(value, f"{prefix}{name}.")
    return found


def trial_text(section: Mapping[str, Any]) -> str:
    """The file's text with the section's values. All else keeps its spelling and tags, and so its meaning."""
    file = Path(section[FILE])
    changes = {key: value for key, value in keys.flatten(section).items() if key != FILE}
    text = file.read_text(encoding="utf-8")
    if file.suffix == ".json":
        content = json.loads(text)
        for key, value in changes.items():
            content = _changed(content, key, value)
        return json.dumps(content, indent=2) + "\n"
    node: Any = yaml.compose(text, yaml.SafeLoader)
    for key, value in changes.items():
        node = _changed_node(node, key, value)
    return yaml.serialize(node, Dumper=yaml.SafeDumper, allow_unicode=True)


def _rest_of(key: str, name: Any) -> str | None:
    """What is left of a key below the entry `name`, which may hold dots itself. None if the key is not below it."""
    return key[len(str(name)) + 1 :] if f"{key}.".startswith(f"{name}.") else None


def _changed(content: Any, key: str, value: Any) -> Any:
    if not key:
        return value
    for name in content if isinstance(content, dict) else range(len(content)) if isinstance(content, list) else ():
        if (rest := _rest_of(key, name)) is not None:
            content[name] = _changed(content[name], rest, value)
    return content


def _changed_node(node: yaml.Node, key: str, value: Any) -> yaml.Node:
    """A copy of the node with one value changed. An alias elsewhere keeps the old one."""
    if not key:
        return yaml.SafeDumper(None).represent_data(value)  # type: ignore[arg-type]

    def changed(name: Any, item: yaml.Node) -> yaml.Node:
        rest = _rest_of(key, name)
        return item if rest is None else _changed_node(item, rest, value)

    node = copy.copy(node)
    if isinstance(node, yaml.MappingNode):
        node.value = list(node.value)
        yaml.SafeLoader("").flatten_mapping(node)  # what `<<` merges in
        pairs = {str(name.value): (name, item) for name, item in node.value}.values()
        node.value = [(copy.copy(name), changed(name.value, item)) for name, item in pairs]
    elif isinstance(node, yaml.SequenceNode):
        node.value = [changed(index, item) for index, item in enumerate(node.value)]
    return node
