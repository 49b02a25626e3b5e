"""Our reading of ignore files, against git's own."""

import shutil
import subprocess

import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from sweeps.cluster.shipping.ignores import Ignores

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="needs git")

FOLDERS = ("", "a/", "a/a/", "a/b/", "b/", "b/a/b/")
FILES = [folder + name for folder in FOLDERS for name in ("x.key", "c", "é d.py", "#e", "!f")]
PARTS = st.sampled_from(["a", "b", "c", "*", "**", "*.key", "?", "[ab]", "[!a]", "é d.py", r"\#e", r"\!f", "c "])
LINES = st.builds(
    lambda start, parts, end: start + "/".join(parts) + end,
    st.sampled_from(["", "", "/", "!", "!/", "#"]),
    st.lists(PARTS, min_size=1, max_size=3),
    st.sampled_from(["", "", "/"]),
)
RULES = st.lists(LINES, max_size=4)


def git(folder, *words):
    return subprocess.run(["git", "-C", folder, *words], capture_output=True, text=True, check=True).stdout


@pytest.fixture
def repository(tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "gitconfig"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "settings"))
    top = tmp_path / "repository"
    for name in FILES:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).touch()
    git(top, "init")
    (top / ".git/info").mkdir(exist_ok=True)
    return top


def ignored(top):
    ignores = Ignores()
    return {name for name in FILES if ignores.rule_against(str(top / name))}


def ignored_by_git(top):
    return set(git(top, "ls-files", "-z", "--others", "--ignored", "--exclude-standard").split("\0")) & set(FILES)


@settings(derandomize=True, deadline=None, max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(RULES, RULES, RULES)
@example(["*", "!*/", "!*.py"], [], [])
@example(["*.key"], ["!b/"], [])
@example(["a/", "!a/c"], ["!c"], [])
@example(["a/**", "!a/c"], [], ["x.key"])
def test_the_ignored_files_are_those_that_git_ignores(repository, top_rules, nested_rules, excluded):
    for name, rules in ((".gitignore", top_rules), ("a/.gitignore", nested_rules), (".git/info/exclude", excluded)):
        (repository / name).write_text("\n".join(rules), encoding="utf-8")
    assert ignored(repository) == ignored_by_git(repository)


def test_the_users_global_rules_count_and_a_tracked_file_is_not_ignored(repository, tmp_path):
    (tmp_path / "mine").write_text("*.key\r\nb/\r\n")
    git(repository, "config", "--global", "core.excludesFile", tmp_path / "mine")
    git(repository, "add", "--force", "a/x.key", "b/a/b/c")
    assert ignored(repository) == ignored_by_git(repository) >= {"x.key", "b/c", "b/a/b/#e"}
    assert Ignores().rule_against(str(repository / "b/a")) is None, "the way to a tracked file stays open"


def test_rules_above_a_repository_do_not_reach_into_it_but_do_reach_a_plain_folder(repository, tmp_path):
    (tmp_path / ".gitignore").write_text("*\n")
    assert ignored(repository) == set()
    shutil.rmtree(repository / ".git")
    assert ignored(repository) == set(FILES)


def test_without_git_the_repositorys_own_list_is_still_read(repository, monkeypatch):
    (repository / ".git/info/exclude").write_text("/x.key\n")
    monkeypatch.setenv("PATH", "")
    assert ignored(repository) == {"x.key"}


def test_a_rayignore_overrules_git_both_ways(repository):
    (repository / ".gitignore").write_text("/a/\n*.key\n")
    (repository / ".rayignore").write_text("!/a\n/c\n")
    git(repository, "add", "c")
    assert ignored(repository) == {"c", *(name for name in FILES if name.endswith(".key"))}
