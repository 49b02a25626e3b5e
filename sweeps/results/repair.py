"""Mending a sweep's folder after files were truncated, overwritten or deleted.

A damaged record that the stages can rebuild is removed here, so that they find it missing and make it again. The two
that they cannot rebuild, the manifest and a trial's values, have spare copies.
"""

from collections.abc import Iterator

from sweeps.results.exports import model_folder
from sweeps.results.folder import SPARE_MANIFEST, SPARE_VALUES, SweepFolder, readable_record
from sweeps.results.trial import Trial


def repair(folder: SweepFolder) -> list[str]:
    """Mend what can be mended. Returns a note for each file that was, or that will be made again."""
    notes = []
    if readable_record(folder / "sweep.json") is None and (spare := readable_record(folder / SPARE_MANIFEST)):
        (folder / "sweep.json").write_json(spare, indent=2)
        notes.append("sweep.json was damaged or missing, and is restored from its spare copy.")
    if folder.read_manifest() is None:
        return notes  # a new folder, or one that is not a sweep's
    return [*notes, *_repair_trials(folder), *_drop_damaged_records(folder), *_invalidate_damaged_exports(folder)]


def _repair_trials(folder: SweepFolder) -> Iterator[str]:
    """Rebuild each unreadable trial.json from values.json, and mark the trial as interrupted.

    Its folds find their own results and checkpoints, so running it again costs little. A damaged values.json is
    rebuilt the other way round, so that it is there when it is needed.
    """
    for number in folder.trial_numbers():
        file = folder.trial(number) / "trial.json"
        spare = folder.trial(number) / SPARE_VALUES
        record = readable_record(file)
        values = readable_record(spare)
        if record is not None and values is None:
            spare.write_json(record["values"])
        elif record is None and values is not None:
            trial = Trial(number, values)
            trial.interrupt()
            file.write_json(trial.to_json())
            yield f"The record of trial {number} was damaged or missing, and is rebuilt from its checkpoints."


def _drop_damaged_records(folder: SweepFolder) -> Iterator[str]:
    records = [
        "summary.json",
        *(f"pruning/{name}/experiment.json" for name in folder.experiment_names()),
        *(f"pruning/levels/{key}/level.json" for key in folder.levels.names()),
    ]
    for name in records:
        if (folder / name).exists() and readable_record(folder / name) is None:
            (folder / name).delete()
            yield f"{name} was damaged, and is made again."


def _invalidate_damaged_exports(folder: SweepFolder) -> Iterator[str]:
    for path in ("best", "refit", *(f"pruning/{name}/pruned" for name in folder.experiment_names())):
        export = model_folder(folder, path)
        if damaged := export.damage():
            export.invalidate()
            yield f"{path}/{damaged} was damaged, changed or missing, so {path}/ is exported again."
