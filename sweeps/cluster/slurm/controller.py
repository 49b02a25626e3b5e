"""Asking Slurm's controller, through Slurm's own commands."""

import re
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass

from sweeps.errors import SweepError
from sweeps.redaction import redact
from trainables.errors import SettingError

ENDED = (
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "NODE_FAIL",
    "PREEMPTED",
    "OUT_OF_MEMORY",
    "BOOT_FAIL",
    "DEADLINE",
)
TRIES = 4
RETRY_SECONDS = 2


class SlurmError(SweepError):
    """One of Slurm's commands has failed. The `reason` is what it said."""


@dataclass(frozen=True)
class JobDetails:
    """What Slurm knows of a job. `reason` is why it waits, and `log` is the file that its output goes to."""

    state: str
    reason: str
    exit_status: int
    log: str

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED


def slurm(*words: str, script: str = "", variables: Mapping[str, str] | None = None) -> str:
    """Run one of Slurm's commands, with no shell, and return its output.

    A busy controller is asked again, but not by sbatch, whose job may have been queued all the same.
    """
    for tries_left in reversed(range(1 if words[0] == "sbatch" else TRIES)):
        try:
            done = subprocess.run(words, input=script, env=variables, capture_output=True, text=True, errors="replace")
        except FileNotFoundError:
            way_out = "Run this on a Slurm cluster's login node, or name a Ray cluster with address=http://HOST:8265."
            raise SettingError(f"Slurm's {words[0]} is not on the PATH.", way_out=way_out) from None
        if not done.returncode:
            return done.stdout
        if not (tries_left and re.search("timed out|Unable to contact", done.stderr)):
            break
        time.sleep(RETRY_SECONDS)
    raise SlurmError(redact(done.stderr.strip() or done.stdout.strip()))


def job_details(job: str) -> JobDetails:
    """Ask about a job. Slurm forgets one some minutes after its end."""
    shown = slurm("scontrol", "show", "job", job)

    def field(pattern: str) -> str:
        found = re.search(pattern, shown, re.M)
        return found[1] if found else ""

    # Slurm fills in the job's id, and leaves a percent sign of the path itself doubled.
    log = field(r"^ +StdOut=(.*)$").replace("%%", "%")
    return JobDetails(
        state=field(r"^ +JobState=(\w+)"),
        reason=field(r"^ +JobState=\w+ Reason=(\S+)"),
        exit_status=int(field(r"^ +Requeue=.* ExitCode=(\d+)") or 0),
        log=log,
    )


def node_names(compressed: str) -> list[str]:
    """Expand a list such as `gpu[01-03]`."""
    return slurm("scontrol", "show", "hostnames", compressed).split()


def node_address(name: str) -> str:
    """Return the address or host name at which Slurm reaches a node. Its name in Slurm need not be one."""
    try:
        found = re.search(r"\bNodeAddr=(\S+)", slurm("scontrol", "show", "node", name))
    except SlurmError:  # some clusters keep their nodes' details private
        return name
    return found[1] if found else name
