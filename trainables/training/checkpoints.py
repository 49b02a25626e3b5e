"""A run's folder.

`latest.pt` names the best weights that go with it. New weights get a new name and the old ones are deleted last, so
a crash at any moment leaves a matching pair. `result.json` marks the run as ended, and replaces `latest.pt`.
The `latest.pt` of a sharded run names its `shards-*` files in the same way.

A run is a function of its seed. So where one of these files is damaged, it is trained again, with a warning.
"""

import contextlib
import io
import json
import os
import pickle
import time
import warnings
import zipfile
from collections.abc import Collection
from typing import Any

import numpy as np
import torch

from trainables.errors import SettingError, is_out_of_memory
from trainables.models.weights import Weights, is_whole
from trainables.storage import PARTIAL, Location
from trainables.training.parallel import Ranks
from trainables.training.spec import RunResult

FORMAT = 1
LARGE_BYTES = 32 * 2**20
LONG_HISTORY = 100
"""From either size on, saving may cost as much as the training between two validations."""
TIME_SHARE = 0.1
"""The share of the training time that such checkpoints may take."""

NUMPY_TYPES = [np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bhilqBHILQefdFD"}]
NUMPY_TYPES += [np.float64(0).__reduce__()[0], np.empty(0).__reduce__()[0]]
"""What loading numpy's numbers and arrays calls. They hold no code, and optimisers often keep them."""


class UnusableCheckpoint(Exception):
    """The message completes "The checkpoint ..."."""


class Checkpoints:
    """Reads and writes the files of one run. With `sharded`, all those ranks write weights and checkpoints together."""

    def __init__(self, folder: Location, sharded: Ranks | None = None) -> None:
        self.folder = folder
        self.sharded = sharded
        self._shards: Collection[str] = ()  # the files of shards that `latest.pt` names
        self._named: str | None = None  # the best weights that `latest.pt` names
        self._large = False
        self._next_due = 0.0

    def read_result(self) -> RunResult | None:
        """Return the result of a run that has ended, unless it or its weights are damaged or cleaned away."""
        try:
            stored = (self.folder / "result.json").read_json()
            if stored is None:
                return None
            self._check_format(stored.pop("format"))
            result = RunResult(**stored)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError, AttributeError):
            self._warn_of_restart("has a damaged result.json")
            return None
        if result.state == "complete" and not is_whole(weights := self.folder / str(result.weights)):
            # Weights that are simply absent were deleted on purpose, to bound the disk.
            if weights.exists():
                self._warn_of_restart(f"has a damaged {result.weights}")
            return None
        return result

    def _read_latest(self) -> dict[str, Any] | None:
        """Return `latest.pt`, if there is one. Raises `UnusableCheckpoint` if the run cannot go on from it."""
        file = self.folder / "latest.pt"
        try:
            with open(file.uri, "rb") if file.local else io.BytesIO(file.read()) as content:
                latest = _load(content)
        except FileNotFoundError:
            return None
        self._check_format(latest["format"])
        self._named = json.loads(latest["loop"])[0]["weights"]
        if self._named and not is_whole(self.folder / self._named):
            raise UnusableCheckpoint(f"needs {self._named}, which is missing or damaged")
        return latest

    def read_latest(self) -> dict[str, Any] | None:
        """Return the checkpoint, if there is one. Raises `UnusableCheckpoint` if the run cannot go on from it."""
        return self._with_shards(self._read_latest())

    def _with_shards(self, latest: dict[str, Any] | None, ranks: Ranks | None = None) -> dict[str, Any] | None:
        """Fill in the tensors that a sharded run wrote beside its `latest.pt`."""
        if latest is None or "shards" not in latest:
            return latest
        from trainables.training.shard_files import read_shards  # it is slow to import

        found = read_shards(latest, self.folder, self.sharded or ranks or Ranks(), as_shards=self.sharded is not None)
        if found is None:
            raise UnusableCheckpoint("needs shards that are missing or damaged")
        self._shards = latest["shards"]
        return found

    def agree_on_latest(self, ranks: Ranks) -> dict[str, Any] | None:
        """Return the checkpoint that every rank goes on from, or None if all start afresh."""
        latest = None
        cause = None
        try:
            latest = self._read_latest()
        except UnusableCheckpoint as error:
            cause = str(error)
        causes, positions = zip(*ranks.gather((cause, latest and latest["loop"])), strict=True)
        if causes[0]:
            self._warn_of_restart(causes[0])
            return None
        if len(set(positions)) > 1:
            raise SettingError(f"The workers do not see the same files in {self.folder}.")
        try:
            return self._with_shards(latest, ranks)
        except UnusableCheckpoint as error:
            self._warn_of_restart(str(error))
            return None

    def _warn_of_restart(self, cause: str) -> None:
        warnings.warn(f"The checkpoint in {self.folder} {cause}. That run is trained again.", stacklevel=2)

    def _check_format(self, version: int) -> None:
        if version > FORMAT:
            raise SettingError(f"{self.folder} was written by a newer release (format {version}). Upgrade.")

    def write_weights(self, name: str, weights: Weights) -> None:
        if ranks := self.sharded:
            ranks.together(lambda: weights.write_gathering(self.folder / name if ranks.leads else None))
        else:
            weights.write(self.folder / name)

    def is_due(self, validations: int) -> bool:
        """Whether a checkpoint that nobody has asked for is worth its time."""
        is_due = not (self._large or validations > LONG_HISTORY) or time.perf_counter() >= self._next_due
        return self.sharded.agree(is_due) if self.sharded else is_due

    def write_latest(self, latest: dict[str, Any], best: str | None) -> None:
        """Write the checkpoint, and delete all best weights but the file `best`, which it names."""
        started = time.perf_counter()
        if ranks := self.sharded:
            from trainables.training.shard_files import write_shards

            rest = write_shards(latest, self.folder, ranks)
            ranks.together(lambda: self._replace_latest(rest, best) if ranks.leads else None)
        else:
            self._replace_latest(latest, best)
        now = time.perf_counter()
        self._next_due = now + (now - started) / TIME_SHARE

    def _replace_latest(self, latest: dict[str, Any], best: str | None) -> None:
        def save(path: str) -> None:
            with open(path, "wb") as file:
                _save({**latest, "format": FORMAT}, file)
                self._large = file.tell() >= LARGE_BYTES or "shards" in latest

        if self._large:
            _release_cache(self.folder / "latest.pt")
        (self.folder / "latest.pt").write_with(save)
        self._named = best
        self._shards = latest.get("shards", ())
        self.tidy(best)

    def write_result(self, result: RunResult) -> None:
        """Mark the run as ended, and delete what only a resume would need."""
        (self.folder / "result.json").write_json({"format": FORMAT, **vars(result)})
        (self.folder / "latest.pt").delete()
        self._named = None
        self._shards = ()
        self.tidy(result.weights)

    def tidy(self, best: str | None) -> None:
        """Delete half-written files, and best weights and shards that are neither `best` nor named by `latest.pt`.

        Only this run's own files go, since a sweep's driver may be writing its record into the folder.
        """
        kept = (best, self._named, *self._shards)
        for name in self.folder.names():
            is_torn = name.startswith(("latest.pt", "result.json")) and name.endswith(PARTIAL)
            if name not in kept and (name.startswith(("best-", "shards-")) or is_torn):
                (self.folder / name).delete()


