"""The check stage: a few updates of the baseline, so that a mistake shows before the search begins."""

import io
import json

import numpy as np

from sweeps.config.checked import Config
from sweeps.config.program import CheckPlan
from sweeps.config.recipes import Recipe
from sweeps.identity import Difference
from sweeps.identity.inputs import data_settings_key
from sweeps.identity.settings import kept_values
from sweeps.results.manifest import accept
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.dispatch import Dispatcher
from sweeps.scheduling.status import Status
from sweeps.stages.prune import planned_chains
from trainables.errors import SettingError, nearest
from trainables.identity import RowHashes, changed_sets, longest_readings

PRUNING_METRICS = ("sparsity", "nonzeros", "bytes", "latency_ms")


def check(config: Config, writer: ResultsWriter, status: Status, dispatcher: Dispatcher) -> bool:
    """Run the program's check, and put what it finds into the manifest as `facts`. Returns whether it has one."""
    manifest = writer.manifest
    settings = config.settings
    recipe = config.recipe(config.baseline)
    level = planned_chains(config, manifest, recipe)[0].levels[-1] if settings.pruning.on else None
    plan = CheckPlan(
        seed=settings.seed,
        manifest=(writer.folder / "sweep.json").uri,
        sweep_id=manifest["id"],
        level=level,
        alternatives=_alternatives(config),
        metrics=tuple(one.metric for one in settings.objective),
        starts=_searched_starts(config),
        checkpoint=settings.pruning.checkpoint,
    )
    if (job := config.program.check_job(dispatcher.setup(recipe), plan)) is None:
        rehearsal = config.program.rehearsal_job(dispatcher.setup(recipe), plan)
        if rehearsal and not writer.folder.experiment_names():
            status.begin("checking that the model can be pruned")
            dispatcher.run_on_baseline(rehearsal)
        return False

    pool = dispatcher.pool
    status.begin(f"checking one batch in the first slot of {pool.slots}, on the {pool.device}")
    facts = dispatcher.run_on_baseline(job)
    _check_metrics(config, facts["metrics"])
    _check_rows(config, writer, facts.pop("rows"))
    splits = facts.pop("splits")
    manifest["facts"] = facts
    writer.save_manifest()
    if splits:
        (writer.folder / "splits.npz").write(splits)
    if settings.refit and not (splits and np.load(io.BytesIO(splits))["val_0"].size):
        raise SettingError(
            "refit=true would have no effect: no validation rows are held out from the training rows. The task's data "
            "is a stream, or it brings its own validation set, or it has none."
        )

    for text in facts["notes"]:
        status.note(text)
    if kept := kept_values(config):
        words = " ".join(f"{key}={json.dumps(value)}" for key, value in kept.items())
        status.say(f"This sweep keeps earlier defaults: {words}.")
    counts = facts["counts"]
    status.say(
        f"The baseline has {counts['parameters']:,} parameters, of which {counts['trainable_parameters']:,} train, "
        f"and {facts['epoch_examples']:,} examples an epoch."
    )
    return True


def _searched_starts(config: Config) -> tuple[str, ...]:
    """Return each file that the search may give `train.init_from`."""
    examples = [example for example in config.space.examples() if example.get("train.init_from")]
    return tuple(sorted({config.recipe(example).train["init_from"] for example in examples}))


def _alternatives(config: Config) -> dict[str, Recipe]:
    """For each searched key of the program's own, the baseline with another value from its range."""
    found: dict[str, Recipe] = {}
    for example in config.space.examples():
        for key in example.keys() - found.keys():
            if not key.startswith(f"{config.program.key}.") or example[key] == config.baseline.get(key):
                continue
            # A key that is inactive in the baseline needs the values that its condition names.
            values = config.baseline | {key: example[key]} if key in config.baseline else example
            if config.feasible(values):
                found[key] = config.recipe(values)
    return dict(sorted(found.items()))


def _check_rows(config: Config, writer: ResultsWriter, rows: RowHashes) -> None:
    """Refuse rows that have changed. They may depend on searched settings, so they are compared for equal values."""
    manifest = writer.manifest
    key = data_settings_key(config)
    known = manifest["rows"].get(key, {})
    found = changed_sets(known, rows)
    if any(trial.scores for trial in writer.trials.values()) or writer.folder.experiment_names():
        accept(manifest, [Difference(text) for text in found], config, writer.folder)
    manifest["rows"][key] = rows if found else longest_readings(known, rows)


def _check_metrics(config: Config, reported: list[str]) -> None:
    """Refuse an objective, or a metric for the plateau schedule, that no trial would have."""
    settings = config.settings
    known = [*reported, *(PRUNING_METRICS if config.searches_pruning else config.measured_objectives)]
    needed = [("objective.metric", one.metric) for one in settings.objective]
    if settings.train.plateau_metric:
        needed.append(("train.plateau_metric", settings.train.plateau_metric))
    for key, metric in needed:
        if metric in known:
            continue
        if metric == "joules":
            raise SettingError(f"{key}=joules is not measured here: no Cray, RAPL or NVML counter can be read.", key)
        if metric in PRUNING_METRICS:
            raise SettingError(
                f"{key}={metric} is measured on pruning levels.", key, "Search a pruning.* key to use it."
            )
        raise SettingError(f"{key}={metric} is not reported.", key, nearest(metric, known))

    first, *others = (one.metric for one in settings.objective)
    on_extra_sets = [metric for metric in others if metric.partition("/")[0] not in ("val", metric)]
    if on_extra_sets and settings.train.extra_val_every > 1:
        problem = f"The objective {on_extra_sets[0]} must be known for every checkpoint."
        raise SettingError(problem, "train.extra_val_every", "Set train.extra_val_every=1.")
    if "/" not in first:
        raise SettingError(f"The first objective picks checkpoints, so {first} must come after a score.", "objective")
