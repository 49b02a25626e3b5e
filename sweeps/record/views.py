"""The folder's records as MLflow runs. Nothing here imports MLflow."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from sweeps.record.folder import SweepFolder
from sweeps.record.secrets import hide
from sweeps.record.trial import Trial
from sweeps.record.verdict import pruning_verdict, search_verdict
from trainables.storage import Location

Point = tuple[str, float, int, int]
"""A metric's name, value, time in milliseconds, and step."""

MAX_TEXT = 6000
STATUSES = {
    "running": "RUNNING",
    "complete": "FINISHED",
    "finished": "FINISHED",
    "failed": "FAILED",
    "diverged": "FAILED",
}
"""Whatever else ended early, stopped trials included, is KILLED. The tag `state` has our own word."""


@dataclass
class RunView:
    """`curve` only grows, at its end if `ordered`. `figures` are single values. `artifacts=None` changes none."""

    key: str
    name: str
    state: str
    started: float
    ended: float | None = None
    parent: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, Any] = field(default_factory=dict)
    curve: list[Point] = field(default_factory=list)
    figures: dict[str, float | None] = field(default_factory=dict)
    artifacts: dict[str, Location] | None = None
    ordered: bool = True

    @property
    def status(self) -> str:
        return STATUSES.get(self.state, "KILLED")


def safe_key(name: str) -> str:
    """A name that MLflow takes. One that had to change gets a suffix, so that `acc@1` and `acc_1` stay apart."""
    cleaned = "/".join(re.sub(r"[^\w .-]|^\.+", "_", part) or "_" for part in name.split("/"))[:240]
    return name if cleaned == name else f"{cleaned}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def safe_text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT - 30]}... ({len(text)} characters)"


def _curve(history: list[dict[str, Any]], prefix: str = "") -> list[Point]:
    return [
        (prefix + name, value, int(report["time"] * 1000), report["step"])
        for report in history
        for name, value in {"epoch": report["epoch"], **report["metrics"]}.items()
    ]


def _files(folder: Location, prefix: str) -> dict[str, Location]:
    return {f"{prefix}/{name}": folder / name for name in folder.files() if not name.endswith(".partial")}


def sweep_view(folder: SweepFolder, manifest: Mapping[str, Any]) -> RunView:
    view = RunView("sweep", manifest["name"], manifest["state"], manifest["created"], params=manifest["settings"])
    view.tags = {"folder": hide(folder.root.uri), "objective": manifest["objective"], "search": manifest["search"]}
    view.tags |= {"versions": manifest["versions"], "mlflow.source.git.commit": manifest["git_commit"]}
    summary = folder.read_summary()
    if summary and (best := summary["best"]):
        view.tags |= {"best_trial": best["trial"]} | {f"best.{key}": value for key, value in best["searched"].items()}
        view.tags["mlflow.note.content"] = "\n\n".join([*search_verdict(summary), *pruning_verdict(summary)])
        view.figures = {f"best_{name}": best[name] for name in ("score", "confirmed_score", "test_score")}
        view.figures["baseline_score"] = summary["baseline"] and summary["baseline"]["score"]
    if manifest["state"] != "running":
        names = ("summary.json", "trials.csv", "config.yaml", "report.html")
        view.artifacts = {name: folder / name for name in names if (folder / name).exists()} | _files(
            folder / "best", "best"
        )
    return view


def trial_view(
    folder: SweepFolder, manifest: Mapping[str, Any], trial: Trial, summary: Mapping[str, Any] | None
) -> RunView:
    """A trial's parameters are its searched settings alone: the constants are on the parent.

    With a `summary`, the sweep has ended, and the weights that the folder has kept become artifacts.
    """
    view = RunView(f"trials/{trial.number}", f"trial {trial.number}", trial.state, trial.started, trial.ended, "sweep")
    view.params, view.tags = hide(trial.values), {"trial": trial.number, "reason": trial.reason}
    folded = manifest["folds"] > 1
    for fold, run in enumerate(trial.runs):
        view.curve += _curve(run.history, f"fold-{fold}/" if folded else "")
    if trial.state != "running":
        # Only a complete trial has a `score`, so that sorting by it never mixes in partial ones.
        score = "score" if trial.state == "complete" else "partial_score"
        view.figures = {score: trial.score, "score_std": trial.spread, "epochs": trial.epochs, "seconds": trial.seconds}
        view.figures |= {name: value for name, value in trial.metrics().items() if "/" not in name}
    if trial.traceback:
        view.tags["traceback"] = trial.traceback[-MAX_TEXT:]
    if summary and summary["best"]:
        view.tags["winner"] = summary["best"]["trial"] == trial.number
        finalists = (summary["confirmation"] or {"finalists": []})["finalists"]
        view.figures["confirmed_score"] = next((one["mean"] for one in finalists if one["trial"] == trial.number), None)
        runs = enumerate(trial.runs if trial.state == "complete" else ())
        files = {f"fold-{n}/" * folded: folder.run(trial.number, n) / (run.result or {})["weights"] for n, run in runs}
        view.artifacts = {
            f"checkpoint/{prefix}model.safetensors": file for prefix, file in files.items() if file.exists()
        }
    return view


def experiment_views(folder: SweepFolder, manifest: Mapping[str, Any], record: Mapping[str, Any]) -> Iterator[RunView]:
    """A parent with a child for each level. On the parent, each chain is a series whose step is the sparsity in 0.01%."""
    key, place = f"pruning/{record['name']}", folder / "pruning" / record["name"]
    state = manifest["state"] if record["state"] == "running" else record["state"]
    parent = RunView(key, f"{manifest['name']} pruning {record['name']}", state, record["started"], ordered=False)
    parent.params = {f"pruning.{name}": value for name, value in record["settings"].items()} | {
        "trial": record["trial"]
    }
    if record["state"] == "finished":
        parent.figures = {name: value for name, value in record["chosen"].items() if isinstance(value, int | float)}
        parent.artifacts = _files(place / "pruned", "pruned") | {n: place / n for n in ("pruning.csv", "pruning.png")}
    children, stamp = {}, int(record["started"] * 1000)
    for row in record["rows"]:
        chain = (
            f"trial-{row['trial']}"
            if record["name"] == "search"
            else f"{row['schedule']}/{row['control']}/seed-{row['seed']}"
        )
        if row["state"] == "complete":
            parent.curve.append((f"score_by_sparsity/{chain}", row["score"], stamp, round(row["sparsity"] * 10_000)))
        if row["key"] not in children:
            children[row["key"]] = _level_view(folder, key, row, state)
    yield from (parent, *children.values())


def _level_view(folder: SweepFolder, parent: str, row: Mapping[str, Any], experiment_state: str) -> RunView:
    stored = folder.read_level(row["key"]) or {"history": [], "result": None, "started": 0}
    schedule, control = (row["schedule"], row["control"]) if row["level"] else ("dense", "none")
    name = f"level {row['level']} {schedule}{f' {control}' * (control != 'none')} seed {row['seed']}"
    state = row["state"] if row["state"] != "running" or experiment_state == "running" else "paused"
    view = RunView(
        f"{parent}/{row['key']}", name, state, stored["started"], parent=parent, curve=_curve(stored["history"])
    )
    view.params = {"schedule": schedule, "control": control, "seed": row["seed"], "level": row["level"]}
    view.tags = {"reason": stored["result"] and stored["result"]["reason"]}
    if state == "complete":
        view.figures = {name: row[name] for name in ("score", "sparsity", "nonzeros", "bytes", "latency_ms")}
        view.ended = stored["history"][-1]["time"]
    return view
