"""The folder's records as MLflow runs. Nothing here imports MLflow."""

import hashlib
import json
import re
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from sweeps.redaction import redact
from sweeps.results.folder import SweepFolder
from sweeps.results.records import ExperimentRecord, LevelRow, Manifest, Summary
from sweeps.results.trial import Trial
from sweeps.results.verdict import pruning_verdict, search_verdict
from trainables.storage import Location, is_partial
from trainables.training.history import Report, Updates

Point = tuple[str, float, int, int]
"""A metric's name, value, time in milliseconds, and step."""

MAX_TEXT = 6000
MARKUP = re.compile(r"[\\`*\[\]<>~|&]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.")
STATUSES = {
    "running": "RUNNING",
    "complete": "FINISHED",
    "finished": "FINISHED",
    "failed": "FAILED",
    "diverged": "FAILED",
}
"""MLflow's status for each of our states. Any other, such as `stopped`, is KILLED. The tag `state` has ours."""


@dataclass
class RunView:
    """What one MLflow run should hold.

    Points are only ever added to `curves`: at the end if `ordered`, and anywhere otherwise. `figures` are metrics with
    a single value. If `artifacts` is None, the run's artifacts stay as they are.
    """

    key: str
    name: str
    state: str
    started: float
    ended: float | None = None
    parent: str | None = None
    params: dict[str, Any] = field(default_factory=dict)
    tags: dict[str, Any] = field(default_factory=dict)
    curves: list[list[Point]] = field(default_factory=list)
    figures: dict[str, float | None] = field(default_factory=dict)
    artifacts: dict[str, Location] | None = None
    ordered: bool = True

    @property
    def status(self) -> str:
        return STATUSES.get(self.state, "KILLED")


TRIAL_FIGURES = ("score", "partial_score", "confirmed_score", "score_std", "epochs", "seconds")
"""A script may report a number under one of these names. Its curve then gets another."""


@lru_cache(maxsize=4096)
def safe_key(name: str) -> str:
    """A name that MLflow takes. One that had to change gets a suffix, so that `acc@1` and `acc_1` stay apart."""
    cleaned = "/".join(re.sub(r"[^\w .-]|^\.+", "_", part) or "_" for part in name.split("/"))[:240]
    return name if cleaned == name else f"{cleaned}-{hashlib.sha256(name.encode()).hexdigest()[:6]}"


def safe_text(value: Any) -> str:
    """Write a value as text that a parameter or a tag can hold."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = text.replace("\0", "\\0")  # PostgreSQL stores no NUL
    return text if len(text) <= MAX_TEXT else f"{text[: MAX_TEXT - 30]}... ({len(text)} characters)"


def as_markdown(sentences: list[str]) -> str:
    """Write each sentence as a paragraph that shows as it stands. A name in it must not become a link or an image."""
    return "\n\n".join(MARKUP.sub(r"\\\g<0>", " ".join(sentence.split())) for sentence in sentences)


def _curve_name(metric: str) -> str:
    """Name a metric's curve, so that it does not collide with one of the trial's own figures."""
    return f"reported/{metric}" if metric in TRIAL_FIGURES else metric


def _curve(history: list[Report], prefix: str = "") -> list[Point]:
    """Turn a run's validations into points."""
    return [
        (prefix + _curve_name(name), value, int(report["time"] * 1000), report["step"])
        for report in history
        for name, value in {"epoch": report["epoch"], **report["metrics"]}.items()
    ]


def _training_curve(updates: list[Updates], prefix: str = "") -> list[Point]:
    """Turn what a run logged between its validations into points."""
    return [
        (prefix + name, value, int(point["time"] * 1000), point["step"])
        for point in updates
        for name, value in (("train/loss_step", point["loss"]), ("train/lr_step", point["lr"]))
    ]


def _fold_prefix(fold: int, folds: int) -> str:
    return f"fold-{fold}/" if folds > 1 else ""


def _files(folder: Location, prefix: str) -> dict[str, Location]:
    """List a folder's finished files, by their names as artifacts."""
    return {f"{prefix}/{name}": folder / name for name in folder.files() if not is_partial(name)}


