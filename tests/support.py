"""What tests share: a toy task in a user's folder, and a pool that runs a sweep's jobs in this process."""

import contextlib
import csv
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from sweeps.config.overrides import parse_overrides
from sweeps.driver import run_sweep
from sweeps.loading import load_config
from sweeps.programs.runner import JobRunner
from sweeps.protocol import Event
from trainables.training.parallel import Ranks
from trainables.training.spec import Callbacks

ROOT = Path(__file__).parent.parent
TOY_SPACE = {
    "task": {"_target_": "toy.Toy"},
    "train": {"epochs": 9, "batch_size": 32, "lr": 0.003},
    "search": {"train.lr": {"low": 1e-4, "high": 0.1, "log": True}, "task.width": [8, 16, 32]},
    "trials": 6,
    "finalists": 0,
}


def write_space(folder, **changes):
    """A user's folder with toy.py and toy.yaml. `task` and `train` are merged into the usual ones; the rest replace."""
    folder.mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("toy.py"), folder)
    space = TOY_SPACE | changes | {name: TOY_SPACE[name] | changes.get(name, {}) for name in ("task", "train")}
    (folder / "toy.yaml").write_text(yaml.safe_dump(space, allow_unicode=True), encoding="utf-8")
    return folder / "toy.yaml"


class InlinePool:
    """The real stages, jobs and training, without Ray. `on_event(job, event)` may raise, to act as a crash."""

    device = "CPU"

    def __init__(self, slots=1, on_event=None):
        self.slots, self.on_event, self.jobs = slots, on_event or (lambda job, event: None), []
        self.runner = JobRunner(Ranks())

    def open(self, config, folder, supervisor):
        self.tick = supervisor.tick
        return contextlib.nullcontext(self)

    def ask_again(self):
        pass

    def close(self):
        pass

    def run(self, job, on_event):
        """Returns the last decision of `on_event`. As on Ray, a job that is paused at a rung sends no end."""
        self.jobs.append(job)
        decision = None

        def send(kind, content=None):
            nonlocal decision
            event = pickle.loads(pickle.dumps(Event(kind, content)))
            decision = on_event(event)
            self.on_event(job, event)
            return decision == "CONTINUE"

        callbacks = Callbacks(
            report=lambda reports: send("reports", reports),
            go_on=lambda: send("rung"),
            log=lambda updates: send("updates", updates),
        )
        outcome = self.runner.run(pickle.loads(pickle.dumps(job)), callbacks, lambda text: send("note", text))
        if decision != "PAUSE":
            send("end", outcome)
        self.tick()
        return decision

    def tune(self, stage):
        """What Tune does with a stage. The slots' jobs run one after another."""
        running = []
        while True:
            while len(running) < self.slots and (trial := stage.promote() or stage.suggest()):
                running.append((trial, trial.next_job()))
            if not running:
                return
            trial, job = running.pop(0)
            if self.run(job, trial.on_event) == "CONTINUE":
                running.append((trial, trial.next_job()))


def configure(space, *words):
    return load_config(parse_overrides([f"space={space}", *words]))


def sweep_inline(space, *words, pool=None, results=None):
    """Run a sweep in this process, with MLflow off unless a word turns it on. Returns its folder."""
    config = configure(space, f"results={results or Path(space).parent / 'results'}", "tracking.uri=none", *words)
    return Path(run_sweep(config, (pool or InlinePool()).open).root.uri)


def command(module, *words, **options):
    """Run `python -m sweeps.<module>` as a user would."""
    options.setdefault("env", os.environ | {"PYTHONPATH": str(ROOT)})
    arguments = [sys.executable, "-m", f"sweeps.{module}", *map(str, words)]
    return subprocess.run(arguments, capture_output=True, text=True, **options)


def read_csv(path):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def read_json(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def curve(folder, number, metric="val/loss", fold=0):
    history = read_json(folder / "trials" / f"{number:04d}" / "trial.json")["runs"][fold]["history"]
    return [report["metrics"][metric] for report in history]
