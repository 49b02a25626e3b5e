"""An arm's jobs outside its search: the look at its rows, its runs on fresh seeds, and saving its winner.

They are recorded in `reruns/ARM/`, in the format of a sweep, so the arm's own folder is only ever read.
"""

import contextlib
import copy
from collections.abc import Iterator, Sequence

from sweeps.cluster.opening import OpenPool
from sweeps.comparing.searches import Search, Values
from sweeps.config.checked import Config
from sweeps.errors import SweepError
from sweeps.identity import digest
from sweeps.identity.inputs import Fingerprints
from sweeps.protocol import Event, Outcome, Yardstick
from sweeps.results.folder import SweepFolder, readable_record
from sweeps.results.manifest import new_manifest
from sweeps.results.records import Rerun
from sweeps.results.repair import repair
from sweeps.results.standings import Standings
from sweeps.results.trial import Run, Trial
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.disk import DiskBound
from sweeps.scheduling.disk_estimate import DiskEstimate
from sweeps.scheduling.dispatch import Dispatcher
from sweeps.scheduling.reruns import Reruns
from sweeps.scheduling.runs import Runs
from sweeps.scheduling.stage import Pool, Supervisor, raise_if_fatal
from sweeps.scheduling.status import Status
from sweeps.signals import signals_interrupt
from sweeps.stages.export import WinnerExport, refuse_missed_checks
from sweeps.terminal import showing

Results = dict[int, Rerun | None]
"""A configuration's reruns by seed. None is for one that broke. A seed that was lost, or has no score, is left out."""

FIRST_GUEST = 100_000
"""The numbers of configurations that the arm's search did not complete start here."""


def observe_yardstick(
    config: Config, folder: SweepFolder, files: Fingerprints, open_pool: OpenPool
) -> Yardstick | None:
    """See how an arm is scored. None if the sweep does not hold its rows."""
    writer = ResultsWriter(folder, new_manifest(config, folder.root.name, files), [])
    if not (folder / "sweep.json").exists():  # by this file, a node knows that it sees the folder
        (folder / "sweep.json").write_json(writer.manifest, indent=2)
    status = Status()
    with _pool(config, writer, status, open_pool) as pool:
        dispatcher = Dispatcher(config, writer, pool, status)
        if (job := config.program.yardstick_job(dispatcher.setup(config.recipe(config.baseline)))) is None:
            return None
        status.begin(f"looking at the rows of {config.arm}")
        return dispatcher.run_on_baseline(job)


def rerun(
    search: Search,
    points: Sequence[Values],
    seeds: Sequence[int],
    folder: SweepFolder,
    keeps_validation: bool,
    open_pool: OpenPool,
) -> tuple[list[Results], list[str]]:
    """Train these configurations of an arm on the seeds that they lack. Returns their results, and any notes."""
    status = Status()
    with search.arm.loaded() as config:
        writer = _open_records(search, folder, keeps_validation)
        trials = [_trial_of(values, search, writer) for values in points]
        try:
            with _pool(config, writer, status, open_pool) as pool:
                runs = _runs(config, writer, status, Dispatcher(config, writer, pool, status))
                reruns = Reruns(config, writer, status, runs, on_new_rows=True, keeps_validation=keeps_validation)
                if search.can_train:
                    status.begin(f"training the arm {config.arm} on {len(seeds)} fresh seeds", 0)
                    for trial in trials:
                        if trial.state not in ("complete", "failed"):
                            _train_as_in_the_search(trial, config.settings.folds.count, runs, writer, pool)
                    reruns.train(pool, [trial for trial in trials if trial.state == "complete"], seeds)
        finally:
            writer.wait()
    return [_results(reruns, trial, seeds) for trial in trials], status.notes


