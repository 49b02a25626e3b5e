"""Cause faults at random moments of small sweeps, and check that nothing was lost.

A fault kills a worker or the driver, sends SIGTERM to the whole process group, gives a worker a CUDA error that sticks,
or kills the driver and then truncates or deletes a stored file.

python benchmarks/soak.py [--kills 50] [--seed 0] [--folder DIR] [--program task|script]

With `--program script`, the sweeps are of a script that is paused and resumed. Its process is killed too, in place of
the CUDA error.

The seed fixes the victims and the delays. Where in a sweep each kill lands also depends on the machine's speed.
"""

import argparse
import contextlib
import json
import os
import random
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
import soak_script
import torch
from soak_processes import adopt_orphans, end_leftovers, reap_orphans, script_processes, train_workers

import trainables
from sweeps.config.tasks import import_task
from sweeps.results.folder import SweepFolder
from trainables.storage import Location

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


class Soak:
    """One sweep of a task, under kills. Every second one has two folds."""

    FAULTS = (("worker", 5), ("poison", 1), ("driver", 1), ("group", 1), ("file", 2))
    """How many there are of each kind in ten."""
    TRIALS = SPACE["trials"]
    METRIC = "val/loss"
    CHECKPOINTS = ("latest.pt", "result.json")
    RESULT = "result.json"
    LONGEST_DELAY = 2

    def __init__(self, home, number):
        self.home, self.seed, self.folds = home, number, {"count": 1 + number % 2}
        self.path = home / f"sweep-{number}"
        self.folder, self.space = SweepFolder(Location(str(self.path))), home / f"space-{number}.yaml"
        own = {"seed": number, "results": str(home), "name": self.path.name}
        self.space.write_text(json.dumps(self.settings() | own))
        self.finished, self.faults, self.slow_starts = {}, [], 0
        self.damaged = set()
        self.start()

    def settings(self):
        return SPACE | {"folds": self.folds, "task": SPACE["task"] | {"poison": f"{self.path}.poison"}}

    def has_its_result(self):
        return (self.path / "pruned" / "model.safetensors").exists()

    def start(self):
        command = [sys.executable, "-m", "sweeps.run", f"space={self.space}"]
        with open(f"{self.path}.log", "a") as log:
            environment = os.environ | {"RAY_OVERRIDE_RESOURCES": '{"CPU": 2}'}
            self.driver = subprocess.Popen(command, stdout=log, stderr=log, env=environment, process_group=0)

    def running(self):
        """On an overloaded machine, Ray gives up on its own start. A user would run the command again."""
        failed = self.driver.poll() == 1 and self.slow_starts < 10
        if failed and Path(f"{self.path}.log").read_text().count("Ray did not start") > self.slow_starts:
            self.slow_starts += 1
            self.start()
        return self.driver.returncode is None

    def last_checkpoint(self):
        times = [0.0]
        for folder, _, names in os.walk(self.path):
            for name in set(self.CHECKPOINTS) & set(names):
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

    def readable_trials(self):
        """None at all, until the driver has mended a damaged record."""
        with contextlib.suppress(trainables.SettingError):
            return self.folder.read_trials()
        return []

    def searched(self):
        trials = self.readable_trials()
        return len(trials) == self.TRIALS and not any(one.state == "running" or one.interrupted for one in trials)

    def kill(self, victim, chance):
        """Returns the stage that was hit, or None if the sweep ended first."""
        since, delay, pick = time.time(), chance.uniform(0, self.LONGEST_DELAY), chance.random()
        # One driver in five does not wait for training to go on, and is hit while it starts or recovers.
        if victim == "driver" and pick < 0.2:
            delay *= 4
        elif not self.wait(lambda: self.last_checkpoint() > since):
            return None
        time.sleep(delay)
        self.note_finished()
        stage = self.stage()
        if victim in ("worker", "poison", "script"):
            return stage if self.wait(lambda: self.hit_worker(victim, pick)) else None
        if not self.running():
            return None
        if victim == "group":
            self.terminate_group()
        self.driver.kill()
        self.driver.wait()
        self.note_finished()
        if victim == "file":
            self.damage_file(chance)
        self.start()
        return stage

    def hit_worker(self, victim, pick):
        with contextlib.suppress(psutil.NoSuchProcess, IndexError):
            workers = (script_processes if victim == "script" else train_workers)(self.driver.pid)
            worker = workers[int(pick * len(workers))]
            if victim == "poison":
                Path(f"{self.path}.poison").write_text(str(worker.pid))
            else:
                worker.kill()
            return True
        return False

    def terminate_group(self):
        os.killpg(self.driver.pid, signal.SIGTERM)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.driver.wait(45)
        if self.driver.returncode is None or self.folder.require_manifest()["state"] not in ("interrupted", "finished"):
            self.faults.append("SIGTERM to the process group was no clean interruption")

    def damage_file(self, chance):
        files = sorted(path for path in self.path.rglob("*") if path.is_file() and "logs" not in path.parts)
        file = chance.choice(files)
        print(f"        damaging {file.relative_to(self.path)}", flush=True)
        with contextlib.suppress(FileNotFoundError):  # a worker that is still leaving may have replaced it
            if chance.random() < 0.5:
                os.truncate(file, file.stat().st_size // 2)
            else:
                file.unlink()
        # This trial may rightly be trained again. Its curve is still compared with an undisturbed run's.
        if file.is_relative_to(self.path / "trials"):
            self.damaged.add(int(file.relative_to(self.path / "trials").parts[0]))

    def marks(self):
        """A complete trial's record, and when each fold's result was written. Training again would change both."""
        return {
            trial.number: (
                trial.values,
                trial.runs,
                [
                    os.path.getmtime((self.folder.run(trial.number, fold) / self.RESULT).uri)
                    for fold in range(len(trial.runs))
                ],
            )
            for trial in self.readable_trials()
            if trial.state == "complete" and trial.number not in self.damaged
        }

    def note_finished(self):
        self.finished = self.marks() | self.finished

    def check(self):
        self.wait(lambda: False)
        if self.driver.returncode or not self.has_its_result():
            self.faults.append(f"exit status {self.driver.returncode}: see {self.path}.log")
        trials, marks = self.folder.read_trials(), self.marks()
        kept = {number: mark for number, mark in self.finished.items() if number not in self.damaged}
        self.faults += [f"trial {n} was lost or repeated" for n, mark in kept.items() if marks.get(n) != mark]
        self.faults += [f"trial {n} is no longer complete" for n in self.finished if trials[n].state != "complete"]
        if [trial.number for trial in trials] != list(range(self.TRIALS)):
            self.faults.append(f"there are {len(trials)} trials")
        self.faults += [f"trial {one.number} is {one.state}" for one in trials if one.state in ("running", "failed")]
        self.faults += [f"trial {one.number} has another curve" for one in trials if not self.same_curves(one)]
        self.faults += [f"a process is left: {command}" for command in end_leftovers()]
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

    def check_mlflow(self, trials):
        own = "SELECT run_uuid FROM tags WHERE key = 'sweep' AND value = ?"
        with contextlib.closing(sqlite3.connect(self.home / "mlflow.db")) as database:
            runs = database.execute(
                f"SELECT run_uuid, name, status FROM runs WHERE run_uuid IN ({own})", [self.path.name]
            )
            runs = runs.fetchall()
            self.faults += [f"the MLflow run {name} is open" for _, name, status in runs if status == "RUNNING"]
            for trial in trials:
                query = "SELECT step FROM metrics WHERE run_uuid = ? AND key LIKE ? ORDER BY step"
                ids = [run for run, name, _ in runs if name == f"trial {trial.number}"]
                steps = [[step for (step,) in database.execute(query, [run, f"%{self.METRIC}"])] for run in ids]
                if steps != [sorted(one["step"] for run in trial.runs for one in run.history)]:
                    self.faults.append(f"MLflow does not have each step of trial {trial.number} once, in one run")


class ScriptSoak(Soak):
    """One sweep of a script. Every second one keeps its checkpoint in its working folder, not in its trial folder."""

    FAULTS = (("script", 4), ("worker", 3), ("driver", 1), ("group", 1), ("file", 1))
    TRIALS = 30
    METRIC = "val_loss"
    CHECKPOINTS = ("output.log",)
    RESULT = "run.json"
    LONGEST_DELAY = 0.5
    USERS_MODEL = "the user's own\n" * 100_000

    def settings(self):
        self.code = self.home / f"code-{self.seed}"
        self.code.mkdir()
        shutil.copy(soak_script.__file__, self.code)
        (self.code / "model.txt").write_text(self.USERS_MODEL)
        return {name: SPACE[name] for name in ("finalist_seeds", "slots", "gpus", "retries")} | {
            "script": str(self.code / "soak_script.py"),
            "code": str(self.code),
            "args": {"lr": 0.05, "out": "." if self.seed % 2 else "${trial_folder}"},
            "search": {"args.lr": {"low": 0.01, "high": 0.9, "log": True}},
            "objective": self.METRIC,
            "resumable": True,
            "trials": self.TRIALS,
        }

    def has_its_result(self):
        """The winner's file has the winner's score, and the user's folder is as it was."""
        names = sorted(file.name for file in self.code.iterdir())
        if names != ["model.txt", "soak_script.py"] or (self.code / "model.txt").read_text() != self.USERS_MODEL:
            self.faults.append("the user's files were changed")
        model = self.path / "best" / "files" / "model.txt"
        return (
            model.exists() and float(model.read_text()) == (self.folder / "summary.json").read_json()["best"]["score"]
        )

    def same_curves(self, trial):
        expected = soak_script.losses(trial.values["args.lr"], self.seed)
        for run in trial.runs:
            own = [report["metrics"][self.METRIC] for report in run.history]
            if own != (expected if run.complete else expected[: len(own)]):
                return False
        return bool(trial.runs) or trial.interrupted


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--folder", type=Path, help="an empty folder for the sweeps; a temporary one if unset")
    parser.add_argument("--program", choices=["task", "script"], default="task")
    options = parser.parse_args()
    program = ScriptSoak if options.program == "script" else Soak
    home = (options.folder or Path(tempfile.mkdtemp(prefix="soak"))).resolve()
    home.mkdir(parents=True, exist_ok=True)
    adopt_orphans()
    torch.set_num_threads(1)
    chance, started = random.Random(options.seed), time.monotonic()
    kinds = [kind for kind, count in program.FAULTS for _ in range(count)]
    victims = []
    while len(victims) < options.kills:
        victims += chance.sample(kinds, len(kinds))
    del victims[options.kills :]
    kills, totals, faults = Counter(), Counter(), []
    while victims:
        soak = program(home, totals["sweeps"])
        while victims and (stage := soak.kill(victims[-1], chance)):
            kills[victim := victims.pop(), stage] += 1
            print(f"{time.monotonic() - started:5.0f} s: fault {kills.total()}, {victim}, in {stage}", flush=True)
        totals.update(soak.check(), sweeps=1)
        faults += soak.faults
        print(f"{soak.path}: {'; '.join(soak.faults) or 'no fault'}", flush=True)
        if soak.driver.returncode:
            break
    for (victim, stage), count in sorted(kills.items()):
        print(f"{count:3} faults of the kind {victim} in {stage}")
    print(f"{dict(totals)}: {len(faults)} faults in {time.monotonic() - started:.0f} s")
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
