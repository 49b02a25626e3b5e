"""python -m sweeps.report FOLDER [tracking.uri=...]

Rebuilds a sweep's report.html and its MLflow mirror from its folder, also while the sweep runs. The mirror goes to the
store that the sweep used, unless tracking.uri names another or is `none`.
"""

import os
import re
from collections.abc import Sequence

from sweeps.config.words import read_words
from sweeps.redaction import redact
from sweeps.reporting.page import write_report
from sweeps.results.folder import open_folder
from sweeps.tracking.launch import rebuild_mirror
from trainables.errors import SettingError


def main(words: Sequence[str]) -> int:
    if not words or {"-h", "--help"} & set(words):
        print(__doc__)
        return 0 if words else 2
    places = [word for word in words if not re.match(r"[\w.]+=", word) or os.path.isdir(word)]
    given = read_words([word for word in words if word not in places], ["tracking.uri"])
    if len(places) != 1:
        raise SettingError("Name one sweep's folder: python -m sweeps.report FOLDER [tracking.uri=...]")
    folder = open_folder(places[0])
    write_report(folder)
    print(f"Report: {redact((folder / 'report.html').uri)}", flush=True)
    uri = given.get("tracking.uri") or folder.require_manifest()["settings"].get("tracking.uri")
    if uri != "none":
        rebuild_mirror(folder, uri)
        print("MLflow is up to date.")
    return 0
