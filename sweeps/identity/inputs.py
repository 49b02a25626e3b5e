"""Fingerprints of what a sweep reads: its code, the files that its settings name, and its rows."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypedDict

from sweeps.config import environment, keys
from sweeps.config.cells import PACKAGE, saved_marks
from sweeps.config.checked import Config
from sweeps.config.code import BUILT_IN
from sweeps.config.launch_values import OUTPUT_KEYS
from sweeps.config.recipes import Recipe
from sweeps.identity.settings import Difference, digest, portable
from sweeps.redaction import redact
from trainables.file_fingerprints import ABSENT, Content, content_of, data_files, weight_file
from trainables.identity import RowHashes, is_whole_reading
from trainables.storage import Location

OUR_MODULES = (BUILT_IN, f"{PACKAGE}.")
"""Their text changes between releases. A built-in task's version, and the hashes of a notebook's cells, stand in."""
WATCHED_FILES = 200
"""A folder with more files than this is compared when a command starts, but not again before each job."""


class FileRecord(TypedDict):
    """The `Content` of the `path` that the setting `key` names. `names` are its files, if they are watched."""

    key: str
    path: str
    sample: str
    rest: str | None
    times: str | None
    names: list[str] | None


class Fingerprints(TypedDict):
    """Hashes of the user's modules and of a notebook's `cells`, the `versions` of built-in tasks past 1, and files.

    `choices` has a mark for each value of a searched key that comes from the environment.
    """

    code: dict[str, str]
    cells: dict[str, str]
    versions: dict[str, str]
    choices: dict[str, str]
    files: list[FileRecord]


def fingerprints(config: Config, known: Fingerprints | None = None) -> Fingerprints:
    """Hash the program's code, and every file that a setting names. `known` are those of a sweep with results."""
    program = config.program
    home = program.composed.path.parent
    outputs = [config.settings.results, *(program.launch[key] for key in OUTPUT_KEYS if key in program.launch)]
    paths = [pair for pair in config.named_paths() if program.is_fingerprinted(*pair)]
    for key, path in _files_named_in_text(config):
        # A file that has appeared since the sweep began is the task's own output.
        if known is None or (key, portable(path, home)) in _by_place(known):
            paths.append((key, path))
    files = [_file_record(key, path, portable(path, home), outputs) for key, path in dict.fromkeys(paths)]
    return {
        "code": {name: mark for name, mark in config.code_marks.items() if not name.startswith(OUR_MODULES)},
        "cells": saved_marks(keys.get(program.composed.tree, program.code_key)),
        "versions": {name: mark for name, mark in config.code_marks.items() if name.startswith(BUILT_IN)},
        "choices": _choice_marks(config),
        "files": files,
    }


def _choice_marks(config: Config) -> dict[str, str]:
    """Trials are stored with the reference of such a value, so it must mean the same in every command."""
    marks = {}
    for key in config.space.keys:
        given = [values[key] for values in (config.baseline, *config.picks) if key in values]
        for written in filter(environment.variables_in, [*given, *(config.space.choices(key) or ())]):
            value = keys.get(config.program.resolve(config.baseline | {key: written}), key)
            marks[f"{key}={redact(written, key)}"] = environment.mark(key, written, value)
    return marks


def _files_named_in_text(config: Config) -> Iterator[tuple[str, str]]:
    """The existing files that a task's fields name as plain text, or by their defaults."""
    program = config.program
    if not program.holds_model:
        return
    given = config.recipe(config.baseline).flat()
    values = {key: program.default(key) for key in program.fields} | given
    for key, value in values.items():
        if key.startswith(f"{program.key}.") and not (key in given and program.holds_paths(key)):
            choices = config.space.choices(key) if key in config.space.keys else None
            for text in _items([value, *(choices or ())]):
                if isinstance(text, str) and os.path.isfile(text):
                    yield key, os.path.abspath(text)


def _items(values: Sequence[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, list | tuple) else [value])]


def _location(key: str, path: str) -> Location:
    return weight_file(path) if key == "train.init_from" else Location(path)


def _file_record(key: str, path: str, name: str, outputs: Sequence[str]) -> FileRecord:
    location = _location(key, path)
    sample, rest, times = content_of(location, outputs)
    files = data_files(location, outputs) if location.local and sample != ABSENT else {}
    names = list(files) if 0 < len(files) <= WATCHED_FILES else None
    shown = name if location.local else redact(name)
    return FileRecord(key=key, path=shown, sample=sample, rest=rest, times=times, names=names)


def _content(record: FileRecord) -> Content:
    return Content(record["sample"], record["rest"], record["times"])


def _by_place(found: Fingerprints) -> dict[tuple[str, str], FileRecord]:
    return {(record["key"], record["path"]): record for record in found["files"]}


