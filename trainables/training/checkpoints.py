"""A run's folder.

`latest.pt` names the best weights that go with it. New weights get a new name and the old ones are deleted last, so
a crash at any moment leaves a matching pair. `result.json` marks the run as ended, and replaces `latest.pt`.
"""

import dataclasses
import io
from typing import Any

import torch

from trainables.errors import SettingError
from trainables.storage import PARTIAL, Location
from trainables.training.spec import RunResult
from trainables.training.weights import Weights

FORMAT = 1


class Checkpoints:
    def __init__(self, folder: Location) -> None:
        self.folder = folder

    def read_result(self) -> RunResult | None:
        """The result of a run that has ended, unless its weights have been cleaned away since."""
        stored = (self.folder / "result.json").read_json()
        if stored is None or (stored["state"] == "complete" and not (self.folder / stored["weights"]).exists()):
            return None
        self._check_format(stored.pop("format"))
        return RunResult(**stored)

    def read_latest(self) -> dict[str, Any] | None:
        try:
            content = (self.folder / "latest.pt").read()
        except FileNotFoundError:
            return None
        latest = torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
        self._check_format(latest["format"])
        return latest

    def _check_format(self, version: int) -> None:
        if version > FORMAT:
            raise SettingError(f"{self.folder} was written by a newer release (format {version}). Upgrade.")

    def write_weights(self, name: str, weights: Weights) -> None:
        (self.folder / name).write(weights.to_bytes())

    def write_latest(self, latest: dict[str, Any], best: str | None) -> None:
        content = io.BytesIO()
        torch.save({**latest, "format": FORMAT}, content)
        (self.folder / "latest.pt").write(content.getvalue())
        self._tidy(best)

    def write_result(self, result: RunResult) -> None:
        (self.folder / "result.json").write_json({"format": FORMAT, **dataclasses.asdict(result)})
        (self.folder / "latest.pt").delete()
        self._tidy(result.weights)

    def _tidy(self, best: str | None) -> None:
        for name in self.folder.names():
            if name != best and (name.startswith("best-") or name.endswith(PARTIAL)):
                (self.folder / name).delete()
