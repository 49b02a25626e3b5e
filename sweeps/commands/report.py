"""usage: sweeps report FOLDER [tracking.uri=URI]

Writes a sweep's report.html and its MLflow runs again, also while it runs.

  sweeps report results/churn-1a2b3c4d                     in its own store
  sweeps report results/churn-1a2b3c4d tracking.uri=none   the report alone
  sweeps report results/churn-1a2b3c4d tracking.uri=http://mlflow:5000
"""

import os
import re
from collections.abc import Sequence

from sweeps.config.words import read_words, refuse_dashes
from sweeps.redaction import redact
from sweeps.reporting.page import write_report
from sweeps.results.folder import open_folder
from sweeps.tracking.launch import rebuild_mirror
from trainables.errors import SettingError


def main(words: Sequence[str]) -> int:
    if not words or {"-h", "--help"} & set(words):
        print(__doc__)
        return 0 if words else 2
    refuse_dashes(words)
    places = [word for word in words if not re.match(r"[\w.]+=", word) or os.path.isdir(word)]
    given = read_words([word for word in words if word not in places], ["tracking.uri"])
    if len(places) != 1:
        raise SettingError("Name one sweep's folder: sweeps report FOLDER [tracking.uri=...]")
    folder = open_folder(places[0])
    write_report(folder)
    print(f"Report: {redact((folder / 'report.html').uri)}", flush=True)
    uri = given.get("tracking.uri") or folder.require_manifest()["settings"].get("tracking.uri")
    if uri != "none":
        rebuild_mirror(folder, uri)
        print("MLflow is up to date.")
    return 0
