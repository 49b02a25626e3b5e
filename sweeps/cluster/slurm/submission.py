"""Checking a sweep, and submitting it as a Slurm job.

The job runs this Python, in this folder and this environment, so the nodes must share the disk. Nothing is uploaded.
"""

import dataclasses
import json
import math
import os
import re
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from search_spaces import SpaceError
from sweeps.arms import read_arms
from sweeps.cluster.slurm.allocation import TIME_IS_UP, Order, space_digest
from sweeps.cluster.slurm.controller import SlurmError, slurm
from sweeps.config import keys
from sweeps.config.compose import Composed, absolute_path, compose
from sweeps.config.overrides import Override, parse_overrides
from sweeps.loading import check_platform_keys, load_config
from sweeps.programs.kinds import open_program
from sweeps.redaction import HIDDEN, holds_secret
from trainables.errors import SettingError
from trainables.storage import Location

WARNING_SECONDS = 120
"""How long before the time limit the sweep is told to pause. A short limit gives a quarter of itself."""
ONE_CLUSTER = "Name one cluster in the environment variable SLURM_CLUSTERS, which following the job obeys too."
REFUSED_OPTIONS = {
    "array": "One job runs all trials. For more at once, raise slurm.nodes or slurm.cpus-per-task.",
    "cluster": ONE_CLUSTER,
    "clusters": ONE_CLUSTER,
    "open-mode": "A job that is requeued adds to its log.",
    "parsable": "The job's id is printed anyway.",
    "quiet": "The job's id is needed to follow it.",
    "test-only": "Use sbatch itself for that.",
    "wait": "This command follows the job to its end, unless you add detach=true.",
    "wrap": "The job's command is the sweep.",
}
SIZING_OPTIONS = ("cpus-per-", "ntasks", "mincpus", "exclusive", "tres-")
"""With an option that begins like one of these, the user or the cluster's defaults decide on the job's cores."""


def submit(given: Mapping[str, str], words: Sequence[str], loads_code: bool) -> str:
    """Check a sweep, submit it with the `given` options of sbatch, and return the job's id."""
    options = _read_options(given)
    cluster = os.environ.get("SLURM_CLUSTERS", "")
    if "," in cluster or cluster == "all" or os.environ.get("SBATCH_CLUSTERS", cluster) != cluster:
        raise SettingError("The job could go to a cluster on which its id would not be looked up.", way_out=ONE_CLUSTER)
    warning_seconds = _warning_seconds(options)
    composed, sweeps = _checked_sweep(words, loads_code)
    defaults = {"job-name": re.sub(r"[^\w.-]+", "-", composed.path.stem)}
    if "no-requeue" not in options:
        defaults["requeue"] = "true"
    if "output" not in options:
        defaults["output"] = os.path.join(_log_folder(composed).replace("%", "%%"), "slurm-%j.out")
    cores = max(_cores_per_node(sweep, options) for sweep in sweeps)
    if cores > 1 and not any(name.startswith(SIZING_OPTIONS) for name in options):
        # A cluster may give more cores with each GPU, which only a minimum leaves as it is.
        defaults["mincpus" if _gpus_per_node(options) else "cpus-per-task"] = str(cores)
    fixed = {"signal": f"B:{TIME_IS_UP.name.removeprefix('SIG')}@{warning_seconds}", "open-mode": "append"}
    arguments = [
        f"--{name}" if value == "true" else f"--{name}={value}" for name, value in (defaults | options | fixed).items()
    ]
    script = batch_script(Order(os.getcwd(), list(words), warning_seconds, time.time(), space_digest(words)))
    try:
        answer = slurm("sbatch", "--parsable", *arguments, script=script, variables=_job_environment())
    except SlurmError as error:
        raise SettingError(f"Slurm refused the job. Each slurm.NAME is sbatch's --NAME.\n{error.reason}") from None
    return answer.split()[-1].partition(";")[0]  # a cluster's own wrapper of sbatch may print a greeting first


def batch_script(order: Order) -> str:
    """Write the job's script. The order is one line of JSON, which neither the shell nor sbatch reads anything into."""
    lines = [
        "#!/bin/sh",
        f"trap '' {TIME_IS_UP.name.removeprefix('SIG')}",  # until Python listens for it
        f"exec {shlex.quote(sys.executable)} -m sweeps.allocated <<'END'",
        json.dumps(dataclasses.asdict(order)),
        "END",
    ]
    return "\n".join(lines) + "\n"


def _read_options(given: Mapping[str, str]) -> dict[str, str]:
    """Spell the options as sbatch does. One without a value of its own has `true`, and one that is `false` goes."""
    options = {}
    for typed, value in given.items():
        name = typed.replace("_", "-")
        key = f"slurm.{typed}"
        if not re.fullmatch(r"[a-z][a-z-]+", name):
            raise SettingError(f"{key} is not the long name of an option of sbatch, as in slurm.partition=gpu.", key)
        if name in REFUSED_OPTIONS:
            raise SettingError(f"{key} does not go with a sweep.", key, REFUSED_OPTIONS[name])
        if not value:
            raise SettingError(f"{key}= has no value.", key, f"For an option that takes none, write {key}=true.")
        variables = (pair.partition("=") for pair in value.split(","))
        if holds_secret(value) or any(holds_secret(text, variable) for variable, _, text in variables if text):
            way_out = "Leave it in your environment, which the job gets."
            raise SettingError(f"{key}={HIDDEN} holds a secret, which Slurm shows to other users.", key, way_out)
        if value.lower() != "false":
            options[name] = "true" if value.lower() == "true" else value
        elif name == "requeue":
            options["no-requeue"] = "true"
    return options


