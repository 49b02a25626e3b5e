"""Check `sweeps submit` on a real Slurm cluster. It takes two nodes, for about ten minutes.

python benchmarks/slurm.py [--folder SHARED] [--only requeue] [slurm.partition=NAME ...]

requeue   A sweep with two workers on two nodes is cut off by the time limit, and carries on until it is done. No
          trial starts twice, the curves are those of a plain `fit`, and no other user can read Ray's token.
stop      `stop=true` ends the job, and leaves no trial running.
broken    A node whose Python does not start ends the job at once, and is named.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil

from sweeps.cluster.slurm.submission import limit_seconds

ROOT = Path(__file__).parent.parent
EPOCHS = 4
STEPS_PER_EPOCH = 5
TRIALS = 6
LABEL = "a b; $(touch pwned) `id` 'é\" %j\n#SBATCH --nodes=9"
TASK = """
import json, os, time
from dataclasses import dataclass

import torch
from trainables import Rows, Task


@dataclass(frozen=True)
class Slow(Task):
    width: int = 4
    label: str = ""
    step_seconds: float = 0.0
    diary: str = ""

    def data(self):
        x = torch.randn(200, 8)
        return Rows(torch.utils.data.TensorDataset(x[:160], x[:160, :1]), val=list(zip(x[160:], x[160:, :1])))

    def model(self, state):
        return torch.nn.Sequential(torch.nn.Linear(8, self.width), torch.nn.Tanh(), torch.nn.Linear(self.width, 1))

    def loss(self, model, batch):
        return torch.nn.functional.mse_loss(model(batch[0]), batch[1])

    def after_update(self, model, progress):
        stay = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        time.sleep(0 if stay else self.step_seconds)
        if self.diary:
            entry = dict(width=self.width, step=progress.step, label=self.label, token=os.environ["RAY_AUTH_TOKEN"])
            entry |= dict(node=os.environ["SLURMD_NODENAME"], stay=stay)
            with open(f"{self.diary}/{torch.distributed.get_rank()}.jsonl", "a") as file:
                file.write(json.dumps(entry) + "\\n")
"""
BROKEN_NODE = """
import os
if "SLURM_STEP_ID" in os.environ:
    os.write(2, b"This node's Python is broken.\\n")
    os._exit(1)
"""


class Project:
    """A user's folder. Each rank of its task writes a line into its `diary` at every update."""

    def __init__(self, folder: Path, options: list[str], step_seconds: float) -> None:
        self.folder = folder
        self.options = ["slurm.nodes=2", *options]
        self.diary = Path(tempfile.mkdtemp(dir=folder.parent))
        self.sweep = folder / "results" / "slow"
        folder.mkdir()
        (folder / "slow.py").write_text(TASK)
        task = {"_target_": "slow.Slow", "step_seconds": step_seconds, "diary": str(self.diary)}
        space = {"task": task, "train": {"epochs": EPOCHS, "batch_size": 32}, "name": "slow", "workers": 2, "gpus": 0}
        space |= {"search": {"task.width": list(range(4, 4 + TRIALS))}, "sampler": "grid", "trials": TRIALS}
        (folder / "slow.yaml").write_text(json.dumps(space | {"stopping": "none", "finalists": 0, "slots": 1}))

    def submit(self, *words: str, path: Path = ROOT) -> "subprocess.Popen[str]":
        variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(path), str(ROOT)])}
        command = [sys.executable, "-m", "sweeps", "submit", *words]
        with open(self.diary / "output", "w") as output:
            return subprocess.Popen(command, cwd=self.folder, env=variables, stdout=output, stderr=output, text=True)

    @property
    def output(self) -> str:
        return (self.diary / "output").read_text()

    @property
    def job(self) -> str:
        return re.findall(r"Submitted job (\d+)", self.output)[0]

    def updates(self, rank: int) -> list[dict]:
        file = self.diary / f"{rank}.jsonl"
        return [json.loads(line) for line in file.read_text().split("\n")[:-1]] if file.exists() else []

    def trials(self) -> list[dict]:
        return [json.loads(file.read_text()) for file in sorted(self.sweep.glob("trials/*/trial.json"))]

    def wait_for_training(self, following: "subprocess.Popen[str]") -> None:
        while len(self.updates(0)) < 3:
            assert following.poll() is None, self.output
            time.sleep(1)


