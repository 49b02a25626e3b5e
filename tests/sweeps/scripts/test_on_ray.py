"""A script on real slots, and in the upload of a Ray job."""

import io
import os
import subprocess
import sys
import zipfile

import pytest

import sweeps
from sweeps.cluster.shipping import submission
from sweeps.identity import fingerprints, sweep_name
from tests.scripted import has_ended, own_space
from tests.support import ROOT, configure, curve, read_csv, sweep_inline
from tests.tracking import mirror_inline, new_store, runs_of, wait_until

RANKED = """
import os, subprocess, sys, time
from pathlib import Path

starts = Path(os.environ["NOTES"], f"starts-{os.environ.get('RANK', 'alone')}.log")
with starts.open("a") as file:
    print(sys.argv[2], file=file)
number, total = len(starts.read_text().split()), 0
other = starts.with_name("starts-1.log")
while os.environ.get("RANK") == "0" and not (other.exists() and len(other.read_text().split()) == number):
    time.sleep(0.01)  # a rank that was stopped before it had noted its start would miscount the later ones
if "RANK" in os.environ and number == 1:
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.tensor(1 + int(os.environ["LOCAL_RANK"])))
if "RANK" in os.environ and number == 4:
    child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"], start_new_session=True)
    Path(os.environ["NOTES"], f"pids-{os.environ['RANK']}.log").write_text(f"{os.getpid()} {child.pid}")
    time.sleep(600)
for epoch in range(1, 5):
    print(f"acc={-number * 10 + epoch} total={int(total)}")
    if "RANK" in os.environ and number == 3 and epoch == 2:
        time.sleep(600)  # it is behind, so both ranks are stopped here
"""


@pytest.mark.slow
def test_two_ranks_meet_are_stopped_together_and_end_with_a_killed_driver(tmp_path):
    search = {"args.x": [1, 2, 3, 4]}
    space = own_space(tmp_path, RANKED, args={"x": 1}, env={"NOTES": str(tmp_path)}, search=search, trials=4, name="s")
    command = [sys.executable, "-m", "sweeps", "run", f"space={space}", "workers=2", "tracking.uri=none"]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "RAY_OVERRIDE_RESOURCES": '{"CPU": 2, "GPU": 0}'}
    files = [tmp_path / f"pids-{rank}.log" for rank in range(2)]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as driver:
        try:
            wait_until(lambda: driver.poll() is not None or all(f.exists() and f.read_text() for f in files), 280)
        finally:
            driver.kill()
    assert all(has_ended(pid, 60) for file in files for pid in file.read_text().split())

    folder = sweep_inline(space, "workers=2")
    assert curve(folder, 0, "total") == [3] * 4
    rows = read_csv(folder / "trials.csv")
    assert [row["state"] for row in rows] == ["complete", "complete", "stopped", "complete"]
    assert (tmp_path / "starts-alone.log").read_text().split() == [rows[3]["args.x"]]


def test_an_uploaded_script_is_the_same_sweep_and_finds_its_imports_and_data(tmp_path, monkeypatch):
    project = tmp_path / "project"
    for folder in ("code", "data"):
        (project / folder).mkdir(parents=True)
    (project / "data" / "rows.csv").write_text("0.25")
    (project / "code" / "helper.py").write_text("import sys\nACC = open(sys.argv[2]).read()\n")
    own_space(project / "code", "import helper\nprint('acc=' + helper.ACC)\n", args={"data": "../data/rows.csv"})
    monkeypatch.chdir(project)
    home, results = configure("code/own.yaml"), tmp_path / "results"
    expected = sweep_name(home), fingerprints(home)
    job = tmp_path / "runtime_resources" / "working_dir_files" / "_ray_pkg_1"
    zipfile.ZipFile(io.BytesIO(submission.prepare(["space=code/own.yaml", f"results={results}"]).archive)).extractall(
        job
    )
    project.rename(tmp_path / "gone")
    monkeypatch.chdir(f"{job}/uploaded{project}")
    away = configure("code/own.yaml")
    assert (sweep_name(away), fingerprints(away)) == expected
    assert sweeps.load(sweep_inline("code/own.yaml", results=results)).summary["best"]["score"] == 0.25


def test_mlflow_has_the_curves_and_the_best_score_of_an_objective_named_score(tmp_path):
    source = "def main():\n    for n in (1, 3, 2):\n        print(f'score={n} loss={1 / n}')\n"
    objective = {"metric": "score", "mode": "max", "score": "best"}
    folder = sweep_inline(own_space(tmp_path, source, function="train.main", objective=objective))
    uri = new_store(tmp_path)
    mirror_inline(folder, uri)
    metrics = runs_of(uri, folder)["trials/0"].data.metrics
    assert (metrics["score"], metrics["reported/score"], metrics["loss"]) == (3, 2, 0.5)
