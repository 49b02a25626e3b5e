"""Machines made of namespaces: each has its own network, processes and disk. Their switch has no route out."""

import contextlib
import ctypes
import os
import shutil
import socket
import subprocess
import time

import psutil

CLONE_NEWNET = 0x40000000
UNSHARE = ["unshare", "--net", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"]


def why_not():
    """What is missing for these machines, if anything."""
    if missing := [program for program in ("unshare", "nsenter", "ip") if not shutil.which(program)]:
        return f"needs {' and '.join(missing)}, from util-linux and iproute2"
    script = "ip link add switch type bridge && ip link add one type veth peer name two && mount -t tmpfs none /tmp"
    tried = subprocess.run([*UNSHARE, "sh", "-c", script], capture_output=True, text=True)
    return f"needs the privilege to make namespaces: {tried.stderr.strip()}" if tried.returncode else None


def wait_for(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.2)
    return found


class Machine:
    """Its `private` folders start empty, and no other machine sees them. The first machine holds the switch."""

    def __init__(self, name, number, environment, logs, private=(), switch=None):
        self.name, self.address, self.logs = name, f"10.213.7.{number}", logs
        self.environment = environment | {"MACHINE": name}
        self._started = []
        # This shell is process 1: it reaps orphans, and takes them all along when its input closes.
        self._holder = subprocess.Popen(
            [*UNSHARE, "bash", "-c", "echo; read"], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._holder.stdout.readline()
        self.pid = psutil.Process(self._holder.pid).children()[0].pid
        for folder in private:
            self.run("mount", "-t", "tmpfs", "none", folder, check=True)
        if switch is None:
            self.ip("link add eth0 type bridge")
        else:
            self.ip(f"link add eth0 type veth peer name {name} netns {switch.pid}")
            switch.ip(f"link set dev {name} master eth0 up")
        for words in (f"address add {self.address}/24 dev eth0", "link set eth0 up", "link set lo up"):
            self.ip(words)

    def ip(self, words):
        subprocess.run(["nsenter", "-t", str(self.pid), "--net", "ip", *words.split()], check=True)

    def _command(self, arguments, cwd):
        enter = ["nsenter", "-t", self.pid, "--net", "--mount", "--pid", "env", "-C", cwd]
        return list(map(str, [*enter, *arguments]))

    def run(self, *arguments, cwd="/", check=False, **environment):
        command = self._command(arguments, cwd)
        done = subprocess.run(command, env=self.environment | environment, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def start(self, name, *arguments):
        with open(self.logs / f"{self.name}-{name}.log", "w") as log:
            options = {"env": self.environment, "stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
            self._started.append(subprocess.Popen(self._command(arguments, "/"), **options))

    def path(self, path):
        """One of its files, as seen from outside."""
        return type(path)(f"/proc/{self.pid}/root{path}")

    @contextlib.contextmanager
    def network(self):
        """This thread opens its connections from the machine."""
        setns = ctypes.CDLL(None, use_errno=True).setns
        with open("/proc/thread-self/ns/net") as own, open(f"/proc/{self.pid}/ns/net") as other:
            assert setns(other.fileno(), CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
            try:
                yield
            finally:
                setns(own.fileno(), CLONE_NEWNET)

    def listens(self, port):
        with self.network(), socket.socket() as probe:
            return probe.connect_ex((self.address, port)) == 0

    def power_off(self):
        """The cable goes first, so that no peer is told."""
        if self._holder.poll() is None:
            self.ip("link set eth0 down")
            self._holder.communicate()
            for process in self._started:
                process.wait()
