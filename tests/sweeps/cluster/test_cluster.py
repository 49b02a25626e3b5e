"""Sweeps on three machines that share no disk. One test switches a node off."""

import json
import pickle
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import trainables
from sweeps.config.tasks import import_task
from tests.scripted import bowl_space
from tests.support import read_csv, write_space
from tests.sweeps.cluster.conftest import SECRETS
from tests.sweeps.cluster.machines import wait_for
from trainables.storage import Location

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

LABEL = "<script> =1+1 a;b $(true) é"
TRAIN = {"epochs": 4, "batch_size": 32}
FETCH = """
import pickle, sys, sweeps
from sweeps.api import exported_task
from sweeps.results.folder import SweepFolder
from trainables.storage import Location
folder, result = Location(sys.argv[1]), sweeps.load(sys.argv[1], code=sys.argv[2])
weights, task = result.model.state_dict(), exported_task(folder / "best")
trials, stored = SweepFolder(folder).read_trials(), b"".join((folder / one).read() for one in folder.files())
with open(sys.argv[3], "wb") as file:
    pickle.dump((weights, result.summary["best"], task.label, task.path, trials, stored), file)
"""


def write_project(folder):
    task = {"_target_": "traveller.Traveller", "path": "data/rows.npy"}
    space = write_space(folder, task=task, train=TRAIN, trials=2, stopping="none")
    shutil.copy(Path(__file__).with_name("traveller.py"), folder)
    (folder / "data").mkdir(exist_ok=True)
    np.save(folder / "data" / "rows.npy", np.random.default_rng(0).normal(size=(200, 8)).astype("float32"))
    return space


def submit(cluster, *words, **options):
    command = (sys.executable, "-m", "sweeps.submit", f"address={cluster.dashboard}")
    return cluster.laptop.run(*command, *words, **options)


def join(cluster, *words):
    """From the head, with files that only the head has."""
    project = write_project(cluster.head.path(cluster.disk / "project")).parent
    (project / ".gitignore").write_text("data/\n*.pem\n")
    (project / "key.pem").touch()
    command = (sys.executable, "-m", "sweeps.run", "space=toy.yaml", f"cluster.address={cluster.gcs}")
    return cluster.head.run(*command, "tracking.uri=none", *words, cwd=cluster.disk / "project")


def shut_gate(cluster):
    (cluster.shared / "places").write_text("")
    (cluster.shared / "gate").touch()


def at_gate(cluster, count, running):
    """The machine, process and GPUs of the workers, once that many have got there."""

    def arrived():
        running()
        places = [line.split() for line in (cluster.shared / "places").read_text().splitlines()]
        return len(places) >= count and places

    return wait_for(arrived, f"{count} workers to train", 600)


def still_running(cluster, job):
    status = json.loads(cluster.request(f"{cluster.dashboard}/api/jobs/{job}"))
    assert status["status"] in ("PENDING", "RUNNING"), status["message"]


def mlflow_runs(cluster):
    api = f"{cluster.mlflow}/api/2.0/mlflow"
    experiments = json.loads(cluster.request(f"{api}/experiments/search", {"max_results": 10}))["experiments"]
    found = cluster.request(f"{api}/runs/search", {"experiment_ids": [one["experiment_id"] for one in experiments]})
    return sorted((run["info"]["run_name"], run["info"]["status"]) for run in json.loads(found).get("runs", []))


def test_a_wrong_token_is_refused_and_not_shown(cluster):
    done = submit(cluster, "job=any", RAY_AUTH_TOKEN="not-the-token")
    assert done.returncode == 2 and "RAY_AUTH_TOKEN" in done.stderr
    assert "not-the-token" not in done.stdout + done.stderr and "Traceback" not in done.stderr


def test_results_that_another_node_cannot_see_are_refused(cluster):
    done = join(cluster, f"results={cluster.disk}/results", "name=unseen")
    assert done.returncode == 2, done.stderr
    assert re.search(r"The node 10\.213\.7\.[34] cannot use the results .* it does not see that folder", done.stderr)
    assert not cluster.head.path(cluster.disk / "results" / "unseen" / "trials").exists()


def test_a_job_with_bad_input_has_status_2(cluster):
    space = write_project(cluster.home / "bad")
    done = submit(cluster, f"space={space}", f"results={cluster.shared}/bad", "task.widht=3")
    assert done.returncode == 2 and "Did you mean 'task.width'?" in done.stdout, done.stdout + done.stderr


def test_two_halves_of_a_gpu_train_on_a_node_that_lacks_the_code_and_data(cluster):
    shut_gate(cluster)
    with ThreadPoolExecutor() as pool:
        joined = pool.submit(join, cluster, f"results={cluster.shared}", "name=halves", "gpus=0.5")
        try:
            places = at_gate(cluster, 2, lambda: joined.done() and pytest.fail(joined.result().stderr))
            copies = list(cluster.nodes["gpu"].path(cluster.disk).glob("sweep*/uploaded/**/*.*"))
            modes = {file.name: file.stat().st_mode & 0o777 for file in copies if "__pycache__" not in str(file)}
        finally:
            (cluster.shared / "gate").unlink()
    assert joined.result().returncode == 0, joined.result().stderr
    assert modes == dict.fromkeys(("toy.py", "toy.yaml", "traveller.py", "rows.npy"), 0o600)
    assert "Sending 4 files" in joined.result().stdout + joined.result().stderr
    assert {(machine, gpus) for machine, _, gpus in places} == {("gpu", "0")} and places[0][1] != places[1][1]
    assert [row["state"] for row in read_csv(cluster.shared / "halves" / "trials.csv")] == ["complete"] * 2


