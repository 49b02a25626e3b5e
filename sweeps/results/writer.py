"""The driver's records in memory, and writing them to the folder."""

import functools
import json
import time
from collections.abc import Callable
from concurrent import futures

from sweeps.results.folder import SPARE_MANIFEST, SPARE_VALUES, THREADS, SweepFolder
from sweeps.results.records import Manifest, Summary
from sweeps.results.trial import Trial
from trainables.csv_text import rows_csv

FLUSH_SECONDS = 2.0
CURVES_PER_FLUSH = 24
"""Those that have waited longest go first. More would keep changes of state waiting for a thread."""
WAIT_SECONDS_PER_REPORT = 0.01
"""A record is rewritten whole, so a longer one waits longer. Its cost per second of training then stays the same."""


class ResultsWriter:
    """A change of state is written at once. Curves and tables follow within seconds.

    `changed` hears, on any thread, each written record's name: "sweep", "trials/N", "pruning/NAME" or "levels/KEY".
    It hears "stage" when the search is over, and "end" when the command is.
    """

    def __init__(self, folder: SweepFolder, manifest: Manifest, trials: list[Trial]) -> None:
        self.folder = folder
        self.manifest = manifest
        self.trials = {trial.number: trial for trial in trials}
        self.changed: Callable[[str], None] = lambda name: None
        self.may_write: Callable[[], None] = lambda: None  # raises once another driver has the folder
        self.summary: Summary = {}
        self.revision = 0  # counts the records written
        self._background = Background()
        self._curves: dict[str, tuple[float, Callable[[], None]]] = {}  # when each is due, and its write
        self._rows: dict[int, str] = {}
        self._table_is_stale = self._counting = True
        self._counted = self._flushed = time.monotonic()

    @property
    def seconds(self) -> float:
        """Wall time of search and confirmation, over all commands."""
        return self.manifest["seconds"] + (time.monotonic() - self._counted if self._counting else 0)

    def stop_clock(self) -> None:
        self.manifest["seconds"] = self.seconds
        self._counting = False

    def save_trial(self, trial: Trial, now: bool = True) -> None:
        """Write the record in the background: at once, or else with the next curves.

        A kill may come before the write. No result is lost by that, since a run keeps its own in its folder.
        """
        name = f"trials/{trial.number}"
        folder = self.folder.trial(trial.number)
        record = trial.to_json()
        is_new = trial.number not in self.trials
        self.trials[trial.number] = trial
        self._rows.pop(trial.number, None)
        self._table_is_stale = True

        def write() -> None:
            if is_new:
                (folder / SPARE_VALUES).write(json.dumps(record["values"]), durable=False)
            (folder / "trial.json").write_json(record)

        if not now and not is_new:
            self.save_curve(name, write, sum(len(run.history) for run in trial.runs))
            return
        # So a trial only ends once its values are stored, and only resumes once a deletion of its checkpoint is over.
        self._background.wait(name)
        self.may_write()
        self._curves.pop(name, None)
        self._background.submit(name, lambda: self._write(name, write))

    def after_trial(self, number: int, action: Callable[[], None]) -> None:
        """Run this in the background, once the trial's record is written. Deleting a run's files must wait for that."""
        name = f"trials/{number}"
        self._background.submit(name, lambda: self._write(None, action))

    def save_curve(self, name: str, write: Callable[[], None], reports: int) -> None:
        """Write a record that has only gained reports, later."""
        due = self._curves[name][0] if name in self._curves else time.monotonic() + reports * WAIT_SECONDS_PER_REPORT
        self._curves[name] = due, write

    def save(self, name: str, write: Callable[[], None]) -> None:
        """Write now, after all that is under way in the background."""
        self._curves.pop(name, None)
        self.wait()
        self._write(name, write)

    def wait(self) -> None:
        self._background.wait()

    def _write(self, name: str | None, write: Callable[[], None]) -> None:
        self.may_write()
        write()
        if name:
            self.revision += 1
            self.changed(name)

    def save_manifest(self) -> None:
        text = self._manifest_text()
        self.save("sweep", lambda: (self.folder / "sweep.json").write(text))
        (self.folder / SPARE_MANIFEST).write(text, durable=False)

    def save_summary(self) -> None:
        self.save("sweep", lambda: (self.folder / "summary.json").write_json(self.summary, indent=2))

    def _manifest_text(self) -> str:
        self.manifest["seconds"] = self.seconds
        self._counted = time.monotonic()
        return json.dumps(self.manifest, indent=2, ensure_ascii=False)

    def flush(self, now: bool = False) -> None:
        """Call this often. With `now`, everything is in the folder when it returns."""
        self._background.check()
        if not now and time.monotonic() - self._flushed < FLUSH_SECONDS:
            return
        self._flushed = time.monotonic()
        self.may_write()
        due = [name for name, (when, _) in self._curves.items() if now or when <= self._flushed]
        for name in due if now else due[:CURVES_PER_FLUSH]:
            self._background.submit(name, functools.partial(self._write, name, self._curves.pop(name)[1]))
        if now:
            self.wait()  # the manifest must not say that the sweep is over before its trials do
        table = self._table() if self._table_is_stale else None
        manifest = self._manifest_text()
        self._table_is_stale = False

        def write() -> None:
            if table:
                (self.folder / "trials.csv").write(table, durable=False)
            (self.folder / "sweep.json").write(manifest)

        self._background.wait("sweep")
        self._background.submit("sweep", lambda: self._write(None, write))
        if now:
            self.wait()

    def _table(self) -> str:
        others = [objective["metric"] for objective in self.manifest["objective"][1:]]
        searched = list(self.manifest["search"])
        spread = ["score_std"] if self.manifest["folds"] > 1 else []
        for number, trial in self.trials.items():
            if number not in self._rows:
                metrics = trial.metrics() if others else {}
                epochs = round(trial.epochs, 6)
                row = [
                    number,
                    trial.state,
                    trial.score,
                    int(epochs) if epochs % 1 == 0 else epochs,
                    round(trial.seconds, 3),
                ]
                row += map(trial.values.get, searched)
                row += [trial.spread] if spread else []
                row += map(metrics.get, others)
                self._rows[number] = rows_csv([*row, trial.reason], [])
        header = rows_csv(["trial", "state", "score", "epochs", "seconds", *searched, *spread, *others, "reason"], [])
        return header + "".join(self._rows[number] for number in sorted(self.trials))


class Background:
    """Actions under one name run in order, and none runs after one that failed. Different names run side by side."""

    def __init__(self) -> None:
        self._threads = futures.ThreadPoolExecutor(THREADS, thread_name_prefix="results")
        self._last: dict[str, futures.Future[None]] = {}

    def submit(self, name: str, action: Callable[[], None]) -> None:
        before = self._last.get(name)

        def run() -> None:
            if before:
                before.result()  # it was submitted earlier, so it already has a thread
            action()

        self._last[name] = self._threads.submit(run)

    def wait(self, name: str | None = None) -> None:
        """Wait for the actions under this name, or for all. Raises what one of them raised."""
        if name is None:
            futures.wait(self._last.values())
            self.check()
        elif name in self._last and self._last[name].exception():
            self.wait()

    def check(self) -> None:
        """Raise what an action has raised. The others end first, so that none outlives the driver's lock."""
        for name, future in list(self._last.items()):
            if not future.done():
                continue
            if error := future.exception():
                futures.wait(self._last.values())
                self._last.clear()
                raise error
            del self._last[name]
