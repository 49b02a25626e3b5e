"""Submitting, following and stopping a sweep through the Ray Jobs API."""

import contextlib
import os
import re
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sweeps.cluster.connection import environment, token_environment
from sweeps.cluster.shipping.submission import Submission
from sweeps.errors import SweepError
from sweeps.redaction import redact
from sweeps.uploads import STOP_SECONDS
from trainables.errors import SettingError, nearest

PATIENCE_SECONDS = 120
"""How long to keep asking a cluster that has stopped answering."""


@contextlib.contextmanager
def connect(address: str) -> Iterator[Any]:
    """Yield a client of the Jobs API. An error inside the block becomes a message without a traceback."""
    if not re.match(r"https?://[^/]", address):
        raise SettingError(f"address={redact(address)} must be the URL of Ray's dashboard, like http://HOST:8265.")
    # Ray prefers this variable, and then RAY_ADDRESS, to the client's argument.
    with environment({"RAY_API_SERVER_ADDRESS": address} | token_environment()):
        from ray.exceptions import AuthenticationError

        from sweeps.cluster.private import job_client

        try:
            client = job_client(address)
        except AuthenticationError:
            raise SettingError(
                f"The Ray at {redact(address)} needs its own token. Set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH."
            ) from None
        except (OSError, RuntimeError, KeyError):
            raise SettingError(
                f"No Ray dashboard answers at address={redact(address)}. Its port is usually 8265."
            ) from None
        try:
            yield client
        except (OSError, RuntimeError, AuthenticationError) as error:
            raise SweepError(redact(str(error))) from None


def submit(client: Any, submission: Submission) -> str:
    """Upload the archive and start the job. Return its id."""
    name = re.sub(r"[^A-Za-z0-9]+", "-", submission.name).strip("-")[:40] or "sweep"
    job = f"{name}-{uuid.uuid4().hex[:8]}"
    with tempfile.TemporaryDirectory() as folder:
        archive = Path(folder, "upload.zip")
        archive.write_bytes(submission.archive)
        wanted = {"working_dir": os.fspath(archive), "env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS)}}
        return client.submit_job(entrypoint=submission.entrypoint, submission_id=job, runtime_env=wanted)


def require_job(client: Any, job: str) -> None:
    """Refuse the id of a job that the cluster does not know."""
    known = [one.submission_id for one in client.list_jobs() if one.submission_id]
    if job not in known:
        raise SettingError(f"job={job} is not on this cluster. {nearest(job, known)}")


def _updates(client: Any, job: str) -> Iterator[tuple[Any, str]]:
    """The job's details and its whole log, about once a second, until it has ended."""
    heard = time.monotonic()
    while True:
        try:
            details = client.get_job_info(job)  # first, so that the log of a job that has ended is complete
            log = client.get_job_logs(job) if details.status != "PENDING" else ""
        except (OSError, RuntimeError):
            if time.monotonic() - heard > PATIENCE_SECONDS:
                raise SweepError(
                    f"The cluster has stopped answering. To follow the job again, add job={job}."
                ) from None
        else:
            heard = time.monotonic()
            yield details, log
            if details.status.is_terminal():
                return
        time.sleep(1)


def follow(client: Any, job: str) -> int:
    """Print the job's log from its start, and return the exit status of its sweep."""
    shown = 0
    for details, log in _updates(client, job):
        end = len(log) if details.status.is_terminal() else log.rfind("\n") + 1
        for line in log[shown:end].splitlines():
            if not line.startswith("Running entrypoint for job"):
                print(redact(line), flush=True)
        shown = max(shown, end)
    if details.status == "SUCCEEDED":
        return 0
    if details.status == "STOPPED":
        print(f"Job {job} was stopped.", file=sys.stderr)
    elif details.driver_exit_code is None:
        print(f"Job {job} failed: {redact(details.message)}", file=sys.stderr)
    else:  # the sweep itself exited, and its log has given the reason
        print(f"Job {job} failed.", file=sys.stderr)
    return 2 if details.driver_exit_code == 2 else 1


def stop(client: Any, job: str) -> None:
    """Stop the job, and return once its sweep has closed its records."""
    client.stop_job(job)
    for details, _ in _updates(client, job):
        status = details.status
    ended = "has stopped. The same submission carries on" if status == "STOPPED" else f"had {status.value.lower()}"
    print(f"Job {job} {ended}.")
