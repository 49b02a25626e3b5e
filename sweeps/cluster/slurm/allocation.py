"""Inside a sweep's Slurm job: one Ray on all its nodes, and going back into the queue at the time limit.

The driver runs on the first node, where it starts Ray's head. Ray's token travels to the others in their environment.
"""

import contextlib
import functools
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from sweeps.arms import compose_arms
from sweeps.cluster.connection import OWN_TOKEN, Runtime, connected, own_address
from sweeps.cluster.opening import open_pool
from sweeps.cluster.slurm.controller import SlurmError, job_details, node_address, node_names, slurm
from sweeps.config.checked import Config
from sweeps.config.compose import compose
from sweeps.config.launch_values import launched_at
from sweeps.config.overrides import parse_overrides
from sweeps.errors import SweepError
from sweeps.identity import digest
from sweeps.results.folder import SweepFolder
from sweeps.results.resuming import sweep_of_space
from sweeps.results.retention import is_checkpoint
from sweeps.scheduling.stage import Pool, Supervisor

TIME_IS_UP = signal.SIGUSR2
"""Slurm sends this shortly before the time limit. Tune takes SIGUSR1 for itself."""
JOIN_SECONDS = 300
LEAVE_SECONDS = 10
OF_EACH_TASK = ("_PER_TASK", "_NTASKS", "_NPROCS", "_TASKS_PER_NODE", "_GPU_BIND", "_CPUS_PER_GPU")
"""With a variable whose name holds one of these, srun would give a node's process only a part of that node."""
PROGRAMS_FOLDERS = {"files", "logs", "tune", "downloads"}
"""What lies in these folders of a sweep may have a new name each time that the same work is done."""


@dataclass(frozen=True)
class Order:
    """What a job is to do: the `words` of `sweeps run`, in a `directory`. It pauses that long before its time limit.

    The Unix time at which it was `submitted` is the sweep's `${now:...}`, so that every stay finds the same folder.
    `space` is the digest that the space had then.
    """

    directory: str
    words: list[str]
    warning_seconds: int
    submitted: float | None = None
    space: str | None = None


def space_digest(words: Sequence[str]) -> str | None:
    """Hash what the space's files and the words say together. A sweep's own `config.yaml` may change as it runs."""
    overrides = parse_overrides(words)
    composed = compose(overrides)
    if sweep_of_space(composed):
        return None
    sweeps = [arm for _, arm in compose_arms(overrides)] or [composed]
    return digest([[sweep.tree, sweep.search] for sweep in sweeps])


class Allocation:
    """One stay of a job on its nodes. It runs the sweep on them, and requeues the job if the time is up first."""

    def __init__(self, order: Order) -> None:
        self._order = order
        self._job = os.environ["SLURM_JOB_ID"]
        self._is_time_up = False
        self._has_got_further: list[Callable[[], bool]] = []  # one for each sweep's folder
        # A sweep that is slow to pause loses no more than after a crash. The job would be lost at the limit.
        self._last_call = threading.Timer(0.9 * order.warning_seconds, self._requeue_unpaused)
        self._last_call.daemon = True

    def run(self, sweep: Callable[..., None]) -> None:
        """Call `sweep` with the order's words, and with the function that opens its pool of slots."""
        os.chdir(self._order.directory)
        os.environ.pop("RAY_ADDRESS", None)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a job may start with it ignored
        signal.signal(TIME_IS_UP, self._pause)
        print(f"Slurm job {self._job} runs on {os.environ['SLURM_JOB_NODELIST']}.", flush=True)
        if self._order.space and self._order.space != space_digest(self._order.words):
            raise SweepError(
                "The space was edited after this job was submitted, so the job would run another sweep. Submit it "
                "again, as it was or as it is now. To queue several variants, give each a file or overrides of its own."
            )
        try:
            with launched_at(self._order.submitted):
                sweep(self._order.words, self._open_pool)
        except (SweepError, KeyboardInterrupt):
            if not self._is_time_up:
                raise
            self._last_call.cancel()
            self._requeue()

    def _pause(self, *_: Any) -> None:
        """Interrupt the sweep as Ctrl-C would, once."""
        if not self._is_time_up:
            self._is_time_up = True
            self._last_call.start()
            signal.raise_signal(signal.SIGINT)

    def _open_pool(
        self, config: Config, folder: SweepFolder, supervisor: Supervisor
    ) -> contextlib.AbstractContextManager[Pool]:
        """Note how far the sweep is, and open its slots on the job's nodes."""
        resumes = config.program.can_pause(config.settings)
        before = kept_work(folder, resumes)
        self._has_got_further.append(lambda: bool(kept_work(folder, resumes) - before))
        return open_pool(config, folder, supervisor, functools.partial(on_all_nodes, tick=supervisor.tick))

    def _requeue(self) -> None:
        """Put the job back into the queue, unless it would then do the same work again, for ever."""
        if not any(has_got_further() for has_got_further in self._has_got_further):
            raise SweepError(
                "The time limit came before any work could be kept, so the job is not requeued. Submit it again with a "
                "longer slurm.time. A script must end within that time, unless it is resumable."
            )
        if job_details(self._job).state != "RUNNING":  # requeueing would bring a cancelled job back
            raise SweepError("The job was stopped. Nothing is lost: the same submission carries on.")
        print("The time limit is near. The job goes back into the queue, and will carry on from here.", flush=True)
        try:
            slurm("scontrol", "requeue", self._job)
        except SlurmError as error:
            raise SweepError(f"Slurm did not requeue it ({error.reason}). The same submission carries on.") from None

    def _requeue_unpaused(self) -> None:
        try:
            self._requeue()
        except SweepError as error:
            print(error, file=sys.stderr, flush=True)


