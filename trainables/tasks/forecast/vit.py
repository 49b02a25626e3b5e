"""The same trunk as a vision transformer."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainables import Metric, Rows, SettingError
from trainables.tasks.bounds import Count
from trainables.tasks.forecast.devices import SplitLinear, traffic
from trainables.tasks.forecast.trunk import Sizes, SplitTask, Trunk
from trainables.tasks.images import describe_images, load_images
from trainables.tasks.lenet import LeNet


class VisionTransformer(nn.Module):
    """Images from 0 to 1 -> logits, read from the class token."""

    mean: Tensor
    std: Tensor

    def __init__(self, sizes: Sizes, state: Mapping[str, Any], patch: int, message_loss: float) -> None:
        super().__init__()
        self.patch = patch
        self.message_loss = message_loss
        self.classes = list(state["classes"])
        self.register_buffer("mean", state["mean"].reshape(-1, 1, 1).clone())
        self.register_buffer("std", state["std"].reshape(-1, 1, 1).clone())
        channels, height, width = state["shape"]
        self.trunk = Trunk(sizes, (height // patch) * (width // patch), channels * patch**2, causal=False)
        self.head = SplitLinear(sizes.width, len(self.classes), sizes.devices, norm=True)

    def forward(self, images: Tensor, message_loss: float | None = None) -> Tensor:
        return self.logits(images, self.message_loss if message_loss is None else message_loss)

    def logits(self, images: Tensor, message_loss: float) -> Tensor:
        patches = functional.pixel_unshuffle((images - self.mean) / self.std, self.patch).flatten(2).mT
        return self.head(self.trunk(patches, message_loss)[:, :1], message_loss)[:, 0]


@dataclass(frozen=True, kw_only=True)
class Vit(SplitTask):
    """Classify the images of IDX files or of a folder per class. Without a path, scikit-learn's digits."""

    path: Path | None = None
    size: Count | None = None
    patch: Count = 4

    data_fields = ("path", "size")

    def data(self) -> Rows:
        return load_images(self.path, self.size)

    def prepare(self, train: Any) -> dict[str, Any]:
        return describe_images(train)

    def model(self, state: Any) -> VisionTransformer:
        _, height, width = state["shape"]
        if height % self.patch or width % self.patch:
            raise SettingError(
                f"task.patch={self.patch} does not divide images of {height}x{width}. Change it, or set task.size."
            )
        return VisionTransformer(self.sizes(), state, self.patch, self.message_loss)

    def row_scores(self, model: VisionTransformer, batch: Any, message_loss: float) -> tuple[Tensor, Tensor]:
        """Each row's cross-entropy and accuracy."""
        images, labels = batch
        draws = self.draws(message_loss, model.training)
        logits = torch.stack([model(images, message_loss) for _ in range(draws)], dim=-1)
        labels = labels[:, None].expand(-1, draws)
        losses = functional.cross_entropy(logits, labels, reduction="none")
        return losses.mean(1), (logits.argmax(1) == labels).to(losses.dtype).mean(1)

    def loss(self, model: VisionTransformer, batch: Any) -> dict[str, Any]:
        losses, correct = self.row_scores(model, batch, self.message_loss)
        return {
            "cross_entropy": losses.mean(),
            "accuracy": Metric(correct.mean()),
            "traffic": Metric(traffic(model).to(losses.dtype)),
        }

    def inputs(self, table: Any, state: Any) -> tuple[Tensor]:
        return LeNet().inputs(table, state)

    def outputs(self, predictions: Tensor, state: Any) -> dict[str, Any]:
        return LeNet().outputs(predictions, state)

    def report(self, model: VisionTransformer, data: Any) -> dict[str, Any]:
        from trainables.tasks.forecast.report import vit_report

        def correct(batch: Any, message_loss: float) -> Tensor:
            return self.row_scores(model, batch, message_loss)[1]

        source = "scikit-learn's digits" if self.path is None else self.path.name
        return vit_report(self, source, model, correct, data)
