"""Sweeps from Python."""

import html
import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from search_spaces import SpaceError
from sweeps.arms import read_arms
from sweeps.comparing.driver import compare_finished, run_comparison
from sweeps.config.overrides import Override, parse_overrides
from sweeps.driver import run_sweep
from sweeps.loading import load_config
from sweeps.programs.mappings import read_mapping, read_setting
from sweeps.redaction import redact
from sweeps.results.comparisons import ComparisonFolder, ComparisonSummary, comparison_at, comparison_verdict
from sweeps.results.exports import ExportFolder, ModelRecord, model_folder
from sweeps.results.folder import SweepFolder, open_folder
from sweeps.results.records import Summary
from sweeps.results.verdict import pruning_verdict, search_verdict, settings_text
from sweeps.serving.model_code import trained_task
from trainables.errors import SettingError
from trainables.storage import Location
from trainables.task import Task

if TYPE_CHECKING:
    import pandas as pd
    from torch import nn

SHOWN_TRIALS = 20


@dataclass(frozen=True)
class Result:
    """A sweep's folder, read on demand. `code` is a folder to use instead of the code that trained the models."""

    folder: str
    code: str | None = None

    @property
    def summary(self) -> Summary:
        """The content of `summary.json`."""
        if (summary := SweepFolder(Location(self.folder)).read_summary()) is None:
            raise SettingError(f"{self.folder} has no winner yet. Run its command to the end.")
        return summary

    @property
    def trials(self) -> "pd.DataFrame":
        """`trials.csv`, with the searched values as they were given."""
        trials = {trial.number: trial for trial in SweepFolder(Location(self.folder)).read_trials()}
        table = self._table("trials.csv")
        for key in SweepFolder(Location(self.folder)).require_manifest()["search"].keys() & set(table.columns):
            table[key] = [trials[number].values.get(key) for number in table["trial"]]
        return table

    @property
    def pruning(self) -> "pd.DataFrame":
        """`pruning.csv`."""
        return self._table("pruning.csv")

    @property
    def model(self) -> "nn.Module":
        """The winner, as the task's own class, in eval mode on the CPU."""
        return self._model("best", "model.safetensors")

    @property
    def pruned_model(self) -> "nn.Module":
        """The chosen pruning level, in the same form as `model`. It may have fewer channels."""
        return self._model("pruned", "model.sparse.safetensors")

    def __str__(self) -> str:
        table = self._leaders().to_string(index=False, float_format="{:.5g}".format, na_rep="")
        return "\n".join([*self._verdict(), "", table, "", self._footer()])

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        table = self._leaders().to_html(index=False, float_format="{:.5g}".format, na_rep="", border=0)
        lead, *rest = (html.escape(line, quote=False) for line in self._verdict())
        lines = [f"<p><b>{lead}</b></p>", *(f"<p>{line}</p>" for line in rest)]
        return "\n".join([*lines, table, f"<p>{html.escape(self._footer())}</p>"])

    def _verdict(self) -> list[str]:
        if (summary := SweepFolder(Location(self.folder)).read_summary()) is None:
            return ["No winner yet."]
        searched = summary["best"]["searched"] if summary["best"] else {}
        settings = [f"Its settings: {settings_text(searched)}"] if searched else []
        return [*search_verdict(summary), *settings, *pruning_verdict(summary)] or ["No winner yet."]

    def _leaders(self) -> "pd.DataFrame":
        """The complete trials, best first, and then the others."""
        import pandas as pd

        folder = SweepFolder(Location(self.folder))
        if not (folder / "trials.csv").exists():
            return pd.DataFrame()
        manifest = folder.require_manifest()
        table = self.trials
        for key in manifest["search"].keys() & set(table.columns):
            table[key] = [redact(value, key) for value in table[key]]
        table = table.sort_values("score", ascending=manifest["objective"][0]["mode"] == "min", kind="stable")
        table = table.sort_values("state", key=lambda states: states != "complete", kind="stable")
        return table.head(SHOWN_TRIALS)

    def _footer(self) -> str:
        count = len(SweepFolder(Location(self.folder)).trial_numbers())
        shown = f"The first {SHOWN_TRIALS} of {count} trials are shown. " if count > SHOWN_TRIALS else ""
        return f"{shown}Folder: {redact(self.folder)}"

    def _table(self, name: str) -> "pd.DataFrame":
        import pandas as pd

        if not (Location(self.folder) / name).exists():
            raise SettingError(f"{self.folder} has no {name}.")
        return pd.read_csv(io.BytesIO((Location(self.folder) / name).read()))

    def _model(self, part: str, name: str) -> "nn.Module":
        from trainables.fitting import load_model

        folder = model_folder(SweepFolder(Location(self.folder)), part)
        with trained_task(folder.location, folder.require(), self.code) as task:
            return load_model(task, (folder / name).uri)


