"""`python -m sweeps.compare`."""

from sweeps.commands import execute

if __name__ == "__main__":
    execute("compare")
