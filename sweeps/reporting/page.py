"""`report.html`: one offline file, made from the sweep's folder alone."""

import functools
import shlex
from collections import Counter
from pathlib import Path
from typing import Any, cast

import jinja2

from sweeps.config.words import as_word
from sweeps.redaction import redact
from sweeps.reporting import charts, tables
from sweeps.reporting.advice import Advice, advise
from sweeps.reporting.importance import importances
from sweeps.reporting.snapshot import Snapshot
from sweeps.results.exports import deploy_folder
from sweeps.results.folder import SweepFolder
from sweeps.results.records import CANDIDATE_COLUMNS, DeployRecord
from sweeps.results.verdict import deploy_verdict, pruning_verdict, search_verdict, settings_text, value_text

UNFINISHED = {
    "running": "The sweep was still running, or had been killed, when this was written. What follows may change.",
    "interrupted": "The sweep was interrupted. The same command carries on, and what follows may then change.",
    "failed": "The sweep's last command ended with an error. The same command carries on.",
}


def write_report(folder: SweepFolder) -> list[Advice]:
    """Write the page, and return the advice in it."""
    snapshot = Snapshot.read(folder)
    manifest = snapshot.manifest
    found = importances(snapshot)
    advice = advise(snapshot, found)
    page = template("page.html").render(
        manifest=manifest,
        unfinished=UNFINISHED.get(manifest["state"]),
        verdict=_verdict(snapshot),
        notes=snapshot.summary.get("notes", []),
        counts=Counter(trial.state for trial in snapshot.trials),
        advice=advice,
        winner=tables.winner_table(snapshot),
        objective=tables.objective_table(snapshot),
        metrics=tables.metric_table(snapshot),
        command=_command(folder) if snapshot.winner else None,
        remote=None if folder.root.local else redact((folder / "best" / "space.yaml").uri),
        finalists=charts.finalists(snapshot),
        progress=charts.progress(snapshot),
        curves=charts.learning_curves(snapshot),
        parallel=charts.parallel(snapshot),
        sampled=len(snapshot.ranked) > charts.MOST_LINES,
        importances=found,
        pareto=charts.pareto(snapshot),
        experiments=_experiments(folder, snapshot),
        deployed=_deployed(folder, snapshot),
        task=tables.task_items(folder / "best"),
        pruned_task=tables.task_items(folder / "pruned"),
        trials=tables.trial_table(snapshot),
        commands=tables.command_table(snapshot),
        winner_command=snapshot.winner and snapshot.winner.command,
        failures=tables.failures(snapshot),
    )
    (folder / "report.html").write(page.encode(errors="replace"), durable=False)
    return advice


@functools.cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"value": value_text, "settings": settings_text, "hide": redact}
    return environment.get_template(name)


def _verdict(snapshot: Snapshot) -> list[list[str]]:
    """Paragraphs of sentences: the search's, the pruning's, and the deploy stage's."""
    verdicts = (search_verdict, pruning_verdict, deploy_verdict)
    if snapshot.summary and any(found := [verdict(snapshot.summary) for verdict in verdicts]):
        return [paragraph for paragraph in found if paragraph]
    leader = next((trial for trial in snapshot.ranked if trial.state == "complete"), None)
    if leader is None:
        return [["No winner yet.", "No trial has completed."] if snapshot.trials else ["No result yet."]]
    metric = snapshot.objectives[0].metric
    return [["No winner yet.", f"Trial {leader.number} leads, unconfirmed, with {metric} {leader.score:.5g}."]]


def _command(folder: SweepFolder) -> str:
    space = (folder / "best" / "space.yaml").uri if folder.root.local else "space.yaml"
    word = as_word("space", space) if "=" in space else space  # bare, it would be read as a setting
    return f"sweeps run {shlex.quote(word)}"


def _experiments(folder: SweepFolder, snapshot: Snapshot) -> list[dict[str, Any]]:
    """The pruning experiments: first the one that `pruned/` holds, and then the others from newest to oldest."""
    current = (snapshot.summary.get("pruning") or {}).get("name")
    records = [record for record in map(folder.read_experiment, folder.experiment_names()) if record]
    return [
        {
            "name": record["name"],
            "trial": record["trial"],
            "seeds": len({row["seed"] for row in record["rows"]}),
            "chart": charts.pruning(record, snapshot.manifest["objective"][0]),
            "layers": (record["chosen"] or {}).get("layers", {}),
            "levels": tables.level_table(record),
        }
        for record in sorted(records, key=lambda record: (record["name"] != current, -record["started"]))
    ]


def _deployed(folder: SweepFolder, snapshot: Snapshot) -> dict[str, Any] | None:
    record = deploy_folder(folder).record() if snapshot.summary.get("deploy") else None
    if record is None:
        return None
    rows = record["candidates"]
    objective = snapshot.manifest["objective"][0]
    columns = [name for name in CANDIDATE_COLUMNS if name != "chosen"]
    chosen = [row["chosen"] for row in rows].index(True)
    return {
        "latency": charts.candidates(cast(DeployRecord, record), objective, "latency_ms"),
        "bytes": charts.candidates(cast(DeployRecord, record), objective, "bytes"),
        "table": tables.Table.of(columns, ([row.get(name) for name in columns] for row in rows), marked=chosen),
    }
