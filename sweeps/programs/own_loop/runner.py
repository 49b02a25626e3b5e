"""Running the job of a script or a function: one run, from its start or from where it was paused."""

import contextlib
import errno
import fcntl
import functools
import os
import re
import shutil
import tempfile
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeps.programs.failures import Edited
from sweeps.programs.own_loop import config_file
from sweeps.programs.own_loop.arrival import Arrival
from sweeps.programs.own_loop.curve import LOST, Curve, read_reports
from sweeps.programs.own_loop.downloads import Downloads
from sweeps.programs.own_loop.invocation import Invocation, private_paths
from sweeps.programs.own_loop.listener import Listener
from sweeps.programs.own_loop.program import RUN_FILE, OwnLoopJob, has_weights, source_marks, trial_config_name
from sweeps.programs.own_loop.scoring import saved_at_best, with_score_of
from sweeps.programs.own_loop.scrubbing import scrub
from sweeps.programs.own_loop.validations import Validations
from sweeps.programs.own_loop.workplace import Site, Workplace
from sweeps.redaction import redact
from sweeps.results.folder import SweepFolder, readable_record
from trainables.attached.order import (
    ANSWER_FILE,
    CALLS,
    ORDER_FILE,
    REFUSAL_FILE,
    Answer,
    Order,
    Train,
    read_pickle,
    write_pickle,
)
from trainables.errors import SettingError
from trainables.own_loop import FOLDER_VARIABLE, ORDER_VARIABLE, RESUMABLE_VARIABLE
from trainables.storage import Location, StorageError
from trainables.training.spec import Callbacks

if TYPE_CHECKING:  # the driver uses this module too, and needs no torch for a script
    from trainables.training.parallel import Ranks

EDITED = "The training code was edited during the sweep, and a slot has just read the new version."
NEARBY = re.compile(r"(?<![\w./-])(?:\.\./)+[\w][\w.-]*")


@dataclass
class RunState:
    """What a run's folder says about its `files/`.

    While a job `is_open`, what it writes to its working folder has yet to arrive. `collected` came from there.
    `at_best` are the series of files that were saved at the best report. `sizes` are as the last job left them.
    `weights` names the file of an attached model, which belongs to the report with the index `report`.
    """

    is_open: bool = False
    collected: list[str] = field(default_factory=list)
    at_best: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    weights: str | None = None
    report: int = 0

    @classmethod
    def read(cls, folder: Location) -> "RunState":
        return cls(**readable_record(folder / RUN_FILE) or {})

    def write(self, folder: Path) -> None:
        (Location(str(folder)) / RUN_FILE).write_json(asdict(self))


@dataclass(frozen=True)
class Run:
    """One job, ready to start. `silences` takes the times at which no report was waiting to be read."""

    job: OwnLoopJob
    invocation: Invocation
    site: Site
    files: Path
    collected: list[str]
    order_folder: str
    silences: list[float] = field(default_factory=list)

    def resumes_from(self) -> list[Path]:
        """The folders in which its checkpoint may be: the trial folder if it uses that, or else the working one too."""
        if not self.job.resumable:
            return []
        if _uses_trial_folder(self.files, self.collected):
            return [self.files]
        return [self.files, Path(self.site.tree or self.site.folder)]

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables that `trainables.trial_folder` and `attach` read."""
        resumable = "1" if self.job.resumable else ""
        return {FOLDER_VARIABLE: str(self.files), RESUMABLE_VARIABLE: resumable, ORDER_VARIABLE: self.order_folder}


@dataclass
class Exchange:
    """What a run's `attach` is given, and what comes back. `calls` are the files of the model's recorded calls.

    `answer` stays None if the code never attaches a model. An order to train gets the run's own folder.
    """

    order: Order
    calls: dict[str, bytes] = field(default_factory=dict)
    answer: Answer | None = None

    @contextlib.contextmanager
    def opened(self, run_folder: Path) -> Iterator[str]:
        """Yield the private folder through which this happens. A refusal of `attach` replaces the run's own failure."""
        order = replace(self.order, folder=str(run_folder)) if isinstance(self.order, Train) else self.order
        with tempfile.TemporaryDirectory(prefix="sweep-order-") as name:
            folder = Path(name)
            write_pickle(order, folder / ORDER_FILE)
            (folder / CALLS).mkdir()
            for file, content in self.calls.items():
                (folder / CALLS / file).write_bytes(content)
            try:
                yield name
            finally:
                self.answer = read_pickle(folder / ANSWER_FILE)
                self.calls = self.calls or {file.name: file.read_bytes() for file in (folder / CALLS).glob("*.pt")}
                if (folder / REFUSAL_FILE).exists():
                    raise SettingError((folder / REFUSAL_FILE).read_text(encoding="utf-8")) from None


