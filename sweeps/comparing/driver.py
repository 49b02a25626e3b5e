"""One comparison's command: check that the arms are fair, search in each, judge them, and write the outcome.

Each step skips what the folder already holds, so the same command resumes, and a larger budget extends.
"""

import contextlib
import dataclasses
import shlex
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from sweeps.arms import Arm, naming
from sweeps.cluster.opening import OpenPool
from sweeps.cluster.opening import open_pools as open_ray_pools
from sweeps.comparing.fairness import refuse_other_terms, refuse_other_yardsticks, refuse_unsuited, terms_of
from sweeps.comparing.finished import open_finished, refuse_changed_rows
from sweeps.comparing.judging import judge
from sweeps.comparing.searches import Search, given_values
from sweeps.comparing.sessions import observe_yardstick
from sweeps.comparing.starts import Start
from sweeps.config.checked import Config
from sweeps.config.overrides import Override
from sweeps.config.settings import SweepSettings
from sweeps.driver import run_sweep
from sweeps.errors import StartFailed, SweepError
from sweeps.identity import digest, fingerprints, sweep_name
from sweeps.identity.inputs import Fingerprints
from sweeps.protocol import Yardstick
from sweeps.redaction import redact
from sweeps.results.comparisons import ComparisonFolder, ComparisonManifest
from sweeps.results.folder import COMPARISON_MANIFEST, SweepFolder, readable_record
from sweeps.results.lock import exclusive
from sweeps.results.migrations import FORMAT
from sweeps.results.verdict import settings_text
from sweeps.scheduling.stage import Supervisor
from sweeps.search.luck import LEADERS
from sweeps.signals import Interrupted, signals_interrupt
from sweeps.terminal import comparison_lines
from sweeps.tracking.launch import check_store, mirror_comparison, tracking_uri
from sweeps.uploads import refuse_temporary
from trainables.errors import SettingError
from trainables.storage import Location, StorageError

OpenPools = Callable[[Config], contextlib.AbstractContextManager[OpenPool]]

OWN_NAMES = ("arms", "reruns", COMPARISON_MANIFEST)
"""What shows that a folder is a comparison's, even if its manifest is damaged."""


def run_comparison(arms: Sequence[Arm], open_pools: OpenPools = open_ray_pools) -> ComparisonFolder:
    """Run or carry on the arms of a space's `compare`, print the outcome, and return the folder."""
    configs = {arm.name: _read_arm(arm) for arm in arms}
    control = configs[arms[0].name]
    settings = control.settings
    problems = [(name, sweep_name(config)) for name, config in configs.items()]
    name = settings.name or f"{control.space_name}-compare-{digest(problems, 8)}"
    folder = ComparisonFolder(Location(settings.results) / name)
    sweeps = {arm.name: SweepFolder(folder / "arms" / arm.name) for arm in arms}
    starts = {}
    for arm in arms:
        config = configs[arm.name]
        placed = _placed(arm, config, settings, folder)
        starts[arm.name] = Start(placed, config, sweeps[arm.name], folder.reruns(arm.name))

    with _command(folder, control, settings, sweeps, open_pools) as open_pool:
        terms = {}
        files = {}
        yardsticks = {}
        for name, start in starts.items():
            print(f"Arm {name} searches {', '.join(configs[name].space.keys) or 'nothing'}.", flush=True)
            observe = partial(_observe, folder.reruns(name), open_pool)
            terms[name], files[name], yardsticks[name] = start.attempt(observe)
        refuse_other_terms(terms)
        notes = refuse_other_yardsticks(yardsticks, files, settings.objective[0].metric)

        searches = [start.attempt(partial(_search, start, open_pool)) for start in starts.values()]
        refuse_other_terms({one.arm.name: terms_of(one.config, len(one.trials)) for one in searches})
        judge(folder, searches, settings, [*notes, *_notes_on_starts(starts)], open_pool)
    return folder


def compare_finished(
    places: Sequence[str], overrides: Sequence[Override], open_pools: OpenPools = open_ray_pools
) -> ComparisonFolder:
    """Compare finished sweeps, of which the first is the control. Nothing in their folders changes."""
    searches, settings = open_finished(places, overrides)
    control = searches[0].config
    refuse_other_terms({one.arm.name: terms_of(one.config, len(one.trials)) for one in searches})
    names = "-vs-".join(one.arm.name for one in searches)
    name = settings.name or f"{names[:80]}-{digest([one.manifest['id'] for one in searches], 8)}"
    folder = ComparisonFolder(Location(settings.results) / name)
    sweeps = {one.arm.name: one.folder for one in searches}
    files = {one.arm.name: one.manifest["fingerprints"] for one in searches}

    with _command(folder, control, settings, sweeps, open_pools) as open_pool:
        yardsticks = {}
        for search in searches:
            arm = search.arm
            with arm.loaded() as config:
                try:
                    yardstick = observe_yardstick(config, folder.reruns(arm.name), files[arm.name], open_pool)
                except StartFailed as failed:  # a finished sweep has no other start
                    raise failed.error from None
                refuse_changed_rows(search, yardstick)
                yardsticks[arm.name] = yardstick
        notes = refuse_other_yardsticks(yardsticks, files, settings.objective[0].metric)
        judge(folder, searches, settings, [*notes, *_notes_on_head_starts(searches)], open_pool)
    return folder


def _observe(
    reruns: SweepFolder, open_pool: OpenPool, config: Config
) -> tuple[dict[str, Any], Fingerprints, Yardstick | None]:
    """What an arm must share with the others: its terms, its files and its yardstick."""
    files = fingerprints(config)
    yardstick = observe_yardstick(config, reruns, files, open_pool)
    return terms_of(config) | {"seed": config.settings.seed}, files, yardstick


