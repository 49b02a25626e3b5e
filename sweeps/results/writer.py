"""The driver's records in memory, and writing them to the folder."""

import json
import time
from collections.abc import Callable

from sweeps.results.folder import SPARE_MANIFEST, SPARE_VALUES, SweepFolder
from sweeps.results.records import Manifest, Summary
from sweeps.results.trial import Trial
from trainables.csv_text import rows_csv

FLUSH_SECONDS = 2.0


class ResultsWriter:
    """A change of state is written at once. Curves and tables follow within seconds.

    `changed` hears the name of each record that was written: "sweep", "trials/N", "pruning/NAME" or "levels/KEY".
    It hears "stage" when the search is over, and "end" when the command is.
    """

    def __init__(self, folder: SweepFolder, manifest: Manifest, trials: list[Trial]) -> None:
        self.folder, self.manifest = folder, manifest
        self.trials = {trial.number: trial for trial in trials}
        self.changed: Callable[[str], None] = lambda name: None
        self.may_write: Callable[[], None] = lambda: None  # raises once another driver has the folder
        self.summary: Summary = {}
        self.revision = 0  # counts the records written
        self._waiting: dict[str, Callable[[], None]] = {}
        self._rows: dict[int, str] = {}
        self._table_is_stale = self._counting = True
        self._counted = self._flushed = time.monotonic()

    @property
    def seconds(self) -> float:
        """Wall time of search and confirmation, over all commands."""
        return self.manifest["seconds"] + (time.monotonic() - self._counted if self._counting else 0)

    def stop_clock(self) -> None:
        self.manifest["seconds"], self._counting = self.seconds, False

    def save_trial(self, trial: Trial, now: bool = True) -> None:
        if trial.number not in self.trials:
            self.may_write()
            (self.folder.trial(trial.number) / SPARE_VALUES).write(json.dumps(trial.values), durable=False)
        self.trials[trial.number] = trial
        self._rows.pop(trial.number, None)
        self._table_is_stale = True
        file = self.folder.trial(trial.number) / "trial.json"
        self.save(f"trials/{trial.number}", lambda: file.write_json(trial.to_json()), now)

    def save(self, name: str, write: Callable[[], None], now: bool = True) -> None:
        if now:
            self._waiting.pop(name, None)
            self.may_write()
            write()
            self.revision += 1
            self.changed(name)
        else:
            self._waiting[name] = write

    def save_manifest(self) -> None:
        self.save("sweep", self._write_manifest)
        (self.folder / SPARE_MANIFEST).write(json.dumps(self.manifest), durable=False)

    def save_summary(self) -> None:
        self.save("sweep", lambda: (self.folder / "summary.json").write_json(self.summary, indent=2))

    def _write_manifest(self) -> None:
        self.manifest["seconds"], self._counted = self.seconds, time.monotonic()
        (self.folder / "sweep.json").write_json(self.manifest, indent=2)

    def flush(self, now: bool = False) -> None:
        if not now and time.monotonic() - self._flushed < FLUSH_SECONDS:
            return
        self.may_write()
        for name, write in list(self._waiting.items()):
            self.save(name, write)
        if self._table_is_stale:
            (self.folder / "trials.csv").write(self._table(), durable=False)
            self._table_is_stale = False
        self._write_manifest()
        self._flushed = time.monotonic()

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
