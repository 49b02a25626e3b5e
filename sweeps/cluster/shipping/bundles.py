"""Choosing and packing the user's files that travel to other machines.

A bundle is sent whole or not at all, so that a task which lists a folder never finds only a part of it. `.gitignore`
is not read, since it usually names the data.
"""

import hashlib
import io
import itertools
import os
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from pathspec import GitIgnoreSpec

from sweeps.uploads import UPLOADED
from trainables.errors import SettingError

MOST_FILES = 20_000
NEVER_NAMES = ("__pycache__", "node_modules", "mlruns", "mlflow-artifacts", "mlflow.db", "mlflow.db.lock")
NEVER_MARKS = {"pyvenv.cfg", "conda-meta", "sweep.json"}
"""A folder that holds one of these is a Python environment or a sweep, and is not sent."""


@dataclass(frozen=True)
class Bundle:
    """The code's folder, or a path that a setting names. `files` has their sizes, and is None if they are too large."""

    path: str
    files: dict[str, int] | None
    is_code: bool = False


def _walk(root: str, ignored: Callable[[str], bool] = lambda path: False) -> Iterator[str]:
    if os.path.isfile(root):
        yield root
    for folder, folders, names in os.walk(root, followlinks=True):
        above = os.path.realpath(os.path.dirname(folder))
        circles = os.path.islink(folder) and f"{above}/".startswith(f"{os.path.realpath(folder)}/")
        if folder != root and (circles or ignored(f"{folder}/") or NEVER_MARKS & {*folders, *names}):
            folders.clear()
            continue
        folders[:] = sorted(name for name in folders if not name.startswith(".") and name not in NEVER_NAMES)
        paths = (os.path.join(folder, name) for name in sorted(names) if name[0] != "." and name not in NEVER_NAMES)
        yield from (path for path in paths if os.path.isfile(path) and not ignored(path))


def _sizes(paths: Iterable[str], taken: dict[str, int], limit_bytes: int) -> dict[str, int] | None:
    """The files' sizes, which are also added to `taken`. None if that would exceed the limit."""
    sizes = {path: os.path.getsize(path) for path in itertools.islice(paths, MOST_FILES + 1)}
    if len(sizes) > MOST_FILES or sum((taken | sizes).values()) > limit_bytes:
        return None
    taken |= sizes
    return sizes


def _data_files(path: str) -> Iterator[str]:
    if os.path.exists(os.path.join(path, "sweep.json")):  # all that `warm_start` and `init_from` read of a sweep
        return (file for file in _walk(path) if file.endswith((".json", "/best/model.safetensors")))
    return _walk(path)


def _ray_ignore(folder: str) -> Callable[[str], bool]:
    file = os.path.join(folder, ".rayignore")
    if not os.path.isfile(file):
        return lambda path: False
    with open(file, encoding="utf-8") as lines:
        spec = GitIgnoreSpec.from_lines(lines)
    return lambda path: spec.match_file(path.removeprefix(folder).lstrip("/"))


def plan_bundles(code: str | None, paths: Iterable[str], limit_bytes: int) -> tuple[list[Bundle], list[str]]:
    """The bundles, and notes on what is too large. The limit goes to modules, then named paths, then other files."""
    taken: dict[str, int] = {}
    ignored = _ray_ignore(code) if code else lambda path: False
    modules = (
        _sizes((path for path in _walk(code, ignored) if path.endswith(".py")), taken, limit_bytes) if code else {}
    )
    if modules is None:
        raise SettingError(
            f"{code} holds too many modules to send. Give the task a folder of its own, or a .rayignore."
        )
    bundles = [Bundle(path, _sizes(_data_files(path), taken, limit_bytes)) for path in dict.fromkeys(paths)]
    limit = f"the limit is {limit_bytes / 2**20:.0f} MiB in all"
    left = [bundle.path for bundle in bundles if bundle.files is None]
    notes = [f"{path} is too large to send ({limit}), so the nodes must have it at that path." for path in left]
    if code:
        rest = _walk(code, lambda path: ignored(path) or path.rstrip("/") in left)
        if (files := _sizes(rest, taken, limit_bytes)) is None:
            notes.append(
                f"{code} is too large to send ({limit}), so only its modules and the files that settings name are "
                "sent. A .rayignore in it can leave out what the task does not need."
            )
        bundles.append(Bundle(code, files or modules, is_code=True))
    return bundles, notes


def pack(bundles: Iterable[Bundle], extra: dict[str, str] | None = None) -> bytes:
    """A zip file with everything at its absolute path. It has no dates, so Ray knows an upload that it already has."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:

        def add(name: str, data: bytes | str, mode: int) -> None:
            entry = zipfile.ZipInfo(name)
            entry.external_attr = mode << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED, compresslevel=1)

        for path in sorted({path for bundle in bundles for path in bundle.files or ()}):
            try:
                with open(path, "rb") as file:
                    add(UPLOADED + path, file.read(), os.stat(path).st_mode | 0o600)
            except OSError as error:
                raise SettingError(f"Cannot send {path}: {error.strerror}. A .rayignore can leave it out.") from None
        for name, text in (extra or {}).items():
            add(name, text, 0o644)
    return content.getvalue()


def stamp(bundle: Bundle) -> str:
    """A hash of the bundle's files on this machine. Logs beside the code may grow, so they are left out."""
    hasher = hashlib.sha256()
    try:
        if bundle.files is None:
            return str(os.path.getsize(bundle.path) if os.path.isfile(bundle.path) else bool(os.listdir(bundle.path)))
        for path in bundle.files:
            with open(path, "rb") as file:
                if not (bundle.is_code and path.endswith((".log", ".out", ".err"))):
                    hasher.update(hashlib.file_digest(file, "sha256").digest())
    except OSError:
        return "absent"
    return hasher.hexdigest()
