"""The command of a Slurm job that `sweeps submit` has queued. Users do not run it themselves."""

import json
import sys

from sweeps.cluster.slurm.allocation import Allocation, Order
from sweeps.commands.run import run
from sweeps.errors import exit_status

if __name__ == "__main__":
    allocation = Allocation(Order(**json.load(sys.stdin)))
    sys.exit(exit_status(lambda: allocation.run(run)))
