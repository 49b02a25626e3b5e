"""Unpacking what a release stored, as if its user had worked in another folder."""

import json
import tarfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent


@dataclass(frozen=True)
class Stored:
    """A sweep's `folder` and the `words` that made it. With `more`, its release `added` trials of these values."""

    folder: Path
    words: list[str]
    more: list[str]
    added: list[dict]


def archives():
    """Their names, as `RELEASE/CASE`."""
    return sorted(f"{file.parent.name}/{file.name.partition('.')[0]}" for file in HERE.glob("*/*.tar.xz"))


def unpack(name, home):
    with tarfile.open(HERE / f"{name}.tar.xz") as archive:
        archive.extractall(home, filter="data")
    first_home = f"/tmp/user/{Path(name).name}"
    for file in (*home.rglob("*.json"), *home.rglob("*.yaml")):
        if first_home in (text := file.read_text()):
            file.write_text(text.replace(first_home, str(home)))
    case = json.loads((home / "case.json").read_text())
    return Stored(home / "results" / case["folder"], case["words"], case["more"], case["added"])
