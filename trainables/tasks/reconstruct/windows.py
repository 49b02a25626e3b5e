"""Windows of frames that stay inside one trajectory and one split."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.data import Dataset

from trainables import Rows, SettingError
from trainables.tasks.reconstruct.frames import DiskFrames, Frames

Window = tuple[Tensor, Tensor, Tensor]


class Windows(Dataset[Window]):
    """A dataset of windows, each (x, weights, y) over the same frames, cut when it is read.

    A last window is set flush with the end if the stride would miss frames. A frame's weight is one over the number of
    windows that hold it, so every frame counts once and scores compare between window lengths.
    """

    def __init__(self, x: Frames, y: Frames, window: int, overlap: int) -> None:
        self.x = x
        self.y = y
        self.window = window
        self.is_on_disk = isinstance(x, DiskFrames)
        last = x.shape[1] - window
        self.starts = [*range(0, last, window - overlap), last]
        holders = torch.zeros(x.shape[1], dtype=y.dtype)
        for start in self.starts:
            holders[start : start + window] += 1
        self.weights = 1 / holders

    def __len__(self) -> int:
        return len(self.x) * len(self.starts)

    def __getitem__(self, index: int) -> Window:
        trajectory, frames = self._locate(index)
        return self.x[trajectory, frames], self.weights[frames], self.y[trajectory, frames]

    def _locate(self, index: int) -> tuple[int, slice]:
        trajectory, place = divmod(int(index), len(self.starts))
        return trajectory, slice(self.starts[place], self.starts[place] + self.window)

    def covered(self, indices: Sequence[int] | set[int]) -> Tensor:
        """Which (trajectory, frame) pairs lie in these windows."""
        mask = torch.zeros(self.x.shape[:2], dtype=torch.bool)
        for index in indices:
            mask[self._locate(index)] = True
        return mask


def split_by_trajectory(
    x: Frames, y: Frames, window: int, overlap: int, val: float, test: float, limit: int | None = None
) -> Rows:
    """The last trajectories are the test set. Validation sets and folds are whole trajectories among the others.

    With a `limit`, the first ones train and those before the test set validate.
    """
    if window > x.shape[1]:
        raise SettingError(f"task.window={window} is longer than a trajectory. Use at most {x.shape[1]}.")
    kept = len(x) - (max(1, round(len(x) * test)) if test else 0)
    if kept < 2:
        raise SettingError(
            f"{len(x)} trajectories are too few to hold out whole ones with task.test_fraction={test}. "
            "Set task.split=time."
        )
    held_out = Windows(x[kept:], y[kept:], window, overlap) if test else None
    if limit is not None:
        available = kept - max(1, round(len(x) * val))
        _check_limit(limit, available, "trajectories")
        train, validation = (Windows(x[s], y[s], window, overlap) for s in (slice(limit), slice(available, kept)))
        return Rows(train, val=validation, test=held_out)
    windows = Windows(x[:kept], y[:kept], window, overlap)
    return Rows(
        windows,
        groups=torch.arange(kept).repeat_interleave(len(windows.starts)).numpy(),
        val=val / (1 - test),
        test=held_out,
    )


def split_by_time(
    x: Frames, y: Frames, window: int, overlap: int, val: float, test: float, limit: int | None = None
) -> Rows:
    """Cut every trajectory into training, validation and test frames first, and into windows afterwards.

    A `limit` keeps the latest training frames.
    """
    count = x.shape[1]
    test_start = count - round(count * test)
    val_start = test_start - round(count * val)
    spans = {"training": slice(0, val_start), "validation": slice(val_start, test_start)}
    if limit is not None:
        _check_limit(limit, val_start, "frames")
        if limit < window:
            raise SettingError(f"task.train_examples={limit} frames do not fill task.window={window}. Raise it.")
        spans["training"] = slice(val_start - limit, val_start)
    if test:
        spans["test"] = slice(test_start, count)
    parts = {}
    for name, span in spans.items():
        if span.stop - span.start < window:
            raise SettingError(
                f"task.window={window} is longer than the {name} part, which has {span.stop - span.start} of the "
                f"{count} frames. Shorten it, or change task.val_fraction and task.test_fraction."
            )
        parts[name] = Windows(x[:, span], y[:, span], window, overlap)
    return Rows(parts["training"], val=parts["validation"], test=parts.get("test"))


def _check_limit(limit: int, available: int, unit: str) -> None:
    if not 1 <= limit <= available:
        raise SettingError(
            f"task.train_examples={limit} must be from 1 to the {available} {unit} that are not held out."
        )
