"""A comparison in MLflow: a parent run with the outcome, and under it a run for each arm."""

import json
from collections.abc import Iterator, Sequence

from sweeps.redaction import redact
from sweeps.results.comparisons import (
    ComparisonFolder,
    ComparisonManifest,
    ComparisonSummary,
    best_by_budget,
    comparison_verdict,
)
from sweeps.results.folder import SweepFolder
from sweeps.tracking.mirror import RunWriter
from sweeps.tracking.views import RunView, as_markdown, safe_key
from trainables.settings import Objective

CURVE = "best_score_by_epochs"


class ComparisonMirror(RunWriter):
    """A comparison's runs in one store. The arms' own sweeps have their own mirrors."""

    def __init__(self, folder: SweepFolder, uri: str) -> None:
        self.comparison = ComparisonFolder(folder.root)
        manifest = self.comparison.require_manifest()
        super().__init__(folder, uri, manifest["id"], manifest["name"], manifest["experiment"])

    def names(self) -> list[str]:
        return ["comparison"]

    def sync(self, names: Sequence[str], abandoned: bool = False) -> None:
        manifest = self.comparison.require_manifest()
        summary = self.comparison.read_summary()
        if abandoned and manifest["state"] == "running":
            manifest["state"] = "interrupted"
        self.client.set_experiment_tag(self.experiment, *_table_view(manifest, summary))
        self.write([_parent_view(self.comparison, manifest, summary), *_arm_views(self.comparison, manifest, summary)])


def _parent_view(folder: ComparisonFolder, manifest: ComparisonManifest, summary: ComparisonSummary | None) -> RunView:
    view = RunView("comparison", manifest["name"], manifest["state"], manifest["created"])
    view.tags = {"folder": redact(folder.root.uri), "objective": manifest["objective"], "arms": list(manifest["arms"])}
    if summary:
        view.tags["mlflow.note.content"] = as_markdown(comparison_verdict(summary))
        view.tags |= {f"outcome.{one['arm']}": one["outcome"] for one in summary["comparison"]}
    view.artifacts = {name: folder / name for name in ("summary.json", "report.html") if (folder / name).exists()}
    return view


def _arm_views(
    folder: ComparisonFolder, manifest: ComparisonManifest, summary: ComparisonSummary | None
) -> Iterator[RunView]:
    """Each arm's run. All have one curve, whose step is the epochs spent, so that MLflow draws them in one chart."""
    objective = Objective(**manifest["objective"][0])
    records = {one["arm"]: one for one in summary["arms"]} if summary else {}
    outcomes = {one["arm"]: one for one in summary["comparison"]} if summary else {}
    for name, sweep in folder.arms().items():
        view = RunView(f"arms/{name}", name, manifest["state"], manifest["created"], parent="comparison", ordered=False)
        points = best_by_budget(sweep.read_trials(), objective)
        view.curves = [[(CURVE, point.best, int(point.time * 1000), round(point.epochs)) for point in points]]
        view.tags = {"folder": redact(sweep.root.uri)}
        if record := records.get(name):
            view.params = {key: value for key, value in record["changes"].items() if value is not None}
            view.tags |= {"outcome": "control"} | {f"best.{key}": value for key, value in record["searched"].items()}
            view.figures = {"confirmed_score": record["score"], "trials": record["trials"], "epochs": record["epochs"]}
        if found := outcomes.get(name):
            view.tags |= {"outcome": found["outcome"], "judged_on": found["judged_on"]}
            view.figures |= {"difference": found["difference"], "low": found["low"], "high": found["high"]}
        yield view


def _table_view(manifest: ComparisonManifest, summary: ComparisonSummary | None) -> tuple[str, str]:
    """The experiment tag in which MLflow's UI keeps a shared view: the arms alone, best first."""
    figures = [f"metrics.`{name}`" for name in ("confirmed_score", "difference", "low", "high", "trials", "epochs")]
    changes = [f"params.`{safe_key(key)}`" for key in summary["arms"][0]["changes"]] if summary else []
    view = {
        "searchFilter": f"tags.`sweep.id` = '{manifest['id']}' AND tags.`sweep.key` LIKE 'arms/%'",
        "orderByKey": "metrics.`confirmed_score`",
        "orderByAsc": manifest["objective"][0]["mode"] == "min",
        "selectedColumns": ["tags.`outcome`", *figures, *changes[:12]],
    }
    return f"mlflow.sharedViewState.{manifest['id']}", json.dumps(view)
