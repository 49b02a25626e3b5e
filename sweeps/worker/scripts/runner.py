"""Running the job of a script or a function: one run, from its start or from where it was paused."""

import contextlib
import functools
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeps.config import keys
from sweeps.config.code import file_marks
from sweeps.config.script_options import Option, command_words, read_options
from sweeps.config.scripts import TRIAL_FOLDER, import_function, program_files
from sweeps.protocol import Job
from sweeps.worker.failures import Edited
from sweeps.worker.scripts.curve import Curve, read_reports
from sweeps.worker.scripts.function import FunctionCaller
from sweeps.worker.scripts.launch import script_environment
from sweeps.worker.scripts.listener import Listener
from sweeps.worker.scripts.process import ScriptProcess
from sweeps.worker.scripts.script import ScriptRun
from trainables.own_loop import FOLDER_VARIABLE, RESUMABLE_VARIABLE
from trainables.seeds import seed_all
from trainables.settings import Objective
from trainables.storage import Location
from trainables.training.ranks import Ranks
from trainables.training.spec import Callbacks


class ScriptRunner:
    """`host` is the address at which the slot's other workers reach this one."""

    def __init__(self, ranks: Ranks, host: str) -> None:
        self.ranks, self._host = ranks, host
        self._caller = FunctionCaller()
        self._checked: dict[Path, int] = {}
        self._options: dict[str, Option] = {}

    def run(self, job: Job, callbacks: Callbacks) -> Any:
        how, ranks = job.context["script"], self.ranks
        with _on_disk(Location(job.arguments["folder"]), ranks) as folder, tempfile.TemporaryDirectory() as unheard:
            if ranks.leads and not how["resumable"] and not read_reports(folder)[1]:
                shutil.rmtree(folder, ignore_errors=True)
            if ranks.leads:
                (folder / "files").mkdir(parents=True, exist_ok=True)
            objective = Objective(**job.context["objective"])
            curve = Curve(folder if ranks.leads else Path(unheard), objective, callbacks)
            if ranks.agree(ranks.leads and curve.send() and not curve.has_ended):
                log = folder / ("output.log" if ranks.leads else f"output-rank-{ranks.rank}.log")
                listener = Listener(curve, how["metrics"], log)
                (folder / "files").mkdir(parents=True, exist_ok=True)
                start = self._run_script if "script" in job.task else self._call_function
                start(job, folder / "files", listener, callbacks)
                if ranks.leads and not (curve.reports or curve.halted):
                    raise listener.unreported()
            return curve.result() if ranks.leads else None

    def _run_script(self, job: Job, files: Path, listener: Listener, callbacks: Callbacks) -> None:
        how, code = job.context["script"], job.context["code"]
        self._check_code(job)
        words = [*job.task["script"], *command_words(_args(job, files), job.task["args_style"], self._options)]
        with script_environment(self.ranks, self._host, how["cpus"], code) as variables:
            process = ScriptProcess(["--", *words], code, variables | _variables(job, files), listener)
            with contextlib.closing(process):
                run = ScriptRun(process, listener, self.ranks, callbacks.pulse)
                run.follow(how["timeout_s"], files if how["resumable"] else None)

    def _call_function(self, job: Job, files: Path, listener: Listener, callbacks: Callbacks) -> None:
        code, metric = job.context["code"], job.context["script"]["metrics"][0]
        with contextlib.chdir(code), self._caller.capturing():
            function = functools.partial(import_function(job.task["function"], code), **_args(job, files))
            if not self._checked:  # an imported module stays as it was read
                self._check_code(job)
            seed_all(job.arguments["seed"], self.ranks.device)
            self._caller.call(function, metric, _variables(job, files), listener, callbacks.pulse)

    def _check_code(self, job: Job) -> None:
        """Every run reads a script anew, so an edit would reach the very next trial."""
        with contextlib.suppress(SyntaxError, FileNotFoundError):
            if self._checked and all(file.stat().st_ctime_ns == then for file, then in self._checked.items()):
                return
            files = program_files(job.task, job.context["code"])
            times = {file: file.stat().st_ctime_ns for file in files.values()}
            if file_marks(files) == job.context["code_marks"]:
                self._checked, self._options = times, read_options(files.values())
                return
        raise Edited("The training code was edited during the sweep, and a slot has just read the new version.")


def _args(job: Job, files: Path) -> dict[str, Any]:
    def filled(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: filled(item) for name, item in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        return value.replace(TRIAL_FOLDER, str(files)) if isinstance(value, str) else value

    args = filled(job.task["args"])
    if name := job.task["seed_arg"]:
        keys.put(args, name, job.arguments["seed"])
    return args


def _variables(job: Job, files: Path) -> dict[str, str]:
    return {FOLDER_VARIABLE: str(files), RESUMABLE_VARIABLE: "1" if job.context["script"]["resumable"] else ""}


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
