"""The user's code that a model needs: finding it, saving it beside the weights, and importing it again."""

import atexit
import contextlib
import functools
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator, Mapping
from importlib import metadata
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from sweeps.config.cells import PACKAGE, PICKLE, refuse_other_python, saved_marks
from sweeps.config.code import PLATFORM, file_marks, import_root, is_installed, walk_imports
from sweeps.config.environment import restored
from sweeps.config.tasks import build_task, forget_modules, import_task, outdated_packages
from sweeps.redaction import secrets_in_source
from sweeps.results.exports import holds_model
from sweeps.results.folder import readable_record
from sweeps.results.migrations import upgrade_task
from trainables.errors import SettingError
from trainables.storage import Location
from trainables.task import Task

REQUIRED = ("mlflow", "torch", "numpy", "pandas", "pydantic", "safetensors", "scikit-learn", "scipy", "beautifulsoup4")


def task_sources(kind: type) -> tuple[dict[str, Path], set[str]]:
    """The task's own files by relative path, and the other packages that they import."""
    root = import_root(kind)
    top = kind.__module__.partition(".")[0]
    if top in PLATFORM:
        return {}, set()
    if root is None or top == "__main__":
        raise ValueError(f"{kind.__name__} is not defined in a module of its own.")
    if is_installed(root):
        return {}, {top}
    files, others = walk_imports(root, kind.__module__)
    own = {name.partition(".")[0] for name in files}
    packages = {name.partition(".")[0] for name in others} - {*own, *PLATFORM, *sys.stdlib_module_names}
    sources = list(files.values())
    if top == PACKAGE:
        sources.append(files[kind.__module__].with_suffix(PICKLE))
    return {file.relative_to(root).as_posix(): file for file in sources}, packages


def refuse_secrets_in_code(kind: type) -> None:
    """Refuse a key that is written out in a task's own files, since those are saved with every model."""
    if import_root(kind) is None or kind.__module__ == "__main__":
        return
    for file in task_sources(kind)[0].values():
        if file.suffix == ".py" and (found := secrets_in_source(file.read_text(errors="replace"))):
            raise SettingError(
                f"{file}, line {found[0][0]}, holds a secret, and the task's code is saved with its model.",
                way_out='Put the secret in the environment, and read it there: os.environ["NAME"].',
            )


def requirements(imported: set[str]) -> list[str]:
    """What a model needs installed, pinned as it is here but without a suffix such as `+cpu`, which no index has."""
    names = list(REQUIRED)
    if unusual := imported - {*REQUIRED, "sklearn"}:
        owners = _distributions()
        names += sorted({name for module in unusual for name in owners.get(module, ())} - set(names))
    return list(map(_pinned, names))


@functools.cache
def _pinned(name: str) -> str:
    return f"{name}=={metadata.version(name).partition('+')[0]}"


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    """The distributions that provide each installed package. Finding them takes a second or two."""
    return metadata.packages_distributions()


def code_folder(saved: Location, original: str | None) -> str:
    """Where to import a model's code from. The user's folder is preferred while unchanged, since it has data files."""
    sources = {name: (saved / name).read() for name in saved.files() if name.endswith((".py", PICKLE))}
    if any(name.endswith(PICKLE) for name in sources):  # in format 1, only the sweep's record has its Python
        manifest = readable_record(saved.parent.parent / "sweep.json") or {}
        refuse_other_python(manifest.get("versions", {}).get("python"))
    with contextlib.suppress(OSError):
        if original and all(Path(original, name).read_bytes() == content for name, content in sources.items()):
            return original
    # A copy keeps `__pycache__` out of the results, and the results may be remote.
    folder = tempfile.mkdtemp(prefix="sweep-code-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, content in sources.items():
        (Location(folder) / name).write(content, durable=False)
    return folder


def refuse_own_loop(folder: Location, exported: Mapping[str, Any]) -> None:
    if not holds_model(exported):
        saved = f"What the winner saved is in {folder / 'files'}. Let it call trainables.attach, or write a task."
        if weights := [name for name in exported.get("files", ()) if name.startswith("model.")]:
            saved = f"Load one of these from {folder} yourself (see docs/pruning.md): {', '.join(sorted(weights))}."
        raise SettingError(f"This sweep ran a script or function, so it has no model that it could load. {saved}")


def _refuse_edited_modules(target: str) -> None:
    """Refuse a notebook's task whose modules outside its folder have changed. Those are not saved with the model."""
    for name, mark in saved_marks(target).items():
        file = getattr(sys.modules.get(name), "__file__", None)
        if file and not target.endswith(f".{name}") and file_marks({name: Path(file)})[name] != mark:
            raise SettingError(
                f"{file} has changed since this model was trained, and was not saved with it.",
                way_out="Restore that file, or accept it as it is: sweeps.load(FOLDER, code=NOTEBOOKS_FOLDER).",
            )


@contextlib.contextmanager
def trained_task(folder: Location, exported: Mapping[str, Any], code: str | None = None) -> Iterator[Task]:
    """The task of an exported model, from the code that trained it unless `code` names a folder to use instead.

    Build the model inside the block. After it, module names mean what they did before: two sweeps may each have a
    `model.py`, and the user's may have been edited since.
    """
    refuse_own_loop(folder, exported)
    target = exported["task"]["_target_"]
    path = list(sys.path)
    is_chosen = bool(code)
    code = os.path.abspath(os.path.expanduser(code)) if code else code_folder(folder / "code", exported.get("code"))
    # A module of cells is always read again, since it gives the user's own class only while that is unchanged.
    packages = outdated_packages(target, code) | ({PACKAGE} if target.startswith(f"{PACKAGE}.") else set())
    before = forget_modules(packages)
    try:
        kind = import_task(target, code)
        if not is_chosen:
            _refuse_edited_modules(target)
        values, withheld = restored("task", upgrade_task(kind, exported["task"]), exported.get("marks", {}))
        yield build_task(kind, values, withheld)
    finally:
        elsewhere = {name for name in packages if code not in path and PathFinder.find_spec(name, path)}
        forget_modules(elsewhere | (packages & before.keys()))
        sys.modules.update(before)
        sys.path[:] = path if code in path else [*path, code]  # for imports inside the model's methods
