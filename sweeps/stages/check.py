"""The check stage: a few updates of the baseline, so that a mistake shows before the search begins."""

from sweeps.config.identity import digest
from sweeps.results.manifest import accept
from sweeps.stages.context import Context
from sweeps.stages.levels import dense_level
from trainables.errors import SettingError, nearest
from trainables.pruning.levels import plan_chains
from trainables.pruning.settings import PruningSettings
from trainables.settings import parse

PRUNING_METRICS = ("sparsity", "nonzeros", "bytes", "latency_ms")


def check(context: Context) -> None:
    """Puts what it finds into the manifest, as `facts`."""
    config, manifest = context.config, context.writer.manifest
    context.status.begin(f"checking one batch in the first slot of {context.pool.slots}, on the {context.pool.device}")
    recipe, level = config.recipe(config.baseline), None
    if config.settings.pruning.on:
        root = dense_level(context, recipe, None)
        level = plan_chains(root, parse(PruningSettings, recipe.pruning))[0].levels[-1]
    marker = (context.folder / "sweep.json").uri, manifest["id"]
    arguments = {"train": recipe.train, "seed": config.settings.seed, "marker": marker, "level": level}
    facts = context.run(context.job("check", "the first batch", recipe, arguments))
    _check_metrics(context, facts["metrics"])
    _check_rows(context, facts.pop("rows"))
    splits = facts.pop("splits")
    manifest["facts"] = facts
    context.writer.save_manifest()
    if splits:
        (context.folder / "splits.npz").write(splits)
    for text in facts["notes"]:
        context.status.note(text)
    counts = facts["counts"]
    context.status.lines.append(
        f"The baseline has {counts['parameters']:,} parameters, of which {counts['trainable_parameters']:,} train, "
        f"and {facts['epoch_examples']:,} examples an epoch."
    )


def _check_rows(context: Context, fingerprint: str | None) -> None:
    """The rows may depend on searched settings, so they are compared for equal values of those."""
    config, manifest = context.config, context.writer.manifest
    fields = getattr(config.template.task_class, "data_fields", None)
    read = {key: value for key, value in config.baseline.items() if key.startswith("task.")}
    loaded = digest({key: value for key, value in read.items() if fields is None or key.split(".")[1] in fields})
    known = manifest.get("rows", {})
    if known.get(loaded, fingerprint) != fingerprint and any(trial.scores for trial in context.writer.trials.values()):
        accept(manifest, ["the rows that the task's data() returns have changed"], config, context.folder)
    manifest["rows"] = known | {loaded: fingerprint}


def _check_metrics(context: Context, reported: list[str]) -> None:
    config = context.config
    known = [*reported, *(PRUNING_METRICS if config.searches_pruning else config.measured_objectives)]
    watched = (
        {"train.plateau_metric": config.settings.train.plateau_metric} if config.settings.train.plateau_metric else {}
    )
    for key, metric in [*(("objective.metric", one.metric) for one in config.settings.objective), *watched.items()]:
        if metric == "joules" and metric not in known:
            raise SettingError(
                "objective.metric=joules is not measured here: no Cray, RAPL or NVML counter can be read."
            )
        if metric in PRUNING_METRICS and metric not in known:
            raise SettingError(f"{key}={metric} is measured on pruning levels. Search a pruning.* key to use it.")
        if metric not in known:
            raise SettingError(f"{key}={metric} is not reported. {nearest(metric, known)}")
    extra = [
        one.metric for one in config.settings.objective[1:] if one.metric.partition("/")[0] not in ("val", one.metric)
    ]
    if extra and config.settings.train.extra_val_every > 1:
        raise SettingError(f"The objective {extra[0]} must be known for every checkpoint. Set train.extra_val_every=1.")
    if "/" not in context.objective.metric:
        raise SettingError(
            f"The first objective picks checkpoints, so {context.objective.metric} must come after a score."
        )
