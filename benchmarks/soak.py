"""Kill the driver or a worker at random moments of small sweeps, and check that nothing was lost.

python benchmarks/soak.py [--kills 50] [--seed 0] [--folder DIR]

The seed fixes the victims and the delays. Where in a sweep each kill lands also depends on the machine's speed.
Linux only: this process adopts orphans, so that it can tell which processes outlive a sweep.
"""

import argparse
import contextlib
import ctypes
import json
import os
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import torch

import trainables
from sweeps.config.tasks import import_task
from sweeps.results.folder import SweepFolder
from trainables.storage import Location

PR_SET_CHILD_SUBREAPER = 36
DRIVER_SHARE = 0.2
STUCK_SECONDS = 600
SPACE = {
    "code": str(Path(__file__).resolve().parent.parent / "tests"),
    "task": {"_target_": "toy.Toy", "dropout": 0.1, "step_seconds": 0.03},
    "train": {"epochs": 9, "batch_size": 32, "lr": 0.003},
    "search": {"train.lr": {"low": 1e-4, "high": 0.1, "log": True}, "task.width": [8, 16, 32]},
    "trials": 12,
    "keep": {"best": 12},
    "finalist_seeds": 2,
    "pruning": {"preset": "imp", "sparsity": 0.5},
    "slots": 2,
    "gpus": 0,
    "retries": 50,  # a trial that is killed again and again is not at fault here
}


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return found


