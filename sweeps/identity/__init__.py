"""What makes two commands the same sweep.

settings.py  the problem that its settings define, the defaults that it began with, and its name
inputs.py    the fingerprints of the code, the files and the rows that it reads
"""

from sweeps.identity.inputs import fingerprints
from sweeps.identity.settings import Difference, digest, problem, sweep_name

__all__ = ["Difference", "digest", "fingerprints", "problem", "sweep_name"]
