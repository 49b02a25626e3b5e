"""A sweep from its first batch to its pruned model. Each stage skips what the folder already holds."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from sweeps.config.identity import digest
from sweeps.errors import SweepError
from sweeps.redaction import redact
from sweeps.results.folder import FORMAT
from sweeps.results.manifest import accept
from sweeps.results.trial import Trial
from sweeps.stages.confirm import Finalists
from sweeps.stages.context import Context
from sweeps.stages.dispatch import Stage, each
from sweeps.stages.export import export_stages, needed
from sweeps.stages.joint import JointSearch
from sweeps.stages.journal import journal_bytes
from sweeps.stages.levels import dense_level
from sweeps.stages.pareto import pareto_front
from sweeps.stages.prune import Experiment
from sweeps.stages.search import Search
from sweeps.stages.trials import Trials
from trainables.errors import SettingError, nearest
from trainables.pruning.levels import plan_chains
from trainables.pruning.settings import PruningSettings
from trainables.settings import parse

PRUNING_METRICS = ("sparsity", "nonzeros", "bytes", "latency_ms")


def sweep_stages(context: Context) -> Iterator[Stage]:
    config, writer = context.config, context.writer
    pruning = config.settings.pruning
    yield from _check(context)
    writer.summary = {"format": FORMAT, "name": writer.manifest["name"], "objective": writer.manifest["objective"]}
    if pruning.checkpoint:
        writer.stop_clock()
        writer.summary = writer.summary | {"best": None} | (context.folder.read_summary() or {})
        yield from Experiment(context, config.recipe(config.baseline), None, pruning.checkpoint).stages()
        writer.save_summary()
        return
    trials = Trials(context)
    confirms = config.settings.finalists > 0 and len(config.settings.objective) == 1 and not config.searches_pruning
    search = JointSearch(context, trials) if config.searches_pruning else Search(context, trials, confirms)
    context.status.begin("searching")
    try:
        yield search.next_order
        search.finish()
        writer.changed("stage")
    finally:
        _write_journal(context, trials)
    winner, confirmation = _leader(context), None
    if confirms:
        finalists = Finalists(context, sum(summary.progress for summary in trials.summaries.values()))
        if finalists.seeds:
            context.status.begin(
                f"confirming {len(finalists.candidates)} trials on {len(finalists.seeds)} fresh seeds", 0
            )
        yield each(finalists.orders())
        if confirmation := finalists.verdict():
            winner = writer.trials[confirmation["finalists"][0]["trial"]]
    writer.stop_clock()
    joint = search if isinstance(search, JointSearch) else None
    yield from export_stages(context, winner, joint.levels.weights(joint.chain(winner).levels[-1]) if joint else None)
    earlier = context.folder.read_summary() or {}
    writer.summary |= _summary(context, winner, confirmation)
    if earlier.get("pruning") and earlier["pruning"]["trial"] == winner.number:
        writer.summary["pruning"] = earlier["pruning"]
    else:
        for name in ("pruned", "pruning.png", *["pruning.csv"] * (not joint)):
            (context.folder / name).delete()  # copies of an earlier winner's experiment, which keeps its own
    writer.save_summary()
    if joint:
        yield from joint.export_stages(winner)
    elif pruning.on:
        best = context.folder / "best"
        source = (best / "fold-0" if config.settings.folds.count > 1 else best) / "model.safetensors"
        yield from Experiment(context, config.recipe(winner.values), winner.number, source.uri).stages()
    writer.save_summary()


def _check(context: Context) -> Iterator[Stage]:
    config, manifest = context.config, context.writer.manifest
    recipe, level = config.recipe(config.baseline), None
    if config.settings.pruning.on:
        root = dense_level(context, recipe, None)
        level = plan_chains(root, parse(PruningSettings, recipe.pruning))[0].levels[-1]
    marker = (context.folder / "sweep.json").uri, manifest["id"]
    arguments = {"train": recipe.train, "seed": config.settings.seed, "marker": marker, "level": level}
    facts = context.facts
    yield each([needed(context.job("check", "the first batch", recipe, arguments), facts)])
    _check_metrics(context, facts["metrics"])
    rows, splits = facts.pop("rows"), facts.pop("splits")
    # The rows may depend on searched settings, so they are compared for equal values of those.
    fields = getattr(config.template.task_class, "data_fields", None)
    read = {key: value for key, value in config.baseline.items() if key.startswith("task.")}
    loaded = digest({key: value for key, value in read.items() if fields is None or key.split(".")[1] in fields})
    known = manifest.get("rows", {})
    if known.get(loaded, rows) != rows and any(trial.scores for trial in context.writer.trials.values()):
        accept(manifest, ["the rows that the task's data() returns have changed"], config, context.folder)
    manifest |= {"rows": known | {loaded: rows}, "facts": facts}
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


def _check_metrics(context: Context, reported: list[str]) -> None:
    config = context.config
    known = [*reported, *(PRUNING_METRICS if config.searches_pruning else ())]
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


def _write_journal(context: Context, trials: Trials) -> None:
    signs = [int(objective.cost(1)) for objective in context.config.settings.objective]
    summaries = [trials.summaries[number] for number in sorted(trials.summaries)]
    for summary in summaries:
        summary.state = context.writer.trials[summary.number].state
    content = journal_bytes(context.config.space, summaries, signs, context.writer.manifest["name"])
    (context.folder / "optuna.journal").write(content, durable=False)


def _leader(context: Context) -> Trial:
    if ranking := context.ranking():
        several = len(context.config.settings.objective) > 1
        return context.writer.trials[pareto_front(context)[0]] if several else ranking[0]
    trials = list(context.writer.trials.values())
    counts = ", ".join(f"{count} {state}" for state, count in Counter(trial.state for trial in trials).items())
    first = trials[0] if trials else None
    cause = f"Trial {first.number}: {first.reason}." if first else "budget.hours was spent before the first one."
    raise SweepError(
        f"{first.traceback if first else ''}\nNo trial completed ({counts or 'none started'}). {cause}".lstrip()
    )


def _summary(context: Context, winner: Trial, confirmation: dict[str, Any] | None) -> dict[str, Any]:
    config, exported = context.config, (context.folder / "best" / "export.json").read_json()
    confirmed = {one["trial"]: one["mean"] for one in confirmation["finalists"]} if confirmation else {}

    def described(trial: Trial) -> dict[str, Any]:
        figures = {"trial": trial.number, "score": trial.score, "confirmed_score": confirmed.get(trial.number)}
        return figures | {"state": trial.state, "score_std": trial.spread, "searched": redact(trial.values)}

    best = described(winner) | {
        "test_score": exported["test"].get("test/" + context.objective.metric.rpartition("/")[2]),
        "settings": redact(config.recipe(winner.values).flat() | winner.values),
        "metrics": winner.metrics(),
        "test_metrics": exported["test"],
        "test_of_fold_average": exported.get("test_of_fold_average"),
    }
    baseline = context.baseline()
    places = config.space.positions(winner.values)
    outside = [
        key
        for key, place in zip(config.space.keys, places, strict=True)
        if key in winner.values and not (place is not None and 0 <= place <= 1)
    ]
    if outside and winner is not baseline:
        context.status.note(f"The winner comes from an earlier command: its {outside[0]} is outside the present range.")
    return {
        "best": best,
        "baseline": baseline and described(baseline),
        "confirmation": confirmation,
        "pareto": pareto_front(context) if len(config.settings.objective) > 1 else None,
        "counts": dict(Counter(trial.state for trial in context.writer.trials.values())),
        "notes": context.status.notes,
        "pruning": None,
    }
