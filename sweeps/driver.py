"""One command's life: open the folder, run the stages on some pool of slots, and leave everything consistent."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal

from sweeps.cluster.opening import OpenPool
from sweeps.cluster.opening import open_pool as open_ray_pool
from sweeps.config.checked import Config
from sweeps.config.settings import DEFAULT_TRIALS
from sweeps.errors import SweepError
from sweeps.identity import sweep_name
from sweeps.redaction import redact
from sweeps.reporting.advice import Advice
from sweeps.reporting.refresh import ReportRefresher, write_last_report
from sweeps.results.folder import SweepFolder
from sweeps.results.lock import exclusive
from sweeps.results.manifest import open_manifest
from sweeps.results.repair import repair
from sweeps.results.spaces import sweep_space
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.stage import Pool, Supervisor
from sweeps.scheduling.status import Status
from sweeps.scheduling.steering import Steering
from sweeps.scheduling.trials import earlier_summaries
from sweeps.search.samplers.sampler import sampler_for
from sweeps.signals import Interrupted, signals_interrupt
from sweeps.stages import run_stages
from sweeps.terminal import closing_lines, showing
from sweeps.tracking.launch import check_store, tracking, tracking_uri
from sweeps.uploads import refuse_temporary
from trainables.errors import SettingError
from trainables.storage import Location, StorageError

LAST_WRITES_SECONDS = 15
"""How long a run may go on writing once its command is cut short."""


def run_sweep(config: Config, open_pool: OpenPool = open_ray_pool) -> SweepFolder:
    """Run or carry on the sweep, print its outcome, and return its folder."""
    settings = config.settings
    name = sweep_name(config)
    sampler_for(config)  # these two refuse bad input, early
    earlier_summaries(config)
    folder = SweepFolder(Location(settings.results) / name)
    uri = tracking_uri(settings)
    refuse_temporary(settings.results, uri)
    with exclusive(folder.root) as may_write, signals_interrupt() as check_signals:
        check_store(uri)
        status = Status()
        for text in repair(folder):
            status.note(text)
        steering = Steering(folder, config, status)
        writer = _open_writer(folder, steering, name)
        writer.may_write = may_write
        goal = ", ".join(f"{one.mode}imising {one.metric}" for one in settings.objective)
        known = f", carrying on from {len(writer.trials)} trials" if writer.trials else ""
        print(f"{'Arm' if config.arm else 'Sweep'} {name}: {goal}{known}.", flush=True)
        # The records are closed before the pool, so that MLflow's last writes and Ray's shutdown overlap.
        with (
            tracking(writer, uri),
            contextlib.ExitStack() as later,
            _closing(writer) as advice,
            showing(lambda: steering.config, writer, status) as refresh,
        ):
            pool: Pool | None = None
            report = ReportRefresher(folder)

            def tick() -> None:
                check_signals()
                if pool and steering.answer_requests(writer):
                    pool.ask_again()
                writer.flush()
                if pool and (writer.trials or settings.pruning.checkpoint):
                    report.refresh(writer.revision)
                refresh()

            status.begin("starting the slots" if config.arm else "starting Ray")
            tick()
            supervisor = Supervisor(tick, status.note, _trials_ahead(steering.config, writer))
            pool = later.enter_context(open_pool(steering.config, folder, supervisor))
            with contextlib.closing(pool):
                steering.answer_requests(writer)
                run_stages(steering, writer, status, pool)
    if not config.arm:  # the comparison speaks for its arms
        print("\n".join(closing_lines(folder, writer.summary, advice, uri)), flush=True)
    return folder


def _trials_ahead(config: Config, writer: ResultsWriter) -> int:
    """As far as it is sure. That many slots can start while the first one is checking the task."""
    if config.settings.pruning.checkpoint or not config.space.keys:
        return 0
    return (config.settings.trial_limit or DEFAULT_TRIALS) - len(writer.trials)


def _open_writer(folder: SweepFolder, steering: Steering, name: str) -> ResultsWriter:
    """Read the folder, and repair what a command that was killed left behind."""
    config = steering.config
    stored = folder.read_manifest()
    trials = folder.read_trials() if stored else []
    has_results = any(trial.score is not None for trial in trials) or bool(folder.experiment_names())
    manifest = open_manifest(folder, config, name, has_results)
    manifest["commanded"] = steering.commanded
    changed = stored is not None and (
        stored["problem"] != manifest["problem"] or stored["fingerprints"] != manifest["fingerprints"]
    )
    if changed and not has_results:
        # Nothing was worth keeping, as after a bug that has now been mended.
        (folder / "trials").delete()
        trials = []
        manifest["id"] = f"{manifest['id'][:16]}{time.time_ns():x}"
        manifest["seconds"] = 0.0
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
def _closing(writer: ResultsWriter) -> Iterator[list[Advice]]:
    """However the command ends, no trial is left running. The list gets the report's advice if it ends well."""
    advice: list[Advice] = []
    try:
        yield advice
    except (Interrupted, SystemExit):  # from ray.init to the next tick, SIGTERM goes to Ray's handler, which exits
        with contextlib.suppress(StorageError):
            _close(writer, "interrupted")
        raise SweepError("Interrupted. Nothing is lost: the same command carries on.") from None
    except BaseException:
        with contextlib.suppress(StorageError):  # it must not hide the first error
            _close(writer, "failed")
        raise
    advice += _close(writer, "finished")


def _close(writer: ResultsWriter, state: Literal["finished", "interrupted", "failed"]) -> list[Advice]:
    for trial in writer.trials.values():
        if trial.state == "running":
            trial.interrupt()
            writer.save_trial(trial)
    writer.manifest["state"] = state
    writer.manifest["writes_until"] = time.time() + (0 if state == "finished" else LAST_WRITES_SECONDS)
    writer.flush(now=True)
    advice = write_last_report(writer.folder)
    writer.changed("end")
    return advice
