"""Exporting the pruning level that an experiment has chosen."""

from collections.abc import Sequence

from sweeps.config.recipes import Recipe
from sweeps.redaction import redact
from sweeps.results.pruning_files import publish_experiment, write_experiment
from sweeps.results.records import ChosenLevel, ExperimentRecord
from sweeps.results.repair import checksums
from sweeps.stages.context import Context
from sweeps.stages.export import note_failed_checks, objective_on_test
from sweeps.stages.levels import Levels, reads_every_level
from trainables.pruning.levels import Level


def export_level(
    context: Context, levels: Levels, record: ExperimentRecord, recipe: Recipe, level: Level, chain: Sequence[Level]
) -> None:
    """Fill the experiment's `pruned/`, unless it already holds this level, and finish its record."""
    folder = context.folder / "pruning" / record["name"] / "pruned"
    exported = (folder / "export.json").read_json() or {}
    if exported.get("key") != level.key:
        for needed in chain if reads_every_level(context) else (level.dense, level):
            levels.restore(needed, recipe)
        context.status.begin("saving the pruned model")
        (folder / "export.json").delete()
        folder.delete()
        files = {"pruned": levels.weights(level).uri, "dense": levels.weights(level.dense).uri, "folder": folder.uri}
        trained = [(one.sparsity, levels.weights(one).uri) for one in chain if levels.run(one).complete]
        arguments = {"train": recipe.train, "levels": trained, **files}
        job = context.job("export_pruned", "saving the pruned model", recipe, arguments)
        exported = {"key": level.key, "code": redact(context.config.code), "task": context.config.stored_task(recipe)}
        exported |= context.run(job) | {"files": checksums(folder)}
        (folder / "export.json").write_json(exported, indent=2)
    note_failed_checks(context, exported)
    own, dense, chosen = levels.run(level).result, levels.run(level.dense).result, record["chosen"]
    assert own is not None and dense is not None and chosen is not None
    chosen |= ChosenLevel(
        key=level.key,
        level=level.number,
        seed=level.seed,
        sparsity=own["metrics"]["sparsity"],
        nonzeros=own["metrics"]["nonzeros"],
        dense_nonzeros=dense["metrics"]["nonzeros"],
        bytes=own["metrics"]["bytes"],
        dense_bytes=dense["metrics"]["bytes"],
        latency_ms=exported["latency_ms"],
        dense_latency_ms=exported["dense_latency_ms"],
        speed_up=exported["speed_up"],
        score=own["score"],
        dense_score=dense["score"],
        test_score=exported["test"].get(objective_on_test(context)),
        dense_test_score=exported["dense_test"].get(objective_on_test(context)),
        # Against the dense sizes, since a layer that lost channels holds no zeros.
        layers={name: [left, dense["layers"][name][1]] for name, (left, _) in own["layers"].items()},
    )
    record["state"] = "finished"
    write_experiment(context.writer, record)
    publish_experiment(context.writer, record)