class OwnLoopRunner(ABC):
    """Keeps a run's folder and its reports, and the slot's working folder. A subclass starts the code."""

    def __init__(self, ranks: "Ranks", host: str) -> None:
        self.ranks = ranks
        self.host = host
        self.workplace: Workplace | None = None  # of the first rank on each node
        self._workplace_key: object = None
        self._checked: dict[Path, int] = {}  # each source file's time of change, when it was last compared

    @abstractmethod
    def start(self, run: Run, listener: Listener, callbacks: Callbacks) -> None:
        """Run the code until it ends or is halted."""

    @contextlib.contextmanager
    def ran(self, job: OwnLoopJob, callbacks: Callbacks, exchange: Exchange) -> Iterator[tuple[Path, Curve]]:
        """Run the code to its end or its halt, and yield its folder on this machine's disk, and its reports."""
        ranks = self.ranks
        with _on_disk(Location(job.folder), ranks, callbacks.pulse) as folder, tempfile.TemporaryDirectory() as unheard:
            heard_in = folder if ranks.leads else Path(unheard)
            attempt = functools.partial(self._attempt, job, callbacks, exchange, folder, heard_in)
            curve = attempt(goes_on=ranks.leads and _can_go_on(job, folder))
            if ranks.agree(curve.halted == LOST):
                curve = attempt(goes_on=False)
            yield folder, curve

    def _attempt(
        self, job: OwnLoopJob, callbacks: Callbacks, exchange: Exchange, folder: Path, heard_in: Path, goes_on: bool
    ) -> Curve:
        """Run the code once, from nothing unless it `goes_on`. Its reports are kept in the folder `heard_in`."""
        ranks = self.ranks
        if not goes_on:
            shutil.rmtree(heard_in, ignore_errors=True)
        (heard_in / "files").mkdir(parents=True, exist_ok=True)
        curve = Curve(heard_in, job.setup.objective, callbacks, job.ruler, job.length)
        if ranks.agree(ranks.leads and curve.send() and not curve.has_ended):
            log = folder / ("output.log" if ranks.leads else f"output-rank-{ranks.rank}.log")
            listener = Listener(curve, job.metrics, log, job.patterns, job.source)
            listener.validations = validations = validations_of(job, heard_in)
            (folder / "files").mkdir(parents=True, exist_ok=True)
            with exchange.opened(folder) as order_folder, self._working(job, folder, curve, order_folder) as run:
                listener.arrival = Arrival(run.invocation.args)
                try:
                    self.start(run, listener, callbacks)
                finally:
                    validations.match(listener.scores_since)
                    validations.save()
            has_ended_it = exchange.answer is not None and exchange.answer.has_ended_run
            if ranks.leads and not (curve.reports or curve.halted or has_ended_it):
                raise listener.unreported()
        return curve

    @contextlib.contextmanager
    def _working(self, job: OwnLoopJob, folder: Path, curve: Curve, order_folder: str) -> Iterator[Run]:
        """Make the working folder ready. However the run ends, what it wrote there is then moved to its `files/`."""
        ranks = self.ranks
        files = folder / "files"
        state = ranks.agree(RunState.read(Location(str(folder))))
        hosts = ranks.gather(self.host)
        first_here = hosts.index(self.host)
        prepared = self._prepare(job, folder, state) if ranks.rank == first_here else None
        site, config = ranks.gather(prepared)[first_here]  # type: ignore[misc]
        invocation = Invocation.of(job.setup.program, job.seed, files, config, site.tree)
        run = Run(job, invocation, site, files, state.collected, order_folder)
        if ranks.leads:
            state.is_open = True
            state.write(folder)
        from_other_nodes: list[str] = []
        try:
            yield run
            ranks.gather(None)  # every process has ended
            names = self.workplace.collect(files) if self.workplace and not ranks.leads else []
            from_other_nodes = [name for of_rank in ranks.gather(names) for name in of_rank]
        finally:
            if ranks.leads:
                self._collect(run, state, curve, from_other_nodes)
                state.write(folder)

    def _prepare(self, job: OwnLoopJob, folder: Path, state: RunState) -> tuple[Site, str]:
        """Returns where the run works, and the path of its configuration file."""
        program = job.setup.program
        code = job.setup.code
        sources = {name: Path(code, path) for name, path in job.sources.items()}
        self._refuse_edits(job, sources)
        nearby = nearby_paths(program, sources.values())
        key = (code, job.sweep, program.get("shared"), nearby)
        if self.workplace is None or key != self._workplace_key:
            if self.workplace:
                self.workplace.close()
            self.workplace = Workplace(code, program.get("shared", ()), nearby, hidden=[job.sweep])
            self._workplace_key = key
        downloads = _downloads(job)
        self.workplace.prepare(downloads.inputs() if downloads else {})
        self.workplace.put_back(folder / "files", state.collected)
        invocation = Invocation.of(program, job.seed, folder / "files")
        if self.ranks.leads and "config" in program:
            (folder / trial_config_name(program)).write_text(redact(invocation.config_text()), encoding="utf-8")
        return self.workplace.site, give_config(invocation, self.workplace)

    def _collect(self, run: Run, state: RunState, curve: Curve, from_other_nodes: list[str]) -> None:
        """Move the run's files, and note in `state` what they show."""
        assert self.workplace is not None
        job = run.job
        downloads = _downloads(job)
        written = self.workplace.written()
        if downloads and curve.reports and not state.collected:
            downloads.learn(written, curve.reports[0]["time"])
        earlier = set(state.collected) - set(from_other_nodes)
        state.collected = sorted({*self.workplace.collect(run.files, earlier, written), *from_other_nodes})
        if curve.has_ended and job.score is None and (best := _best_index(curve)) is not None:
            baseline = RunState.read(SweepFolder(Location(job.sweep)).run(0, 0))
            state.at_best = saved_at_best(run.files, curve.reports, best, run.silences, baseline.at_best)
        scrub(run.files)
        state.sizes = Location(str(run.files)).files(with_links=False)
        state.is_open = False

    def _refuse_edits(self, job: OwnLoopJob, files: dict[str, Path]) -> None:
        """Raise unless the code is still what the command began with."""
        with contextlib.suppress(SyntaxError, FileNotFoundError, SettingError):
            if self._checked and all(file.stat().st_ctime_ns == then for file, then in self._checked.items()):
                return
            times = {file: file.stat().st_ctime_ns for file in files.values()}
            if source_marks(files).items() <= job.setup.code_marks.items():
                self._checked = times
                return
        raise Edited(EDITED)


