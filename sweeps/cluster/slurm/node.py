"""What each node of a sweep's Slurm job runs, apart from the first. Users do not run it themselves."""

import signal
import socket
import sys

from sweeps.cluster.connection import lending_this_node
from sweeps.errors import SweepError, exit_status

CONNECT_SECONDS = 15


def main(name: str, head: str) -> None:
    """Join the Ray at `head` under Slurm's `name` for this node, and stay until the driver closes this input."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    host, _, port = head.rpartition(":")
    try:
        # Ray would try for minutes. This also shows which of the node's addresses the head can be reached from.
        with socket.create_connection((host.strip("[]"), int(port)), timeout=CONNECT_SECONDS) as probe:
            own_host = probe.getsockname()[0]
    except OSError as error:
        raise SweepError(f"{name} cannot reach the job's first node at {head}: {error}. Is there a firewall?") from None
    with lending_this_node(head, own_host, name):
        sys.stdin.read()


if __name__ == "__main__":
    sys.exit(exit_status(lambda: main(*sys.argv[1:])))
