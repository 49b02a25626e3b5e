"""What arms must share to be compared fairly: the objective, the budget, the rows, and the meaning of a score."""

import math
from collections.abc import Mapping
from typing import Any

from sweeps.config.checked import Config
from sweeps.identity.inputs import Fingerprints
from sweeps.protocol import Yardstick
from trainables.errors import SettingError
from trainables.file_fingerprints import ABSENT, Content
from trainables.identity import SPLIT, changed_sets

TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".xlsx", ".npz", ".npy", ".jsonl", ".h5", ".fasta")
ROUNDING = 1e-4
"""Two ways to compute one number differ by less than this share of it."""
EXACTLY = 1e-6


def terms_of(config: Config, trials_started: int = 0) -> dict[str, Any]:
    """The settings that all arms must share. An earlier command may have started more trials than `trials` says."""
    settings = config.settings
    limit = settings.trial_limit
    return {
        "objective": ", ".join(f"{one.metric} ({one.mode})" for one in settings.objective),
        "objective.score": settings.objective[0].score,
        "trials": limit and max(limit, trials_started - len(config.picks)),
        "budget.epochs": settings.budget.epochs,
        "budget.hours": settings.budget.hours,
        "folds.count": settings.folds.count,
        "folds.seed": settings.folds.seed,
    }


def refuse_unsuited(config: Config) -> None:
    """Refuse a sweep that cannot be an arm, whatever the others are."""
    settings = config.settings
    if settings.warm_start:
        problem = "warm_start gives a search more trials to learn from than the budget holds."
        raise SettingError(problem, "warm_start", "Search without it.")
    if config.searches_pruning or settings.pruning.checkpoint:
        problem = "Dense winners are compared, so pruning.* cannot be searched, nor pruning.checkpoint given."
        raise SettingError(problem, "pruning", "One pruning experiment compares several: pruning.schedule=[...].")


def refuse_other_terms(terms: Mapping[str, Mapping[str, Any]]) -> None:
    """Refuse arms whose `terms_of` differ from the control's, which is the first."""
    (control, expected), *others = terms.items()
    for name, own in others:
        differences = [
            f"{key} is {_shown(expected[key])} in {control}, and {_shown(value)} in {name}"
            for key, value in own.items()
            if value != expected[key]
        ]
        _refuse(control, name, differences, "Run both with the same values. A larger budget extends a sweep.")


def refuse_other_yardsticks(
    yardsticks: Mapping[str, Yardstick | None], files: Mapping[str, Fingerprints], metric: str
) -> list[str]:
    """Refuse arms that are not scored on the control's rows, or not by its loss. Returns notes on those that pass.

    An arm whose rows the sweep does not hold has no yardstick. Then only the tables that its settings name are known,
    and it can only be compared with its like.
    """
    (control, expected), *others = yardsticks.items()
    notes = []
    for name, own in others:
        tables = _other_tables(files[control], files[name])
        if (own is None) != (expected is None):
            task, other = (control, name) if own is None else (name, control)
            reason = (
                f"{task} is scored on rows that the sweep holds out, and {other} scores itself on rows that it picks, "
                "which may also have picked its best epoch"
            )
            _refuse(control, name, [reason], "Make both a task, or both a script or function with the same split.")
        if own is None or expected is None:
            _refuse(control, name, tables, "Give both the same data.")
            continue
        if rows := _other_rows(expected, own):
            if not _only_inputs_differ(expected, own, files[control], files[name]):
                way_out = "Give both the same data and folds.*. To vary the inputs, change them in the model."
                _refuse(control, name, [*rows, *tables], way_out)
            notes.append(f"{name} makes other inputs than {control} of the same files, for the same rows and targets.")
        if _has_other_loss(expected, own):
            reason = f"{metric} is computed in another way, so the same model would get two scores"
            way_out = "Rank on what the arms share, such as a metric of the task's score: objective.metric=val/NAME."
            _refuse(control, name, [reason], way_out)
    return notes


def _refuse(control: str, name: str, differences: list[str], way_out: str) -> None:
    if differences:
        listed = "".join(f"\n  {text}" for text in differences)
        raise SettingError(f"{control} and {name} cannot be compared fairly:{listed}\n{way_out}")


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def _other_rows(first: Yardstick, second: Yardstick) -> list[str]:
    """A sentence for each set of rows that differs. What a stream trains on is the arm's own affair."""
    names = sorted(first.rows.keys() | second.rows.keys())
    if first.is_stream and second.is_stream:
        names = [name for name in names if name != "train"]
    differing = [name for name in names if _differs_in(name, first, second)]
    texts = {SPLIT: "the rows are split in another way", "train": "the task's data() returns other rows"}
    return [texts.get(name, f"the rows of the {name} set differ") for name in differing]


def _differs_in(name: str, first: Yardstick, second: Yardstick) -> bool:
    return name not in first.rows or bool(changed_sets({name: first.rows[name]}, second.rows))


def _only_inputs_differ(first: Yardstick, second: Yardstick, files: Fingerprints, other_files: Fingerprints) -> bool:
    """Whether both read the same files, and have the same targets in the same split, as with other features."""
    contents = _contents(files)
    other_contents = _contents(other_files)
    if not contents or len(contents) != len(other_contents) or _unmatched(contents, other_contents):
        return False
    if _differs_in(SPLIT, first, second) or first.targets.keys() != second.targets.keys():
        return False
    return all(_agree(total, second.targets[name], EXACTLY) for name, total in first.targets.items())


def _has_other_loss(first: Yardstick, second: Yardstick) -> bool:
    """Whether the objective is a loss that is seen to differ: for the same outputs, or for the same untrained model."""
    if not (first.is_loss or second.is_loss):
        return False
    if first.loss_of_fixed_outputs is not None and second.loss_of_fixed_outputs is not None:
        return not _agree(first.loss_of_fixed_outputs, second.loss_of_fixed_outputs)
    has_same_weights = _agree(first.untrained_weights, second.untrained_weights, EXACTLY)
    has_same_outputs = _agree(first.untrained_outputs, second.untrained_outputs, EXACTLY)
    return has_same_weights and has_same_outputs and not _agree(first.untrained_loss, second.untrained_loss)


def _agree(first: float | None, second: float | None, rounding: float = ROUNDING) -> bool:
    return first is not None and second is not None and math.isclose(first, second, rel_tol=rounding)


def _contents(found: Fingerprints) -> dict[str, Content]:
    """The content of each file or folder of data, by the word that names it."""
    records = [one for one in found["files"] if one["sample"] != ABSENT and one["key"] != "train.init_from"]
    return {f"{one['key']}={one['path']}": Content(one["sample"], one["rest"]) for one in records}


def _unmatched(contents: Mapping[str, Content], others: Mapping[str, Content]) -> list[str]:
    return [word for word, content in contents.items() if not any(map(content.matches, others.values()))]


def _other_tables(first: Fingerprints, second: Fingerprints) -> list[str]:
    """A sentence, if each arm reads a table that the other does not. One more table, as of embeddings, is a change."""
    contents = _contents(first)
    other_contents = _contents(second)
    own = [word for word in _unmatched(contents, other_contents) if word.lower().endswith(TABLE_SUFFIXES)]
    other = [word for word in _unmatched(other_contents, contents) if word.lower().endswith(TABLE_SUFFIXES)]
    return [f"the content of {own[0]} is not that of {other[0]}"] if own and other else []
