"""A task's own modules: finding them by their imports, and their fingerprints."""

import ast
import hashlib
import sys
from collections.abc import Iterator
from pathlib import Path

from trainables.identity import TASK_VERSIONS

PLATFORM = ("trainables", "sweeps", "search_spaces")
BUILT_IN = "trainables.tasks."


def import_root(kind: type) -> Path | None:
    """The folder on `sys.path` from which a class was imported, or None if it has no source file."""
    return module_root(kind.__module__)


def module_root(module: str) -> Path | None:
    file = Path(getattr(sys.modules[module], "__file__", None) or "")
    if file.suffix != ".py":
        return None
    depth = module.count(".")
    return file.parents[depth + 1 if file.name == "__init__.py" else depth]


def is_installed(root: Path) -> bool:
    return root.name.endswith("-packages")


def walk_imports(root: Path, module: str, with_packages: bool = True) -> tuple[dict[str, Path], set[str]]:
    """The files, by module name, of a module and all that it imports from `root`. Also the other names it imports.

    `with_packages` adds the `__init__.py` of each package above those modules. Nothing is imported.
    """
    files: dict[str, Path] = {}
    seen = set()
    waiting = [module]
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        top = name.partition(".")[0]
        package = name.rpartition(".")[0]
        # Beside an installed task lie all the other installed packages.
        if top in PLATFORM or (is_installed(root) and top != module.partition(".")[0]):
            continue
        if with_packages and package:
            waiting.append(package)
        base = root.joinpath(*name.split("."))
        if file := next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None):
            files[name] = file
            waiting += _imports(file, name if file.name == "__init__.py" else package)
    return files, seen - files.keys()


def script_files(script: Path, code: Path) -> dict[str, Path]:
    """A script, and the modules that it imports from its own folder or from `code`."""
    files = {script.stem: script}
    for name in sorted(set(_imports(script, ""))):
        for root in dict.fromkeys((script.parent, code)):
            files |= {module: file for module, file in walk_imports(root, name)[0].items() if module not in files}
    return files


def _imports(file: Path, package: str) -> Iterator[str]:
    """The names that a file imports, made absolute. In `from a import b`, `a.b` may be a module too."""
    parts = package.split(".")
    for node in ast.walk(ast.parse(file.read_bytes(), file)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parents = parts[: len(parts) - node.level + 1] if node.level else []
            if base := ".".join(filter(None, [*parents, node.module])):
                yield base
                yield from (f"{base}.{alias.name}" for alias in node.names if alias.name != "*")


def file_marks(files: dict[str, Path]) -> dict[str, str]:
    """A hash for each module, which ignores comments and layout."""
    codes = {name: ast.unparse(ast.parse(file.read_bytes())) for name, file in files.items()}
    return {name: hashlib.sha256(code.encode()).hexdigest()[:16] for name, code in codes.items()}


def code_fingerprints(kind: type) -> dict[str, str]:
    """A hash for each of the task's own modules. A built-in task has a version, left out while it is 1."""
    if (root := import_root(kind)) is None:
        return {}
    files, others = walk_imports(root, kind.__module__, with_packages=False)
    found = file_marks(files)
    for task in {name.split(".")[2] for name in others if name.startswith(BUILT_IN)}:
        if (version := TASK_VERSIONS.get(task, 1)) != 1:
            found[BUILT_IN + task] = str(version)
    return found
