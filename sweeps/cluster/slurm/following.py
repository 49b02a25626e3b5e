"""Following and stopping a sweep's Slurm job."""

import contextlib
import sys
import time
from collections.abc import Iterator

from sweeps.cluster.slurm.controller import JobDetails, SlurmError, job_details, slurm
from sweeps.errors import SweepError
from sweeps.redaction import redact
from trainables.errors import SettingError

READ_SECONDS = 0.5
ASK_SECONDS = 15
"""The longest pause between two questions to the controller, which a whole cluster shares."""
PATIENCE_SECONDS = 120
"""How long to keep asking a controller that has stopped answering."""


def require_job(job: str) -> None:
    """Refuse the id of a job that Slurm does not know."""
    if not job.isdecimal():
        raise SettingError(f"job={job} is not a Slurm job's number.", "job", "For a Ray job, add address=URL.")
    try:
        job_details(job)
    except SlurmError as error:
        way_out = f"It forgets a job some minutes after its end. The log stays, as slurm-{job}.out among the results."
        raise SettingError(f"Slurm does not show job={job} ({error.reason}).", "job", way_out) from None


def follow(job: str) -> int:
    """Print the job's log from its start, through every requeue, and return the exit status of its sweep."""
    shown_bytes = 0
    waits_for = ""
    for details in _updates(job):
        shown_bytes += _print_log(details.log, shown_bytes, to_its_end=details.has_ended)
        reason = details.reason if details.state == "PENDING" else ""
        if reason not in (waits_for, "", "None"):
            print(f"Job {job} waits in the queue ({reason}).", flush=True)
        waits_for = reason
    if details.state == "COMPLETED":
        return 0
    if details.state != "FAILED":
        print(f"Job {job} ended as {details.state}. The same submission carries on.", file=sys.stderr)
    elif shown_bytes:
        print(f"Job {job} failed.", file=sys.stderr)
    else:
        print(f"Job {job} failed, and left no log in {details.log}. Do its nodes share that folder?", file=sys.stderr)
    return 2 if details.exit_status == 2 else 1


def stop(job: str) -> None:
    """Cancel the job, and return once it has ended. Slurm gives its sweep half a minute to close the records."""
    if (details := job_details(job)).has_ended:
        print(f"Job {job} had ended as {details.state}.")
        return
    slurm("scancel", job)
    for _ in _updates(job):
        pass
    print(f"Job {job} has stopped. The same submission carries on.")


def _updates(job: str) -> Iterator[JobDetails]:
    """Give the job's details often, until it has ended. The longer its state lasts, the older they may be."""
    details = job_details(job)
    changed = asked = heard = time.monotonic()
    while not details.has_ended:
        yield details
        time.sleep(READ_SECONDS)
        now = time.monotonic()
        if now - asked < min(ASK_SECONDS, (now - changed) / 10):
            continue
        asked = now
        before = details
        try:
            details = job_details(job)
            heard = now
        except SlurmError as error:
            if now - heard > PATIENCE_SECONDS:
                raise SweepError(
                    f"Slurm no longer shows job {job} ({error.reason}). Its log is {details.log}."
                ) from None
        if details.state != before.state:
            changed = now
    yield details


def _print_log(log: str, start: int, to_its_end: bool) -> int:
    """Print the log's whole lines from byte `start` on, and return how many bytes those were."""
    new = b""
    with contextlib.suppress(OSError), open(log, "rb") as file:  # a network disk only shows new lines to a new reader
        file.seek(start)
        new = file.read()
    if not to_its_end:
        new = new[: new.rfind(b"\n") + 1]
    for line in new.decode(errors="replace").splitlines():
        print(redact(line), flush=True)
    return len(new)