def places_of(token: str, project: Project) -> list[str]:
    """List the command lines and the files on this machine that hold the token. Ray's own folders are searched too."""
    places = []
    folders = {project.folder}
    for process in psutil.process_iter(["cmdline"]):
        words = " ".join(process.info["cmdline"] or ())
        places += [words] if token in words else []
        folders.update(map(Path, re.findall(r"--temp_dir=(\S+)", words)))
    for file in (file for folder in folders for file in folder.rglob("*") if file.is_file()):
        with contextlib.suppress(OSError):
            places += [str(file)] if token.encode() in file.read_bytes() else []
    return places


def check_requeue(folder: Path, options: list[str]) -> str:
    steps = EPOCHS * STEPS_PER_EPOCH
    project = Project(folder, options, step_seconds=2)
    following = project.submit("slow.yaml", *project.options, "slurm.time=30", f"task.label={LABEL}")
    project.wait_for_training(following)
    assert places_of(project.updates(0)[0]["token"], project) == []
    # However long the start took, the limit now comes in the middle of the search.
    used = subprocess.check_output(["squeue", "--noheader", "--format=%M", f"--jobs={project.job}"], text=True)
    minutes = int(limit_seconds(used.strip()) // 60) + 3
    subprocess.run(["scontrol", "update", f"JobId={project.job}", f"TimeLimit={minutes}"], check=True)
    assert following.wait() == 0, project.output
    print(project.output)

    leader, other = project.updates(0), project.updates(1)
    stays = {update["stay"] for update in leader}
    assert len(stays) > 1, "the time limit never came"
    for stay in stays:
        assert len({update["node"] for update in leader + other if update["stay"] == stay}) == 2
    assert {update["label"] for update in leader} == {LABEL} and not (folder / "pwned").exists()
    assert [trial["state"] for trial in project.trials()] == ["complete"] * TRIALS
    # The check before the search makes first updates of its own.
    counts = Counter((update["width"], update["step"]) for update in leader if update["step"] > 2)
    assert len(counts) == TRIALS * (steps - 2)
    repeated = sum(counts.values()) - len(counts)
    assert repeated <= (len(stays) - 1) * STEPS_PER_EPOCH, counts

    sys.path.insert(0, str(folder))
    from slow import Slow

    import trainables

    for trial in project.trials():
        alone = trainables.fit(Slow(width=trial["values"]["task.width"]), {"epochs": EPOCHS, "batch_size": 32})
        for report, expected in zip(trial["runs"][0]["history"], alone.history, strict=True):
            assert abs(report["metrics"]["val/loss"] - expected["metrics"]["val/loss"]) < 1e-4  # ranks add up otherwise
    return f"{TRIALS} trials in {len(stays)} allocations; {repeated} of {TRIALS * steps} updates were made twice"


def check_stop(folder: Path, options: list[str]) -> str:
    project = Project(folder, options, step_seconds=2)
    following = project.submit("slow.yaml", *project.options, "slurm.time=15", "tracking.uri=none")
    project.wait_for_training(following)
    start = time.monotonic()
    stop = [sys.executable, "-m", "sweeps", "submit", f"job={project.job}", "stop=true"]
    assert "has stopped" in subprocess.run(stop, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    seconds = time.monotonic() - start
    assert following.wait() == 1 and "CANCELLED" in project.output, project.output
    print(project.output)
    assert json.loads((project.sweep / "sweep.json").read_text())["state"] == "interrupted"
    assert {trial["state"] for trial in project.trials()} == {"paused"}
    return f"stopped in {seconds:.0f} s"


def check_broken(folder: Path, options: list[str]) -> str:
    project = Project(folder, options, step_seconds=0)
    (project.diary / "sitecustomize.py").write_text(BROKEN_NODE)
    start = time.monotonic()
    following = project.submit("slow.yaml", *project.options, "slurm.time=15", "tracking.uri=none", path=project.diary)
    assert following.wait() == 1, project.output
    print(project.output)
    assert re.search(r"Python is broken.*The node \S+ could not join", project.output, re.S)
    return f"ended {time.monotonic() - start:.0f} s after it was submitted"


CHECKS: dict[str, Callable[[Path, list[str]], str]] = {
    "broken": check_broken,
    "stop": check_stop,
    "requeue": check_requeue,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("options", nargs="*", help="more words for `sweeps submit`")
    parser.add_argument("--folder", default=".", help="a folder that the nodes share")
    parser.add_argument("--only", choices=CHECKS, action="append")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=os.path.abspath(arguments.folder)) as folder:
        for name in arguments.only or CHECKS:
            outcome = CHECKS[name](Path(folder, f"{name} 100%"), arguments.options)
            print(f"{name}: {outcome}", flush=True)


if __name__ == "__main__":
    main()
