"""`python -m sweeps.report`."""

from sweeps.commands import execute

if __name__ == "__main__":
    execute("report")