def sweep_view(folder: SweepFolder, manifest: Manifest, summary: Summary | None) -> RunView:
    """The parent run. Its duration is that of the sweep's commands, without the gaps between them."""
    started = manifest["created"]
    view = RunView("sweep", manifest["name"], manifest["state"], started, started + manifest["seconds"])
    view.params = manifest["settings"]
    view.tags = {"folder": redact(folder.root.uri), "objective": manifest["objective"], "search": manifest["search"]}
    view.tags |= {"versions": manifest["versions"], "mlflow.source.git.commit": manifest["git_commit"]}
    if summary and (best := summary["best"]):
        view.tags |= {"best_trial": best["trial"]} | {f"best.{key}": value for key, value in best["searched"].items()}
        view.tags["mlflow.note.content"] = as_markdown([*search_verdict(summary), *pruning_verdict(summary)])
        view.figures = {f"best_{name}": best[name] for name in ("score", "confirmed_score", "test_score")}
        view.figures["baseline_score"] = summary["baseline"] and summary["baseline"]["score"]
    if manifest["state"] != "running":
        names = ("summary.json", "trials.csv", "config.yaml", "report.html")
        view.artifacts = {name: folder / name for name in names if (folder / name).exists()}
        view.artifacts |= _files(folder / "best", "best")
    return view


def table_view(manifest: Manifest) -> tuple[str, str]:
    """The experiment tag in which MLflow's UI keeps a shared view: the trials alone, best first, in few columns."""
    settings = [f"params.`{safe_key(key)}`" for key in manifest["search"]]
    while len(json.dumps(settings)) > 4000:  # the tag holds 5,000 characters
        settings.pop()
    view = {
        "searchFilter": f"tags.`sweep.id` = '{manifest['id']}' AND tags.`sweep.key` LIKE 'trials/%'",
        "orderByKey": "metrics.`score`",
        "orderByAsc": manifest["objective"][0]["mode"] == "min",
        "selectedColumns": [
            "tags.`state`",
            "metrics.`score`",
            "metrics.`partial_score`",
            "metrics.`confirmed_score`",
            "metrics.`epochs`",
            *settings,
        ],
    }
    return f"mlflow.sharedViewState.{manifest['id']}", json.dumps(view)


def finalist_scores(summary: Summary | None) -> dict[int, float | None]:
    """The winner and the finalists, with their confirmed scores."""
    if not summary or not summary["best"]:
        return {}
    finalists = summary["confirmation"]["finalists"] if summary["confirmation"] else []
    return {summary["best"]["trial"]: None} | {one["trial"]: one["mean"] for one in finalists}


def checkpoints(folder: SweepFolder, trial: Trial) -> dict[str, Location]:
    """Where a complete trial's weights are, if they have been kept."""
    if trial.state != "complete":
        return {}
    files = {}
    for fold, run in enumerate(trial.runs):
        if run.result and (weights := run.result.get("weights")):
            name = f"checkpoint/{_fold_prefix(fold, len(trial.runs))}model.safetensors"
            files[name] = folder.run(trial.number, fold) / weights
    return files