def give_config(invocation: Invocation, workplace: Workplace) -> str:
    """Write a run's configuration file, and return its path.

    It takes the place of the original, so its own relative paths hold, and a program with a fixed path gets it too.
    """
    if "config" not in invocation.program:
        return ""
    text = invocation.config_text()
    if place := workplace.write(invocation.program["config"][config_file.FILE], text):
        return place
    apart = Path(workplace.scratch, trial_config_name(invocation.program))
    apart.write_text(text, encoding="utf-8")
    return str(apart)


def nearby_paths(program: Mapping[str, Any], sources: Iterable[Path]) -> list[str]:
    """What the image must hold outside the code's folder: the private paths, and named ones such as `../data`."""
    texts = [repr(program), *(file.read_text(errors="replace") for file in sources)]
    return sorted({path for text in texts for path in NEARBY.findall(text)}.union(private_paths(program).values()))


def _downloads(job: OwnLoopJob) -> Downloads | None:
    sweep = Location(job.sweep)
    return Downloads(Path(sweep.uri, "downloads"), job.seed, job.marks) if sweep.local else None


def _can_go_on(job: OwnLoopJob, folder: Path) -> bool:
    """Whether the run's files are those of its reports. A job that was killed has lost its working folder."""
    state = RunState.read(Location(str(folder)))
    reports, has_ended = read_reports(folder)
    if not reports:
        return False  # a checkpoint would hold progress that nobody has heard of
    if state.weights and not has_weights(Location(str(folder)), state.weights):
        return False
    if state.is_open:
        return job.resumable and not has_ended and _uses_trial_folder(folder / "files", state.collected)
    return (job.resumable or has_ended) and Location(str(folder / "files")).has_sizes(state.sizes)


