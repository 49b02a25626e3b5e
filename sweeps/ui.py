"""`python -m sweeps.ui`."""

from sweeps.commands import execute

if __name__ == "__main__":
    execute("ui")