def trial_view(folder: SweepFolder, manifest: Manifest, trial: Trial, summary: Summary | None) -> RunView:
    """A trial's run. Its parameters are the searched settings alone, since the fixed ones are on the parent.

    Once the command has ended, the weights that the folder has kept become artifacts.
    """
    over = manifest["state"] != "running"
    folds = manifest["folds"]
    state = trial.state
    reason = trial.reason
    if over and state == "running":
        state = "paused"
        reason = "interrupted"
    view = RunView(f"trials/{trial.number}", f"trial {trial.number}", state, trial.started, trial.ended, "sweep")
    view.params = redact(trial.values)
    view.tags = {"trial": trial.number, "reason": redact(reason), "traceback": redact(trial.traceback)[-MAX_TEXT:]}
    if trial.command:
        view.tags["command"] = trial.command
    view.curves = [_curve(run.history, _fold_prefix(fold, folds)) for fold, run in enumerate(trial.runs)]
    if any(run.updates for run in trial.runs):
        view.curves += [[] for _ in range(len(trial.runs), folds)]  # a curve is known by its place
        view.curves += [_training_curve(run.updates, _fold_prefix(fold, folds)) for fold, run in enumerate(trial.runs)]
    if state not in ("running", "paused"):
        # Only a complete trial has a `score`, so that sorting by it never mixes in partial ones.
        score = "score" if state == "complete" else "partial_score"
        view.figures = {score: trial.score, "score_std": trial.spread, "epochs": trial.epochs, "seconds": trial.seconds}
        curves = {name for run in trial.runs for report in run.history for name in report["metrics"]}
        single = {name: value for name, value in trial.metrics().items() if name not in curves}
        view.figures |= {name: value for name, value in single.items() if "/" not in name}
    if over:
        view.artifacts = {name: file for name, file in checkpoints(folder, trial).items() if file.exists()}
        view.figures["confirmed_score"] = finalist_scores(summary).get(trial.number)
        if summary and summary["best"] and summary["best"]["trial"] == trial.number:
            view.tags["winner"] = True
    return view


def experiment_views(
    folder: SweepFolder, manifest: Manifest, record: ExperimentRecord, done: Container[str]
) -> Iterator[RunView]:
    """The runs of a pruning experiment: a parent, and a child for each level whose key is not in `done`.

    On the parent, each chain is a series whose step is the sparsity in 0.01%.
    """
    key = f"pruning/{record['name']}"
    place = folder / "pruning" / record["name"]
    state = manifest["state"] if record["state"] == "running" else record["state"]
    parent = RunView(key, f"{manifest['name']} pruning {record['name']}", state, record["started"], ordered=False)
    parent.params = {f"pruning.{name}": value for name, value in record["settings"].items()}
    parent.params["trial"] = record["trial"]
    if record["state"] == "finished" and record["chosen"]:
        parent.figures = {name: value for name, value in record["chosen"].items() if isinstance(value, int | float)}
        parent.artifacts = _files(place / "pruned", "pruned") | {n: place / n for n in ("pruning.csv", "pruning.png")}
    # MLflow drops a repeated point only if its time is the same, so every command uses the sweep's start.
    children = {}
    stamp = int(manifest["created"] * 1000)
    points: list[Point] = []
    parent.curves = [points]
    for row in record["rows"]:
        chain = (
            f"trial-{row['trial']}"
            if record["name"] == "search"
            else f"{row['schedule']}/{row['control']}/seed-{row['seed']}"
        )
        if row["state"] == "complete" and row["score"] is not None:
            points.append((f"score_by_sparsity/{chain}", row["score"], stamp, round(row["sparsity"] * 10_000)))
        if row["key"] not in children and f"{key}/{row['key']}" not in done:
            children[row["key"]] = _level_view(folder, key, row, state)
    yield from (parent, *children.values())


def _level_view(folder: SweepFolder, parent: str, row: LevelRow, experiment_state: str) -> RunView:
    """The run of one pruning level."""
    stored = folder.read_level(row["key"]) or {"history": [], "result": None, "started": 0}
    schedule, control = (row["schedule"], row["control"]) if row["level"] else ("dense", "none")
    method = schedule if control == "none" else f"{schedule} {control}"
    name = f"level {row['level']} {method} seed {row['seed']}"
    state = row["state"] if row["state"] != "running" or experiment_state == "running" else "paused"
    view = RunView(
        f"{parent}/{row['key']}", name, state, stored["started"], parent=parent, curves=[_curve(stored["history"])]
    )
    view.params = {"schedule": schedule, "control": control, "seed": row["seed"], "level": row["level"]}
    view.tags = {"reason": stored["result"] and stored["result"]["reason"]}
    if state == "complete":
        view.figures = {name: row[name] for name in ("score", "sparsity", "nonzeros", "bytes", "latency_ms")}
        view.ended = stored["history"][-1]["time"] if stored["history"] else None
    return view
