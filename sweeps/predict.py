"""`python -m sweeps.predict`."""

from sweeps.commands import execute

if __name__ == "__main__":
    execute("predict")
