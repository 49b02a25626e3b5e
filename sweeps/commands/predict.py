"""usage: sweeps predict FOLDER input=FILE output=FILE [key=value ...]

Applies a sweep's model to a table, and writes its cells with the predictions.
A model that forecasts reads series, and writes the points that follow them.

  sweeps predict results/churn-1a2b3c4d input=new.csv output=scored.csv

input       a CSV, TSV, xlsx or Parquet file
output      a .csv, .xlsx or .parquet file
model       best (default), pruned or refit
arm         of a comparison (default: the one that scored best)
code        the folder of the task's module (default: as it was in training)
batch_size  rows at a time (default: 256)
gaps        more numbers that stand for a missing value: gaps=[-999,9999]
strict      false reads a doubtful input as it stands, with a note

For an ambiguous input: sheet, encoding, decimal (point or comma) and
date_order (day_first or month_first).
"""

import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeps.config.words import read_words, refuse_dashes
from sweeps.redaction import redact
from sweeps.results.comparisons import comparison_at
from sweeps.results.folder import SweepFolder
from sweeps.serving import WEIGHTS
from sweeps.serving.model_code import refuse_own_loop, trained_task
from sweeps.serving.table_files import WRITERS, original_cells, with_predictions
from trainables.data.files import Note, Source
from trainables.errors import SettingError
from trainables.storage import Location
from trainables.task import overrides

if TYPE_CHECKING:
    from sweeps.serving.predictor import Predictor
    from trainables.data.tables.columns import Cells

MODELS = WEIGHTS | {"refit": WEIGHTS["best"]}
READER_OPTIONS = ("sheet", "encoding", "decimal", "date_order")


def main(words: Sequence[str]) -> int:
    if not words or {"-h", "--help"} & set(words):
        print(__doc__)
        return 0 if words else 2
    refuse_dashes(words)
    keys = ("input", "output", "model", "arm", "code", "batch_size", "gaps", "strict", *READER_OPTIONS)
    if words[0].partition("=")[0] in keys and "=" in words[0]:
        raise SettingError("The first word must be the sweep's folder. See --help.")
    given = read_words(words[1:], keys)
    source, target = _files(given)
    size = given.get("batch_size", "256")
    if not size.isdecimal() or not int(size):
        raise SettingError(f"batch_size={size} must be a whole number from 1 on.")
    if given.get("strict", "true") not in ("true", "false"):
        raise SettingError(f"strict={given['strict']} must be true or false.")
    part = given.get("model", "best")
    folder, exported = _exported(_sweep_at(words[0], given.get("arm"), part), part)
    predictor = _predictor(folder / MODELS[part], folder, exported, given.get("code"))
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        table, added = _predict(source, given, exported, predictor, int(size))
    _print_notes([warning.message for warning in caught or ()])
    Location(str(target)).write(WRITERS[target.suffix.lower()](table))
    print(f"Wrote {len(table):,} rows to {target}, with {', '.join(added[:10])}.")
    return 0


def _predict(
    source: Path, given: dict[str, str], exported: dict[str, Any], predictor: "Predictor", batch_rows: int
) -> tuple[Any, list[str]]:
    """The table to write, and the names of the columns that the model gave it."""
    from trainables.data.tables import open_table  # pandas is slow to import

    options: dict[str, Any] = {name: given.get(name) for name in READER_OPTIONS}
    strict = given["strict"] == "true" if "strict" in given else predictor.strict
    gaps = given.get("gaps", "").strip("[]").replace(",", " ").split()
    cells = open_table(Source(source, "", strict), **options)
    if not overrides(predictor.task, "inputs"):
        table = predictor.forecast(cells, gaps)
        return table, list(table.columns[1:])
    predictions = predictor.table(_model_columns(cells, exported, predictor, gaps), batch_rows)
    table = with_predictions(original_cells(cells), predictions)
    return table, list(table.columns[-predictions.shape[1] :])


def _print_notes(notes: Sequence[Warning | str]) -> None:
    """Print each note once, however many batches of rows gave it."""
    by_topic: dict[str, str] = {}
    for note in notes:
        by_topic.setdefault(note.topic if isinstance(note, Note) else str(note), str(note))
    for text in by_topic.values():
        print(f"Note: {text}", file=sys.stderr)


def _files(given: dict[str, str]) -> tuple[Path, Path]:
    """The input and the output file."""
    if missing := [key for key in ("input", "output") if key not in given]:
        raise SettingError(f"Give {missing[0]}=FILE. See --help.")
    source, target = (Path(given[key]).expanduser() for key in ("input", "output"))
    if source.exists() and target.exists() and source.samefile(target):
        raise SettingError(f"output={target} is the input, which is never overwritten. Choose another name.")
    if target.suffix.lower() not in WRITERS or target.is_dir() or "://" in given["output"]:
        raise SettingError(f"output={redact(given['output'])} must be a local file ending in {', '.join(WRITERS)}.")
    return source, target


def _sweep_at(place: str, arm: str | None, part: str) -> str:
    """The place itself or, if it holds a comparison, that of an arm's winner."""
    if comparison := comparison_at(place):
        arm, sweep = comparison.arm(arm, part)
        print(f"This is the model of the arm {arm}. To choose another, add arm=NAME.")
        return sweep.root.uri
    if arm:
        raise SettingError(f"arm={arm} has no effect: {redact(place)} holds no comparison. Leave it out.")
    return place


def _exported(place: str, part: str) -> tuple[Location, dict[str, Any]]:
    """The folder of one of a sweep's models, and its record."""
    if part not in MODELS:
        raise SettingError(f"model={part} must be best, pruned or refit.")
    sweep = SweepFolder(Location(os.path.expanduser(place)))
    sweep.require_manifest()
    if (exported := (sweep / part / "export.json").read_json()) is None:
        how = {"best": "to its end", "pruned": "with pruning=imp", "refit": "with refit=true"}[part]
        raise SettingError(f"{redact(place)} has no {part} model. Run the sweep {how}.")
    refuse_own_loop(sweep / part, exported)
    return sweep / part, exported


def _predictor(weights: Location, folder: Location, exported: dict[str, Any], code: str | None) -> "Predictor":
    """Load the model, with the code that it was trained with or that in the folder `code`."""
    target = exported["task"]["_target_"]
    if code is not None and target.startswith("trainables.tasks."):
        raise SettingError(f"code={code} has no effect: {target} is built in. Leave it out.")
    from sweeps.serving.predictor import Predictor

    with trained_task(folder, exported, code) as task:
        if not (overrides(task, "inputs") or overrides(task, "forecast")):
            raise SettingError(
                f"{target} has no method inputs(self, table, state), which turns a table into a batch. "
                "Add it, and give code= the folder that holds the module."
            )
        return Predictor(task, weights)


def _model_columns(cells: "Cells", exported: dict[str, Any], predictor: "Predictor", gaps: list[str]) -> Any:
    """Read the columns as in training. Where the model names its columns, the others are not looked at."""
    from trainables.data.tables import read_columns

    kinds = exported.get("interface", {}).get("columns") or {}
    return read_columns(
        cells,
        columns=[name for names in kinds.values() for name in names],
        text=kinds.get("text", []),
        numbers=kinds.get("numbers", []),
        formats=dict(predictor.task.column_formats(predictor.state)),
        gaps=(*predictor.gaps, *gaps),
    )
