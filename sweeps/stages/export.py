"""The export stage: the winner's weights, its test score and the task's report."""

import itertools
import statistics
from collections.abc import Iterator
from typing import Any

from sweeps.config.identity import digest
from sweeps.errors import SweepError
from sweeps.protocol import Job, Outcome
from sweeps.redaction import redact
from sweeps.results.spaces import trial_space
from sweeps.results.trial import Trial
from sweeps.stages.context import Context
from sweeps.stages.dispatch import PendingJob, Stage, each, result_of
from trainables.storage import Location


def needed(job: Job, into: dict[str, Any]) -> PendingJob:
    """An order whose failure ends the sweep, and whose result is put into a dict."""
    return PendingJob(job, lambda outcome: into.update(result_of(job, outcome)))


def export_stages(context: Context, trial: Trial, weights: Location | None = None) -> Iterator[Stage]:
    """Fill `best/`, unless it already holds this winner: the test set is scored once. `weights` replace the folds'."""
    best = context.folder / "best"
    mark = {"trial": trial.number, "problem": digest(context.writer.manifest["changes"])}
    stored = (best / "export.json").read_json()
    if stored and mark.items() <= stored.items() and (best / "model.safetensors").exists():
        return
    context.status.begin("saving the winner")
    if weights is None:
        yield each(_retrain(context, trial, fold) for fold in range(len(trial.runs)) if not _has(context, trial, fold))
    files = [weights.uri] if weights else [_file(context, trial, fold).uri for fold in range(len(trial.runs))]
    refit: dict[str, Any] = {}
    if len(files) > 1:
        job = context.train_job("the refit on all rows", trial, None, refit=_refit(trial))
        yield each([needed(job, refit)])
        if refit["state"] != "complete":
            raise SweepError(f"The refit of trial {trial.number} on all rows diverged: {refit['reason']}.")
    recipe = context.config.recipe(trial.values)
    refit_file = (context.folder.run(trial.number, None) / refit["weights"]).uri if refit else None
    exported: dict[str, Any] = {}
    for described in (context.folder / "summary.json", best / "export.json"):
        described.delete()  # neither may outlast the model that it describes
    best.delete()
    arguments = {"train": recipe.train, "folds": files, "refit": refit_file, "folder": best.uri}
    yield each([needed(context.job("export", "saving the winner", recipe, arguments), exported)])
    (best / "space.yaml").write(trial_space(context.config, trial.values))
    (best / "export.json").write_json(
        mark | exported | {"code": redact(context.config.code), "task": context.config.stored_task(recipe)}, indent=2
    )
    context.folder.run(trial.number, None).delete()


def _file(context: Context, trial: Trial, fold: int) -> Location:
    return context.folder.run(trial.number, fold) / (trial.runs[fold].result or {})["weights"]


def _has(context: Context, trial: Trial, fold: int) -> bool:
    return _file(context, trial, fold).exists()


def _retrain(context: Context, trial: Trial, fold: int) -> PendingJob:
    """Its weights were cleaned away before it won. The score is taken again, since it must belong to the weights."""
    job = context.train_job(f"trial {trial.number}", trial, fold)

    def ended(outcome: Outcome) -> None:
        if (result := result_of(job, outcome))["state"] != "complete":
            raise SweepError(f"Trial {trial.number} did not complete when it was trained again: {result['reason']}.")
        trial.runs[fold].result = result
        context.writer.save_trial(trial)

    return PendingJob(job, ended)


def _refit(trial: Trial) -> dict[str, Any]:
    """As long as the folds took to reach their best, on average, with the plateau cuts of the fold nearest to that."""
    lengths = [(run.result or {})["best_epoch"] for run in trial.runs]
    epochs = statistics.fmean(lengths)
    history = trial.runs[min(range(len(lengths)), key=lambda fold: abs(lengths[fold] - epochs))].history
    # A report gives the rate of the updates before it.
    pairs = itertools.pairwise(history)
    return {
        "epochs": epochs,
        "rates": [(before["epoch"], now["metrics"]["train/lr"]) for before, now in pairs if before["warm"]],
    }
