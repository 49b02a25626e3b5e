"""The package as a user installs it, away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT, read_json

pytestmark = pytest.mark.slow


def run(*words, **options):
    finished = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    """A folder with the package from a built wheel, and one with it from a git URL."""
    folder = tmp_path_factory.mktemp("installs")
    source = folder / "source"
    for package in ("trainables", "search_spaces", "sweeps"):
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / file, source)
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "commit", "-m", "all"],
    ):
        run("git", *words, cwd=source)
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target"]
    run(*pip, folder / "wheel", next(folder.glob("*.whl")))
    run(*pip, folder / "git", f"git+{source.as_uri()}")
    shutil.rmtree(source)
    return folder


def sweep(install, *words, cwd):
    # -S keeps the editable install of the checkout from being found, so a file that the wheel lacks is missed.
    path = os.pathsep.join([str(install), sysconfig.get_path("purelib")])
    return run(sys.executable, "-S", "-m", "sweeps.run", *words, cwd=cwd, env=os.environ | {"PYTHONPATH": path})


def test_both_installs_hold_every_file_of_the_packages(installs):
    def files(root):
        found = (path for package in ("trainables", "search_spaces", "sweeps") for path in (root / package).rglob("*"))
        return {path.relative_to(root) for path in found if path.is_file() and "__pycache__" not in path.parts}

    assert files(installs / "wheel") == files(installs / "git") == files(ROOT)


def test_the_wheel_runs_pfn_with_pruning(installs, tmp_path):
    small = ["trials=2", "finalists=0", "train.steps=24", "slots=1", "pruning=imp", "pruning.sparsity=0.3", "name=s"]
    output = sweep(installs / "wheel", "space=pfn", *small, cwd=tmp_path)
    assert "Winner: trial" in output
    assert read_json(tmp_path / "results/s/summary.json")["pruning"]["sparsity"] == pytest.approx(0.3, abs=1e-3)
    assert (tmp_path / "results/s/report.html").exists()


def test_the_git_install_runs_the_manuals_own_task(installs, tmp_path):
    shutil.copytree(ROOT / "docs/examples/churn", tmp_path / "mine")
    sweep(installs / "git", "space=mine/churn.yaml", "trials=6", "slots=1", "name=s", "tracking.uri=none", cwd=tmp_path)
    assert read_json(tmp_path / "results/s/summary.json")["best"]["test_metrics"]["test/accuracy"] > 0.8
