"""The task's settings, data and loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn

from trainables import Mean, Rows, SettingError, Task
from trainables.tasks.bounds import Count, CountOrZero, PositiveShare, Share, check_bounds
from trainables.tasks.reconstruct.frames import masked_frames, read_frames, synthetic_frames
from trainables.tasks.reconstruct.metrics import frame_errors, frame_sum
from trainables.tasks.reconstruct.models import (
    CONVOLUTIONS,
    CnnTransformer,
    Lstm,
    MlpTransformer,
    Reconstructor,
    TimeAttention,
)
from trainables.tasks.reconstruct.report import reconstruct_report
from trainables.tasks.reconstruct.scalers import Scaler, ScalerKind, fit_scaler
from trainables.tasks.reconstruct.windows import Window, split_by_time, split_by_trajectory
from trainables.tasks.shards import sampled_parts

ENOUGH_TRAJECTORIES = 5


@dataclass(frozen=True)
class Reconstruct(Task):
    """Rebuilds fields from a few sampled points, a window of frames at a time (SICKLE, arXiv 2508.03872)."""

    path: Path | None = None
    x_key: str = "X"
    y_key: str = "Y"
    trajectories: bool | None = None
    split: Literal["trajectories", "time"] | None = None
    val_fraction: PositiveShare = 0.15
    test_fraction: Share = 0.2
    window: Count = 8
    overlap: CountOrZero = 0

    x_scaler: ScalerKind = "standard"
    y_scaler: ScalerKind = "standard"
    architecture: Literal["mlp_transformer", "cnn_transformer", "lstm"] = "mlp_transformer"
    width: Count = 48
    depth: Count = 2
    heads: Count = 4
    channels: Count = 16
    dropout: Share = 0.0

    train_examples: Count | None = None

    data_fields = (
        *("path", "x_key", "y_key", "trajectories"),
        *("split", "val_fraction", "test_fraction", "window", "overlap", "train_examples"),
    )

    def __post_init__(self) -> None:
        check_bounds(self)
        if self.overlap >= self.window:
            raise SettingError(f"task.overlap={self.overlap} must be below task.window={self.window}.")
        if self.val_fraction + self.test_fraction >= 1:
            raise SettingError(
                f"task.test_fraction={self.test_fraction} and task.val_fraction={self.val_fraction} leave nothing to "
                "train on. Keep their sum below 1."
            )
        if self.architecture != "lstm" and self.width % self.heads:
            raise SettingError(f"task.width={self.width} must be a multiple of task.heads={self.heads}.")
        needs = {
            "heads": self.architecture == "lstm" and "a transformer as task.architecture",
            "channels": self.architecture != "cnn_transformer" and "task.architecture=cnn_transformer",
            **dict.fromkeys(("x_key", "y_key", "trajectories"), self.path is None and "task.path"),
        }
        for name, need in needs.items():
            if need and getattr(self, name) != getattr(Reconstruct, name):
                raise SettingError(f"task.{name}={getattr(self, name)} would have no effect: it needs {need}.")

    def data(self) -> Rows:
        x, y = read_frames(self.path, self.x_key, self.y_key, self.trajectories) if self.path else synthetic_frames()
        whole = self.split == "trajectories" if self.split else len(x) >= ENOUGH_TRAJECTORIES
        if whole and self.train_examples is None and self.val_fraction != Reconstruct.val_fraction:
            raise SettingError(
                f"task.val_fraction={self.val_fraction} only applies to a split in time, and this one holds out whole "
                "trajectories. Set folds.val_fraction instead."
            )
        split = split_by_trajectory if whole else split_by_time
        return split(x, y, self.window, self.overlap, self.val_fraction, self.test_fraction, self.train_examples)

    def prepare(self, train: Any) -> dict[str, Any]:
        windows = train.dataset
        chosen = {int(index) for index in train.indices}
        frames = windows.covered(chosen)
        if shared := int((frames & windows.covered(set(range(len(windows))) - chosen)).sum()):
            raise SettingError(
                f"The folds.* settings put {shared} frames into both training and held-out windows. Drop folds.split "
                "and folds.test_fraction, and use task.split and task.test_fraction, which keep frames apart."
            )
        return {
            "x_shape": list(windows.x.shape[2:]),
            "y_shape": list(windows.y.shape[2:]),
            "x_scaler": fit_scaler(masked_frames(windows.x, frames), self.x_scaler),
            "y_scaler": fit_scaler(masked_frames(windows.y, frames), self.y_scaler),
        }

    def model(self, state: Mapping[str, Any]) -> Reconstructor:
        network = self.network(tuple(state["x_shape"]), tuple(state["y_shape"]))
        return Reconstructor(network, Scaler(state["x_scaler"]), Scaler(state["y_scaler"]))

    def network(self, x_shape: tuple[int, ...], y_shape: tuple[int, ...]) -> nn.Module:
        """Maps scaled (batch, window, *x_shape) to (batch, window, *y_shape). Override it for your own architecture."""
        if self.architecture == "lstm":
            return Lstm(x_shape, y_shape, self.width, self.depth, self.dropout)
        attention = TimeAttention(self.window, self.width, self.depth, self.heads, self.dropout)
        if self.architecture == "mlp_transformer":
            return MlpTransformer(x_shape, y_shape, self.width, attention)
        if len(x_shape) != len(y_shape) or len(x_shape) - 1 not in CONVOLUTIONS:
            raise SettingError(
                "task.architecture=cnn_transformer maps a 1D, 2D or 3D field to another of as many axes, but a frame "
                f"has shape {x_shape} in {self.x_key} and {y_shape} in {self.y_key}. Use mlp_transformer or lstm."
            )
        return CnnTransformer(x_shape, y_shape, self.width, self.channels, attention)

    def loss(self, model: Reconstructor, batch: Window) -> Mean:
        x, weights, y = batch
        scaled = model.network(model.x_scaler(x))
        if scaled.shape != y.shape:
            raise SettingError(f"The network gave shape {tuple(scaled.shape)} for a target of {tuple(y.shape)}.")
        error = scaled - model.y_scaler(y)
        return Mean(frame_sum(error.square(), weights), weights.sum())

    def predict(self, model: Reconstructor, batch: Window) -> tuple[Tensor, dict[str, Tensor]]:
        x, weights, y = batch
        return model(x), {"y": y, "weights": weights}

    def score(self, predictions: Tensor, targets: Mapping[str, Tensor]) -> dict[str, float]:
        return frame_errors(predictions, targets["y"], targets["weights"])

    def report(self, model: Reconstructor, data: Any) -> dict[str, Any]:
        return reconstruct_report(model, sampled_parts(data), Path(self.path).name if self.path else "synthetic")
