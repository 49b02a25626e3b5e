"""A trial's runs: the jobs that train them, and training again what a later stage finds gone."""

import itertools
import statistics
from collections.abc import Sequence

from sweeps.config.checked import Config
from sweeps.config.program import RunPlan
from sweeps.errors import SweepError
from sweeps.protocol import Job, RefitPlan, RerunPlan
from sweeps.results.trial import Run, Trial
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.disk import DiskBound
from sweeps.scheduling.dispatch import Dispatcher
from trainables.storage import Location


class Runs:
    """`can_pause` says whether a halted run goes on exactly as it would have. If not, it only ever starts afresh."""

    def __init__(self, config: Config, writer: ResultsWriter, dispatcher: Dispatcher, disk: DiskBound) -> None:
        self._config = config
        self._writer = writer
        self._dispatcher = dispatcher
        self._disk = disk

    @property
    def can_pause(self) -> bool:
        resumes_exactly = self._writer.manifest.get("facts", {}).get("resumes_exactly", True)
        return self._config.program.can_pause(self._config.settings) and resumes_exactly

    def job(
        self,
        label: str,
        trial: Trial,
        fold: int | None,
        seed: int | None = None,
        pauses: tuple[int, ...] = (),
        deadline: float | None = None,
        rerun: RerunPlan | None = None,
    ) -> Job:
        """The job for one fold of a trial; with no fold, for its refit; with a seed, for a rerun."""
        self._disk.make_room_for_run()
        config = self._config
        plan = RunPlan(
            label=label,
            sweep=self._writer.folder.root,
            folder=self._writer.folder.run(trial.number, fold, seed),
            fold=fold,
            seed=config.settings.seed if seed is None else seed,
            resumes=self.can_pause,
            refit=refit_plan(trial.runs) if fold is None else None,
            rerun=rerun,
            pauses=pauses,
            deadline=deadline,
            facts=self._writer.manifest.get("facts", {}),
            score=config.settings.objective[0].score or self._writer.manifest["unset_score"],
        )
        job = config.program.train_job(self._dispatcher.setup(config.recipe(trial.values)), config.settings, plan)
        if seed is None and (command := config.program.command_line(job)) != trial.command:
            trial.command = command
            self._writer.save_trial(trial)
        return job

    def output(self, trial: Trial, fold: int) -> Location:
        """What a fold has left for the export. If that is gone or damaged, the fold trains again.

        Its score is then taken anew, since it must belong to what is handed out.
        """
        program = self._config.program
        folder = self._writer.folder.run(trial.number, fold)
        run = trial.runs[fold]
        assert run.result is not None
        if output := program.output(folder, run.result["weights"]):
            return output
        result = self._dispatcher.run(self.job(f"trial {trial.number}", trial, fold))
        output = program.output(folder, result["weights"])
        if result["state"] != "complete" or output is None:
            raise SweepError(f"Trial {trial.number} did not complete when it was trained again: {result['reason']}.")
        run.result = result
        self._writer.save_trial(trial)
        return output

    def on_all_rows(self, trial: Trial) -> Location:
        """Train the trial on its training and validation rows together. Returns the weights."""
        result = self._dispatcher.run(self.job("the refit on all rows", trial, None))
        if result["state"] != "complete":
            raise SweepError(f"The refit of trial {trial.number} on all rows diverged: {result['reason']}.")
        return self._writer.folder.run(trial.number, None) / result["weights"]

    def discard_refit(self, trial: Trial) -> None:
        self._writer.folder.run(trial.number, None).delete()


def refit_plan(runs: Sequence[Run]) -> RefitPlan:
    """As long as these runs took to reach their best, on average, with the plateau cuts of the one nearest to that."""
    lengths = [run.result["best_epoch"] or 0.0 for run in runs if run.result]
    epochs = statistics.fmean(lengths)
    nearest = min(range(len(lengths)), key=lambda index: abs(lengths[index] - epochs))
    # A report gives the rate of the updates before it.
    pairs = itertools.pairwise(runs[nearest].history)
    rates = tuple(
        (before["epoch"], after["metrics"]["train/lr"])
        for before, after in pairs
        if before["warm"] and "train/lr" in after["metrics"]
    )
    return RefitPlan(epochs, rates)