def export_winner(
    search: Search, values: Values, folder: SweepFolder, keeps_validation: bool, open_pool: OpenPool
) -> None:
    """Save the model of a configuration that has been rerun. It trains as in the search, whose files stay untouched."""
    status = Status()
    with search.arm.loaded() as config:
        writer = _open_records(search, folder, keeps_validation)
        trial = _trial_of(values, search, writer)
        try:
            with _pool(config, writer, status, open_pool) as pool:
                dispatcher = Dispatcher(config, writer, pool, status)
                runs = _runs(config, writer, status, dispatcher)
                record = WinnerExport(config, writer, status, dispatcher, runs).export(trial)
            for fold in range(len(trial.runs)):
                writer.after_trial(trial.number, folder.run(trial.number, fold).delete)
        finally:
            writer.wait()
        refuse_missed_checks(f"reruns/{search.arm.name}/best", record)


def _runs(config: Config, writer: ResultsWriter, status: Status, dispatcher: Dispatcher) -> Runs:
    standings = Standings(writer.trials, config.settings.objective)
    estimate = DiskEstimate(config, writer.manifest.get("facts"), [], [])
    return Runs(config, writer, dispatcher, DiskBound(config, writer, status, standings, estimate))


@contextlib.contextmanager
def _pool(config: Config, writer: ResultsWriter, status: Status, open_pool: OpenPool) -> Iterator[Pool]:
    with signals_interrupt() as check_signals, showing(lambda: config, writer, status) as refresh:

        def tick() -> None:
            check_signals()
            refresh()

        with open_pool(config, writer.folder, Supervisor(tick, status.note, 0)) as pool, contextlib.closing(pool):
            yield pool


def _open_records(search: Search, folder: SweepFolder, keeps_validation: bool) -> ResultsWriter:
    """Open an arm's earlier reruns, unless they are of another sweep, or of this one before a change."""
    manifest = copy.deepcopy(search.manifest)
    manifest["id"] = digest([manifest["id"], manifest["changes"], keeps_validation], 32)
    if (readable_record(folder / "sweep.json") or {}).get("id") != manifest["id"]:
        (folder / "trials").delete()
        (folder / "best").delete()
    (folder / "sweep.json").write_json(manifest, indent=2)
    repair(folder)
    return ResultsWriter(folder, manifest, folder.read_trials())


def _trial_of(values: Values, search: Search, writer: ResultsWriter) -> Trial:
    """The record of a configuration's reruns. It begins as a copy of the search's trial, if that is complete."""
    if known := next((trial for trial in writer.trials.values() if trial.values == values), None):
        return known
    trial = copy.deepcopy(search.trial_with(values)) or Trial(max([FIRST_GUEST - 1, *writer.trials]) + 1, values)
    writer.save_trial(trial)
    return trial


def _train_as_in_the_search(trial: Trial, folds: int, runs: Runs, writer: ResultsWriter, pool: Pool) -> None:
    """Train a configuration on the search's seed and rows, which shows for how long its reruns are to train."""
    ended = [_run_fold(trial, fold, runs, pool) for fold in range(folds)]
    trial.runs = ended
    trial.state = "complete" if all(run.complete for run in ended) else "failed"
    writer.save_trial(trial)
    for fold in range(folds):
        writer.after_trial(trial.number, writer.folder.run(trial.number, fold).delete)


def _run_fold(trial: Trial, fold: int, runs: Runs, pool: Pool) -> Run:
    run = Run()
    outcomes: list[Outcome] = []

    def on_event(event: Event) -> None:
        if event.kind == "reports":
            run.extend(event.content)
        elif event.kind == "end":
            outcomes.append(event.content)

    pool.run(runs.job("a configuration that the search missed", trial, fold), on_event)
    raise_if_fatal(outcomes[0])
    if (failure := outcomes[0].failure) and failure.kind in ("lost", "killed"):  # that says nothing about the values
        raise SweepError(f"A run was lost: {failure.message} The same command tries it again.")
    run.result = outcomes[0].result
    return run


def _results(reruns: Reruns, trial: Trial, seeds: Sequence[int]) -> Results:
    if trial.state == "failed":
        return dict.fromkeys(seeds)
    scored = [seed for seed in seeds if reruns.is_finished(trial, seed) and not reruns.has_no_score(trial, seed)]
    return dict(zip(scored, reruns.results(trial, scored), strict=True))
