"""Keeping the sweep's state out of Tune's snapshots."""

from typing import Any


class Stateless:
    """Tune pickles its parts for `Tuner.restore`. That is never used: a resume builds a new Tuner over the folder."""

    def __getstate__(self) -> dict[str, Any]:
        return {}
