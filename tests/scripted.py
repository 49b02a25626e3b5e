"""Spaces for the tests of scripts and functions."""

import json
import shutil
from pathlib import Path

import psutil
import yaml

BOWL = Path(__file__).parent / "sweeps" / "scripts" / "bowl.py"
RATES = [0.1, 0.3, 0.25, 0.9, 0.7, 0.8]


def bowl_space(folder, kind="script", args=None, **changes):
    shutil.copy(BOWL, folder)
    space = {
        kind: "bowl.py" if kind == "script" else "bowl.main",
        "args": {"lr": 0.1, "diary": str(folder / "diary.log")} | (args or {}),
        "objective": {"metric": "val_acc", "mode": "max"},
        "search": {"args.lr": RATES},
        "trials": len(RATES),
        "finalists": 0,
    }
    (folder / "bowl.yaml").write_text(yaml.safe_dump(space | changes))
    return folder / "bowl.yaml"


def own_space(folder, source, **space):
    """A space for `train.py` with this source, and a single trial."""
    (folder / "train.py").write_text(source)
    named = {} if "function" in space else {"script": "train.py"}
    (folder / "own.yaml").write_text(yaml.safe_dump(named | {"objective": "acc", "trials": 1, "finalists": 0} | space))
    return folder / "own.yaml"


def diary(folder):
    path = folder / "diary.log"
    return list(map(json.loads, path.read_text().split("\n")[:-1])) if path.exists() else []


def has_ended(pid, seconds=10):
    try:
        process = psutil.Process(int(pid))
        for _ in range(int(seconds * 20)):
            if process.status() == psutil.STATUS_ZOMBIE or not psutil.wait_procs([process], 0.05)[1]:
                return True
    except psutil.NoSuchProcess:
        return True
    return False