def test_a_script_runs_as_a_job_on_a_node_that_lacks_it_and_saves_its_files_to_s3(cluster):
    (project := cluster.home / "scripted").mkdir()
    space = bowl_space(project, args={"diary": "diary.log", "how": "log"}, resumable=True, name="scripted")
    done = submit(cluster, f"space={space}", f"results={cluster.results}", "tracking.uri=none", "slots=1", "gpus=1")
    assert done.returncode == 0 and "args.lr=0.3" in done.stdout, done.stdout + done.stderr
    saved = Location(cluster.results) / "scripted" / "best" / "files" / "epoch.json"
    fetch = "import sys; from trainables.storage import Location; print(Location(sys.argv[1]).read_json())"
    assert cluster.laptop.run(sys.executable, "-c", fetch, saved.uri, check=True).stdout.strip() == "9"


def test_a_job_survives_a_stop_and_the_loss_of_a_node(cluster, monkeypatch):
    project = write_project(cluster.home / "my project").parent
    # A worker takes a whole node, so a trial spans two of the three.
    words = ["space=toy.yaml", "workers=2", "cpus=2", "gpus=0", f"task.label={LABEL}"]
    words += [f"results={cluster.results}", f"tracking.uri={cluster.mlflow}"]
    shut_gate(cluster)

    # Ray's own command starts the sweep, and stops it.
    entrypoint = (sys.executable, "-m", "sweeps.run", *words)
    patience = json.dumps({"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "120"}})
    options = ("--no-wait", "--submission-id=plain", "--working-dir=.", f"--runtime-env-json={patience}")
    cluster.ray("job", "submit", *options, "--", *entrypoint, cwd=project, check=True)
    at_gate(cluster, 2, lambda: still_running(cluster, "plain"))
    wait_for(lambda: ("trial 0", "RUNNING") in mlflow_runs(cluster), "the trial's run")
    cluster.ray("job", "stop", "plain", check=True)
    assert [status for _, status in mlflow_runs(cluster)] == ["KILLED", "KILLED"]
    name = mlflow_runs(cluster)[0][0]

    # Ours carries it on from another upload, although git ignores the data.
    (project / ".gitignore").write_text("data/\n")
    shut_gate(cluster)
    with_password = cluster.mlflow.replace("://", "://me:${oc.env:MLFLOW_PASSWORD}@")
    submitted = submit(cluster, *words, f"tracking.uri={with_password}", "detach=true", cwd=project, check=True)
    job = re.search(r"Submitted job (\S+)\.", submitted.stdout)[1]
    machines = {machine for machine, _, _ in at_gate(cluster, 2, lambda: still_running(cluster, job))}
    assert len(machines) == 2
    cluster.nodes[lost := min(machines - {"head"})].power_off()
    (cluster.shared / "gate").unlink()
    followed = submit(cluster, f"job={job}")
    assert followed.returncode == 0, followed.stdout + followed.stderr
    assert "carrying on from 1 trials" in followed.stdout and "Trial 0 goes on from its checkpoint" in followed.stdout
    assert {machine for machine, _, _ in at_gate(cluster, 4, lambda: None)[2:]} == cluster.nodes.keys() - {lost}
    assert mlflow_runs(cluster) == [(name, "FINISHED"), ("trial 0", "FINISHED"), ("trial 1", "FINISHED")]

    fetched = cluster.shared / "fetched"
    cluster.laptop.run(
        sys.executable, "-c", FETCH, (Location(cluster.results) / name).uri, project, fetched, check=True
    )
    weights, best, label, path, trials, stored = pickle.loads(fetched.read_bytes())
    assert (label, path) == (LABEL, project / "data" / "rows.npy")
    monkeypatch.setattr(sys, "path", list(sys.path))
    kind = import_task("traveller.Traveller", str(project))

    # Two ranks add up their gradients in another order than one does.
    for trial in trials:
        alone = trainables.fit(
            kind(path=path, width=trial.values["task.width"]), TRAIN | {"lr": trial.values["train.lr"]}
        )
        curves = [[one["metrics"]["val/loss"] for one in history] for history in (trial.runs[0].history, alone.history)]
        assert curves[0] == pytest.approx(curves[1], abs=1e-4)
        if trial.number == best["trial"]:
            torch.testing.assert_close(weights, alone.model.state_dict(), rtol=0, atol=1e-3)

    secrets = [cluster.laptop.environment[name] for name in SECRETS]
    for secret in secrets:
        assert secret.encode() not in stored and secret not in submitted.stdout + followed.stdout + followed.stderr
    for machine in (cluster.laptop, cluster.head):
        assert machine.run("grep", "-rlF", "-D", "skip", "\n".join(secrets), cluster.disk, cluster.home).stdout == ""


def test_a_stopped_submission_closes_its_runs(cluster):
    space = write_project(cluster.home / "stopped")
    shut_gate(cluster)
    words = (f"space={space}", f"results={cluster.shared}", "name=a-stopped-one", f"tracking.uri={cluster.mlflow}")
    submitted = submit(cluster, *words, "gpus=0", "slots=1", "detach=true", check=True)
    job = re.search(r"Submitted job (\S+)\.", submitted.stdout)[1]
    wait_for(lambda: still_running(cluster, job) or ("a-stopped-one", "RUNNING") in mlflow_runs(cluster), "its run")
    stopped = submit(cluster, f"job={job}", "stop=true")
    assert stopped.returncode == 0 and "has stopped" in stopped.stdout, stopped.stderr
    assert ("a-stopped-one", "KILLED") in mlflow_runs(cluster)
    assert "RUNNING" not in {status for _, status in mlflow_runs(cluster)}
