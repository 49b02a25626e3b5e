"""The export stage: the winner's weights, its test score and the task's report."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

from sweeps.config.identity import digest
from sweeps.errors import SweepError
from sweeps.redaction import redact
from sweeps.results.repair import checksums, is_whole
from sweeps.results.spaces import trial_space
from sweeps.results.trial import Trial
from sweeps.stages.context import Context
from trainables.storage import Location


def objective_on_test(context: Context) -> str:
    """The objective's name on the test set: `val/fit/loss` becomes `test/fit/loss`."""
    return "test/" + context.objective.metric.partition("/")[2]


def note_failed_checks(context: Context, exported: dict[str, Any]) -> None:
    """A file that missed its score when it was written stays in the notes of every later command."""
    for found in exported.get("checks", {}).values():
        if found.get("note"):
            context.status.note(found["note"])


def export_winner(context: Context, trial: Trial, weights: Callable[[], Location] | None = None) -> None:
    """Fill `best/`, unless it already holds this winner. `weights` gives a file in place of the trial's folds."""
    best, manifest = context.folder / "best", context.writer.manifest
    mark = {"trial": trial.number, "problem": digest(manifest["changes"])}
    stored = (best / "export.json").read_json()
    if stored and mark.items() <= stored.items() and (best / "model.safetensors").exists():
        note_failed_checks(context, stored)
        return
    context.status.begin("saving the winner")
    files = [weights().uri] if weights else [fold_weights(context, trial, fold).uri for fold in range(len(trial.runs))]
    refit_file = train_on_all_rows(context, trial).uri if len(files) > 1 else None
    # Sweeps of the first release kept no count, but had scored the test set if they had an export.
    manifest.setdefault("test_scorings", 1 if stored else 0)
    context.writer.save_manifest()
    for described in (context.folder / "summary.json", best / "export.json"):
        described.delete()  # neither may outlast the model that it describes
    best.delete()
    recipe = context.config.recipe(trial.values)
    arguments = {"train": recipe.train, "folds": files, "refit": refit_file, "folder": best.uri}
    exported = context.run(context.job("export", "saving the winner", recipe, arguments))
    exported["files"] = checksums(best)
    (best / "space.yaml").write(trial_space(context.config, trial.values))
    manifest["test_scorings"] += 1
    context.writer.save_manifest()
    (best / "export.json").write_json(
        mark | exported | {"code": redact(context.config.code), "task": context.config.stored_task(recipe)}, indent=2
    )
    context.folder.run(trial.number, None).delete()


def score_baseline(context: Context, winner: Trial) -> dict[str, float]:
    """The baseline's metrics on the test set. With folds it is first trained on all rows, as the winner was."""
    baseline, winners = context.baseline(), (context.folder / "best" / "export.json").read_json()["test"]
    if baseline is winner:
        return winners
    if not winners or baseline is None or baseline.state != "complete":
        return {}
    file, problem = context.folder.trial(baseline.number) / "test.json", digest(context.writer.manifest["changes"])
    if (stored := file.read_json()) and stored["problem"] == problem:
        return stored["test"]
    recipe, folds = context.config.recipe(baseline.values), len(baseline.runs)
    try:
        weights = train_on_all_rows(context, baseline) if folds > 1 else fold_weights(context, baseline, 0)
        arguments = {"train": recipe.train, "file": weights.uri, "fold": None if folds > 1 else 0}
        metrics = context.run(context.job("test", "scoring the baseline", recipe, arguments))
    except SweepError as error:  # the winner is saved, and must still get its summary
        context.status.note(f"The baseline has no test score. {str(error).splitlines()[-1]}")
        return {}
    file.write_json({"problem": problem, "test": metrics})
    context.folder.run(baseline.number, None).delete()
    return metrics


def fold_weights(context: Context, trial: Trial, fold: int) -> Location:
    """If they are gone or damaged, the fold trains again. Its score is taken anew, since it must belong to them."""
    folder, run = context.folder.run(trial.number, fold), trial.runs[fold]
    if not is_whole(folder / run.weights):
        result = context.run(context.train_job(f"trial {trial.number}", trial, fold))
        if result["state"] != "complete":
            raise SweepError(f"Trial {trial.number} did not complete when it was trained again: {result['reason']}.")
        run.result = result
        context.writer.save_trial(trial)
    return folder / run.weights


def train_on_all_rows(context: Context, trial: Trial) -> Location:
    result = context.run(context.train_job("the refit on all rows", trial, None, refit=refit_plan(trial)))
    if result["state"] != "complete":
        raise SweepError(f"The refit of trial {trial.number} on all rows diverged: {result['reason']}.")
    return context.folder.run(trial.number, None) / result["weights"]


def refit_plan(trial: Trial) -> dict[str, Any]:
    """As long as the folds took to reach their best, on average, with the plateau cuts of the fold nearest to that."""
    lengths = [run.result["best_epoch"] or 0.0 for run in trial.runs if run.result]
    epochs = statistics.fmean(lengths)
    history = trial.runs[min(range(len(lengths)), key=lambda fold: abs(lengths[fold] - epochs))].history
    # A report gives the rate of the updates before it.
    pairs = itertools.pairwise(history)
    return {
        "epochs": epochs,
        "rates": [(before["epoch"], now["metrics"]["train/lr"]) for before, now in pairs if before["warm"]],
    }
