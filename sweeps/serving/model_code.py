"""The user's code that a model needs: finding it, saving it beside the weights, and importing it again."""

import ast
import atexit
import contextlib
import importlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from trainables.storage import Location

PLATFORM = ("trainables", "search_spaces", "sweeps")
REQUIRED = ("mlflow", "torch", "numpy", "pandas", "pydantic", "safetensors", "scikit-learn", "scipy")


def task_sources(kind: type) -> tuple[dict[str, Path], set[str]]:
    """The task's module and all that it imports from beside it, by relative path, and the other packages it imports."""
    module = sys.modules[kind.__module__]
    file, top = Path(getattr(module, "__file__", None) or ""), kind.__module__.partition(".")[0]
    if top in PLATFORM:
        return {}, set()
    if not file.is_file() or top == "__main__":
        raise ValueError(f"{kind.__name__} is not defined in a module of its own.")
    root = file.parents[kind.__module__.count(".") + (file.name == "__init__.py")]
    if root.name in ("site-packages", "dist-packages"):
        return {}, {top}
    files: dict[str, Path] = {}
    others, waiting = set(), [kind.__module__]
    while waiting:
        parts = waiting.pop().split(".")
        stems = ["/".join(parts[:end]) for end in range(1, len(parts) + 1)]
        own = [name for stem in stems for name in (f"{stem}.py", f"{stem}/__init__.py") if (root / name).is_file()]
        if parts[0] in PLATFORM or not own:
            others.add(parts[0])
            continue
        for name in own:
            if name not in files:
                files[name] = root / name
                waiting += _imports(files[name], name.split("/")[:-1])
    return files, others - {*PLATFORM, *sys.stdlib_module_names}


def _imports(file: Path, package: list[str]) -> Iterator[str]:
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [*(package[: len(package) - node.level + 1] if node.level else []), *filter(None, [node.module])]
            yield from (".".join([*base, alias.name]) for alias in node.names)


def requirements(imported: set[str]) -> list[str]:
    """Pinned as installed here, without a build's suffix such as `+cpu`, which no index has."""
    names = list(REQUIRED)
    if unusual := imported - {*REQUIRED, "sklearn"}:
        owners = metadata.packages_distributions()  # slow
        names += sorted({name for module in unusual for name in owners.get(module, ())} - set(names))
    return [f"{name}=={re.sub(r'[+].*', '', metadata.version(name))}" for name in names]


def code_folder(saved: Location, original: str | None) -> str:
    """Where to import a model's code from: the user's folder while it is unchanged, for the files beside the code."""
    sources = {name: (saved / name).read() for name in saved.files() if name.endswith(".py")}
    with contextlib.suppress(OSError):
        if original and all(Path(original, name).read_bytes() == content for name, content in sources.items()):
            return original
    # A copy keeps `__pycache__` out of the results, and the results may be remote.
    folder = tempfile.mkdtemp(prefix="sweep-code-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, content in sources.items():
        (Location(folder) / name).write(content, durable=False)
    return folder


@contextlib.contextmanager
def own_modules(folder: str) -> Iterator[None]:
    """Import from the folder afresh, and then give the names back: two models may each have a `model.py`."""
    tops = {name.removesuffix(".py") for name in os.listdir(folder)} - set(PLATFORM)
    names = [name for name in sys.modules if name.partition(".")[0] in tops]
    before, path = {name: sys.modules.pop(name) for name in names}, list(sys.path)
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.modules.update(before)
        sys.path[:] = [*path, folder]  # last, for imports inside functions
