"""MLflow's entry point. A copy travels in every logged model, so the name that it imports must never move."""

import importlib.util
import os
import sys
from typing import Any


def _load_pyfunc(data: str) -> Any:
    if importlib.util.find_spec("trainables") is None:
        sys.path.append(os.path.join(data, "platform.zip"))
    from sweeps.record.predictor import load_served

    return load_served(data)
