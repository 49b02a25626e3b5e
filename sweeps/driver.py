"""One command's life: open the folder, run the stages on some pool of slots, and leave everything consistent."""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from sweeps.config.identity import sweep_name
from sweeps.config.load import Config
from sweeps.config.uploads import refuse_temporary
from sweeps.errors import SweepError
from sweeps.record.folder import SweepFolder
from sweeps.record.ledger import Ledger
from sweeps.record.lock import exclusive
from sweeps.record.manifest import open_manifest
from sweeps.record.mirroring import check_store, mirroring, tracking_uri
from sweeps.record.secrets import hide
from sweeps.record.spaces import sweep_space
from sweeps.search.context import Context, Status
from sweeps.search.dispatch import Dispatcher
from sweeps.search.sampler import Sampler
from sweeps.search.stages import sweep_stages
from sweeps.search.trials import earlier_entries
from sweeps.signals import Interrupted, signals_interrupt
from sweeps.terminal import closing_lines, showing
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
    Sampler(config.space, settings.sampler, settings.seed, config.feasible)  # these two refuse bad input, early
    earlier_entries(config)
    folder, uri = SweepFolder(Location(settings.results) / name), tracking_uri(settings)
    refuse_temporary(settings.results, uri)
    with exclusive(folder.root) as may_write, signals_interrupt() as check_signals:
        check_store(uri)
        context = Context(config, _open_ledger(folder, config, name), Status())
        context.ledger.may_write = may_write
        goal = ", ".join(f"{one.mode}imising {one.metric}" for one in settings.objective)
        known = f", carrying on from {len(context.ledger.trials)} trials" * bool(context.ledger.trials)
        print(f"Sweep {name}: {goal}{known}.", flush=True)
        # The records are closed before the pool, so that MLflow's last writes and Ray's shutdown overlap.
        with (
            _mirroring_past_sigterm(context.ledger, uri),
            contextlib.ExitStack() as later,
            _closing(context.ledger),
            showing(context) as refresh,
        ):

            def tick() -> None:
                check_signals()
                context.ledger.flush()
                refresh()

            context.status.begin("starting Ray")
            tick()
            _run_stages(context, later.enter_context(open_pool(config, folder)), tick)
    print("\n".join(closing_lines(folder, context.ledger.summary, uri)), flush=True)
    return folder


def _run_stages(context: Context, pool: Pool, tick: Callable[[], None]) -> None:
    context.slots = pool.slots
    context.status.begin(f"checking one batch in the first slot of {pool.slots}")
    with contextlib.closing(sweep_stages(context)) as stages:  # type: ignore[type-var]
        pool.drive(Dispatcher(stages, pool.slots, context.config.settings.retries, context.status.note, tick))


def _open_ledger(folder: SweepFolder, config: Config, name: str) -> Ledger:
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
    ledger = Ledger(folder, manifest, trials)
    try:
        ledger.save_manifest()
    except StorageError as error:
        raise SettingError(f"{hide(str(error))} Choose another results=.") from None
    (folder / "config.yaml").write(sweep_space(config))
    # Failures get another try once their cause may be gone.
    retries = config.settings.accept_changes or not any(trial.state == "complete" for trial in trials)
    for trial in trials:
        if trial.state == "running" or (retries and trial.state == "failed"):
            trial.interrupt()
            ledger.save_trial(trial)
    return ledger


@contextlib.contextmanager
def _closing(ledger: Ledger) -> Iterator[None]:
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
            for trial in ledger.trials.values():
                if trial.state == "running":
                    trial.interrupt()
                    ledger.save_trial(trial)
            ledger.manifest["state"] = state
            ledger.flush(now=True)
            _write_report(ledger.folder)
            ledger.changed("end")


def _write_report(folder: SweepFolder) -> None:
    """The results stand without their report, so its failure is only a note."""
    try:
        from sweeps.record.report import write_report

        (folder / "report.html").delete()
        write_report(folder)
    except Exception as error:
        print(f"Note: report.html was not written ({type(error).__name__}: {hide(str(error))}).", flush=True)


@contextlib.contextmanager
def _mirroring_past_sigterm(ledger: Ledger, uri: str | None) -> Iterator[None]:
    """`ray job stop` and Slurm signal every process. The mirror inherits this mask, and so lives to close the runs."""
    with contextlib.ExitStack() as stack:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
        try:
            stack.enter_context(mirroring(ledger, uri))
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        yield
