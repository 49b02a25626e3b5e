"""Data that every run would download or prepare anew, which the sweep keeps once it proves to be always the same.

A new file or folder is a candidate if it was whole before the run's first report, and is large or was read back. It
becomes an input of later runs once runs with other values of every searched key have written the very same bytes. So
nothing that depends on a trial's values passes to another trial. It passes to other seeds only on the same evidence.
"""

import contextlib
import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Collection, Mapping
from pathlib import Path
from urllib.parse import quote, unquote

from sweeps.programs.own_loop.mirror import remove

LARGE_BYTES = 2**20
EVERY_SEED = "every-seed"


class Downloads:
    """The folder `downloads/` of a sweep, as a run with this seed and these marks of its searched values sees it."""

    def __init__(self, folder: Path, seed: int, marks: Mapping[str, str]) -> None:
        self._folder = folder
        self._seed = seed
        self._marks = dict(marks)

    def inputs(self) -> dict[str, str]:
        """Where each kept file or folder lies, by its name in the working folder."""
        groups = (self._folder / EVERY_SEED, self._folder / f"seed-{self._seed}")
        return {unquote(kept.name): str(kept) for group in groups for kept in group.glob("[!#]*")}

    def learn(self, written: Mapping[str, str], first_report: float) -> None:
        """Note what a run has `written`, which is the place of each new entry by name, and keep what is now proven."""
        for name, place in written.items():
            with contextlib.suppress(OSError):  # at worst, the data is fetched again
                files = _files_of(Path(place))
                if self._marks and _may_be_data(files, first_report) and (group := self._group(name, place, files)):
                    self._keep(place, self._folder / group / quote(name, safe=""))

    def _group(self, name: str, place: str, files: Collection[Path]) -> str | None:
        """Add this run to those that wrote the same bytes. Returns the seeds that those runs speak for, if any."""
        content = hashlib.sha256(os.fsencode(name))
        for file in files:
            with open(file, "rb") as opened:
                content.update(os.fsencode(os.path.relpath(file, place)) + hashlib.file_digest(opened, "sha1").digest())
        seen = self._folder / "seen" / content.hexdigest()[:32]
        seen.mkdir(parents=True, exist_ok=True)
        draft = seen / uuid.uuid4().hex
        draft.write_text(json.dumps({"seed": self._seed, "marks": self._marks}))
        draft.rename(draft.with_suffix(".json"))
        runs = [json.loads(file.read_text()) for file in seen.glob("*.json")]
        if any(len({run["marks"].get(key) for run in runs}) < 2 for key in self._marks):
            return None
        return EVERY_SEED if len({run["seed"] for run in runs}) > 1 else f"seed-{self._seed}"

    def _keep(self, place: str, target: Path) -> None:
        draft = target.with_name(f"#{uuid.uuid4().hex}")  # no quoted name starts so
        draft.parent.mkdir(parents=True, exist_ok=True)
        try:
            if os.path.isdir(place):
                shutil.copytree(place, draft, symlinks=True)
            else:
                shutil.copy2(place, draft)
            draft.rename(target)
        finally:
            remove(str(draft))


def _files_of(entry: Path) -> list[Path]:
    found = sorted(entry.rglob("*")) if entry.is_dir() and not entry.is_symlink() else [entry]
    return [path for path in found if path.is_file() and not path.is_symlink()]


def _may_be_data(files: Collection[Path], first_report: float) -> bool:
    states = [file.stat() for file in files]
    if not states or any(state.st_ctime > first_report for state in states):
        return False
    was_read = any(state.st_atime_ns > state.st_ctime_ns for state in states)
    return was_read or sum(state.st_size for state in states) >= LARGE_BYTES
