"""The forecast task."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Generator, Tensor

from trainables import Mean, Metric, SettingError, Stream
from trainables.tasks.forecast.decoder import Decoder
from trainables.tasks.forecast.devices import traffic
from trainables.tasks.forecast.settings import ForecastSettings
from trainables.tasks.forecast.windows import Windows, forecast_variable, mean_square, measured_points


@dataclass(frozen=True, kw_only=True)
class Forecast(ForecastSettings):
    """Forecast each column of a file, or of a folder of files, from its past. Without a path, synthetic series."""

    def parts(self) -> dict[str, Windows]:
        """The windows of "train", "val" and, unless its fraction is 0, "test"."""
        from trainables.tasks.forecast.series import load_parts

        return load_parts(self)

    def data(self) -> Stream:
        parts = self.parts()

        def sample(batch_size: int, generator: Generator) -> tuple[Tensor, ...]:
            windows = parts["train"].sample(batch_size, generator)
            return *windows, torch.randint(self.patch, (batch_size,), generator=generator)

        return Stream(sample, steps_per_epoch=self.steps_per_epoch, val=parts["val"], test=parts.get("test"))

    def model(self, state: Any) -> Decoder:
        lengths = self.context, self.horizon, self.patch
        return Decoder(self.sizes(), *lengths, self.message_loss, len(self.covariates), self.statistics == "causal")

    def token_errors(self, model: Decoder, batch: Any, message_loss: float) -> Tensor:
        """Each token's mean squared error, as (batch, tokens)."""
        values = batch[0]
        measured = self._measured_targets(batch)
        blank = batch[2] if model.training and len(batch) > 2 and measured is None else None
        targets = self._by_token(forecast_variable(values))
        errors = [
            mean_square(model.every_token(values[..., : self.context], message_loss, blank) - targets, measured)
            for _ in range(self.draws(message_loss, model.training))
        ]
        return torch.stack(errors).mean(0)

    def _by_token(self, points: Tensor) -> Tensor:
        """(batch, points) -> (batch, tokens, horizon): the points that each token forecasts."""
        return points[:, self.patch :].unfold(1, self.horizon, self.patch)

    def _measured_targets(self, batch: Any) -> Tensor | None:
        measured = measured_points(batch)
        return None if measured is None else self._by_token(measured)

    def loss(self, model: Decoder, batch: Any) -> dict[str, Any]:
        errors = self.token_errors(model, batch, self.message_loss)
        # The early tokens of a part's first windows forecast points of the part before, which are not theirs to score.
        origins = torch.arange(self.patch, self.context + 1, self.patch, device=errors.device)
        inside = origins >= batch[1][:, None]
        if (measured := self._measured_targets(batch)) is not None:
            inside &= measured.any(-1)
        return {
            "mse": Mean((errors * inside).sum(), inside.sum()),
            "mse_last": Metric(errors[:, -1].detach().mean()),
            "traffic": Metric(traffic(model).to(errors.dtype)),
        }

    def predict(self, model: Decoder, batch: Any) -> tuple[Tensor, Tensor]:
        return model(batch[0][..., : self.context]), forecast_variable(batch[0])[:, self.context :]

    def forecast(self, model: Decoder, series: Any, state: Any) -> dict[str, Any]:
        """The next `horizon` points of each column, with no message lost."""
        from trainables.tasks.forecast.series import column_roles, with_covariates

        if len(series) < self.context:
            raise SettingError(
                f"The series have {len(series)} points, and the model reads the last {self.context} (task.context). "
                "Give it a longer history."
            )
        targets, covariates = column_roles(self, series, "The table to forecast")
        values = torch.tensor(series[targets + covariates].to_numpy()[-self.context :].T)
        # Standardised in 64 bits first: 32 would lose the changes of a large value, such as a meter's reading.
        sd, mean = torch.std_mean(values, dim=1, keepdim=True)
        history = with_covariates((values - mean) / sd.clamp_min(1e-300), len(covariates))
        ahead = model.every_token(history.to(model.trunk.positions), 0.0)[:, -1].cpu()
        points = mean[: len(targets)] + sd[: len(targets)] * ahead
        return dict(zip(targets, points.numpy(), strict=True))

    def report(self, model: Decoder, data: Any) -> dict[str, Any]:
        from trainables.tasks.forecast.report import forecast_report

        def last_token(batch: Any, message_loss: float) -> Tensor:
            return self.token_errors(model, batch, message_loss)[:, -1]

        return forecast_report(self, model, last_token, data)

    def report_levels(self, levels: Iterable[tuple[float, Any]], data: Any) -> dict[str, Any]:
        from trainables.tasks.forecast.loss_curves import level_curves

        if self.curve_windows is None or self.devices == 1:
            return {}
        return level_curves(levels, data, self.context, self.curve_windows)
