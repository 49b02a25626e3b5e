"""One command's life: open the folder, run the stages on some pool of slots, and leave everything consistent."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from sweeps.config.identity import sweep_name
from sweeps.config.load import Config
from sweeps.errors import SweepError
from sweeps.redaction import redact
from sweeps.results.folder import SweepFolder
from sweeps.results.lock import exclusive
from sweeps.results.manifest import open_manifest
from sweeps.results.spaces import sweep_space
from sweeps.results.writer import ResultsWriter
from sweeps.search.samplers.sampler import sampler_for
from sweeps.signals import Interrupted, signals_interrupt
from sweeps.stages.context import Context, Status
from sweeps.stages.dispatch import Dispatcher
from sweeps.stages.sequence import sweep_stages
from sweeps.stages.trials import earlier_summaries
from sweeps.terminal import closing_lines, showing
from sweeps.tracking.launch import check_store, mirroring, tracking_uri
from sweeps.uploads import refuse_temporary
from trainables.errors import SettingError
from trainables.storage import Location, StorageError


class Pool(Protocol):
    """Somewhere to run jobs."""

    slots: int

    def drive(self, dispatcher: Dispatcher) -> None:
        """Run jobs until the dispatcher is finished, calling its `tick` often."""


OpenPool = Callable[[Config, SweepFolder], contextlib.AbstractContextManager[Pool]]


def _ray_pool(config: Config, folder: SweepFolder) -> contextlib.AbstractContextManager[Pool]:
    from sweeps.cluster import open_pool

    return open_pool(config, folder)


def run_sweep(config: Config, open_pool: OpenPool = _ray_pool) -> SweepFolder:
    """Run or carry on the sweep, print its outcome, and return its folder."""
    settings, name = config.settings, sweep_name(config)
    sampler_for(config)  # these two refuse bad input, early
    earlier_summaries(config)
    folder, uri = SweepFolder(Location(settings.results) / name), tracking_uri(settings)
    refuse_temporary(settings.results, uri)
    with exclusive(folder.root) as may_write, signals_interrupt() as check_signals:
        check_store(uri)
        context = Context(config, _open_writer(folder, config, name), Status())
        context.writer.may_write = may_write
        goal = ", ".join(f"{one.mode}imising {one.metric}" for one in settings.objective)
        known = f", carrying on from {len(context.writer.trials)} trials" * bool(context.writer.trials)
        print(f"Sweep {name}: {goal}{known}.", flush=True)
        # The records are closed before the pool, so that MLflow's last writes and Ray's shutdown overlap.
        with (
            _mirroring_past_sigterm(context.writer, uri),
            contextlib.ExitStack() as later,
            _closing(context.writer),
            showing(context) as refresh,
        ):

            def tick() -> None:
                check_signals()
                context.writer.flush()
                refresh()

            context.status.begin("starting Ray")
            tick()
            _run_stages(context, later.enter_context(open_pool(config, folder)), tick)
    print("\n".join(closing_lines(folder, context.writer.summary, uri)), flush=True)
    return folder


def _run_stages(context: Context, pool: Pool, tick: Callable[[], None]) -> None:
    context.slots = pool.slots
    context.status.begin(f"checking one batch in the first slot of {pool.slots}")
    with contextlib.closing(sweep_stages(context)) as stages:  # type: ignore[type-var]
        pool.drive(Dispatcher(stages, pool.slots, context.config.settings.retries, context.status.note, tick))


def _open_writer(folder: SweepFolder, config: Config, name: str) -> ResultsWriter:
    """Read the folder, and repair what a command that was killed left behind."""
    stored = folder.read_manifest()
    trials = folder.read_trials() if stored else []
    has_results = any(trial.score is not None for trial in trials) or bool(folder.experiment_names())
    manifest = open_manifest(folder, config, name, has_results)
    changed = stored is not None and any(stored[key] != manifest[key] for key in ("problem", "fingerprints"))
    if changed and not has_results:
        # Nothing was worth keeping, as after a bug that has now been mended.
        (folder / "trials").delete()
        trials, manifest["id"], manifest["seconds"] = [], f"{manifest['id'][:16]}{time.time_ns():x}", 0.0
    writer = ResultsWriter(folder, manifest, trials)
    try:
        writer.save_manifest()
    except StorageError as error:
        raise SettingError(f"{redact(str(error))} Choose another results=.") from None
    (folder / "config.yaml").write(sweep_space(config))
    # Failures get another try once their cause may be gone.
    retries = config.settings.accept_changes or not any(trial.state == "complete" for trial in trials)
    for trial in trials:
        if trial.state == "running" or (retries and trial.state == "failed"):
            trial.interrupt()
            writer.save_trial(trial)
    return writer


@contextlib.contextmanager
def _closing(writer: ResultsWriter) -> Iterator[None]:
    """However the command ends, no trial is left running."""
    state = "failed"
    try:
        yield
        state = "finished"
    except (Interrupted, SystemExit):  # from ray.init to the next tick, SIGTERM goes to Ray's handler, which exits
        state = "interrupted"
        raise SweepError("Interrupted. Nothing is lost: the same command carries on.") from None
    finally:
        with contextlib.suppress(*[StorageError] * (state != "finished")):
            for trial in writer.trials.values():
                if trial.state == "running":
                    trial.interrupt()
                    writer.save_trial(trial)
            writer.manifest["state"] = state
            writer.flush(now=True)
            _write_report(writer.folder)
            writer.changed("end")


def _write_report(folder: SweepFolder) -> None:
    """The results stand without their report, so its failure is only a note."""
    try:
        from sweeps.reporting.page import write_report

        (folder / "report.html").delete()
        write_report(folder)
    except Exception as error:
        print(f"Note: report.html was not written ({type(error).__name__}: {redact(str(error))}).", flush=True)


@contextlib.contextmanager
def _mirroring_past_sigterm(writer: ResultsWriter, uri: str | None) -> Iterator[None]:
    """`ray job stop` and Slurm signal every process. The mirror inherits this mask, and so lives to close the runs."""
    with contextlib.ExitStack() as stack:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            stack.enter_context(mirroring(writer, uri))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        yield
