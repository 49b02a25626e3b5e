"""Running the jobs of a task, so that nothing but loaded data carries over from one to the next."""

from collections.abc import Callable
from typing import Any

from sweeps.config.code import code_fingerprints
from sweeps.config.tasks import build_task, import_task
from sweeps.identity.inputs import FileWatch
from sweeps.programs.failures import Edited
from sweeps.programs.task import checking, costs, deploying, exporting, jobs, training, yardstick
from sweeps.programs.task.inputs import JobInputs
from sweeps.protocol import WRITING_JOBS, Setup
from trainables.checks.check_task import data_key
from trainables.data.parts import Data, load_data
from trainables.task import Task
from trainables.training.parallel import Ranks
from trainables.training.precision import restored_flags
from trainables.training.spec import Callbacks

BODIES: dict[type[jobs.TaskJob], Callable[[JobInputs, Any], Any]] = {
    jobs.CheckJob: checking.check,
    jobs.YardstickJob: yardstick.observe_yardstick,
    jobs.TrainJob: training.train_run,
    jobs.LevelJob: training.train_pruning_level,
    jobs.CostsJob: costs.untrained_costs,
    jobs.ExportJob: exporting.export_best,
    jobs.ScoreOnTestJob: exporting.score_on_test,
    jobs.ExportPrunedJob: exporting.export_pruned,
    jobs.DeployCheckJob: deploying.deploy_step,
    jobs.CandidatesJob: deploying.deploy_step,
    jobs.TimeFilesJob: deploying.deploy_step,
    jobs.ScoreFileJob: deploying.deploy_step,
}
CACHED_DATA = 2
"""Loaded copies that a slot holds. A searched setting that changes the data usually has few values."""


class TaskRunner:
    def __init__(self, ranks: Ranks, host: str) -> None:
        self.ranks = ranks
        self._data: dict[str, Data] = {}
        self._checked_code = False
        self._files = FileWatch()

    def run(self, job: jobs.TaskJob, callbacks: Callbacks) -> Any:
        setup = job.setup
        # The import comes first, so that a flag which the task's module sets, such as TF32, holds for every job.
        kind = import_task(setup.program["_target_"], setup.code)
        with restored_flags():
            if not self._checked_code and code_fingerprints(kind) != setup.code_marks:
                raise Edited("The task's code was edited during the sweep, and a slot has just read the new version.")
            self._checked_code = True
            if not isinstance(job, jobs.CheckJob):  # the command has just hashed them
                self._refuse_changed_files(setup)
            task = build_task(kind, setup.program)
            data = self._load(task, setup)
            callbacks.pulse()
            inputs = JobInputs(task, data, setup.objective, self.ranks, callbacks)
            result = BODIES[type(job)](inputs, job)
            if job.kind not in WRITING_JOBS:
                self._refuse_changed_files(setup)
            return result

    def _refuse_changed_files(self, setup: Setup) -> None:
        if path := self._files.changed(setup.data_marks):
            raise Edited(f"{path} was changed during the sweep, so trials would have read different data.")

    def _load(self, task: Task, setup: Setup) -> Data:
        """The task's data, from this slot's cache if it is there."""
        key = data_key(task) + repr(setup.folds)
        if key not in self._data:
            while len(self._data) >= CACHED_DATA:
                del self._data[next(iter(self._data))]
            self._data[key] = load_data(task, setup.folds)
        self._data[key] = self._data.pop(key)  # the least recently used comes first
        return self._data[key]
