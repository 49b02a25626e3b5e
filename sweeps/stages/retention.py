"""Bounding the disk that checkpoints take, over the whole sweep.

Nothing is lost for good: a run whose checkpoint is gone trains again from its seed if it is ever needed.
"""

import functools

from sweeps.stages.context import Context
from sweeps.stages.pareto import pareto_front
from trainables.storage import Location


def is_checkpoint(name: str) -> bool:
    """Weights that `train.keep_every` asked for, `step-N.safetensors`, are the user's to delete."""
    return name in ("latest.pt", "rewind.safetensors") or name.startswith("best-")


def deletion_order(path: str) -> tuple[bool, str]:
    """`latest.pt` names the best weights, and those stand for the rewind weights. None may outlast what it needs."""
    return not path.endswith("latest.pt"), path


def size_text(size_bytes: float) -> str:
    unit, scale = next((pair for pair in (("GB", 1e9), ("MB", 1e6)) if size_bytes >= pair[1]), ("kB", 1e3))
    return f"{size_bytes / scale:,.1f} {unit}"


def clear_run(folder: Location, script_files: bool = False) -> None:
    for name in sorted(filter(is_checkpoint, folder.names()), key=deletion_order):
        (folder / name).delete()
    for name in ("reports.jsonl", "files") if script_files else ():
        (folder / name).delete()


def delete_unrecorded_trials(context: Context) -> None:
    """A kill can come between a trial's start and its first record. The next trial of that number starts clean."""
    last = max(context.writer.trials, default=-1)
    for number in context.folder.trial_numbers():
        if number > last:
            context.folder.trial(number).delete()


def delete_surplus_checkpoints(context: Context, hopeless: list[int], cleared: set[int]) -> None:
    """`hopeless` lists paused trials, worst first. `cleared` remembers whose checkpoints are gone already."""
    settings, trials = context.config.settings, context.writer.trials
    kept = {trial.number for trial in trials.values() if trial.reruns or trial.values == context.config.baseline}
    if len(settings.objective) > 1:
        kept |= set(pareto_front(context))
    surplus = [trial.number for trial in context.ranking()[max(settings.keep.best, settings.finalists) :]]
    surplus += hopeless[: max(0, len(hopeless) - settings.keep.stopped)]
    surplus += [trial.number for trial in trials.values() if trial.state != "complete" and trial.final]
    # What a script has written is the user's, so it only goes if they have asked for a limit.
    files = settings.own_loop and bool(settings.keep.model_fields_set & {"best", "stopped"})
    for number in set(surplus) - kept - cleared:
        for fold in range(len(trials[number].runs)):
            context.writer.after_trial(number, functools.partial(clear_run, context.folder.run(number, fold), files))
        cleared.add(number)