def _warning_seconds(options: Mapping[str, str]) -> int:
    """Return how long before the time limit the sweep pauses."""
    if "signal" not in options:
        return int(min(WARNING_SECONDS, limit_seconds(options.get("time", "")) / 4))
    if not re.search(r"@\d+$", options["signal"]):
        way_out = "Give only the seconds that the sweep gets to pause before the time limit, as in slurm.signal=@300."
        raise SettingError(f"slurm.signal={options['signal']} names no time.", "slurm.signal", way_out)
    return int(options["signal"].rpartition("@")[2])


def limit_seconds(limit: str) -> float:
    """Read a time limit as sbatch does: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. Anything else is taken for none."""
    found = re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)
    if not found:
        return math.inf
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    seconds = int(found[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return math.ceil(seconds / 60) * 60 or math.inf  # Slurm counts whole minutes, and 0 means no limit


def _checked_sweep(words: Sequence[str], loads_code: bool) -> tuple[Composed, list[Composed]]:
    """Refuse a bad sweep now, and not after hours in the queue. Returns it, and the sweeps that it runs in turn."""
    overrides = parse_overrides(words)
    composed = compose(overrides)
    _refuse_secrets(words, overrides)
    arms = read_arms(overrides)
    sweeps = [arm.composed for arm in arms] or [composed]
    for sweep in sweeps:
        check_platform_keys(open_program(sweep))
    if keys.get(composed.tree, "cluster.address"):
        raise SettingError("cluster.address would have no effect: the job starts a Ray of its own.", "cluster.address")
    if loads_code:
        try:
            for arm in arms:
                arm.check()
            if not arms:
                load_config(overrides)
        except (SettingError, SpaceError) as error:
            raise SettingError(f"{error}\nIf only the job's nodes have what is missing, add check=false.") from None
    return composed, sweeps


def _refuse_secrets(words: Sequence[str], overrides: Sequence[Override]) -> None:
    """Refuse a secret that is written out in a word, since Slurm keeps the job's script."""
    for word, override in zip(words, overrides, strict=True):
        if holds_secret(override.value, override.key) or holds_secret(word.partition("=")[2]):
            raise SettingError(
                f"{override.key}={HIDDEN} holds a secret, which Slurm would keep with the job.",
                override.key,
                f"Leave it in your environment, which the job gets, and write '{override.key}=${{oc.env:NAME}}'.",
            )


def _log_folder(composed: Composed) -> str:
    """Make the folder for the job's log: that of the results, unless those are in an object store."""
    results = composed.typed.get("results") or str(composed.tree.get("results") or "results")
    if "${" in results or not Location(results).local:
        folder = os.path.abspath("results")
    else:
        folder = absolute_path(Location(results).uri, composed.origins.get("results", Path.cwd()))
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise SettingError(
            f"Cannot write to {folder}: {error.strerror}.", "results", "Choose another results=."
        ) from None
    return folder


def _cores_per_node(composed: Composed, options: Mapping[str, str]) -> int:
    """Count the cores that each node needs for the sweep's slots, or for its GPUs. Slurm would give it one."""
    slots, workers, cpus = (
        value if isinstance(value := composed.tree.get(key), int) else 1 for key in ("slots", "workers", "cpus")
    )
    return cpus * max(math.ceil(slots * workers / _fewest_nodes(options)), _gpus_per_node(options))


def _fewest_nodes(options: Mapping[str, str]) -> int:
    fewest = options.get("nodes", "1").partition("-")[0]
    return max(1, int(fewest)) if fewest.isdecimal() else 1


def _gpus_per_node(options: Mapping[str, str]) -> int:
    """Count the GPUs that the options ask of each node. They are written `[TYPE:]N`, or `gpu[:TYPE][:N]` in `gres`."""

    def count(requests: Sequence[str]) -> int:
        numbers = [request.rpartition(":")[2] for request in requests if request]
        return sum(int(number) if number.isdecimal() else 1 for number in numbers)

    of_gres = count([request for request in options.get("gres", "").split(",") if request.startswith("gpu")])
    of_job = math.ceil(count(options.get("gpus", "").split(",")) / _fewest_nodes(options))
    return max(of_gres, of_job, count(options.get("gpus-per-node", "").split(",")))


def _job_environment() -> dict[str, str]:
    """Return this environment, without what describes a job from within which this one is submitted."""
    if "SLURM_JOB_ID" not in os.environ:
        return dict(os.environ)
    of_cluster = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT")
    return {name: value for name, value in os.environ.items() if name.startswith(of_cluster) or name[:6] != "SLURM_"}