def reap_orphans(besides=None):
    """As process 1 would. A worker takes its raylet for alive until that has been reaped."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != besides:
            os.waitpid(ended.si_pid, 0)


class Soak:
    """One sweep, under kills. Every second one has two folds."""

    def __init__(self, home, number):
        self.home, self.seed, self.folds = home, number, {"count": 1 + number % 2}
        self.path = home / f"sweep-{number}"
        self.folder, self.space = SweepFolder(Location(str(self.path))), home / f"space-{number}.yaml"
        own = {"seed": number, "folds": self.folds, "results": str(home), "name": self.path.name}
        self.space.write_text(json.dumps(SPACE | own))
        self.finished, self.faults, self.slow_starts = {}, [], 0
        self.start()

    def start(self):
        command = [sys.executable, "-m", "sweeps.run", f"space={self.space}"]
        with open(f"{self.path}.log", "a") as log:
            environment = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}
            self.driver = subprocess.Popen(command, stdout=log, stderr=log, env=environment)

    def running(self):
        """On an overloaded machine, Ray gives up on its own start. A user would run the command again."""
        failed = self.driver.poll() == 1 and self.slow_starts < 10
        if failed and Path(f"{self.path}.log").read_text().count("Ray did not start") > self.slow_starts:
            self.slow_starts += 1
            self.start()
        return self.driver.returncode is None

    def workers(self):
        found = []
        with contextlib.suppress(psutil.NoSuchProcess):
            for process in alive(psutil.Process(self.driver.pid).children(recursive=True)):
                with contextlib.suppress(psutil.NoSuchProcess):
                    found += [process] * "".join(process.cmdline()).startswith("ray::RayTrainWorker")
        return sorted(found, key=lambda process: process.pid)

    def last_checkpoint(self):
        times = [0.0]
        for folder, _, names in os.walk(self.path):
            for name in {"latest.pt", "result.json"} & set(names):
                with contextlib.suppress(FileNotFoundError):
                    times.append(os.path.getmtime(os.path.join(folder, name)))
        return max(times)

    def wait(self, condition):
        """False if the sweep ends first."""
        deadline = time.monotonic() + STUCK_SECONDS
        while self.running():
            reap_orphans(besides=self.driver.pid)
            if condition():
                return True
            if time.monotonic() > deadline:
                self.faults.append(f"stuck for {STUCK_SECONDS} s")
                self.driver.kill()
            time.sleep(0.2)
        return False

    def stage(self):
        if (self.path / "pruning").exists():
            return "pruning"
        return "finalists or export" if (self.path / "optuna.journal").exists() and self.searched() else "search"

    def searched(self):
        trials = self.folder.read_trials()
        return len(trials) == SPACE["trials"] and not any(one.state == "running" or one.interrupted for one in trials)

    def kill(self, victim, chance):
        """Returns the stage that was hit, or None if the sweep ended first."""
        since, delay, pick = time.time(), chance.uniform(0, 2), chance.random()
        # One driver in five does not wait for training to go on, and is hit while it starts or recovers.
        if victim == "driver" and pick < 0.2:
            delay *= 4
        elif not self.wait(lambda: self.last_checkpoint() > since):
            return None
        time.sleep(delay)
        self.note_finished()
        stage = self.stage()
        if victim == "worker":
            return stage if self.wait(lambda: self.kill_worker(pick)) else None
        if not self.running():
            return None
        self.driver.kill()
        self.driver.wait()
        self.note_finished()
        self.start()
        return stage

    def kill_worker(self, pick):
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            workers = self.workers()
            workers[int(pick * len(workers))].kill()
            return True
        return False

    def marks(self):
        """A complete trial's record, and when each fold's result was written. Training again would change both."""
        return {
            trial.number: (
                trial.values,
                trial.runs,
                [
                    os.path.getmtime((self.folder.run(trial.number, fold) / "result.json").uri)
                    for fold in range(len(trial.runs))
                ],
            )
            for trial in self.folder.read_trials()
            if trial.state == "complete"
        }

    def note_finished(self):
        self.finished = self.marks() | self.finished

    def check(self):
        self.wait(lambda: False)
        if self.driver.returncode or not (self.path / "pruned" / "model.safetensors").exists():
            self.faults.append(f"exit status {self.driver.returncode}: see {self.path}.log")
        trials, marks = self.folder.read_trials(), self.marks()
        self.faults += [f"trial {n} was lost or repeated" for n, mark in self.finished.items() if marks.get(n) != mark]
        if [trial.number for trial in trials] != list(range(SPACE["trials"])):
            self.faults.append(f"there are {len(trials)} trials")
        self.faults += [f"trial {one.number} is {one.state}" for one in trials if one.state in ("running", "failed")]
        self.faults += [f"trial {one.number} has another curve" for one in trials if not self.same_curves(one)]
        self.check_processes()
        self.check_mlflow(trials)
        counts = {"trials": len(trials), "curves": sum(len(one.runs) for one in trials)}
        return counts | {"complete before a kill": len(self.finished), "slow starts of Ray": self.slow_starts}

    def same_curves(self, trial):
        """Exactly. A stopped trial has the start of the curve."""
        task = import_task("toy.Toy", SPACE["code"])(dropout=0.1, width=trial.values["task.width"])
        train = SPACE["train"] | {"lr": trial.values["train.lr"]}
        for fold, run in enumerate(trial.runs):
            alone = trainables.fit(task, train, folds=self.folds, fold=fold, seed=self.seed, device="cpu").history
            own, expected = (
                [(one["step"], one["metrics"]["train/loss"], one["metrics"]["val/loss"]) for one in history]
                for history in (run.history, alone)
            )
            if own != (expected if run.complete else expected[: len(own)]):
                return False
        return bool(trial.runs) or trial.interrupted

    def check_processes(self):
        deadline = time.monotonic() + 60
        while (left := alive(psutil.Process().children(recursive=True))) and time.monotonic() < deadline:
            reap_orphans()
            time.sleep(0.5)
        for process in left:
            with contextlib.suppress(psutil.NoSuchProcess):
                self.faults.append(f"a process is left: {' '.join(process.cmdline())[:100]}")
                process.kill()

    def check_mlflow(self, trials):
        own = "SELECT run_uuid FROM tags WHERE key = 'sweep' AND value = ?"
        with contextlib.closing(sqlite3.connect(self.home / "mlflow.db")) as database:
            runs = database.execute(
                f"SELECT run_uuid, name, status FROM runs WHERE run_uuid IN ({own})", [self.path.name]
            )
            runs = runs.fetchall()
            self.faults += [f"the MLflow run {name} is open" for _, name, status in runs if status == "RUNNING"]
            for trial in trials:
                query = "SELECT step FROM metrics WHERE run_uuid = ? AND key LIKE '%val/loss' ORDER BY step"
                ids = [run for run, name, _ in runs if name == f"trial {trial.number}"]
                steps = [[step for (step,) in database.execute(query, [run])] for run in ids]
                if steps != [sorted(one["step"] for run in trial.runs for one in run.history)]:
                    self.faults.append(f"MLflow does not have each step of trial {trial.number} once, in one run")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="an empty folder for the sweeps; a temporary one if unset")
    options = parser.parse_args()
    home = (options.folder or Path(tempfile.mkdtemp(prefix="soak"))).resolve()
    home.mkdir(parents=True, exist_ok=True)
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    torch.set_num_threads(1)
    chance, started = random.Random(options.seed), time.monotonic()
    drivers = round(DRIVER_SHARE * options.kills)
    victims = chance.sample(["driver", "worker"], options.kills, counts=[drivers, options.kills - drivers])
    kills, totals, faults = Counter(), Counter(), []
    while victims:
        soak = Soak(home, totals["sweeps"])
        while victims and (stage := soak.kill(victims[-1], chance)):
            kills[victim := victims.pop(), stage] += 1
            print(f"{time.monotonic() - started:5.0f} s: kill {kills.total()}, a {victim}, in {stage}", flush=True)
        totals.update(soak.check(), sweeps=1)
        faults += soak.faults
        print(f"{soak.path}: {'; '.join(soak.faults) or 'no fault'}", flush=True)
        if soak.driver.returncode:
            break
    for (victim, stage), count in sorted(kills.items()):
        print(f"{count:3} kills of a {victim} in {stage}")
    print(f"{dict(totals)}: {len(faults)} faults in {time.monotonic() - started:.0f} s")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
