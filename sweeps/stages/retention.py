"""Bounding the disk that checkpoints take, over the whole sweep.

Nothing is lost for good: a run whose checkpoint is gone trains again from its seed if it is ever needed.
"""

from sweeps.stages.context import Context
from sweeps.stages.pareto import pareto_front
from trainables.storage import Location


def is_checkpoint(name: str) -> bool:
    """Weights that `train.keep_every` asked for, `step-N.safetensors`, are the user's to delete."""
    return name == "latest.pt" or name.startswith("best-")


def clear_run(folder: Location) -> None:
    # `latest.pt` goes first: it names the weights, and must never be left without them.
    for name in sorted(filter(is_checkpoint, folder.names()), reverse=True):
        (folder / name).delete()


def delete_surplus_checkpoints(context: Context, hopeless: list[int], cleared: set[int]) -> None:
    """`hopeless` lists paused trials, worst first. `cleared` remembers whose checkpoints are gone already."""
    settings, trials = context.config.settings, context.writer.trials
    kept = {trial.number for trial in trials.values() if trial.reruns or trial.values == context.config.baseline}
    if len(settings.objective) > 1:
        kept |= set(pareto_front(context))
    surplus = [trial.number for trial in context.ranking()[max(settings.keep.best, settings.finalists) :]]
    surplus += hopeless[: max(0, len(hopeless) - settings.keep.stopped)]
    surplus += [trial.number for trial in trials.values() if trial.state != "complete" and trial.final]
    for number in set(surplus) - kept - cleared:
        for fold in range(len(trials[number].runs)):
            clear_run(context.folder.run(number, fold))
            # What a script has written is the user's, so it only goes if they have asked for a limit.
            if settings.own_loop and settings.keep.model_fields_set:
                for name in ("reports.jsonl", "files"):
                    (context.folder.run(number, fold) / name).delete()
        cleared.add(number)
