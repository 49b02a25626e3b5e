"""Running the jobs of a task, so that nothing but loaded data carries over from one to the next."""

from typing import Any

from sweeps.config.code import code_fingerprints
from sweeps.config.identity import file_fingerprint
from sweeps.config.tasks import build_task, import_task
from sweeps.protocol import Job
from sweeps.worker import checking, costs, deploying, exporting, training
from sweeps.worker.failures import Edited
from sweeps.worker.inputs import JobInputs
from trainables.checks.check_task import data_key
from trainables.data.parts import Data, load_data
from trainables.data.settings import FoldSettings
from trainables.settings import Objective
from trainables.task import Task
from trainables.training.precision import restored_flags
from trainables.training.ranks import Ranks
from trainables.training.spec import Callbacks

KINDS = {
    "check": checking.check,
    "train": training.train_run,
    "level": training.train_pruning_level,
    "export": exporting.export_best,
    "test": exporting.score_on_test,
    "export_pruned": exporting.export_pruned,
    "costs": costs.untrained_costs,
    "deploy": deploying.deploy_step,
}
CACHED_DATA = 2
"""Loaded copies that a slot holds. A searched setting that changes the data usually has few values."""


class TaskRunner:
    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self._data: dict[str, Data] = {}
        self._checked_code = False

    def run(self, job: Job, callbacks: Callbacks) -> Any:
        context = job.context
        # The import comes first, so that a flag which the task's module sets, such as TF32, holds for every job.
        kind = import_task(job.task["_target_"], context["code"])
        with restored_flags():
            if not self._checked_code and code_fingerprints(kind) != context["code_marks"]:
                raise Edited("The task's code was edited during the sweep, and a slot has just read the new version.")
            self._checked_code = True
            task = build_task(kind, job.task)
            data = self._load(task, job)
            callbacks.pulse()
            inputs = JobInputs(task, data, Objective(**context["objective"]), self.ranks, callbacks)
            return KINDS[job.kind](inputs, **job.arguments)  # type: ignore[operator]

    def _load(self, task: Task, job: Job) -> Data:
        folds = FoldSettings(**job.context["folds"])
        key = data_key(task) + repr(folds)
        if key not in self._data:
            while len(self._data) >= CACHED_DATA:
                del self._data[next(iter(self._data))]
            for name, mark in job.context["data_marks"].items():
                if file_fingerprint(job.task[name]) != mark:
                    raise Edited(f"{job.task[name]} was changed during the sweep, and a slot was about to read it.")
            self._data[key] = load_data(task, folds)
        self._data[key] = self._data.pop(key)  # the least recently used comes first
        return self._data[key]