class ComparisonResult(Result):
    """A comparison's folder. `summary` has the outcome, and the models are those of the arm that scored best."""

    @property
    def summary(self) -> ComparisonSummary:  # type: ignore[override]
        """The content of `summary.json`."""
        if (summary := self._comparison.read_summary()) is None:
            raise SettingError(f"{self.folder} has no outcome yet. Run its command to the end.")
        return summary

    @property
    def arms(self) -> dict[str, Result]:
        """Each arm's own sweep, the control first."""
        return {name: Result(sweep.root.uri, self.code) for name, sweep in self._comparison.arms().items()}

    @property
    def trials(self) -> "pd.DataFrame":
        """The trials of all arms, with the column `arm`."""
        return self._joined({name: arm.trials for name, arm in self.arms.items()})

    @property
    def pruning(self) -> "pd.DataFrame":
        """The pruning levels of all arms, with the column `arm`."""
        return self._joined({name: arm.pruning for name, arm in self.arms.items()})

    @property
    def _comparison(self) -> ComparisonFolder:
        return ComparisonFolder(Location(self.folder))

    @staticmethod
    def _joined(tables: Mapping[str, "pd.DataFrame"]) -> "pd.DataFrame":
        import pandas as pd

        return pd.concat(tables, names=["arm"]).reset_index(level="arm").reset_index(drop=True)

    def _verdict(self) -> list[str]:
        summary = self._comparison.read_summary()
        return comparison_verdict(summary) if summary else ["No outcome yet."]

    def _leaders(self) -> "pd.DataFrame":
        """Each arm's winner, with its score on the fresh seeds."""
        import pandas as pd

        arms = (self._comparison.read_summary() or {"arms": []})["arms"]
        return pd.DataFrame(
            {"arm": one["arm"], "score": one["score"], "trial": one["trial"]} | one["searched"] for one in arms
        )

    def _footer(self) -> str:
        return f"Folder: {redact(self.folder)}"

    def _model(self, part: str, name: str) -> "nn.Module":
        return Result(self._comparison.arm(part=part)[1].root.uri, self.code)._model(part, name)


def exported_task(folder: Location, code: str | None = None) -> Task:
    """The task of a `best/` or `pruned/` folder."""
    with trained_task(folder, ExportFolder[ModelRecord](folder).require(), code) as task:
        return task


def sweep(
    space: str | os.PathLike[str] | Mapping[str, Any], *overrides: str | Mapping[str, Any], **settings: Any
) -> Result:
    """Do what `sweeps run` does.

    A space that is a mapping may have a task's instance as its `task`, or a callable as its `function`, also from a
    notebook.

    Overrides are words as on the command line, mappings by dotted key, or keywords: `sweep("pfn", "train.lr=1e-3",
    {"task.width": 64}, trials=8)`. Raises `trainables.SettingError` for bad input, and `SweepError` if there is no
    winner. A Ray that this process has already started is used, and left running.
    """
    if not isinstance(space, str | os.PathLike | Mapping):
        key = "task" if isinstance(space, Task) else "function"
        raise SettingError(f"A space is a name, a path or a mapping, such as {{'{key}': ..., 'search': {{...}}}}.")
    parsed = [Override("space", read_mapping(space) if isinstance(space, Mapping) else os.fspath(space))]
    parsed += _overrides(*overrides, settings)
    try:
        if arms := read_arms(parsed):
            _refuse_debug(arms[0].composed.tree.get("debug"))
            return ComparisonResult(run_comparison(arms).root.uri)
        config = load_config(parsed)
        _refuse_debug(config.settings.debug)
        return Result(run_sweep(config).root.uri)
    except SpaceError as error:
        raise SettingError(str(error)) from None


def compare_sweeps(*sweeps: Result | str | os.PathLike[str], **settings: Any) -> ComparisonResult:
    """Do what `sweeps compare` does, for finished sweeps or their folders. The first is the control."""
    places = [one.folder if isinstance(one, Result) else os.fspath(one) for one in sweeps]
    return ComparisonResult(compare_finished(places, _overrides(settings)).root.uri)


def _overrides(*given: str | Mapping[str, Any]) -> list[Override]:
    parsed = []
    for one in given:
        if isinstance(one, str):
            parsed += parse_overrides([one])
        else:
            parsed += [Override(key, read_setting(key, value)) for key, value in one.items()]
    return parsed


def _refuse_debug(debug: bool | None) -> None:
    if debug:
        raise SettingError("debug=true is for the command. From Python, use trainables.check_task or trainables.fit.")


def load(folder: str | os.PathLike[str], code: str | os.PathLike[str] | None = None) -> Result:
    """Open a sweep or comparison that was run earlier, or is running. Asking for a model runs the task's code."""
    code = os.path.abspath(code) if code else None
    if comparison := comparison_at(os.fspath(folder)):
        return ComparisonResult(comparison.root.uri, code)
    return Result(open_folder(os.fspath(folder)).root.uri, code)