def _release_cache(file: Location) -> None:
    """Let the system reuse the memory that caches a file which is about to be replaced. Fresh memory is slower."""
    if file.local and hasattr(os, "posix_fadvise"):
        with contextlib.suppress(OSError), open(file.uri, "rb") as content:
            os.posix_fadvise(content.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _save(latest: dict[str, Any], file: Any) -> None:
    try:
        torch.save(latest, file)
    except RuntimeError as error:
        if isinstance(error.__context__, OSError):  # torch's second error, from closing the archive on a full disk
            raise error.__context__ from None
        raise
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise SettingError(
            f"The state of train.optimizer, or of the task's param_groups, cannot be saved: {error}. "
            "Keep only tensors, numbers and text in it."
        ) from None


def _load(content: Any) -> dict[str, Any]:
    """Load a checkpoint without running code from it."""
    try:
        # torch.load does not compare the archive's checksums.
        if torch.serialization.get_crc32_options() and zipfile.ZipFile(content).testzip():
            raise zipfile.BadZipFile
        content.seek(0)
        with torch.serialization.safe_globals(NUMPY_TYPES):  # type: ignore[arg-type]
            try:
                return torch.load(content, map_location="cpu", weights_only=True)
            except pickle.UnpicklingError:
                content.seek(0)
                kinds = ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(content)))
    except Exception as error:  # damage to an archive shows as almost any kind of error
        if is_out_of_memory(error):
            raise
        raise UnusableCheckpoint("is damaged") from error
    raise UnusableCheckpoint(
        f"holds {kinds or 'objects'}, which cannot be loaded safely. Keep only tensors, numbers, text, lists and dicts "
        "in the state of train.optimizer"
    )
