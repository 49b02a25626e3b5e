"""The command of a Ray job that `sweeps.submit` has uploaded. Users do not run it themselves."""

import sys

from sweeps.cluster.shipping.submission import enter_upload
from sweeps.commands.run import main
from sweeps.errors import exit_status

if __name__ == "__main__":
    sys.exit(exit_status(lambda: main(enter_upload())))
