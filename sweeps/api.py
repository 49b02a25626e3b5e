"""Sweeps from Python."""

import html
import io
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from search_spaces import SpaceError
from sweeps.config.overrides import Override, parse_overrides
from sweeps.driver import run_sweep
from sweeps.loading import load_config
from sweeps.programs.mappings import plain, read_mapping
from sweeps.redaction import redact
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


def exported_task(folder: Location, code: str | None = None) -> Task:
    """The task of a `best/` or `pruned/` folder."""
    with trained_task(folder, ExportFolder[ModelRecord](folder).require(), code) as task:
        return task


def sweep(
    space: str | os.PathLike[str] | Mapping[str, Any], *overrides: str | Mapping[str, Any], **settings: Any
) -> Result:
    """Do what `python -m sweeps.run` does.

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
    for given in (*overrides, settings):
        if isinstance(given, str):
            parsed += parse_overrides([given])
        else:
            parsed += [Override(key, plain(value, key)) for key, value in given.items()]
    try:
        config = load_config(parsed)
        if config.settings.debug:
            raise SettingError(
                "debug=true is for the command. From Python, use trainables.check_task or trainables.fit."
            )
        return Result(run_sweep(config).root.uri)
    except SpaceError as error:
        raise SettingError(str(error)) from None


def load(folder: str | os.PathLike[str], code: str | os.PathLike[str] | None = None) -> Result:
    """Open a sweep that was run earlier, or is running. Asking for a model runs the task's code."""
    return Result(open_folder(os.fspath(folder)).root.uri, os.path.abspath(code) if code else None)