def changed_fingerprints(before: Fingerprints, now: Fingerprints) -> list[Difference]:
    """What has changed since a sweep was stored. A module or file that only some trials use may come or go."""
    names = [f"code {name}" for name, mark in before["code"].items() if now["code"].get(name, mark) != mark]
    names += [name for name, mark in before["cells"].items() if now["cells"].get(name, mark) != mark]
    names += [name for name, mark in before["choices"].items() if now["choices"].get(name, mark) != mark]
    for task in before["versions"].keys() | now["versions"].keys():
        if before["versions"].get(task) != now["versions"].get(task):
            names.append(f"the version of {task}")
    present = _by_place(now)
    for (key, path), record in _by_place(before).items():
        if record["sample"] != ABSENT and not _content(record).matches(_content(present.get((key, path), record))):
            names.append(f"{key} ({path})")
    return [Difference(f"{name} has changed") for name in sorted(names)]


def after_own_writes(config: Config, before: Fingerprints, now: Fingerprints, until: float | None) -> Fingerprints:
    """`before`, with the changes that the sweep's own runs may have made. They wrote nothing after the time `until`."""
    program = config.program
    home = program.composed.path.parent
    paths = {(key, portable(path, home)): path for key, path in config.named_paths()}
    files = _by_place(before)
    for place, record in _by_place(now).items():
        has_changed = place in files and place in paths and not _content(files[place]).matches(_content(record))
        if has_changed and program.may_write(record["key"], paths[place]) and _is_unchanged_since(until, paths[place]):
            files[place] = record
    return {**before, "files": list(files.values())}


def _is_unchanged_since(moment: float | None, path: str) -> bool:
    below = (os.path.join(folder, name) for folder, folders, names in os.walk(path) for name in folders + names)
    return moment is None or all(os.stat(one).st_ctime <= moment for one in (path, *below) if os.path.exists(one))


def merged(before: Fingerprints, now: Fingerprints) -> Fingerprints:
    """The fingerprints to store when a sweep goes on. A file that was absent at first stays an output."""
    outputs = {place: record for place, record in _by_place(before).items() if record["sample"] == ABSENT}
    return {
        "code": before["code"] | now["code"],
        "cells": before["cells"] | now["cells"],
        "versions": now["versions"],
        "choices": before["choices"] | now["choices"],
        "files": list((_by_place(before) | _by_place(now) | outputs).values()),
    }


def watched_files(config: Config, recipe: Recipe, known: Fingerprints) -> list[tuple[str, FileRecord]]:
    """The path on this machine, and the record, of each input that must not change while this recipe's jobs run."""
    program = config.program
    home = program.composed.path.parent
    values = recipe.flat()
    found = []
    for record in known["files"]:
        if record["names"] is None:
            continue
        for text in _items([values.get(record["key"], program.default(record["key"]))]):
            if isinstance(text, str) and portable(os.path.abspath(text), home) == record["path"]:
                found.append((_location(record["key"], os.path.abspath(text)).uri, record))
    return found


def stamp(path: str, record: Mapping[str, Any]) -> list[tuple[int, ...]]:
    """The sizes and times of a record's files. While these are the same, so is the content."""
    found: list[tuple[int, ...]] = []
    for name in record["names"]:
        with contextlib.suppress(OSError):
            status = os.stat(os.path.join(path, name) if name else path)
            found.append((status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino))
    return found


def mark_as_output(record: FileRecord) -> None:
    record.update({"sample": ABSENT, "rest": None, "times": None, "names": None})


class FileWatch:
    """Tells a slot whether its inputs are still as the command found them. A file is read again only once touched."""

    def __init__(self) -> None:
        self._verified: dict[tuple[str, str], list[tuple[int, ...]]] = {}

    def changed(self, marks: Sequence[Mapping[str, Any]]) -> str | None:
        """The path of the first changed file. `marks` are records with this node's paths."""
        for mark in marks:
            path = mark["path"]
            now = stamp(path, mark)
            if not now or self._verified.get((path, mark["sample"])) == now:
                continue
            # Times are left out: this node may have a copy of its own.
            if not content_of(Location(path), only=mark["names"]).matches(Content(mark["sample"], mark["rest"])):
                return path
            self._verified[path, mark["sample"]] = now
        return None


def data_settings_key(config: Config) -> str:
    """What the rows' fingerprint is stored under: the baseline's searched values that the data may depend on."""
    fields = config.program.data_fields
    own = {key: value for key, value in config.baseline.items() if key.startswith(f"{config.program.key}.")}
    return digest({key: value for key, value in own.items() if fields is None or key.split(".")[1] in fields})


def comparable_data(found: Fingerprints, rows: Mapping[str, RowHashes]) -> dict[str, Any]:
    """The part of the fingerprints that is equal for sweeps on the same data, wherever and whenever they ran."""
    sets = {
        (name, hashes[-2] if is_whole_reading(hashes) else hashes[0])
        for one in rows.values()
        for name, hashes in one.items()
        if isinstance(hashes, list)
    }
    files = [record for record in found["files"] if record["key"] != "train.init_from" and record["sample"] != ABSENT]
    return {"rows": sorted(sets), "files": sorted([record["sample"], record["rest"] or ""] for record in files)}
