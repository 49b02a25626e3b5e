"""Keeping `report.html` current while the sweep runs."""

import contextlib
import time

from sweeps.redaction import redact
from sweeps.reporting.advice import Advice
from sweeps.results.folder import SweepFolder

REFRESH_SECONDS = 5.0
TIME_SHARE = 0.02
"""The driver decides nothing while it writes the page, so a large page is written less often."""


class ReportRefresher:
    """A sweep whose trials are all over within `REFRESH_SECONDS` gets only its last page."""

    def __init__(self, folder: SweepFolder) -> None:
        self._folder = folder
        self._shown: int | None = None
        self._due: float | None = None

    def refresh(self, revision: int) -> None:
        """Call this often. `revision` changes whenever a record does."""
        if self._due is None:
            self._due = time.monotonic() + REFRESH_SECONDS
        if revision == self._shown or time.monotonic() < self._due:
            return
        from sweeps.reporting.page import write_report

        started = time.monotonic()
        with contextlib.suppress(Exception):  # the last page says why, if it fails too
            write_report(self._folder)
        now = time.monotonic()
        self._shown = revision
        self._due = now + max(REFRESH_SECONDS, (now - started) / TIME_SHARE)


def write_last_report(folder: SweepFolder) -> list[Advice]:
    """The results stand without their report, so its failure is only a note."""
    try:
        from sweeps.reporting.page import write_report

        (folder / "report.html").delete()
        return write_report(folder)
    except Exception as error:
        print(f"Note: report.html was not written ({type(error).__name__}: {redact(str(error))}).", flush=True)
        return []
