"""`python -m sweeps.clean`."""

from sweeps.commands import execute

if __name__ == "__main__":
    execute("clean")