def _search(start: Start, open_pool: OpenPool, config: Config) -> Search:
    return Search.read(start.arm, config, run_sweep(config, open_pool))


def _read_arm(arm: Arm) -> Config:
    """Check an arm as the user wrote it. Enough of its trials must complete for the luck of its search to show."""
    config = _with_leaders(arm).check()
    with naming(arm.name):
        refuse_unsuited(config)
    return config


def _with_leaders(arm: Arm) -> Arm:
    finalists = arm.composed.tree.get("finalists")
    return arm if isinstance(finalists, int) and finalists > LEADERS else arm.with_values({"finalists": LEADERS})


def _placed(arm: Arm, config: Config, control: SweepSettings, folder: ComparisonFolder) -> Arm:
    """The arm as a sweep within the comparison's folder."""
    with naming(arm.name):
        given = given_values(config)
    place = {"results": (folder / "arms").uri, "name": arm.name, "seed": control.seed, "also": None}
    if control.tracking.uri is None:
        place["tracking.uri"] = tracking_uri(control)
    return dataclasses.replace(_with_leaders(arm).with_values(place), given=given)


def _notes_on_starts(starts: Mapping[str, Start]) -> list[str]:
    moved = [
        f"{name} fails in the middle of its ranges, so its search began at {settings_text(redact(start.values))}."
        for name, start in starts.items()
        if start.has_moved
    ]
    if moved or not any(start.arm.given for start in starts.values()):
        return moved
    return [
        "Each search began in the middle of its ranges, since your own values of the searched settings could favour "
        "one arm. They are tried before an arm is called worse."
    ]


def _notes_on_head_starts(searches: Sequence[Search]) -> list[str]:
    if not any(search.arm.given and not search.is_exhaustive for search in searches):
        return []
    return [
        "A sweep's own values cannot win for it here, since they may have had more tuning. They did steer its sampler, "
        "which `compare:` in a space avoids."
    ]


@contextlib.contextmanager
def _command(
    folder: ComparisonFolder,
    control: Config,
    settings: SweepSettings,
    sweeps: Mapping[str, SweepFolder],
    open_pools: OpenPools,
) -> Iterator[OpenPool]:
    """Hold the folder and Ray for the block. However that ends, the manifest and the report say so."""
    uri = tracking_uri(settings)
    refuse_temporary(settings.results, uri)
    with exclusive(folder.root), signals_interrupt() as check_signals:
        check_store(uri)
        manifest = _open_manifest(folder, control, settings, sweeps)
        print(f"Comparison {manifest['name']}: {', '.join(sweeps)}. The control is {next(iter(sweeps))}.", flush=True)
        try:
            with open_pools(control) as open_pool:

                def open_unless_interrupted(config: Config, sweep: SweepFolder, supervisor: Supervisor) -> Any:
                    check_signals()
                    return open_pool(config, sweep, supervisor)

                yield open_unless_interrupted
        except (Interrupted, SystemExit, KeyboardInterrupt):
            _close(folder, manifest | {"state": "interrupted"})
            raise SweepError("Interrupted. Nothing is lost: the same command carries on.") from None
        except BaseException as error:
            was_interrupted = isinstance(error, SweepError) and isinstance(error.__context__, Interrupted | SystemExit)
            with contextlib.suppress(StorageError):  # it must not hide the first error
                _close(folder, manifest | {"state": "interrupted" if was_interrupted else "failed"})
            raise
        _close(folder, manifest | {"state": "finished"})
    summary = folder.read_summary()
    assert summary is not None
    try:
        mirror_comparison(folder, uri or "none")
    except SweepError as error:
        print(f"Note: {error} To try again: sweeps report {shlex.quote(redact(folder.root.uri))}", flush=True)
    print("\n".join(comparison_lines(folder, summary, uri)), flush=True)


def _open_manifest(
    folder: ComparisonFolder, control: Config, settings: SweepSettings, sweeps: Mapping[str, SweepFolder]
) -> ComparisonManifest:
    """Write the manifest of a command that begins. An outcome stays until the next, unless it is of other arms."""
    names = [name for name in folder.root.names() if not name.endswith((".lock", ".partial"))]
    if names and (not set(names) & set(OWN_NAMES) or "sweep.json" in names):
        raise SettingError(f"{folder.root} holds other files, such as {names[0]}.", "name", "Choose another name=.")
    stored: dict[str, Any] = readable_record(folder / COMPARISON_MANIFEST) or {}
    uri = tracking_uri(settings)
    manifest = ComparisonManifest(
        format=FORMAT,
        id=stored.get("id", uuid.uuid4().hex),
        created=stored.get("created", time.time()),
        name=folder.root.name,
        experiment=settings.tracking.experiment or control.space_name,
        state="running",
        objective=[{"metric": one.metric, "mode": one.mode} for one in control.settings.objective],
        arms={name: folder.place_of(sweep) for name, sweep in sweeps.items()},
        tracking_uri=settings.tracking.uri and redact(uri or "none"),
    )
    if list(stored.get("arms", {}).items()) != list(manifest["arms"].items()):
        (folder / "summary.json").delete()
    (folder / COMPARISON_MANIFEST).write_json(manifest, indent=2)
    return manifest


def _close(folder: ComparisonFolder, manifest: ComparisonManifest) -> None:
    """The results stand without their report, so its failure is only a note."""
    (folder / COMPARISON_MANIFEST).write_json(manifest, indent=2)
    try:
        from sweeps.reporting.comparison import write_comparison_report

        (folder / "report.html").delete()
        write_comparison_report(folder)
    except Exception as error:
        print(f"Note: report.html was not written ({type(error).__name__}: {redact(str(error))}).", flush=True)
