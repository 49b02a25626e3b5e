"""`python -m sweeps.run`."""

from sweeps.commands import execute

if __name__ == "__main__":
    execute("run")
