"""Where things are in a sweep's folder, and reading them. results/README.md describes the format."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from sweeps.results.migrations import upgrade_manifest, upgrade_summary
from sweeps.results.records import ExperimentRecord, LevelRecord, Manifest, Summary
from sweeps.results.trial import Trial
from trainables.errors import SettingError
from trainables.storage import Location

COMPARISON_MANIFEST = "comparison.json"
SPARE_MANIFEST = "sweep.spare.json"
SPARE_VALUES = "values.json"

THREADS = 32
"""How many records are read or written at once, since each may be a request to a store."""


@dataclass(frozen=True)
class SweepFolder:
    root: Location

    def __truediv__(self, name: str) -> Location:
        return self.root / name

    def trial(self, number: int) -> Location:
        return self.root / "trials" / f"{number:04d}"

    def run(self, number: int, fold: int | None, seed: int | None = None) -> Location:
        """A fold's checkpoints; with no fold, the refit's; with a seed, a rerun's."""
        trial = self.trial(number) if seed is None else self.trial(number) / f"seed-{seed}"
        return trial / ("refit" if fold is None else f"fold-{fold}")

    @property
    def levels(self) -> Location:
        return self.root / "pruning" / "levels"

    @property
    def is_comparison(self) -> bool:
        """Whether it holds a comparison of sweeps, and so is no sweep itself."""
        return (self.root / COMPARISON_MANIFEST).exists()

    def read_manifest(self) -> Manifest | None:
        manifest = read_record(self.root / "sweep.json")
        return manifest and upgrade_manifest(manifest, self.root)

    def require_manifest(self) -> Manifest:
        if (manifest := self.read_manifest()) is None:
            if comparison := readable_record(self.root / COMPARISON_MANIFEST):
                arms = ", ".join(comparison["arms"].values())
                raise SettingError(f"{self.root} holds a comparison. Name the folder of one of its arms: {arms}.")
            inside = [name for name in self.root.names() if (self.root / name / "sweep.json").exists()]
            hint = f" These inside it are: {', '.join(inside[:10])}." if inside else ""
            raise SettingError(f"{self.root} is not a sweep's folder: it has no sweep.json.{hint}")
        return manifest

    def read_summary(self) -> Summary | None:
        summary = read_record(self.root / "summary.json")
        return summary and upgrade_summary(summary, self.root)

    def read_trial(self, number: int) -> Trial | None:
        stored = read_record(self.trial(number) / "trial.json")
        return stored and Trial.from_json(stored)

    def trial_numbers(self) -> list[int]:
        return sorted(int(name) for name in (self.root / "trials").names() if name.isdigit())

    def read_trials(self) -> list[Trial]:
        with ThreadPoolExecutor(THREADS) as threads:  # each read may be a request to a store
            return [trial for trial in threads.map(self.read_trial, self.trial_numbers()) if trial is not None]

    def experiment_names(self) -> list[str]:
        return [name for name in (self.root / "pruning").names() if name != "levels" and not name.startswith(".")]

    def read_experiment(self, name: str) -> ExperimentRecord | None:
        return read_record(self.root / "pruning" / name / "experiment.json")

    def read_level(self, key: str) -> LevelRecord | None:
        return read_record(self.levels / key / "level.json")


def open_folder(place: str) -> SweepFolder:
    """The sweep at a path or URI that the user gave."""
    root = Location(place)
    folder = SweepFolder(Location(os.path.abspath(os.path.expanduser(root.uri))) if root.local else root)
    folder.require_manifest()
    return folder


def read_record(file: Location) -> Any:
    try:
        return file.read_json()
    except ValueError as error:
        raise SettingError(
            f"{file} is damaged ({error}). Run the sweep's command again, which mends what it can. "
            "If that ends here too, restore the file or delete its folder."
        ) from None


def readable_record(file: Location) -> dict[str, Any] | None:
    """None if the file is missing, or holds no JSON object."""
    try:
        content = file.read_json()
    except (ValueError, NotADirectoryError):
        return None
    return content if isinstance(content, dict) else None
