"""Holding a sweep's folder under `keep.gigabytes`.

Before a run starts, room is made for the most that it and the others can write. What is freed for that can be trained
again from its seed, and is if it is ever needed.
"""

import math
import re
import shutil
import time
from collections import Counter
from collections.abc import Iterator

from sweeps.stages.context import Context
from sweeps.stages.disk_estimate import DiskEstimate
from sweeps.stages.pareto import pareto_front
from sweeps.stages.retention import clear_run, is_checkpoint, size_text
from trainables.errors import SettingError

RUN_FILE = re.compile(r"(trials/\d+/(?:seed-\d+/)?(?:fold-\d+|refit)|pruning/levels/[^/]+)/(.+)")
TIME_SHARE = 0.01
"""While the bound is far away, listing the folder takes no more than this share of the driver's time."""


class DiskBound:
    """The bound is `keep.gigabytes`, or else half of what the folder could grow to. An object store has no default."""

    def __init__(self, context: Context) -> None:
        self.context, self.estimate = context, DiskEstimate(context)
        root, gigabytes = context.folder.root, context.config.settings.keep.gigabytes
        self.given = gigabytes is not None
        self._free = shutil.disk_usage(root.uri).free + sum(root.files().values()) if root.local else math.inf
        self.limit = self._free / 2 if gigabytes is None else gigabytes * 1e9
        # What a script has written is the user's, so it only goes if they have asked for a limit.
        self._script_files = self.given and context.config.settings.own_loop
        self._growth = 1.0  # of the largest model so far, against the baseline
        self._largest_run = 0
        self._at_most = self._next_listing = 0.0

    def announce(self) -> None:
        """Show the estimate. If the runs of all slots do not fit at once, fewer slots are used."""
        pool, status, estimate = self.context.pool, self.context.status, self.estimate
        if self.context.config.settings.own_loop:
            return
        if estimate.least(1) > self.limit:
            need = f"needs at least {size_text(estimate.least(1))} of disk"
            if self.given:
                enough = f"{estimate.least(1) * 1.05 / 1e9:.3g}"
                raise SettingError(f"{self._name} is too little: this sweep {need}. Set keep.gigabytes={enough}.")
            status.note(f"This sweep {need}, and {size_text(self._free)} are free. Consider another results=.")
        slots = next((count for count in range(pool.slots, 1, -1) if estimate.least(count) <= self.limit), 1)
        if slots < pool.slots:
            status.note(f"Only {slots} of the {pool.slots} slots are used, to stay under {self._name}.")
            pool.slots = slots
        line = f"Disk: up to about {size_text(estimate.peak(slots))} for models of that size"
        if estimate.peak(slots) > self.limit:
            line += f", so checkpoints will be freed to stay under {self._name}"
        elif self.limit < math.inf:
            line += f", which fits {self._name}"
        status.lines.append(f"{line}.")

    @property
    def _name(self) -> str:
        if self.given:
            return f"keep.gigabytes={self.limit / 1e9:g}"
        return f"half of the free {size_text(self._free)} (keep.gigabytes)"

    def make_room(self, levels: int) -> None:
        """For a run that is about to start. `levels` counts the pruning levels that run with it, itself included."""
        self._at_most += self._run_peak(levels)
        if self.limit == math.inf or (self._at_most < self.limit / 2 and time.monotonic() < self._next_listing):
            return
        started, estimate = time.monotonic(), self.estimate
        files = self._list()
        runs, peak = levels or self._running_trials(), self._run_peak(levels)
        # The exports that follow must fit too, beside the weights that these runs leave.
        exports = estimate.pruned + estimate.best * (not self._has_exported()) if levels else estimate.best
        left = runs * (estimate.level if levels else estimate.trial).weights
        reserve = max(runs * peak, self._growth * (left + exports))
        self._at_most = self._used(files, runs * peak) + reserve
        self._next_listing = time.monotonic() + (time.monotonic() - started) / TIME_SHARE
        if self._at_most > self.limit:
            self.context.writer.wait()  # a checkpoint may only go once its trial's record is written
            files = self._list()
            freed = self._delete(files, self._used(files, runs * peak) + reserve - self.limit)
            if self.given and (used := sum(files.values()) - freed) > self.limit:
                raise SettingError(
                    f"The sweep holds {size_text(used)} that it cannot do without, which is over {self._name}. "
                    "Raise it, and the same command carries on."
                )

    def finish(self) -> None:
        if self.limit < math.inf:
            self.context.writer.wait()
            files = self._list()
            used = sum(files.values())
            if (used := used - self._delete(files, used - self.limit)) > self.limit:
                self.context.status.note(f"The sweep holds {size_text(used)}, which is over {self._name}.")

    def _has_exported(self) -> bool:
        return "best" in self.context.writer.summary

    def _run_peak(self, levels: int) -> float:
        return max(self._growth * (self.estimate.level if levels else self.estimate.trial).peak, self._largest_run)

    def _running_trials(self) -> int:
        """After the search, any slot may hold a confirmation run."""
        running = sum(trial.state == "running" for trial in self.context.writer.trials.values())
        return running or self.context.pool.slots

    def _list(self) -> dict[str, int]:
        """The folder's files. Their sizes show whether the search has found larger models than the baseline."""
        files, runs = self.context.folder.root.files(), Counter[str]()
        for run, name, size in _run_files(files):
            runs[run] += size
            expected = (self.estimate.trial if run.startswith("trials") else self.estimate.level).weights
            if name.startswith("best-") and expected:
                self._growth = max(self._growth, size / expected)
        self._largest_run = max([self._largest_run, *runs.values()])
        return files

    def _used(self, files: dict[str, int], reserved: float) -> float:
        """Without the files of the runs under way, since their peak is `reserved` already."""
        trials = self.context.writer.trials.values()
        running = {self._fold(one.number, len(one.runs) - 1) for one in trials if one.state == "running"}
        under_way = 0
        for run, _, size in _run_files(files):
            is_fold = "/fold-" in run and "/seed-" not in run  # a paused trial's has no result either
            if run in running or not (is_fold or f"{run}/result.json" in files):
                under_way += size
        return sum(files.values()) - min(under_way, reserved)

    def _fold(self, number: int, fold: int) -> str:
        return f"trials/{self.context.folder.trial(number).name}/fold-{fold}"

    def _delete(self, files: dict[str, int], excess: float) -> int:
        """Free this many bytes, if so many can be spared. Returns how many were freed."""
        sizes, freed = Counter[str](), 0
        for run, name, size in _run_files(files):
            if is_checkpoint(name) or (self._script_files and name.startswith("files/")):
                sizes[run] += size
        for run in self._spare_runs() if excess > 0 else ():
            if sizes[run] and freed < excess:
                clear_run(self.context.folder / run, self._script_files)
                freed += sizes[run]
        if freed:
            self.context.status.note(f"Checkpoints were freed to stay under {self._name}.")
        return freed

    def _spare_runs(self) -> Iterator[str]:
        """The least useful first: stopped trials, then complete ones, and then levels."""
        context, kept = self.context, self._needed_trials()
        idle = [one for one in context.writer.trials.values() if one.state != "running" and one.number not in kept]
        idle.sort(key=context.standing, reverse=True)
        idle.sort(key=lambda trial: math.inf if trial.state == "complete" else trial.epochs)
        for trial in idle:
            yield from (self._fold(trial.number, fold) for fold in range(len(trial.runs)))
        needed = {level.key for levels in context.needed_levels for level in levels()}
        yield from (f"pruning/levels/{key}" for key in context.folder.levels.names() if key not in needed)

    def _needed_trials(self) -> set[int | None]:
        """Those that may still be exported or deployed, and the baseline, which is scored beside the winner."""
        context, settings = self.context, self.context.config.settings
        if self._has_exported() and not settings.deploy.on:
            return set()
        count = max(1, settings.finalists, settings.deploy.leaders if settings.deploy.on else 0)
        needed = {trial.number for trial in (*context.ranking()[:count], context.baseline()) if trial}
        if len(settings.objective) > 1:
            needed |= set(pareto_front(context)[: None if settings.deploy.on else 1])
        return {*needed, settings.deploy.trial}


def _run_files(files: dict[str, int]) -> Iterator[tuple[str, str, int]]:
    """The run's folder, the name within it and the size, for each file that belongs to a run."""
    for path, size in files.items():
        if found := RUN_FILE.fullmatch(path):
            yield found[1], found[2], size
