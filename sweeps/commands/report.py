"""usage: sweeps report FOLDER [tracking.uri=URI]

Writes a sweep's report.html and its MLflow runs again, also while it runs.

  sweeps report results/churn-1a2b3c4d                     in its own store
  sweeps report results/churn-1a2b3c4d tracking.uri=none   the report alone
  sweeps report results/churn-1a2b3c4d tracking.uri=http://mlflow:5000
"""

from collections.abc import Sequence

from sweeps.config.words import folders_and_settings, read_words
from sweeps.redaction import redact
from sweeps.reporting.comparison import write_comparison_report
from sweeps.reporting.page import write_report
from sweeps.results.comparisons import ComparisonFolder, comparison_at
from sweeps.results.folder import SweepFolder, open_folder
from sweeps.tracking.launch import mirror_comparison, rebuild_mirror
from sweeps.tracking.store import resolve_uri, results_of
from trainables.errors import SettingError


def main(words: Sequence[str]) -> int:
    if not words or {"-h", "--help"} & set(words):
        print(__doc__)
        return 0 if words else 2
    places, settings = folders_and_settings(words)
    given = read_words(settings, ["tracking.uri"])
    if len(places) != 1:
        raise SettingError("Name one sweep's folder: sweeps report FOLDER [tracking.uri=...]")
    if comparison := comparison_at(places[0]):
        _rebuild_comparison(comparison, given.get("tracking.uri"))
        return 0
    folder = open_folder(places[0])
    write_report(folder)
    print(f"Report: {redact((folder / 'report.html').uri)}", flush=True)
    uri = given.get("tracking.uri") or folder.require_manifest()["settings"].get("tracking.uri")
    if uri != "none":
        rebuild_mirror(folder, uri)
        print("MLflow is up to date.")
    return 0


def _rebuild_comparison(folder: ComparisonFolder, uri: str | None) -> None:
    """Do the same for a comparison, and for the sweeps within its folder."""
    sweeps = folder.own_sweeps()
    for sweep in sweeps:
        write_report(sweep)
    write_comparison_report(folder)
    print(f"Report: {redact((folder / 'report.html').uri)}", flush=True)
    if uri := resolve_uri(uri or folder.require_manifest()["tracking_uri"], results_of(SweepFolder(folder.root))):
        for sweep in sweeps:
            rebuild_mirror(sweep, uri)
        mirror_comparison(folder, uri)
        print("MLflow is up to date.")
