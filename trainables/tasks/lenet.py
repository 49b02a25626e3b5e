"""Image classification with LeNet-300-100 or a small CNN (LeCun et al., 1998): the usual subjects of pruning."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from trainables import Rows, SettingError, Task
from trainables.data.tables import find_column
from trainables.tasks.bounds import Count, Share, check_bounds
from trainables.tasks.fit_plots import confusion_figure
from trainables.tasks.images import describe_images, load_images, read_listed_images


class Classifier(nn.Module):
    """Pooled convolutions, if any, then two hidden layers. It takes images from 0 to 1 and gives logits."""

    mean: Tensor
    std: Tensor

    def __init__(self, state: Mapping[str, Any], channels: list[int], hidden: tuple[int, int], dropout: float) -> None:
        super().__init__()
        self.classes = list(state["classes"])
        self.register_buffer("mean", state["mean"].reshape(-1, 1, 1).clone())
        self.register_buffer("std", state["std"].reshape(-1, 1, 1).clone())
        depth, height, width = state["shape"]
        self.convs = nn.ModuleList()
        for count in channels:
            self.convs.append(nn.Conv2d(depth, count, 3, padding=1))
            depth = count
            height = height // 2
            width = width // 2
        self.fc1 = nn.Linear(depth * height * width, hidden[0])
        self.fc2 = nn.Linear(*hidden)
        self.head = nn.Linear(hidden[1], len(self.classes))
        self.dropout = nn.Dropout(dropout) if dropout else nn.Identity()

    def forward(self, images: Tensor) -> Tensor:
        features = (images - self.mean) / self.std  # (batch, channels, height, width)
        for conv in self.convs:
            features = F.max_pool2d(conv(features), 2).relu()
        features = self.dropout(self.fc1(features.flatten(1)).relu())
        return self.head(self.dropout(self.fc2(features).relu()))


@dataclass(frozen=True)
class LeNet(Task):
    """Classify the images of IDX files or of a folder per class. Without a path, scikit-learn's digits."""

    path: Path | None = None
    size: Count | None = None
    architecture: Literal["mlp", "cnn"] = "mlp"
    hidden1: Count = 300
    hidden2: Count = 100
    channels1: Count = 16
    channels2: Count = 32
    dropout: Share = 0.0
    label_smoothing: Share = 0.0

    data_fields = ("path", "size")

    def __post_init__(self) -> None:
        check_bounds(self)
        for name in ("channels1", "channels2"):
            if self.architecture == "mlp" and (value := getattr(self, name)) != getattr(LeNet, name):
                raise SettingError(f"task.{name}={value} has no effect without task.architecture=cnn.")

    def data(self) -> Rows:
        return load_images(self.path, self.size)

    def prepare(self, train: Any) -> dict[str, Any]:
        return describe_images(train)

    def model(self, state: Any) -> Classifier:
        channels = [self.channels1, self.channels2] if self.architecture == "cnn" else []
        if channels and min(state["shape"][1:]) < 4:
            raise SettingError(f"task.architecture=cnn needs 4x4 pixels, not {state['shape'][1:]}. Set task.size=4.")
        return Classifier(state, channels, (self.hidden1, self.hidden2), self.dropout)

    def loss(self, model: Any, batch: Any) -> Tensor:
        images, labels = batch
        # Validation is not smoothed, so that trials with different smoothing can be compared.
        return F.cross_entropy(model(images), labels, label_smoothing=self.label_smoothing * model.training)

    def score(self, predictions: Tensor, targets: Tensor) -> dict[str, float]:
        return {"accuracy": (predictions.argmax(1) == targets).double().mean().item()}

    def inputs(self, table: Any, state: Any) -> tuple[Tensor]:
        """Images from a column `path` of file names, or from one column per pixel with values from 0 to 1."""
        shape = state["shape"]
        if table.shape[1] != torch.Size(shape).numel():
            return (read_listed_images(list(table[find_column(table, "path", "A table of image files")]), shape),)
        if any(dtype.kind not in "iuf" for dtype in table.dtypes) or not ((table >= 0) & (table <= 1)).all(axis=None):
            raise SettingError("A table of pixels must hold numbers from 0 to 1. Divide 8-bit values by 255.")
        return (torch.tensor(table.to_numpy("float32")).reshape(-1, *shape),)

    def outputs(self, predictions: Tensor, state: Any) -> dict[str, Any]:
        probability, best = predictions.double().softmax(1).max(1)
        return {"prediction": [state["classes"][index] for index in best.tolist()], "probability": probability.numpy()}

    def report(self, model: Any, data: Any) -> dict[str, Any]:
        import pandas as pd

        means = _class_means(data["train"], len(model.classes))
        rows = []
        figures = {}
        for name in ("val", "test"):
            if name in data:
                batches = [
                    (model(x).argmax(1), torch.cdist(x.flatten(1), means).argmin(1), y)
                    for x, y in data[name].batches(512)
                ]
                guesses, nearest, labels = (torch.cat(column).cpu() for column in zip(*batches, strict=True))
                for method, predicted in ((self.architecture, guesses), ("nearest class mean", nearest)):
                    rows.append(
                        {"set": name, "model": method, "accuracy": (predicted == labels).double().mean().item()}
                    )
                if name == "val":
                    figures["confusion"] = confusion_figure(labels, guesses, model.classes)
        return {"baselines": pd.DataFrame(rows), **figures}


def _class_means(part: Any, classes: int) -> Tensor:
    totals: Any = 0
    counts: Any = 0
    for images, labels in part.batches(512):
        members = F.one_hot(labels, classes).to(images.dtype).T  # (classes, batch)
        totals = totals + members @ images.flatten(1)
        counts = counts + members.sum(1, keepdim=True)
    return totals / counts.clamp_min(1)
