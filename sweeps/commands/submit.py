"""usage: sweeps submit SPACE slurm.NAME=VALUE ... [key=value ...]
       sweeps submit SPACE address=URL [key=value ...]

Runs a sweep as a job, and follows its log. Ctrl-C only stops following.
The other keys are those of `sweeps run`. detach=true submits, and returns.

On Slurm, slurm.NAME is sbatch's --NAME. At its time limit the job goes back
into the queue, until the sweep is done.
  sweeps submit sweep.yaml slurm.nodes=2 slurm.gpus-per-node=4 \\
      slurm.cpus-per-gpu=4 slurm.time=12:00:00 trials=200
  sweeps submit job=4711              follow it again
  sweeps submit job=4711 stop=true    stop it

On a Ray cluster, address is its dashboard. Your code and data are sent.
  sweeps submit sweep.yaml address=http://head:8265 results=/shared/sweeps
  sweeps submit address=http://head:8265 job=ID [stop=true]
"""

import contextlib
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from sweeps.commands.run import sweep_words
from sweeps.config.words import refuse_dashes, without_dashes
from sweeps.errors import SweepError
from sweeps.redaction import redact
from trainables.errors import SettingError

SWITCHES = {"detach": False, "stop": False, "check": True}
OWN_KEYS = ("address", "job", *SWITCHES)


@dataclass(frozen=True)
class Request:
    """What the command asks for. `slurm` holds the options for sbatch, and `words` are those of the sweep."""

    address: str | None
    job: str | None
    slurm: dict[str, str]
    words: list[str]
    detach: bool
    stop: bool
    check: bool


def main(words: Sequence[str]) -> int:
    """Submit, follow or stop a job, and return the exit status."""
    if not words or {"-h", "--help"} & set(words):
        print(__doc__)
        return 0 if words else 2
    request = _read(words)
    return _on_ray(request, request.address) if request.address else _on_slurm(request)


def _read(words: Sequence[str]) -> Request:
    """Split the words into this command's own settings, Slurm's, and those of the sweep."""
    own = {}
    slurm = {}
    rest = []
    for word in without_dashes(words):
        key, _, value = word.partition("=")
        if key in OWN_KEYS:
            own[key] = value
        elif key.startswith("slurm."):
            slurm[key.removeprefix("slurm.")] = value
        else:
            rest.append(word)
    if not (slurm or own.get("address") or own.get("job")):
        way_out = "For Slurm, add sbatch's options as in slurm.nodes=2. For Ray, add address=http://HOST:8265."
        raise SettingError("The command does not say where the job goes.", way_out=way_out)
    refuse_dashes(words)
    switches = {}
    for key, default in SWITCHES.items():
        if (value := own.get(key, str(default)).lower()) not in ("true", "false"):
            raise SettingError(f"{key}={own[key]} must be true or false.")
        switches[key] = value == "true"
    request = Request(own.get("address"), own.get("job"), slurm, rest, **switches)
    _refuse_idle(request)
    return request


def _refuse_idle(request: Request) -> None:
    """Refuse the words that would have no effect beside the others."""
    for_slurm = [f"slurm.{name}" for name in request.slurm] + ([] if request.check else ["check"])
    for_submitting = [word.partition("=")[0] for word in request.words] + for_slurm + ["detach"] * request.detach
    if request.address and for_slurm:
        raise SettingError(f"{for_slurm[0]} would have no effect: address= names a Ray cluster that already runs.")
    if request.job and for_submitting:
        raise SettingError(f"{for_submitting[0]} would have no effect: job={request.job} has already been submitted.")
    if request.stop and not request.job:
        raise SettingError("stop=true needs the job=ID that was printed when it was submitted.")


def _on_ray(request: Request, address: str) -> int:
    from sweeps.cluster.shipping import jobs_api

    submission = None
    if not request.job:
        from sweeps.cluster.shipping.submission import prepare

        submission = prepare(sweep_words(request.words))
    with jobs_api.connect(address) as client:
        if submission:
            print(*submission.cargo.listing(), *submission.cargo.notes, sep="\n", flush=True)
            job = jobs_api.submit(client, submission)
        else:
            job = str(request.job)
            jobs_api.require_job(client, job)
        with _attending(request, job):
            if request.stop:
                jobs_api.stop(client, job)
            elif not request.detach:
                return jobs_api.follow(client, job)
    return 0


def _on_slurm(request: Request) -> int:
    from sweeps.cluster.slurm import following

    if job := request.job:
        following.require_job(job)
    else:
        from sweeps.cluster.slurm.submission import submit

        job = submit(request.slurm, sweep_words(request.words), loads_code=request.check)
    with _attending(request, job):
        if request.stop:
            following.stop(job)
        elif not request.detach:
            return following.follow(job)
    return 0


@contextlib.contextmanager
def _attending(request: Request, job: str) -> Iterator[None]:
    """Say how to come back to the job: if it is new, and after Ctrl-C in the block."""
    address = [f"address={redact(request.address)}"] if request.address else []
    again = shlex.join(["sweeps", "submit", *address, f"job={job}"])
    hint = f"To follow it: {again}\nTo stop it: {again} stop=true"
    if not request.job:
        print(f"Submitted job {job}.\n{hint}", flush=True)
    try:
        yield
    except KeyboardInterrupt:
        raise SweepError(f"\nNo longer following job {job}.\n{hint}") from None
