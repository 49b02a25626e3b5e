"""Run a sweep as a job on a Ray cluster, with its code and data.

python -m sweeps.submit address=URL space=NAME_OR_PATH [key=value ...]    submit it, and follow its log
python -m sweeps.submit address=URL space=... detach=true                 submit it, and return
python -m sweeps.submit address=URL job=ID                                follow it again
python -m sweeps.submit address=URL job=ID stop=true                      stop it

The other keys are those of sweeps.run. Ctrl-C only stops following.
"""

import shlex
from collections.abc import Sequence

from sweeps.errors import SweepError
from trainables.errors import SettingError

OWN_KEYS = ("address", "job", "detach", "stop")


def _read(words: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Split the words into this command's own settings and those of the sweep."""
    own = {key: value for key, _, value in (word.partition("=") for word in words) if key in OWN_KEYS}
    rest = [word for word in words if word.partition("=")[0] not in OWN_KEYS]
    for key in own.keys() & {"detach", "stop"}:
        if own[key].lower() not in ("true", "false"):
            raise SettingError(f"{key}={own[key]} must be true or false.")
        if own[key].lower() == "false":
            del own[key]
    if "address" not in own:
        raise SettingError("Name the cluster by the URL of its dashboard: address=http://HOST:8265.")
    if "job" in own and (rest or "detach" in own):
        idle = rest[0].partition("=")[0] if rest else "detach"
        raise SettingError(f"{idle} would have no effect: job={own['job']} has already been submitted.")
    if "stop" in own and "job" not in own:
        raise SettingError("stop=true needs the job=ID that was printed when it was submitted.")
    return own, rest


def main(words: Sequence[str]) -> int:
    """Submit, follow or stop a job, and return the exit status."""
    if not words or {"-h", "--help"} & set(words):
        print(__doc__)
        return 0 if words else 2
    own, rest = _read(words)

    from sweeps.cluster.shipping import jobs_api
    from sweeps.cluster.shipping.submission import prepare
    from sweeps.redaction import redact

    submission = None if "job" in own else prepare(rest)
    with jobs_api.connect(own["address"]) as client:
        if submission:
            print(*submission.cargo.listing(), *submission.cargo.notes, sep="\n", flush=True)
            job = jobs_api.submit(client, submission)
        else:
            job = own["job"]
            jobs_api.require_job(client, job)
        again = shlex.join(["python", "-m", "sweeps.submit", f"address={redact(own['address'])}", f"job={job}"])
        hint = f"To follow it: {again}\nTo stop it: {again} stop=true"
        if submission:
            print(f"Submitted job {job}.\n{hint}", flush=True)
        try:
            if "stop" in own:
                jobs_api.stop(client, job)
            elif "detach" not in own:
                return jobs_api.follow(client, job)
        except KeyboardInterrupt:
            raise SweepError(f"\nNo longer following job {job}.\n{hint}") from None
    return 0
