"""Bringing what an earlier release stored up to today's format, as it is read. No other reader knows of old formats.

Format 1 left out every value that was at its default. `trainables.identity.FORMAT_1_DEFAULTS` has those that have
changed since. Nothing is rewritten here: a record is stored in today's format when a command next saves it.
"""

import os
import re
from collections.abc import Mapping
from fnmatch import fnmatch
from typing import Any

from sweeps.config import keys
from sweeps.config.code import BUILT_IN
from sweeps.config.program import Program
from sweeps.identity.inputs import FileRecord, Fingerprints
from sweeps.identity.settings import first_default_values
from trainables.directions import known_mode
from trainables.errors import SettingError
from trainables.identity import format_1_defaults
from trainables.storage import Location

FORMAT = 2

MODEL_FILES = ("model.safetensors", "model.sparse.safetensors", "fold-*/model.safetensors", "model.pt2", "model.onnx")
OTHER_EXPORTED_FILES = (
    *("space.yaml", "layers.csv", "candidates.csv", "out_of_fold.csv", "test_predictions.csv"),
    *("code/*", "report/*", "files/*"),
)
UNKNOWN_CHECKSUM: list[int] = []
WRONG_CHECKSUM = [-1]
COPY_SECONDS = 60
"""Files that were copied together have modification times within this of each other."""


def format_of(record: Mapping[str, Any], origin: object) -> int:
    """The format of a record. One from a later release is refused."""
    number = record.get("format", 1)
    if number > FORMAT:
        raise SettingError(f"{origin} was written by a newer release (format {number}).", way_out="Upgrade.")
    return number


def upgrade_manifest(stored: dict[str, Any], root: Location) -> Any:
    """`sweep.json`. Its `default_values` stay empty until `stored_default_values` has seen the program."""
    if format_of(stored, root) == FORMAT:
        return stored
    has_scored_test = (root / "best" / "model.safetensors").exists()
    manifest: dict[str, Any] = {
        "launch": {},
        "commanded": {},
        "writes_until": None,
        "test_scorings": int(has_scored_test),
    } | stored
    manifest["format"] = FORMAT
    manifest["default_values"] = {}
    manifest["levels_by_reference"] = not (root / "pruning" / "levels").exists()  # stored levels keep their keys
    manifest["unset_score"] = "best"
    manifest["judges_rows"] = False  # reruns used the search's rows, and a tolerance took scores at their word
    manifest["stops_for_front"] = False  # with several objectives, every trial trained fully
    manifest["fingerprints"] = _typed_fingerprints(stored["fingerprints"])
    manifest["rows"] = {key: {"train": [one]} if one else {} for key, one in stored.get("rows", {}).items()}
    if facts := stored.get("facts"):
        facts = facts | {"source": "printed", "ruler": None}  # no logger was heard, and reports were counted
        weights_bytes = 4 * int(facts["counts"].get("trainable_parameters", 0))
        manifest["facts"] = {"weights_bytes": weights_bytes, "checkpoint_bytes": 3 * weights_bytes} | facts
    return manifest


def _typed_fingerprints(stored: Mapping[str, str]) -> Fingerprints:
    """Format 1 had one mapping, whose keys said in words what each hash was of."""
    found = Fingerprints(code={}, cells={}, versions={}, choices={}, files=[])
    for text, mark in stored.items():
        if file := re.fullmatch(r"data (\S+) \((.*)\)", text, re.DOTALL):
            found["files"].append(FileRecord(key=file[1], path=file[2], sample=mark, rest=None, times=None, names=None))
        elif text.startswith("code version of "):
            found["versions"][text.removeprefix("code version of ")] = mark
        elif not text.startswith("code "):
            found["cells"][text] = mark
        elif not text.startswith(f"code {BUILT_IN}"):  # the first release hashed the built-in tasks too
            found["code"][text.removeprefix("code ")] = mark
    return found


def stored_default_values(stored: Mapping[str, Any], program: Program) -> dict[str, Any]:
    """By key: what a stored sweep or space means by each setting that it leaves out, given its `default_values`."""
    values = first_default_values(program)
    watched = keys.get(program.composed.tree, "train.plateau_metric")
    is_doubtful = bool(watched) and known_mode(watched) is None and watched != _objective_metric(program)
    if not stored and is_doubtful and "loss" in watched:
        values["train.plateau_mode"] = "min"  # format 1 took any name with "loss" in it for a loss
    return values | dict(stored)


def _objective_metric(program: Program) -> str:
    objective = program.composed.tree.get("objective") or {}
    first = objective[0] if isinstance(objective, list) else objective
    return first if isinstance(first, str) else first.get("metric", "val/loss")


def upgrade_task(kind: type, stored: Mapping[str, Any]) -> dict[str, Any]:
    """The values of an exported or logged model's task, whose class is `kind`."""
    return format_1_defaults(kind) | dict(stored)


def upgrade_summary(stored: dict[str, Any], root: Location) -> Any:
    """`summary.json`. The first release did not compare the winner with the baseline."""
    if format_of(stored, root) == FORMAT or "best" not in stored:
        return stored
    summary: dict[str, Any] = {"against_baseline": None} | stored
    if baseline := summary["baseline"]:
        summary["baseline"] = {"test_score": None, "test_metrics": {}} | baseline
    if confirmation := summary["confirmation"]:
        summary["confirmation"] = confirmation | {"judged_on": "seeds", "rows": "unknown"}
    if against := summary["against_baseline"]:
        summary["against_baseline"] = against | {"judged_on": "seeds"}
    return summary


def upgrade_export(stored: dict[str, Any], file: Location, folder: Location) -> dict[str, Any]:
    """An `export.json`, read from `file`. Format 1 listed only some of the files that it wrote in `folder`, or none."""
    if format_of(stored, file) == FORMAT:
        return stored
    files = {}
    for name in folder.files():
        if any(fnmatch(name, pattern) for pattern in MODEL_FILES):
            files[name] = WRONG_CHECKSUM if _is_cut_short(folder / name) else UNKNOWN_CHECKSUM
        elif any(fnmatch(name, pattern) for pattern in OTHER_EXPORTED_FILES) and not _is_newer(folder / name, file):
            files[name] = UNKNOWN_CHECKSUM
    return stored | {"format": FORMAT, "files": files | stored.get("files", {})}


def _is_newer(file: Location, record: Location) -> bool:
    """The record was written last, so a later file is the user's."""
    return file.local and os.path.getmtime(file.uri) > os.path.getmtime(record.uri) + COPY_SECONDS


def _is_cut_short(file: Location) -> bool:
    if not file.name.endswith(".safetensors"):
        return False
    import safetensors

    try:
        if file.local:  # an object store shows only whole uploads
            safetensors.safe_open(file.uri, "numpy")
    except safetensors.SafetensorError:
        return True
    return False
