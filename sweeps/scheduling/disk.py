"""Holding a sweep's folder under `keep.gigabytes`, and deleting the checkpoints past `keep.best` and `keep.stopped`.

Before a run starts, room is made for the most that it and the others can write.
`results/retention.py` says what can go.
"""

import functools
import math
import shutil
import time
from collections import Counter
from collections.abc import Iterator, Sequence

from sweeps.config.checked import Config
from sweeps.results.retention import (
    NO_LEVELS,
    RUN_FILE,
    LevelUse,
    Policy,
    clear_run,
    fold_path,
    is_checkpoint,
    plan_retention,
    size_text,
)
from sweeps.results.standings import Standings
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.disk_estimate import DiskEstimate, RunSize
from sweeps.scheduling.status import Status
from trainables.errors import SettingError

TIME_SHARE = 0.01
"""While the bound is far away, listing the folder takes no more than this share of the driver's time."""


class DiskBound:
    """The bound is `keep.gigabytes`, or else half of what the folder could grow to. An object store has no default."""

    def __init__(
        self, config: Config, writer: ResultsWriter, status: Status, standings: Standings, estimate: DiskEstimate
    ) -> None:
        self._config = config
        self._writer = writer
        self._status = status
        self._standings = standings
        self._estimate = estimate
        root = writer.folder.root
        gigabytes = config.settings.keep.gigabytes
        self._is_given = gigabytes is not None
        self._free = shutil.disk_usage(root.uri).free + sum(root.files().values()) if root.local else math.inf
        self._limit = self._free / 2 if gigabytes is None else gigabytes * 1e9
        self._slots = 1
        self._growth = 1.0  # of the largest model so far, against the baseline
        self._largest_run = 0
        self._at_most = 0.0
        self._next_listing = 0.0
        self._cleared: set[str] = set()

    @property
    def _name(self) -> str:
        if self._is_given:
            return f"keep.gigabytes={self._limit / 1e9:g}"
        return f"half of the free {size_text(self._free)} (keep.gigabytes)"

    def fit_slots(self, slots: int) -> int:
        """Show the estimate, and return how many of these slots can run at once within the bound."""
        estimate = self._estimate
        self._slots = slots
        if not estimate.is_known:
            return slots
        self._refuse_too_little(estimate.minimum_bytes(1))
        self._slots = next((count for count in range(slots, 1, -1) if estimate.minimum_bytes(count) <= self._limit), 1)
        if self._slots < slots:
            self._status.note(f"Only {self._slots} of the {slots} slots are used, to stay under {self._name}.")
        peak = estimate.peak_bytes(self._slots)
        line = f"Disk: up to about {size_text(peak)} for models of that size"
        if peak > self._limit:
            line += f", so checkpoints will be freed to stay under {self._name}"
        elif self._limit < math.inf:
            line += f", which fits {self._name}"
        self._status.say(f"{line}.")
        return self._slots

    def _refuse_too_little(self, minimum: float) -> None:
        need = f"needs at least {size_text(minimum)} of disk"
        if self._is_given and minimum > self._limit:
            enough = f"Set keep.gigabytes={minimum * 1.05 / 1e9:.3g}."
            raise SettingError(f"{self._name} is too little: this sweep {need}.", "keep.gigabytes", enough)
        if minimum > self._free:
            problem = f"This sweep {need}, and {size_text(self._free)} are free."
            raise SettingError(problem, "results", "Free some, or choose another results=.")
        if minimum > self._limit:
            self._status.note(f"This sweep {need}, and {size_text(self._free)} are free. Consider another results=.")

    def delete_surplus(self, hopeless: Sequence[int] = (), use: LevelUse = NO_LEVELS) -> None:
        """Delete the checkpoints past `keep.best` and `keep.stopped`. `hopeless` lists halted trials, worst first."""
        # What a script has saved is the user's, so it only goes if they have asked for a limit.
        with_user_files = bool(self._config.settings.keep.model_fields_set & {"best", "stopped"})
        for run in plan_retention(self._standings, self._policy(), hopeless, use=use).surplus:
            if run in self._cleared:
                continue
            clear = functools.partial(clear_run, self._writer.folder / run, with_user_files)
            if run.startswith("trials/"):
                self._writer.after_trial(int(run.split("/")[1]), clear)
            else:
                clear()
            self._cleared.add(run)

    def expect_checkpoints(self, runs: Sequence[str]) -> None:
        """These runs train again, so what they write may become surplus anew."""
        self._cleared.difference_update(runs)

    def make_room_for_run(self) -> None:
        """Call this before a run of a trial starts."""
        # After the search, any slot may hold a confirmation run.
        running = sum(trial.state == "running" for trial in self._writer.trials.values()) or self._slots
        self._make_room(self._estimate.trial, running, self._estimate.best, NO_LEVELS)

    def make_room_for_level(self, running: int, use: LevelUse) -> None:
        """Call this before a level starts. `running` counts the levels that train with it, itself included."""
        estimate = self._estimate
        exports = estimate.pruned + (0 if self._is_exported else estimate.best)
        self._make_room(estimate.level, running, exports, use)

    def finish(self) -> None:
        """Bring the folder under the bound at the end of the command, if that can be done."""
        if self._limit == math.inf:
            return
        self._writer.wait()
        files = self._list()
        used = sum(files.values())
        used -= self._free_up(files, used - self._limit, NO_LEVELS)
        if used > self._limit:
            self._status.note(f"The sweep holds {size_text(used)}, which is over {self._name}.")

    @property
    def _is_exported(self) -> bool:
        return "best" in self._writer.summary

    def _policy(self) -> Policy:
        return Policy.of(self._config, self._is_exported)

    def _make_room(self, size: RunSize, runs: int, exports: float, use: LevelUse) -> None:
        """Free what it takes for so many `runs` of this size, and then for the `exports` beside their weights."""
        self._at_most += self._peak(size)
        is_far = self._at_most < self._limit / 2 and time.monotonic() < self._next_listing
        if self._limit == math.inf or is_far:
            return
        started = time.monotonic()
        files = self._list()
        peaks = runs * self._peak(size)
        reserve = max(peaks, self._growth * (runs * size.weights + exports))
        self._at_most = self._used(files, peaks) + reserve
        self._next_listing = time.monotonic() + (time.monotonic() - started) / TIME_SHARE
        if self._at_most <= self._limit:
            return
        self._writer.wait()  # a checkpoint may only go once its trial's record is written
        files = self._list()
        freed = self._free_up(files, self._used(files, peaks) + reserve - self._limit, use)
        if self._is_given and (used := sum(files.values()) - freed) > self._limit:
            problem = f"The sweep holds {size_text(used)} that it cannot do without, which is over {self._name}."
            raise SettingError(problem, "keep.gigabytes", "Raise it, and the same command carries on.")

    def _peak(self, size: RunSize) -> float:
        return max(self._growth * size.peak, self._largest_run)

    def _list(self) -> dict[str, int]:
        """The folder's files. Their sizes show whether the search has found larger models than the baseline."""
        files = self._writer.folder.root.files()
        runs = Counter[str]()
        for run, name, size in _run_files(files):
            runs[run] += size
            expected = (self._estimate.trial if run.startswith("trials") else self._estimate.level).weights
            if name.startswith("best-") and expected:
                self._growth = max(self._growth, size / expected)
        self._largest_run = max([self._largest_run, *runs.values()])
        return files

    def _used(self, files: dict[str, int], reserved: float) -> float:
        """The folder's size without the files of the runs under way, whose peak is `reserved` already."""
        trials = self._writer.trials.values()
        running = {fold_path(one.number, len(one.runs) - 1) for one in trials if one.state == "running"}
        under_way = 0
        for run, _, size in _run_files(files):
            is_fold = "/fold-" in run and "/seed-" not in run  # a paused trial's has no result either
            if run in running or not (is_fold or f"{run}/result.json" in files):
                under_way += size
        return sum(files.values()) - min(under_way, reserved)

    def _free_up(self, files: dict[str, int], excess: float, use: LevelUse) -> int:
        """Free this many bytes, if so many can be spared. Returns how many were freed."""
        if excess <= 0:
            return 0
        folder = self._writer.folder
        # What a script has saved is the user's, so it only goes if they have asked for a limit.
        with_user_files = self._is_given
        sizes = Counter[str]()
        for run, name, size in _run_files(files):
            if is_checkpoint(name) or (with_user_files and name.startswith("files/")):
                sizes[run] += size
        freed = 0
        for run in plan_retention(self._standings, self._policy(), levels=folder.levels.names(), use=use).spare:
            if sizes[run] and freed < excess:
                clear_run(folder / run, with_user_files)
                freed += sizes[run]
        if freed:
            self._status.note(f"Checkpoints were freed to stay under {self._name}.")
        return freed


def _run_files(files: dict[str, int]) -> Iterator[tuple[str, str, int]]:
    """The run's folder, the name within it and the size, for each file that belongs to a run."""
    for path, size in files.items():
        if found := RUN_FILE.fullmatch(path):
            yield found["run"], found["name"], size