def _uses_trial_folder(files: Path, collected: list[str]) -> bool:
    """Whether a run has written to `files` itself, and not only to its working folder."""
    starts = tuple(f"{name}/" for name in collected)
    return any(not f"{name}/".startswith(starts) for name in Location(str(files)).files())


def _best_index(curve: Curve) -> int | None:
    score = curve.reports[-1]["score"]
    return None if score is None else [report["score"] for report in curve.reports].index(score)


def validations_of(job: OwnLoopJob, folder: Path) -> Validations:
    return Validations(folder, job.setup.objective, keeps_last=job.score == "last")


def run_record(job: OwnLoopJob, folder: Path, curve: Curve) -> dict[str, Any]:
    """The run's record, with the score that belongs to its weights or files unless `objective.score` says which."""
    record = curve.result()
    if record["state"] != "complete":
        return record
    state = RunState.read(Location(str(folder)))
    metric = job.setup.objective.metric
    if state.weights:
        return with_score_of(record, curve.reports[state.report], metric) | {"weights": state.weights}
    if job.score == "best" or (job.score is None and state.at_best):
        return record
    return with_score_of(record, curve.reports[-1], metric)


@contextlib.contextmanager
def _on_disk(folder: Location, ranks: "Ranks", pulse: Callable[[], None]) -> Iterator[Path]:
    """A script needs a real folder. With results in an object store, a copy is fetched, and sent back at the end."""
    if folder.local:
        with _alone_in(Path(folder.uri), pulse) if ranks.leads else contextlib.nullcontext(), _noticing_full_disk():
            yield Path(folder.uri)
        return
    with tempfile.TemporaryDirectory(prefix="sweep") as scratch, _noticing_full_disk():
        local = Location(scratch)
        folder.copy_to(local)
        yield Path(scratch)
        if ranks.leads:
            for name in folder.files().keys() - local.files().keys():
                (folder / name).delete()
            local.copy_to(folder)


@contextlib.contextmanager
def _alone_in(folder: Path, pulse: Callable[[], None]) -> Iterator[None]:
    """Wait for the run's last job, which may have been paused in another slot and still be saving."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(folder.with_name(f".{folder.name}.lock"), "w") as lock:
        while True:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.EACCES):
                    break  # this file system has no locks
            pulse()
            time.sleep(0.05)
        yield


@contextlib.contextmanager
def _noticing_full_disk() -> Iterator[None]:
    """A full disk is no fault of the trial."""
    try:
        yield
    except OSError as error:
        if isinstance(error, StorageError) or error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise StorageError(f"Cannot write {error.filename or 'a file'}: {os.strerror(error.errno)}.") from error
