"""A patched decoder that forecasts a series."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor, nn

from trainables import Mean, Metric, SettingError, Stream
from trainables.tasks.forecast.devices import SplitLinear, traffic
from trainables.tasks.forecast.trunk import Sizes, SplitTask, Trunk
from trainables.tasks.forecast.windows import Windows, synthetic_series, z_scored


class Decoder(nn.Module):
    """Every token forecasts the horizon after its patch."""

    def __init__(self, sizes: Sizes, context: int, horizon: int, patch: int, message_loss: float) -> None:
        super().__init__()
        self.patch, self.message_loss = patch, message_loss
        self.trunk = Trunk(sizes, context // patch, 2 * patch, causal=True)
        self.head = SplitLinear(sizes.width, horizon, sizes.devices, norm=True)

    def forward(self, history: Tensor) -> Tensor:
        """(batch, context) -> the last token's forecast (batch, horizon), in the same units."""
        return self.every_token(history, self.message_loss)[:, -1]

    def every_token(self, history: Tensor, message_loss: float, blank: Tensor | None = None) -> Tensor:
        """(batch, tokens, horizon). `blank` holds how many of each row's first points to hide."""
        padding = torch.zeros_like(history)
        if blank is not None:
            padding = (torch.arange(history.shape[1], device=history.device) < blank[:, None]).to(history.dtype)
        shares = (1 - padding) / (1 - padding).sum(1, keepdim=True)
        mean = (history * shares).sum(1, keepdim=True)
        sd = ((history - mean).square() * shares).sum(1, keepdim=True).sqrt().clamp_min(1e-6 * mean.abs() + 1e-20)
        channels = ((history - mean) * (1 - padding) / sd, padding)
        patches = torch.cat([channel.unflatten(1, (-1, self.patch)) for channel in channels], dim=-1)
        return mean[..., None] + sd[..., None] * self.head(self.trunk(patches, message_loss), message_loss)


@dataclass(frozen=True, kw_only=True)
class Forecast(SplitTask):
    """Forecast each column of a file from its own past. Without a path, synthetic series."""

    path: Path | None = None
    columns: tuple[str, ...] = ()
    context: int = 512
    horizon: int = 96
    patch: int = 16
    val_fraction: float = 0.2
    test_fraction: float = 0.2
    steps_per_epoch: int = 60
    val_windows: int | None = 512

    data_fields = (
        *("path", "columns", "context", "horizon", "patch"),
        *("val_fraction", "test_fraction", "steps_per_epoch", "val_windows"),
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("context", "horizon", "patch", "steps_per_epoch", "val_windows")
        if self.context % self.patch or self.context == self.patch:
            raise SettingError(
                f"task.context={self.context} must be two or more whole patches of task.patch={self.patch}."
            )
        if self.val_fraction <= 0 or self.test_fraction < 0 or self.val_fraction + self.test_fraction >= 1:
            raise SettingError(
                f"task.val_fraction={self.val_fraction} must be above 0, task.test_fraction={self.test_fraction} at "
                "least 0, and their sum below 1."
            )
        if self.columns and self.path is None:
            raise SettingError("task.columns would have no effect: it needs task.path=FILE.csv.")

    def parts(self) -> dict[str, Windows]:
        """The windows of "train", "val" and, unless its fraction is 0, "test"."""
        if self.path is None:
            values, names = synthetic_series(), ["a", "b", "c"]
        else:
            from trainables import read_series

            table = read_series(self.path, self.columns)
            values, names = torch.tensor(table.to_numpy().T), list(table.columns)
        length = values.shape[1]
        val_end = length - round(length * self.test_fraction)
        train_end = val_end - round(length * self.val_fraction)
        spans = {"train": range(train_end), "val": range(train_end, val_end)}
        if self.test_fraction:
            spans["test"] = range(val_end, length)
        for name, span in spans.items():
            if len(span) < (needed := self.horizon + self.context * (name == "train")):
                raise SettingError(
                    f"The {name} part has {len(span)} of the series' {length} points, and one window needs {needed}. "
                    "Lower task.context or task.horizon, or change task.val_fraction and task.test_fraction."
                )
        values = z_scored(values, train_end, names, self.path)
        return {
            name: Windows(values, span, self.context, self.horizon, self.val_windows if name == "val" else None)
            for name, span in spans.items()
        }

    def data(self) -> Stream:
        parts = self.parts()

        def sample(batch_size: int, generator: Generator) -> tuple[Tensor, ...]:
            windows = parts["train"].sample(batch_size, generator)
            return *windows, torch.randint(self.patch, (batch_size,), generator=generator)

        return Stream(sample, steps_per_epoch=self.steps_per_epoch, val=parts["val"], test=parts.get("test"))

    def model(self, state: Any) -> Decoder:
        return Decoder(self.sizes(), self.context, self.horizon, self.patch, self.message_loss)

    def token_errors(self, model: Decoder, batch: Any, message_loss: float) -> Tensor:
        """Each token's mean squared error, as (batch, tokens)."""
        values, blank = batch[0], batch[2] if model.training and len(batch) > 2 else None
        targets = values[:, self.patch :].unfold(1, self.horizon, self.patch)
        errors = [
            (model.every_token(values[:, : self.context], message_loss, blank) - targets).square().mean(-1)
            for _ in range(self.draws(message_loss, model.training))
        ]
        return torch.stack(errors).mean(0)

    def loss(self, model: Decoder, batch: Any) -> dict[str, Any]:
        errors = self.token_errors(model, batch, self.message_loss)
        # The early tokens of a part's first windows forecast points of the part before, which are not theirs to score.
        origins = torch.arange(self.patch, self.context + 1, self.patch, device=errors.device)
        inside = origins >= batch[1][:, None]
        return {
            "mse": Mean((errors * inside).sum(), inside.sum()),
            "mse_last": Metric(errors[:, -1].detach().mean()),
            "traffic": Metric(traffic(model).to(errors.dtype)),
        }

    def predict(self, model: Decoder, batch: Any) -> tuple[Tensor, Tensor]:
        return model(batch[0][:, : self.context]), batch[0][:, self.context :]

    def report(self, model: Decoder, data: Any) -> dict[str, Any]:
        from trainables.tasks.forecast.report import forecast_report

        return forecast_report(self, model, data)
