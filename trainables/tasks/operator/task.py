"""The task's settings, data and loss."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset, default_collate

from trainables import Progress, Rows, SettingError, Task
from trainables.tasks.bounds import Count, Positive, check_bounds
from trainables.tasks.operator.fields import DiskPairs, Pairs, read_pairs, subset, synthetic_pairs
from trainables.tasks.operator.grids import Placement, grid_points
from trainables.tasks.operator.metrics import field_errors
from trainables.tasks.operator.model import QueryOperator
from trainables.tasks.operator.own_network import OwnOperator
from trainables.tasks.operator.report import operator_report
from trainables.tasks.shards import sampled_parts, spread_sample

FILE_FIELDS = ("path", "test_path", "other_path", "x_key", "y_key", "channels_first")
TEST_SHARE = 0.1
VAL_SHARE = 0.2


@dataclass(frozen=True)
class Operator(Task):
    """Learns a map between 2D fields that can be read at any point (Micrometer, arXiv 2410.05281)."""

    path: Path | None = None
    test_path: Path | None = None
    other_path: Path | None = None
    x_key: str = "x"
    y_key: str = "y"
    channels_first: bool = False
    placement: Placement = "left"

    fourier_width: Count = 16
    modes: Count = 4
    patch: Count = 4
    width: Count = 32
    depth: Count = 1
    heads: Count = 2
    sharpness: Positive = 1.5
    queries: Count = 64
    chunk: Count = 1024

    train_examples: Count | None = None
    standardise: bool = True

    data_fields = (*FILE_FIELDS, "train_examples")

    def __post_init__(self) -> None:
        check_bounds(self)
        if self.width % self.heads:
            raise SettingError(f"task.width={self.width} must be a multiple of task.heads={self.heads}.")
        if self.x_key == self.y_key:
            raise SettingError(f"task.x_key and task.y_key are both {self.x_key!r}. Name two different arrays.")
        if self.path is None:
            for name in (*FILE_FIELDS, "placement"):
                if getattr(self, name) != getattr(Operator, name):
                    raise SettingError(f"task.{name} describes your files, but the data is synthetic. Set task.path.")
        elif self.test_path is not None and Path(self.test_path).resolve() == Path(self.path).resolve():
            raise SettingError(f"task.test_path={self.test_path} is the training file. Drop it to hold out a tenth.")

    def data(self) -> Rows:
        if self.path is None:
            x, y = synthetic_pairs(816)
            coarse = TensorDataset(x[16:, ::2, ::2].contiguous(), y[16:, ::2, ::2].contiguous())
            return self._rows(coarse, {"other": TensorDataset(x[:16], y[:16])}, None)
        pairs = self._read("path")
        test = self._read("test_path", like=pairs) if self.test_path else None
        extra = {"other": self._read("other_path", like=pairs)} if self.other_path else {}
        return self._rows(pairs, extra, test)

    def _rows(self, pairs: Pairs, extra: dict[str, Pairs], test: Pairs | None) -> Rows:
        if self.train_examples is None:
            return Rows(pairs, split="random", val=extra or None, test=test or TEST_SHARE)
        # Every limit has the same held-out examples, and a smaller training set is part of a larger one.
        order = torch.randperm(len(pairs), generator=torch.Generator().manual_seed(0))
        tested = 0 if test else math.ceil(TEST_SHARE * len(pairs))
        held = tested + math.ceil(VAL_SHARE * len(pairs))
        if self.train_examples > len(pairs) - held:
            raise SettingError(
                f"task.train_examples={self.train_examples} is more than the {max(0, len(pairs) - held)} examples "
                "that are not held out. Lower or unset it."
            )
        train, val = (subset(pairs, rows) for rows in (order[held:][: self.train_examples], order[tested:held]))
        return Rows(train, val={"val": val, **extra}, test=test or subset(pairs, order[:tested]))

    def _read(self, name: str, like: Pairs | None = None) -> Pairs:
        path = getattr(self, name)
        pairs = read_pairs(path, f"task.{name}", self.x_key, self.y_key, self.channels_first)
        expected: Any = like.tensors if like else pairs
        for key, field, known in zip((self.x_key, self.y_key), pairs, expected, strict=True):
            if field.shape[-1] != known.shape[-1]:
                raise SettingError(
                    f"{key!r} has {field.shape[-1]} channels in task.{name}={path} and {known.shape[-1]} in "
                    "task.path. Only the grid may differ between the files."
                )
        return TensorDataset(*pairs) if isinstance(pairs[0], Tensor) else DiskPairs(*pairs)

    def prepare(self, train: Any) -> dict[str, Any]:
        if isinstance(pairs := getattr(train, "dataset", None), DiskPairs):
            rows = spread_sample(np.asarray(train.indices), sum(field.nbytes for field in pairs[0]))
            x, y = default_collate([pairs[row] for row in rows])
        else:
            x, y = train.tensors
        state: dict[str, Any] = {"grid": list(x.shape[1:3])}
        for name, field in (("x", x), ("y", y)):
            std, mean = torch.std_mean(field.flatten(0, 2), dim=0, correction=0)
            if not self.standardise:
                std = torch.ones_like(std)
                mean = torch.zeros_like(mean)
            state |= {f"{name}_mean": mean, f"{name}_std": std.masked_fill(std == 0, 1)}
        return state

    def network(self, x_channels: int, y_channels: int) -> nn.Module | None:
        """Override this for an architecture of your own, whose `forward(x, points)` is as `QueryOperator`'s."""
        return None

    def model(self, state: Mapping[str, Any]) -> QueryOperator | OwnOperator:
        if (own := self.network(len(state["x_mean"]), len(state["y_mean"]))) is not None:
            return OwnOperator(own, state, self.placement, self.chunk)
        if self.patch > (side := max(*state["grid"], 2 * self.modes)):
            raise SettingError(f"task.patch={self.patch} is larger than the whole grid. Use at most {side}.")
        return QueryOperator(
            state,
            fourier_width=self.fourier_width,
            modes=self.modes,
            patch=self.patch,
            width=self.width,
            depth=self.depth,
            heads=self.heads,
            sharpness=self.sharpness,
            placement=self.placement,
            chunk=self.chunk,
        )

    def loss(self, model: QueryOperator, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, y = batch
        points = grid_points(y.shape[1:3], self.placement, model.y_mean)
        targets = y.flatten(1, 2)
        if model.training:
            # Each update has one seed, so that all its workers and micro-batches draw the same points.
            generator = torch.Generator().manual_seed(int(model.query_seed))
            drawn = torch.randperm(len(points), generator=generator)[: self.queries].to(y.device)
            points = points[drawn]
            targets = targets[:, drawn]
        return ((model(x, points) - targets) / model.y_std).square().mean()

    def after_update(self, model: QueryOperator, progress: Progress) -> None:
        model.query_seed.add_(1)

    def predict(self, model: QueryOperator, batch: tuple[Tensor, Tensor]) -> Tensor:
        x, y = batch
        return model(x, grid_points(y.shape[1:3], self.placement, model.y_mean)).unflatten(1, y.shape[1:3])

    def score(self, predictions: Tensor, targets: Tensor) -> dict[str, float]:
        return field_errors(predictions, targets)

    def report(self, model: QueryOperator, data: Any) -> dict[str, Any]:
        source = Path(self.path).name if self.path else "synthetic"
        return operator_report(lambda batch: self.predict(model, batch), sampled_parts(data), source, self.placement)
