"""Running the job of a script or a function: one run, from its start or from where it was paused."""

import contextlib
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sweeps.config import keys
from sweeps.config.code import file_marks
from sweeps.programs.failures import Edited
from sweeps.programs.own_loop.curve import Curve, read_reports
from sweeps.programs.own_loop.listener import Listener
from sweeps.programs.own_loop.program import TRIAL_FOLDER, OwnLoopJob
from sweeps.programs.own_loop.scrubbing import scrub
from trainables.own_loop import FOLDER_VARIABLE, RESUMABLE_VARIABLE
from trainables.storage import Location
from trainables.training.ranks import Ranks
from trainables.training.spec import Callbacks


class OwnLoopRunner(ABC):
    """Keeps a run's folder and its reports. A subclass starts the code."""

    def __init__(self, ranks: Ranks, host: str) -> None:
        self.ranks = ranks
        self.host = host
        self._checked: dict[Path, int] = {}  # each source file's time of change, when it was last compared

    @abstractmethod
    def start(self, job: OwnLoopJob, files: Path, listener: Listener, callbacks: Callbacks) -> None:
        """Run the code with `files` as its trial folder, until it ends or is halted."""

    def run(self, job: OwnLoopJob, callbacks: Callbacks) -> Any:
        ranks = self.ranks
        with _on_disk(Location(job.folder), ranks) as folder, tempfile.TemporaryDirectory() as unheard:
            if ranks.leads and not job.resumable and not read_reports(folder)[1]:
                shutil.rmtree(folder, ignore_errors=True)
            if ranks.leads:
                (folder / "files").mkdir(parents=True, exist_ok=True)
            curve = Curve(folder if ranks.leads else Path(unheard), job.setup.objective, callbacks)
            if ranks.agree(ranks.leads and curve.send() and not curve.has_ended):
                log = folder / ("output.log" if ranks.leads else f"output-rank-{ranks.rank}.log")
                listener = Listener(curve, job.metrics, log)
                (folder / "files").mkdir(parents=True, exist_ok=True)
                try:
                    self.start(job, folder / "files", listener, callbacks)
                finally:
                    if ranks.leads:
                        scrub(folder / "files")
                if ranks.leads and not (curve.reports or curve.halted):
                    raise listener.unreported()
            return curve.result() if ranks.leads else None

    def refuse_edits(self, job: OwnLoopJob, source_files: Callable[[], dict[str, Path]]) -> None:
        """Raise unless the code is still what the command began with."""
        with contextlib.suppress(SyntaxError, FileNotFoundError):
            if self._checked and all(file.stat().st_ctime_ns == then for file, then in self._checked.items()):
                return
            files = source_files()
            times = {file: file.stat().st_ctime_ns for file in files.values()}
            if file_marks(files) == job.setup.code_marks:
                self._checked = times
                return
        raise Edited("The training code was edited during the sweep, and a slot has just read the new version.")


def run_arguments(job: OwnLoopJob, files: Path) -> dict[str, Any]:
    """The trial's `args`, with its folder and its seed filled in."""

    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: filled(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        return value.replace(TRIAL_FOLDER, str(files)) if isinstance(value, str) else value

    args = filled(job.setup.program["args"])
    if name := job.setup.program["seed_arg"]:
        keys.put(args, name, job.seed)
    return args


def run_variables(job: OwnLoopJob, files: Path) -> dict[str, str]:
    """The environment variables that `trainables.trial_folder` and `attach` read."""
    return {FOLDER_VARIABLE: str(files), RESUMABLE_VARIABLE: "1" if job.resumable else ""}


@contextlib.contextmanager
def _on_disk(folder: Location, ranks: Ranks) -> Iterator[Path]:
    """A script needs a real folder. With results in an object store, a copy is fetched, and sent back at the end."""
    if folder.local:
        yield Path(folder.uri)
        return
    with tempfile.TemporaryDirectory(prefix="sweep") as scratch:
        local = Location(scratch)
        folder.copy_to(local)
        yield Path(scratch)
        if ranks.leads:
            for name in folder.files().keys() - local.files().keys():
                (folder / name).delete()
            local.copy_to(folder)
