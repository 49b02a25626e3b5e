"""python -m sweeps.predict FOLDER input=FILE output=FILE [key=value ...]

Applies a sweep's model to a table, and writes its cells with the predictions beside them.
A model that forecasts reads series instead, and writes the points that follow them.
input       a CSV, TSV, xlsx or Parquet file
output      a .csv, .xlsx or .parquet file
model       best (default), pruned or refit
code        the folder with the task's module (default: the code that the model was trained with)
batch_size  rows at a time (default: 256)
sheet, encoding, decimal (point or comma), date_order (day_first or month_first): for an input that is ambiguous
"""

import os
import sys
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from sweeps.config.words import read_words
from sweeps.redaction import redact
from sweeps.results.folder import SweepFolder
from sweeps.serving import WEIGHTS
from sweeps.serving.model_code import refuse_own_loop, trained_task
from sweeps.serving.table_files import WRITERS, original_cells, with_predictions
from trainables.data.files import Source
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
    keys = ("input", "output", "model", "code", "batch_size", *READER_OPTIONS)
    if words[0].partition("=")[0] in keys and "=" in words[0]:
        raise SettingError("The first word must be the sweep's folder. See --help.")
    given = read_words(words[1:], keys)
    source, target = _files(given)
    if not (size := given.get("batch_size", "256")).isdecimal() or not int(size):
        raise SettingError(f"batch_size={size} must be a whole number from 1 on.")
    folder, exported = _exported(words[0], part := given.get("model", "best"))
    predictor = _predictor(folder / MODELS[part], folder, exported, given.get("code"))
    options: dict[str, Any] = {name: given.get(name) for name in READER_OPTIONS}
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        if overrides(predictor.task, "inputs"):
            table, added = _predicted_rows(source, options, exported, predictor, int(size))
        else:
            table = predictor.forecast(source, option_prefix="", **options)
            added = list(table.columns[1:])
    # Each batch of rows can repeat a note, with examples of its own.
    notes: dict[str, str] = {}
    for text in (str(warning.message) for warning in caught or ()):
        notes.setdefault(text.partition(", such as ")[0], text)
    for text in notes.values():
        print(f"Note: {text}", file=sys.stderr)
    Location(str(target)).write(WRITERS[target.suffix.lower()](table))
    print(f"Wrote {len(table):,} rows to {target}, with {', '.join(added[:10])}.")
    return 0


def _predicted_rows(
    source: Path, options: dict[str, Any], exported: dict[str, Any], predictor: "Predictor", batch_rows: int
) -> tuple[Any, list[str]]:
    """The input's cells with the predictions, and the names of the columns that those added."""
    from trainables.data.tables import open_table  # pandas is slow to import

    cells = open_table(Source(source, ""), **options)
    predictions = predictor.table(_model_columns(cells, exported, predictor), batch_rows)
    table = with_predictions(original_cells(cells), predictions)
    return table, list(table.columns[-predictions.shape[1] :])


def _files(given: dict[str, str]) -> tuple[Path, Path]:
    if missing := [key for key in ("input", "output") if key not in given]:
        raise SettingError(f"Give {missing[0]}=FILE. See --help.")
    source, target = (Path(given[key]).expanduser() for key in ("input", "output"))
    if source.exists() and target.exists() and source.samefile(target):
        raise SettingError(f"output={target} is the input, which is never overwritten. Choose another name.")
    if target.suffix.lower() not in WRITERS or target.is_dir() or "://" in given["output"]:
        raise SettingError(f"output={redact(given['output'])} must be a local file ending in {', '.join(WRITERS)}.")
    return source, target


def _exported(place: str, part: str) -> tuple[Location, dict[str, Any]]:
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


def _model_columns(cells: "Cells", exported: dict[str, Any], predictor: "Predictor") -> Any:
    """Where the model names its columns, they are read as in training, and the others are not looked at."""
    from trainables.data.tables import find_columns, read_columns

    kinds = exported.get("interface", {}).get("columns") or {}
    columns = [name for names in kinds.values() for name in names]
    text, numbers = kinds.get("text", []), kinds.get("numbers", [])
    state = predictor.state
    formats = dict(state.get("column_formats", {})) if isinstance(state, Mapping) else {}
    if any(base.__module__.startswith("trainables.tasks.tabular.") for base in type(predictor.task).__mro__):
        # That task matches text to its vocabularies, which its older models have too. It must tell NA from a gap.
        formats |= {name: {"kind": "text", "na_is_a_code": True} for name in text}
        table = read_columns(cells, columns, text, numbers, formats=formats)
        return table.fillna(dict.fromkeys(find_columns(table, text, cells.source.path), ""))
    return read_columns(cells, columns, text, numbers, formats=formats)
