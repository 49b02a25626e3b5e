"""`python -m sweeps.submit`."""

from sweeps.commands import execute

if __name__ == "__main__":
    execute("submit")
