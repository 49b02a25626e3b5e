"""`python -m sweeps.steer`."""

from sweeps.commands import execute

if __name__ == "__main__":
    execute("steer")
