"""The soak's view of processes. Linux only: it adopts orphans, so that it can tell which ones outlive a sweep."""

import contextlib
import ctypes
import os
import time

import psutil

PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans():
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def alive(processes):
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def reap_orphans(besides=None):
    """As process 1 would. A worker takes its raylet for alive until that has been reaped."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)) and ended.si_pid != besides:
            os.waitpid(ended.si_pid, 0)


def train_workers(driver_pid):
    found = []
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in alive(psutil.Process(driver_pid).children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                if "".join(process.cmdline()).startswith("ray::RayTrainWorker"):
                    found.append(process)
    return sorted(found, key=lambda process: process.pid)


def script_processes(driver_pid):
    """The processes that run the soak's script, without those that started them."""
    found = []
    for worker in train_workers(driver_pid):
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [one for one in alive(worker.children(recursive=True)) if one.cmdline()[1:2] == ["soak_script.py"]]
    return sorted(found, key=lambda process: process.pid)


def end_leftovers():
    """Kill the descendants of this process that do not end within a minute. Returns their commands."""
    deadline, commands = time.monotonic() + 60, []
    while (left := alive(psutil.Process().children(recursive=True))) and time.monotonic() < deadline:
        reap_orphans()
        time.sleep(0.5)
    for process in left:
        with contextlib.suppress(psutil.NoSuchProcess):
            commands.append(" ".join(process.cmdline())[:100])
            process.kill()
    return commands
