"""Fingerprints of a task's code."""

import ast
import hashlib
import sys
from pathlib import Path

from trainables.identity import TASK_VERSIONS

PLATFORM = ("trainables", "sweeps", "search_spaces")
VERSION_OF = "version of "


def code_fingerprints(kind: type) -> dict[str, str]:
    """Of the task's module and all that it imports from beside it, by module name, without comments or layout.

    A built-in task has a version instead, which is left out while it is 1.
    """
    file = getattr(sys.modules[kind.__module__], "__file__", None)
    if not file or not file.endswith(".py"):
        return {}
    depth = kind.__module__.count(".") + file.endswith("__init__.py")
    root, found, waiting = Path(file).parents[depth], {}, [kind.__module__]
    while waiting:
        name = waiting.pop()
        if name.startswith("trainables.tasks."):
            found |= _version(name.split(".")[2])
        base = root.joinpath(*name.split("."))
        path = next((path for path in (base / "__init__.py", base.with_suffix(".py")) if path.is_file()), None)
        if path and name not in found and _is_the_tasks(name, kind.__module__, root):
            tree = ast.parse(path.read_bytes())
            found[name] = hashlib.sha256(ast.unparse(tree).encode()).hexdigest()[:16]
            waiting += _imports(tree, name if path.name == "__init__.py" else name.rpartition(".")[0])
    return found


def _version(task: str) -> dict[str, str]:
    version = TASK_VERSIONS.get(task, 1)
    return {} if version == 1 else {f"{VERSION_OF}trainables.tasks.{task}": str(version)}


def _is_the_tasks(name: str, module: str, root: Path) -> bool:
    """Beside an installed task lie all the other installed packages."""
    top = name.partition(".")[0]
    if top in PLATFORM:
        return False
    return top == module.partition(".")[0] or not root.name.endswith("-packages")


def _imports(tree: ast.AST, package: str) -> list[str]:
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            parents = package.split(".")[: len(package.split(".")) - node.level + 1] if node.level else []
            base = ".".join(filter(None, [*parents, node.module]))
            names += [base, *(f"{base}.{alias.name}" for alias in node.names if alias.name != "*")]
    return [name for name in names if name and not name.startswith(".")]