def kept_work(folder: SweepFolder, resumes: bool) -> set[tuple[Any, ...]]:
    """Return a mark for each piece of work that another command would not repeat.

    Those are the records of trials, levels and exports and, if a run `resumes` where it was cut off, how far it got.
    """
    marks: set[tuple[Any, ...]] = set()
    for trial in folder.read_trials():
        if trial.state != "running" and not trial.interrupted:
            marks.add((trial.number, trial.state, repr(trial.reruns)))
    for name, size in folder.root.files().items():
        path = PurePosixPath(name)
        if PROGRAMS_FOLDERS.intersection(path.parts):
            continue
        if path.suffix == ".json":
            marks.add((name,))
        elif resumes and (is_checkpoint(path.name) or path.name == "reports.jsonl"):
            marks.add((name, size))  # each holds the run's history, and so grows
    return marks


@contextlib.contextmanager
def on_all_nodes(config: Config, tick: Callable[[], None]) -> Iterator[Runtime]:
    """Start a Ray that spans the job's nodes. On a single one it is the usual embedded Ray, on loopback."""
    others = [name for name in node_names(os.environ["SLURM_JOB_NODELIST"]) if name != os.environ["SLURMD_NODENAME"]]
    if not others:
        with connected(config) as runtime:
            yield runtime
        return
    try:
        host = own_address(node_address(others[0]))
    except OSError as error:
        raise SweepError(f"The node {others[0]} cannot be reached from the job's first: {error}.") from None
    variables = {name: value for name, value in os.environ.items() if not _is_of_each_task(name)}
    with connected(config, host) as runtime:
        import ray

        with _started_nodes(others, ray.get_runtime_context().gcs_address, variables | OWN_TOKEN) as steps:
            wait_for_nodes(steps, lambda: [node["NodeName"] for node in ray.nodes() if node["Alive"]], tick)
            yield runtime


def _is_of_each_task(variable: str) -> bool:
    if variable == "SLURM_GPUS":  # it is the job's total, which srun would ask of each node
        return True
    return variable.startswith(("SLURM_", "SRUN_")) and any(part in variable for part in OF_EACH_TASK)


@contextlib.contextmanager
def _started_nodes(
    names: Sequence[str], head: str, variables: Mapping[str, str]
) -> Iterator[dict[str, "subprocess.Popen[bytes]"]]:
    """Start a job step on each node, which stays in the Ray at `head` until its input closes.

    Each has an srun of its own, so that one node's end is seen at once, and does not end the others.
    """
    steps = {}
    try:
        for name in names:
            srun = ["srun", "--quiet", "--nodes=1", "--ntasks=1", f"--nodelist={name}", "--cpu-bind=none"]
            srun += ["--export=ALL", "--mpi=none"]
            node = [sys.executable, "-m", "sweeps.cluster.slurm.node", name, head]
            steps[name] = subprocess.Popen([*srun, *node], stdin=subprocess.PIPE, env=variables)
        yield steps
    finally:
        deadline = time.monotonic() + LEAVE_SECONDS
        for step in steps.values():
            assert step.stdin is not None
            step.stdin.close()
        for step in steps.values():
            try:
                step.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                step.terminate()  # srun then kills what it has started


def wait_for_nodes(
    steps: Mapping[str, "subprocess.Popen[bytes]"], joined: Callable[[], Sequence[str]], tick: Callable[[], None]
) -> None:
    """Wait until every node has joined, since the slots are counted at the start. Raise as soon as one cannot."""
    deadline = time.monotonic() + JOIN_SECONDS
    while missing := sorted(steps.keys() - set(joined())):
        way_out = "Mend that, or leave the node out with slurm.exclude="
        if ended := [name for name in missing if steps[name].poll() is not None]:
            raise SweepError(f"The node {ended[0]} could not join, for the reason above. {way_out}{ended[0]}.")
        if time.monotonic() > deadline:
            raise SweepError(f"The node {missing[0]} has not joined in {JOIN_SECONDS} s. {way_out}{missing[0]}.")
        tick()
        time.sleep(0.2)
