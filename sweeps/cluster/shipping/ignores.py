"""Which files the user has told git or Ray to ignore.

Git's rules are those of every `.gitignore` from the top of the repository down, of `info/exclude` and of the user's
global file, and a tracked file is not ignored. Outside a repository, the `.gitignore` files above a path count all the
same. A `.rayignore` is written like a `.gitignore` and overrules git, so its `!` lines send what git ignores.
"""

import contextlib
import os
import re
import subprocess
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

from pathspec import GitIgnoreSpec

RAYIGNORE = ".rayignore"


@dataclass(frozen=True)
class Rule:
    """One line of the ignore file `source`, whose patterns start from `folder`.

    `name` matches a path's last part. A line with a slash in it also has `whole`, which matches the path below
    `folder`, and that path's `depth` unless `**` leaves it open.
    """

    source: str
    folder: str
    ignores: bool
    folders_only: bool
    name: re.Pattern[str]
    whole: re.Pattern[str] | None
    depth: int | None

    @property
    def is_rays(self) -> bool:
        return os.path.basename(self.source) == RAYIGNORE

    def matches(self, path: str, name: str, is_folder: bool) -> bool:
        """Whether the line matches the path itself. pathspec alone would also match all that lies below it."""
        if not self.name.search(name) or (self.folders_only and not is_folder):
            return False
        if self.whole is None:
            return True
        below = path.removeprefix(self.folder).lstrip("/")
        return self.depth in (None, below.count("/")) and bool(self.whole.search(below))


@dataclass(frozen=True)
class _Git:
    """What git applies in one folder. `tracked` has the files that it tracks against its rules, and their folders."""

    rules: tuple[Rule, ...] = ()
    tracked: frozenset[str] = frozenset()
    ignores_case: bool = False


class Ignores:
    """Answers for absolute paths, and reads each ignore file once."""

    def __init__(self) -> None:
        self._git = cache(self._read_git)
        self._ray = cache(self._read_ray)
        self._excluding = cache(self._find_excluding)

    def rule_against(self, path: str) -> Rule | None:
        """Return the rule that ignores this file or folder, or one above it."""
        rule = self._excluding(path)
        if rule and not rule.is_rays and path in self._git(os.path.dirname(path)).tracked:
            return None
        return rule

    def is_wanted(self, path: str) -> bool:
        """Whether a `!` line of a `.rayignore` asks for this path."""
        rule = _last_match(self._ray(os.path.dirname(path)), path)
        return rule is not None and not rule.ignores

    def _find_excluding(self, path: str) -> Rule | None:
        """Find the rule against a path, tracked or not. As in git, nothing comes back from an ignored folder."""
        folder = os.path.dirname(path)
        if folder == path:
            return None
        own = _last_match(self._ray(folder), path)
        if own and own.ignores:
            return own
        inherited = self._excluding(folder)
        if inherited and (inherited.is_rays or not _is_repository(folder)):
            return inherited
        rule = own or _last_match(self._git(folder).rules, path)
        return rule if rule and rule.ignores else None

    def _read_ray(self, folder: str) -> tuple[Rule, ...]:
        """Gather the `.rayignore` rules that hold in a folder, the weakest first."""
        parent = os.path.dirname(folder)
        above = self._ray(parent) if parent != folder else ()
        return above + _read_rules(os.path.join(folder, RAYIGNORE), folder)

    def _read_git(self, folder: str) -> _Git:
        """Gather what git applies in a folder, the weakest rule first."""
        parent = os.path.dirname(folder)
        if _is_repository(folder):
            above = _read_repository(folder)
        else:
            above = self._git(parent) if parent != folder else _Git()
        own = _read_rules(os.path.join(folder, ".gitignore"), folder, above.ignores_case)
        return _Git(above.rules + own, above.tracked, above.ignores_case)


def _last_match(rules: tuple[Rule, ...], path: str) -> Rule | None:
    """Return the strongest rule that matches the path itself."""
    if not rules:
        return None
    name = os.path.basename(path)
    is_folder = os.path.isdir(path)
    return next((rule for rule in reversed(rules) if rule.matches(path, name, is_folder)), None)


def _is_repository(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, ".git"))


def _read_repository(top: str) -> _Git:
    """Ask git for the rules that lie outside the work tree. Without git, read them from their usual places."""
    settings = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    users = _ask_git(top, "config", "--path", "core.excludesFile") or os.path.join(settings, "git", "ignore")
    repositorys = _ask_git(top, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude"
    ignores_case = _ask_git(top, "config", "--bool", "core.ignoreCase") == "true"
    rules = _read_rules(os.path.join(top, users), top, ignores_case)
    rules += _read_rules(os.path.join(top, repositorys), top, ignores_case)
    tracked = _ask_git(top, "ls-files", "-z", "--cached", "--ignored", "--exclude-standard").split("\0")
    return _Git(rules, frozenset(_with_folders(top, tracked)), ignores_case)


def _ask_git(top: str, *words: str) -> str:
    """Return what a git command prints in this repository, or nothing if it fails."""
    elsewhere = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
    environment = {name: value for name, value in os.environ.items() if name not in elsewhere}
    command = ["git", "-C", top, "-c", "core.fsmonitor=false", *words]
    try:
        printed = subprocess.run(command, env=environment, capture_output=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return ""
    return os.fsdecode(printed).removesuffix("\n")


def _with_folders(top: str, names: Iterable[str]) -> set[str]:
    """Return the absolute paths of these files, and of the folders between them and `top`."""
    paths = set()
    for name in names:
        while name:
            paths.add(os.path.join(top, name))
            name = os.path.dirname(name)
    return paths


def _read_rules(file: str, folder: str, ignores_case: bool = False) -> tuple[Rule, ...]:
    """Parse an ignore file, if there is one."""
    if not os.path.isfile(file):
        return ()
    with open(file, encoding="utf-8-sig", errors="surrogateescape") as opened:
        lines = opened.read().split("\n")
    rules = []
    for line in lines:
        with contextlib.suppress(ValueError, re.error):  # git passes over a line that it cannot read, too
            rules.append(_parse(line, file, folder, re.IGNORECASE if ignores_case else 0))
    return tuple(rule for rule in rules if rule)


def _parse(line: str, file: str, folder: str, flags: int) -> Rule | None:
    """Parse one line. Return None for a comment or a blank one."""
    line = re.sub(r"(?<!\\) +$", "", line)
    pattern = line.removeprefix("!").removesuffix("/")
    if not pattern or line.startswith("#"):
        return None
    below = pattern.removeprefix("/")
    parts = below.split("/")
    return Rule(
        source=file,
        folder=folder,
        ignores=not line.startswith("!"),
        folders_only=line.endswith("/"),
        name=_compile(parts[-1], flags),
        whole=_compile(below, flags) if "/" in pattern else None,
        depth=None if "**" in parts else len(parts) - 1,
    )


def _compile(pattern: str, flags: int) -> re.Pattern[str]:
    """Turn a pattern into a regular expression that matches from the start of a path."""
    (compiled,) = GitIgnoreSpec.from_lines([f"/{pattern}"]).patterns
    if compiled.regex is None:
        raise ValueError(f"{pattern} matches nothing")
    return re.compile(str(compiled.regex.pattern), flags)
