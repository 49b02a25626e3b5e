"""What a running sweep shows: a live table on a terminal, and plain lines anywhere else."""

import contextlib
import csv
import io
import os
import shlex
import shutil
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from sweeps.config.checked import Config
from sweeps.redaction import redact
from sweeps.reporting.advice import Advice
from sweeps.results.comparisons import ComparisonFolder, ComparisonSummary, arm_lines, comparison_verdict
from sweeps.results.exports import model_folder
from sweeps.results.folder import SweepFolder
from sweeps.results.records import Summary
from sweeps.results.verdict import deploy_verdict, pruning_verdict, search_verdict, settings_text
from sweeps.results.writer import ResultsWriter
from sweeps.scheduling.status import Line, Status
from trainables.storage import Location

ROWS = 10
COLOURS = {"running": "cyan", "complete": "green", "failed": "red", "diverged": "red"}
QUIET_SECONDS = 30
"""When piped, a line of progress comes at least this often."""


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"


@contextlib.contextmanager
def showing(current: Callable[[], Config], writer: ResultsWriter, status: Status) -> Iterator[Callable[[], None]]:
    """Yields a function to call often. It draws only when something is due. Steering changes the `current` config."""
    console = Console(highlight=False, markup=False, emoji=False)
    live = Live(console=console, auto_refresh=False, transient=True) if sys.stdout.isatty() else None
    drawn = time.monotonic()

    def refresh() -> None:
        nonlocal drawn
        config = current()
        lines = status.lines
        status.lines = []
        if live is None:
            if lines or time.monotonic() - drawn > QUIET_SECONDS:
                headline = _headline(config, writer, status)
                for line in lines or [Line(headline)]:
                    print(f"{line.text}  [{headline}]" if line.kind in ("trial", "failure") else line.text, flush=True)
                drawn = time.monotonic()
            return
        for line in lines:
            if line.kind in ("plain", "failure"):  # the table shows the rest
                console.print(line.text, soft_wrap=True)
        if lines or time.monotonic() - drawn > 0.5:
            live.update(_panel(config, writer, status), refresh=True)
            drawn = time.monotonic()

    with live or contextlib.nullcontext():
        try:
            yield refresh
        finally:
            refresh()


def _headline(config: Config, writer: ResultsWriter, status: Status) -> str:
    limit = config.settings.trial_limit
    parts = [status.stage]
    if status.stage == "searching":
        parts.append(f"{len(writer.trials)}{f' of {limit}' if limit else ''} started")
    if status.leader:
        parts.append(f"leader: trial {status.leader.number} at {status.leader.score:.5g}")
    if (left := status.seconds_left()) is not None:
        parts.append(f"about {duration(left)} left in this stage")
    return ", ".join(parts)


def _panel(config: Config, writer: ResultsWriter, status: Status) -> Group:
    trials = list(writer.trials.values())
    running = [trial for trial in trials if trial.state == "running"]
    objective = config.settings.objective[0]
    complete = [trial for trial in trials if trial.state == "complete"]
    leaders = sorted(complete, key=lambda trial: objective.cost(trial.score or 0.0))[:3]
    recent = sorted((t for t in trials if t.state not in ("running", "complete")), key=lambda t: -(t.ended or 0))
    table = Table(box=None, pad_edge=False, header_style="bold", expand=True)
    for name in ("trial", "state", "epochs", objective.metric):
        table.add_column(Text(name), justify="left" if name == "state" else "right", no_wrap=True)
    table.add_column("settings", no_wrap=True, ratio=1)
    for trial in [*leaders, *running, *recent][:ROWS]:
        short = {key.rpartition(".")[2]: value for key, value in redact(trial.values).items()}
        score = "" if trial.score is None else f"{trial.score:.5g}"
        state = Text(trial.state, COLOURS.get(trial.state, "dim"))
        table.add_row(str(trial.number), state, f"{trial.epochs:.4g}", score, Text(settings_text(short)))
    counts = ", ".join(f"{count} {state}" for state, count in Counter(trial.state for trial in trials).items())
    done = status.done
    bar = ProgressBar(total=None if done is None else 1, completed=done or 0, width=50)
    headline = _headline(config, writer, status)
    heading = Text(headline[0].upper() + headline[1:], "bold")
    return Group(heading, bar, Text(""), table, Text(counts, "dim")) if trials else Group(heading, bar)


def closing_lines(folder: SweepFolder, summary: Summary, advice: list[Advice], tracking_uri: str | None) -> list[str]:
    lines = ["", *_small_tables(folder), *search_verdict(summary)]
    if best := summary["best"]:
        if best["searched"]:
            lines.append(f"Its settings: {settings_text(best['searched'])}")
        joules = best["metrics"].get("joules")
        counts = ", ".join(f"{count} {state}" for state, count in summary["counts"].items())
        lines.append(
            f"Trials: {counts}. The winner's energy: {'not measured' if joules is None else f'{joules:.4g} J'}."
        )
    lines += pruning_verdict(summary) + deploy_verdict(summary)
    if advice:
        lines += ["", "Advice, with overrides to add to this command:"]
        lines += [f"- {one.text}\n    {one.overrides}" for one in advice]
    return [*lines, *_places(folder.root, tracking_uri)]


def comparison_lines(folder: ComparisonFolder, summary: ComparisonSummary, tracking_uri: str | None) -> list[str]:
    notes = [f"Note: {text}" for text in summary["notes"]]
    return ["", *arm_lines(summary), *notes, "", *comparison_verdict(summary), *_places(folder.root, tracking_uri)]


def _places(root: Location, tracking_uri: str | None) -> list[str]:
    """The lines that say where the results are."""
    lines = ["", f"Folder: {redact(root.uri)}"]
    if (root / "report.html").exists():
        lines.append(f"Report: {redact((root / 'report.html').uri)}")
    if tracking_uri is not None and tracking_uri.startswith("http"):
        lines.append(f"MLflow: {redact(tracking_uri)}")
    elif tracking_uri is not None:
        lines.append(f"MLflow: {_sweeps_command()} ui {shlex.quote(f'tracking.uri={redact(tracking_uri)}')}")
    return lines


def _sweeps_command() -> str:
    """The `sweeps` command of this interpreter, as short as it can be typed."""
    if shutil.which("sweeps") == os.path.join(os.path.dirname(sys.executable), "sweeps"):
        return "sweeps"
    relative = os.path.relpath(sys.executable)
    python = sys.executable if relative.startswith("..") else relative
    return f"{shlex.quote(python)} -m sweeps"


def _small_tables(folder: SweepFolder) -> Iterator[str]:
    """The tables of the task's report that fit on a screen, such as its baselines."""
    exported = model_folder(folder, "best").record() or {"report": {}}
    for name, title in exported["report"].items():
        if not name.endswith(".csv"):
            continue
        rows = [
            list(map(_cell, row))
            for row in csv.reader(io.StringIO((folder / "best" / "report" / name).read().decode()))
        ]
        if 1 < len(rows) <= 13 and len(rows[0]) <= 9:
            widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
            yield title[0].upper() + title[1:]
            yield from ("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
            yield ""


def _cell(text: str) -> str:
    with contextlib.suppress(ValueError):
        return f"{float(text):.4g}" if "." in text else text
    return text
